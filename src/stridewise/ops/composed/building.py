"""Arrays made by joining, turning, choosing and spacing out others.

Where NumPy gives a view, these call its own `flip`, `reshape` and the like, which note what shares memory.
"""

from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.dims import maximum
from stridewise.core.dtypes import float_result, is_inexact, parse_dtype
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.overrides import implements
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import converted, positions, positions_along
from stridewise.ops.array.gather import take
from stridewise.ops.array.reshape import moveaxis, reshape, with_ndim
from stridewise.ops.array.slicing import concatenate
from stridewise.ops.composed.inputs import as_input, as_term
from stridewise.ops.general import (
    common_dtype,
    is_negative,
    lifted,
    parse_axes,
    parse_axis,
    parse_shape,
    parse_size,
    replaced,
)
from stridewise.ops.math.elementwise import elementwise, where


@implements(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Value:
    return concatenate([as_input("append", "arr", arr), as_input("append", "values", values)], axis)


@implements(np.column_stack)
def _column_stack(tup: Any) -> Value:
    parts = [as_input("column_stack", "an array", part) for part in tup]
    return concatenate([part if part.ndim > 1 else reshape(part, (part.size, 1)) for part in parts], 1)


@implements(np.dstack)
def _dstack(tup: Any) -> Value:
    parts = [with_ndim(as_input("dstack", "an array", part), 2) for part in tup]
    return concatenate([part if part.ndim > 2 else reshape(part, (*part.shape, 1)) for part in parts], 2)


@implements(np.block)
def _block(arrays: Any) -> Value:
    def joined(entry: Any) -> tuple[Value, int]:
        """The array, and the depth of the lists that it came from."""
        if isinstance(entry, tuple):
            raise TypeError("block: got a tuple, but only lists arrange blocks")
        if not isinstance(entry, list):
            return as_input("block", "a block", entry), 0
        if not entry:
            raise ValueError("block: a list is empty")
        parts, depths = zip(*map(joined, entry), strict=True)
        if len(set(depths)) > 1:
            raise ValueError(f"block: the lists must be nested equally deep, but have depths {quoted(depths)}")
        ndim = max(depths[0] + 1, *(part.ndim for part in parts))
        return concatenate([with_ndim(part, ndim) for part in parts], -1 - depths[0]), depths[0] + 1

    return joined(arrays)[0]


@implements(np.meshgrid)
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Value, ...]:
    axes = list(range(len(xi)))
    if arguments.choice("meshgrid", "indexing", indexing, ("xy", "ij")) == "xy":
        axes[:2] = axes[1::-1]
    values = [as_input("meshgrid", "an array", x) for x in xi]
    lines = [np.reshape(x, replaced((1,) * len(xi), axis, x.size)) for x, axis in zip(values, axes, strict=True)]
    return tuple(grid.copy() if copy else grid for grid in (lines if sparse else np.broadcast_arrays(*lines)))


@implements(np.linspace)
def _linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    op = "linspace"
    ends, size = [as_term(op, "start", start), as_term(op, "stop", stop)], parse_size(op, "num", num)
    if is_negative(size):
        raise ValueError(f"linspace: num must not be negative, but is {size}")
    like, inner = next(end for end in ends if isinstance(end, Node)), float_result(common_dtype(*ends))
    first, last = (converted(op, end, inner, like) for end in ends)
    steps = maximum(size - arguments.flag(op, "endpoint", endpoint), 1)
    step = (last - first) / steps
    place = lifted(positions_along(size, 0, step.ndim + 1, like), like)
    y = moveaxis(where(place == steps, last, first + cast(place, inner) * step), 0, axis)
    if dtype is not None:
        y = cast(y if is_inexact(dtype := parse_dtype(op, dtype)) else np.floor(y), dtype)
    return (y, step if size not in (0, endpoint) else np.nan) if retstep else y


@implements(np.flipud)
def _flipud(m: Value) -> Value:
    return np.flip(m, parse_axis("flipud", 0, m.ndim))


@implements(np.fliplr)
def _fliplr(m: Value) -> Value:
    return np.flip(m, parse_axis("fliplr", 1, m.ndim))


@implements(np.rot90)
def _rot90(m: Value, k: int = 1, axes: Any = (0, 1)) -> Value:
    if len(plane := parse_axes("rot90", axes, m.ndim)) != 2:
        raise ValueError(f"rot90: axes must name two axes, but is {quoted(axes)}")
    turns = arguments.integer("rot90", "k", k, least=-arguments.MAX_ARGUMENT) % 4
    flipped = np.flip(m, ((), plane[1], plane, plane[0])[turns])
    return np.swapaxes(flipped, *plane) if turns % 2 else flipped


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Value, window_shape: Any, axis: Any = None) -> Value:
    op = "sliding_window_view"
    sizes = parse_shape(op, "window_shape", window_shape)
    given = range(x.ndim) if axis is None else axis if arguments.is_sequence(axis) else [axis]
    if len(axes := [parse_axis(op, entry, x.ndim) for entry in given]) != len(sizes):
        raise ValueError(f"{op}: window_shape {quoted(sizes)} must have an entry for each of the axes {axes}")
    for along, size in zip(axes, sizes, strict=True):
        if is_negative(size) or is_negative(x.shape[along] - size):
            raise ValueError(f"{op}: a window of {size} does not fit axis {along} of shape {x.shape}")
        cells = positions_along(x.shape[along] - size + 1, 0, 2, x) + positions(size, x)
        x = moveaxis(take(x, cells, along), along + 1, -1)
    return x


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Value:
    conditions = [as_input("select", "a condition", condition) for condition in condlist]
    choices = [as_term("select", "a choice", choice) for choice in (*choicelist, default)]
    if not 0 < len(conditions) == len(choices) - 1:
        raise ValueError(f"select: needs a choice for each condition, but got {len(choices) - 1} for {len(conditions)}")
    if others := [condition.dtype for condition in conditions if condition.dtype != bool]:
        raise TypeError(f"select: the conditions must be bools, but one is {others[0]}")
    like = next(value for value in (*conditions, *choices) if isinstance(value, Node))
    result = converted("select", choices[-1], common_dtype(*choices), like)
    for condition, choice in zip(conditions[::-1], choices[-2::-1], strict=True):
        result = where(condition, choice, result)
    return result


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Value:
    x, y = as_term("isclose", "a", a), as_term("isclose", "b", b)
    y = cast(y, float_result(y.dtype)) if hasattr(y, "dtype") else y * 1.0
    is_near = abs(elementwise("subtract", x, y)) <= atol + rtol * abs(y)
    is_close = (is_near & elementwise("isfinite", y)) | elementwise("equal", x, y)
    return is_close | (elementwise("isnan", x) & elementwise("isnan", y)) if equal_nan else is_close


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Value:
    return np.all(_isclose(a, b, rtol, atol, equal_nan))
