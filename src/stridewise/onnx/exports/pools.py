"""Pooling and unpooling."""

import math
from typing import Any

import numpy as np

from stridewise.core.dims import Shape, Size, product
from stridewise.core.dtypes import INT64, is_float
from stridewise.core.node import Value
from stridewise.core.spec import Spec
from stridewise.core.window import Bins, Window
from stridewise.onnx.exports.movement import numbers
from stridewise.onnx.exports.windows import (
    are_plain,
    attributes,
    padded_space,
    unpadded,
    with_overhang,
    writes_channels_first,
)
from stridewise.onnx.exports.writer import Writer
from stridewise.ops.array.creation import zeros_like
from stridewise.ops.array.gather import Gather
from stridewise.ops.array.reshape import broadcast_to, reshape, transpose
from stridewise.ops.math.elementwise import where
from stridewise.ops.math.reduce import limits
from stridewise.ops.window.avg_pool import AvgPool
from stridewise.ops.window.columns import Im2col
from stridewise.ops.window.lp_pool import LpPool
from stridewise.ops.window.max_pool import MaxPool
from stridewise.ops.window.unpool import Unpool


def _native(window: Window | Bins, space: Shape) -> dict[str, Any] | None:
    """The attributes of a pooling node, if ONNX's shape rule and ONNX Runtime both read them as this window."""
    if isinstance(window, Bins):
        return None
    pairs = window.pads(space)
    if not are_plain(pairs) or _may_miss_the_input(window, space):
        return None
    if window.rounding != "floor":
        # The two disagree on a last window that starts in the padding, which needs padding or a stride this long.
        axes = zip(pairs, window.stride, window.span, strict=True)
        if any(int(after) + stride > span for (_, after), stride, span in axes):
            return None
    return {"kernel_shape": window.kernel, "ceil_mode": int(window.rounding != "floor"), **attributes(window, pairs)}


def _may_miss_the_input(window: Window, space: Shape) -> bool:
    """Whether a window might hold only padding, for which ONNX defines no result."""
    axes = zip(window.pads(space), window.kernel, window.dilation, strict=True)
    return window.rounding == "cover" or any(
        (gap > 1 and cells != 0) or (isinstance(cells, int) and cells >= kernel)
        for pair, kernel, gap in axes
        for cells in pair
    )


def _is_global(window: Window | Bins) -> bool:
    return isinstance(window, Bins) and all(count == 1 for count in window.count)


def _bin_cells(w: Writer, size: Size, count: Size) -> tuple[Value, Value]:
    """For each bin a row of its cells, which repeats the last one to a common length, and which entries are its own."""
    bins = reshape(numbers(w, count), (count, 1))
    cells = bins * size // count + numbers(w, (size + count - 1) // count + 1)
    last = ((bins + 1) * size - 1) // count
    return np.minimum(cells, last), cells <= last


def _taps(w: Writer, x: Value, window: Window | Bins, fill: float) -> Value:
    """(N, C, taps, *out): the cells of each window, in row-major order."""
    if isinstance(window, Window):
        columns = Im2col(window, fill=fill)(x)
    else:
        for axis, (size, count) in enumerate(zip(x.shape[2:], window.count, strict=True)):
            x = Gather(2 + 2 * axis)(x, _bin_cells(w, size, count)[0])
        columns = transpose(x, (0, 1, *range(3, x.ndim, 2), *range(2, x.ndim, 2)))
    shape, end = columns.shape, 2 + window.rank
    return reshape(columns, (*shape[:2], product(shape[2:end]), *shape[end:]))


@writes_channels_first(MaxPool)
def _max_pool(w: Writer, op: MaxPool, result: Spec, x: Value) -> Value:
    window, space = op.window, x.shape[2:]
    if not is_float(x.dtype) and (x.dtype.kind == "b" or x.dtype.itemsize in (2, 4)):
        # ONNX pools no such integers. Doubles hold them exactly.
        y, *indices = op(x.astype(float)) if op.indices else (op(x.astype(float)),)
        return np.maximum(y, limits(x.dtype)[0]), *indices
    options = _native(window, space)
    if op.indices and options:
        y, indices = w.emit("MaxPool", x, gives=[result, Spec(result.shape, INT64)], **options)
        return y, indices % product(space)
    if op.indices:
        return _searched_maximum(w, x, window)
    if options or _is_global(window):
        return w.emit("MaxPool", x, **options) if options else w.emit("GlobalMaxPool", x)
    if isinstance(window, Bins) or _may_miss_the_input(window, space):
        return _taps(w, x, window, limits(x.dtype)[0]).max(axis=2)
    pairs = with_overhang(window, space)
    return MaxPool(unpadded(window))(padded_space(w, x, pairs, limits(x.dtype)[0]))


def _searched_maximum(w: Writer, x: Value, window: Window | Bins) -> tuple[Value, Value]:
    space = x.shape[2:]
    taps = _taps(w, x, window, -math.inf)
    places = _taps(w, reshape(numbers(w, product(space)), (1, 1, *space)), window, -1).astype(INT64)
    y = taps.max(axis=2, keepdims=True)
    first = where((taps == y) & (places >= 0), places, product(space)).min(axis=2)
    return y.squeeze(2), where(first < product(space), first, -1)


@writes_channels_first(AvgPool)
def _avg_pool(w: Writer, op: AvgPool, result: Spec, x: Value) -> Value:
    x, window, space = w.cast(x, result.dtype), op.window, x.shape[2:]
    if not isinstance(op.divisor, str):
        return _window_sums(w, x, window, 0) / op.divisor
    if _is_global(window):
        return w.emit("GlobalAveragePool", x)
    if options := _native(window, space):
        counts_padding = op.divisor == "padded" and any(options["pads"])
        # Runtimes disagree on whether the overhang counts as padding.
        if not (counts_padding and options["ceil_mode"]):
            return w.emit("AveragePool", x, count_include_pad=int(counts_padding), **options)
    ones = broadcast_to(w.lift(np.ones((), x.dtype)), (1, 1, *space))
    return _window_sums(w, x, window, 0) / np.maximum(_window_sums(w, ones, window, int(op.divisor == "padded")), 1)


def _window_sums(w: Writer, x: Value, window: Window | Bins, padding: float) -> Value:
    """The sum of each window, in which padding counts as `padding`, and an overhang as 0."""
    space = x.shape[2:]
    if isinstance(window, Bins):
        for axis, (size, count) in enumerate(zip(space, window.count, strict=True), 2):
            cells, own = _bin_cells(w, size, count)
            own = reshape(own, (*own.shape, *(1,) * (x.ndim - 1 - axis)))
            x = where(own, Gather(axis)(x, cells), 0).sum(axis=axis + 1)
        return x
    pairs = window.pads(space)
    overhang = tuple((0, end - after) for (_, after), (_, end) in zip(pairs, with_overhang(window, space), strict=True))
    whole = padded_space(w, padded_space(w, x, pairs, padding), overhang, 0)
    return AvgPool(unpadded(window))(whole) * math.prod(window.kernel)


@writes_channels_first(LpPool)
def _lp_pool(w: Writer, op: LpPool, result: Spec, x: Value) -> Value:
    x = w.cast(x, result.dtype)
    if op.p == math.inf:
        return np.maximum(MaxPool(op.window)(abs(x)), 0)
    if float(op.p).is_integer():
        if _is_global(op.window):
            return w.emit("GlobalLpPool", x, p=int(op.p))
        if options := _native(op.window, x.shape[2:]):
            return w.emit("LpPool", x, p=int(op.p), **options)
    return _window_sums(w, abs(x) ** op.p, op.window, 0) ** (1 / op.p)


@writes_channels_first(Unpool, images=2)
def _unpool(w: Writer, op: Unpool, result: Spec, y: Value, indices: Value) -> Value:
    # ONNX's MaxUnpool neither adds nor skips. Here an index of -1 lands in a spare last cell.
    rows, cells = (*y.shape[:2], product(y.shape[2:])), product(op.size)
    zeros = zeros_like(y, result.dtype, shape=(*rows[:2], cells + 1))
    places, values = reshape(w.cast(indices, INT64), rows), reshape(w.cast(y, result.dtype), rows)
    flat = w.emit("ScatterElements", zeros, places, values, axis=2, reduction="add" if op.repeats == "add" else "none")
    return reshape(flat[..., :-1], result.shape)
