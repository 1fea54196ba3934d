"""Average pooling and its adjoint, which spreads each value over its window."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import PerAxis, SizeArgument
from stridewise.core.backend import Array
from stridewise.core.dims import Shape
from stridewise.core.dtypes import float_result
from stridewise.core.facts import ALL_INPUTS, ChannelsLast, Valid
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.core.values import as_numeric
from stridewise.core.window import Bins, Divisor, PaddingArgument, Window
from stridewise.ops.array.complex_parts import by_parts
from stridewise.ops.window.pooling import PoolOp, parse_bins, parse_window

_NOT_ZERO = Valid("be finite and not 0", lambda divisor, _: isinstance(divisor, str) or 0 < abs(divisor) < math.inf)


@register("avg_pool")
class AvgPool(PoolOp):
    """x -> y. A divisor of 1.0 gives window sums."""

    window: Window | Bins
    channels_last: ChannelsLast = False
    divisor: Annotated[Divisor, _NOT_ZERO] = "real"

    linear_in = (ALL_INPUTS,)
    axis_map = PoolOp.sliding

    def infer(self, x: Spec) -> Spec:
        return Spec(self.pooled_shape(x.shape), float_result(x.dtype))

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [AvgPoolGrad(self.window, self.space(x.shape), self.channels_last, self.divisor)(dy)]


@register("avg_pool_grad")
class AvgPoolGrad(PoolOp):
    """dy -> dx of spatial `size`."""

    window: Window | Bins
    size: Shape
    channels_last: ChannelsLast = False
    divisor: Annotated[Divisor, _NOT_ZERO] = "real"

    linear_in = (ALL_INPUTS,)

    def infer(self, dy: Spec) -> Spec:
        return Spec(self.unpooled_shape(dy.shape, self.size), float_result(dy.dtype))

    def grad(self, wanted: Sequence[bool], ddx: Value, dx: Value, dy: Value) -> list[Value | None]:
        return [AvgPool(self.window, self.channels_last, self.divisor)(ddx)]


def avg_pool(
    x: ArrayLike,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> Value:
    """Take the mean of each window. The arguments are as for `max_pool`.

    The divisor counts padding only with `count_include_pad`. It never counts the part of a window that hangs over
    the end in `ceil_mode`.
    """
    image = as_numeric("avg_pool", "x", x)
    op = _parse(image.shape, kernel, stride, padding, dilation, ceil_mode, channels_last, count_include_pad)
    return by_parts(op, image, out=out)


def adaptive_avg_pool(
    x: ArrayLike, size: SizeArgument, *, channels_last: bool = False, out: Array | None = None
) -> Value:
    """Average-pool `x` to the spatial shape `size`. Windows overlap where `size` does not divide the input."""
    image = as_numeric("adaptive_avg_pool", "x", x)
    return by_parts(AvgPool(*parse_bins("adaptive_avg_pool", image.shape, size, channels_last)), image, out=out)


@arguments.parsed_once
def _parse(
    x: Shape, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: Any, last: Any, counted: Any
) -> AvgPool:
    divisor: Divisor = "padded" if arguments.flag("avg_pool", "count_include_pad", counted) else "real"
    return AvgPool(*parse_window("avg_pool", x, kernel, stride, padding, dilation, ceil, last), divisor)
