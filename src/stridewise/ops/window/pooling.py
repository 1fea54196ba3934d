"""What the pooling ops share: their shape rule, their problem, and `output_size`."""

import math
from typing import Any

from stridewise.core import arguments
from stridewise.core.arguments import PerAxis, SizeArgument
from stridewise.core.dims import Shape, known, shapes_differ
from stridewise.core.dtypes import DType
from stridewise.core.facts import AxisMap, Labels
from stridewise.core.op import Op, as_tuple
from stridewise.core.spec import Spec, join_shape, spatial_axes, split_shape
from stridewise.core.window import Bins, PaddingArgument, Window
from stridewise.ops.window.problems import PoolProblem


class PoolOp(Op):
    """An op between an array x and its pooled form y, in either direction."""

    window: Window | Bins
    channels_last: bool

    def space(self, shape: Shape) -> Shape:
        return split_shape(shape, self.channels_last)[2]

    def pooled_shape(self, x: Shape) -> Shape:
        if len(x) != self.window.rank + 2:
            raise ValueError(f"{self.name}: x has shape {x}, but the window has {self.window.rank} spatial axes")
        batch, channels, space = split_shape(x, self.channels_last)
        return join_shape(batch, channels, self.window.output(space, self.name), self.channels_last)

    def unpooled_shape(self, y: Shape, size: Shape) -> Shape:
        batch, channels, _ = split_shape(y, self.channels_last)
        x = join_shape(batch, channels, size, self.channels_last)
        if shapes_differ(pooled := self.pooled_shape(x), y):
            raise ValueError(f"{self.name}: got shape {y}, but pooling an input of shape {x} gives {pooled}")
        return x

    def problem(self, x: Shape, dtype: DType) -> PoolProblem:
        batch, channels, space = split_shape(x, self.channels_last)
        return PoolProblem(int(batch), int(channels), self.window.resolve(space), self.channels_last, dtype)

    def flops(self, *inputs: Spec) -> int:
        """One for each tap. An op that has a `size` goes from y to x, and any other takes x last."""
        x = as_tuple(self.infer(*inputs))[0] if hasattr(self, "size") else inputs[-1]
        if isinstance(self.window, Bins):
            return math.prod(known(x.shape))
        return math.prod(known(self.pooled_shape(x.shape))) * math.prod(self.window.kernel)

    def by_planes(self, *inputs: Spec) -> AxisMap:
        """The axis map in which the batches and the channels line up, at any rank."""

        def labels(spec: Spec) -> Labels:
            whole = (None,) * (spec.ndim - 2)
            return (0, *whole, 1) if self.channels_last else (0, 1, *whole)

        return AxisMap(tuple(map(labels, inputs)), tuple(map(labels, as_tuple(self.infer(*inputs)))))

    def sliding(self, x: Spec, *others: Spec) -> AxisMap:
        """The axis map of a window that slides over x. Bins lie where the whole size puts them."""
        reach = self.window.reach(self.space(x.shape)) if isinstance(self.window, Window) else [None] * self.window.rank
        return self.aligned((x, *others), dict(zip(spatial_axes(x.ndim, self.channels_last), reach, strict=True)))


def parse_window(
    name: str, x: Shape, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any, channels_last: Any
) -> tuple[Window, bool]:
    window = Window.parse(name, arguments.spatial_rank(name, "x", x), kernel, stride, padding, dilation, ceil_mode)
    return window, arguments.flag(name, "channels_last", channels_last)


def parse_sliding_window(name: str, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    """The window of an op that is no pool, where a stride of None has no meaning."""
    if stride is None:
        raise TypeError(f"{name}: stride takes whole numbers, but got None")
    return Window.parse(name, rank, kernel, stride, padding, dilation)


def parse_bins(name: str, x: Shape, size: Any, channels_last: Any) -> tuple[Bins, bool]:
    bins = Bins(arguments.sizes(name, "size", size, arguments.spatial_rank(name, "x", x)))
    return bins, arguments.flag(name, "channels_last", channels_last)


def output_size(
    size: SizeArgument,
    kernel: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> tuple[Any, ...]:
    """The spatial shape that a window op gives on an input of spatial shape `size`."""
    rank = len(size) if arguments.is_sequence(size) else 1  # type: ignore[arg-type]
    window = Window.parse("output_size", rank, kernel, stride, padding, dilation, ceil_mode)
    return window.output(arguments.sizes("output_size", "size", size, rank), "output_size")
