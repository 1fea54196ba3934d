import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.graph.jit import MAX_TRACES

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
    for array in (first["sum"], *first["same"]):
        array[...] = 0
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
