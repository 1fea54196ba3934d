"""Checking a graph's gradients, on a float64 twin of it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.builder.lowering import lower
from stridewise.builder.mode import ancestors
from stridewise.builder.nodes import GraphNode
from stridewise.core.backend import Array
from stridewise.core.dtypes import DType, is_complex, is_inexact, widest
from stridewise.core.node import Value
from stridewise.core.op import Op, as_tuple
from stridewise.core.spec import Spec
from stridewise.ir.function import Function, Step, evaluate
from stridewise.ops.array.casts import StopGradient
from stridewise.ops.array.complex_parts import Complex, parts
from stridewise.ops.backprop import calls_between
from stridewise.ops.control.bodies import Control
from stridewise.testing.gradients import Check


class Twin:
    """What `losses` need of a graph, in float64, with a placeholder through which to move each of `wrt`.

    `values` holds the arrays of the original's nodes. What a stop-gradient gives is held at that
    value, so that finite differences ignore what the gradient ignores.
    """

    def __init__(
        self, losses: Sequence[GraphNode], wrt: Sequence[GraphNode], values: Mapping[GraphNode, Array], training: bool
    ) -> None:
        self.graph, self.wrt = GraphBuilder(), wrt
        self.feeds: dict[GraphNode, Array] = {}
        # Even a placeholder that the losses do not read may give them a size.
        fed = [node for node in values if node.kind == "placeholder"]
        function, leaves, slots = lower([*losses, *wrt], fed, training)
        nodes = {slot: node for node, slot in reversed(slots.items())}
        twins = {node: self._fed(node, values[node]) for node in (*fed, *leaves)}
        # A real leaf is its own handle. Others get theirs added, one for each part.
        direct = {node for node in wrt if node in twins and not is_complex(node.dtype)}
        self.handles = {
            node: [twins[node]] if node in direct else [self._fed(node, x) for x in parts(np.zeros_like(values[node]))]
            for node in wrt
        }

        def moved(slot: int, value: Value) -> Value:
            for node, handles in self.handles.items():
                if slots[node] == slot and node not in direct:
                    value = value + (Complex()(*handles) if is_complex(node.dtype) else handles[0])
            return value

        def apply(step: Step, operands: list[Value]) -> Value:
            if isinstance(step.op, StopGradient):
                results = self._fed(nodes[step.outputs[0]], values[nodes[step.outputs[0]]])
            else:
                results = _in_float64(step.op)(*operands)
            return tuple(map(moved, step.outputs, as_tuple(results)))

        results = evaluate(function, list(map(moved, function.inputs, twins.values())), apply)
        self.losses = [part for loss in results[: len(losses)] for part in parts(loss)]

    def _fed(self, like: GraphNode, array: Array) -> GraphNode:
        node = self.graph.add_leaf("placeholder", None, Spec(like.shape, _wide(array.dtype)))
        self.feeds[node] = array.astype(node.dtype)
        return node

    def check(self, check: Check, masks: Mapping[GraphNode, Any]) -> tuple[list[Op], list[Op]]:
        """Raise if a gradient is wrong. Otherwise give the ops that computed it, and the ops differentiated."""
        handles = [handle for node in self.wrt for handle in self.handles[node]]
        inputs = [
            check.argument(repr(node.name), self.feeds[handle], masks.get(node))
            for node in self.wrt
            for handle in self.handles[node]
        ]
        forward = set(self.graph.calls)
        upstream = [self.graph.add_leaf("placeholder", None, loss.spec) for loss in self.losses]
        gradients = self.graph.gradients(self.losses, handles, upstream)

        def run(outputs: list[GraphNode], fed: list[GraphNode], arrays: Sequence[Array]) -> list[Array]:
            results = self.graph.run(self.feeds | dict(zip(fed, arrays, strict=True)), outputs)
            return [results[node.name] for node in outputs]

        def function(*arrays: Array) -> list[Array]:
            return run(self.losses, handles, arrays)

        def pullback(*arrays: Array) -> list[Array]:
            return run(gradients, handles + upstream, arrays)

        check.one_order(function, pullback, inputs, check.cotangents(function, inputs), "gradient")
        checked = [position for position, argument in enumerate(inputs) if len(argument.elements)]
        backward = [call for call in ancestors([gradients[i] for i in checked], False) if call not in forward]
        between = calls_between(self.losses, [handles[i] for i in checked])
        return [call.op for call in backward if call.op], [call.op for call in between if call.op]


def _wide(dtype: DType) -> DType:
    return widest(dtype) if is_inexact(dtype) else dtype


def _widened(function: Function) -> Function:
    specs = tuple([Spec(shape, _wide(dtype)) for shape, dtype in function.specs])
    steps = tuple([step._replace(op=_in_float64(step.op)) for step in function.steps])
    return dataclasses.replace(function, specs=specs, steps=steps)


def _in_float64(op: Op) -> Op:
    if isinstance(op, Control):
        return op.with_functions(_widened)
    dtypes = {name: _wide(value) for name, value in vars(op).items() if isinstance(value, np.dtype)}
    return dataclasses.replace(op, **dtypes)  # type: ignore[type-var]
