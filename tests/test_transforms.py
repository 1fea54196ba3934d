"""vjp, grad and value_and_grad: nesting, ownership and errors. Each op's own gradient is in test_ops.py."""

import gc
import tracemalloc
import weakref
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.testing import layouts

X = np.array([1.0, 2.0, 3.0])
Pair = namedtuple("Pair", "first second")


def test_gradients_are_nested_as_their_arguments_are():
    params = {"a": X, "more": [Pair(2.0, None), OrderedDict(b=np.float32([5, 7]))]}
    got = sw.grad(lambda p: (p["a"] ** 2).sum() * p["more"][0].first + p["more"][1]["b"][1])(params)
    assert_array_equal(got["a"], 4 * X)
    assert got["more"][0] == Pair(14.0, None) and isinstance(got["more"][0], Pair)
    assert isinstance(got["more"][1], OrderedDict)
    assert_array_equal(got["more"][1]["b"], np.float32([0, 1]), strict=True)


def test_nested_results_take_nested_cotangents():
    y, pullback = sw.vjp(lambda x: {"twice": 2 * x, "rest": (x * x, np.argmax(x), 7.0)}, X)
    assert_array_equal(y["rest"][0], X * X)
    assert y["rest"][1:] == (2, 7)
    assert_array_equal(pullback({"rest": ([1, 0, 0], None, 1.0), "twice": X})[0], [4, 4, 6])
    assert_array_equal(pullback({"twice": X, "rest": None})[0], 2 * X)
    with pytest.raises(ValueError, match=r"dy must be a dict with keys \['twice', 'rest'\]"):
        pullback({"twice": X})
    with pytest.raises(ValueError, match=r"dy\['rest'\] must be a tuple of 3"):
        pullback({"twice": X, "rest": (X,)})


def test_argnums_choose_arguments_and_the_rest_pass_untouched():
    def f(a, power, b, *, scale):
        return scale * (a**power * b).sum()

    value, (db, da) = sw.value_and_grad(f, (-1, 0))(X, 2, X + 1, scale=10)
    assert value == 500
    assert_array_equal(db, 10 * X**2)
    assert_array_equal(da, 20 * X * (X + 1))


def test_aux_comes_back_as_plain_values():
    def f(x):
        return (x * x).sum(), {"doubled": 2 * x, "note": "text"}

    (value, aux), gradient = sw.value_and_grad(f, has_aux=True)(X)
    assert value == 14 and aux["note"] == "text" and type(aux["doubled"]) is np.ndarray
    assert_array_equal(gradient, 2 * X)
    assert_array_equal(sw.grad(f, has_aux=True)(X)[1]["doubled"], 2 * X)
    assert_array_equal(sw.vjp(f, X, has_aux=True)[2]["doubled"], 2 * X)


def test_unused_arguments_get_zeros_of_their_type():
    unused = np.ones((2, 3), ">f4").T
    gradient = sw.grad(lambda x, y: x.sum(), 1)(X, unused)
    assert_array_equal(gradient, np.zeros((3, 2), np.float32), strict=True)
    assert_array_equal(sw.grad(lambda x: 1.0)(X), np.zeros(3))


def test_gradients_nest_without_confusing_their_variables():
    assert_allclose(sw.grad(sw.grad(sw.grad(np.sin)))(0.5), -np.cos(0.5))
    assert sw.grad(lambda x: x * sw.grad(lambda y: x + y)(1.0))(1.0) == 1


def test_the_forward_pass_runs_once_and_the_pullback_many_times():
    calls = []
    _, pullback = sw.vjp(lambda x: calls.append(1) or x * x, X)
    assert_array_equal(pullback(X)[0], 2 * X * X)
    assert_array_equal(pullback(-X)[0], -2 * X * X)
    assert calls == [1]


@pytest.mark.parametrize(
    "f", [lambda a, b: a + b, lambda a, b: (a + b).T.T.reshape(2, 3), lambda a, b: (a + b) * 2 / 2]
)
def test_gradients_share_memory_with_nothing(f):
    dy = np.arange(6.0).reshape(2, 3)
    for cotangent, description in layouts(dy):
        da, db = sw.vjp(f, np.ones((2, 3)), np.ones((2, 3)))[1](cotangent)
        da += 1
        assert da.flags.c_contiguous and db.flags.writeable and db.dtype.isnative, description
        assert_array_equal(da, dy + 1)
        assert_array_equal(db, dy)
        assert_array_equal(cotangent, dy)


def test_a_broadcast_gradient_is_a_real_array():
    gradient = sw.grad(np.sum)(X)
    gradient[0] = 5
    assert_array_equal(gradient, [5, 1, 1])


def test_a_fresh_gradient_is_not_copied():
    x = np.ones(1 << 18)
    _, pullback = sw.vjp(lambda x: x * 3.0, x)
    tracemalloc.start()
    pullback(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * x.nbytes


def test_saved_values_go_with_the_pullback_and_need_no_collector():
    gc.disable()
    try:
        y, pullback = sw.vjp(lambda x: sw.max_pool(np.exp(x), 2), np.ones((1, 1, 4)))
        pullback(y)
        watched = weakref.ref(y)
        del y, pullback
        assert watched() is None
    finally:
        gc.enable()


def test_a_leaked_traced_value_is_refused():
    leaked = []
    sw.grad(lambda x: leaked.append(x) or x.sum())(X)
    with pytest.raises(TypeError, match=r"outlived.*has_aux"):
        leaked[0] + 1
    with pytest.raises(TypeError, match="outlived"):
        sw.grad(lambda x: (x * leaked[0]).sum())(X)


def test_grad_works_on_a_graphs_nodes():
    graph = sw.Graph()
    x = graph.placeholder("x", (None,), "float64")
    dx, unused = sw.grad(lambda a, b: (a**3).mean(), (0, 1))(x, x)
    assert_allclose(dx.eval({"x": X}), X**2)
    assert_array_equal(unused.eval({"x": X}), np.zeros(3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sw.grad(lambda x, p: x, 1)(1.0, {"n": np.arange(2)}), TypeError, r"argument 1\['n'\] has dtype int64"),
        (lambda: sw.grad(np.sin)(2), TypeError, "only floats have gradients"),
        (lambda: sw.grad(np.sin)(X), ValueError, r"scalar.*\(3,\)"),
        (lambda: sw.grad(np.argmax)(X), TypeError, "must return a real float"),
        (lambda: sw.grad(lambda x: (x, x))(1.0), TypeError, "has_aux=True"),
        (lambda: sw.grad(np.sin, has_aux=True)(1.0), TypeError, "must return a pair"),
        (lambda: sw.grad(lambda x: None)(1.0), TypeError, "returned None"),
        (lambda: sw.grad(np.sin, 1)(1.0), ValueError, "argnums is 1.*1 positional"),
        (lambda: sw.grad(np.sin, (0, -1))(1.0), ValueError, "twice"),
        (lambda: sw.vjp(np.sin, X)[1](np.ones((2, 3))), ValueError, r"dy has shape \(2, 3\).*\(3,\)"),
        (lambda: sw.vjp(np.sin, X)[1](1.0), ValueError, r"dy has shape \(\)"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
