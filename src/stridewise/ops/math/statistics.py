"""Reductions that are built from others: spread, norms and log-sum-exp."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.dims import maximum
from stridewise.core.dtypes import FLOAT64, float_result, parse_dtype, part_dtype
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.overrides import implements
from stridewise.core.values import as_numeric, as_value
from stridewise.ops.array.casts import cast, narrowed, stop_gradient, widened
from stridewise.ops.array.complex_parts import parts
from stridewise.ops.array.creation import converted
from stridewise.ops.array.reshape import moveaxis, squeeze, with_ndim
from stridewise.ops.general import Axes, common_dtype, implements_each, parse_axes
from stridewise.ops.math.elementwise import elementwise, where
from stridewise.ops.math.log_space import ShiftedExp
from stridewise.ops.math.reduce import count, count_nonzero, extreme, max_, mean, min_, parse_mask, sum_


def _spread(
    op: str,
    a: Value,
    axis: Axes = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: Any = None,
) -> Value:
    x = a if dtype is None else cast(a, parse_dtype(op, dtype))
    axes, lost = parse_axes(op, axis, x.ndim), arguments.real(op, "ddof", ddof if correction is None else correction)
    wide = widened(x)
    deviations = wide - mean(wide, axes, keepdims=True, where=where)
    if where is True:
        size = count(x, axes)
    else:
        mask = parse_mask(op, where, x)
        deviations, size = elementwise("where", mask, deviations, 0), sum_(mask, axes, keepdims=keepdims)
    squares = _squared_size(deviations)
    if lost == 0 and where is True:
        variance = mean(squares, axes, keepdims=keepdims)
    else:
        freedom = elementwise("maximum", converted(op, size, squares.dtype, x) - lost, 0)
        variance = sum_(squares, axes, keepdims=keepdims) / freedom
    return _in_real_type(flat_power(variance, 0.5) if op == "std" else variance, x)


implements_each(_spread, "var", "std")


def _squared_size(x: Value) -> Value:
    first, *others = map(np.square, parts(x))
    return sum(others, first)


def _in_real_type(result: Value, x: Value) -> Value:
    return cast(result, part_dtype(float_result(x.dtype)))


@implements(np.average)
def _average(a: Any, axis: Axes = None, weights: Any = None, *, keepdims: bool = False) -> Value:
    x = as_numeric("average", "a", a)
    if weights is None:
        return mean(x, axis, keepdims=keepdims)
    shares, axes = as_numeric("average", "weights", weights), parse_axes("average", axis, x.ndim)
    dtype = float_result(common_dtype(x, shares))
    if shares.ndim != x.ndim:
        if shares.ndim != len(axes):
            raise ValueError(f"average: weights of shape {shares.shape} fit neither {x.shape} nor its axis {axis}")
        shares = moveaxis(with_ndim(shares, x.ndim), range(-len(axes), 0), axes)
    x, shares = widened(cast(x, dtype)), widened(cast(shares, dtype))
    return cast(sum_(x * shares, axes, keepdims=keepdims) / sum_(shares, axes, keepdims=keepdims), dtype)


@implements(np.ptp)
def _ptp(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return max_(a, axis, keepdims=keepdims) - min_(a, axis, keepdims=keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Value, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Value:
    order, axes, wide = arguments.real("norm", "ord", ord), parse_axes("norm", axis, x.ndim), widened(x)
    if math.isinf(order):
        norm = (max_ if order > 0 else min_)(abs(wide), axes, keepdims=keepdims)
    elif order == 0:
        norm = count_nonzero(x, axes, keepdims=keepdims)
    elif order == 1:
        norm = sum_(abs(wide), axes, keepdims=keepdims)
    elif order < 0:
        norm = sum_(abs(wide) ** order, axes, keepdims=keepdims) ** (1 / order)
    else:
        powers = _squared_size(wide) if order == 2 else flat_power(abs(wide), order)
        norm = flat_power(sum_(powers, axes, keepdims=keepdims), 1 / order)
    return _in_real_type(norm, x)


@implements(np.linalg.norm)
def _norm(x: Value, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Value:
    axes = parse_axes("norm", axis, x.ndim)
    if ord is None or (ord == "fro" and len(axes) == 2):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError(
            f"norm: ord={quoted(ord)} needs one axis or two, but got {len(axes)}; use np.linalg.vector_norm"
        )
    if ord not in (1, -1, math.inf, -math.inf):
        raise TypeError(f"numpy.linalg.norm of matrices with ord={quoted(ord)} is not supported on nodes")
    sums = sum_(abs(widened(x)), axes[math.isinf(ord)], keepdims=True)
    return _in_real_type((max_ if ord > 0 else min_)(sums, axes, keepdims=keepdims), x)


def flat_power(base: Value, exponent: float) -> Value:
    """base ** exponent, but 0 at a base of 0, in every derivative too."""
    zero = base == 0
    return where(zero, 0, where(zero, 1, base) ** exponent)


def logsumexp(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """log(sum(exp(x))) over `axis`, without overflow."""
    value = as_value("logsumexp", "x", x)
    axes, wide = parse_axes("logsumexp", axis, value.ndim), widened(value)
    shift = stop_gradient(extreme("max", wide, axes, keepdims=True))
    logs = elementwise("log", sum_(ShiftedExp()(wide, shift), axes, keepdims=True))
    # Terms of +inf share the gradient, but terms of -inf get none, even if there are no others.
    result = cast(where(shift == -math.inf, shift, logs + shift), float_result(value.dtype))
    return result if arguments.flag("logsumexp", "keepdims", keepdims) else squeeze(result, axes)


def clip_by_norm(x: ArrayLike, max_norm: ArrayLike, axis: Axes = None, *, average: bool = False) -> Value:
    """Scale `x` down where its 2-norm over `axis` is above `max_norm`.

    With `average`, the norm is first divided by the number of elements under it.
    """
    name = "clip_by_norm"
    value = as_value(name, "x", x)
    limit, axes = as_value(name, "max_norm", max_norm), parse_axes(name, axis, value.ndim)
    if limit.ndim:
        raise ValueError(f"{name}: max_norm must be one number, but has shape {limit.shape}")
    if not isinstance(limit, Node) and not limit >= 0:
        raise ValueError(f"{name}: max_norm must be at least 0, but is {limit}")
    # Exploding float32 gradients are what this is for, and their squares would overflow.
    norm = vector_norm(cast(value, FLOAT64), axis=axes, keepdims=True)
    if arguments.flag(name, "average", average):
        norm = elementwise("divide", norm, maximum(count(value, axes), 1))
    over = norm > limit
    factor, wide = where(over, limit / where(over, norm, 1), 1), widened(value)
    return narrowed(elementwise("multiply", wide, cast(factor, wide.dtype)), value)
