"""Between real numbers and codes. A code q stands for (q - zero) * scale."""

from collections.abc import Sequence
from types import ModuleType
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core.backend import Array
from stridewise.core.dtypes import FLOAT32, INT64, DType, float_result, is_float
from stridewise.core.facts import between
from stridewise.core.node import Node, Value
from stridewise.core.op import Op, register
from stridewise.core.spec import Spec
from stridewise.core.values import as_value
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import as_operand, converted
from stridewise.ops.array.reshape import Reshape, Transpose
from stridewise.ops.array.slicing import Concatenate, Slice
from stridewise.ops.general import GeneralOp, MovementOp, broadcast_shapes, can_broadcast, is_weak
from stridewise.ops.math.elementwise import where
from stridewise.ops.window.max_pool import MaxPool
from stridewise.ops.window.resample import Resample

INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
BYTES = (INT8, UINT8)

_Bits = Annotated[int, between(2, 16)]


def code_range(dtype: DType, bits: int = 16) -> tuple[int, int]:
    """The least and the greatest code of a type, of which at most `bits` are used."""
    count = 1 << min(bits, 8 * dtype.itemsize)
    return (-count // 2, count // 2 - 1) if dtype.kind == "i" else (0, count - 1)


@register("quantize")
class Quantize(GeneralOp):
    """(x, scale, zero) -> the nearest codes, in the type of `zero`. Ties go to even, and NaN to the least code."""

    bits: _Bits = 16

    is_elementwise = True

    def infer(self, x: Spec, scale: Spec, zero: Spec) -> Spec:
        if not is_float(x.dtype) or scale.dtype != x.dtype or zero.dtype.kind not in "iu" or zero.dtype.itemsize > 2:
            raise TypeError(
                "quantize_linear: x and scale must have one float type, and zero_point an integer type of 8 or 16 "
                f"bits, but they are {x.dtype}, {scale.dtype} and {zero.dtype}"
            )
        return Spec(broadcast_shapes("quantize_linear", x.shape, scale.shape, zero.shape), zero.dtype)

    def compute(self, xp: ModuleType, x: Array, scale: Array, zero: Array) -> Array:
        low, high = code_range(zero.dtype, self.bits)
        return xp.fmin(xp.fmax(xp.rint(x / scale).astype(FLOAT32) + zero, low), high)


@register("dequantize")
class Dequantize(GeneralOp):
    """(codes, scale, zero) -> (codes - zero) * scale"""

    is_elementwise = True
    linear_in = ((1,),)

    def infer(self, codes: Spec, scale: Spec, zero: Spec) -> Spec:
        if codes.dtype.kind not in "iu" or codes.dtype.itemsize > 4 or zero.dtype != codes.dtype:
            raise TypeError(
                "dequantize_linear: codes and zero_point must have one integer type of up to 32 bits, but they are "
                f"{codes.dtype} and {zero.dtype}"
            )
        if not is_float(scale.dtype):
            raise TypeError(f"dequantize_linear: scale must be a float, but is {scale.dtype}")
        return Spec(broadcast_shapes("dequantize_linear", codes.shape, scale.shape, zero.shape), scale.dtype)

    def compute(self, xp: ModuleType, codes: Array, scale: Array, zero: Array) -> Array:
        steps = xp.subtract(codes, zero, dtype=INT64 if codes.itemsize > 2 else FLOAT32)
        return steps.astype(np.result_type(scale.dtype, FLOAT32), copy=False) * scale

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, *inputs: Value) -> list[Value | None]:
        codes, scale, zero = inputs
        return [None, dy * self(codes, np.ones((), scale.dtype), zero), None]


@register("dynamic_quantize")
class DynamicQuantize(GeneralOp):
    """x -> (uint8 codes, scale, zero) that span x and 0. If x is not finite the scale is NaN."""

    def infer(self, x: Spec) -> tuple[Spec, ...]:
        if x.dtype != FLOAT32:
            raise TypeError(f"dynamic_quantize: x must be float32, but is {x.dtype}")
        return Spec(x.shape, UINT8), Spec((), FLOAT32), Spec((), UINT8)

    def compute(self, xp: ModuleType, x: Array) -> tuple[Array, ...]:
        low, high = (xp.minimum(x.min(), 0), xp.maximum(x.max(), 0)) if x.size else xp.zeros(2, FLOAT32)
        scale = xp.where(xp.isfinite(low + high), xp.where(high == low, 1, (high - low) / 255), np.nan).astype(FLOAT32)
        zero = xp.rint(xp.fmin(xp.fmax(-low / scale, 0), 255)).astype(UINT8)
        return Quantize().compute(xp, x, scale, zero), scale, zero

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, x: Value) -> list[Value | None]:
        return [None]  # The straight-through gradient takes the scale for a constant.


@register("straight_through")
class StraightThrough(MovementOp):
    """(smooth, rounded, [scale, zero]) -> rounded, with the gradient of `smooth`, whose value is not needed.

    With a scale and a zero, no gradient passes where `smooth` lies beyond the codes.
    """

    bits: _Bits = 16

    is_elementwise = True
    takes_complex = False

    def infer(self, smooth: Spec, rounded: Spec, *grid: Spec) -> Spec:
        if grid:
            Quantize(self.bits).infer(smooth, *grid)
        return Spec(broadcast_shapes(self.name, smooth.shape, rounded.shape, *(x.shape for x in grid)), rounded.dtype)

    def unchanged_input(self, *numbers: float | None) -> int | None:
        return 1

    def compute(self, xp: ModuleType, smooth: Array, rounded: Array, *grid: Array) -> Array:
        return xp.broadcast_arrays(rounded, smooth, *grid)[0].copy()

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, smooth: Value, *others: Value) -> list[Value | None]:
        if others[1:]:
            _, scale, zero = others
            low, high = code_range(zero.dtype, self.bits)
            code = np.rint(smooth / scale) + cast(zero, scale.dtype)
            dy = where((low <= code) & (code <= high), dy, 0)
        return [dy, *[None] * len(others)]


def quantize_linear(x: ArrayLike, scale: ArrayLike, zero_point: ArrayLike) -> Value:
    """Round `x` to integer codes: `rint(x / scale) + zero_point`.

    The result has the type of `zero_point`, such as `np.uint8(128)`, and is clipped to that type's range.
    """
    name = "quantize_linear"
    value = as_value(name, "x", x)
    value = cast(value, float_result(value.dtype))
    step = converted(name, as_operand(name, "scale", scale), value.dtype, None)
    return Quantize()(*fitting(name, value, step, as_value(name, "zero_point", zero_point)))


def dequantize_linear(codes: ArrayLike, scale: ArrayLike, zero_point: ArrayLike = 0) -> Value:
    """`(codes - zero_point) * scale`, in float32 if `scale` is a Python number.

    In a graph and under `jit`, the gradient passes straight through to what `quantize_linear` made the codes from.
    """
    name = "dequantize_linear"
    value, step = as_value(name, "codes", codes), as_operand(name, "scale", scale)
    step = converted(name, step, FLOAT32 if is_weak(step) else step.dtype, None)
    return dequantized(*fitting(name, value, step, zero_like(name, "zero_point", zero_point, value)))


def only_picks(op: Op) -> bool:
    """Whether each result is one of the inputs' values, picked by place or by order, so that it can act on codes."""
    if isinstance(op, Resample):
        return op.mode == "nearest" and not (op.region or op.is_adjoint or op.antialias)
    return not op.indices if isinstance(op, MaxPool) else isinstance(op, Reshape | Transpose | Slice | Concatenate)


def zero_like(op: str, name: str, zero: Any, codes: Value) -> Value:
    """A zero point, which takes the type of `codes` if it is a Python integer."""
    return converted(op, zero, codes.dtype, None) if type(zero) is int else as_value(op, name, zero)


def dequantized(codes: Value, scale: Value, zero: Value) -> Value:
    result = Dequantize()(codes, scale, zero)
    if (origin := origin_of(codes)) is None:
        return result
    bits, x, old_scale, old_zero = origin
    if not (_is_same(scale, old_scale) and _is_same(zero, old_zero)):
        # Only the slope matters to the gradient, but the range must still be told from the original.
        return StraightThrough()(StraightThrough(bits)(x, x, old_scale, old_zero) * (scale / old_scale), result)
    return StraightThrough(bits)(x, result, scale, zero)


def origin_of(codes: Value) -> tuple[int, Value, Value, Value] | None:
    """The bits, the real numbers, the scale and the zero from which recorded codes were made."""
    if isinstance(codes, Node) and codes.recorder.unwrap(codes) is codes:
        op, inputs, results = codes.call.op, codes.call.inputs, codes.call.results
        if isinstance(op, Quantize):
            return op.bits, inputs[0], inputs[1], inputs[2]
        if isinstance(op, DynamicQuantize) and codes is results[0]:
            return 8, inputs[0], results[1], results[2]
    return None


def _is_same(a: Value, b: Value) -> bool:
    first, second = (x.recorder.constant_value(x) if isinstance(x, Node) else x for x in (a, b))
    return a is b or (a.dtype == b.dtype and first is not None and second is not None and np.array_equal(first, second))


def fitting(op: str, x: Value, scale: Value, zero: Value) -> tuple[Value, Value, Value]:
    if not (can_broadcast(scale.shape, x.shape) and can_broadcast(zero.shape, x.shape)):
        raise ValueError(
            f"{op}: scale of shape {scale.shape} and zero_point of shape {zero.shape} must broadcast to {x.shape}; "
            "for one value per channel, give them an axis of size 1 for each later axis"
        )
    return x, scale, zero
