"""Correlations and convolutions, by given weights and by a box."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core.dtypes import part_dtype
from stridewise.core.node import Node, Value
from stridewise.core.values import on_device_of
from stridewise.ndimage._arguments import (
    Output,
    as_array,
    cells_before,
    on_all_axes,
    parse_axes,
    parse_axis,
    parse_mode,
    parse_modes,
    parse_output,
    per_axis,
    window_on_all_axes,
)
from stridewise.ndimage._lazy import lazy_on_dask
from stridewise.ops.array.casts import Cast
from stridewise.ops.array.complex_parts import Complex
from stridewise.ops.array.slicing import flip
from stridewise.ops.filters.linear import BoxFilter, Correlate, LinearFilter, SeparableFilter, check_taps


class Pass(NamedTuple):
    """A window along one axis."""

    axis: int
    pads: tuple[int, int]
    border: str


def window_pass(op: str, axis: int, taps: int, border: str, origin: Any = 0, flipped: bool = False) -> Pass:
    check_taps(op, taps)
    before = cells_before(op, taps, origin)
    after = taps - 1 - before
    return Pass(axis, (after, before) if flipped else (before, after), border)


def is_complex(*values: Value) -> bool:
    return any(value.dtype.kind == "c" for value in values)


def copied(x: Value, output: Output) -> Value:
    """The result of a filter along no axis."""
    return output.deliver(Cast(output.dtype)(x) if isinstance(x, Node) else x.astype(output.dtype, order="C"))


def _check_cval(cval: Any, x: Value, *weights: Value) -> None:
    if isinstance(cval, Node):
        raise TypeError("cval must be a number, and cannot be a node")
    if type(cval) is not float and np.iscomplexobj(cval) and not is_complex(x):
        raise (ValueError if is_complex(*weights) else TypeError)("cval is complex, but the input is real")


def run(
    kind: Callable[..., LinearFilter],
    passes: Sequence[Pass],
    x: Value,
    weights: Sequence[Value],
    output: Output,
    cval: Any,
    *attributes: Any,
) -> Value:
    """Filter `x`. Complex weights must be a single array."""
    if not passes:
        return copied(x, output)
    axes, pads, borders = zip(*passes, strict=True)
    _check_cval(cval, x, *weights)

    def real(x: Value, weights: Sequence[Value], cval: Any, dtype: Any, out: Any = None) -> Value:
        if out is None or not isinstance(x, Node):
            op = kind(axes, pads, borders, float(cval) if "constant" in borders else 0.0, dtype, *attributes)
            return op(x, *(on_device_of(w, x) for w in weights), out=out)
        raise TypeError("output cannot be an array when an input is a node; use the returned value")

    if not is_complex(x, *weights):
        return real(x, weights, cval, output.dtype, output.array)
    dtype, reals = part_dtype(output.dtype), [w.real for w in weights]
    first = real(x.real, reals, np.real(cval), dtype)
    if not is_complex(x):
        return output.deliver(Complex()(first, real(x, [weights[0].imag], cval, dtype)))
    second = real(x.imag, reals, np.imag(cval), dtype)
    if is_complex(*weights):
        first = first - real(x.imag, [weights[0].imag], np.imag(cval), dtype)
        second = second + real(x.real, [weights[0].imag], np.real(cval), dtype)
    return output.deliver(Complex()(first, second))


@lazy_on_dask
def correlate1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Value:
    """Slide a vector of `weights` along one axis. Complex weights are conjugated."""
    return _along_axis("correlate1d", input, weights, axis, output, mode, cval, origin, flipped=False)


@lazy_on_dask
def convolve1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Value:
    """Slide a vector of `weights`, reversed, along one axis."""
    return _along_axis("convolve1d", input, weights, axis, output, mode, cval, origin, flipped=True)


@lazy_on_dask
def correlate(
    input: ArrayLike,
    weights: ArrayLike,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Value:
    """Slide `weights`, which have an axis for each filtered one, over the input. Complex weights are conjugated."""
    return _dense("correlate", input, weights, output, mode, cval, origin, axes, flipped=False)


@lazy_on_dask
def convolve(
    input: ArrayLike,
    weights: ArrayLike,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Value:
    """Slide `weights`, which have an axis for each filtered one and are reversed along each, over the input."""
    return _dense("convolve", input, weights, output, mode, cval, origin, axes, flipped=True)


@lazy_on_dask
def uniform_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Value:
    """The mean of `size` neighbours along one axis."""
    op = "uniform_filter1d"
    x = as_array(op, "input", input, allow_complex=True)
    axis, size = parse_axis(op, axis, x.ndim), operator.index(size)
    if size < 1:
        raise RuntimeError(f"{op}: size must be at least 1, but is {size}")
    target = parse_output(op, output, x, is_complex=is_complex(x))
    return run(BoxFilter, [window_pass(op, axis, size, parse_mode(op, mode), origin)], x, [], target, cval, (size,))


@lazy_on_dask
def uniform_filter(
    input: ArrayLike,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Value:
    """The mean of a box of `size` neighbours along each axis, at a cost that does not grow with the box."""
    op = "uniform_filter"
    x = as_array(op, "input", input, allow_complex=True)
    target, axes = parse_output(op, output, x, is_complex=is_complex(x)), parse_axes(op, axes, x.ndim)
    sizes, origins = per_axis(op, "size", size, len(axes)), per_axis(op, "origin", origin, len(axes))
    windows = zip(axes, sizes, parse_modes(op, mode, len(axes)), origins, strict=True)
    passes = [window_pass(op, axis, int(taps), border, shift) for axis, taps, border, shift in windows if taps > 1]
    return run(BoxFilter, passes, x, [], target, cval, tuple(int(taps) for taps in sizes if taps > 1))


def _operands(op: str, input: Any, weights: Any) -> tuple[Value, Value]:
    return as_array(op, "input", input, allow_complex=True), as_array(op, "weights", weights, allow_complex=True)


def _oriented(weights: Value, flipped: bool) -> Value:
    if flipped:
        return flip(weights) if isinstance(weights, Node) else np.flip(weights)
    return weights.conj() if is_complex(weights) else weights


def _along_axis(
    op: str, input: Any, weights: Any, axis: Any, output: Any, mode: Any, cval: Any, origin: Any, flipped: bool
) -> Value:
    x, w = _operands(op, input, weights)
    target = parse_output(op, output, x, is_complex=is_complex(x, w))
    if w.ndim != 1 or w.shape[0] == 0:
        _check_cval(cval, x, w)  # SciPy reports that first, and by another class of error.
        raise RuntimeError(f"{op}: weights must be a vector that is not empty, but have shape {w.shape}")
    window = window_pass(op, parse_axis(op, axis, x.ndim), int(w.shape[0]), parse_mode(op, mode), origin, flipped)
    return run(SeparableFilter, [window], x, [_oriented(w, flipped)], target, cval)


def _dense(
    op: str, input: Any, weights: Any, output: Any, mode: Any, cval: Any, origin: Any, axes: Any, flipped: bool
) -> Value:
    x, w = _operands(op, input, weights)
    target, axes = parse_output(op, output, x, is_complex=is_complex(x, w)), parse_axes(op, axes, x.ndim)
    taps = window_on_all_axes(op, "weights", w, axes, x.ndim).shape
    origins, border = per_axis(op, "origin", origin, len(axes)), parse_mode(op, mode)
    # SciPy pairs origins with `axes` only where those are fewer than all.
    origins = origins if len(axes) == x.ndim else on_all_axes(origins, axes, x.ndim, 0)
    passes = [window_pass(op, axis, int(taps[axis]), border, origins[axis], flipped) for axis in sorted(axes)]
    if not passes:
        return copied(x * _oriented(w, flipped), target)
    return run(Correlate, passes, x, [_oriented(w, flipped)], target, cval)
