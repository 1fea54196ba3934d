"""Recording ops while they compute, for one call of `vjp`."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.core.dtypes import is_float
from stridewise.core.node import Call, Node, Recorder, Value
from stridewise.core.op import Op, as_tuple
from stridewise.core.values import beside, spec_of

# Graphs are level 0. A tape that starts later is nested deeper, and so records first.
_next_level = itertools.count(1).__next__


class Traced(Node):
    """A node with its value: an array, a graph's node, or a node of an enclosing tape."""

    __slots__ = ("primal",)

    def __init__(self, tape: "Tape", call: Call, index: int, primal: Value) -> None:
        super().__init__(tape, call, index, spec_of(primal))
        self.primal = primal

    def __bool__(self) -> bool:
        return bool(self.primal)

    def __repr__(self) -> str:
        return f"Traced({self.primal!r})"


class Tape(Recorder):
    """Nodes point to their inputs and the tape to nothing, so values are freed with the pullback."""

    def __init__(self) -> None:
        self.level = _next_level()
        self._finished = False

    def __enter__(self) -> "Tape":
        return self

    def __exit__(self, *exception: object) -> None:
        self._finished = True

    def watch(self, primal: Value) -> Traced:
        return Traced(self, Call(None), 0, primal)

    def owns(self, value: Any) -> bool:
        return isinstance(value, Traced) and value.recorder is self

    def unwrap(self, value: Any) -> Any:
        return value.primal if self.owns(value) else value

    def record(self, op: Op, inputs: Sequence[Value]) -> Any:
        if self._finished:
            raise TypeError(
                f"{op.label}: got a traced value that outlived its call of vjp or grad, as happens when the function "
                "stores one in a list, a global or an attribute; return it instead, with has_aux=True"
            )
        operands = [self.unwrap(value) for value in inputs]
        saving = op.for_gradient()
        returned = saving(*operands)
        results = as_tuple(returned)
        if type(results[0]) is not np.ndarray:
            # Gradient rules use operators, and a GPU's arrays take no operand from the host.
            operands = [beside(operand, results[0]) for operand in operands]
        call = Call(saving, [value if self.owns(value) else None for value in inputs], operands, results)
        # No gradient flows through an integer, so it leaves the tape.
        nodes = tuple(
            Traced(self, call, index, result) if is_float(result.dtype) else result
            for index, result in enumerate(call.results)
        )
        return nodes if saving is op and type(returned) is tuple else nodes[0]

    def lift(self, array: Value, like: Node) -> Value:
        primal = self.unwrap(like)
        return primal.recorder.lift(array, primal) if isinstance(primal, Node) else array
