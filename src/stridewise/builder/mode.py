"""Training and inference mode: the op that chooses by it, and walks that follow only the chosen side."""

import functools
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from stridewise.builder.nodes import GraphNode, Update
from stridewise.core.dims import shapes_differ
from stridewise.core.node import Value
from stridewise.core.op import Op, register
from stridewise.core.recorder import Call
from stridewise.core.spec import Spec
from stridewise.ir.tracing import needed_calls
from stridewise.ops.array.casts import Unrounded
from stridewise.ops.quantized.codes import StraightThrough


@register("by_mode")
class ByMode(Op):
    """(in training, in inference) -> one of them. A run computes only that one; outside a graph it is the second."""

    takes_complex = True

    def infer(self, training: Spec, inference: Spec) -> Spec:
        if shapes_differ(training.shape, inference.shape) or training.dtype != inference.dtype:
            raise ValueError(
                f"by_mode: the training value is {training.dtype} {training.shape} and the inference value "
                f"{inference.dtype} {inference.shape}, but they must agree"
            )
        return inference

    def compute(self, xp: ModuleType, training: Any, inference: Any) -> Any:
        return inference.copy()

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, *inputs: Value) -> list[Value | None]:
        zeros = np.zeros_like(dy)
        return [self(dy, zeros) if wanted[0] else None, self(zeros, dy) if wanted[1] else None]

    def flops(self, *inputs: Spec) -> int:
        return 0


def chosen_input(training: bool, call: Call) -> GraphNode | None:
    """The input that a run takes for the call's result, if the op only chooses one."""
    if isinstance(call.op, (ByMode, Unrounded, StraightThrough)):
        chosen: GraphNode = call.inputs[0 if training and isinstance(call.op, ByMode) else 1]
        return chosen
    return None


def chosen_for_gradient(call: Call) -> GraphNode | None:
    """The same in training mode, for a function that is yet to be differentiated."""
    return None if isinstance(call.op, StraightThrough) else chosen_input(True, call)


def live_inputs(call: Call, training: bool) -> Sequence[GraphNode]:
    return call.inputs if (chosen := chosen_input(training, call)) is None else [chosen]


def ancestors(nodes: Iterable[GraphNode], training: bool) -> list[Call]:
    """The calls, leaves included, that `nodes` need in this mode. Inputs come before their readers."""
    return needed_calls(nodes, functools.partial(chosen_input, training))


def triggered(updates: Sequence[Update], outputs: Iterable[GraphNode]) -> list[Update]:
    """The updates that a run of `outputs` in training mode sets off."""
    computed = set(ancestors(outputs, training=True)) if updates else set()
    return [update for update in updates if update.trigger.call in computed]
