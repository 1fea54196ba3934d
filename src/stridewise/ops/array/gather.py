"""Reading elements at positions held in arrays, and the adjoint that adds them back."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import Shape, known, shapes_differ
from stridewise.core.dtypes import FLOAT64, INT64, is_complex, is_float
from stridewise.core.facts import AxisMap
from stridewise.core.node import Node, Value
from stridewise.core.op import register
from stridewise.core.overrides import implements
from stridewise.core.spec import Spec
from stridewise.core.values import as_numeric, as_pairs, as_value, from_pairs, on_device_of
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import Arange, converted, positions_along
from stridewise.ops.array.reshape import ravel
from stridewise.ops.array.slicing import stack
from stridewise.ops.general import (
    GeneralOp,
    MovementOp,
    OutOfRangeError,
    as_sizes,
    broadcast_shapes,
    lifted,
    parse_axis,
    parse_size,
)
from stridewise.ops.math.elementwise import clip, elementwise


@register("gather")
class Gather(MovementOp):
    """(x, *indices) -> x[:, ..., :, *indices], the first index on `axis`. The indices are broadcast together.

    With `from_end`, a negative index counts from the end; without, it is out of range.
    """

    axis: int
    from_end: bool = True

    linear_in = ((0,),)

    def infer(self, x: Spec, *indices: Spec) -> Spec:
        return Spec(_gathered_shape(self.axis, x.shape, indices), x.dtype)

    def axis_map(self, x: Spec, *indices: Spec) -> AxisMap:
        result, trailing = tuple(range(self.infer(x, *indices).ndim)), x.ndim - self.axis - len(indices)
        end = len(result) - trailing
        table = (*result[: self.axis], *[None] * len(indices), *result[end:])
        return AxisMap((table, *(result[end - index.ndim : end] for index in indices)), (result,))

    def compute(self, xp: ModuleType, x: Array, *indices: Array) -> Array:
        if xp is np or not is_float(x.dtype) or 0 in x.shape[self.axis : self.axis + len(indices)]:
            check_ranges(self.axis, x.shape, indices, self.from_end)
            return self._pick(xp, x, indices)
        # An error would have to wait for the device. CuPy wraps every index, so none reads out of bounds.
        picked, valid = self._pick(xp, x, indices), in_ranges(x.shape[self.axis :], indices, self.from_end)
        xp.copyto(picked, math.nan, where=~valid[..., *[None] * (x.ndim - self.axis - len(indices))])
        return picked

    def _pick(self, xp: ModuleType, x: Array, indices: Sequence[Array]) -> Array:
        if len(indices) == 1:
            return xp.take(x, indices[0].astype(INT64, copy=False), axis=self.axis)
        # An index with no axes would make this a view.
        shape = np.broadcast_shapes(*(index.shape for index in indices))
        picked = x[(slice(None),) * self.axis + tuple(map(xp.atleast_1d, indices))]
        return picked if shape else picked.squeeze(self.axis)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value, *indices: Value) -> list[Value | None]:
        return [ScatterAdd(self.axis, x.shape)(dy, *indices), *(None for _ in indices)]


@register("scatter_add")
class ScatterAdd(GeneralOp):
    """(dy, *indices) -> zeros of `shape`, with dy added where `Gather(axis)` would read it"""

    axis: int
    shape: Shape

    linear_in = ((0,),)
    flops_per_element = 1
    takes_complex = True

    def infer(self, dy: Spec, *indices: Spec) -> Spec:
        if shapes_differ(dy.shape, expected := _gathered_shape(self.axis, self.shape, indices)):
            raise ValueError(f"scatter_add: got values of shape {dy.shape}, but the indices select {expected}")
        return Spec(self.shape, dy.dtype)

    def compute(self, xp: ModuleType, dy: Array, *indices: Array) -> Array:
        if is_complex(dy.dtype):
            return from_pairs(ScatterAdd(self.axis, (*self.shape, 2))(as_pairs(dy), *indices))
        shape, end = known(self.shape), self.axis + len(indices)
        check_ranges(self.axis, shape, indices, True)
        if dy.size == 0:
            return xp.zeros(shape, dy.dtype)
        outer, inner = math.prod(shape[: self.axis]), math.prod(shape[end:])
        place = xp.arange(outer).reshape(outer, *(1,) * max(index.ndim for index in indices))
        for index, size in zip(indices, shape[self.axis : end], strict=True):
            place = place * size + index.astype(INT64) % size
        # bincount adds in float64, so that many hits on one cell do not drift. It sees only the rows
        # that are hit, which in an embedding table are few.
        rows, place = xp.unique(place.ravel(), return_inverse=True)
        if is_float(dy.dtype):
            sums = xp.bincount((place[:, None] * inner + xp.arange(inner)).ravel(), dy.astype(FLOAT64).ravel())
        else:
            sums = _integer_sums(xp, dy.reshape(-1, inner), place)
        dx = xp.zeros(shape, dy.dtype)
        dx.reshape(-1, inner)[rows] = sums.reshape(-1, inner)
        return dx

    def grad(self, wanted: Sequence[bool], ddx: Value, dx: Value, dy: Value, *indices: Value) -> list[Value | None]:
        return [Gather(self.axis)(ddx, *indices), *(None for _ in indices)]


def _integer_sums(xp: ModuleType, rows: Array, groups: Array) -> Array:
    """The sum of each group's rows. A running sum may wrap round, but its differences are exact."""
    running = xp.cumsum(xp.take(rows, xp.argsort(groups), axis=0).astype(INT64), axis=0)
    ends = xp.take(running, xp.cumsum(xp.bincount(groups)) - 1, axis=0)
    return xp.concatenate([ends[:1], ends[1:] - ends[:-1]]).astype(rows.dtype)


def _gathered_shape(axis: int, shape: Shape, indices: Sequence[Spec]) -> Shape:
    if not indices or not 0 <= axis <= len(shape) - len(indices):
        raise ValueError(f"gather: shape {shape} has no room for {len(indices)} indices from axis {axis}")
    if any(index.dtype.kind not in "iu" for index in indices):
        raise TypeError(f"gather: indices must be integers, but have dtypes {[str(i.dtype) for i in indices]}")
    selected = broadcast_shapes("indexing", *(index.shape for index in indices))
    return (*shape[:axis], *selected, *shape[axis + len(indices) :])


def check_ranges(axis: int, shape: tuple[int, ...], indices: Sequence[Array], from_end: bool) -> None:
    for index, size in zip(indices, shape[axis:], strict=False):
        if (bad := first_outside(index, -size if from_end else 0, size)) is not None:
            raise OutOfRangeError(f"gather: index {bad} is out of range for an axis of size {size} in shape {shape}")


def in_ranges(sizes: Sequence[int], indices: Sequence[Array], from_end: bool) -> Array:
    """Where all the indices, broadcast together, are in range."""
    valid: Array = True
    for index, size in zip(indices, sizes, strict=False):
        signed = index.astype(INT64, copy=False)
        valid = (signed >= (-size if from_end else 0)) & (signed < size) & valid
    return valid


def first_outside(index: Array, low: int, high: int) -> int | None:
    """An entry of `index` that is not in range(low, high), if there is one."""
    extremes = (int(index.min()), int(index.max())) if index.size else ()
    return next((entry for entry in extremes if not low <= entry < high), None)


def as_indices(op: str, name: str, indices: Any) -> Value:
    """An integer array or node, also from an empty list or a list that holds nodes."""
    if isinstance(indices, list | tuple) and any(isinstance(entry, Node) for entry in indices):
        indices = stack(indices)
    value = as_value(op, name, indices)
    if isinstance(indices, list | tuple) and value.size == 0:
        return cast(value, INT64)
    if value.dtype.kind not in "iu":
        raise TypeError(f"{op}: {name} must be integers, but has dtype {value.dtype}")
    return value


def moving_slice(x: Value, axis: int, start: Any, stop: Any, step: int, is_clamped: bool = False) -> Value:
    """A slice of which a bound is a node. Only its length becomes a size, and not its place.

    With `is_clamped`, a backward slice that would start before the axis starts at 0.
    """
    if step == 0:
        raise ValueError("slice: the step must not be 0")
    length = converted("slice", x.shape[axis], INT64, x)
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def place(bound: Any, default: Any, least: int) -> Value:
        if bound is None:
            return default
        bound = converted(
            "slice", bound if isinstance(bound, Node) else parse_size("slice", "a bound", bound), INT64, x
        )
        counted = elementwise("where", bound < 0, bound + length, bound)
        return elementwise("minimum", elementwise("maximum", counted, least), high)

    first, end = (low, high) if step > 0 else (high, low)
    first, end = place(start, first, 0 if is_clamped else low), place(stop, end, low)
    (size,) = as_sizes(elementwise("maximum", -((first - end) // step), 0), "a slice's length")
    return Gather(axis)(x, Arange(0, size, step)(lifted(np.zeros((), INT64), x)) + first)


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Value:
    x, index = as_numeric("take", "a", a), as_indices("take", "indices", indices)
    x, axis = (ravel(x), 0) if axis is None else (x, parse_axis("take", axis, x.ndim))
    if arguments.choice("take", "mode", mode, ("raise", "wrap", "clip")) != "raise":
        index, size = cast(index, INT64), converted("take", x.shape[axis], INT64, x)
        index = elementwise("remainder", index, size) if mode == "wrap" else clip(index, 0, size - 1)
    return Gather(axis)(x, on_device_of(index, x))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Value:
    name = "take_along_axis"
    x, index = as_numeric(name, "arr", arr), as_indices(name, "indices", indices)
    x, axis = (ravel(x), 0) if axis is None else (x, parse_axis(name, axis, x.ndim))
    if index.ndim != x.ndim:
        raise ValueError(f"{name}: arr has shape {x.shape} and indices {index.shape}, but their ranks must agree")
    places = [on_device_of(index, x) if a == axis else positions_along(n, a, x.ndim, x) for a, n in enumerate(x.shape)]
    return Gather(0)(x, *places)


def embedding(table: ArrayLike, indices: ArrayLike) -> Value:
    """The rows of `table` that `indices` name, of shape (*indices.shape, *table.shape[1:]). None may be negative."""
    rows = as_numeric("embedding", "table", table)
    if rows.ndim == 0:
        raise ValueError("embedding: table must have one row per index, but has no axes")
    return Gather(0, from_end=False)(rows, on_device_of(as_indices("embedding", "indices", indices), rows))
