"""The chainer dialect, against answers worked out by hand and max pooling over a padded copy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.dialects import chainer as F
from stridewise.testing import validate

ROW = np.array([[[1.0, 2, 3, 4]]])


def test_cover_all_keeps_a_window_that_misses_the_input():
    y, indices = F.max_pooling_1d(ROW, 2, 3, 1, return_indices=True)
    assert_array_equal(y, [[[1, 4, -np.inf]]])
    assert_array_equal(indices, np.array([[[1, 1, 0]]]), strict=True)
    assert F.max_pooling_1d(ROW, 2, 3, 1, cover_all=False).shape == (1, 1, 2)


@pytest.mark.parametrize("seed", range(20))
def test_max_pooling_treats_padding_as_cells_of_minus_infinity(seed):
    rng = np.random.default_rng(seed)
    x = rng.choice([-np.inf, 0, 1, np.nan], (2, 3, 5, 6), p=[0.75, 0.1, 0.1, 0.05])
    kernel, stride, pad = (tuple(rng.integers(low, 4, 2).tolist()) for low in (1, 1, 0))
    widths = [(0, 0), (0, 0), *((p, p + s - 1) for p, s in zip(pad, stride, strict=True))]

    def columns(array, fill):
        windows = sliding_window_view(np.pad(array, widths, constant_values=fill), kernel, (2, 3))
        picked = windows[:, :, :: stride[0], :: stride[1]]
        return picked.reshape(*picked.shape[:4], -1)

    winners = columns(x, -np.inf).argmax(-1)
    cells = np.take_along_axis(columns(np.arange(x.size).reshape(x.shape), x.size), winners[..., None], -1)
    (y, indices), pullback = sw.vjp(lambda x: F.max_pooling_2d(x, kernel, stride, pad, return_indices=True), x)
    dy = rng.standard_normal(y.shape)
    assert_array_equal(y, columns(x, -np.inf).max(-1))
    assert_array_equal(indices, winners)
    assert_allclose(pullback((dy, None))[0].ravel(), np.bincount(cells.ravel(), dy.ravel(), x.size + 1)[:-1])


def test_averages_count_padding_unless_pad_value_is_none():
    assert_allclose(F.average_pooling_1d(ROW, 2, pad=1), [[[0.5, 2.5, 2]]])
    assert_allclose(F.average_pooling_nd(ROW, 2, pad=1, pad_value=None), [[[1, 2.5, 4]]])


def test_the_overhang_of_a_convolution_reads_zero():
    assert_array_equal(F.convolution_1d(ROW, np.ones((1, 1, 3)), stride=2, cover_all=True), [[[6, 7]]])


@pytest.mark.parametrize(("outsize", "expected"), [(None, [1, 10, 2, 20]), (3, [1, 10, 2]), (5, [1, 10, 2, 20, 0])])
def test_outsize_cuts_or_extends_a_deconvolution(outsize, expected):
    y = F.deconvolution_1d(ROW[..., :2], np.array([[[1.0, 10]]]), stride=2, outsize=outsize)
    assert_array_equal(y.ravel(), expected)


def test_unpooling_adds_each_value_to_its_window():
    assert_array_equal(F.unpooling_1d(ROW[..., :2], 2).ravel(), [1, 1, 2])
    assert_array_equal(F.unpooling_1d(ROW[..., :2], 3, 2, cover_all=False).ravel(), [1, 1, 3, 2, 2])


def test_col2im_takes_the_windows_that_im2col_gives():
    columns = F.im2col(ROW[None], (1, 3), stride=2, cover_all=True)
    assert_array_equal(columns, [[[[1, 3]], [[2, 4]], [[3, 0]]]])
    assert_array_equal(F.col2im(columns.reshape(1, 1, 1, 3, 1, 2), 2, 2, 0, 0, 1, 4).ravel(), [1, 2, 6, 4])


def test_an_even_response_window_is_widened():
    assert_allclose(F.local_response_normalization(np.ones((1, 3)), 2, alpha=1, beta=1), [[1 / 4, 1 / 5, 1 / 4]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.max_pooling_2d(ROW, 2), "must have 4 axes"),
        (lambda: F.unpooling_3d(ROW[None], 2), "must have 5 axes"),
        (lambda: F.max_pooling_nd(ROW[0], 2), "spatial axis"),
        (lambda: F.max_pooling_2d(ROW[None], (1,)), "1 entries"),
        (lambda: F.average_pooling_1d(ROW, 2, pad_value=1), "0 or None"),
        (lambda: F.convolution_1d(ROW, ROW, pad="same"), "in cells"),
        (lambda: F.deconvolution_1d(ROW, ROW, stride=2, outsize=(12,)), "less than the stride"),
        (lambda: F.unpooling_1d(ROW, 2, outsize=(9,)), r"gives \(5,\)"),
        (lambda: F.col2im(np.ones((1, 1, 1, 1, 1, 5)), 1, 1, 0, 0, 1, 4), "at most"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_window_indices_and_a_lost_gradient_survive_in_a_saved_graph():
    graph = sw.Graph()
    x = graph.placeholder("x", (None, 1, None), "float64")
    y, indices = F.max_pooling_1d(x, 2, pad=1, return_indices=True)
    expected = {indices.name: np.array([[[0, 1, 0]]]), graph.gradients(y, [x])[0].name: np.array([[[0.0, 0, 1, 1]]])}
    expected["gradients/padded_indices"] = np.array([[[-1, 2, 3]]])
    validate(graph, {"x": np.array([[[-np.inf, 1, 2, 3]]])}, expected, gradients=False)
