"""Codes, and products of them."""

from dataclasses import replace

import numpy as np

from stridewise.core.dtypes import FLOAT32, INT32, INT64
from stridewise.core.node import Value
from stridewise.core.spec import Spec
from stridewise.onnx.exports.windows import are_plain, attributes, padded_space, with_overhang
from stridewise.onnx.exports.writer import Writer, writes
from stridewise.ops.array.reshape import broadcast_to, reshape
from stridewise.ops.quantized.codes import BYTES, Dequantize, DynamicQuantize, Quantize, code_range
from stridewise.ops.quantized.products import IntegerConv, IntegerMatMul


@writes(Quantize)
def _quantize(w: Writer, op: Quantize, result: Spec, x: Value, scale: Value, zero: Value) -> Value:
    arrays = [w.constant_value(value) for value in (x, scale, zero)]
    if not any(array is None for array in arrays):
        return w.lift(op(*arrays))  # The file then holds the codes of a weight, and not its floats.
    if op.bits >= 8 and x.dtype == FLOAT32 and zero.dtype in BYTES and (grid := _along_one_axis(w, x, scale, zero)):
        return w.emit("QuantizeLinear", x, *grid[:2], gives=result, axis=grid[2])
    return np.clip(w.cast(np.rint(x / scale), FLOAT32) + w.cast(zero, FLOAT32), *code_range(zero.dtype, op.bits))


@writes(Dequantize)
def _dequantize(w: Writer, op: Dequantize, result: Spec, codes: Value, scale: Value, zero: Value) -> Value:
    is_standard = codes.dtype in BYTES or (codes.dtype == INT32 and not np.any(_or(w.constant_value(zero), 1)))
    if is_standard and scale.dtype == FLOAT32 and (grid := _along_one_axis(w, codes, scale, zero)):
        return w.emit("DequantizeLinear", codes, *grid[:2], gives=result, axis=grid[2])
    return w.cast(w.cast(codes, INT64) - w.cast(zero, INT64), scale.dtype) * scale


@writes(DynamicQuantize)
def _dynamic_quantize(w: Writer, op: DynamicQuantize, result: Spec, x: Value) -> Value:
    return w.emit("DynamicQuantizeLinear", x, gives=list(op.infer(x.spec)))


@writes(IntegerConv)
def _conv_integer(w: Writer, op: IntegerConv, result: Spec, x: Value, kernel: Value, *zeros: Value) -> Value:
    if op.channels_last:
        return np.moveaxis(replace(op, channels_last=False)(np.moveaxis(x, -1, 1), kernel, *zeros), 1, -1)
    pairs = with_overhang(op.window, x.shape[2:])
    if not are_plain(pairs):
        shift = w.cast(zeros[0], INT32)
        x, pairs = w.cast(padded_space(w, w.cast(x, INT32) - shift, pairs, 0) + shift, x.dtype), ()
    options = attributes(op.window, pairs) | {"group": op.groups, "kernel_shape": op.window.kernel}
    return w.emit("ConvInteger", x, kernel, *zeros, gives=result, **options)


@writes(IntegerMatMul)
def _matmul_integer(w: Writer, op: IntegerMatMul, result: Spec, *inputs: Value) -> Value:
    a, b, a_zero, b_zero = inputs
    if a_zero.ndim or b_zero.ndim > (b.ndim == 2):  # ONNX Runtime takes no others.
        return (w.cast(a, INT32) - w.cast(a_zero, INT32)) @ (w.cast(b, INT32) - w.cast(b_zero, INT32))
    return w.emit("MatMulInteger", *inputs, gives=result)


def _along_one_axis(w: Writer, x: Value, scale: Value, zero: Value) -> tuple[Value, Value, int] | None:
    """The scale and the zero as ONNX takes them, and their axis, unless they vary along several."""
    axes = {x.ndim + axis for given in (scale, zero) for axis, n in enumerate(given.shape, -given.ndim) if n != 1}
    if len(axes) > 1:
        return None
    shape = tuple([x.shape[axis] for axis in axes])

    def flat(given: Value) -> Value:
        if given.shape == shape:
            return given
        given = _or(w.constant_value(given), given)  # Runtimes only fuse round parameters that are stored.
        given = reshape(given, tuple([size for size in given.shape if size != 1]))
        return w.lift(given if given.shape == shape else broadcast_to(given, shape))

    return flat(scale), flat(zero), min(axes, default=1)


def _or(value: Value, default: Value) -> Value:
    return default if value is None else value
