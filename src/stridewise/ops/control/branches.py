"""Computing one of two functions."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, Self

from stridewise.core.backend import Array
from stridewise.core.dims import Size
from stridewise.core.node import Value
from stridewise.core.op import as_tuple, register
from stridewise.core.spec import Spec
from stridewise.core.values import spec_of
from stridewise.ir.function import Function
from stridewise.ir.sizes import symbols_in
from stridewise.ir.tracing import Closure, trace
from stridewise.ops.array.creation import zeros_like
from stridewise.ops.control.bodies import (
    Body,
    Callee,
    Control,
    OpenAxes,
    Pullback,
    arrived,
    opened,
    pick,
    pullback,
    reads,
    rewired,
    where,
)
from stridewise.ops.general import BOOL

FLAG = Spec((), BOOL)


@register("cond")
class Cond(Control):
    """(predicate, *operands) -> what one branch gives for the operands

    Where the branches' sizes differ, the result has a new one.
    """

    if_true: Body
    if_false: Body
    open_axes: OpenAxes = ()
    new_sizes: tuple[str, ...] = ()

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        for branch in self.functions:
            self.check_specs("its inputs", inputs, [FLAG, *branch.input_specs])
        first, second = (opened(branch.output_specs, self.open_axes, self.new_sizes) for branch in self.functions)
        self.check_specs("the second branch's results", second, first)
        return tuple(first)

    def run(self, xp: ModuleType, callees: Sequence[Callee], inputs: Sequence[Array]) -> Sequence[Array]:
        return callees[0 if inputs[0] else 1](inputs[1:])

    def trimmed(self, needed: Sequence[bool]) -> tuple[Self, list[int], list[int]]:
        outputs = where(needed)
        inputs = where(map(max, *(reads(f, pick(f.outputs, outputs)) for f in self.functions)))
        op = self.with_functions(lambda f: rewired(f, pick(f.inputs, inputs), pick(f.outputs, outputs)))
        return op, [0, *(position + 1 for position in inputs)], outputs

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, *inputs: Value) -> list[Value | None]:
        cotangents, operands = arrived(dy), inputs[1:]
        pullbacks = [
            pullback(branch, where(wanted[1:]), list(cotangents), [*map(spec_of, as_tuple(y))])
            for branch in self.functions
        ]
        reached = sorted({position for backward in pullbacks for position in backward.reached})

        def traced(backward: Pullback) -> Closure:
            def gradients(*values: Value) -> list[Value]:
                found = backward(values[: len(operands)], values[len(operands) :])
                return [found[at] if at in found else zeros_like(values[at]) for at in reached]

            return trace(gradients, [*map(spec_of, given)], stages=True)

        given = [*operands, *cotangents.values()]
        results = branched(inputs[0], traced(pullbacks[0]), traced(pullbacks[1]), given) if reached else ()
        found = dict(zip(reached, results, strict=True))
        return [None, *map(found.get, range(len(operands)))]


def branched(predicate: Value, if_true: Closure, if_false: Closure, operands: Sequence[Value]) -> tuple[Value, ...]:
    """The results of `Cond`. Each branch takes the operands, and then what it has captured."""
    count, first, second = len(operands), if_true.function, if_false.function
    open_axes, pairs = [], dict[tuple[Size, Size], int]()
    for at, (a, b) in enumerate(zip(first.output_specs, second.output_specs, strict=True)):
        for axis, sizes in enumerate(zip(a.shape, b.shape, strict=False)):
            if sizes[0] != sizes[1] or first.own_sizes & symbols_in(sizes[0]):
                open_axes.append((at, axis, pairs.setdefault(sizes, len(pairs))))
    op = Cond(
        _with_unread(first, len(first.inputs), second.input_specs[count:]),
        _with_unread(second, count, first.input_specs[count:]),
        tuple(open_axes),
        tuple([f"size{number}" for number in pairs.values()]),
    )
    return as_tuple(op(predicate, *operands, *if_true.captured, *if_false.captured))


def _with_unread(function: Function, position: int, specs: Sequence[Spec]) -> Function:
    """`function` with more inputs, from `position` on."""
    added, inputs = range(len(function.specs), len(function.specs) + len(specs)), function.inputs
    return Function(
        (*function.specs, *specs),
        (*inputs[:position], *added, *inputs[position:]),
        function.steps,
        function.outputs,
        function.names and function.names + ("unread",) * len(specs),
    )
