"""The resizing, patches and boxes of `tf.image`. Images are (N, H, W, C)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.dims import Shape, Size, maximum, product
from stridewise.core.dtypes import FLOAT32, FLOAT64, INT32, native_order
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.values import as_value
from stridewise.dialects import windows
from stridewise.dialects._resizing import METHODS, resize_image
from stridewise.dialects._shared import check_shape, of_rank
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import converted, positions
from stridewise.ops.array.reshape import reshape
from stridewise.ops.array.slicing import concatenate, stack
from stridewise.ops.nn import suppression
from stridewise.ops.sampling.points import Sample
from stridewise.ops.window.columns import Im2col

__all__ = ["crop_and_resize", "extract_patches", "non_max_suppression", "resize"]


def resize(
    images: ArrayLike,
    size: Sequence[Size],
    method: str = "bilinear",
    preserve_aspect_ratio: bool = False,
    antialias: bool = False,
    name: str | None = None,
) -> Value:
    """Resize one image or a batch. The result is float32, but "nearest" keeps the type."""
    op = "resize"
    x, out = as_value(op, "images", images), _pair(op, "size", size)
    if arguments.flag(op, "preserve_aspect_ratio", preserve_aspect_ratio) and x.ndim >= 3:
        out = _fitted(x.shape[-3:-1], out)
    smooths = arguments.flag(op, "antialias", antialias)
    if arguments.choice(op, "method", method, list(METHODS)) != "nearest":
        x = cast(x, FLOAT32)
    return resize_image(op, x, out, method, antialias=smooths)


def extract_patches(
    images: ArrayLike,
    sizes: Sequence[int],
    strides: Sequence[int],
    rates: Sequence[int],
    padding: str,
    name: str | None = None,
) -> Value:
    """Every window, as (N, oh, ow, kh * kw * C). The three lists have four entries each."""
    op = "extract_patches"
    for key, entries in ("sizes", sizes), ("strides", strides), ("rates", rates):
        if not arguments.is_sequence(entries) or len(entries) != 4:
            raise ValueError(f"{op}: {key} must be [1, rows, columns, 1], but is {quoted(entries)}")
    x = of_rank(op, "images", images, 4)
    columns = Im2col(windows.tensorflow(op, 2, sizes, strides, padding, rates), channels_last=True)(x)
    return cast(reshape(columns, (*columns.shape[:3], product(columns.shape[3:]))), native_order(x.dtype))


def crop_and_resize(
    image: ArrayLike,
    boxes: ArrayLike,
    box_indices: ArrayLike,
    crop_size: Sequence[Size],
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
    name: str | None = None,
) -> Value:
    """Float32 samples from corner to corner of boxes (y1, x1, y2, x2), in which 0 and 1 are the end cells."""
    op = "crop_and_resize"
    x, corners = cast(of_rank(op, "image", image, 4), FLOAT32), cast(of_rank(op, "boxes", boxes, 2), FLOAT32)
    owners, out = of_rank(op, "box_indices", box_indices, 1), _pair(op, "crop_size", crop_size)
    check_shape(op, "boxes", corners.shape, (owners.shape[0], 4))
    batch, height, width, channels = x.shape
    if not isinstance(owners, Node) and owners.size and owners.min() < 0:
        raise ValueError(f"{op}: box_indices must not be negative, but one is {owners.min()}")
    is_nearest = arguments.choice(op, "method", method, ("bilinear", "nearest")) == "nearest"
    rows, rows_inside = _places(corners[:, 0::2], height, out[0], x)
    columns, columns_inside = _places(corners[:, 1::2], width, out[1], x)
    # The batch is read as one tall image. Each last row comes twice, so that no tap reaches the next image.
    tall = reshape(concatenate([x, x[:, -1:]], 1), (1, batch * (height + 1), width, channels))
    tops = np.take(positions(batch, x), owners) * converted(op, height + 1, FLOAT64, x)
    points = stack(np.broadcast_arrays((rows + tops[:, None])[:, :, None], columns[:, None]))
    crops = Sample(1, (0, 0), "nearest" if is_nearest else "linear", "edge")(tall, points[None])[0]
    is_inside = rows_inside[:, :, None, None] & columns_inside[:, None, :, None]
    return np.where(is_inside, crops, arguments.real(op, "extrapolation_value", extrapolation_value))


def non_max_suppression(
    boxes: ArrayLike,
    scores: ArrayLike,
    max_output_size: int,
    iou_threshold: float = 0.5,
    score_threshold: float = -math.inf,
    name: str | None = None,
) -> Value:
    """The int32 indices of the boxes that overlap no better one by more than `iou_threshold`, the best first."""
    op = "non_max_suppression"
    arrays = of_rank(op, "boxes", boxes, 2), of_rank(op, "scores", scores, 1)
    limits = {"score_threshold": score_threshold, "max_boxes": max_output_size}
    return cast(suppression.non_max_suppression(*arrays, iou_threshold, **limits), INT32)


def _pair(op: str, name: str, size: Any) -> Shape:
    if not arguments.is_sequence(size):
        raise ValueError(f"{op}: {name} must be [height, width], but is {quoted(size)}")
    return arguments.sizes(op, name, size, 2)


def _fitted(space: Shape, bound: Shape) -> Shape:
    """In float32, and with a tie to the even size."""
    if not all(isinstance(n, int) and n > 0 for n in (*space, *bound)):
        raise ValueError(f"resize: preserve_aspect_ratio needs known sizes above 0, but got {space} and {bound}")
    cells = np.array(space, FLOAT32)
    return _pair("resize", "the size", np.rint(cells * (np.array(bound, FLOAT32) / cells).min()).astype(int))


def _places(ends: Value, cells: Size, outputs: Size, like: Value) -> tuple[Value, Value]:
    """Each box's coordinates along an axis, and which are inside. Rounding as TensorFlow does decides at the ends."""
    last, gaps = (converted("crop_and_resize", n, FLOAT32, like) for n in (cells - 1, maximum(outputs - 1, 1)))
    start, end = ends[:, :1], ends[:, 1:]
    spread = start * last + cast(positions(outputs, like), FLOAT32) * ((end - start) * last / gaps)
    places = np.where(converted("crop_and_resize", outputs, FLOAT32, like) > 1, spread, 0.5 * (start + end) * last)
    is_inside = (places >= 0) & (places <= last)
    return cast(np.where(is_inside, places, 0), FLOAT64), is_inside
