"""Choosing elements by their values: sorting, masks and distinct values. Gradients follow the chosen elements."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import Size, minimum, product, shapes_differ, symbol
from stridewise.core.dtypes import INT64, is_float
from stridewise.core.facts import WholeAxis
from stridewise.core.node import Node, Value
from stridewise.core.op import register
from stridewise.core.overrides import implements
from stridewise.core.spec import Spec
from stridewise.core.values import as_value
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import converted, positions
from stridewise.ops.array.gather import ScatterAdd, as_indices, take, take_along_axis
from stridewise.ops.array.reshape import broadcast_to, moveaxis, ravel, repeat_each, reshape, transpose
from stridewise.ops.array.slicing import concatenate, slice_axis
from stridewise.ops.general import (
    BOOL,
    MovementOp,
    as_sizes,
    check_axes,
    is_negative,
    lifted,
    parse_axis,
    parse_size,
    replaced,
)
from stridewise.ops.math.elementwise import where


@register("nonzero")
class NonZero(MovementOp):
    """mask -> the positions of its true elements in row-major order, one row per axis"""

    new_sizes: tuple[str] = ("count",)

    takes_complex = False

    def infer(self, mask: Spec) -> Spec:
        if mask.dtype != BOOL or not mask.ndim:
            raise ValueError(f"nonzero: needs bools with at least one axis, but got {mask.dtype} {mask.shape}")
        return Spec((mask.ndim, symbol(self.new_sizes[0])), INT64)

    def compute(self, xp: ModuleType, mask: Array) -> Array:
        flat = mask.ravel().nonzero()[0]  # Many times faster than on several axes.
        return flat[None] if mask.ndim == 1 else xp.stack(xp.unravel_index(flat, [n or 1 for n in mask.shape]))


@register("top_indices")
class TopIndices(MovementOp):
    """x -> the positions of its `k` largest or smallest elements along `axis`, in that order

    Equal elements keep their order, and NaN is the largest.
    """

    k: Size
    axis: WholeAxis
    largest: bool

    takes_complex = False

    def infer(self, x: Spec) -> Spec:
        check_axes("top_k", [self.axis], x)
        if is_negative(self.k) or is_negative(x.shape[self.axis] - self.k):
            raise ValueError(f"top_k: k must be from 0 to {x.shape[self.axis]} for shape {x.shape}, but is {self.k}")
        return Spec(replaced(x.shape, self.axis, self.k), INT64)

    def compute(self, xp: ModuleType, x: Array) -> Array:
        keys, k = xp.moveaxis(x.astype(np.float32) if x.dtype.kind == "V" else x, self.axis, -1), int(self.k)
        if self.largest:  # Read backwards, a stable order of the reversed elements has ties in their own order.
            order = keys.shape[-1] - 1 - xp.argsort(keys[..., ::-1], -1, kind="stable")[..., ::-1]
        else:
            order = xp.argsort(keys, -1, kind="stable")
        return xp.moveaxis(order[..., :k], -1, self.axis).copy()


def top_k(x: ArrayLike, k: Any, *, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """Return the `k` largest elements along `axis` in descending order, and their indices.

    With `largest=False`, it returns the smallest in ascending order. Equal elements keep their order, and NaN
    counts as the largest. `k` may be an integer node.
    """
    value = as_value("top_k", "x", x)
    axis = parse_axis("top_k", axis, value.ndim)
    count = parse_size("top_k", "k", k)
    indices = TopIndices(count, axis, arguments.flag("top_k", "largest", largest))(
        lifted(value, k) if isinstance(k, Node) else value
    )
    return take_along_axis(value, indices, axis), indices


@implements(np.argsort)
def argsort(a: Value, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Value:
    x, axis = (ravel(a), 0) if axis is None else (a, parse_axis("argsort", axis, a.ndim))
    return TopIndices(x.shape[axis], axis, False)(x)


@implements(np.sort)
def _sort(a: Value, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Value:
    return take_along_axis(a, argsort(a, axis), axis)


def true_positions(a: Value) -> Value:
    """`np.nonzero` as one matrix."""
    return NonZero()(a if a.dtype == BOOL else a != 0)


@implements(np.nonzero)
def nonzero(a: Value) -> tuple[Value, ...]:
    return tuple(true_positions(a))


@implements(np.flatnonzero)
def flatnonzero(a: Value) -> Value:
    return true_positions(ravel(a))[0]


@implements(np.argwhere)
def _argwhere(a: Value) -> Value:
    return transpose(true_positions(a)) if a.ndim else _argwhere(ravel(a))[:, :0]


@implements(np.where)
def _where(condition: Any, *choices: Any) -> Value:
    if len(choices) not in (0, 2):
        raise ValueError("where: give both x and y, or neither")
    return where(condition, *choices) if choices else nonzero(condition)


@implements(np.compress)
def compress(condition: Any, a: Any, axis: int | None = None) -> Value:
    mask = as_value("compress", "condition", condition)
    if mask.ndim != 1:
        raise ValueError(f"compress: condition must have one axis, but has shape {mask.shape}")
    return take(a, flatnonzero(mask), axis)


@implements(np.extract)
def _extract(condition: Any, arr: Any) -> Value:
    return compress(ravel(as_value("extract", "condition", condition)), arr)


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Value:
    x = as_value("repeat", "a", a)
    x, axis = (ravel(x), 0) if axis is None else (x, parse_axis("repeat", axis, x.ndim))
    if not arguments.is_sequence(repeats) and not getattr(repeats, "ndim", 0):
        return repeat_each(lifted(x, repeats), parse_size("repeat", "repeats", repeats), axis)
    counts = cast(as_indices("repeat", "repeats", repeats), INT64)
    if counts.shape != (1,) and shapes_differ(counts.shape, x.shape[axis : axis + 1]):
        raise ValueError(f"repeat: repeats of shape {counts.shape} do not fit axis {axis} of shape {x.shape}")
    (total,) = as_sizes(where(np.any(counts < 0), -1, np.sum(counts := _stretched(counts, x, axis))), "repeat: repeats")
    # An element of the result comes from as far along as there are runs that end at or before it.
    ends = ScatterAdd(0, (total + 1,))(np.ones_like(counts := lifted(counts, x)), np.cumsum(counts))
    return take(x, slice_axis(np.cumsum(ends), 0, 0, total), axis)


def _stretched(counts: Value, x: Value, axis: int) -> Value:
    return counts if counts.shape == x.shape[axis : axis + 1] else broadcast_to(lifted(counts, x), x.shape[axis])


class Distinct(NamedTuple):
    """As NumPy's `unique_all` names them."""

    values: Value
    indices: Value  # Of each one's first occurrence.
    inverse_indices: Value
    counts: Value


def distinct(x: Value, axis: int, equal_nan: bool = True) -> Distinct:
    """The distinct slices along `axis`, in lexicographic order."""
    length = x.shape[axis]
    rows = reshape(moveaxis(x, axis, 0), (length, product(replaced(x.shape, axis))))
    order = own = positions(length, x)
    for column in reversed(range(int(rows.shape[1]))):
        keys = rows[:, column]
        order = argsort(keys) if order is own else take(order, argsort(take(keys, order, 0)), 0)
    ordered, first = take(rows, order, 0), minimum(length, 1)
    later, earlier = (slice_axis(ordered, 0, start, length - first) for start in (first, 0))
    differs = later != earlier
    if equal_nan and is_float(x.dtype):
        differs = differs & ~(np.isnan(later) & np.isnan(earlier))
    is_start = concatenate([slice_axis(own, 0, 0, first) == 0, np.any(differs, axis=1)])
    starts = flatnonzero(is_start)
    indices, end = take(order, starts, 0), reshape(converted("unique", length, INT64, x), 1)
    inverse = ScatterAdd(0, (length,))(np.cumsum(is_start) - 1, order)
    counts = slice_axis(concatenate([starts, end]), 0, 1, starts.shape[0]) - starts
    return Distinct(take(x, indices, axis), indices, inverse, counts)


@implements(np.unique)
def _unique(
    ar: Value,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    if axis is None:
        found = distinct(ravel(ar), 0, equal_nan)
        found = found._replace(inverse_indices=reshape(found.inverse_indices, ar.shape))
    else:  # NumPy takes no two slices with a NaN to be equal.
        found = distinct(ar, parse_axis("unique", axis, ar.ndim), equal_nan and ar.ndim == 1)
    wanted: Sequence[bool] = True, return_index, return_inverse, return_counts
    results = tuple(value for value, is_wanted in zip(found, wanted, strict=True) if is_wanted)
    return results if len(results) > 1 else results[0]
