"""Convolutions, and the columns of windows."""

from dataclasses import replace
from typing import Any

import numpy as np

from stridewise.core.dims import Shape, product
from stridewise.core.node import Value
from stridewise.core.spec import Spec
from stridewise.core.window import Pairs, Window
from stridewise.onnx.exports.movement import numbers
from stridewise.onnx.exports.windows import (
    are_plain,
    attributes,
    padded_space,
    unpadded,
    with_overhang,
    writes_channels_first,
)
from stridewise.onnx.exports.writer import Writer, writes
from stridewise.ops.array.gather import Gather, ScatterAdd
from stridewise.ops.array.reshape import reshape, transpose
from stridewise.ops.window.columns import Col2im, Im2col
from stridewise.ops.window.conv import Conv, ConvTranspose


@writes_channels_first(Conv)
def _conv(w: Writer, op: Conv, result: Spec, *inputs: Value) -> Value:
    x, *weights = (w.cast(value, result.dtype) for value in inputs)
    pairs = with_overhang(op.window, x.shape[2:])
    if not are_plain(pairs):
        x, pairs = padded_space(w, x, pairs, 0), ()
    return w.emit("Conv", x, *weights, group=op.groups, kernel_shape=op.window.kernel, **attributes(op.window, pairs))


@writes_channels_first(ConvTranspose)
def _conv_transpose(w: Writer, op: ConvTranspose, result: Spec, *inputs: Value) -> Value:
    x, kernel, *bias = (w.cast(value, result.dtype) for value in inputs)
    window = op.window
    options: dict[str, Any] = {"group": op.groups, "kernel_shape": window.kernel}
    whole = unpadded(window).smallest_input(x.shape[2:])
    axes = zip(whole, op.size, window.pads(op.size), strict=True)
    cuts = tuple((before, cells - before - size) for cells, size, (before, _) in axes)
    extra = [
        min(max(-after, 0), step - 1) if isinstance(after, int) else 0
        for (_, after), step in zip(cuts, window.stride, strict=True)
    ]
    pairs = tuple((before, after + more) for (before, after), more in zip(cuts, extra, strict=True))
    if are_plain(pairs):
        return w.emit("ConvTranspose", x, kernel, *bias, output_padding=extra, **options, **attributes(window, pairs))
    spec = Spec((*result.shape[:2], *whole), result.dtype)
    y = padded_space(
        w, w.emit("ConvTranspose", x, kernel, gives=spec, **options, **attributes(window)), _negated(cuts), 0
    )
    return y + reshape(bias[0], (-1, *(1,) * window.rank)) if bias else y


@writes(Im2col)
def _im2col(w: Writer, op: Im2col, result: Spec, x: Value) -> Value:
    window, rank = op.window, op.window.rank
    if op.channels_last:
        columns = replace(op, channels_last=False)(np.moveaxis(x, -1, 1))
        return transpose(columns, _channels_last_order(rank))
    space = x.shape[2:]
    x = padded_space(w, w.cast(x, result.dtype), with_overhang(window, space), op.fill)
    for axis, cells in enumerate(_window_cells(w, window, space)):
        x = Gather(2 + 2 * axis)(x, cells)
    return transpose(x, _kernel_first_order(rank))


@writes(Col2im)
def _col2im(w: Writer, op: Col2im, result: Spec, columns: Value) -> Value:
    window, rank = op.window, op.window.rank
    if op.channels_last:
        first = transpose(columns, np.argsort(_channels_last_order(rank)).tolist())
        return np.moveaxis(replace(op, channels_last=False)(first), 1, -1)
    pairs = with_overhang(window, op.size)
    size = [before + cells + after for cells, (before, after) in zip(op.size, pairs, strict=True)]
    columns = w.cast(columns, result.dtype)
    if rank == 2 and w.has("Col2Im"):
        rows = reshape(columns, (columns.shape[0], product(columns.shape[1:4]), product(columns.shape[4:])))
        spec = Spec((*result.shape[:2], *size), result.dtype)
        whole = w.emit("Col2Im", rows, w.sizes(size), w.sizes(window.kernel), gives=spec, **attributes(window))
    else:
        # At other ranks, ONNX Runtime's Col2Im gives wrong sums for some dilated windows.
        whole = transpose(columns, np.argsort(_kernel_first_order(rank)).tolist())
        for axis, cells in enumerate(_window_cells(w, window, op.size), 2):
            shape = (*whole.shape[:axis], size[axis - 2], *whole.shape[axis + 2 :])
            whole = ScatterAdd(axis, shape)(whole, cells)
    return padded_space(w, whole, _negated(pairs), 0)


def _window_cells(w: Writer, window: Window, space: Shape) -> list[Value]:
    """For each axis, a (kernel, out) table of the padded input's cells."""
    axes = zip(window.kernel, window.dilation, window.stride, window.output(space), strict=True)
    return [np.arange(kernel)[:, None] * gap + numbers(w, count, 0, step) for kernel, gap, step, count in axes]


def _kernel_first_order(rank: int) -> tuple[int, ...]:
    """From (N, C, kernel, out, kernel, out, ...) to (N, C, *kernel, *out)."""
    return (0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2))


def _channels_last_order(rank: int) -> tuple[int, ...]:
    """From (N, C, *kernel, *out) to (N, *out, *kernel, C)."""
    return (0, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank), 1)


def _negated(pairs: Pairs) -> Pairs:
    return tuple((-before, -after) for before, after in pairs)
