"""im2col, which lays every window out in full, and its adjoint col2im."""

from collections.abc import Sequence
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import PerAxis, SizeArgument
from stridewise.core.backend import Array
from stridewise.core.dims import Shape, shapes_differ
from stridewise.core.dtypes import accumulator, float_result
from stridewise.core.facts import ALL_INPUTS, Groups
from stridewise.core.node import Value
from stridewise.core.op import as_tuple, inferred_specs, register
from stridewise.core.spec import Spec, join_shape, split_shape
from stridewise.core.values import as_numeric, spec_of
from stridewise.core.window import PaddingArgument, Window
from stridewise.ops.array.complex_parts import by_parts
from stridewise.ops.window.pooling import PoolOp, parse_sliding_window
from stridewise.ops.window.taps import channels_first, columns_first, columns_shape, real_taps


@register("im2col")
class Im2col(PoolOp):
    """x -> (N, C, *kernel, *out), or channels last (N, *out, *kernel, C). Padding reads as `fill`."""

    window: Window
    channels_last: bool = False
    fill: float = 0.0

    axis_map = PoolOp.by_planes

    def infer(self, x: Spec) -> Spec:
        return Spec(_columns_shape(self, x.shape), float_result(x.dtype))

    @property
    def linear_in(self) -> Groups:
        return (ALL_INPUTS,) if self.fill == 0 else ()

    def compute(self, xp: ModuleType, x: Array) -> Array:
        result = xp.full(_columns_shape(self, x.shape), self.fill, float_result(x.dtype))
        columns, image = columns_first(xp, result, self.channels_last), channels_first(xp, x, self.channels_last)
        for tap in real_taps(self.window.resolve(image.shape[2:])) if result.size else ():
            columns[..., *tap.position, *tap.outputs] = image[..., *tap.cells]
        return result

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [Col2im(self.window, self.space(x.shape), self.channels_last)(dy)]


@register("col2im")
class Col2im(PoolOp):
    """columns -> x of spatial `size`."""

    window: Window
    size: Shape
    channels_last: bool = False

    linear_in = (ALL_INPUTS,)
    axis_map = PoolOp.by_planes

    def infer(self, columns: Spec) -> Spec:
        batch, channels, _ = split_shape(columns.shape, self.channels_last)
        x = join_shape(batch, channels, self.size, self.channels_last)
        if shapes_differ(columns.shape, expected := _columns_shape(self, x)):
            raise ValueError(
                f"col2im: columns has shape {columns.shape}, but im2col of an input of size {self.size} gives "
                f"{expected}; pass the size, stride, padding and dilation of that call"
            )
        return Spec(x, float_result(columns.dtype))

    @np.errstate(all="ignore")
    def compute(self, xp: ModuleType, given: Array) -> Array:
        shape, dtype = as_tuple(inferred_specs(self, spec_of(given)))[0]
        result = xp.zeros(shape, accumulator(dtype))
        columns, image = columns_first(xp, given, self.channels_last), channels_first(xp, result, self.channels_last)
        for tap in real_taps(self.window.resolve(self.size)) if result.size else ():
            image[..., *tap.cells] += columns[..., *tap.position, *tap.outputs]
        return result.astype(dtype, copy=False)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, columns: Value) -> list[Value | None]:
        return [Im2col(self.window, self.channels_last)(dy)]


def im2col(
    x: ArrayLike,
    kernel: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    channels_last: bool = False,
    out: Array | None = None,
) -> Value:
    """Every window of `x`, as (N, C, *kernel, *out), or with channels last (N, *out, *kernel, C)."""
    image = as_numeric("im2col", "x", x)
    rank = arguments.spatial_rank("im2col", "x", image.shape)
    window = parse_sliding_window("im2col", rank, kernel, stride, padding, dilation)
    return by_parts(Im2col(window, arguments.flag("im2col", "channels_last", channels_last)), image, out=out)


def col2im(
    columns: ArrayLike,
    size: SizeArgument,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    channels_last: bool = False,
    out: Array | None = None,
) -> Value:
    """The adjoint of `im2col`: add every window back into zeros of spatial shape `size`."""
    windows = as_numeric("col2im", "columns", columns)
    last = arguments.flag("col2im", "channels_last", channels_last)
    if windows.ndim < 4 or windows.ndim % 2:
        layout = "(N, *out, *kernel, C)" if last else "(N, C, *kernel, *out)"
        raise ValueError(f"col2im: columns has shape {windows.shape}, but must be {layout}, as im2col gives it")
    rank = windows.ndim // 2 - 1
    kernel = windows.shape[rank + 1 : -1] if last else windows.shape[2 : rank + 2]
    window = parse_sliding_window("col2im", rank, kernel, stride, padding, dilation)
    return by_parts(Col2im(window, arguments.sizes("col2im", "size", size, rank), last), windows, out=out)


def _columns_shape(op: Im2col | Col2im, x: Shape) -> Shape:
    batch, channels, out = split_shape(op.pooled_shape(x), op.channels_last)
    return columns_shape(batch, channels, op.window.kernel, out, op.channels_last)
