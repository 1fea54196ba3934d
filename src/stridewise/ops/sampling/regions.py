"""Pooling over the bins of regions of interest."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from types import ModuleType
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import PerAxis
from stridewise.core.backend import Kernel
from stridewise.core.dims import Shape, differ, product, shapes_differ, within
from stridewise.core.dtypes import INT64, accumulator, float_result
from stridewise.core.facts import Groups, Valid, between
from stridewise.core.node import Value
from stridewise.core.op import Op, register
from stridewise.core.spec import Spec, join_shape, split_shape
from stridewise.core.values import as_value
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import positions_along
from stridewise.ops.array.gather import ScatterAdd
from stridewise.ops.array.reshape import reshape
from stridewise.ops.array.slicing import stack
from stridewise.ops.general import replaced
from stridewise.ops.math.elementwise import where
from stridewise.ops.math.reduce import sum_

MAX_SAMPLES = 1024

Slope: TypeAlias = Literal["none", "start", "length"]
Side = TypeVar("Side", bound="RoiPool")

_BINS = Valid("hold sizes from 1 up", lambda bins, _: bool(bins) and within(bins, 1, arguments.MAX_ARGUMENT))
_SLOPES = Valid(
    "have one entry for each axis of a mean",
    lambda slopes, op: not slopes or (len(slopes) == len(op.bins) and op.kind == "mean"),
)


@register("roi_pool")
class RoiPool(Op):
    """(x, boxes, images) -> (K, C, *bins). Boxes are (K, 2 * rank): two corners, each with the last axis first.

    A "mean" is of `samples` linear samples along each axis of a bin, or if that is 0, of about one for each cell.
    "max_term" is the largest weighted cell in any of those samples. "max_cell" is the largest cell of a bin, after the
    box is rounded. With `half_pixel`, cell i lies at i + 0.5; without, it lies at i, and no box is shorter than 1.
    `slopes` makes a mean into its derivative, along each axis, by the scaled box's start or length.
    """

    bins: Annotated[tuple[int, ...], _BINS]
    kind: Literal["mean", "max_term", "max_cell"] = "mean"
    scale: Annotated[float, Valid("be finite", lambda scale, _: math.isfinite(scale))] = 1.0
    samples: Annotated[int, between(0, MAX_SAMPLES)] = 0
    half_pixel: bool = False
    channels_last: bool = False
    slopes: Annotated[tuple[Slope, ...], _SLOPES] = ()

    @property
    def label(self) -> str:
        return self.name if self.kind == "max_cell" else self.name.replace("pool", "align")

    def infer(self, x: Spec, boxes: Spec, images: Spec) -> Any:
        rank = len(self.bins)
        if x.ndim != rank + 2 or images.ndim != 1 or shapes_differ(boxes.shape, (*images.shape, 2 * rank)):
            raise ValueError(
                f"{self.label}: x of shape {x.shape}, boxes of shape {boxes.shape} and their images' numbers, of "
                f"shape {images.shape}, do not fit bins {self.bins}"
            )
        if images.dtype.kind not in "iu":
            raise TypeError(f"{self.label}: the images' numbers must be integers, but have dtype {images.dtype}")
        batch, channels, space = split_shape(x.shape, self.channels_last)
        if 0 in (batch, *space) and not (0 in (channels, *images.shape) or not isinstance(images.shape[0], int)):
            raise ValueError(f"{self.label}: x has shape {x.shape}, so there are no cells to pool")
        return Spec(join_shape(images.shape[0], channels, self.bins, self.channels_last), float_result(x.dtype))

    @property
    def linear_in(self) -> Groups:
        return ((0,),) if self.kind == "mean" else ()

    def plain_kernel(self, xp: ModuleType, *inputs: Spec) -> Kernel:
        raise TypeError(f"{self.label}: runs only on the CPU; move the arrays there with array.get()")

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, *inputs: Value) -> list[Value | None]:
        x, boxes, images = inputs
        batch, channels, space = split_shape(x.shape, self.channels_last)
        if self.kind == "mean":
            dx = self.as_side(RoiPoolGrad, size=(batch, *space))(dy, boxes, images) if wanted[0] else None
            return [dx, self.by_boxes(dy, x, boxes, images) if wanted[1] else None, None]
        if wanted[1] and self.kind == "max_term":
            raise TypeError(f'{self.label}: mode="max" has no gradient by the boxes; pass stop_gradient(rois)')
        if not wanted[0]:
            return [None] * 3
        cells, weights = self.as_side(RoiWinners)(x, boxes, images)
        channel = positions_along(channels, dy.ndim - 1 if self.channels_last else 1, dy.ndim, x)
        places = join_shape(
            reshape(images, (*images.shape, *[1] * (dy.ndim - 1))), channel, (cells,), self.channels_last
        )
        flat = join_shape(batch, channels, (product(space),), self.channels_last)
        return [reshape(ScatterAdd(0, flat)(where(weights == 0, 0.0, dy * weights), *places), x.shape), None, None]

    def by_boxes(self, dy: Value, x: Value, boxes: Value, images: Value) -> Value | None:
        rank, slopes = len(self.bins), self.slopes or ("none",) * len(self.bins)
        x = cast(x, accumulator(float_result(x.dtype)))
        starts, ends, scaled = [], [], cast(boxes, x.dtype) * self.scale

        def slope(axis: int, by: Slope) -> Value:
            if slopes[axis] != "none":  # A linear sample has no curvature along one axis.
                return scaled[:, 0] * 0
            terms = dy * replace(self, slopes=replaced(slopes, axis, by))(x, boxes, images)
            return sum_(terms, tuple(range(1, dy.ndim)))

        for column, axis in enumerate(reversed(range(rank))):
            by_length = slope(axis, "length")
            if not self.half_pixel:  # A shorter box is taken for one cell long.
                by_length = where(scaled[:, rank + column] - scaled[:, column] > 1, by_length, 0.0)
            starts.append(slope(axis, "start") - by_length)
            ends.append(by_length)
        return stack([*starts, *ends], 1) * self.scale

    def as_side(self, side: type[Side], **more: Any) -> Side:
        return side(**{field.name: getattr(self, field.name) for field in fields(RoiPool)}, **more)


@register("roi_pool_grad")
class RoiPoolGrad(RoiPool):
    """(dy, boxes, images) -> dx, whose batch and space are `size`: the adjoint of a mean."""

    size: Shape = ()

    def infer(self, dy: Spec, boxes: Spec, images: Spec) -> Spec:
        if self.kind != "mean" or not dy.ndim == len(self.size) + 1 == len(self.bins) + 2:
            raise ValueError(f"{self.label}: dy of shape {dy.shape} is no mean over bins {self.bins} of {self.size}")
        x = join_shape(self.size[0], split_shape(dy.shape, self.channels_last)[1], self.size[1:], self.channels_last)
        if shapes_differ(y := super().infer(Spec(x, dy.dtype), boxes, images).shape, dy.shape):
            raise ValueError(f"{self.label}: dy has shape {dy.shape}, but the boxes give {y}")
        return Spec(x, float_result(dy.dtype))

    def grad(self, wanted: Sequence[bool], ddx: Value, dx: Value, *inputs: Value) -> list[Value | None]:
        (dy, boxes, images), forward = inputs, self.as_side(RoiPool)
        by_boxes = forward.by_boxes(dy, ddx, boxes, images) if wanted[1] else None
        return [forward(ddx, boxes, images) if wanted[0] else None, by_boxes, None]


@register("roi_pool_winners")
class RoiWinners(RoiPool):
    """(x, boxes, images) -> (cells, weights): each maximum is a weight times the cell at a flat position in space."""

    def infer(self, x: Spec, boxes: Spec, images: Spec) -> tuple[Spec, Spec]:
        if self.kind == "mean":
            raise ValueError(f"{self.label}: a mean has no winners")
        y = super().infer(x, boxes, images)
        return Spec(y.shape, INT64), y

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, *inputs: Value) -> list[Value | None]:
        return [None] * 3


def roi_align(
    x: ArrayLike,
    rois: ArrayLike,
    size: PerAxis,
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = False,
    mode: str = "avg",
    channels_last: bool = False,
) -> Value:
    """Cut each region of interest into `size` bins, and average interpolated samples in each bin.

    In 2-D a row of `rois` is (image, x1, y1, x2, y2), and its corners are multiplied by `spatial_scale`. K regions
    give the shape (K, C, *size).
    """
    name = "roi_align"
    options = {
        "kind": "mean" if arguments.choice(name, "mode", mode, ("avg", "max")) == "avg" else "max_term",
        "samples": arguments.integer(name, "sampling_ratio", sampling_ratio, 0, MAX_SAMPLES),
        "half_pixel": arguments.flag(name, "aligned", aligned),
    }
    return _pool(name, x, rois, size, spatial_scale, channels_last, **options)


def roi_pool(
    x: ArrayLike, rois: ArrayLike, size: PerAxis, *, spatial_scale: float = 1.0, channels_last: bool = False
) -> Value:
    """Cut each region of interest into `size` bins, and take the maximum of each bin.

    `rois` is as for `roi_align`. The corners are rounded to whole cells, and both are included.
    """
    return _pool("roi_pool", x, rois, size, spatial_scale, channels_last, kind="max_cell")


def _pool(name: str, x: Any, rois: Any, size: Any, scale: Any, channels_last: Any, **options: Any) -> Value:
    image, rows = as_value(name, "x", x), as_value(name, "rois", rois)
    rank = arguments.spatial_rank(name, "x", image.shape)
    if rows.ndim != 2 or differ(rows.shape[1], 1 + 2 * rank):
        raise ValueError(
            f"{name}: rois has shape {rows.shape}, but must be (K, {1 + 2 * rank}): "
            "the number of an image in the batch, then two corners, each with the last axis first"
        )
    if not math.isfinite(scale := arguments.real(name, "spatial_scale", scale)):
        raise ValueError(f"{name}: spatial_scale must be finite, but is {scale}")
    last = arguments.flag(name, "channels_last", channels_last)
    op = RoiPool(arguments.per_axis(name, "size", size, rank), scale=scale, channels_last=last, **options)
    return op(image, rows[:, 1:], cast(np.rint(rows[:, 0]), INT64))
