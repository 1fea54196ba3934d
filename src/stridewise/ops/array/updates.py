"""Replacing slices of an array."""

from collections.abc import Sequence
from types import ModuleType
from typing import Annotated, Any, TypeAlias

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dims import Dim, Shape, Size
from stridewise.core.facts import ALL_INPUTS, AxisMap, AxisRole, Reach
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.ops.array.reshape import broadcast_to
from stridewise.ops.array.slicing import Slice
from stridewise.ops.general import MovementOp, check_same_dtype, lifted

# On each axis the first and the last cell of some slices, or None where a size is unknown. None for no slices.
Hull: TypeAlias = tuple[tuple[int, int] | None, ...] | None


def _per_piece(fill: int) -> AxisRole:
    def follow(pieces: Sequence[Shape], order: Any) -> Any:
        moved = tuple(order.arranged(entries, fill) for entries in pieces)
        return None if None in moved else moved

    return AxisRole(follow)


@register("update_slices")
class UpdateSlices(MovementOp):
    """(x, *pieces) -> x with each piece in the slice that has its `starts` and `steps`

    Each piece lies outside the box round those before it.
    """

    starts: Annotated[tuple[Shape, ...], _per_piece(0)]
    steps: Annotated[tuple[tuple[int, ...], ...], _per_piece(1)]

    linear_in = (ALL_INPUTS,)
    overwrites = True

    def cuts(self, pieces: Sequence[Any]) -> list[Slice]:
        return [Slice(*cut) for cut in zip(self.starts, (piece.shape for piece in pieces), self.steps, strict=True)]

    def infer(self, x: Spec, *pieces: Spec) -> Spec:
        if not 0 < len(pieces) == len(self.starts) == len(self.steps):
            raise ValueError(f"{self.name}: got {len(pieces)} pieces for {len(self.starts)} slices")
        hull = None
        for cut in self.cuts(pieces):
            cut.infer(x)
            if not is_apart(cut, hull):
                raise ValueError(f"{self.name}: {cut} may overlap an earlier slice")
            hull = grown(hull, cut)
        return Spec(x.shape, check_same_dtype(self.name, x, *pieces))

    def unchanged_input(self, *numbers: float | None) -> int | None:
        return 1 if len(self.steps) == 1 and set(self.steps[0]) <= {1} else None

    def axis_map(self, x: Spec, *pieces: Spec) -> AxisMap:
        reach: dict[int, Reach | None] = {}
        for piece, steps in zip(pieces, self.steps, strict=True):
            reach |= {axis: None for axis in range(x.ndim) if (piece.shape[axis], steps[axis]) != (x.shape[axis], 1)}
        return self.aligned((x, *pieces), reach)

    def compute(self, xp: ModuleType, x: Array, *pieces: Array) -> Array:
        self.overwrite(result := x.copy(), *pieces)
        return result

    def overwrite(self, x: Array, *pieces: Array) -> None:
        for cut, piece in zip(self.cuts(pieces), pieces, strict=True):
            x[cut.index()] = piece

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value, *pieces: Value) -> list[Value | None]:
        # The pieces come first, so that dy is dead when it is cleared.
        slices = [cut(dy) if is_wanted else None for cut, is_wanted in zip(self.cuts(pieces), wanted[1:], strict=True)]
        if not wanted[0]:
            return [None, *slices]
        zero = lifted(np.zeros((), dy.dtype), dy)
        return [self(dy, *(broadcast_to(zero, piece.shape) for piece in pieces)), *slices]


def is_apart(cut: Slice, hull: Hull) -> bool:
    """Whether `cut` surely lies outside `hull`."""
    if hull is None:
        return True
    return any(a and b and (a[1] < b[0] or b[1] < a[0]) for a, b in zip(_bounds(cut), hull, strict=True))


def grown(hull: Hull, cut: Slice) -> Hull:
    bounds = _bounds(cut)
    return tuple(a and b and (min(a[0], b[0]), max(a[1], b[1])) for a, b in zip(bounds, hull or bounds, strict=True))


def _bounds(cut: Slice) -> list[tuple[int, int] | None]:
    def ends(start: Size, size: Size, step: int) -> tuple[int, int] | None:
        last = start + (size - 1) * step
        return None if isinstance(start, Dim) or isinstance(last, Dim) else (min(start, last), max(start, last))

    return list(map(ends, cut.starts, cut.sizes, cut.steps))
