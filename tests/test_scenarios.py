"""The reference scenarios of ND4J's SameDiff, spelt with NumPy's names. `validate` also saves and reloads each."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.testing import check_gradients, layouts, validate


@pytest.fixture
def g():
    return sw.Graph()


@pytest.fixture
def uniform():
    return np.random.default_rng(0).random


def counting(*shape):
    return np.arange(1.0, np.prod(shape) + 1).reshape(shape)


def test_max_pool_gradient_goes_to_each_windows_first_maximum_in_every_pair_of_layouts():
    x = np.array([[-1.0, -1, -5], [-7, -1, -3], [-2, -9, -3], [-2, -4, -8]])
    dy, expected = counting(4, 3), np.zeros((4, 3))
    for row, column in np.ndindex(4, 3):
        window = x[row : row + 2, column : column + 2]
        down, right = np.unravel_index(window.argmax(), window.shape)
        expected[row + down, column + right] += dy[row, column]
    g = sw.Graph()
    image, upstream = g.placeholder("x", (1, 1, 4, 3), float), g.placeholder("dy", (1, 1, 4, 3), float)
    (dx,) = g.gradients(sw.max_pool(image, 2, stride=1, padding="same"), [image], upstream)
    for (x_view, _), (dy_view, _) in itertools.product(layouts(x[None, None]), layouts(dy[None, None])):
        assert_array_equal(dx.eval({"x": x_view, "dy": dy_view})[0, 0], expected)


def test_index_of_the_input_that_holds_the_maximum(g):
    index = np.stack([g.variable(f"x{i}", row) for i, row in enumerate(np.eye(3))]).argmax(0)
    assert index.name == "argmax"
    validate(g, expected={index.astype(np.int32): np.int32([0, 1, 2])}, gradients=False)


def test_diag_of_a_value_bound_after_building(g):
    x = g.variable("x", np.zeros(2))
    y = np.diag(x)
    loss = y.std()
    x.value = [1.0, 2.0]
    expected = np.array([[1.0, 0], [0, 2]])
    validate(g, expected={y: expected, loss: expected.std()}, loss=loss)
    assert_array_equal(sw.vjp(np.diag, x.value)[0], expected)


def test_trace(g, uniform):
    x = uniform((3, 3))
    validate(g, expected={np.trace(g.variable("x", x)): x[0, 0] + x[1, 1] + x[2, 2]})


def test_norm_over_an_axis_as_a_loss_that_is_not_a_scalar(g):
    norms = np.linalg.norm(g.variable("x", counting(3, 4)), axis=0)
    assert_allclose(norms.eval(), [10.3441, 11.8322, 13.3791, 14.9666], atol=5e-5)
    validate(g, loss=norms)


def test_clip_by_average_norm_is_clip_by_norm_times_the_count(g, uniform):
    x = uniform((2, 2, 2))
    y = sw.clip_by_norm(g.variable("x", x), 0.01, average=True)
    assert_allclose(sw.clip_by_norm(x, 0.01), 0.01 * x / np.linalg.norm(x))
    validate(g, expected={y: 8 * sw.clip_by_norm(x, 0.01)})


def test_batched_matmul(g, uniform):
    a, b = uniform((1, 2, 3, 4, 5)), uniform((1, 2, 3, 5, 6))
    y = g.variable("a", a) @ g.variable("b", b)
    assert y.shape == (1, 2, 3, 4, 6)
    validate(g, expected={y: np.einsum("...ij,...jk", a, b)}, loss=np.linalg.vector_norm(y, ord=1))


def test_leaves_evaluate_to_themselves():
    first, second = sw.Graph(), sw.Graph()
    validate(first, expected={"x": counting(3)}, loss=first.variable("x", counting(3)).std(ddof=1))
    zeros = np.zeros((3, 4, 5), np.float32)
    second.variable("unused", np.ones(2))
    loss = second.constant("zeros", zeros).std(ddof=1)
    validate(second, expected={"zeros": zeros, loss: np.float32(0)}, gradients=False)


def test_permute_by_a_constant_node(g):
    y = np.transpose(g.variable("x", counting(3, 2)), g.constant("order", [1, 0]))
    validate(g, expected={y: np.array([[1.0, 3, 5], [2, 4, 6]])})


def test_slice(g):
    x = g.variable("x", counting(3, 4))
    validate(g, expected={x[0:3, 0:4]: counting(3, 4), x[1:3, 2:4]: np.array([[7.0, 8], [11, 12]])})


def test_zero_fraction(uniform):
    first, second = sw.Graph(), sw.Graph()
    share = (first.variable("x", [[0.0, 1], [0, 1]]) == 0).mean(dtype=np.float32)
    validate(first, expected={share: np.float32(0.5)}, gradients=False)
    x = second.variable("x", uniform((2, 2)))
    share = (x == 0).mean()
    (gradient,) = second.gradients(share, [x])
    validate(second, expected={share: np.float64(0), gradient: np.zeros((2, 2))}, gradients=False)
    check_gradients(lambda x: (x == 0).mean(), x.value)


def test_squared_error_is_divided_by_the_count_of_nonzero_weights(g):
    predictions, labels = np.random.default_rng(0).standard_normal((2, 10, 4))
    weights = np.array([[0.0] * 4, [0, 0, 1, 1], [1, 1, 0, 0], *[[1] * 4] * 2, *[[2] * 4] * 5])
    nodes = g.variable("predictions", predictions), g.placeholder("labels", (-1, 4), float)
    squares = (predictions - labels) ** 2
    weighted, plain = sw.squared_error(predictions, labels, weights), sw.squared_error(predictions, labels)
    assert_allclose([weighted, plain], [(weights * squares).sum() / 32, squares.sum() / 40])
    expected = {sw.squared_error(*nodes, g.constant("weights", weights)): weighted, sw.squared_error(*nodes): plain}
    validate(g, {"labels": labels}, expected)


def test_embedding_lookup(g, uniform):
    table, indices = uniform((1024, 10)), np.array([0, 5, 17, 33])
    rows = sw.embedding(g.variable("table", table), g.constant("indices", indices))
    assert rows.shape == (4, 10)
    validate(g, expected={rows: table[indices]}, gradients=False)


@pytest.mark.parametrize("argument", ["stride", "dilation"])
def test_an_invalid_3d_convolution_fails_while_building(g, argument):
    x, w = g.placeholder("x", (2, 3, 4, 5, 5)), g.variable("w", np.ones((3, 3, 2, 2, 2)))
    with pytest.raises(ValueError, match=f"conv: {argument} must be at least 1"):
        sw.conv(x, w, g.variable("b", np.ones(3)), padding="same", **{argument: (1, 1, -1)})


@pytest.mark.parametrize("shape", [(1, 3, 8, 8), (3, 6, 12, 12)])
def test_local_response_norm_along_the_last_axis(g, uniform, shape):
    x = 10 * uniform(shape)
    # A depth of 3 is a width of 7, by which alpha is divided.
    y = sw.local_response_norm(g.variable("x", x), 7, alpha=7, beta=0.5, bias=1, channels_last=True)
    sums = np.stack([(x[..., max(c - 3, 0) : c + 4] ** 2).sum(-1) for c in range(shape[-1])], -1)
    validate(g, expected={y: x / np.sqrt(1 + sums)}, loss=[y.mean(), y], samples=100)


def test_log_sum_exp(g, uniform):
    x = uniform((1, 4), np.float32)
    validate(g, expected={sw.logsumexp(g.variable("x", x)): np.log(np.exp(x).sum())}, gradients=False)


def test_determinant(g, uniform):
    x = uniform((3, 3))
    by_cofactors = x[0] @ np.cross(x[1], x[2])
    assert_allclose(np.linalg.det(x), by_cofactors)
    validate(g, expected={np.linalg.det(g.variable("x", x)): by_cofactors})


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize(("flip_a", "flip_b", "flip_result"), list(itertools.product((False, True), repeat=3)))
def test_matmul_with_transposes(g, uniform, orders, flip_a, flip_b, flip_result):
    def flipped(x, flip):
        return x.T if flip else x

    a, b = uniform((2, 3)), uniform((3, 4))
    feeds = {"a": flipped(a, flip_a).copy(orders[0]), "b": flipped(b, flip_b).copy(orders[1])}
    left, right = (g.placeholder(name, array.shape, float) for name, array in feeds.items())
    y = flipped(flipped(left, flip_a) @ flipped(right, flip_b), flip_result)
    validate(g, feeds, {y: flipped(a @ b, flip_result)}, loss=y.std(ddof=1))


def check_reshaping(g, x, function, shape):
    y = function(g.placeholder("x", x.shape, float))
    loss = y.std(ddof=1)
    for view, _ in layouts(x):
        validate(g, {"x": view}, {y: x.reshape(shape), loss: x.std(ddof=1)}, loss=loss, samples=4)


@pytest.mark.parametrize(
    ("axis", "before", "after"), [(0, (1, 4, 5), (4, 5)), (1, (3, 1, 5), (3, 5)), (2, (3, 4, 1), (3, 4))]
)
def test_squeeze_in_every_layout(g, axis, before, after):
    check_reshaping(g, 100 * counting(*before), lambda x: x.squeeze(axis), after)


@pytest.mark.parametrize(("axis", "after"), [(0, (1, 3, 4)), (1, (3, 1, 4)), (2, (3, 4, 1))])
def test_expand_dims_in_every_layout(g, axis, after):
    check_reshaping(g, 100 * counting(3, 4), lambda x: np.expand_dims(x, axis), after)


PAIRS = "31/14 31/34 34/14 341/115 341/315 315/141 315/145 315/345 3111/1456 1116/3456 1451/3116 16/3451"
BINARY_OPS = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "reverse_subtract": lambda a, b: b - a,
    "reverse_divide": lambda a, b: b / a,
    "floor_divide": lambda a, b: a // b,
    "modulo": lambda a, b: a % b,
}


@pytest.mark.parametrize("function", BINARY_OPS.values(), ids=BINARY_OPS)
def test_broadcasting(uniform, function):
    for pair in PAIRS.split():
        a, b = (100 * uniform(tuple(map(int, digits))) for digits in pair.split("/"))
        g = sw.Graph()
        y = function(g.variable("a", a), g.variable("b", b))
        validate(g, expected={y: function(a, b)}, loss=y.sum())
