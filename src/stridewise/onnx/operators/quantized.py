"""The standard's quantised operators. Each is spelled as conversions round a float op, which the compiler fuses."""

from typing import Any

import numpy as np

from stridewise.core.dims import known
from stridewise.core.dtypes import FLOAT32, INT32, float_result
from stridewise.core.node import Node, Value
from stridewise.onnx.operators.registry import Site, operator
from stridewise.onnx.operators.windows import convolution
from stridewise.onnx.tensors import bits_of, code_dtype_of, dtype_of
from stridewise.ops.array.casts import cast, stop_gradient
from stridewise.ops.array.gather import take
from stridewise.ops.array.reshape import reshape
from stridewise.ops.general import parse_axis, replaced
from stridewise.ops.math.matmul import matmul
from stridewise.ops.quantized.codes import (
    UINT8,
    DynamicQuantize,
    Quantize,
    StraightThrough,
    dequantized,
    fitting,
    origin_of,
)
from stridewise.ops.quantized.products import IntegerConv, IntegerOp, matmul_integer

# The roles of the inputs that say what codes stand for.
GRIDS: dict[str, Any] = {
    f"{name}{part}": "setting" for name in ("", "x_", "w_", "y_", "a_", "b_", "c_") for part in ("scale", "zero")
}


@operator("QuantizeLinear", since=10, x="data", **GRIDS)
@operator("com.microsoft.QuantizeLinear", **GRIDS)
def quantize(
    site: Site,
    x: Value,
    scale: Value,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    if zero is None:
        zero = np.zeros((), code_dtype_of(output_dtype) if output_dtype else UINT8)
    stored = site.constant(zero) if isinstance(zero, Node) else zero
    op = Quantize(bits_of((zero if stored is None else stored).dtype))
    dtype = dtype_of(precision) if precision else float_result(scale.dtype)
    return _by_blocks(op, cast(x, dtype), cast(scale, dtype), zero, axis, block_size)


@operator("DequantizeLinear", since=10, x="codes", **GRIDS)
@operator("com.microsoft.DequantizeLinear", x="codes", **GRIDS)
def dequantize(
    site: Site, x: Value, scale: Value, zero: Value = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    y = _by_blocks(dequantized, x, scale, np.zeros((), x.dtype) if zero is None else zero, axis, block_size)
    return cast(y, dtype_of(output_dtype)) if output_dtype else y


@operator("DynamicQuantizeLinear", since=11)
def _dynamic_quantize(site: Site, x: Value) -> Value:
    return DynamicQuantize()(x)


@operator("QLinearConv", since=10, w="codes", **GRIDS)
def qlinear_conv(
    site: Site,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value = None,
    **window: Any,
) -> Value:
    inputs = [dequantize(site, x, x_scale, x_zero), dequantize(site, w, w_scale, w_zero, axis=0)]
    if bias is not None:
        inputs.append(dequantize(site, bias, one(x_scale) * w_scale, axis=0))
    return quantize(site, convolution(w, **window)(*inputs), y_scale, y_zero)


@operator("QLinearMatMul", since=10, b="codes", **GRIDS)
def _qlinear_matmul(
    site: Site,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    left, right = dequantized(a, by_row(a_scale), by_row(a_zero)), dequantized(b, one(b_scale), one(b_zero))
    return Quantize()(matmul(left, right), by_row(y_scale), by_row(y_zero))


@operator("ConvInteger", since=10, **GRIDS)
def _conv_integer(
    site: Site,
    x: Value,
    w: Value,
    x_zero: Value = None,
    w_zero: Value = None,
    **window: Any,
) -> Value:
    op = convolution(w, **window)
    return IntegerConv(op.window, op.groups)(x, w, one(_or_zero(x_zero, x)), one(_or_zero(w_zero, w)))


@operator("MatMulInteger", since=10, **GRIDS)
def integer_product(site: Site, a: Value, b: Value, a_zero: Value = None, b_zero: Value = None) -> Value:
    return matmul_integer(a, b, by_row(_or_zero(a_zero, a)), one(_or_zero(b_zero, b)))


def with_gradient(sums: Value, result: Value) -> Value:
    """`result` is `sums` as floats. If those are a product of codes, a gradient passes to what the codes stand for."""
    if not (isinstance(sums, Node) and isinstance(op := sums.call.op, IntegerOp)) or result.dtype != FLOAT32:
        return result
    x, w, _, w_zero = sums.call.inputs
    if (origin := origin_of(x)) is None:
        return result
    bits, numbers, scale, zero = origin
    steps = StraightThrough(bits)(numbers, numbers, scale, zero) / stop_gradient(scale)
    w_zero = reshape(w_zero, (-1, *(1,) * (w.ndim - 1))) if isinstance(op, IntegerConv) else w_zero
    return StraightThrough()(op.plain(steps, cast(cast(w, INT32) - cast(w_zero, INT32), FLOAT32)), result)


def one(parameter: Value) -> Value:
    """Exporters also write one number as a list of one."""
    return reshape(parameter, ()) if parameter.ndim and set(parameter.shape) == {1} else parameter


def by_row(parameter: Value) -> Value:
    return reshape(parameter, (-1, 1)) if (parameter := one(parameter)).ndim == 1 else parameter


def _or_zero(zero: Value, codes: Value) -> Value:
    return np.zeros((), codes.dtype) if zero is None else zero


def _by_blocks(op: Any, x: Value, scale: Value, zero: Value, axis: int, block: int) -> Value:
    """`op` with parameters that are for the whole array, for each place along `axis`, or for each block of those."""
    scale, zero = one(scale), one(zero)
    if not (scale.ndim or zero.ndim):
        return op(x, scale, zero)
    axis = parse_axis("quantisation", axis if x.ndim > 1 else 0, x.ndim)
    if not block:
        later = (1,) * (x.ndim - 1 - axis)
        grid = [reshape(given, (-1, *later)) if given.ndim and later else given for given in (scale, zero)]
        return op(*fitting("quantisation", x, *grid))
    (size,) = known(x.shape[axis : axis + 1])
    if block < 0 or scale.shape != replaced(x.shape, axis, -(-size // block)):
        raise ValueError(f"a scale of shape {scale.shape} does not fit shape {x.shape} in blocks of {block}")
    if size % block:
        blocks = np.arange(size) // block
        return op(x, *[take(given, blocks, axis) if given.ndim else given for given in (scale, zero)])
    shape = replaced(scale.shape, axis, size // block, 1)
    grid = [reshape(given, shape) if given.ndim else given for given in (scale, zero)]
    return reshape(op(reshape(x, replaced(x.shape, axis, size // block, block)), *grid), x.shape)
