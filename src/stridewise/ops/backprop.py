"""Reverse-mode differentiation, the same for a tape and for a graph."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from stridewise.core.dtypes import is_complex, is_differentiable
from stridewise.core.node import Node, Value
from stridewise.core.recorder import Call
from stridewise.core.spec import Spec
from stridewise.ops.array.casts import cast
from stridewise.ops.array.complex_parts import real
from stridewise.ops.math.reduce import sum_to

Key: TypeAlias = tuple[Call, int]


@np.errstate(all="ignore")
def backpropagate(seeds: Sequence[tuple[Node, Value]], targets: Sequence[Node]) -> list[Value | None]:
    """The gradient at each target, from the cotangents in `seeds`. None means that none reaches it."""
    kept = {_key(target) for target in targets}
    calls = calls_between((node for node, _ in seeds), targets)
    active = set(calls)
    gradients: dict[Key, Value] = {}

    def add(node: Node, gradient: Value) -> None:
        gradient, key = conform(gradient, node.spec), _key(node)
        gradients[key] = gradients[key] + gradient if key in gradients else gradient

    for node, cotangent in seeds:
        add(node, cotangent)
    for call in reversed(calls):
        # Popping frees each cotangent as soon as it has been passed on.
        keys = [(call, index) for index in range(len(call.results))]
        dy = tuple([gradients.get(key) if key in kept else gradients.pop(key, None) for key in keys])
        wanted = [_is_float_node(value) and (value.call in active or _key(value) in kept) for value in call.inputs]
        if call.op is None or not any(wanted) or all(gradient is None for gradient in dy):
            continue
        arrived = (dy, tuple(call.results)) if len(dy) > 1 else (dy[0], call.results[0])
        passed = call.op.grad(wanted, *arrived, *call.operands)
        for value, is_wanted, gradient in zip(call.inputs, wanted, passed, strict=True):
            if is_wanted and gradient is not None:
                add(value, gradient)
    return [gradients.get(_key(target)) for target in targets]


def _key(node: Node) -> Key:
    return node.call, node.index


def _is_float_node(value: Value) -> bool:
    return isinstance(value, Node) and is_differentiable(value.spec.dtype)


def calls_between(outputs: Iterable[Node], targets: Iterable[Node]) -> list[Call]:
    """The calls on a path of floats from a target to an output, inputs first."""
    starts = set(map(_key, targets))
    stack = [node.call for node in outputs]
    ancestors = set(stack)
    while stack:
        for value in stack.pop().inputs:
            if _is_float_node(value) and value.call not in ancestors:
                ancestors.add(value.call)
                stack.append(value.call)
    between: dict[Call, None] = {}
    for call in sorted(ancestors, key=lambda call: call.order):
        for value in call.inputs:
            if _is_float_node(value) and (value.call in between or _key(value) in starts):
                between[call] = None
                break
    return list(between)


def conform(gradient: Value, spec: Spec) -> Value:
    """Undo broadcasting and type promotion, so that no gradient rule has to."""
    if gradient.shape == spec.shape and gradient.dtype == spec.dtype:
        return gradient
    return cast(sum_to(gradient if is_complex(spec.dtype) else real(gradient), spec.shape), spec.dtype)
