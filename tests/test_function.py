"""`Function`, with `trace`, `evaluate` and `verify`: alone, under each recorder, and as an op's attribute."""

import dataclasses
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.compiler.program import Computation
from stridewise.compiler.runner import Runner
from stridewise.core.dims import symbol
from stridewise.core.op import OPS, Op, register
from stridewise.core.spec import Spec
from stridewise.core.values import spec_of
from stridewise.ir.function import Function, evaluate, verify
from stridewise.ir.sizes import Substitution, holds_unknown_size
from stridewise.ir.tracing import trace

X = np.array([0.5, 1.0, 2.0])
ANY_LENGTH = Spec((symbol("n"),), X.dtype)


def through_a_function(f, *arguments):
    function, captured = trace(lambda *inputs: [f(*inputs)], list(map(spec_of, arguments)))
    verify(function)
    return evaluate(function, [*arguments, *captured])[0]


def test_equality_goes_by_structure_and_not_by_names_captures_or_dead_steps():
    def with_a_dead_step(x):
        np.cos(x + 5)
        return [np.sin(x) * 3]

    a, b = trace(lambda x: [np.sin(x) * 2], [spec_of(X)], ["x"]), trace(with_a_dead_step, [spec_of(X)], ["y"])
    assert a.function == b.function and hash(a.function) == hash(b.function)
    assert (a.captured, b.captured) == ([2], [3])
    assert a.function != trace(lambda x: [np.cos(x) * 2], [spec_of(X)]).function
    assert a.function != trace(lambda x: [np.sin(x) * 2], [ANY_LENGTH]).function
    with pytest.raises(dataclasses.FrozenInstanceError):
        a.function.steps = ()


def test_a_capture_is_the_value_as_it_was_when_read():
    def f(x):
        plain, outer = np.ones(3), x * 1
        function, captured = trace(lambda y: [y * plain + outer], [spec_of(X)])
        plain += 1
        outer += 1
        return evaluate(function, [x, *captured])[0]

    for result in (f(X), sw.jit(f)(X), sw.vjp(f, X)[0]):
        assert_array_equal(result, 2 * X)


def test_a_trace_nests_inside_and_round_tapes_and_traces():
    def f(w):
        slope = sw.grad(lambda y: through_a_function(lambda z: np.sin(z * w), y).sum())
        return through_a_function(slope, X).sum()

    expected = np.cos(X * X) - X * X * np.sin(X * X)
    assert_allclose(sw.grad(f)(X), expected)
    assert_allclose(sw.jit(sw.grad(f))(X), expected)


def test_a_trace_captures_the_nodes_and_sizes_of_a_graph():
    g = sw.Graph()
    x, w = g.placeholder("x", (None, 2), float), g.variable("w", 3.0)
    y = through_a_function(lambda x: (x * w).reshape(2 * x.shape[0]), x)
    (dw,) = g.gradients(y, w)
    for rows in (1, 4):
        assert_array_equal(y.eval({x: np.ones((rows, 2))}), np.full(2 * rows, 3))
        assert dw.eval({x: np.ones((rows, 2))}) == 2 * rows


def test_a_bare_function_compiles_for_any_size():
    function, captured = trace(lambda x: [np.tanh(x * 2).reshape(x.shape[0], 1)], [ANY_LENGTH])
    runner, computation = Runner(), Computation(function, captured)
    for x in (X, X[:2]):
        assert_allclose(runner(computation, [x])[0], np.tanh(x * 2)[:, None])


def test_an_op_holds_a_function_and_sizes_reach_into_it():
    @register("call")
    class Call(Op):
        body: Function

        def infer(self, x):
            return self.body.specs[self.body.outputs[0]]

        def compute(self, xp, x):
            return evaluate(self.body, [x])[0]

    del OPS["call"]

    def f(x):
        return [np.exp(x).reshape(x.shape[0], 1)]

    op = Call(trace(f, [ANY_LENGTH]).function)
    assert holds_unknown_size(op)
    assert Substitution({"n": 3})(op) == Call(trace(f, [spec_of(X)]).function)
    g = sw.Graph()
    y = op(g.placeholder("x", ("n",), float))
    for x in (X, X[:2]):
        assert_allclose(y.eval({"x": x}), np.exp(x)[:, None])


def test_evaluate_frees_each_value_after_its_last_use():
    function, _ = trace(lambda x: [np.sin(np.cos(np.exp(np.tanh(x))))], [spec_of(X)])
    made, alive = [], []

    def apply(step, operands):
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(result := step.op(*operands)))
        return result

    evaluate(function, [X], apply)
    assert alive == [0, 1, 1, 1]


def test_verify_names_each_kind_of_fault():
    function, _ = trace(lambda x: [np.sin(np.cos(x))], [spec_of(X)])
    faults = [
        ({"steps": function.steps[::-1]}, "read before"),
        ({"outputs": (7,)}, "read before"),
        ({"steps": function.steps * 2}, "written twice"),
        ({"specs": (*function.specs[:2], Spec((4,), X.dtype))}, "sin gives"),
    ]
    for change, message in faults:
        with pytest.raises(ValueError, match=message):
            verify(dataclasses.replace(function, **change))


def test_a_nested_jit_becomes_part_of_the_outer_function():
    inner = sw.jit(lambda x: np.sin(x) * 2)
    assert trace(lambda x: [inner(x)], [ANY_LENGTH]).function == trace(lambda x: [np.sin(x) * 2], [ANY_LENGTH]).function


def test_a_value_that_outlives_its_trace_is_refused():
    kept = []
    trace(lambda x: kept.append(x) or [x], [spec_of(X)])
    with pytest.raises(TypeError, match="outlived"):
        kept[0] + 1
