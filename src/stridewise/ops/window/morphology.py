"""Grey-scale dilation and erosion. Both gradients are `Unpool` at the taps that won."""

import math
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import PerAxis
from stridewise.core.backend import Array
from stridewise.core.dims import shapes_differ
from stridewise.core.dtypes import INT64, accumulator, float_result
from stridewise.core.facts import AxisMap
from stridewise.core.node import Value
from stridewise.core.op import Op, register
from stridewise.core.spec import Spec, split_shape
from stridewise.core.values import as_value
from stridewise.core.window import Axis, PaddingArgument, Window
from stridewise.ops.array.casts import widened
from stridewise.ops.math.reduce import Reduce
from stridewise.ops.window.pooling import PoolOp, parse_sliding_window
from stridewise.ops.window.taps import Tap, channels_first, real_taps
from stridewise.ops.window.unpool import Unpool


@register("grey_dilation")
class GreyDilation(PoolOp):
    """(x, structure) -> y, the maximum of x + structure over each window. The structure is not flipped.

    With `indices` the results are (y, cells, taps): the flat positions of each first maximum in its
    channel of x and of the structure, or -1 where the window is all padding. A cell of the structure
    that holds -inf is outside the footprint: as with padding, nothing under it is read.
    """

    window: Window
    channels_last: bool = False
    indices: bool = False

    erodes: ClassVar[bool] = False

    def infer(self, x: Spec, structure: Spec) -> Spec | tuple[Spec, ...]:
        shape = self.pooled_shape(x.shape)
        expected = (split_shape(x.shape, self.channels_last)[1], *self.window.kernel)
        if shapes_differ(structure.shape, expected):
            raise ValueError(
                f"{self.name}: structure has shape {structure.shape}, but for x of shape {x.shape} with "
                f"channels_last={self.channels_last} it must be (C, *kernel), which is {expected}"
            )
        y = Spec(shape, float_result(x.dtype, structure.dtype))
        return (y, Spec(shape, INT64), Spec(shape, INT64)) if self.indices else y

    def axis_map(self, x: Spec, structure: Spec) -> AxisMap:
        (image, _), results, reach = (self.by_planes if self.indices else self.sliding)(x, structure)
        return AxisMap((image, (image[-1 if self.channels_last else 1], *[None] * self.window.rank)), results, reach)

    def compute(self, xp: ModuleType, x: Array, structure: Array) -> Any:
        dtype, last = float_result(x.dtype, structure.dtype), self.channels_last
        wide, axes = accumulator(dtype), self.window.resolve(self.space(x.shape))
        combine, choose = (xp.subtract, xp.minimum) if self.erodes else (xp.add, xp.maximum)
        neutral = math.inf if self.erodes else -math.inf
        y = xp.full(self.pooled_shape(x.shape), neutral, wide)
        image, best = channels_first(xp, x.astype(wide, copy=False), last), channels_first(xp, y, last)
        heights = structure.astype(wide, copy=False)[..., *[None] * len(axes)]
        taps, inside = list(real_taps(axes)), heights != -math.inf
        is_masked = xp is not np or not inside.all()  # Looking would wait for a GPU.
        if is_masked and xp is np:
            taps = [tap for tap in taps if inside[:, *tap.position].any()]
            is_masked = not all(inside[:, *tap.position].all() for tap in taps)

        def candidates(tap: Tap) -> Array:
            values = combine(image[..., *tap.cells], heights[:, *tap.position])
            return xp.where(inside[:, *tap.position], values, neutral) if is_masked else values

        with np.errstate(all="ignore"):
            for tap in taps:
                reached = best[..., *tap.outputs]
                choose(reached, candidates(tap), out=reached)
            if not self.indices:
                return y.astype(dtype, copy=False)
            winners = xp.full(y.shape, -1, INT64)
            for tap in reversed(taps):  # So that the first of equal taps is written last.
                values = candidates(tap)
                wins = (values == best[..., *tap.outputs]) | xp.isnan(values)
                if is_masked:
                    wins &= inside[:, *tap.position]
                number = np.ravel_multi_index(tap.position, self.window.kernel)
                xp.copyto(channels_first(xp, winners, last)[..., *tap.outputs], int(number), where=wins)
            return y.astype(dtype, copy=False), _cells(xp, winners, axes, last), winners

    def for_gradient(self) -> Op:
        return self if self.indices else replace(self, indices=True)

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, x: Value, structure: Value) -> list[Value | None]:
        dy, (_, cells, taps) = (dy[0], y) if self.indices else (dy, self.for_gradient()(x, structure))
        dx = Unpool(self.space(x.shape), self.channels_last, "add")(dy, cells) if wanted[0] else None
        if not wanted[1]:
            return [dx, None]
        per_sample = Unpool(self.window.kernel, self.channels_last, "add")(widened(dy), taps)
        totals = Reduce("sum", (0,))(per_sample)
        if self.channels_last:
            totals = np.transpose(totals, (self.window.rank, *range(self.window.rank)))
        return [dx, -totals if self.erodes else totals]

    def flops(self, *inputs: Spec) -> int:
        return 2 * super().flops(inputs[0])


@register("grey_erosion")
class GreyErosion(GreyDilation):
    """(x, structure) -> y, the minimum of x - structure over each window."""

    erodes: ClassVar[bool] = True


def grey_dilation(
    x: ArrayLike,
    structure: ArrayLike,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    channels_last: bool = False,
    out: Array | None = None,
) -> Value:
    """Take the maximum of `x` plus the flipped `structure` over each window, ignoring padding.

    `structure` has the shape (C, *kernel). Set a cell of it to -inf to leave that cell out of the window.
    """
    op, image, heights = _parse(GreyDilation, x, structure, stride, padding, dilation, channels_last)
    return op(image, heights[:, *[slice(None, None, -1)] * op.window.rank], out=out)


def grey_erosion(
    x: ArrayLike,
    structure: ArrayLike,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    channels_last: bool = False,
    out: Array | None = None,
) -> Value:
    """Take the minimum of `x` minus `structure` over each window, ignoring padding.

    `structure` has the shape (C, *kernel). Set a cell of it to -inf to leave that cell out of the window.
    """
    op, image, heights = _parse(GreyErosion, x, structure, stride, padding, dilation, channels_last)
    return op(image, heights, out=out)


def _parse(
    kind: type[GreyDilation], x: Any, structure: Any, stride: Any, padding: Any, dilation: Any, last: Any
) -> tuple[GreyDilation, Value, Value]:
    name = kind.name
    image, heights = as_value(name, "x", x), as_value(name, "structure", structure)
    rank = arguments.spatial_rank(name, "x", image.shape)
    if heights.ndim != rank + 1:
        raise ValueError(
            f"{name}: structure has shape {heights.shape}, but for x of shape {image.shape} it must be "
            f"(C, *kernel), with {rank + 1} axes"
        )
    window = parse_sliding_window(name, rank, heights.shape[1:], stride, padding, dilation)
    return kind(window, arguments.flag(name, "channels_last", last)), image, heights


def _cells(xp: ModuleType, taps: Array, axes: Sequence[Axis], channels_last: bool) -> Array:
    """The flat position in x that each output's flat tap reads."""
    origins, offsets = xp.zeros((), INT64), xp.zeros((), INT64)
    for axis in axes:
        origins = origins[..., None] * axis.size + (xp.arange(axis.out) * axis.stride - axis.before)
        offsets = offsets[..., None] * axis.size + xp.arange(axis.kernel) * axis.dilation
    return xp.where(taps < 0, -1, offsets.ravel()[taps] + (origins[..., None] if channels_last else origins))
