"""Turning a function into lazy arrays. Steps run together tile by tile, up to one that needs all earlier tiles."""

import math
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.utils import format_bytes

from stridewise.core.dims import known
from stridewise.core.settings import current_settings
from stridewise.core.threads import default_threads
from stridewise.dask._blocks import lazy_array, typical_box
from stridewise.dask._copies import large_bytes, read_again
from stridewise.dask._rules import Chunks, Rule, rule_for
from stridewise.dask._tiles import Tiles, cells
from stridewise.ir.function import Function, Step, needed_steps
from stridewise.ops.math.reduce import Reduce

# A step may read or make so many times what a block needs, as over the colours of an image, whatever the size.
_HARMLESS_EXCESS = 4

_SUMMED_IN = {"f": np.float64, "V": np.float64, "c": np.complex128}  # By kind. That of bfloat16 is V.


class Stages:
    """`inputs` are Dask arrays and NumPy arrays."""

    def __init__(self, name: str, function: Function, inputs: Sequence[Any]) -> None:
        self._name, self._specs = name, list(function.specs)
        self._rules: dict[Step, Rule] = {}
        self._leaves: dict[int, Any] = {}
        self._chunks: dict[int, Chunks] = {}
        for slot, value in zip(function.inputs, inputs, strict=True):
            self._add_leaf(slot, value)
        for step in function.steps:
            self._add(step)

    def lazy(self, slot: int, reads_again: bool = False) -> da.Array:
        """The slot's array. With `reads_again`, a large input is not shared with its other readers."""
        steps = needed_steps(list(self._rules), [slot])
        read = sorted(self._leaves.keys() & {slot, *(source for step in steps for source in step.inputs)})
        sources = {key: self._leaves[key] for key in read if isinstance(self._leaves[key], da.Array)}
        if slot in sources:
            return read_again(sources[slot]) if reads_again else sources[slot].copy()
        chunks, settings = self._chunks[slot], current_settings()
        # Dask runs a block on each core, so only fewer blocks than cores leave any for our own threads.
        threads = max((settings.threads or default_threads()) // math.prod(map(len, chunks)), 1)
        constants = {key: self._leaves[key] for key in read if key not in sources}
        tiles = Tiles(
            [self._rules[step] for step in steps], [*sources], constants, slot, settings._replace(threads=threads)
        )
        self._check_sizes(tiles, chunks)
        return lazy_array(tiles, [*sources.values()], chunks, self._specs[slot].dtype, self._name)

    def _add_leaf(self, slot: int, value: Any) -> None:
        self._leaves[slot] = value
        self._chunks[slot] = value.chunks if isinstance(value, da.Array) else tuple((size,) for size in value.shape)

    def _add(self, step: Step) -> None:
        op, inputs, outputs = step
        if op.new_sizes:
            raise ValueError(
                f"{self._name}: the size of the result of {op.label} depends on the values, so it cannot be computed "
                "block by block; use np.where, or select from the lazy result"
            )
        given, rule = [self._chunks[slot] for slot in inputs], rule_for(step, self._specs)
        if (joined := rule.joined_chunks(given)) > 1 and isinstance(op, Reduce):
            self._add_leaf(outputs[0], self._reduced(op, inputs[0], outputs[0]))
            return
        if joined > 1 and (unwrapped := op.unwrapped()) != op:
            # Its input becomes an array of its own, whose boxes can then go round the ends.
            self._specs.append(self._specs[inputs[0]])
            self._add_leaf(source := len(self._specs) - 1, self.lazy(inputs[0]))
            before, after = (each.axis_map(*rule.given).results[0] for each in (op, unwrapped))
            rule = Rule(Step(unwrapped, (source, *inputs[1:]), outputs), self._specs, set(after) - set(before))
        self._rules[rule.step] = rule
        self._chunks.update(zip(outputs, rule.chunks(given), strict=True))

    def _reduced(self, op: Reduce, source: int, result: int) -> da.Array:
        dtype = self._specs[result].dtype
        options = {} if op.function in ("max", "min") else {"dtype": _SUMMED_IN.get(dtype.kind, dtype)}
        reduce = getattr(np, op.function)
        return reduce(self.lazy(source, reads_again=True), axis=op.axes, keepdims=op.keepdims, **options).astype(dtype)

    def _check_sizes(self, tiles: Tiles, chunks: Chunks) -> None:
        """Refuse a step that makes each block hold much of a large array."""
        middle = typical_box(chunks)
        if not cells(middle):
            return
        boxes, placements = tiles.plan(middle)
        for rule, placed in zip(tiles.rules, placements, strict=True):
            op, inputs, outputs = rule.step
            excess = [rule.joined_chunks([self._chunks[slot] for slot in inputs])]
            for slot, labels, spec in zip(outputs, rule.result_labels, rule.made, strict=True):
                axes = zip(labels, known(spec.shape), boxes.get(slot, ()), strict=False)
                excess.append(math.prod(n // max(end - first, 1) for a, n, (first, end) in axes if a not in rule.axes))
            operands = zip((*placed.inputs, *placed.results), (*rule.given, *rule.made), strict=True)
            size = max(cells(box) * spec.dtype.itemsize for box, spec in operands)
            if max(excess) > _HARMLESS_EXCESS and size > large_bytes():
                raise ValueError(
                    f"{self._name}: {op.label} works on whole axes of an array of shape {rule.made[0].shape}, which "
                    f"takes {format_bytes(size)} for each block; rechunk so that those axes are not cut, or do that "
                    "step in Dask"
                )
