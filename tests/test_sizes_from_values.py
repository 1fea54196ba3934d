"""Sizes that follow from values: NumPy on plain arrays is the reference for graphs, jit, files and ONNX Runtime."""

import numpy as np
import pytest

import stridewise as sw

from harness import as_list

RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(4, 5))
# Some, none, one and all of the elements are positive, and the last has other sizes and ties.
ARRAYS = [NOISE, -abs(NOISE), np.where(np.max(NOISE) == NOISE, 1, -abs(NOISE)), abs(NOISE), np.rint(NOISE[1:] * 2) / 2]


def positive(x):
    return (x > 0).sum()


def unique_rows(x):
    rows, first, inverse, counts = np.unique((x > 0)[:, :2].astype(np.int32), True, True, True, axis=0)
    return rows, first, inverse.ravel(), counts  # NumPy 2.0.0 alone gives the inverse a second axis.


FUNCTIONS = {
    "mask": lambda x: np.tanh(x[x > 0]) * 2,
    "mask of rows": lambda x: x[x[:, 0] > 0] @ np.arange(5.0),
    "mask of columns": lambda x: x[:, x[0] > 0],
    "two with one mask": lambda x: x[(mask := x > 0)] * np.sin(x)[mask],
    "two with equal masks": lambda x: x[x > 0] * np.sin(x)[x > 0],
    "mask of a selection": lambda x: (y := x[x > 0])[y < 1].sum() + y,
    "only the size": lambda x: x * x[x > 0].shape[0],
    "joined": lambda x: np.concatenate([x[x > 0], x[0], x[x < -1]]),
    "nonzero": lambda x: (*np.nonzero(np.maximum(x, 0)), *np.where(x > 1), np.flatnonzero(x > 0), np.argwhere(x > 0)),
    "compress": lambda x: (np.compress(x[0] > 0, x, axis=1), np.extract(x > 0, x)),
    "unique": lambda x: np.unique(x, return_index=True, return_inverse=True, return_counts=True),
    "unique of a selection": lambda x: np.unique(x[x > 0], return_counts=True),
    "unique rows": unique_rows,
    "slice": lambda x: (x.ravel()[: positive(x)], x.ravel()[positive(x) - 8 :], x[:, positive(x) % 5 :: -2]),
    "range": lambda x: np.arange(positive(x) - 3, like=x) * x[0, 0],
    "zeros": lambda x: np.zeros((positive(x), 2), like=x) + x[0, :2],
    "ones": lambda x: np.ones(positive(x), like=x) * x[0, 0],
    "shape": lambda x: np.broadcast_to(x[0], (positive(x), 5)).reshape(positive(x) * 5),
    "repeat": lambda x: (np.repeat(x, (x > 0).sum(axis=1), axis=0), np.repeat(x[0], positive(x))),
    "sort": lambda x: (np.sort(x, axis=0), np.argsort(x, axis=None, kind="stable"), np.sort(x[x > 0])),
    "top_k": lambda x: sw.top_k(x.ravel(), positive(x)),
}
each_function = pytest.mark.parametrize("f", FUNCTIONS.values(), ids=list(FUNCTIONS))


def graph_of(f):
    graph = sw.Graph()
    graph.outputs = as_list(f(graph.placeholder("x", (None, 5), np.float64)))
    return graph


def assert_same(got, want):
    for a, b in zip(as_list(got), as_list(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-12, strict=True)


@each_function
def test_graphs_files_and_jit_agree_with_numpy(f, tmp_path):
    graph, jitted = graph_of(f), sw.jit(f)
    graph.save(tmp_path / "graph.safetensors")
    loaded = sw.load(tmp_path / "graph.safetensors")
    assert str(graph.summary()) == str(loaded.summary())
    for x in [*ARRAYS, NOISE]:
        assert_same(jitted(x), f(x))
        assert_same(list(graph.run({"x": x}).values()), f(x))
        with sw.config(optimize=False):
            assert_same(list(loaded.run({"x": x}).values()), f(x))


@each_function
def test_onnx_runtime_and_the_importer_read_the_export(f, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    sw.onnx.save(graph_of(f), path := tmp_path / "model.onnx")
    session, loaded = onnxruntime.InferenceSession(path), sw.onnx.load(path)
    for x in ARRAYS:
        assert_same(session.run(None, {"x": x}), f(x))
        assert_same(list(loaded.run({"x": x}).values()), f(x))


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in ("nonzero", "unique rows")])
def test_gradients(name):
    def loss(x):
        return sum(np.sin(y).sum() for y in as_list(FUNCTIONS[name](x)) if y.dtype == float)

    sw.testing.check_gradients(loss, NOISE, order=2)
    graph, jitted = graph_of(loss), sw.jit(sw.grad(loss))
    (dx,) = graph.gradients(graph.outputs, graph["x"])
    for x in ARRAYS:
        assert_same(jitted(x), sw.grad(loss)(x))
        assert_same(dx.eval({"x": x}), sw.grad(loss)(x))


def masked_network():
    graph = sw.Graph()
    x = graph.placeholder("x", (None, 8, 6, 6))
    w = [graph.variable(f"w{n}", RNG.normal(size=(8, 8, 3, 3)) / 9, np.float32) for n in range(2)]
    chosen = sw.relu(sw.conv(x, w[0]))[x[:, 0, 0, 0] > 0]
    np.square(sw.relu(sw.conv(chosen, w[1]))).mean().named("loss")
    return graph, {"x": RNG.normal(size=(16, 8, 6, 6)).astype(np.float32)}


def test_both_sides_of_a_mask_are_optimised():
    from stridewise.cli.profile import profile

    graph, feeds = masked_network()
    steps, fallbacks = profile([graph["loss"]], {graph["x"]: feeds["x"]}, runs=1)
    convolutions = [step for step in steps if step.label.startswith("conv+")]
    assert [step.shape[0] for step in convolutions] == [16, (feeds["x"][:, 0, 0, 0] > 0).sum()]
    assert "nonzero" in [step.label for step in steps] and not fallbacks


def test_a_network_with_a_mask_validates_and_trains():
    graph, feeds = masked_network()
    sw.testing.validate(graph, feeds)
    before = graph["loss"].eval(feeds)
    graph.fit("loss", feeds, optimizer=sw.optim.Adam(0.01), epochs=5, batch_size=16)
    assert graph["loss"].eval(feeds) < before / 2


def test_a_run_computes_only_the_sizes_that_it_needs():
    graph = sw.Graph()
    x, y = graph.placeholder("x", (None,)), graph.placeholder("y", (None,))
    kept, head = x[x > 0], y[: (y > 0).sum()]
    assert graph.default_outputs() == [kept, head]
    assert kept.eval({"x": [1, -1, 2]}).tolist() == [1, 2]


def test_results_belong_to_the_caller():
    x = abs(NOISE)
    results = sw.jit(lambda x: (x, x[: positive(x)], y := x * 2, y))(x)
    assert not any(np.shares_memory(a, b) for n, a in enumerate(results) for b in (x, *results[:n]))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: np.repeat(x[0], np.sign(x[0]).astype(int) - 1), "repeats must not be negative"),
        (lambda x: np.zeros((positive(x) - 99,), like=x), "cannot be broadcast"),
        (lambda x: x[x[x > 0] > 0], "do not fit"),
        (lambda x: sw.top_k(x, positive(x) + 6), "k must be from 0 to 5"),
        (lambda x: x[: x[0, 0]], "must be a known number of integers"),
        (lambda x: len(x[x > 0]), "unknown"),
    ],
)
def test_bad_sizes_are_refused(f, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sw.jit(f)(NOISE)
