"""Order filters over every axis of an array. A gradient goes to the first cell of the window that holds the result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Annotated, Any, Self

import numpy as np

from stridewise.core.arguments import MAX_ARGUMENT
from stridewise.core.backend import Array
from stridewise.core.dims import Shape, known, product, shapes_differ
from stridewise.core.dtypes import FLOAT64, INT64, is_float
from stridewise.core.facts import AxisMap, AxisOrder, Reach, Valid, between
from stridewise.core.node import Value
from stridewise.core.op import Op, register
from stridewise.core.spec import Spec
from stridewise.ops.array.casts import cast, widened
from stridewise.ops.array.reshape import Reshape
from stridewise.ops.general import BOOL
from stridewise.ops.window.unpool import Unpool

BORDERS = ("constant", "edge", "symmetric", "reflect", "wrap")

MAX_RANKED_TAPS = 2**24


def footprint_code(footprint: Array) -> str:
    """A bool array as the `footprint` of a `Neighbourhood`."""
    return "" if footprint.all() else np.where(footprint, b"1", b"0").tobytes().decode()


def _fits_window(footprint: str, op: "Neighbourhood") -> bool:
    return len(footprint) in (0, math.prod(op.size)) and not footprint.strip("01")


def _are_offsets(before: tuple[int, ...], op: "Neighbourhood") -> bool:
    return len(before) == len(op.size) and all(-size <= b < size for b, size in zip(before, op.size, strict=True))


def _are_borders(borders: tuple[str, ...], op: "Neighbourhood") -> bool:
    return len(borders) == len(op.size) and set(borders) <= set(BORDERS)


def _are_sizes(sizes: tuple[int, ...], _: Any) -> bool:
    return all(1 <= size <= MAX_ARGUMENT for size in sizes)


@dataclass(frozen=True, eq=False, repr=False)
class Neighbourhood(Op):
    """An op on the window round each cell of x: `size` cells on each axis, of which `before` lie before that cell.

    `borders` has the names of `numpy.pad`. `footprint` has a 1 or a 0 for each tap in row-major order, or is empty for
    a box.
    """

    size: Annotated[tuple[int, ...], Valid(f"be from 1 to {MAX_ARGUMENT}", _are_sizes)]
    before: Annotated[tuple[int, ...], Valid("lie within the size, on each axis", _are_offsets)]
    borders: Annotated[tuple[str, ...], Valid(f"have one of {BORDERS} for each axis", _are_borders)]
    footprint: Annotated[str, Valid("be empty, or have a 0 or a 1 for each tap", _fits_window)]
    constant: int | float

    @property
    def cells(self) -> int:
        return self.footprint.count("1") if self.footprint else math.prod(self.size)

    @property
    def after(self) -> tuple[int, ...]:
        return tuple(size - 1 - before for size, before in zip(self.size, self.before, strict=True))

    def footprint_array(self) -> Array:
        if not self.footprint:
            return np.ones(self.size, bool)
        return np.frombuffer(self.footprint.encode(), "S1").reshape(self.size) == b"1"

    def window(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[str, ...], str, int | float]:
        """The fields with which another op reads the same cells."""
        return self.size, self.before, self.borders, self.footprint, self.constant

    def checked(self, x: Spec, *heights: Spec) -> Spec:
        if x.ndim != len(self.size):
            raise ValueError(f"{self.name}: x has shape {x.shape}, but the window has {len(self.size)} axes")
        if len(heights) > 1 or any(shapes_differ(spec.shape, self.size) for spec in heights):
            raise ValueError(f"{self.name}: the heights must be one array of shape {self.size}")
        return x

    def reaches(self, times: int = 1) -> dict[int, Reach | None]:
        """A wrapped axis is read whole, since each end reads the other. A mirrored cell may lie on either side."""
        reaches: dict[int, Reach | None] = {}
        for axis, (before, after, border) in enumerate(zip(self.before, self.after, self.borders, strict=True)):
            if border in ("symmetric", "reflect"):
                before = after = max(before, after)
            is_whole = (before or after) and (border == "wrap" or times < 1)
            reaches[axis] = None if is_whole else Reach(times * max(before, 0), times * max(after, 0))
        return reaches

    def unwrapped(self) -> Self:
        return replace(self, borders=tuple("edge" if border == "wrap" else border for border in self.borders))

    def moved(self, order: AxisOrder) -> Self | None:
        """The same window for axes in a new order."""
        size, before = order.arranged(self.size, 1), order.arranged(self.before, 0)
        borders = order.arranged(self.borders, "constant")
        if size is None or before is None or borders is None:
            return None
        old_axes = [axis for axis in order.sources if axis is not None]
        footprint = self.footprint and footprint_code(self.footprint_array().transpose(old_axes))
        return replace(self, size=size, before=before, borders=borders, footprint=footprint)

    def compute(self, xp: ModuleType, *inputs: Array) -> Any:
        raise TypeError(f"{self.name} runs only on the CPU; move the arrays there with array.get()")

    def flops(self, x: Spec, *others: Spec) -> int:
        return math.prod(known(x.shape)) * self.cells


@register("extreme_filter")
class ExtremeFilter(Neighbourhood):
    """x -> the maximum or the minimum of each window. NaN wins."""

    minimum: bool

    def infer(self, x: Spec) -> Spec:
        return self.checked(x)

    def axis_map(self, x: Spec) -> AxisMap:
        return self.aligned((x,), self.reaches())

    def for_axes(self, order: AxisOrder) -> Self | None:
        return self.moved(order)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        axes = [axis for axis, size in enumerate(self.size) if size > 1]
        if self.footprint or len(axes) < 2:
            return [_scattered(dy, FilterWinners(*self.window(), self.minimum)(x, y), x.shape)]
        # A box is searched one axis at a time, which takes the sum of its sides and not their product.
        rest = self._on_axes(set(range(len(self.size))) - {axes[0]})
        partial = rest(x)
        (gradient,) = self._on_axes({axes[0]}).grad(wanted, widened(dy), y, partial)
        return rest.grad(wanted, gradient, partial, x)

    def _on_axes(self, axes: set[int]) -> Self:
        size = tuple(size if axis in axes else 1 for axis, size in enumerate(self.size))
        before = tuple(before if axis in axes else 0 for axis, before in enumerate(self.before))
        return replace(self, size=size, before=before)


@register("nonflat_filter")
class NonflatFilter(Neighbourhood):
    """(x, heights) -> the maximum of x + heights over each window, or the minimum of x - heights, in the type of x."""

    minimum: bool

    def infer(self, x: Spec, heights: Spec) -> Spec:
        return self.checked(x, heights)

    def axis_map(self, x: Spec, heights: Spec) -> AxisMap:
        return self.aligned((x, heights), self.reaches(), (None,) * x.ndim)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value, heights: Value) -> list[Value | None]:
        cells, taps = FilterWinners(*self.window(), self.minimum)(x, y, heights)
        dx = _scattered(dy, cells, x.shape) if wanted[0] else None
        if not wanted[1]:
            return [dx, None]
        totals = _scattered(cast(dy, FLOAT64), taps, self.size)  # Each sums a large share of the image.
        return [dx, -totals if self.minimum else totals]


@register("rank_filter")
class RankFilter(Neighbourhood):
    """x -> the value at `rank` in each sorted window, where NaN comes last."""

    rank: Annotated[int, Valid("lie between the window's extremes", lambda rank, op: 0 < rank < op.cells - 1)]

    def infer(self, x: Spec) -> Spec:
        if math.prod(self.size) > MAX_RANKED_TAPS:
            raise ValueError(f"{self.name}: a window of {self.size} is over the limit of {MAX_RANKED_TAPS} cells")
        return self.checked(x)

    def axis_map(self, x: Spec) -> AxisMap:
        return self.aligned((x,), self.reaches())

    def for_axes(self, order: AxisOrder) -> Self | None:
        return self.moved(order)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [_scattered(dy, FilterWinners(*self.window(), False)(x, y), x.shape)]


@register("filter_winners")
class FilterWinners(Neighbourhood):
    """(x, y) -> the flat position in x of each result of a filter, or -1 for the constant.

    (x, y, heights) -> those, and the flat positions in the heights.
    """

    minimum: bool

    def infer(self, x: Spec, y: Spec, *heights: Spec) -> Spec | tuple[Spec, ...]:
        if shapes_differ(x.shape, y.shape) or x.dtype != y.dtype or not is_float(x.dtype):
            raise ValueError(f"{self.name}: x and y must be floats of one shape and type, but are {x} and {y}")
        positions = Spec(self.checked(x, *heights).shape, INT64)
        return (positions, positions) if heights else positions


@register("binary_filter")
class BinaryFilter(Neighbourhood):
    """x -> whether any cell of each window is true, or with `minimum` all are. (x, mask) changes only the mask's cells.

    It is repeated `iterations` times, or if that is 0, until nothing changes.
    """

    minimum: bool
    iterations: Annotated[int, between(0, MAX_ARGUMENT)]

    def infer(self, x: Spec, *mask: Spec) -> Spec:
        if len(mask) > 1 or any(spec.dtype != BOOL or shapes_differ(spec.shape, x.shape) for spec in (x, *mask)):
            raise ValueError(f"{self.name}: x and its mask must be bools of one shape, but are {(x, *mask)}")
        if set(self.borders) - {"constant"}:
            raise ValueError(f"{self.name}: the borders must be constant, but are {self.borders}")
        return self.checked(x)

    def axis_map(self, x: Spec, *mask: Spec) -> AxisMap:
        return self.aligned((x, *mask), self.reaches(self.iterations))

    def for_axes(self, order: AxisOrder) -> Self | None:
        return self.moved(order)


def _scattered(values: Value, positions: Value, shape: Shape) -> Value:
    """An array of `shape` with the values summed at their flat positions."""
    as_row = Reshape((1, 1, product(values.shape)))
    return Reshape(shape)(Unpool((product(shape),), False, "add")(as_row(values), as_row(positions)))
