"""Chainer's layers, against plain formulas and answers worked out by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.dialects import chainer as F

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 3, 5, 6))
ROW = np.array([[[[1.0, 5, 2, 4, 3]]]])


def test_use_cudnn_is_accepted():
    w = RNG.standard_normal((3, 3, 2, 2))
    for function, argument in [
        *((f, w) for f in (F.convolution_2d, F.deconvolution_nd, F.dilated_convolution_2d)),
        *((f, 2) for f in (F.max_pooling_2d, F.average_pooling_2d, F.average_pooling_nd)),
    ]:
        assert_array_equal(function(X, argument, use_cudnn=False), function(X, argument))


def test_depthwise_weights_have_the_multiplier_first():
    w = np.array([[1.0, 10], [2, 20]]).reshape(2, 2, 1, 1)
    assert F.depthwise_convolution_2d(np.array([3.0, 5]).reshape(1, 2, 1, 1), w).ravel().tolist() == [3, 6, 50, 100]


def test_upsampling_adds_each_maximum_where_it_was():
    y, indexes = F.max_pooling_2d(ROW, (1, 3), (1, 1), (0, 1), return_indices=True)
    assert F.upsampling_2d(y, indexes, (1, 3), 1, (0, 1)).ravel().tolist() == [0, 15, 0, 8, 0]
    assert F.upsampling_2d(ROW, 0 * indexes, (1, 3), 1, (0, 1)).ravel().tolist() == [5, 2, 4, 3, 0]


def test_resizing_aligns_corners_by_default():
    assert F.resize_images(ROW[..., :2], (1, 5)).ravel().tolist() == [1, 2, 3, 4, 5]
    assert F.resize_images(ROW, (1, 3), mode="nearest").ravel().tolist() == [1, 5, 4]


def test_a_transformer_s_grid_has_x_first_and_puts_one_cell_at_minus_one():
    grid = F.spatial_transformer_grid(np.array([[[-1.0, 0, 0], [0, 1, 0]]]), (1, 5))
    assert grid[0, :, 0].tolist() == [[1, 0.5, 0, -0.5, -1], [-1] * 5]
    assert_allclose(F.spatial_transformer_sampler(ROW, grid), ROW[..., ::-1])


def test_deformable_offsets_hold_every_dx_first():
    offset = np.zeros((1, 4, 1, 4))
    offset[:, 1] = -1  # The second tap moves on to the first.
    y = F.deformable_convolution_2d_sampler(ROW, offset, np.array([[[[1.0, 10]]]]))
    assert y.ravel().tolist() == [11, 55, 22, 44]


def test_regions_and_pyramids():
    assert F.roi_pooling_2d(ROW, np.array([[0, 5.0, 0, 5, 0]]), 1, 1, 0.5).item() == 2  # 2.5 rounds down.
    assert F.roi_average_align_2d(ROW, np.array([[-0.5, 0, 0.5, 4]]), np.array([0]), 1, 1.0, (1, 2)).item() == 4.5
    assert F.spatial_pyramid_pooling_2d(ROW.repeat(2, 2), 2, "max").ravel().tolist() == [5, 5, 4, 5, 4]


@pytest.mark.parametrize(("shape", "axis"), [((3,), None), ((3, 5), None), ((3, 6), (0, 2)), ((6,), (0, 1, 2))])
def test_batch_normalization(shape, axis):
    gamma, beta, mean, var = RNG.uniform(1, 2, (4, *shape))
    pooled = axis or (0, *range(1 + len(shape), 4))
    centre, spread = X.mean(pooled, keepdims=True), X.var(pooled, keepdims=True)
    expected = (X - centre) / np.sqrt(spread + 2e-5) * gamma.reshape(centre.shape) + beta.reshape(centre.shape)
    averages = {"running_mean": mean.copy(), "running_var": var.copy()}
    y, _ = sw.vjp(lambda x: F.batch_normalization(x, gamma, beta, axis=axis, decay=0.75, **averages), X)
    assert_allclose(y, expected)
    assert_allclose(averages["running_mean"], 0.75 * mean + 0.25 * X.mean(pooled))
    assert_allclose(averages["running_var"], 0.75 * var + 0.25 * X.var(pooled, ddof=1))
    assert_allclose(F.fixed_batch_normalization(X, gamma, beta, X.mean(pooled), X.var(pooled), axis=axis), expected)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def step(kind, x, h, c, w, b):
    terms = [(x if at < len(w) // 2 else h) @ w[at].T + b[at] for at in range(len(w))]
    if kind == "rnn":
        return np.tanh(sum(terms)), c
    if kind == "gru":
        reset, update = sigmoid(terms[0] + terms[3]), sigmoid(terms[1] + terms[4])
        return (1 - update) * np.tanh(terms[2] + reset * terms[5]) + update * h, c
    i, f, candidate, o = (terms[at] + terms[at + 4] for at in range(4))
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(candidate)
    return sigmoid(o) * np.tanh(c), c


@pytest.mark.parametrize("batches", [(3, 3, 2, 1), (3, 3)])
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize(("kind", "gates"), [("lstm", 4), ("gru", 3), ("rnn", 1)])
def test_stacks_of_recurrent_layers(kind, gates, directions, batches):
    xs, (hx, cx) = [RNG.standard_normal((n, 5)) for n in batches], RNG.standard_normal((2, 2 * directions, 3, 4))
    widths = [5] * directions + [4 * directions] * directions
    ws = [[RNG.standard_normal((4, n)) for n in [width] * gates + [4] * gates] for width in widths]
    bs = [list(RNG.standard_normal((2 * gates, 4))) for _ in widths]
    function = getattr(F, f"n_step_{'bi' * (directions - 1)}{kind}")
    *states, ys = function(2, 0.0, *(hx, cx)[: 1 + (kind == "lstm")], ws, bs, xs)
    for layer in range(2):
        outputs = [[] for _ in xs]
        for direction in range(directions):
            at = layer * directions + direction
            for t, x in list(enumerate(xs))[:: 1 - 2 * direction]:
                live = at, slice(len(x))
                hx[live], cx[live] = step(kind, x, hx[live], cx[live], ws[at], bs[at])
                outputs[t].append(hx[live].copy())
        xs = [np.hstack(parts) for parts in outputs]
    for result, expected in zip([*ys, *states], [*xs, hx, cx], strict=False):
        assert_allclose(result, expected, atol=1e-12)
    assert len(ys) == len(batches)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.upsampling_2d(ROW, np.full(ROW.shape, 4), 2, cover_all=False), "outside a window"),
        (lambda: F.depthwise_convolution_2d(X, np.ones((3, 1, 1, 1))), "W has shape"),
        (lambda: F.batch_normalization(X, np.ones(5), np.ones(5)), "gamma has shape"),
        (lambda: F.spatial_pyramid_pooling_2d(X, 2), "pooling must be 'max'"),
        (lambda: F.n_step_rnn(2, 0.5, X[0], [], [], []), "no seed"),
        (lambda: F.n_step_rnn(1, 0, X[0], [[X[0, 0]] * 2], [[X[0, 0, 0]] * 2], [X[0, 0, :1], X[0, 0]]), "only shrink"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
