"""ND4J's general ops against their formulas, and how `execute` treats outputs, nodes and mistakes."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.dialects.nd4j import execute

X = np.arange(1.0, 13).reshape(3, 4)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def one(*args, **kwargs):
    (result,) = execute(*args, **kwargs)
    assert isinstance(result, np.ndarray)
    return result


def test_reductions_take_axes_from_an_input_or_iargs_and_flags_from_bargs_or_targs():
    x = normal(2, 3, 4)
    assert_allclose(one("reduce_norm1", [x]), np.abs(x).sum())
    assert_allclose(one("reduce_norm1", [x, [-1, 0]], [1], [1]), np.abs(x).sum((0, 2), keepdims=True))
    assert_allclose(one("reduce_norm2", [X], [0], [1], [False]), [10.3441, 11.8322, 13.3791, 14.9666], rtol=1e-5)
    assert_allclose(one("reduce_stdev", [x], [1]), x.std(1))
    assert_allclose(one("reduce_stdev", [x], [1], [0, 1]), x.std(1, ddof=1))
    assert_allclose(one("reduce_stdev", [x], [1], bargs=[True, True]), x.std(1, ddof=1, keepdims=True))


@pytest.mark.parametrize("keep", [0, 1])
def test_gradients_of_reductions(keep):
    x, g = normal(3, 4), normal(3, 1)
    for name, expected in [
        ("reduce_norm1_bp", g * np.sign(x)),
        ("reduce_norm2_bp", g * x / np.linalg.norm(x, axis=1, keepdims=True)),
        ("reduce_stdev_bp", g * (x - x.mean(1, keepdims=True)) / (x.std(1, ddof=1, keepdims=True) * 3)),
    ]:
        assert_allclose(one(name, [x, g], [1], [keep, 1]), expected)
        assert_allclose(one(name, [x, g[:, 0], [1]], [], [keep, 1]), expected)
    assert_array_equal(one("reduce_norm2_bp", [np.zeros(2), 1.0]), [0, 0])


def test_logsumexp_shifts_each_slice():
    x = np.array([[-2000.0, -2000], [900, 900]])
    y, pullback = sw.vjp(lambda x: execute("reduce_logsumexp", [x], [1], [1])[0], x)
    assert_allclose(y, x[:, :1] + np.log(2))
    assert_allclose(pullback(np.ones((2, 1)))[0], np.full((2, 2), 0.5))


@pytest.mark.parametrize(("name", "limit"), [("clipbynorm", 2.0), ("clipbyavgnorm", 1.0)])
def test_clipping(name, limit):
    x, g = np.array([[3.0, 4], [0.3, 0.4], [0, 0]]), normal(3, 2)
    assert_allclose(one(name, [x], [1], [limit]), [[1.2, 1.6], [0.3, 0.4], [0, 0]])
    assert_allclose(one(f"{name}_bp", [x, g], [1], [limit]), [0.4 * (g[0] - x[0] * (x[0] @ g[0]) / 25), g[1], g[2]])


def test_matrix_ops():
    assert_array_equal(one("diag", [[1, 2]]), [[1, 0], [0, 2]])
    assert_array_equal(one("diag", [X]), np.einsum("ij,ik,jl->ijkl", X, np.eye(3), np.eye(4)))
    assert_array_equal(one("trace", [X.reshape(2, 2, 3).astype(np.int32)]), np.int32([6, 18]), strict=True)
    assert_allclose(one("matrix_determinant", [np.float32([[1, 2], [3, 4]])]), np.float32(-2), strict=True)


@pytest.mark.parametrize(("tx", "ty", "tz"), list(itertools.product((0, 1), repeat=3)))
def test_matmul_transposes(tx, ty, tz):
    def swapped(array, swap):
        return array.mT if swap else array

    a, b, g = normal(2, 3, 4), normal(2, 4, 5), normal(2, 3, 5)
    inputs, out = [swapped(a, tx), swapped(b, ty)], swapped(g, tz).copy()
    assert_allclose(one("matmul", inputs, [tx, ty, tz], [2, 3]), swapped(2 * a @ b, tz))
    assert_allclose(one("gemm", inputs, [tx, ty, tz], [2, 3], outputs=[out]), swapped(2 * a @ b + 3 * g, tz))
    dx, dy = execute("matmul_bp", [*inputs, swapped(g, tz)], [tx, ty, tz], [2])
    assert_allclose(dx, swapped(2 * g @ b.mT, tx))
    assert_allclose(dy, swapped(2 * a.mT @ g, ty))


def test_matmul_of_vectors_and_an_output_that_is_not_read():
    assert one("dot", [X[0], X[0]], [1, 1], outputs=[np.array(np.nan)]) == 30
    assert_allclose(one("gemv", [X, X[:, 0]], [1]), X.T @ X[:, 0])
    assert_allclose(one("mmul", [X[:, 0], X]), X[:, 0] @ X)


def test_rearranging():
    column = X.reshape(1, 12, 1)
    assert_array_equal(one("permute", [X]), X.T)
    assert one("permute", [column, [1, -1, 0]], [0, 1, 2]).shape == (12, 1, 1)
    assert_array_equal(one("slice", [X], [1, 2, 2, -1]), [[7, 8], [11, 12]])
    assert one("slice", [X, [3, 0], [0, 2]]).shape == (0, 2)
    for inputs, iargs in [([X, [2, 1], [1, 2], [[5.0, 6]]], []), ([X, [[5.0, 6]]], [2, 1, 1, 2])]:
        assert_array_equal(one("slice_bp", inputs, iargs), [[0] * 4, [0] * 4, [0, 5, 6, 0]])
    assert one("squeeze", [column]).shape == (12,)
    assert one("squeeze", [column, [0]], [1, -1]).shape == (1, 12)
    assert one("expand_dims", [X, 0]).shape == (1, 3, 4)
    assert one("expand_dims", [X, 0], [-1]).shape == (3, 4, 1)


def test_choosing():
    assert_array_equal(one("mergemaxindex", [[1.0, 0, 2], [0.0, 1, 2]]), np.int32([0, 1, 0]), strict=True)
    assert one("mergemaxindex", [X, X], [10]).dtype == np.int64
    assert_array_equal(one("embedding_lookup", [X, [2.0, 0]], [0]), X[[2, 0]])
    assert_array_equal(one("embedding_lookup", [X, -X, [[1], [0], [1]]], [1]), [-X, X, -X])


def test_zero_fraction():
    assert_array_equal(one("zero_fraction", [np.float32([[0, 1], [0, 1]])]), np.float32(0.5), strict=True)
    assert_array_equal(one("zero_fraction", [[0, 1, 2, 3]]), np.float64(0.25), strict=True)
    assert np.isnan(one("zero_fraction", [np.zeros(0)]))
    assert_array_equal(sw.grad(lambda x: execute("zero_fraction", [x])[0])(X), 0 * X)


@pytest.mark.parametrize(("code", "divisor"), [(0, 1), (1, 1), (2, 20), (3, 8)])
def test_squared_error(code, divisor):
    p, w, labels = normal(3, 4), np.array([[2.0], [0], [3]]), X
    errors = (p - labels) ** 2
    expected = (w * errors).sum() / divisor
    assert_allclose(one("mean_sqerr_loss", [p, w, labels], [code]), expected if code else w * errors)
    dp, dw, dl = execute("mean_sqerr_loss_grad", [p, w, labels], [code])
    assert_allclose(dp, 2 * w * (p - labels) / divisor)
    assert_allclose(dl, -dp)
    assert_allclose(dw, (errors - (expected if code == 2 else 0)).sum(1, keepdims=True) / divisor)


@pytest.mark.parametrize("code", [2, 3])
def test_squared_error_with_no_weight_is_zero(code):
    assert one("mean_sqerr_loss", [X, 0.0, -X], [code]) == 0
    assert not any(gradient.any() for gradient in execute("mean_sqerr_loss_grad", [X, 0.0, -X], [code]))


# Each op's value, and its derivatives for x and y.
BINARY = {
    "add": lambda x, y: (x + y, 1, 1),
    "subtract": lambda x, y: (x - y, 1, -1),
    "multiply": lambda x, y: (x * y, y, x),
    "divide": lambda x, y: (x / y, 1 / y, -x / y**2),
    "reversesubtract": lambda x, y: (y - x, -1, 1),
    "reversedivide": lambda x, y: (y / x, -y / x**2, 1 / x),
    "floordiv": lambda x, y: (np.floor(x / y), 0, 0),
    "floormod": lambda x, y: (np.mod(x, y), 1, -np.floor(x / y)),
}


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize(("y_shape", "y_axes"), [((1, 4), (0,)), ((), (0, 1))])
def test_binary_ops_sum_their_gradients_back(name, y_shape, y_axes):
    x, y = normal(3, 1), normal(*y_shape) * np.ones(y_shape)
    value, by_x, by_y = BINARY[name](x, y)
    g = normal(*value.shape, 1)[..., 0]
    assert_allclose(one(name, [x, y]), value)
    dx, dy = execute(f"{name}_bp", [x, y, g])
    assert_allclose(dx, (g * by_x).sum(1, keepdims=True), strict=True)
    assert_allclose(dy, (g * by_y).sum(y_axes).reshape(y_shape), strict=True)


def test_integer_division_rounds_down():
    x, y = np.int32([-7, 7]), np.int32([2, -2])
    assert_array_equal(one("floordiv", [x, y]), np.int32([-4, -4]), strict=True)
    assert_array_equal(one("floormod", [x, y]), np.int32([1, -1]), strict=True)


def test_results_share_memory_with_nothing():
    arrays = [X, *execute("add_bp", [X, X, X]), one("permute", [X], [0, 1])]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


def test_outputs_may_be_inputs():
    x, y = X.copy(), -X
    execute("multiply_bp", [x, y, np.ones_like(x)], outputs=[x, y])
    assert_array_equal([x, y], [-X, X])


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        ([], ValueError, "1 outputs were supplied, but the op has 2"),
        ([np.zeros(4)], ValueError, "output 1 has shape"),
        ([np.zeros((3, 4), int)], TypeError, "output 1 has dtype"),
        ([np.broadcast_to(0.0, (3, 4))], ValueError, "read-only"),
        ([X.tolist()], TypeError, "must be an array"),
    ],
)
def test_no_output_is_written_unless_all_fit(second, error, message):
    first = np.zeros_like(X)
    with pytest.raises(error, match=message):
        execute("add_bp", [X, X, X], outputs=[first, *second])
    assert not first.any()


def test_nodes_are_named_after_their_op_and_constants_can_steer():
    graph = sw.Graph()
    x = graph.placeholder("x", (None, 4), "float64")
    (index,) = execute("mergemaxindex", [x, -x])
    clipped = [execute("clipbyavgnorm", [x], [], [0.01])[0].name for _ in range(2)]
    assert [index.name, *clipped] == ["mergemaxindex", "clipbyavgnorm", "clipbyavgnorm_1"]
    assert_array_equal(execute("permute", [x, graph.constant("order", [1, 0])])[0].eval({"x": X}), X.T)
    assert execute("zero_fraction", [x])[0].eval({"x": X - 1}) == 1 / 12
    with pytest.raises(TypeError, match="must be known now"):
        execute("permute", [x, graph.placeholder("fed", (2,), "int64")])


@pytest.mark.parametrize(
    ("name", "inputs", "iargs", "message"),
    [
        ("maxpool2", [X], [], "did you mean 'maxpool2d'"),
        ("reduce_norm1", [X], [2], "axis"),
        ("reduce_norm1", [X, [0.5]], [], "whole numbers"),
        ("reduce_norm1_bp", [X, X], [0], "g, without axes of size 1, has shape"),
        ("clipbynorm", [X], [], r"targs\[0\], the largest norm, is required"),
        ("matmul", [X, X], [], "inner sizes"),
        ("matmul", [X[None], X.T], [], "do not broadcast"),
        ("add", [X, X.T], [], "cannot be broadcast"),
        ("permute", [X], [0, 0], "each axis"),
        ("slice", [X], [-1, 0, 1, 1], "do not lie inside"),
        ("slice", [X], [2, 0, 2, 1], "do not lie inside"),
        ("diag", [X[None, None]], [], "at most 3"),
        ("matrix_determinant", [X], [], "square"),
        ("mergemaxindex", [X, X.T], [], "input 1 has shape"),
        ("embedding_lookup", [X, [3]], [0], "3"),
        ("mean_sqerr_loss", [X, X[0], X], [1], "rank of the labels"),
        ("mean_sqerr_loss", [X, 1.0, X], [4], "0, 1, 2 or 3"),
    ],
)
def test_refusals_name_the_cause(name, inputs, iargs, message):
    with pytest.raises(ValueError, match=message):
        execute(name, inputs, iargs)
