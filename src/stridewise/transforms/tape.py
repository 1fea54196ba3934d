"""Recording ops while they compute, for one call of `vjp`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.core.aliasing import is_in_c_order, stands_for_scalar
from stridewise.core.dtypes import is_differentiable
from stridewise.core.node import Node, Value, current, detached
from stridewise.core.op import Op, as_tuple, inferred_specs
from stridewise.core.recorder import Call, ScopedRecorder
from stridewise.core.values import on_device_of, spec_of
from stridewise.transforms.snapshots import Snapshots


class Traced(Node):
    """A node with its value: an array, a graph's node, or a node of an enclosing tape."""

    __slots__ = ("primal",)

    recorder: "Differentiation"

    def __init__(self, tape: "Differentiation", call: Call, index: int, primal: Value) -> None:
        Node.__init__(self, tape, call, index, spec_of(primal))
        self.primal = primal

    def __bool__(self) -> bool:
        return bool(current(self).primal)

    def __deepcopy__(self, memo: Any) -> Value:
        return self.copy()

    def __repr__(self) -> str:
        try:
            return f"Traced({current(self).primal!r})"
        except TypeError:  # It is stale, or its tape has finished. An error's message may be showing it.
            return f"Traced({self.dtype} {self.shape})"


def like_argument(node: Node, argument: Any) -> Node:
    """`node`, which now changes in place as the caller's `argument` would."""
    node.is_scalar, node.in_c_order = stands_for_scalar(argument), is_in_c_order(argument)
    return node


# The call of the arrays that a tape adopts, which have no gradient.
_ADOPTED = Call(None)


class Differentiation(ScopedRecorder):
    """A recorder whose nodes have their values."""

    def owns(self, value: Any) -> bool:
        return isinstance(value, Traced) and value.recorder is self

    def unwrap(self, value: Any) -> Any:
        return value.primal if self.owns(value) else value

    def lift(self, array: Value, like: Node) -> Value:
        primal = self.unwrap(like)
        return primal.recorder.lift(array, primal) if isinstance(primal, Node) else array


class Tape(Differentiation):
    """Nodes point to their inputs and the tape to nothing, so values are freed with the pullback."""

    def __init__(self) -> None:
        super().__init__()
        self._snapshots = Snapshots()

    def watch(self, primal: Value) -> Traced:
        return Traced(self, Call(None), 0, detached(primal))

    def adopt(self, value: Value, like: Node) -> Value:
        return Traced(self, _ADOPTED, 0, value) if is_differentiable(value.dtype) else value

    def is_fixed(self, node: Node) -> bool:
        calls, stack = set(), [node.call]
        while stack:
            if (call := stack.pop()).op is None and call is not _ADOPTED:
                return False
            if call not in calls:
                calls.add(call)
                stack += [edge.call for edge in call.inputs if edge is not None]
        return not isinstance(self.unwrap(node), Node)

    def record(self, op: Op, inputs: Sequence[Value]) -> Any:
        self.check_running(op, "vjp or grad", ", with has_aux=True")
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
            returned = inferred_specs(op, *map(spec_of, operands))
            results = results[: len(as_tuple(returned))]
        if type(returned) is not tuple:
            return Traced(self, call, 0, results[0]) if is_differentiable(results[0].dtype) else results[0]
        return tuple(
            Traced(self, call, index, result) if is_differentiable(result.dtype) else _own_copy(result)
            for index, result in enumerate(results)
        )

    def _saved(self, value: Value) -> Value:
        """`value` as it is now. The function may change it before the gradient rule reads it."""
        return detached(value) if isinstance(value, Node) else self._snapshots.of(value)


def _own_copy(value: Value) -> Value:
    return detached(value) if isinstance(value, Node) else value.copy()
