"""The systemds dialect: answers worked out by hand, and each `backward` against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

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
