"""The convolution and the correlation of two arrays, in SciPy's three modes."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core.dims import Dim, differ
from stridewise.core.dtypes import FLOAT32, FLOAT64, DType
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.ndimage._arguments import as_array
from stridewise.ops.general import common_dtype
from stridewise.signal._correlation import Correlation

_BOUNDARIES = {
    "fill": "constant",
    "pad": "constant",
    "wrap": "wrap",
    "circular": "wrap",
    "symm": "symmetric",
    "symmetric": "symmetric",
}


def convolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Value:
    """Convolve two arrays of one rank. Unless `method` is "direct", the FFT is used wherever it is faster."""
    return _by_method("convolve", *_operands("convolve", in1, in2, mode), mode, method)


def correlate(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Value:
    """`convolve` with `in2` reversed and conjugated."""
    a, b = _operands("correlate", in1, in2, mode)
    return _by_method("correlate", a, _conjugate(np.flip(b)), mode, method)


def fftconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Any = None) -> Value:
    """Convolve along `axes` and broadcast along the others, in floats, by the FFT wherever that is faster."""
    return _along_axes("fftconvolve", in1, in2, mode, axes)


def oaconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Any = None) -> Value:
    """The same as `fftconvolve`. Both cut a long input into blocks."""
    return _along_axes("oaconvolve", in1, in2, mode, axes)


def convolve2d(in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Value:
    """Convolve two matrices by direct summation. `boundary` says what lies round `in1`."""
    a, b = _operands("convolve2d", in1, in2, mode)
    return _in_plane("convolve2d", a, b, mode, boundary, fillvalue, rounds_up=False)


def correlate2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Value:
    """`convolve2d` with `in2` reversed and conjugated. In the mode "same", an even window lies one cell later."""
    a, b = _operands("correlate2d", in1, in2, mode)
    y = _in_plane("correlate2d", a, _conjugate(np.flip(b)), mode, boundary, fillvalue, rounds_up=True)
    # SciPy conjugates the smaller input here, whichever that is.
    return _conjugate(y) if mode == "valid" and _second_is_larger("correlate2d", a, b, mode, (0, 1)) else y


def _operands(op: str, in1: Any, in2: Any, mode: Any) -> tuple[Value, Value]:
    a, b = as_array(op, "in1", in1, allow_complex=True), as_array(op, "in2", in2, allow_complex=True)
    if a.ndim != b.ndim:
        raise ValueError(f"{op}: in1 and in2 should have the same dimensionality, but are {a.shape} and {b.shape}")
    if mode not in ("valid", "same", "full"):
        raise ValueError(f"{op}: acceptable mode flags are 'valid', 'same', or 'full', but mode is {quoted(mode)}")
    return a, b


def _conjugate(array: Value) -> Value:
    return array.conj() if array.dtype.kind == "c" else array


def _check_not_empty(op: str, a: Value, b: Value) -> None:
    if 0 in a.shape or 0 in b.shape:
        raise ValueError(f"{op}: in1 and in2 cannot be empty, but have shapes {a.shape} and {b.shape}")


def _by_method(op: str, a: Value, b: Value, mode: str, method: Any) -> Value:
    if method not in ("auto", "direct", "fft"):
        raise ValueError(f"{op}: acceptable method flags are 'auto', 'direct', or 'fft', but it is {quoted(method)}")
    _check_not_empty(op, a, b)
    if a.ndim == 0:
        return a * b
    return _convolved(op, a, b, mode, range(a.ndim), common_dtype(a, b), is_direct=method == "direct")


def _along_axes(op: str, in1: Any, in2: Any, mode: str, axes: Any) -> Value:
    a, b = _operands(op, in1, in2, mode)
    if a.ndim == 0:
        return a * b
    if 0 in a.shape or 0 in b.shape:
        return np.array([])
    # An axis of one cell is broadcast, which comes to the same as convolving it.
    axes = [axis for axis in _parse_axes(op, axes, a.ndim) if a.shape[axis] != 1 and b.shape[axis] != 1]
    for axis in set(range(a.ndim)) - set(axes):
        if differ(a.shape[axis], b.shape[axis]) and 1 not in (a.shape[axis], b.shape[axis]):
            raise ValueError(f"{op}: incompatible shapes for in1 and in2: {a.shape} and {b.shape}")
        if mode == "same" and a.shape[axis] == 1:
            b = _cut(b, axis, (b.shape[axis] - 1) // 2, 1)
    if not axes:
        return a * b
    floats = [FLOAT64 if x.dtype.kind in "biu" else FLOAT32 if x.dtype.itemsize == 2 else x.dtype for x in (a, b)]
    return _convolved(op, a, b, mode, axes, np.result_type(*floats))


def _parse_axes(op: str, axes: Any, ndim: int) -> list[int]:
    if axes is None:
        return list(range(ndim))
    try:
        given = [operator.index(axis) for axis in (axes if np.iterable(axes) else [axes])]
    except TypeError:
        raise ValueError(f"{op}: axes must be a scalar or iterable of integers, but is {quoted(axes)}") from None
    if not given:
        raise ValueError(f"{op}: when provided, axes cannot be empty")
    if not -ndim <= min(given) <= max(given) < ndim:
        raise ValueError(f"{op}: axes exceeds dimensionality of input, which is {ndim}: {quoted(axes)}")
    if len(parsed := {axis % ndim for axis in given}) < len(given):
        raise ValueError(f"{op}: all axes must be unique, but they are {quoted(axes)}")
    return sorted(parsed)


def _second_is_larger(op: str, a: Value, b: Value, mode: str, axes: Sequence[int]) -> bool:
    """An unknown size counts as the larger."""
    first, second = ([math.inf if isinstance(x.shape[n], Dim) else x.shape[n] for n in axes] for x in (a, b))
    if mode != "valid":
        return math.prod(second) > math.prod(first)
    if any(map(operator.lt, first, second)) and any(map(operator.gt, first, second)):
        raise ValueError(
            f"{op}: For 'valid' mode, one must be at least as large as the other in every dimension, "
            f"but the shapes are {a.shape} and {b.shape}"
        )
    return second > first


def _convolved(
    op: str,
    a: Value,
    b: Value,
    mode: str,
    axes: Sequence[int],
    dtype: DType,
    is_direct: bool = False,
    rounds_up: bool = False,
) -> Value:
    """The smaller input slides over the larger, which lies among zeros."""
    x, w = (b, a) if _second_is_larger(op, a, b, mode, axes) else (a, b)
    pads = {}
    for axis in axes:
        before, after = _pads(op, mode, b.shape[axis], w.shape[axis], rounds_up)
        if min(before, after) < 0:
            x = _cut(x, axis, max(0, -before), x.shape[axis] + min(before, 0) + min(after, 0))
        pads[axis] = max(before, 0), max(after, 0)
    return Correlation(op, pads, is_direct)(x, np.flip(w, tuple(axes)), dtype)


def _pads(op: str, mode: str, second: Any, taps: Any, rounds_up: bool) -> tuple[int, int]:
    """From the size of the second input, and that of the input that slides."""
    if isinstance(taps, Dim) or (mode == "same" and isinstance(second, Dim)):
        raise ValueError(f"{op}: the sizes of in2 must be known, or except in the mode 'same' those of in1")
    if mode != "same":
        return (taps - 1, taps - 1) if mode == "full" else (0, 0)
    skipped = (second - 1 + rounds_up) // 2  # Of the full result.
    return taps - 1 - skipped, taps - second + skipped


def _cut(x: Value, axis: int, start: Any, count: Any) -> Value:
    return x[(slice(None),) * axis + (slice(start, start + count),)]


def _in_plane(op: str, a: Value, b: Value, mode: str, boundary: Any, fillvalue: Any, rounds_up: bool) -> Value:
    if a.ndim != 2:
        raise ValueError(f"{op}: inputs must both be 2-D arrays, but have shapes {a.shape} and {b.shape}")
    if not isinstance(boundary, str) or boundary not in _BOUNDARIES:
        raise ValueError(f"{op}: boundary must be one of {', '.join(map(repr, _BOUNDARIES))}, not {quoted(boundary)}")
    _check_not_empty(op, a, b)
    border, dtype = _BOUNDARIES[boundary], common_dtype(a, b)
    fill = _parse_fill(op, fillvalue, dtype) if border == "constant" else 0
    if mode == "valid" or (border == "constant" and fill == 0):
        return _convolved(op, a, b, mode, (0, 1), dtype, True, rounds_up)
    pads: Any = {axis: _pads(op, mode, taps, taps, rounds_up) for axis, taps in enumerate(b.shape)}
    if border == "constant":
        a, pads = np.pad(a.astype(dtype), list(pads.values()), constant_values=fill), dict.fromkeys(pads, (0, 0))
    return Correlation(op, pads, True, border)(a, np.flip(b), dtype)


def _parse_fill(op: str, fillvalue: Any, dtype: DType) -> Any:
    if isinstance(fillvalue, Node):
        raise TypeError(f"{op}: fillvalue must be a number, and cannot be a node")
    fill = as_array(op, "fillvalue", fillvalue, allow_complex=True)
    if fill.size != 1:
        raise ValueError(f"{op}: `fillvalue` must be scalar or an array with one element, but has shape {fill.shape}")
    if (fill.dtype.kind == "c" and dtype.kind != "c") or (dtype.kind in "iu" and not np.isfinite(fill)):
        raise ValueError(f"{op}: could not cast `fillvalue` directly to the output type {dtype}: {quoted(fillvalue)}")
    return fill.astype(dtype).reshape(())
