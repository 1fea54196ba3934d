"""The adjoint of extending an array past its ends."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Annotated, Any

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.facts import ALL_INPUTS, AxisMap, Reach, per_axis
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.ops.array.pad import MODES, Pad
from stridewise.ops.general import GeneralOp, is_negative, replaced

Pads = tuple[tuple[int, int], ...]


@register("fold_borders")
class FoldBorders(GeneralOp):
    """x -> x without (before, after) cells on each axis. Each of those is added to the cell that its border copies."""

    pads: Annotated[Pads, per_axis((0, 0))]
    borders: Annotated[tuple[str, ...], per_axis("constant")]

    linear_in = (ALL_INPUTS,)

    def axis_map(self, x: Spec) -> AxisMap:
        return self.aligned([x], dict(enumerate(map(_folded_reach, self.pads, self.borders))))

    def infer(self, x: Spec) -> Spec:
        if not len(self.pads) == len(self.borders) == x.ndim or not set(self.borders) <= set(MODES):
            raise ValueError(f"{self.name}: needs a pair of pads and a border for each axis of shape {x.shape}")
        shape = tuple(size - sum(pair) for size, pair in zip(x.shape, self.pads, strict=True))
        if any(map(is_negative, (*shape, *sum(self.pads, ())))):
            raise ValueError(f"{self.name}: an array of shape {x.shape} does not have the pads {self.pads}")
        return Spec(shape, x.dtype)

    def compute(self, xp: ModuleType, x: Array) -> Array:
        return self._folded(x, 0)

    def _folded(self, x: Array, axis: int) -> Array:
        """A new array, folded from `axis` on. The bulk of x is copied only once."""
        if axis == x.ndim:
            return x.copy()
        (before, after), border = self.pads[axis], self.borders[axis]
        size, lead = x.shape[axis] - before - after, (slice(None),) * axis
        result = self._folded(x[(*lead, slice(before, before + size))], axis + 1)
        if border == "constant" or not before + after or not result.size:
            return result
        for positions, cells in _border_runs(size, before, after, border):
            part = x[(*lead, positions)].sum(axis, keepdims=True) if border == "edge" else x[(*lead, positions)]
            result[(*lead, cells)] += self._folded(part, axis + 1) if any(map(any, self.pads[axis + 1 :])) else part
        return result

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [extended(dy, range(dy.ndim), self.pads, self.borders)]


@functools.lru_cache(64)
def _border_runs(size: int, before: int, after: int, border: str) -> list[tuple[slice, slice]]:
    """Runs of a border's positions, each with the cells that it copies: neighbours, or for "edge" just one."""
    cells, runs = Pad(((before, after),), border).compute(np, np.arange(size)).tolist(), []
    for start, stop in (0, before), (before + size, len(cells)):
        while start < stop:
            first = cells[start]
            step, end = cells[min(start + 1, stop - 1)] - first, start + 1
            while end < stop and cells[end] - cells[end - 1] == step and (step or border == "edge"):
                end += 1
            past = cells[end - 1] + (step or 1)
            runs.append((slice(start, end), slice(first, None if past < 0 else past, step or 1)))
            start = end
    return runs


def _folded_reach(pads: tuple[int, int], border: str) -> Reach | None:
    """It passes the end of the input from every cell to which a border is added."""
    before, after = pads
    if border == "constant" or pads == (0, 0):
        return Reach(-before, before)
    return None if border == "wrap" else Reach(before + 1, before + 2 * after + 1)


def reach_of(taps: int, pads: tuple[int, int], border: str) -> Reach | None:
    """How far a window reads along a padded axis. Near the ends, that takes in the cells that the border copies."""
    before, after = pads
    if border == "constant" or pads == (0, 0):
        return Reach(before, taps - 1 - before)
    if border == "wrap":
        return None
    copied = (0, 0) if border == "edge" else pads
    return Reach(max(before, before + after + copied[1] - (taps - 1)), max(taps - 1 - before, copied[0]))


def extended(x: Value, axes: Sequence[int], pads: Pads, borders: Sequence[str], cval: float = 0) -> Value:
    """x with its borders. Where a constant border crosses another, it is the constant."""
    for mode in MODES:
        widths: Any = ((0, 0),) * x.ndim
        for axis, pair, border in zip(axes, pads, borders, strict=True):
            widths = replaced(widths, axis, pair) if border == mode else widths
        if any(map(any, widths)):
            x = Pad(widths, mode, cval if mode == "constant" else 0)(x)
    return x
