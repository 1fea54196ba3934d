import array
import dataclasses
import pickle
import subprocess
import sys
from collections import UserList, deque
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.transforms.jit import MAX_TRACES

X = np.array([1.0, 2.0, 3.0])


def counted(f):
    traces = []
    return sw.jit(lambda *args, **kwargs: traces.append(1) or f(*args, **kwargs)), traces


def test_it_traces_once_per_signature():
    f, traces = counted(lambda x, *, power=2: x**power)
    for x in (X, X[::-1], X.astype(">f8"), X + 1):
        assert_array_equal(f(x), x**2)
    assert len(traces) == 1
    assert f(X.astype(np.float32)).dtype == np.float32
    assert_array_equal(f(X[:2]), [1, 4])
    assert_array_equal(f(X, power=3), X**3)
    assert len(traces) == 4


def test_equal_python_numbers_of_other_meaning_are_told_apart():
    f = sw.jit(lambda x, c: x * c)
    assert [f(np.arange(2), c).dtype.kind for c in (1, 1.0)] == ["i", "f"]
    assert [np.signbit(f(X, c)[0]) for c in (0.0, -0.0)] == [False, True]


def test_the_cache_is_bounded():
    f, traces = counted(np.sum)
    for size in [*range(MAX_TRACES + 1), MAX_TRACES, 0]:
        assert f(np.ones(size)) == size
    assert len(traces) == MAX_TRACES + 2


def test_closed_over_arrays_are_captured_and_results_are_fresh():
    offset = X.copy()
    f = sw.jit(lambda p: {"sum": p["x"] + offset, "same": [p["x"], offset], "note": "text", "nothing": None})
    given = X.copy()
    first = f({"x": given})
    offset += 100
    for result in (first["sum"], *first["same"]):
        result[...] = 0
    again = f({"x": given})
    assert_array_equal([again["sum"], *again["same"]], [2 * X, X, X])
    assert (again["note"], again["nothing"]) == ("text", None)


def test_a_jitted_gradient_equals_the_eager_one():
    rng = np.random.default_rng(0)
    params = {"w": rng.standard_normal((4, 2, 3, 3)), "out": rng.standard_normal((36, 5)), "unused": X}
    batch = rng.standard_normal((3, 2, 6, 6)), np.array([0, 4, 2])

    def loss(p, x, labels):
        hidden = sw.max_pool(sw.relu(sw.conv(x, p["w"], padding=1)), 2)
        return sw.softmax_cross_entropy(hidden.reshape(len(x), -1) @ p["out"], labels)

    value, gradients = sw.value_and_grad(loss)(params, *batch)
    jitted_value, jitted = sw.jit(sw.value_and_grad(loss))(params, *batch)
    assert_allclose(jitted_value, value)
    for name in params:
        assert_allclose(jitted[name], gradients[name], atol=1e-12)


def test_it_composes_with_grad_and_itself():
    square = sw.jit(lambda x: (x * x).sum())
    assert_array_equal(sw.grad(square)(X), 2 * X)
    assert sw.jit(lambda x: square(x) + sw.jit(lambda y: (x * y).sum())(X))(X) == 28
    assert_array_equal(sw.grad(lambda w: sw.jit(lambda x: (x * w).sum())(X))(X + 1), X)


def test_errors():
    class Box:
        def __init__(self, content):
            self.content = content

    with pytest.raises(TypeError, match=r"has no value.*np\.where"):
        sw.jit(lambda x: x if x.sum() > 0 else -x)(X)
    with pytest.raises(TypeError, match="type set is neither an array nor hashable"):
        sw.jit(lambda x, options: x)(X, set())
    with pytest.raises(TypeError, match="inside a Box"):
        sw.jit(Box)(X)


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __call__(self, x):
        return x * self.gain

    @sw.jit
    def apply(self, x):
        return self(x)


class Slotted:
    __slots__ = ("gain",)


@dataclasses.dataclass
class Record:
    gain: float = 0


def test_it_traces_again_when_an_object_has_changed():
    for holder in (Holder(), Slotted(), Record(), SimpleNamespace(), type("Settings", (), {}), ModuleType("settings")):
        f, traces = counted(lambda x, s: x * s.gain)
        for holder.gain in (2, 3, 3, 2, X, X.copy(), X + 1):
            assert_array_equal(f(X, holder), X * holder.gain)
        assert len(traces) == 4, holder


@pytest.mark.parametrize("size", [3, 5000])
def test_it_sees_changes_at_any_depth_and_in_place(size):
    model = Holder(layers=[Holder(params={"w": np.ones(size)})], history=deque([1.0]))
    model.layers[0].owner = model
    f, traces = counted(lambda x, m: x * m.layers[0].params["w"].sum() * m.history[-1])
    for _ in range(2):
        assert_array_equal(f(X, model), size * X)
    assert len(traces) == 1
    model.layers[0].params["w"][-1] = 2
    assert_array_equal(f(X, model), (size + 1) * X)
    model.layers[0].params["w"] = np.full(size, 2.0)
    assert_array_equal(f(X, model), 2 * size * X)
    model.history.append(0.5)
    assert_array_equal(f(X, model), size * X)


def test_a_model_or_its_method_is_watched_like_an_argument():
    model = Holder()
    functions = [sw.jit(model), sw.jit(model.__call__), model.apply, sw.jit(partial(Holder.__call__, model))]
    slope = sw.jit(sw.grad(model))
    for model.gain in (2.0, 3.0):
        assert_array_equal([f(X) for f in functions], [model.gain * X] * 4)
        assert slope(np.float64(1)) == model.gain


def test_it_sees_the_state_of_generators_and_graphs():
    f, twin = sw.jit(lambda x, rng: x + rng.random()), np.random.default_rng(0)
    rng = np.random.default_rng(0)
    assert_array_equal([f(X, rng) for _ in range(3)], [X + twin.random() for _ in range(3)])
    graph, scaled = sw.Graph(), sw.jit(lambda x, graph: x * graph["w"].value)
    w = graph.variable("w", 1.0)
    for w.value in (2.0, 3.0):
        assert_array_equal(scaled(X, graph), w.value * X)


def test_an_object_that_keeps_a_traced_value_is_not_traced_for_ever():
    def f(x, layer):
        layer.last = x * 2
        return layer.last

    (jitted, traces), layer = counted(f), Holder()
    assert_array_equal([jitted(X, layer) for _ in range(5)], [2 * X] * 5)
    assert len(traces) == 2


class Exposed:
    def __init__(self, values):
        self.values = values
        self.__array_interface__ = values.__array_interface__


@pytest.mark.parametrize("wrap", [memoryview, bytearray, partial(array.array, "d"), Exposed, deque, UserList])
def test_what_ops_take_as_an_array_is_an_array(wrap):
    f, traces = counted(sw.relu)
    for values in ([1, 2], [3, 4]):
        assert_array_equal(f(wrap(np.uint8(values))), values)
    assert len(traces) == 1


def test_a_range_is_not_an_array():
    assert sw.jit(lambda x, places: sum(x[place] for place in places))(X, range(1, 3)) == 5


def cubes(x, scale=1):
    return scale * (x**3).sum()


@sw.jit
@sw.grad
def decorated(x):
    return cubes(x)


def test_transformed_functions_can_be_pickled():
    for f, expected in [
        (sw.jit(cubes), 36),
        (sw.jit(Holder(gain=2)), 2 * X),
        (Holder(gain=2).apply, 2 * X),
        (decorated, 3 * X**2),
        (sw.grad(partial(cubes, scale=2), (0,)), [6 * X**2]),
    ]:
        assert_array_equal(f(X), expected)
        assert_array_equal(pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(f))))(X), expected)
    assert pickle.loads(pickle.dumps(sw.jit(sw.value_and_grad(cubes))))(X)[0] == 36


def test_workers_can_run_the_jitted_functions_of_a_script():
    pytest.importorskip("joblib")
    script = """
import joblib, numpy as np, stridewise as sw
@sw.jit
def square(x):
    return x * x
calls = [joblib.delayed(f)(np.float64(3)) for f in (square, sw.jit(sw.grad(lambda x: square(x))))]
assert joblib.Parallel(2)(calls) == [9, 6]
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_layers_give_what_they_give_in_a_new_graph():
    def model(x):
        hidden = sw.layers.dropout(sw.layers.batch_norm(sw.layers.dense(x, 3)))
        return sw.layers.dense(hidden, 3).named("y")

    x = np.arange(6.0).reshape(2, 3)
    expected = model(sw.Graph().placeholder("x", x.shape, x.dtype)).eval({"x": x})
    np.testing.assert_allclose(sw.jit(model)(x), expected)
