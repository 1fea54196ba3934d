"""Convolutions and matrix products of 8-bit codes, with exact int32 sums."""

import math
from types import ModuleType
from typing import Any

from numpy.typing import ArrayLike

from stridewise.core.arguments import PerAxis
from stridewise.core.backend import Array
from stridewise.core.dims import shapes_differ
from stridewise.core.dtypes import FLOAT64, INT32
from stridewise.core.facts import AxisMap
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.core.values import as_value
from stridewise.core.window import PaddingArgument, Window
from stridewise.ops.array.reshape import expand_dims, squeeze
from stridewise.ops.general import GeneralOp, can_broadcast
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.quantized.codes import BYTES, zero_like
from stridewise.ops.window.conv import Conv, GroupCount, parse_conv

# No sum of so many products of differences of codes can overflow.
MAX_TERMS = (2**31 - 1) // 255**2


class IntegerOp(GeneralOp):
    """(x, w, x_zero, w_zero) -> the `plain` product of x - x_zero and w - w_zero, in int32"""

    @property
    def plain(self) -> Conv | MatMul:
        raise NotImplementedError

    def infer(self, x: Spec, w: Spec, x_zero: Spec, w_zero: Spec) -> Spec:
        if x.dtype not in BYTES or w.dtype not in BYTES or (x_zero.dtype, w_zero.dtype) != (x.dtype, w.dtype):
            raise TypeError(
                f"{self.name}: takes int8 or uint8 arrays with zero points of their own types, but got {x.dtype} and "
                f"{w.dtype} with {x_zero.dtype} and {w_zero.dtype}"
            )
        shape = self.plain.infer(Spec(x.shape, FLOAT64), Spec(w.shape, FLOAT64)).shape
        self.check_zeros(x, w, x_zero, w_zero)
        return Spec(shape, INT32)

    def check_zeros(self, x: Spec, w: Spec, x_zero: Spec, w_zero: Spec) -> None:
        raise NotImplementedError

    def compute(self, xp: ModuleType, x: Array, w: Array, x_zero: Array, w_zero: Array) -> Array:
        if isinstance(self.plain, Conv):
            # On integers a convolution is exact, whatever its algorithm.
            sums = self.plain(x.astype(INT32) - x_zero, w.astype(INT32) - w_zero.reshape(-1, *(1,) * (w.ndim - 1)))
        else:
            sums = self.plain(x.astype(FLOAT64) - x_zero, w.astype(FLOAT64) - w_zero)
        terms = math.prod(w.shape[1:]) if isinstance(self.plain, Conv) else x.shape[-1]
        if terms > MAX_TERMS and sums.size and not -(2**31) <= sums.min() <= sums.max() < 2**31:
            raise OverflowError(
                f"{self.name}: a sum does not fit int32; split it into sums of at most {MAX_TERMS} terms"
            )
        return sums

    def flops(self, x: Spec, w: Spec, *zeros: Spec) -> int:
        return self.plain.flops(Spec(x.shape, FLOAT64), Spec(w.shape, FLOAT64))


@register("conv_integer")
class IntegerConv(IntegerOp):
    """Padding counts as x_zero, which is one number. w_zero is one number, or one for each filter."""

    window: Window
    groups: GroupCount = 1
    channels_last: bool = False

    @property
    def plain(self) -> Conv:
        return Conv(self.window, self.groups, self.channels_last)

    def check_zeros(self, x: Spec, w: Spec, x_zero: Spec, w_zero: Spec) -> None:
        if x_zero.ndim or (w_zero.ndim and shapes_differ(w_zero.shape, w.shape[:1])):
            raise ValueError(
                f"{self.name}: x takes one zero point, and w one or {w.shape[0]}, but their shapes are {x_zero.shape} "
                f"and {w_zero.shape}"
            )

    def axis_map(self, x: Spec, w: Spec, x_zero: Spec, w_zero: Spec) -> AxisMap:
        labels = self.plain.axis_map(x, w)
        return labels._replace(inputs=(*labels.inputs, (), labels.inputs[1][: w_zero.ndim]))


@register("matmul_integer")
class IntegerMatMul(IntegerOp):
    """Each zero point broadcasts to its matrix."""

    plain = MatMul()

    def check_zeros(self, x: Spec, w: Spec, x_zero: Spec, w_zero: Spec) -> None:
        if not (can_broadcast(x_zero.shape, x.shape) and can_broadcast(w_zero.shape, w.shape)):
            raise ValueError(
                f"{self.name}: zero points of shapes {x_zero.shape} and {w_zero.shape} must broadcast to {x.shape} and "
                f"{w.shape}"
            )


def conv_integer(
    x: ArrayLike,
    w: ArrayLike,
    x_zero_point: ArrayLike = 0,
    w_zero_point: ArrayLike = 0,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Value:
    """Compute `conv(x - x_zero_point, w - w_zero_point)` of 8-bit arrays exactly, in int32.

    `w_zero_point` is one value, or one for each output channel.
    """
    name = "conv_integer"
    image, weights = as_value(name, "x", x), as_value(name, "w", w)
    op = parse_conv(name, image.shape, weights.shape, stride, padding, dilation, groups, channels_last)
    zeros = zero_like(name, "x_zero_point", x_zero_point, image), zero_like(name, "w_zero_point", w_zero_point, weights)
    return IntegerConv(op.window, op.groups, op.channels_last)(image, weights, *zeros)


def matmul_integer(a: ArrayLike, b: ArrayLike, a_zero_point: ArrayLike = 0, b_zero_point: ArrayLike = 0) -> Value:
    """`(a - a_zero_point) @ (b - b_zero_point)` of 8-bit arrays, exactly, in int32."""
    name = "matmul_integer"
    left, right = as_value(name, "a", a), as_value(name, "b", b)
    zeros: list[Any] = [zero_like(name, "a_zero_point", a_zero_point, left)]
    zeros.append(zero_like(name, "b_zero_point", b_zero_point, right))
    added = (-2,) * (left.ndim == 1) + (-1,) * (right.ndim == 1)
    if right.ndim == 1:
        right, zeros[1] = expand_dims(right, 1), expand_dims(zeros[1], -1) if zeros[1].ndim else zeros[1]
    sums = IntegerMatMul()(expand_dims(left, 0) if left.ndim == 1 else left, right, *zeros)
    return squeeze(sums, added) if added else sums
