"""General ops in graphs whose sizes are unknown until they are fed."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.core.dtypes import is_float
from stridewise.testing import validate

import records.arrays
import records.elementwise
import records.networks
from harness import as_list, assert_close

GENERAL_RECORDS = [
    record
    for record in (*records.elementwise.RECORDS, *records.arrays.RECORDS, *records.networks.RECORDS)
    if record.name != "update_slices"  # Its pieces must be known not to overlap, which takes their sizes.
]


def placeholders(arrays):
    """A graph in which every size is an unknown of its own, and the feeds."""
    graph = sw.Graph()
    feeds = {graph.placeholder(f"x{i}", [None] * x.ndim, x.dtype): x for i, x in enumerate(arrays)}
    return graph, feeds


@pytest.mark.parametrize("record", GENERAL_RECORDS, ids=lambda record: record.name)
def test_a_saved_graph_of_unknown_sizes_gives_the_eager_results_and_gradients(record, tmp_path):
    @settings(max_examples=record.examples // 2 + 1)
    @given(record.cases, st.integers(0, 2**32))
    def check(case, seed):
        rng, function = np.random.default_rng(seed), case.bind(record.function)
        arrays = case.draw(rng)
        results, pullback = sw.vjp(lambda *nodes: as_list(function(*nodes)), *arrays)
        graph, feeds = placeholders(arrays)
        nodes = as_list(function(*feeds))
        if all(is_float(result.dtype) for result in results):
            cotangents = [rng.standard_normal(result.shape) for result in results]
            nodes += graph.gradients(nodes, list(feeds), cotangents)
            results += pullback(cotangents)
        graph.save(tmp_path / "graph")
        values = sw.load(tmp_path / "graph").run({x.name: feeds[x] for x in feeds}, [node.name for node in nodes])
        for node, result in zip(nodes, results, strict=True):
            assert_close(values[node.name], result)

    check()


def test_an_unknown_size_that_turns_out_to_be_one_is_summed_over():
    graph, (a, b) = placeholders([np.ones((1, 1))] * 2)
    first = graph.gradients((a * b) ** 2, [a, b])
    second = graph.gradients(first[0] ** 2, [a, b])
    for shapes in itertools.product([(1, 1), (3, 1), (1, 2), (3, 2)], repeat=2):
        x, y = (np.random.default_rng(seed).standard_normal(shape) for seed, shape in enumerate(shapes))
        eager = sw.grad(lambda x, y: ((x * y) ** 2).sum(), (0, 1))
        again = sw.grad(lambda x, y, eager=eager: (eager(x, y)[0] ** 2).sum(), (0, 1))
        for node, expected in zip([*first, *second], [*eager(x, y), *again(x, y)], strict=True):
            assert_allclose(node.eval({a: x, b: y}), expected, strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x.reshape(n, -1, 2),
        lambda x, n: x[1:].reshape(-1, 2),
        lambda x, n: x[: n // 2],
        lambda x, n: x[n - 3 :],
        lambda x, n: x[: n - 3],
        lambda x, n: x[-n::2],
        lambda x, n: x[n - 3 :: -1],
        lambda x, n: x[: 1 - n : -2],
        lambda x, n: x[n - 1],
        lambda x, n: np.pad(x, ((0, -n % 4), (n, 0)), "wrap"),
        lambda x, n: np.tile(x, (1, n)),
        lambda x, n: np.array_split(x, 3)[1],
        lambda x, n: np.split(x, [n - 1])[1],
        lambda x, n: n * x / n - (x < n),
        lambda x, n: np.arange(n, -3, -2, like=x),
        lambda x, n: np.full((n, 2), n, like=x),
    ],
)
def test_sizes_serve_as_bounds_widths_and_numbers(function):
    x = sw.Graph().placeholder("x", (None, 4), float)
    y = function(x, x.shape[0])
    for n in (1, 2, 3, 5):
        array = np.arange(4.0 * n).reshape(n, 4)
        assert_array_equal(y.eval({x: array}), function(array, n), strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, array: sw.squared_error(x, array, array[0]),
        lambda x, array: sw.softmax_cross_entropy(array, x),
        lambda x, array: np.broadcast_arrays(array[:1], x)[0] * x,
        lambda x, array: np.concatenate([array, x], 1) @ np.tile(array.T, (2, 1)),
    ],
)
def test_plain_arrays_combine_with_unknown_sizes(function):
    x, array = np.random.default_rng(0).random((2, 3, 4))
    _, feeds = placeholders([x])
    differentiated = sw.value_and_grad(lambda x: function(x, array).sum())
    for node, expected in zip(differentiated(*feeds), differentiated(x), strict=True):
        assert_allclose(node.eval(feeds), expected)


def test_the_ops_that_serve_unknown_sizes_validate():
    x, y = np.array([[2.0]]), np.array([[1.0, 2], [3, 4], [5, 6]])
    graph, feeds = placeholders([x, y])
    a, b = feeds
    (gradient,) = graph.gradients((a * b) ** 2 / b.shape[0], [a])
    steps = np.arange(b.shape[0], like=b)
    expected = {gradient: 2 * x * (y * y).sum() / 3, steps: np.arange(3), "size_value": np.float64(3)}
    validate(graph, feeds, expected, loss=gradient)


def test_shapes_stay_as_simple_as_they_can():
    x = sw.Graph().placeholder("x", ("n", "h", 6))
    n, h, _ = x.shape
    assert x.reshape(n, -1).shape == (n, 6 * h) and x.reshape(-1, h, 3).shape == (2 * n, h, 3)
    assert x[::-1, :, 1:].shape == (n, h, 5) and x[1:].shape == x[:-1].shape
    assert (x + np.ones((5, 1))).shape == (n, 5, 6)
    assert x.reshape(n, -1).eval({x: np.ones((0, 2, 6))}).shape == (0, 12)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: x + y, "cannot be broadcast"),
        (lambda x, y: np.split(x, 2)[0], "do not fit"),
        (lambda x, y: x.reshape(-1, 2), "do not fit"),
        (lambda x, y: x[3], "out of range"),
        (lambda x, y: x[-4], "out of range"),
        (lambda x, y: np.squeeze(x), "say which axis"),
        (lambda x, y: sw.squared_error(x, y[:1]), "do not fit"),
        (lambda x, y: sw.squared_error(np.outer(x, y), np.ones((2, 3))), "do not fit"),
    ],
)
def test_what_cannot_be_checked_early_is_refused_when_the_sizes_are_known(function, message):
    _, feeds = placeholders([np.ones(3), np.ones(2)])
    with pytest.raises(ValueError, match=message):
        function(*feeds).eval(feeds)


@pytest.mark.parametrize(("name", "pools"), [("w//2", 0), ("(w//2)//2", 0), ("w//2", 1)])
def test_a_size_named_like_another_graphs_formula_is_its_own(name, pools):
    for symbol, count in (("w", 2), (name, pools), ("w", 2)):
        y = sw.Graph().placeholder("x", (1, 2, symbol))
        for _ in range(count):
            y = sw.softmax(sw.max_pool(y, 2))
        assert sw.softmax(y).reshape(1, -1).eval({"x": np.ones((1, 2, 12))}).shape == (1, 24 >> count)
