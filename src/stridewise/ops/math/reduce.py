"""Reductions over axes, and the running sum and product."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import Shape, Size, product
from stridewise.core.dtypes import INT64, DType, float_result, is_float, is_inexact, parse_dtype, widest
from stridewise.core.facts import ALL_INPUTS, AxisMap, FullShape, Groups, WholeAxes, WholeAxis, sole_input
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.overrides import implements
from stridewise.core.spec import Spec
from stridewise.core.values import as_numeric, on_device_of
from stridewise.ops.array.casts import cast, widened
from stridewise.ops.array.complex_parts import conjugate
from stridewise.ops.array.creation import as_operand, converted
from stridewise.ops.array.reshape import broadcast_to, moveaxis, ravel, reshape
from stridewise.ops.array.slicing import concatenate, flip, slice_axis
from stridewise.ops.general import (
    BOOL,
    Axes,
    GeneralOp,
    can_broadcast,
    check_axes,
    implements_each,
    lifted,
    parse_axes,
    parse_axis,
    replaced,
)
from stridewise.ops.math.elementwise import elementwise, where

# Up to this many terms are added one after another.
_SHORT_SUM = 1024

_COMBINING = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


@register("reduce")
class Reduce(GeneralOp):
    """x -> its "sum", "mean", "prod", "max" or "min" over the sorted `axes`

    With `allow_empty`, the "max" of no elements is the type's least value and their "min" its greatest.
    """

    function: str
    axes: WholeAxes
    keepdims: bool = False
    allow_empty: bool = False

    flops_per_element = 1

    @property
    def label(self) -> str:
        return self.function

    @property
    def takes_complex(self) -> bool:  # type: ignore[override]
        return self.function not in ("max", "min")

    def infer(self, x: Spec) -> Spec:
        arguments.choice(self.name, "function", self.function, ("sum", "mean", "prod", "max", "min"))
        shape = _reduced_shape(self.function, x, self.axes, self.keepdims, self.allow_empty)
        if self.function in ("max", "min"):
            return Spec(shape, x.dtype)
        return Spec(shape, float_result(x.dtype) if self.function == "mean" else _total_dtype(x.dtype))

    @property
    def linear_in(self) -> Groups:
        return (ALL_INPUTS,) if self.function in ("sum", "mean") else ()

    def compute(self, xp: ModuleType, x: Array) -> Array:
        if self.function in ("max", "min"):
            if count(x, self.axes) == 0:
                shape = _reduced_shape(self.function, x, self.axes, self.keepdims, allow_empty=True)
                return xp.full(shape, limits(x.dtype)[self.function == "min"], x.dtype)
            return getattr(xp, self.function)(x, axis=self.axes, keepdims=self.keepdims)
        if self.function == "mean":
            result = float64_mean(xp, x, self.axes)
        elif self.function == "sum" and is_inexact(x.dtype):
            result = float64_sum(xp, x, self.axes)
        else:
            result = getattr(xp, self.function)(x, axis=self.axes, dtype=_running_dtype(x.dtype), keepdims=True)
        return result if self.keepdims else result.squeeze(self.axes)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        kept = kept_shape(x.shape, self.axes)
        dy = reshape(dy, kept)
        if self.function == "sum":
            return [broadcast_to(dy, x.shape)]
        if self.function == "mean":
            share = elementwise("divide", widened(dy), count(x, self.axes))
            return [broadcast_to(cast(share, y.dtype), x.shape)]
        if self.function == "prod":
            return [dy * _product_of_others(conjugate(widened(x)), self.axes)]
        winners, dy = (x == reshape(y, kept)) | np.isnan(x), widened(dy)
        return [where(winners, dy / cast(sum_(winners, self.axes, keepdims=True), dy.dtype), 0)]


@register("arg_reduce")
class ArgReduce(GeneralOp):
    """x -> the first position of its extreme along `axis`, for "argmax" or "argmin". NaN wins."""

    function: str
    axis: WholeAxis
    keepdims: bool = False

    flops_per_element = 1

    @property
    def label(self) -> str:
        return self.function

    def infer(self, x: Spec) -> Spec:
        arguments.choice(self.name, "function", self.function, ("argmax", "argmin"))
        return Spec(_reduced_shape(self.function, x, (self.axis,), self.keepdims), INT64)

    def compute(self, xp: ModuleType, x: Array) -> Array:
        return getattr(xp, self.function)(x, axis=self.axis, keepdims=self.keepdims)


@register("sum_to")
class SumTo(GeneralOp):
    """x -> x summed over the axes on which `shape`, of the same rank, turns out to be 1"""

    shape: FullShape

    linear_in = (ALL_INPUTS,)
    unchanged_input = sole_input
    takes_complex = True

    def infer(self, x: Spec) -> Spec:
        if len(self.shape) != x.ndim or not can_broadcast(self.shape, x.shape):
            raise ValueError(f"sum_to: shape {x.shape} is not a broadcast of {self.shape}")
        return Spec(self.shape, x.dtype)

    def axis_map(self, x: Spec) -> AxisMap:
        return self.aligned([x], {axis: None for axis, size in enumerate(self.shape) if size != x.shape[axis]})

    def compute(self, xp: ModuleType, x: Array) -> Array:
        axes = tuple(axis for axis, size in enumerate(self.shape) if size != x.shape[axis])
        return float64_sum(xp, x, axes) if axes else x

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [broadcast_to(dy, x.shape)]


@register("cumsum")
class Cumsum(GeneralOp):
    """x -> its running sum along `axis`"""

    axis: WholeAxis

    linear_in = (ALL_INPUTS,)
    takes_complex = True

    def infer(self, x: Spec) -> Spec:
        check_axes(self.name, (self.axis,), x)
        return Spec(x.shape, _total_dtype(x.dtype))

    def compute(self, xp: ModuleType, x: Array) -> Array:
        return xp.cumsum(x, axis=self.axis, dtype=_running_dtype(x.dtype))

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [flip(self(flip(dy, self.axis)), self.axis)]


@register("cumprod")
class Cumprod(GeneralOp):
    """x -> its running product along `axis`"""

    axis: WholeAxis

    takes_complex = True
    infer = Cumsum.infer

    def compute(self, xp: ModuleType, x: Array) -> Array:
        return xp.cumprod(x, axis=self.axis, dtype=_running_dtype(x.dtype))

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        # Exact in the first two derivatives, whatever the number of zeros.
        running, zero, x = Cumsum(self.axis), x == 0, conjugate(widened(x))
        nonzero, zeros, met = where(zero, 1, x), where(zero, x, 0), running(zero)

        def onwards(terms: Value) -> Value:
            return flip(running(flip(dy * self(nonzero) * terms, self.axis)), self.axis)

        alone, paired = met == 1, met == 2
        at_zero = onwards(alone + where(paired, running(zeros), 0)) - zeros * onwards(paired)
        return [where(zero, at_zero, onwards((met == 0) + where(alone, running(zeros), 0)) / nonzero)]


def float64_sum(xp: ModuleType, x: Array, axes: tuple[int, ...]) -> Array:
    """A sum of an array that keeps its axes and does not drift; NumPy's is pairwise only along a contiguous axis."""
    wide = widest(x.dtype)
    if math.prod(x.shape[axis] for axis in axes) <= _SHORT_SUM:
        return xp.sum(x, axis=axes, dtype=wide, keepdims=True)
    # One axis at a time from the front also gives NumPy long inner loops.
    for axis in axes:
        size, front = x.shape[axis], (slice(None),) * axis
        if size > _SHORT_SUM:
            side = math.isqrt(size)
            square = x[(*front, slice(side * side))].reshape(replaced(x.shape, axis, side, side))
            rest = xp.sum(x[(*front, slice(side * side, None))], axis=axis, dtype=wide, keepdims=True)
            x = xp.sum(xp.sum(square, axis=axis, dtype=wide), axis=axis, keepdims=True) + rest
        elif size > 1:
            x = xp.sum(x, axis=axis, dtype=wide, keepdims=True)
    return x


def float64_mean(xp: ModuleType, x: Array, axes: tuple[int, ...]) -> Array:
    return float64_sum(xp, x, axes) / count(x, axes)


def count(x: Value, axes: Sequence[int]) -> Size:
    """How many elements go into each result of a reduction."""
    return product(x.shape[axis] for axis in axes)


def limits(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value of a type."""
    if dtype == BOOL:
        return False, True
    return (-np.inf, np.inf) if is_float(dtype) else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def extreme(function: str, x: Value, axes: Sequence[int], keepdims: bool) -> Value:
    """The "max" or "min", which unlike NumPy's has a value over no elements."""
    return Reduce(function, tuple(sorted(axes)), keepdims, allow_empty=True)(x)


def kept_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def sum_to(x: Value, shape: Shape) -> Value:
    """Undo the broadcasting of an array of `shape` to the shape of `x`."""
    if x.shape == shape:
        return x
    leading = x.ndim - len(shape)
    axes = tuple(axis for axis, size in enumerate((1,) * leading + shape) if size == 1 and x.shape[axis] != 1)
    if axes:
        summed_shape = kept_shape(x.shape, axes)[leading:]
        x = reshape(Reduce("sum", axes, keepdims=axes != tuple(range(leading)))(x), summed_shape)
    else:
        x = reshape(x, x.shape[leading:])
    return x if x.shape == shape else SumTo(shape)(x)


def reduce(
    function: str,
    a: Value,
    axis: Axes = None,
    dtype: Any = None,
    *,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Value:
    axes, keep = tuple(sorted(parse_axes(function, axis, a.ndim))), arguments.flag(function, "keepdims", keepdims)
    if where is True and initial is None:
        return _in_dtype(Reduce(function, axes, keep), a, dtype)
    x, is_extreme = a if dtype is None else cast(a, parse_dtype(function, dtype)), function in ("max", "min")
    if function == "mean":
        if initial is not None:
            raise TypeError("mean: takes no initial value")
        mask, result = parse_mask(function, where, x), float_result(x.dtype) if dtype is None else x.dtype
        total = sum_(widened(x), axes, keepdims=keep, where=mask)
        return cast(elementwise("divide", total, sum_(mask, axes, keepdims=keep)), result)
    if is_extreme and initial is None:
        raise ValueError(f"{function}: where= needs an initial value, which stands in for no elements")
    if where is not True:
        neutral = limits(x.dtype)[function == "min"] if is_extreme else function == "prod"
        x = elementwise("where", parse_mask(function, where, x), x, neutral)
    y = _in_dtype(Reduce(function, axes, keep, allow_empty=is_extreme), x, dtype)
    if initial is None:
        return y
    if (start := converted(function, as_operand(function, "initial", initial), y.dtype, y)).ndim:
        raise ValueError(f"{function}: initial must be one number, but has shape {start.shape}")
    return elementwise(_COMBINING[function], y, start)


def parse_mask(op: str, mask: Any, x: Value) -> Value:
    """The `where` of a reduction, in the shape of x."""
    if (value := as_numeric(op, "where", mask)).dtype != BOOL:
        raise TypeError(f"{op}: where must hold bools, but has dtype {value.dtype}")
    return broadcast_to(lifted(on_device_of(value, x), x), x.shape)


def _extremum(
    function: str, a: Value, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Value:
    return reduce(function.removeprefix("a"), a, axis, keepdims=keepdims, initial=initial, where=where)


def _in_dtype(op: GeneralOp, x: Value, dtype: Any) -> Value:
    if dtype is None:
        return op(x)
    dtype = parse_dtype(op.label, dtype)
    return cast(op(cast(x, dtype)), dtype)


sum_, mean, prod = implements_each(reduce, "sum", "mean", "prod")
max_, min_, *_ = implements_each(_extremum, "max", "min", "amax", "amin")


@implements(np.count_nonzero)
def count_nonzero(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return sum_(cast(a, BOOL), axis, keepdims=keepdims)


@implements(np.any)
def _any(a: Value, axis: Axes = None, *, keepdims: bool = False, where: Any = True) -> Value:
    return sum_(cast(a, BOOL), axis, keepdims=keepdims, where=where) != 0


@implements(np.all)
def _all(a: Value, axis: Axes = None, *, keepdims: bool = False, where: Any = True) -> Value:
    return sum_(np.logical_not(a), axis, keepdims=keepdims, where=where) == 0


def _running(function: str, a: Value, axis: int | None = None, dtype: Any = None) -> Value:
    x, axis = (ravel(a), 0) if axis is None else (a, parse_axis(function, axis, a.ndim))
    return _in_dtype((Cumsum if function == "cumsum" else Cumprod)(axis), x, dtype)


implements_each(_running, "cumsum", "cumprod")


def _arg_reduce(function: str, a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    keep = arguments.flag(function, "keepdims", keepdims)
    if axis is None:
        return reshape(ArgReduce(function, 0)(ravel(a)), (1,) * a.ndim if keep else ())
    return ArgReduce(function, parse_axis(function, axis, a.ndim), keep)(a)


implements_each(_arg_reduce, "argmax", "argmin")


def _reduced_shape(function: str, x: Spec, axes: tuple[int, ...], keepdims: bool, allow_empty: bool = False) -> Shape:
    check_axes(function, axes, x)
    if function.endswith(("max", "min")) and count(x, axes) == 0 and not allow_empty:
        raise ValueError(f"{function}: shape {x.shape} has no elements along axes {axes}")
    return kept_shape(x.shape, axes) if keepdims else tuple(n for axis, n in enumerate(x.shape) if axis not in axes)


def _total_dtype(dtype: DType) -> DType:
    return dtype if is_inexact(dtype) else np.dtype(np.uint64) if dtype.kind == "u" else INT64


def _running_dtype(dtype: DType) -> DType:
    return widest(dtype) if is_inexact(dtype) else _total_dtype(dtype)


def _product_of_others(x: Value, axes: tuple[int, ...]) -> Value:
    """For each element, the product of the others along `axes`."""
    size, last = count(x, axes), tuple(range(-len(axes), 0))
    if not isinstance(size, int):
        # Exact in the first two derivatives, whatever the number of zeros.
        zero = x == 0
        nonzero, zeros = where(zero, 1, x), where(zero, x, 0)
        other_zeros = sum_(zero, axes, keepdims=True) - zero
        vanishing = where(other_zeros == 1, sum_(zeros, axes, keepdims=True) - zeros, other_zeros == 0)
        return prod(nonzero, axes, keepdims=True) / nonzero * vanishing
    moved = moveaxis(x, axes, last)
    rows = reshape(moved, (*moved.shape[: x.ndim - len(axes)], size))
    return moveaxis(reshape(_others_by_halving(rows), moved.shape), last, axes)


def _others_by_halving(x: Value) -> Value:
    """The same along a last axis of known size. Nothing is divided, so zeros are exact in every derivative."""
    size, axis = x.shape[-1], x.ndim - 1
    if size <= 1:
        return np.ones_like(x)
    half = (size + 1) // 2
    low, high = slice_axis(x, axis, 0, half), slice_axis(x, axis, half, size - half)
    if size % 2:
        high = concatenate([high, np.ones_like(slice_axis(x, axis, 0, 1))], axis)
    outside = _others_by_halving(low * high)
    return slice_axis(concatenate([outside * high, outside * low], axis), axis, 0, size)
