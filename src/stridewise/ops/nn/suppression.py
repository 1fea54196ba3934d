"""Non-maximum suppression: of boxes that overlap, keeping the one with the highest score."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core.backend import Array
from stridewise.core.dims import differ, symbol
from stridewise.core.dtypes import INT64, accumulator, float_result, is_float
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.core.values import as_value, to_host
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import as_operand, converted
from stridewise.ops.array.gather import as_indices
from stridewise.ops.array.reshape import with_ndim
from stridewise.ops.general import GeneralOp, check_same_dtype

_NAME = "non_max_suppression"


@register(_NAME)
class NonMaxSuppression(GeneralOp):
    """(boxes, scores, most boxes of a class, IoU threshold, [score threshold]) -> rows of (image, class, box)"""

    new_sizes: tuple[str] = ("count",)

    def infer(self, boxes: Spec, scores: Spec, most: Spec, overlap: Spec, *floor: Spec) -> Spec:
        pairs = zip(boxes.shape, (*scores.shape[::2], 4), strict=False)
        if not boxes.ndim == scores.ndim == 3 or any(differ(a, b) for a, b in pairs):
            raise ValueError(
                f"{_NAME}: boxes of shape {boxes.shape} and scores of shape {scores.shape} must be "
                "(images, boxes, 4) and (images, classes, boxes)"
            )
        if any(spec.ndim for spec in (most, overlap, *floor)) or most.dtype != INT64 or floor[1:]:
            raise ValueError(f"{_NAME}: the count and each threshold must be one number")
        if not is_float(check_same_dtype(_NAME, boxes, scores, overlap, *floor)):
            raise TypeError(f"{_NAME}: needs floats, but got {boxes.dtype}")
        return Spec((symbol(self.new_sizes[0]), 3), INT64)

    def compute(self, xp: ModuleType, *inputs: Array) -> Array:
        boxes, scores, most, overlap, *floor = map(to_host, inputs)  # Each choice waits for the one before.
        check_overlap(overlap)
        low, high = np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])
        areas, kept = np.prod(high - low, axis=-1), list[tuple[int, ...]]()
        for image, kind in np.ndindex(scores.shape[:2]):
            row, limit = scores[image, kind], len(kept) + int(most)
            left = np.argsort(-row, kind="stable")
            left = left[row[left] > floor[0] if floor else ~np.isnan(row[left])]
            while left.size and len(kept) < limit:
                best, left = left[0], left[1:]
                kept.append((image, kind, best))
                sides = np.minimum(high[image, best], high[image, left]) - np.maximum(
                    low[image, best], low[image, left]
                )
                shared = np.prod(np.maximum(sides, 0), axis=-1)
                left = left[~(shared / (areas[image, best] + areas[image, left] - shared) > overlap)]
        return np.array(kept, INT64).reshape(-1, 3)

    def flops(self, *inputs: Spec) -> int:
        return 0


def check_overlap(threshold: Array) -> None:
    if not 0 <= threshold <= 1:
        raise ValueError(f"{_NAME}: iou_threshold must be from 0 to 1, but is {threshold}")


def non_max_suppression(
    boxes: ArrayLike, scores: ArrayLike, iou_threshold: Any, *, score_threshold: Any = None, max_boxes: Any = None
) -> Value:
    """The indices of the boxes that are kept, from the highest score down.

    A box is two opposite corners, as (x1, y1, x2, y2). It goes if its intersection over union with a kept one is above
    `iou_threshold`, or if its score is NaN or not above `score_threshold`. Of equal scores the first box wins.

    Boxes of shape (N, 4) and scores (N,) give shape (K,). Boxes (images, N, 4) and scores (images, classes, N) give a
    row (image, class, box) for each of K, and `max_boxes` is then for each class of each image.
    """
    corners, ranks = as_value(_NAME, "boxes", boxes), as_value(_NAME, "scores", scores)
    is_single = corners.ndim == 2 and ranks.ndim == 1
    if is_single and (differ(corners.shape[0], ranks.shape[0]) or differ(corners.shape[1], 4)):
        raise ValueError(f"{_NAME}: boxes of shape {corners.shape} and scores {ranks.shape} must be (N, 4) and (N,)")
    dtype = accumulator(float_result(corners.dtype, ranks.dtype))
    given = [("iou_threshold", iou_threshold)] + [("score_threshold", score_threshold)] * (score_threshold is not None)
    thresholds = [converted(_NAME, as_operand(_NAME, name, value), dtype, ranks) for name, value in given]
    most = np.asarray(np.iinfo(INT64).max) if max_boxes is None else as_indices(_NAME, "max_boxes", max_boxes)
    if isinstance(most, np.ndarray) and (most < 0).any():
        raise ValueError(f"{_NAME}: max_boxes must not be negative, but is {most}")
    arrays = [cast(with_ndim(x, 3) if is_single else x, dtype) for x in (corners, ranks)]
    kept = NonMaxSuppression()(*arrays, cast(most, INT64), *thresholds)
    return kept[:, 2].copy() if is_single else kept
