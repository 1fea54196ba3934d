"""The systemds dialect: answers worked out by hand, and each `backward` against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.dialects import systemds
from stridewise.dialects.systemds import avg_pool2d, conv2d, conv2d_depthwise, conv2d_transpose, max_pool2d

X = np.array([[1.0, 2, 3, 4]])
PAIRS = (1, 2, 1, 2, 0, 1)  # A 1x2 window, moving by 2, with one cell of padding left and right.


def test_pools():
    out, *size = max_pool2d.forward(-X, 1, 1, 4, *PAIRS)
    assert (out.tolist(), size) == ([[-1, -2, -4]], [1, 3])
    assert_allclose(avg_pool2d.forward(X, 1, 1, 4, *PAIRS)[0], [[0.5, 2.5, 2]])


def test_a_window_wholly_in_padding_passes_no_gradient():
    assert_array_equal(max_pool2d.backward(X[:, :3], 1, 3, X[:, :1], 1, 1, 1, 1, 1, 1, 1, 0, 1), [[2]])


def test_convolutions():
    W, b = np.array([[1.0, 10], [100, 1000]]), np.array([[0.0], [0.5]])
    assert_array_equal(conv2d.forward(X, W, b, 2, 1, 2, 1, 1, 1, 1, 0, 0)[0], [[31, 42, 3100.5, 4200.5]])
    out = conv2d_depthwise.forward(X[:, :2], W, np.zeros((4, 1)), 1, 1, 2, 1, 1, 1, 1, 0, 0)[0]
    assert_array_equal(out, [[1, 10, 200, 2000]])
    out, *size = conv2d_transpose.forward(X[:, :2], W[:1], b[1:], 1, 1, 2, 1, 2, 1, 2, 0, 0, 0, 1)
    assert (out.tolist(), size) == ([[1.5, 10.5, 2.5, 20.5, 0.5]], [1, 5])


@pytest.mark.parametrize(
    ("layer", "shapes", "sizes", "out_pad"),
    [
        (max_pool2d, [], (2, 5, 4), ()),
        (avg_pool2d, [], (2, 5, 4), ()),
        (conv2d, [(3, 12), (3, 1)], (2, 5, 4), ()),
        (conv2d_depthwise, [(2, 18), (6, 1)], (5, 4, 3), ()),
        (conv2d_transpose, [(2, 18), (3, 1)], (2, 5, 4), (1, 0)),
    ],
)
def test_backward_is_the_gradient_of_forward(layer, shapes, sizes, out_pad):
    rng, rest = np.random.default_rng(0), (*sizes, 3, 2, 2, 1, 1, 1)
    matrices = [rng.standard_normal(shape) for shape in [(2, 40), *shapes]]
    out, *size = layer.forward(*matrices, *rest, *out_pad)
    dout = rng.standard_normal(out.shape)
    gradients = layer.backward(dout, *size, *matrices, *rest)
    for position, gradient in enumerate(gradients if shapes else [gradients]):
        step = 1e-7 * rng.standard_normal(matrices[position].shape)
        moved = [matrix + step if i == position else matrix for i, matrix in enumerate(matrices)]
        change = layer.forward(*moved, *rest, *out_pad)[0] - out
        assert gradient.shape == step.shape
        assert_allclose((gradient * step).sum(), (change * dout).sum(), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: max_pool2d.forward(X, 1, 1, 5, *PAIRS), r"X has shape \(1, 4\).*\(1, 5\)"),
        (lambda: max_pool2d.forward(X[0], 1, 1, 4, *PAIRS), "must have 2 axes"),
        (lambda: avg_pool2d.backward(X[:, :3], 3, 1, X, 1, 1, 4, *PAIRS), "Hout, Wout"),
        (lambda: avg_pool2d.backward(X, 1, 3, X, 1, 1, 4, *PAIRS), "dout has shape"),
        (lambda: conv2d.forward(X, X, X[:, :1], 1, 1, 4, *PAIRS), "W has shape"),
        (lambda: conv2d.forward(X, X[:, :2], X, 1, 1, 4, *PAIRS), "b has shape"),
        (lambda: conv2d_transpose.forward(X, X[:, :2], X[:, :1], 1, 1, 4, *PAIRS, 0, 2), "below the stride"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_size_may_be_a_whole_float():
    W, b, sizes = X[:, :2], X[:, :1], (1, 1, 4, *PAIRS, 0, 1)
    expected = conv2d_transpose.forward(X, W, b, *sizes)
    out, *size = conv2d_transpose.forward(X, W, b, *map(float, sizes))
    assert_array_equal(out, expected[0])
    assert conv2d_transpose.backward(out, *np.float32(size), X, W, b, *map(float, sizes[:-2]))[0].shape == X.shape
    with pytest.raises(TypeError, match="whole numbers"):
        max_pool2d.forward(X, 1, 1, 4, 1, 2.5, 1, 2, 0, 1)


def test_the_builtin_layers_are_the_same_functions():
    for name in ("conv2d", "max_pool2d", "avg_pool2d"):
        layer, builtin = getattr(systemds, name), getattr(systemds, f"{name}_builtin")
        assert [getattr(builtin, way) for way in builtin.__all__] == [getattr(layer, way) for way in layer.__all__]


def test_the_smaller_layers():
    out, *_ = systemds.conv2d_transpose_depthwise.forward(
        X, [[1, 10], [100, 1000]], [[0], [1]], 4, 1, 1, 2, *[1] * 4, *[0] * 4
    )
    assert out.tolist() == [[21, 4301]]
    assert systemds.upsample2d.forward(X, 2, 1, 2, 2, 1).tolist() == [[1, 2, 1, 2, 3, 4, 3, 4]]
    assert systemds.upsample2d.backward(X, 1, 1, 2, 2, 1).tolist() == [[4, 6]]
    assert systemds.global_avg_pool2d.forward(X, 2, 1, 2)[0].tolist() == [[1.5, 3.5]]
    assert systemds.global_avg_pool2d.backward(X[:, :2], X, 2, 1, 2).tolist() == [[0.5, 0.5, 1, 1]]
    sizes, W, dout = (1, 2, 1, 1, 4, 1, 2), np.array([[1.0, 10]]), X[:, :3]
    assert systemds.conv1d.forward(X, W, *sizes).tolist() == [[10, 32, 4]]
    assert systemds.conv1d.backward_data(W, dout, *sizes).tolist() == [[10, 2, 20, 3]]
    assert systemds.conv1d.backward_filter(X, dout, *sizes).tolist() == [[16, 7]]


def test_batch_norm():
    x, dout = np.random.default_rng(0).standard_normal((2, 4, 6))
    gamma, beta, *averages = (column + X[:, :2].T for column in systemds.batch_norm2d.init(2))

    def forward(mode, x, gamma, beta):
        return systemds.batch_norm2d.forward(x, gamma, beta, 2, 1, 3, mode, *averages, 0.75, 0.01)

    mean, variance = (statistic(x.reshape(4, 2, 3), (0, 2))[:, None] for statistic in (np.mean, np.var))
    for mode, used, share in ("test", averages, 0), ("train", (mean, variance), 0.25):
        out, *columns = forward(mode, x, gamma, beta)
        inverse, moved = 1 / np.sqrt(used[1] + 0.01), (1 - share) * np.array(averages) + share * np.array(used)
        assert_allclose(out, ((x.reshape(4, 2, 3) - used[0]) * inverse * gamma + beta).reshape(4, 6))
        assert_allclose(columns, [*moved, used[0], inverse])
    expected = sw.vjp(lambda *inputs: forward("train", *inputs)[0], x, gamma, beta)[1](dout)
    for pair in zip(systemds.batch_norm2d.backward(dout, *columns[2:], x, gamma, 2, 1, 3, 0.01), expected, strict=True):
        assert_allclose(*pair, strict=True)


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("name", ["lstm", "rnn"])
def test_recurrent_layers(name, is_whole):
    layer, rng = getattr(systemds, name), np.random.default_rng(0)
    x, (W, b, *states) = rng.standard_normal((2, 12)), (rng.standard_normal(m.shape) for m in layer.init(2, 4, 5))

    def formula(x, W, b, h, c=None):
        rows = []
        for t in range(3):
            sums = np.concatenate([x[:, 4 * t : 4 * t + 4], h], 1) @ W + b
            gates = np.concatenate([1 / (1 + np.exp(-sums[:, :15])), np.tanh(sums[:, 15:])], 1)
            c = c if c is None else gates[:, 5:10] * c + gates[:, :5] * gates[:, 15:]
            h = np.tanh(sums) if c is None else gates[:, 10:15] * np.tanh(c)
            rows.append([h] if c is None else [h, c, gates])
        out = np.concatenate([row[0] for row in rows], 1) if is_whole else h
        return [out, *rows[-1][1:2]], [np.stack(kind).reshape(3, -1) for kind in zip(*rows, strict=True)]

    results = layer.forward(x, W, b, 3, 4, is_whole, *(np.vstack([state, state]) for state in states))
    outputs, caches = formula(x, W, b, *states)
    douts = [rng.standard_normal(y.shape) for y in outputs]
    gradients = layer.backward(*douts, x, W, b, 3, 4, is_whole, *states, *caches)
    expected = sw.vjp(lambda *inputs: formula(*inputs)[0], x, W, b, *states)[1](douts)
    for pair in zip([*results, *gradients], [*outputs, *caches, *expected], strict=True):
        assert_allclose(*pair, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("layer", "shape", "biases", "fan_in"),
    [
        (conv2d, (200, 120), 200, 120),
        (conv2d_depthwise, (200, 120), 4000, 6),
        (conv2d_transpose, (20, 1200), 200, 120),
        (systemds.conv2d_transpose_depthwise, (10, 120), 10, 120),
    ],
)
def test_init_scales_by_the_fan_in(layer, shape, biases, fan_in):
    W, b = layer.init(200, 20.0, 3, 2)
    assert W.shape == shape and abs(W.var() * fan_in / 2 - 1) < 0.4  # Ten standard errors at the least.
    assert_array_equal(b, np.zeros((biases, 1)), strict=True)


def test_seeds_and_bilinear_weights():
    assert_array_equal(conv2d.init(2, 2, 1, 1, 7)[0], conv2d.init(2, 2, 1, 1, 7)[0])
    assert not np.array_equal(conv2d.init(2, 2, 1, 1)[0], conv2d.init(2, 2, 1, 1)[0])
    for line in np.array([1, 2, 3, 2, 1]) / 3, [0.25, 0.75, 0.75], [0.25, 0.75, 0.75, 0.25]:
        W, _ = conv2d_transpose.init_bilinear(2, len(line))
        assert_allclose(W.reshape(2, 2, len(line), len(line)), np.multiply.outer(np.eye(2), np.outer(line, line)))
