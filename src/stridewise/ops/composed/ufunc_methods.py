"""`reduce`, `accumulate` and `outer`, for any ufunc of two operands that works on nodes."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.dims import Dim
from stridewise.core.dtypes import parse_dtype
from stridewise.core.node import Value
from stridewise.core.overrides import implements
from stridewise.ops.array.casts import cast
from stridewise.ops.array.reshape import moveaxis, reshape
from stridewise.ops.array.slicing import concatenate, stack
from stridewise.ops.composed.inputs import as_input
from stridewise.ops.general import Axes, parse_axes, parse_axis
from stridewise.ops.math.reduce import count, kept_shape
from stridewise.ops.math.statistics import logsumexp

_REDUCTIONS: dict[np.ufunc, Callable[..., Value]] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.fmax: np.nanmax,
    np.fmin: np.nanmin,
    np.logical_and: np.all,
    np.logical_or: np.any,
    np.logaddexp: logsumexp,
}
_RUNNING: dict[np.ufunc, Callable[..., Value]] = {np.add: np.cumsum, np.multiply: np.cumprod}
_ASSOCIATIVE = {*_REDUCTIONS, np.logical_xor, np.hypot, np.bitwise_and, np.bitwise_or, np.bitwise_xor}


@implements(np.ufunc.outer)
def _outer(ufunc: np.ufunc, first: Any, second: Any) -> Value:
    op = f"{ufunc.__name__}.outer"
    a, b = as_input(op, "the first operand", first), as_input(op, "the second operand", second)
    return ufunc(reshape(a, a.shape + (1,) * b.ndim), b)


@implements(np.ufunc.reduce)
def _reduce(
    ufunc: np.ufunc, array: Any, axis: Axes = 0, dtype: Any = None, keepdims: bool = False, **options: Any
) -> Value:
    op = f"{ufunc.__name__}.reduce"
    x = _operand(op, array, dtype)
    axes = parse_axes(op, axis, x.ndim) if x.ndim else ()
    if ufunc in _REDUCTIONS and not (options and ufunc is np.logaddexp):
        return _operand(op, _REDUCTIONS[ufunc](x, axes, keepdims=keepdims, **options), dtype)
    if options:
        raise TypeError(f"numpy.{op} does not take {' or '.join(options)} on nodes")
    if len(axes) > 1 and ufunc not in _ASSOCIATIVE:
        raise ValueError(f"{op}: the order of the elements matters, so at most one axis may be reduced")
    others = [size for position, size in enumerate(x.shape) if position not in axes]
    rows = reshape(moveaxis(x, axes, range(len(axes))), (count(x, axes), *others))
    if rows.shape[0] != 0:
        y = _running(op, ufunc, rows)[-1]
    elif ufunc.identity is not None:
        y = np.full_like(x, np.array(ufunc.identity), ufunc(rows, rows).dtype, shape=others)
    else:
        raise ValueError(f"{op}: shape {x.shape} has no elements along axes {axes}")
    return reshape(y, kept_shape(x.shape, axes) if arguments.flag(op, "keepdims", keepdims) else others)


@implements(np.ufunc.accumulate)
def _accumulate(ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None) -> Value:
    op = f"{ufunc.__name__}.accumulate"
    x = _operand(op, array, dtype)
    axis = parse_axis(op, axis, x.ndim)
    if ufunc in _RUNNING:
        return _RUNNING[ufunc](x, axis, dtype)
    return moveaxis(_running(op, ufunc, moveaxis(x, axis, 0)), 0, axis)


def _operand(op: str, array: Any, dtype: Any) -> Value:
    x = as_input(op, "array", array)
    return x if dtype is None else cast(x, parse_dtype(op, dtype))


def _running(op: str, ufunc: np.ufunc, x: Value) -> Value:
    """A new array of the results so far, along the first axis."""
    if isinstance(size := x.shape[0], Dim):
        raise ValueError(f"{op}: the length of the axis must be known, but is {size}")
    x = cast(x, ufunc(x[:0], x[:0]).dtype).copy()
    if ufunc not in _ASSOCIATIVE:
        return stack(itertools.accumulate(x, ufunc)) if size else x
    for shift in (1 << power for power in range(max(size - 1, 0).bit_length())):
        x = concatenate([x[:shift], ufunc(x[:-shift], x[shift:])])
    return x
