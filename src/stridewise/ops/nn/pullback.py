"""The gradient, to any order, of an op that has a kernel of its own and also a spelling in simpler ops."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from stridewise.core.backend import Array, on_device
from stridewise.core.dims import shapes_differ
from stridewise.core.dtypes import is_differentiable
from stridewise.core.node import Node, Value
from stridewise.core.op import as_tuple
from stridewise.core.spec import Spec
from stridewise.core.values import spec_of
from stridewise.ir.function import evaluate
from stridewise.ir.tracing import trace
from stridewise.ops.array.creation import zeros_like
from stridewise.ops.backprop import backpropagate
from stridewise.ops.general import GeneralOp


class Expandable(GeneralOp):
    """An op that means its `expansion`. With `saves` it also gives a workspace for its gradient's kernel."""

    saves: bool

    def expansion(self, *inputs: Any) -> tuple[Value, ...]:
        """The results but for the workspace, in simpler ops, for inputs of known sizes."""
        raise NotImplementedError

    def compute(self, xp: ModuleType, *inputs: Array) -> Any:
        results = self.expansion(*inputs)
        if not self.saves:
            return _unless_sole(results)
        workspace = as_tuple(self.infer(*map(spec_of, inputs)))[-1]
        return *results, xp.zeros(workspace.shape, workspace.dtype)

    def for_gradient(self) -> "Expandable":
        return replace(self, saves=True)  # type: ignore[type-var]

    def saving_results(self, dy: Any, y: Any, inputs: Sequence[Value]) -> tuple[list[Value], tuple[Value, ...]]:
        """For `grad`: a cotangent for each plain result, and the results with the workspace."""
        results = y if self.saves else self.for_gradient()(*inputs)
        return _filled(as_tuple(dy)[: len(results) - 1], results[:-1]), results

    def kept_for_gradient(self, results: tuple[Any, ...]) -> tuple[Any, ...]:
        """Those of the results, with the workspace, that the gradient's kernel reads."""
        return results[-1:]


class Pullback(GeneralOp):
    """(*inputs, *cotangents) -> the gradients of the `wanted` inputs of `op`, or of a pullback of one order less

    `wanted` has an entry for each order. The first order's inputs end with what `op` keeps for it, and a device may
    have a kernel for that order. The others differentiate the expansion when they run, once its sizes are known.
    """

    op: Any
    wanted: tuple[tuple[bool, ...], ...]

    def infer(self, *inputs: Spec) -> Any:
        if not self.wanted or self.op.saves:
            raise ValueError(f"{self.name}: needs an order, and an op that saves nothing")
        count = len(self.wanted[0])
        saving = self.op.for_gradient().infer(*inputs[:count])
        results = saving[:-1]
        for wanted in self.wanted:
            chosen = tuple(spec for spec, is_wanted in zip(inputs, wanted, strict=False) if is_wanted)
            if len(wanted) != count or not chosen or not all(is_differentiable(spec.dtype) for spec in chosen):
                raise ValueError(f"{self.name}: cannot give the gradients {wanted} of {count} inputs")
            self._check(inputs[count : count + len(results)], results)
            count, results = count + len(results), chosen
        self._check(inputs[count:], self.op.kept_for_gradient(saving) if len(self.wanted) == 1 else ())
        return _unless_sole(results)

    def _check(self, given: Sequence[Spec], expected: Sequence[Spec]) -> None:
        pairs = zip(given, expected, strict=False)
        if len(given) != len(expected) or any(a.dtype != b.dtype or shapes_differ(a.shape, b.shape) for a, b in pairs):
            raise ValueError(f"{self.name}: got {tuple(given)} for the results {tuple(expected)}")

    def compute(self, xp: ModuleType, *inputs: Array) -> Any:
        places = [place for place, x in enumerate(inputs) if is_differentiable(x.dtype)]

        def derivative(*nodes: Value) -> Sequence[Value]:
            traced = dict(zip(places, nodes, strict=True))
            return self._derivative(len(self.wanted), [traced.get(place, x) for place, x in enumerate(inputs)])

        floats = [inputs[place] for place in places]
        function, captured = trace(derivative, list(map(spec_of, floats)))
        # Copies, since a gradient may be a cotangent itself.
        results = evaluate(function, [*floats, *(on_device(xp, array) for array in captured)])
        return _unless_sole(tuple(result.copy() for result in results))

    def _derivative(self, order: int, inputs: Sequence[Value]) -> Sequence[Value]:
        if order == 0:
            return self.op.expansion(*inputs)
        wanted = self.wanted[order - 1]
        chosen = list(itertools.compress(inputs, wanted))
        seeds = zip(self._derivative(order - 1, inputs[: len(wanted)]), inputs[len(wanted) :], strict=False)
        return _filled(backpropagate([seed for seed in seeds if isinstance(seed[0], Node)], chosen), chosen)

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, *inputs: Value) -> list[Value | None]:
        # What was kept follows from the other inputs, which take its share of the gradient.
        kept = len(self.op.kept_for_gradient((None, None))) if len(self.wanted) == 1 else 0
        own = tuple(wanted[: len(inputs) - kept])
        if not any(own):
            return [None] * len(inputs)
        higher = replace(self, wanted=(*self.wanted, own))  # type: ignore[type-var]
        return [*scattered(own, higher(*inputs[: len(own)], *_filled(as_tuple(dy), as_tuple(y)))), *[None] * kept]

    def flops(self, *inputs: Spec) -> int:
        return int(2 * 3 ** (len(self.wanted) - 1) * self.op.flops(*inputs[: len(self.wanted[0])]))


def scattered(wanted: Sequence[bool], gradients: Any) -> list[Value | None]:
    """One entry for each input, from the gradients of those that are wanted."""
    remaining = iter(as_tuple(gradients))
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def _unless_sole(results: tuple[Any, ...]) -> Any:
    return results if len(results) > 1 else results[0]


def _filled(cotangents: Sequence[Value | None], results: Sequence[Value]) -> list[Value]:
    return [zeros_like(result) if dy is None else dy for dy, result in zip(cotangents, results, strict=True)]
