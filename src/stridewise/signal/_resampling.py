"""Changing a signal's rate by a ratio of whole numbers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core.arguments import MAX_ARGUMENT
from stridewise.core.dims import Size, ceil_div, known, maximum
from stridewise.core.dtypes import FLOAT32, FLOAT64, DType
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.values import on_device_of
from stridewise.ndimage._arguments import as_array, on_all_axes, parse_axis
from stridewise.ops.filters.polyphase import Polyphase
from stridewise.signal._lowpass import lowpass
from stridewise.signal._products import by_parts

_NUMPY_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
_MODES = (*_NUMPY_MODES, "antireflect", "antisymmetric", "line", "smooth")
_BACKGROUNDS: dict[str, Callable[..., Any]] = {
    "maximum": np.max,
    "mean": np.mean,
    "median": np.median,
    "minimum": np.min,
}

# A designed filter has twenty taps for each.
_MOST_DESIGNED_RATE = 2**24


def upfirdn(
    h: ArrayLike, x: ArrayLike, up: int = 1, down: int = 1, axis: int = -1, mode: str = "constant", cval: Any = 0
) -> Value:
    """Put `up - 1` zeros between the cells of `x`, convolve with `h`, and keep every `down`-th result."""
    op = "upfirdn"
    taps, samples = _parse_taps(op, "h", h), as_array(op, "x", x, allow_complex=True)
    up, down = _parse_rate(op, "up", int(up)), _parse_rate(op, "down", int(down))
    if not isinstance(mode, str) or mode.lower() not in _MODES:
        raise ValueError(f"{op}: mode must be one of {', '.join(_MODES)}, but is {quoted(mode)}")
    axis = parse_axis(op, axis, samples.ndim)
    size = maximum(0, ceil_div((samples.shape[axis] - 1) * up + taps.shape[0], down))
    return _resampled(op, samples, taps, axis, (up, down), 0, size, mode.lower(), cval)


def resample_poly(
    x: ArrayLike,
    up: int,
    down: int,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: Any = None,
) -> Value:
    """Resample by `up / down` without a delay. `window` shapes the low-pass filter, or as an array is that filter."""
    op = "resample_poly"
    samples, up, down = (
        as_array(op, "x", x, allow_complex=True),
        _parse_rate(op, "up", up),
        _parse_rate(op, "down", down),
    )
    if not isinstance(padtype, str) or padtype not in (*_BACKGROUNDS, *_MODES):
        raise ValueError(f"{op}: padtype must be one of {', '.join((*_BACKGROUNDS, *_MODES))}, not {quoted(padtype)}")
    if cval is not None and padtype != "constant":
        raise ValueError(f"{op}: cval has no effect when padtype is {padtype!r}")
    up, down = up // math.gcd(up, down), down // math.gcd(up, down)
    if up == down == 1:
        return np.copy(samples)
    if isinstance(window, list) or (hasattr(window, "ndim") and window.ndim):
        taps = _parse_taps(op, "window", window)
        taps = taps.astype(_common_dtype(taps, samples)) * up
    elif max(up, down) <= _MOST_DESIGNED_RATE:
        is_narrow = samples.dtype.kind not in "biu" and _common_dtype(samples).char in "fF"
        taps = (lowpass(op, max(up, down), window) * up).astype(FLOAT32 if is_narrow else FLOAT64)
    else:
        raise ValueError(f"{op}: up and down are {up} and {down} in lowest terms, but at most {_MOST_DESIGNED_RATE} do")
    axis = parse_axis(op, axis, samples.ndim)
    geometry = axis, (up, down), (int(taps.shape[0]) - 1) // 2, ceil_div(samples.shape[axis] * up, down)
    if padtype in _MODES:
        return _resampled(op, samples, taps, *geometry, padtype, cval or 0)
    samples = samples.astype(_common_dtype(samples, taps))
    background = _BACKGROUNDS[padtype](samples, axis=axis, keepdims=True)
    return _resampled(op, samples - background, taps, *geometry, "constant", 0) + background


def _parse_taps(op: str, name: str, value: Any) -> Value:
    taps = as_array(op, name, value, allow_complex=True)
    if taps.ndim != 1 or known(taps.shape) == (0,):
        raise ValueError(f"{op}: {name} must be 1-D with non-zero length, but has shape {taps.shape}")
    return taps


def _parse_rate(op: str, name: str, rate: Any) -> int:
    if rate != int(rate) or not 1 <= rate <= MAX_ARGUMENT:
        raise ValueError(f"{op}: {name} must be an integer from 1 to {MAX_ARGUMENT}, but is {quoted(rate)}")
    return int(rate)


def _common_dtype(*values: Value) -> DType:
    return np.result_type(*(np.promote_types(value.dtype, FLOAT32) for value in values))


def _resampled(
    op: str, x: Value, h: Value, axis: int, rates: tuple[int, int], offset: int, size: Size, mode: str, cval: Any
) -> Value:
    dtype = _common_dtype(x, h)
    if isinstance(cval, Node):
        raise TypeError(f"{op}: cval must be a number, and cannot be a node")
    if np.iscomplexobj(cval) and dtype.kind != "c":
        raise TypeError(f"{op}: cval is complex, but the inputs are real")
    if (mode != "constant" or cval != 0) and 0 not in x.shape:
        cells = int(ceil_div(h.shape[0], rates[0]))
        x, offset = _extended(x.astype(dtype), axis, cells, mode, cval), offset + cells * rates[0]

    def real(x: Value, h: Value, dtype: DType) -> Value:
        return Polyphase(axis, *rates, offset, size)(x, on_device_of(h.astype(dtype), x))

    if dtype.kind != "c":
        return real(x, h, dtype)
    return by_parts(functools.partial(real, dtype=np.finfo(dtype).dtype), x, h)


def _extended(x: Value, axis: int, cells: int, mode: Any, cval: Any) -> Value:
    """x with so many more cells at each end."""
    if mode in _NUMPY_MODES:
        widths = on_all_axes([(cells, cells)], [axis], x.ndim, (0, 0))
        return np.pad(x, widths, constant_values=cval) if mode == "constant" else np.pad(x, widths, mode)
    (size,) = known([x.shape[axis]])

    def at(positions: Any) -> Value:
        return np.take(x, positions, axis)

    def along(numbers: Any) -> Value:
        return on_device_of(numbers.astype(x.dtype).reshape(on_all_axes([-1], [axis], x.ndim, 1)), x)

    def border(positions: Any, end: int, neighbour: int) -> Value:
        if mode == "antisymmetric":
            turns, rest = np.divmod(positions, size)
            return at(np.where(turns % 2, size - 1 - rest, rest)) * along(1 - 2 * (turns % 2))
        if size == 1:
            return at(0 * positions)
        if mode == "smooth":
            return at([end]) + (at([end]) - at([neighbour])) * along(abs(positions - end))
        rise = at([size - 1]) - at([0])
        if mode == "line":
            return at([end]) + rise * along((positions - end) / (size - 1))
        # Each reflection through an end turns the signal over, and two of them shift it by twice its rise.
        turns, rest = np.divmod(positions, size - 1)
        mirrored = (at(np.where(turns % 2, size - 1 - rest, rest)) - at([0])) * along(1 - 2 * (turns % 2))
        return at([0]) + mirrored + rise * along(turns + turns % 2)

    before, after = border(np.arange(-cells, 0), 0, 1), border(np.arange(size, size + cells), size - 1, size - 2)
    return np.concatenate([before, x, after], axis)
