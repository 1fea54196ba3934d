"""Lp pooling: the norm of each window."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import PerAxis
from stridewise.core.backend import Array
from stridewise.core.dims import Shape, shapes_differ
from stridewise.core.dtypes import float_result
from stridewise.core.facts import ChannelsLast, Valid
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.core.values import as_value
from stridewise.core.window import Bins, PaddingArgument, Window
from stridewise.ops.math.statistics import flat_power
from stridewise.ops.window.avg_pool import AvgPool, AvgPoolGrad
from stridewise.ops.window.max_pool import MaxPool
from stridewise.ops.window.pooling import PoolOp, parse_window

_Power: TypeAlias = Annotated[float, Valid("be positive", lambda p, _: p > 0)]


@register("lp_pool")
class LpPool(PoolOp):
    """x -> y, for p above 0 and up to infinity."""

    window: Window | Bins
    channels_last: ChannelsLast = False
    p: _Power = 2.0

    axis_map = PoolOp.sliding

    def infer(self, x: Spec) -> Spec:
        return Spec(self.pooled_shape(x.shape), float_result(x.dtype))

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        if self.p == math.inf:
            largest = MaxPool(self.window, self.channels_last)
            return [np.sign(x) * largest.grad(wanted, dy, y, np.abs(x))[0]]
        return [LpPoolGrad(self.window, self.channels_last, self.p)(dy, y, x)]


@register("lp_pool_grad")
class LpPoolGrad(PoolOp):
    """(dy, y, x) -> dx: over the windows of each cell, the sum of dy * sign(x) * (|x| / y)^(p - 1)."""

    window: Window | Bins
    channels_last: ChannelsLast = False
    p: _Power = 2.0

    linear_in = ((0,),)

    def infer(self, dy: Spec, y: Spec, x: Spec) -> Spec:
        if any(shapes_differ(pooled.shape, self.pooled_shape(x.shape)) for pooled in (dy, y)):
            raise ValueError(f"lp_pool_grad: dy {dy.shape} and y {y.shape} must have the pooled shape of x {x.shape}")
        return Spec(x.shape, float_result(dy.dtype, y.dtype, x.dtype))

    def grad(self, wanted: Sequence[bool], ddx: Value, dx: Value, dy: Value, y: Value, x: Value) -> list[Value | None]:
        p, magnitude = self.p, np.abs(x)
        gathered = AvgPool(self.window, self.channels_last, 1.0)(ddx * np.sign(x) * flat_power(magnitude, p - 1))
        spread = AvgPoolGrad(self.window, self.space(x.shape), self.channels_last, 1.0)(dy * flat_power(y, 1 - p))
        curvature = 1.0 if p == 2 else (p - 1) * flat_power(magnitude, p - 2)
        return [gathered * flat_power(y, 1 - p), gathered * dy * (1 - p) * flat_power(y, -p), ddx * curvature * spread]


def lp_pool(
    x: ArrayLike,
    kernel: PerAxis,
    *,
    p: float = 2,
    stride: PerAxis | None = None,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> Value:
    """The p-norm of each window, for p above 0. An all-zero window passes no gradient."""
    image = as_value("lp_pool", "x", x)
    return _parse(image.shape, kernel, stride, padding, dilation, ceil_mode, channels_last, p)(image, out=out)


@arguments.parsed_once
def _parse(x: Shape, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: Any, last: Any, p: Any) -> LpPool:
    if not arguments.real("lp_pool", "p", p) > 0:
        raise ValueError(f"lp_pool: p must be above 0, but is {p}")
    return LpPool(*parse_window("lp_pool", x, kernel, stride, padding, dilation, ceil, last), float(p))
