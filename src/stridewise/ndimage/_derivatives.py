"""Edges and curvature by small differences, and the sums of a derivative over all axes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core.dtypes import is_float
from stridewise.core.node import Node, Value
from stridewise.ndimage._arguments import as_array, parse_axes, parse_axis, parse_modes, parse_output, per_axis
from stridewise.ndimage._lazy import lazy_on_dask
from stridewise.ndimage._linear import Pass, copied, correlate1d, is_complex, run
from stridewise.ops.array.casts import cast
from stridewise.ops.filters.linear import Correlate, SeparableFilter

_DIFFERENCE, _SECOND_DIFFERENCE = np.array([-1.0, 0, 1]), np.array([1.0, -2, 1])

# The weights of a Laplacian in one pass are mostly zeros, and grow as 3 to this power.
_MOST_STENCIL_AXES = 4


@lazy_on_dask
def sobel(input: ArrayLike, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0) -> Value:
    """The central difference along `axis`, smoothed by 1, 2, 1 along every other axis."""
    return _edges("sobel", np.array([1.0, 2, 1]), input, axis, output, mode, cval)


@lazy_on_dask
def prewitt(input: ArrayLike, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0) -> Value:
    """The central difference along `axis`, smoothed by 1, 1, 1 along every other axis."""
    return _edges("prewitt", np.ones(3), input, axis, output, mode, cval)


@lazy_on_dask
def laplace(input: ArrayLike, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Any = None) -> Value:
    """The sum of the second differences along the axes."""
    op = "laplace"
    x = as_array(op, "input", input, allow_complex=True)
    target, axes = parse_output(op, output, x, is_complex=is_complex(x)), parse_axes(op, axes, x.ndim)
    borders = dict(zip(axes, parse_modes(op, mode, len(axes)), strict=True))
    # Each difference is cast by itself, which a single sum matches only in floats, or in whole numbers throughout.
    is_whole = x.dtype.kind in "iu" and target.dtype.kind in "iu" and np.isreal(cval) and cval % 1 == 0
    if len(axes) > _MOST_STENCIL_AXES or not (is_whole or is_float(target.dtype) or is_complex(x)):
        return generic_laplace(x, _second_difference, output, mode, cval, axes=axes)
    passes = [Pass(axis, (1, 1), borders[axis]) for axis in sorted(axes)]
    return run(Correlate, passes, x, [_laplace_stencil(len(axes))], target, cval)


@lazy_on_dask
def generic_laplace(
    input: ArrayLike,
    derivative2: Callable[..., Any],
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    extra_arguments: Sequence[Any] = (),
    extra_keywords: Mapping[str, Any] | None = None,
    *,
    axes: Any = None,
) -> Value:
    """The sum over the axes of `derivative2(input, axis, output, mode, cval, *extra_arguments, **extra_keywords)`."""
    derivative = _with_extras(derivative2, extra_arguments, extra_keywords)
    return over_axes("generic_laplace", input, derivative, output, mode, cval, axes, norm=False)


@lazy_on_dask
def generic_gradient_magnitude(
    input: ArrayLike,
    derivative: Callable[..., Any],
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    extra_arguments: Sequence[Any] = (),
    extra_keywords: Mapping[str, Any] | None = None,
    *,
    axes: Any = None,
) -> Value:
    """The root of the summed squares of `derivative`, which is called for each axis as by `generic_laplace`."""
    derivative = _with_extras(derivative, extra_arguments, extra_keywords)
    return over_axes("generic_gradient_magnitude", input, derivative, output, mode, cval, axes, norm=True)


def over_axes(
    op: str, input: Any, derivative: Callable[..., Any], output: Any, mode: Any, cval: Any, axes: Any, norm: bool
) -> Value:
    """The sum of a derivative along each axis, or with `norm` the length of them all."""
    x = as_array(op, "input", input, allow_complex=True)
    target, axes = parse_output(op, output, x, is_complex=is_complex(x)), parse_axes(op, axes, x.ndim)
    if not axes:
        return copied(x, target)
    # Squares would leave the range of a half-width float.
    dtype = np.dtype(np.float32) if is_float(target.dtype) and target.dtype.itemsize == 2 else target.dtype
    total: Any = None
    for axis, axis_mode in zip(axes, per_axis(op, "mode", mode, len(axes)), strict=True):
        term = derivative(x, axis, dtype, axis_mode, cval)
        term = term * term if norm else term
        total = term if total is None else total + term
    total = cast(total, dtype) if isinstance(total, Node) else total.astype(dtype, copy=total is x)
    if norm and isinstance(total, Node):
        # The root has no slope at 0, where a flat image would give NaN.
        total = np.where(total == 0, 0, np.sqrt(np.where(total == 0, 1, total)))
    elif norm:
        np.sqrt(total, out=total, casting="unsafe")
    return target.deliver(total)


def _with_extras(derivative: Callable[..., Any], arguments: Sequence[Any], keywords: Any) -> Callable[..., Any]:
    """SciPy hands the first call an array, and ignores what it returns."""
    calls = 0

    def call(x: Value, axis: int, dtype: Any, mode: Any, cval: Any) -> Value:
        nonlocal calls
        calls += 1
        traced = any(isinstance(value, Node) for value in (x, *arguments, *(keywords or {}).values()))
        output = np.zeros_like(x, dtype, order="C", subok=False) if calls == 1 and not traced else dtype
        result = derivative(x, axis, output, mode, cval, *arguments, **(keywords or {}))
        return result if output is dtype or isinstance(result, Node) else output

    return call


def _second_difference(x: Value, axis: int, output: Any, mode: Any, cval: Any) -> Value:
    return correlate1d(x, _SECOND_DIFFERENCE, axis, output, mode, cval)


@functools.cache
def _laplace_stencil(rank: int) -> np.ndarray:
    stencil = np.zeros((3,) * rank)
    for axis in range(rank):
        stencil[(1,) * axis + (slice(None),) + (1,) * (rank - axis - 1)] += _SECOND_DIFFERENCE
    return stencil


def _edges(op: str, smoothing: np.ndarray, input: Any, axis: Any, output: Any, mode: Any, cval: Any) -> Value:
    x = as_array(op, "input", input, allow_complex=True)
    axis, target = parse_axis(op, axis, x.ndim), parse_output(op, output, x, is_complex=is_complex(x))
    borders = parse_modes(op, mode, x.ndim)
    passes = [Pass(a, (1, 1), borders[a]) for a in (axis, *range(axis), *range(axis + 1, x.ndim))]
    return run(SeparableFilter, passes, x, [_DIFFERENCE] + [smoothing] * (x.ndim - 1), target, cval)
