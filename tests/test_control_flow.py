"""Branches and loops on nests, with closures, in every way of running. records/control.py has the op by op checks."""

import functools
import gc
import json
import pickle
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.backends.cpu.plans import loops
from stridewise.compiler.compilation import Compilation
from stridewise.storage.graphs import describe, rebuild
from stridewise.testing import check_gradients, validate
from stridewise.transforms.trees import flatten

from records.control import python_cond, python_scan, python_while

RNG = np.random.default_rng(0)
X, W, XS = RNG.standard_normal(3), RNG.standard_normal((3, 3)) / 2, RNG.standard_normal((5, 3))


class Python:
    cond, while_loop, scan = map(staticmethod, (python_cond, python_while, python_scan))


def rnn(flow, x, w, xs):
    def cell(state, row):
        h = np.tanh(state["h"] @ state["w"] + row)
        return {"w": state["w"], "h": h, "sum": state["sum"] + (h * x).sum()}, h

    last, hs = flow.scan(cell, {"h": x, "sum": 0.0, "w": w}, xs, reverse=True)
    return last["sum"], last["w"], hs


def nested(flow, x, w, xs):
    def halve(v):
        return flow.while_loop(lambda v: (v * v).sum() > 0.3, lambda v: np.sin(v @ w) / 2, v)

    def outer(h, row):
        inner, _ = flow.scan(lambda c, r: (c * r + row, r), h, w)
        return flow.cond(row[0] > 0, halve, lambda v: np.cos(v) * x, inner), inner

    return flow.scan(outer, x, xs)


def newton(flow, x, w, xs):
    """The error reaches exactly zero, where the slope of its root is infinite."""
    target = x * x + 1

    def improve(state):
        root = (state[0] + target / state[0]) / 2
        return root, np.sqrt(((root - state[0]) ** 2).sum())

    return flow.while_loop(lambda state: state[1] > 1e-13, improve, (target, 1.0))[0] * w[0] + xs[0]


def indexed(flow, x, w, xs):
    def add_row(state):
        i, total = state
        return i + 1, total * x + xs[(i * 2) % 5] * np.where(i // 2 == 1, 2.0, 1.0) + w[-1 - i % 3]

    return flow.while_loop(lambda state: state[0] < 6, add_row, (0, x))


def swapping(flow, x, w, xs):
    (a, b, c), ys = flow.scan(lambda s, row: ((s[1], s[0] + row, s[0] + row), s[2]), (x, w[0], w[1]), xs)
    return a, b, c, ys


def masked(flow, x, w, xs):
    """Values decide sizes inside a loop, and which of two sizes a branch gives."""

    def step(h, row):
        chosen = flow.cond(row[0] > 0, lambda: (h * row)[row > -0.5], lambda: (h @ w)[row > 0])
        return np.sin(h + np.exp(chosen).sum()), None

    return flow.scan(step, x, xs)[0] if flow is sw else functools.reduce(lambda h, row: step(h, row)[0], xs, x)


PROGRAMS = [rnn, nested, newton, indexed, swapping, masked]


def assert_same(actual, expected):
    for a, b in zip(flatten(actual)[0], flatten(expected)[0], strict=True):
        assert_allclose(a, b, rtol=1e-10, atol=1e-12)


def total(results):
    return sum(np.sin(y).sum() for y in flatten(results)[0] if np.result_type(y).kind == "f")


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("program", PROGRAMS)
def test_results_and_gradients_are_pythons(program, optimize):
    expected = sw.grad(lambda *arrays: total(program(Python, *arrays)), (0, 1, 2))(X, W, XS)
    gradient = sw.grad(lambda *arrays: total(program(sw, *arrays)), (0, 1, 2))
    with sw.config(optimize=optimize):
        for transform in (lambda f: f, sw.jit):
            assert_same(transform(lambda *arrays: program(sw, *arrays))(X, W, XS), program(Python, X, W, XS))
            assert_same(transform(gradient)(X, W, XS), expected)


def graph_of(program, dtype="float64"):
    g = sw.Graph()
    x, xs = g.placeholder("x", (3,), dtype), g.placeholder("xs", (5 if program is indexed else None, 3), dtype)
    loss = total(program(sw, x, g.variable("w", W, dtype), xs)).named("loss")
    g.outputs = [loss, *g.gradients(loss, ["x", "w", "xs"])]
    return g


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_graph_runs_saves_and_validates_them(program, tmp_path):
    g = graph_of(program)
    g.save(tmp_path / "g.safetensors")
    for graph in (g, sw.load(tmp_path / "g.safetensors"), pickle.loads(pickle.dumps(g))):
        assert graph.summary() == g.summary()
        for w, xs in ((W, XS), (W.T, XS if program is indexed else XS[:2])):
            graph["w"].value = w
            expected = sw.value_and_grad(lambda *arrays: total(program(Python, *arrays)), (0, 1, 2))(X, w, xs)
            assert_same(list(graph.run({"x": X, "xs": xs}).values()), expected)
    validate(graph_of(program, "float32" if program is rnn else "float64"), {"x": X, "xs": XS}, loss="loss")


def test_second_gradients():
    check_gradients(lambda *arrays: nested(sw, *arrays), X, W, XS[:2], order=2, samples=2)


def test_fit_trains_through_a_loop():
    g = sw.Graph()
    xs, decay = g.placeholder("xs", (None, 6)), g.variable("decay", np.float32(0.1))
    last, _ = sw.scan(lambda h, x: (h * decay + x, None), np.zeros_like(xs[:, 0]), xs.T)
    loss = ((last - xs @ np.float32(0.7) ** np.arange(5, -1, -1, dtype=np.float32)) ** 2).mean()
    g.fit(loss, {"xs": RNG.standard_normal((64, 6))}, optimizer=sw.optim.SGD(0.05), epochs=30, progress=False)
    assert_allclose(decay.value, 0.7, atol=1e-3)


def test_the_branch_not_taken_is_not_computed_even_from_closures():
    def f(x, table, i):
        return sw.cond(x > 0, lambda: np.sqrt(x) + table[i], lambda: 0.0)

    for transform in (lambda f: f, sw.jit):
        assert transform(sw.value_and_grad(f))(np.array(0.0), X, np.array(7)) == (0, 0)
        assert transform(sw.value_and_grad(f))(np.array(4.0), X, np.array(1)) == (2 + X[1], 0.25)
    with pytest.raises(IndexError, match="index 7 is out of range"):
        sw.jit(f)(np.array(4.0), X, np.array(7))


def test_python_numbers_take_the_type_of_what_they_meet():
    xs = np.float32([1, 2, 3])
    (summed, counted, clock), _ = sw.scan(lambda c, x: ((c[0] + x, c[1] + 1, c[2] + 0.1), None), (0, 0, 0.0), xs)
    assert [(y.dtype.name, y.item()) for y in (summed, counted)] == [("float32", 6), ("int64", 3)]
    assert clock == 0.1 + 0.1 + 0.1
    scaled = sw.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 1, s[1] * s[0]), (1, xs))[1]
    assert_array_equal(scaled, 6 * xs, strict=True)
    assert sw.jit(lambda x: sw.cond(x[0] > 1, np.sum, lambda _: 0, x))(xs).dtype == np.float32


def test_a_body_that_needs_values_runs_in_python():
    def step(carry, i):
        return (carry * W[i] if carry[0] > 0 else -carry), np.sort(sw.stop_gradient(carry))

    def run(flow, x):
        return flow.scan(step, x, np.array([2, 0, 1]), reverse=True)

    assert_same(run(sw, X), run(Python, X))
    assert_same(*(sw.grad(lambda x, flow=flow: total(run(flow, x)))(X) for flow in (sw, Python)))


def test_no_steps_and_no_sharing():
    x = X.copy()

    def double(carry, row):
        carry *= 2
        return carry, carry

    for rows in (0, 2):
        last, ys = sw.scan(double, x, length=rows)
        assert_array_equal(ys, X * 2.0 ** np.arange(1, rows + 1)[:, None])
        assert not np.shares_memory(last, x) and last.flags.writeable
    assert_array_equal(x, X)
    assert_array_equal(sw.grad(lambda x: sw.while_loop(lambda v: False, np.exp, x).sum())(X), np.ones(3))


def test_a_body_sees_unknown_sizes_that_none_of_its_arrays_has():
    g = sw.Graph()
    n, start = g.placeholder("x", (None,)).shape[0], g.placeholder("start", ())
    last, ys = sw.scan(lambda c, _: (c + n, c), start, length=2 * n)
    for size in (3, 0, 1):
        results = g.run({"x": np.zeros(size), "start": 1}, [last, ys])
        assert_same(list(results.values()), [1 + 2 * size**2, 1 + size * np.arange(2 * size)])


@pytest.mark.parametrize("step", [1, 2, -1])
def test_a_slice_that_moves(step):
    def total(x, scan):
        return scan(lambda _, i: (None, x[1:, i : i + 3 * step : step].sum() * x[0, :i].sum()), None, np.arange(-9, 9))[
            1
        ]

    def python_scan(f, _, xs):
        return None, np.stack([f(None, i)[1] for i in xs.tolist()])

    x = np.arange(21.0).reshape(3, 7)
    for transform in (sw.jit, lambda f: sw.jit(sw.grad(lambda x: np.square(f(x)).sum()))):
        got, expected = (transform(lambda x, scan=scan: total(x, scan))(x) for scan in (sw.scan, python_scan))
        np.testing.assert_allclose(got, expected)


def test_a_body_is_compiled_once_and_loops_natively(monkeypatch):
    compiled, start = [], Compilation.__init__
    monkeypatch.setattr(Compilation, "__init__", lambda *args, **kw: compiled.append(1) or start(*args, **kw))
    monkeypatch.setattr(loops, "take_turns", None)
    g = sw.Graph()
    xs, w = g.placeholder("xs", (None, 1, 3), "float64"), g.variable("w", W)
    hs = sw.scan(lambda h, x: (np.tanh(h @ w.T + x)[:, ::-1],) * 2, X[None], xs)[1]
    for rows in (5, 2):
        expected = python_scan(lambda h, x: (np.tanh(h @ W.T + x)[:, ::-1],) * 2, X[None], XS[:rows, None])[1]
        assert_same(hs.eval({xs: XS[:rows, None]}), expected)
    assert len(compiled) == 2
    assert_same(sw.jit(lambda *arrays: indexed(sw, *arrays))(X, W, XS), indexed(Python, X, W, XS))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("function", [np.add, np.multiply, np.floor_divide, np.remainder, np.minimum, np.less_equal])
def test_a_bodys_integer_arithmetic_is_numpys(function, dtype):
    numbers = np.array([np.iinfo(dtype).min, -7, -1, 0, 1, 3, np.iinfo(dtype).max], dtype)
    with np.errstate(all="ignore"):
        expected = function(numbers[:, None], numbers)
    assert_array_equal(sw.scan(lambda _, x: (None, function(x, numbers)), None, numbers)[1], expected, strict=True)


@pytest.mark.parametrize("body", [lambda x: x + 1, np.cumsum], ids=["native", "in_python"])
def test_a_loop_that_never_ends_can_be_interrupted(body):
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
            sw.while_loop(lambda x: x.sum() >= 0, body, np.zeros(2))
    finally:
        signal.signal(signal.SIGVTALRM, previous)


def test_threads_may_share_a_loop():
    f = sw.jit(lambda x: rnn(sw, x, W, np.tile(XS, (200, 1)))[0])
    starts = list(RNG.standard_normal((8, 3)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(f, starts)) == list(map(f, starts))


def test_a_bodys_weights_go_with_its_graph():
    g = graph_of(rnn)
    g.run({"x": X, "xs": XS}, "loss")
    weight = weakref.ref(g["w"].cell.array)
    del g
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sw.scan(lambda c, x: c, X, XS), TypeError, "must return a pair"),
        (lambda: sw.scan(lambda c, x: (c, x), X), ValueError, "length must give"),
        (lambda: sw.scan(lambda c, x: (c, x), X, (XS, W)), ValueError, "steps disagree"),
        (lambda: sw.scan(lambda c, x: (c, x), X, length=-1), ValueError, "length"),
        (lambda: sw.scan(lambda c, x: (c + x, x), np.float32(X), XS), TypeError, "float32 .* makes it float64"),
        (lambda: sw.while_loop(lambda s: True, lambda s: {"b": s["a"]}, {"a": X}), TypeError, r"only the first .*'a'"),
        (lambda: sw.jit(lambda x: sw.while_loop(np.all, lambda s: s if s[0] else -s, x))(X), TypeError, "sw.cond"),
        (lambda: sw.scan(lambda c, i: (c[: int(i)], c), X, np.arange(2)), TypeError, r"makes it float64 \(0,\)"),
        (lambda: sw.scan(lambda c, x: (c, x[x > 0]), X, XS), ValueError, "which values decide"),
        (lambda: sw.scan(lambda c, x: (c[x > 0], x), X, XS), ValueError, "do not fit"),
        (lambda: sw.cond(X > 0, np.sin, np.cos, X), ValueError, "np.where"),
        (lambda: sw.jit(lambda x: sw.cond(x[0] > 0, np.sum, np.sin, x))(X), TypeError, r"\(3,\) from if_false"),
        (lambda: sw.cond(True, X, np.cos), TypeError, "if_true must be a function"),
        (lambda: sw.jit(lambda x: sw.cond(x[0] > 0, lambda: (x, x), lambda: x))(X), TypeError, "must be nested as"),
        (
            lambda: sw.scan(lambda c, x: (sw.layers.dense(c, 3), x), sw.Graph().variable("x", X), XS),
            TypeError,
            "make var",
        ),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("old", "new"),
    [('"carried": 2', '"carried": 9'), ('"scanned": 1', '"scanned": 7'), ('"function": "tanh"', '"function": "isnan"')],
)
def test_a_damaged_body_is_refused(old, new):
    tensors = {}
    text = json.dumps(describe(graph_of(rnn), tensors))
    assert old in text
    with pytest.raises(ValueError):
        rebuild(sw.Graph(), json.loads(text.replace(old, new)), tensors)
