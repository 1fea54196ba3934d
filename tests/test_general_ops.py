"""General ops on nodes, beyond what their records check: types, indexing, kinks, long sums and refusals."""

import itertools
import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.testing import check_gradients, validate

pytestmark = pytest.mark.filterwarnings("error")

DTYPES = (bool, np.int8, np.uint8, np.int32, np.uint64, np.float16, np.float32, ">f8")


def on_nodes(function, *arrays, unknown=False):
    """`function` of placeholders for `arrays`, evaluated. The result must have the spec that was inferred."""
    graph = sw.Graph()
    nodes = [
        graph.placeholder(f"x{i}", [None] * array.ndim if unknown else array.shape, array.dtype)
        for i, array in enumerate(arrays)
    ]
    node = function(*nodes)
    result = node.eval(dict(zip(nodes, arrays, strict=True)))
    assert result.dtype == node.dtype and result.dtype.isnative and (unknown or result.shape == node.shape)
    return result


def assert_as_numpy(function, *arrays, **options):
    try:
        with np.errstate(all="ignore"):
            expected = np.asarray(function(*arrays))
    except (TypeError, OverflowError):
        with pytest.raises((TypeError, ValueError)):
            on_nodes(function, *arrays, **options)
        return
    result = on_nodes(function, *arrays, **options)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
    assert_allclose(result, expected, rtol=4 * np.finfo(result.dtype).eps if result.dtype.kind == "f" else 0)


def slope(function, x, dtype=float):
    return sw.grad(lambda x: function(x).sum())(np.array(x, dtype))


BINARY = "add sub mul truediv floordiv mod pow lt eq and_ or_ xor lshift"


@pytest.mark.parametrize("function", [*operator.attrgetter(*BINARY.split())(operator), np.maximum, np.logical_and])
def test_binary_types_follow_numpy(function):
    for first, second in itertools.combinations_with_replacement(DTYPES, 2):
        assert_as_numpy(function, np.array([7, 0, 2], first), np.array([3, 1, 2], second))
    for dtype, number in itertools.product(DTYPES[1:], (3, 1.5, True, np.float32(3), np.float64(3))):
        assert_as_numpy(lambda x, n=number: function(x, n), np.array([5, 0], dtype))
        assert_as_numpy(lambda x, n=number: function(n, x), np.array([2, 1], dtype))


@pytest.mark.parametrize("name", ["bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift", "invert"])
def test_bit_operations(name):
    graph, function = sw.Graph(), getattr(np, name)
    arrays = [np.int16([-77, 0, 45]), np.int16([3, 1, 6])][: function.nin]
    result = function(*(graph.constant(f"x{i}", array) for i, array in enumerate(arrays)))
    validate(graph, expected={result: function(*arrays)}, gradients=False)


@pytest.mark.parametrize("function", [np.isnan, np.isinf, np.isfinite, np.logical_not])
def test_predicates_of_special_values(function):
    graph, x = sw.Graph(), np.array([np.nan, np.inf, -np.inf, -0.0, 2])
    validate(graph, expected={function(graph.constant("x", x)): function(x)}, gradients=False)


UNARY = "negative abs sign sqrt invert isnan sum mean prod max argmax cumsum var std any diff flip zeros_like"


@pytest.mark.parametrize("name", UNARY.split())
def test_unary_types_follow_numpy(name):
    for dtype in DTYPES:
        assert_as_numpy(getattr(np, name), np.array([[100, 0], [1, 100]], dtype))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / 256,
        lambda x: x < 300,
        lambda x: x != -1,
        lambda x: np.clip(x, None, 100),
        lambda x: x @ x.T,
        lambda x: np.where(x, x, 0.5),
        lambda x: np.pad(x, 1, constant_values=255),
        lambda x: x.sum(0, dtype=np.int16),
        lambda x: np.round(x / 7, 2),
        lambda x: divmod(x, 7)[1],
        lambda x: x.astype(np.int8) // -7 % -3,
    ],
)
def test_bytes_behave_as_in_numpy(function):
    assert_as_numpy(function, np.array([[0, 3, 255], [128, 9, 1]], np.uint8))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32])
@pytest.mark.parametrize(
    "function",
    [
        *(sw.relu, sw.sigmoid, sw.gelu, sw.silu, sw.hard_swish, sw.softmax, sw.logsumexp, sw.layer_norm, np.std),
        lambda x: (x * 0.5 + 1) / x.shape[0],
        lambda x: sw.dropout(x, 0.5, 0),
        lambda x: sw.squared_error(x, x, [0, 1]),
        lambda x: sw.softmax_cross_entropy(x, [0, 1]),
        lambda x: sw.batch_norm(x, x[0], x[1], return_statistics=True)[2],
    ],
)
def test_narrow_floats_keep_their_type(function, dtype):
    assert on_nodes(function, np.array([[1, 2], [3, 5]], dtype), unknown=True).dtype == dtype


@pytest.mark.parametrize("dtype", [*DTYPES, bfloat16])
def test_where_on_many_elements_keeps_every_bit(dtype):
    rng = np.random.default_rng(0)
    condition, a, b = rng.random((70, 1, 80)) < 0.5, rng.uniform(0, 9, (80, 3)).T, np.arange(160.0)[::-2] % 5
    if np.dtype(dtype).kind not in "biu":
        a[0, :4] = b[2:6] = np.nan, np.inf, -np.inf, -0.0
    a, b = a.astype(dtype), b.astype(dtype)
    result = on_nodes(np.where, condition, a, b)
    assert result.tobytes() == np.where(condition, a, b).astype(result.dtype).tobytes()


BOUNDS = st.none() | st.integers(-6, 6)
ENTRIES = st.one_of(
    st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, 1, 2, -1, -3])),
    st.sampled_from([None, ..., 0, -1, 2, [], [0, -1], [[1], [0]], np.array(1), np.array([True, False, True])]),
)


@settings(max_examples=500)
@given(hnp.array_shapes(min_dims=0, max_dims=4, min_side=2, max_side=3), st.lists(ENTRIES, max_size=4), st.booleans())
def test_indexing_is_numpys(shape, entries, unknown):
    x, index = np.arange(math.prod(shape), dtype=float).reshape(shape), tuple(entries)
    try:
        expected = x[index]
    except IndexError:
        with pytest.raises((IndexError, ValueError)):
            on_nodes(lambda x: x[index], x)
        return
    assert_array_equal(on_nodes(lambda x: x[index], x, unknown=unknown), expected, strict=True)
    hits = np.bincount(np.ravel(expected).astype(int), minlength=x.size).reshape(shape)
    assert_array_equal(slope(lambda x: x[index], x), hits)


def test_nodes_serve_as_indices():
    x, labels = np.arange(12.0).reshape(3, 4), np.array([3, -4, 1])
    assert_as_numpy(lambda x, i: x[np.arange(x.shape[0], like=x), i], x, labels, unknown=True)
    assert_as_numpy(lambda x, i: x[:, [i[0], i[2]]], x, labels)
    assert_as_numpy(lambda x, i: x[i[2]], x, labels)
    assert_as_numpy(lambda x: np.take_along_axis(x, x.argmax(1, keepdims=True), 1), x, unknown=True)
    assert_array_equal(on_nodes(lambda i: sw.embedding(x.T, abs(i) - 1), labels), x.T[[2, 3, 0]])


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (sw.relu, [-1, 0, 2], [0, 0, 1]),
        (abs, [-1, 0, 2], [-1, 0, 1]),
        (np.max, [3, 1, 3], [0.5, 0, 0.5]),
        (np.max, [3, np.nan, 4], [0, 1, 0]),
        (lambda x: np.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
        (lambda x: x**0 + x**1 + x**2 + x**3 + x**4, [0, -2], [1, -23]),
        (lambda x: 0.0**x, [1, 2], [0, 0]),
        (np.sqrt, [0, 4], [np.inf, 0.25]),
        (lambda x: np.sqrt(sw.relu(x)), [-1, 4], [0, 0.25]),
        (np.prod, [2, 0, 5], [0, 10, 0]),
        (np.prod, [0, 0, 5], [0, 0, 0]),
        (np.std, [2, 2], [0, 0]),
        (np.linalg.norm, [0, 0], [0, 0]),
        (lambda x: sw.clip_by_norm(x, 1), [0, 0], [1, 1]),
        (np.linalg.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (np.linalg.det, [[1, np.nan], [2, 4]], np.full((2, 2), np.nan)),
        (lambda x: np.logaddexp(x, 1e300), [np.inf, 1e300, -np.inf], [1, 0.5, 0]),
        (sw.sigmoid, [-1e4, 1e4], [0, 0]),
        (sw.logsumexp, [1e4, -np.inf, 1e4], [0.5, 0, 0.5]),
        (lambda x: sw.softmax_cross_entropy(x, 1), [1e4, 0, -np.inf], [1, -1, 0]),
        (lambda x: sw.softmax_cross_entropy(x, [0, 1.0, 0]), [1e4, 0, -np.inf], [1, -1, 0]),
        (lambda x: sw.sigmoid_cross_entropy(x, [1, 1, 1], reduction="sum"), [-1e4, 0, 1e4], [-1, -0.5, 0]),
        (lambda x: x * sw.stop_gradient(x), [2, 3], [2, 3]),
        (lambda x: x * x.astype(int), [2.5, -3.5], [2, -3]),
    ],
)
def test_gradients_at_kinks_and_extremes(function, x, expected):
    assert_allclose(slope(function, x), expected, atol=1e-11)
    assert_allclose(on_nodes(sw.grad(lambda x: function(x).sum()), np.array(x, float)), expected, atol=1e-11)


def test_a_traced_value_takes_a_mask_of_its_own_values():
    assert_array_equal(slope(lambda x: x[x > 0], [2, -3]), [1, 0])


def test_higher_derivatives_pass_through_zeros_and_singular_matrices():
    check_gradients(np.prod, np.array([0.0, 2, 0, 0, 3]), order=3)
    check_gradients(np.linalg.det, np.outer([1.0, 2, 3], [1, 0, 2]), order=3)
    assert sw.grad(sw.grad(sw.grad(lambda x: np.power(x, np.float64(2)))))(0.0) == 0


def test_stop_gradient_holds_in_graphs_and_in_nested_gradients():
    assert sw.grad(sw.grad(lambda x: x * x * sw.stop_gradient(x)))(3.0) == 6
    graph = sw.Graph()
    x = graph.variable("x", 3.0)
    square = sw.stop_gradient(x * x)
    (gradient,) = graph.gradients(x * square, [x])
    validate(graph, expected={square: np.float64(9), gradient: np.float64(9)}, gradients=False)


def test_casts_pass_gradients_back_in_the_arguments_type():
    assert_array_equal(slope(lambda x: x.astype(float) * 3, [1, 2], ">f4"), np.float32([3, 3]), strict=True)
    x = np.array([1, 2], ">f4")
    assert_array_equal(sw.vjp(np.copy, x)[1](x)[0], np.float32([1, 2]), strict=True)
    assert sw.grad(lambda x: -sw.relu(x) * x)(np.array(3, bfloat16)) == -6


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_sums_do_not_drift(dtype):
    x, tolerance = np.full((1_000_003, 2), 0.1, dtype), 1e-7 if dtype is np.float32 else 1e-13
    assert_allclose(on_nodes(lambda x: x.mean(0), x), x[0], tolerance)
    assert_allclose(sw.vjp(lambda b: x + b, x[0])[1](x)[0] / len(x), x[0], tolerance)
    assert_allclose(sw.batch_norm(x, x[0], x[0], return_statistics=True)[1], x[0], tolerance)


def test_half_floats_accumulate_in_a_wider_type():
    x = np.full((260, 260), 300, np.float16)
    x[::2] = -300
    assert on_nodes(lambda x: abs(x).mean(), x) == on_nodes(np.std, x) == 300
    assert_allclose(slope(lambda x: x.mean() * 1024, x, np.float16), 1024 / x.size, 1e-3)
    assert_array_equal(sw.batch_norm(x, np.ones_like(x[0]), np.zeros_like(x[0])), x / 300, strict=True)
    assert_array_equal(slope(lambda t: sw.embedding(t, [0] * 4096), [1, 1], np.float16), [4096, 0])


def test_normalisation_survives_a_large_mean():
    x = np.float32([[1e4 - 1], [1e4 + 1]])
    assert_allclose(sw.batch_norm(x, np.float32([1]), np.float32([0])), [[-1], [1]], 1e-5)
    assert_allclose(sw.layer_norm(x.T), [[-1, 1]], 1e-5)


def test_batch_norm_with_given_statistics():
    graph = sw.Graph()
    arrays = {"x": [[1.0, 2], [5, 8]], "scale": [2.0, -1], "bias": [0.5, 0], "mean": [1.0, 4], "variance": [3.0, 15]}
    y = sw.batch_norm(*itertools.starmap(graph.variable, arrays.items()), eps=1)
    validate(graph, expected={y: np.array([[0.5, 0.5], [4.5, -1]])})


def test_clip_by_norm_survives_squares_that_overflow():
    assert_allclose(sw.clip_by_norm(np.float32([3e30, 4e30]), 5), [3, 4], 1e-6)


def test_an_empty_batch_gives_zero_loss_and_zero_gradients():
    def loss(scale, w):
        x = sw.batch_norm(np.zeros((0, 2, 3)), scale, scale)
        return sw.softmax_cross_entropy(x.reshape(x.shape[0], -1) @ w, np.zeros(0, int))

    value, gradients = sw.value_and_grad(loss, (0, 1))(np.ones(2), np.ones((6, 4)))
    assert value == 0 and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(
    ("reduction", "weights"),
    [("mean_by_weight", [1.0, -1.0]), ("mean_by_weight", [0.0, 0.0]), ("mean_by_nonzero_weight_count", [0.0, 0.0])],
)
def test_a_zero_divisor_gives_zero_loss_and_zero_gradients(reduction, weights):
    loss = sw.value_and_grad(lambda *arrays: sw.squared_error(*arrays, reduction=reduction), (0, 1, 2))
    value, gradients = loss(np.array([1.0, 5.0]), np.zeros(2), np.array(weights))
    assert value == 0 and not np.any(gradients)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_is_right_to_the_last_places(dtype):
    x = np.concatenate([np.linspace(-7, 7, 20001), np.geomspace(1e-30, 1, 2000), [np.inf, -np.inf, np.nan]]).astype(
        dtype
    )
    assert_allclose(sw.erf(x), [math.erf(value) for value in x], rtol=2 * np.finfo(dtype).eps)


def test_dropout_depends_on_its_seed_alone():
    x = np.ones((301, 301), np.float32)
    y = sw.dropout(x, 0.3, (5, 1))
    assert_array_equal(np.unique(y), np.float32([0, 1 / 0.7]))
    assert_array_equal(sw.dropout(np.asfortranarray(x), 0.3, np.array([5, 1], ">i2")), y)
    assert_array_equal(on_nodes(lambda x, step: sw.dropout(x, 0.3, (5, step)), x, np.array(1), unknown=True), y)
    dropped = y.ravel() == 0
    assert dropped.mean() == pytest.approx(0.3, abs=0.005)
    others = [sw.dropout(x, 0.3, seed).ravel() == 0 for seed in ((5, 2), (1, 5), (6, 0), 5)]
    for other in (*others, np.roll(dropped, 1), np.roll(others[0], 2)):
        assert (dropped & other).mean() == pytest.approx(0.09, abs=0.005)
    assert not sw.dropout(x * np.inf, 1, 0).any()


def test_dropouts_mask_keeps_its_bits():
    # A resumed run must draw the masks of an unbroken one, so the generator is spelt out again in plain integers.
    def splitmix(state, count):
        z = (state + count * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    key = splitmix(splitmix(5, 1) ^ 9, 1)
    draws = np.array([splitmix(key, 1 + i // 2) >> 32 * (i % 2) & 0xFFFFFFFF for i in range(35)]).reshape(5, 7)
    graph = sw.Graph()
    y = sw.dropout(graph.variable("x", np.ones((5, 7))), 0.75, (5, 9))
    kept = draws >= 0.75 * 2**32
    validate(graph, expected={"dropout_mask": kept, y: 4.0 * kept})


def test_nodes_have_the_methods_of_arrays():
    x = np.arange(24.0).reshape(2, 3, 4)
    assert_as_numpy(lambda x: x.mT.transpose(1, 0, 2).reshape(4, -1).T.clip(2, 20).cumsum(0).std(1), x)
    assert_as_numpy(lambda x: x.swapaxes(0, 1).flatten().take([3, 1]).repeat(2).round().astype("i4").min(), x)
    assert_as_numpy(lambda x: sum(x) * len(x) * np.size(x) * np.ndim(x) * np.shape(x)[1], x)


def test_augmented_assignment_rebinds_and_no_result_is_its_input():
    x = y = sw.Graph().constant("x", np.ones(2))
    y += 1
    y *= x
    x.reshape(2).named("same"), x.astype(float).named("same_type"), x[:].named("whole")
    assert (x.name, x.eval().tolist(), y.eval().tolist()) == ("x", [1, 1], [2, 2])


def test_automatic_names_say_what_was_done():
    x = sw.Graph().constant("x", np.ones(2))
    assert [node.name for node in (np.exp(x), np.exp(x), x.sum())] == ["exp", "exp_1", "sum"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.histogram, "numpy.histogram is not supported"),
        (np.emath.sqrt, r"numpy\..*math.*\.sqrt is not supported"),
        (np.spacing, "spacing is not supported"),
        (lambda x: np.add.reduceat(x, [0]), "numpy.add.reduceat is not supported"),
        (lambda x: np.sort(x, order="a"), "numpy.sort does not take these arguments"),
        (lambda x: np.exp(x, dtype=float), "exp.*dtype"),
        (lambda x: operator.iadd(np.ones(2), x), "write a = a \\+ b"),
        (lambda x: operator.setitem(x, 0, 1), "cannot be changed in place"),
        (lambda x: x.astype(object), "dtype must be"),
        (np.asarray, "no value until its graph runs"),
        (lambda x: int(x[0]), "no value until its graph runs"),
    ],
)
def test_what_nodes_cannot_do_is_refused_by_name(function, message):
    with pytest.raises(TypeError, match=message):
        function(sw.Graph().placeholder("x", (2,)))


def test_a_traced_value_can_be_shown_but_cannot_silently_lose_its_gradient():
    def function(x):
        assert (f"{x:.2f}", int(x), float(sw.stop_gradient(x))) == ("2.50", 2, 2.5) and "2.5" in str(x)
        for convert in (float, math.exp, np.asarray, lambda x: x.item()):
            with pytest.raises(TypeError, match=r"gradient would be lost.*sw\.stop_gradient"):
                convert(x)
        return x * x

    assert sw.grad(function)(2.5) == 5
