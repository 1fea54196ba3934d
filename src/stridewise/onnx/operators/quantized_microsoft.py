"""The quantised operators that ONNX Runtime's quantiser writes in its own domain."""

from typing import Any

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dtypes import FLOAT32
from stridewise.core.node import Value
from stridewise.onnx.operators.microsoft_attention import attend
from stridewise.onnx.operators.quantized import GRIDS, dequantize, integer_product, one, quantize, with_gradient
from stridewise.onnx.operators.registry import Site, applied, operator
from stridewise.onnx.tensors import bits_of
from stridewise.ops.array.casts import cast
from stridewise.ops.array.gather import take
from stridewise.ops.array.reshape import reshape
from stridewise.ops.math.matmul import MatMul, matmul
from stridewise.ops.quantized.codes import UINT8, Dequantize, DynamicQuantize


def _codes(site: Site, y: Value, scale: Value, zero: Value, like: Value) -> Value:
    return quantize(site, y, scale, np.zeros((), like.dtype) if zero is None else zero)


def _of_one_input(name: str) -> None:
    @operator(f"com.microsoft.QLinear{name}", **GRIDS)
    def translate(
        site: Site,
        x: Value,
        x_scale: Value,
        x_zero: Value,
        y_scale: Value,
        y_zero: Value = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Value:
        numbers = dequantize(site, x, x_scale, x_zero)
        y = applied(site, name, np.moveaxis(numbers, -1, 1) if channels_last else numbers, **attributes)
        return _codes(site, np.moveaxis(y, 1, -1) if channels_last else y, y_scale, y_zero, x)


def _of_two_inputs(name: str) -> None:
    @operator(f"com.microsoft.QLinear{name}", a="codes", b="codes", **GRIDS)
    def translate(
        site: Site,
        a: Value,
        a_scale: Value,
        a_zero: Value,
        b: Value,
        b_scale: Value,
        b_zero: Value,
        y_scale: Value,
        y_zero: Value = None,
    ) -> Value:
        y = applied(site, name, dequantize(site, a, a_scale, a_zero), dequantize(site, b, b_scale, b_zero))
        return _codes(site, y, y_scale, y_zero, a)


for _name in "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean":
    _of_one_input(_name)
for _name in "Add", "Mul":
    _of_two_inputs(_name)


@operator("com.microsoft.QLinearConcat", **GRIDS)
def _concat(site: Site, y_scale: Value, y_zero: Value, *parts: Value, axis: int) -> Value:
    numbers = [dequantize(site, *parts[first : first + 3]) for first in range(0, len(parts), 3)]
    return quantize(site, applied(site, "Concat", *numbers, axis=axis), y_scale, y_zero)


@operator("com.microsoft.QLinearWhere")
def _where(site: Site, condition: Value, *parts: Value) -> Value:
    return quantize(site, np.where(condition, dequantize(site, *parts[:3]), dequantize(site, *parts[3:6])), *parts[6:])


@operator("com.microsoft.QGemm", b="codes", c="codes", **GRIDS)
def _gemm(
    site: Site,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value = None,
    y_scale: Value = None,
    y_zero: Value = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    weights = dequantize(site, b, b_scale, b_zero, axis=1 - transB)
    y = MatMul(bool(transA), bool(transB))(dequantize(site, a, a_scale, a_zero), weights)
    if c is not None:
        y = y + cast(c, FLOAT32) * (one(a_scale) * one(b_scale))
    y = y if alpha == 1 else y * alpha
    return y if y_scale is None else _codes(site, y, y_scale, y_zero, a)


@operator("com.microsoft.MatMulIntegerToFloat", bias="weight", **GRIDS)
def scaled_product(
    site: Site,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value = None,
    b_zero: Value = None,
    bias: Value = None,
) -> Value:
    sums = integer_product(site, a, b, a_zero, b_zero)
    y = with_gradient(sums, cast(sums, FLOAT32)) * (one(a_scale) * one(b_scale))
    return y if bias is None else y + bias


@operator("com.microsoft.DynamicQuantizeMatMul", bias="weight", **GRIDS)
def _dynamic_product(site: Site, a: Value, b: Value, b_scale: Value, b_zero: Value = None, bias: Value = None) -> Value:
    codes, scale, zero = DynamicQuantize()(a)
    return scaled_product(site, codes, b, scale, b_scale, zero, b_zero, bias)


@operator(
    "com.microsoft.DynamicQuantizeLSTM",
    w="codes",
    r="codes",
    bias="weight",
    lengths="setting",
    peepholes="weight",
    **GRIDS,
)
def _lstm(
    site: Site,
    x: Value,
    w: Value,
    r: Value,
    bias: Value,
    lengths: Value,
    h: Value,
    c: Value,
    peepholes: Value,
    w_scale: Value,
    w_zero: Value,
    b_scale: Value,
    b_zero: Value,
    **attributes: Any,
) -> Value:
    """The weights are 8-bit, and the steps are computed in float32."""

    def weights(codes: Value, *grid: Value) -> Value:
        scale, zero = (reshape(given, (codes.shape[0], 1, -1)) for given in grid)
        return np.swapaxes(Dequantize()(codes, scale, zero), 1, 2)

    matrices = weights(w, w_scale, w_zero), weights(r, b_scale, b_zero)
    return applied(site, "LSTM", x, *matrices, bias, lengths, h, c, peepholes, opset=14, **attributes)


@operator("com.microsoft.QAttention", w="codes", bias="weight", mask="flat", **GRIDS)
def _attention(
    site: Site,
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value = None,
    x_zero: Value = None,
    w_zero: Value = None,
    past: Value = None,
    **options: Any,
) -> Value:
    return attend(site, scaled_product(site, x, w, x_scale, w_scale, x_zero, w_zero, bias), mask, past, **options)


@operator("com.microsoft.QEmbedLayerNormalization", tokens="flat", segments="flat", others="codes")
def _embed_layer_norm(site: Site, tokens: Value, segments: Value, *others: Value, epsilon: float = 1e-12) -> Value:
    """After five arrays of codes come the mask, their scales and their zero points."""
    arrays = zip(others[:5], others[6:11], others[11:], strict=True)
    weights = [None if codes is None else dequantize(site, codes, *grid) for codes, *grid in arrays]
    plain = "com.microsoft.EmbedLayerNormalization"
    return applied(site, plain, tokens, segments, *weights, others[5], epsilon=epsilon)[:2]


@operator("com.microsoft.MatMulNBits", b="codes", bias="weight", **GRIDS)
def _low_bit_product(
    site: Site,
    a: Value,
    b: Value,
    scale: Value,
    zero: Value = None,
    groups: Value = None,
    bias: Value = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    if groups is not None:
        raise ValueError("its g_idx input, which reorders the weights' blocks, is not supported")
    blocks = -(-K // block_size)
    codes, scale = reshape(_unpacked(site, b, bits), (N, blocks, block_size)), reshape(scale, (N, blocks, 1))
    if zero is None:
        zero = np.array(1 << bits - 1, UINT8)
    else:
        zero = reshape(_unpacked(site, zero, bits) if zero.dtype == UINT8 else zero, (N, -1))[:, :blocks, None]
    weights = Dequantize()(codes, scale, zero) if zero.dtype == UINT8 else (cast(codes, scale.dtype) - zero) * scale
    y = matmul(a, reshape(weights, (N, -1))[:, :K].T)
    return y if bias is None else y + bias


@operator("com.microsoft.GatherBlockQuantized", codes="codes", indices="flat", **GRIDS)
def _gather_blocks(
    site: Site,
    codes: Value,
    indices: Value,
    scale: Value,
    zero: Value = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    if is_packed := bits_of(_stored(site, codes).dtype) == 8:
        codes = _unpacked(site, codes, bits)
        zero = None if zero is None else _unpacked(site, zero, bits)[..., : scale.shape[-1]]
    if zero is None:
        zero = np.array(1 << bits - 1 if is_packed else 0, codes.dtype)
    return take(dequantize(site, codes, scale, zero, axis=quantize_axis, block_size=block_size), indices, gather_axis)


def _unpacked(site: Site, packed: Value, bits: int) -> Value:
    """The codes in each byte of a stored array, the lowest bits first."""
    if bits not in (2, 4, 8):
        raise ValueError(f"its codes have {bits} bits, but must have 2, 4 or 8")
    array = _stored(site, packed)
    codes = array[..., None] >> np.arange(0, 8, bits, dtype=UINT8) & (1 << bits) - 1
    return site.lift(codes.reshape(*array.shape[:-1], -1))


def _stored(site: Site, codes: Value) -> Array:
    if (array := site.constant(codes)) is None:
        raise ValueError("its codes must be stored in the model")
    return array
