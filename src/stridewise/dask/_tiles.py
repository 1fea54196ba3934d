"""Computing any box of a function's result from boxes of its inputs."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stridewise.compiler.executables import MAX_PLANS
from stridewise.compiler.program import Computation
from stridewise.compiler.runner import Runner
from stridewise.core.backend import Array
from stridewise.core.dims import known
from stridewise.core.node import Value
from stridewise.core.op import as_tuple
from stridewise.core.settings import Settings, override
from stridewise.core.spec import Spec
from stridewise.core.values import spec_of
from stridewise.dask._rules import Box, Placed, Rule, hull, shape_of
from stridewise.ir.function import Function
from stridewise.ir.tracing import trace
from stridewise.ops.array.slicing import slice_spans


class Plan(NamedTuple):
    boxes: dict[int, Box]  # By slot, all that its readers need.
    placed: list[Placed]  # By rule.


class Tiles:
    """The steps from the slots `sources` and `constants` to the slot `result`. Threads may share it."""

    def __init__(
        self,
        rules: Sequence[Rule],
        sources: Sequence[int],
        constants: Mapping[int, Array],
        result: int,
        settings: Settings,
    ) -> None:
        self.rules, self.sources, self.constants, self.result = rules, sources, constants, result
        self._settings, self._runner = settings, Runner()
        # Blocks away from the ends have equal functions, and so share a plan.
        self._computation: Callable[[Function, tuple[int, ...]], Computation] = functools.lru_cache(4 * MAX_PLANS)(
            lambda function, stored: Computation(function, [constants[slot] for slot in stored])
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Tiles, (self.rules, self.sources, self.constants, self.result, self._settings)

    def plan(self, box: Box) -> Plan:
        boxes, placed = {self.result: box}, []
        for rule in reversed(self.rules):
            placed.append(rule.place([boxes.get(slot) for slot in rule.step.outputs]))
            for slot, read in zip(rule.step.inputs, placed[-1].inputs, strict=True):
                boxes[slot] = tuple(map(hull, read, boxes.get(slot, read)))
        return Plan(boxes, placed[::-1])

    def compute(self, box: Box, windows: Sequence[Array]) -> Array:
        """The result's `box`, from the box that its plan has for each source."""
        plan, fed, stored = self.plan(box), dict(zip(self.sources, windows, strict=True)), {}
        for slot, array in self.constants.items():
            if shape_of(plan.boxes[slot]) == array.shape and not any(first for first, _ in plan.boxes[slot]):
                stored[slot] = array
            else:
                fed[slot] = array[tuple(slice(*extent) for extent in plan.boxes[slot])]
        function = self._function(plan, box, {slot: spec_of(array) for slot, array in (fed | stored).items()})
        with override(**self._settings._asdict()):
            return self._runner(self._computation(function, tuple(stored)), list(fed.values()))[0]

    def _function(self, plan: Plan, box: Box, specs: Mapping[int, Spec]) -> Function:
        def on_windows(*inputs: Value) -> list[Value]:
            values, held = dict(zip(specs, inputs, strict=True)), plan.boxes.copy()

            def cropped(slot: int, part: Box) -> Value:
                pairs = zip(part, held[slot], strict=True)
                return slice_spans(
                    values[slot], [(first - start, end - first, 1) for (first, end), (start, _) in pairs]
                )

            for rule, least in zip(self.rules, plan.placed, strict=True):
                _, read, written = rule.step
                placed = rule.widened(least, [held[slot] for slot in read])
                results = as_tuple(rule.op_for(placed)(*map(cropped, read, placed.inputs)))
                if [known(result.shape) for result in results] != list(map(shape_of, placed.results)):
                    raise ValueError(f"apply: {rule.step.op.label} does not give the shape that its axis_map implies")
                values.update(zip(written, results, strict=True))
                held.update(zip(written, placed.results, strict=True))
            return [cropped(self.result, box)]

        return trace(on_windows, list(specs.values())).function


def cells(box: Box) -> int:
    return math.prod(shape_of(box))
