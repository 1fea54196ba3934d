"""Recording ops while they compute, for one call of `vjp`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.core.dtypes import is_differentiable
from stridewise.core.node import Call, Node, ScopedRecorder, Value, current, detached
from stridewise.core.op import Op, as_tuple, inferred_specs
from stridewise.core.values import on_device_of, spec_of
from stridewise.transforms.snapshots import Snapshots


class Traced(Node):
    """A node with its value: an array, a graph's node, or a node of an enclosing tape."""

    __slots__ = ("primal",)

    recorder: "Tape"

    def __init__(self, tape: "Tape", call: Call, index: int, primal: Value) -> None:
        Node.__init__(self, tape, call, index, spec_of(primal))
        self.primal = primal

    def __bool__(self) -> bool:
        return bool(current(self).primal)

    def __deepcopy__(self, memo: Any) -> Value:
        return self.copy()

    def __repr__(self) -> str:
        latest = self if self.alias is None or self.alias.latest is None else self.alias.latest
        return f"Traced({latest.primal!r})"


class Tape(ScopedRecorder):
    """Nodes point to their inputs and the tape to nothing, so values are freed with the pullback."""

    def __init__(self) -> None:
        super().__init__()
        self._snapshots = Snapshots()

    def watch(self, primal: Value) -> Traced:
        return Traced(self, Call(None), 0, detached(primal))

    def owns(self, value: Any) -> bool:
        return isinstance(value, Traced) and value.recorder is self

    def unwrap(self, value: Any) -> Any:
        return value.primal if self.owns(value) else value

    def record(self, op: Op, inputs: Sequence[Value]) -> Any:
        if self.finished:
            raise TypeError(
                f"{op.label}: got a traced value that outlived its call of vjp or grad, as happens when the function "
                "stores one in a list, a global or an attribute; return it instead, with has_aux=True"
            )
        operands = [value.primal if type(value) is Traced and value.recorder is self else value for value in inputs]
        saving = op.for_gradient()
        returned = saving(*operands)
        results = as_tuple(returned)
        # No gradient flows through an integer, so it leaves the tape.
        if len(results) == 1 and not is_differentiable(results[0].dtype):
            return returned
        edges: list[Node | None] = []
        for position, value in enumerate(inputs):
            if operands[position] is not value:
                # Not the node itself, which after a change in place leads to its own readers.
                edges.append(Node(self, value.call, value.index, value.spec))
            else:
                edges.append(None)
                operands[position] = self._saved(value) if saving.grad_reads_inputs() else value
        if type(results[0]) is not np.ndarray:
            # Gradient rules use operators, and a GPU's arrays take no operand from the host.
            operands = [on_device_of(operand, results[0]) for operand in operands]
        call = Call(saving, edges, operands, results)
        if saving is not op:
            results = results[: len(as_tuple(inferred_specs(op, *map(spec_of, operands))))]
        if type(returned) is not tuple or (saving is not op and len(results) == 1):
            return Traced(self, call, 0, results[0]) if is_differentiable(results[0].dtype) else results[0]
        return tuple(
            Traced(self, call, index, result) if is_differentiable(result.dtype) else _own_copy(result)
            for index, result in enumerate(results)
        )

    def _saved(self, value: Value) -> Value:
        """`value` as it is now. The function may change it before the gradient rule reads it."""
        return detached(value) if isinstance(value, Node) else self._snapshots.of(value)

    def lift(self, array: Value, like: Node) -> Value:
        primal = self.unwrap(like)
        return primal.recorder.lift(array, primal) if isinstance(primal, Node) else array


def _own_copy(value: Value) -> Value:
    return detached(value) if isinstance(value, Node) else value.copy()
