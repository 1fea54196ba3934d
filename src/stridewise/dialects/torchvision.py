"""The detection functions of `torchvision.ops`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import MAX_ARGUMENT, PerAxis
from stridewise.core.dims import differ
from stridewise.core.node import Value
from stridewise.dialects._shared import check_shape, of_rank
from stridewise.ops.array.slicing import concatenate
from stridewise.ops.nn.suppression import non_max_suppression
from stridewise.ops.sampling import regions
from stridewise.ops.sampling.convolutions import deform_conv

__all__ = ["deform_conv2d", "nms", "roi_align", "roi_pool"]


def roi_align(
    input: ArrayLike,
    boxes: ArrayLike | Sequence[ArrayLike],
    output_size: PerAxis,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Value:
    """The mean of linear samples in each bin. `boxes` is (K, 5), or a list with an array (L, 4) for each image."""
    name = "roi_align"
    samples = max(arguments.integer(name, "sampling_ratio", sampling_ratio, -MAX_ARGUMENT), 0)
    x, rois = of_rank(name, "input", input, 4), _rows(name, boxes)
    return regions.roi_align(x, rois, output_size, spatial_scale=spatial_scale, sampling_ratio=samples, aligned=aligned)


def roi_pool(
    input: ArrayLike, boxes: ArrayLike | Sequence[ArrayLike], output_size: PerAxis, spatial_scale: float = 1.0
) -> Value:
    """The largest cell in each bin. `boxes` is as for `roi_align`."""
    name = "roi_pool"
    return regions.roi_pool(
        of_rank(name, "input", input, 4), _rows(name, boxes), output_size, spatial_scale=spatial_scale
    )


def deform_conv2d(
    input: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = (1, 1),
    padding: PerAxis = (0, 0),
    dilation: PerAxis = (1, 1),
    mask: ArrayLike | None = None,
) -> Value:
    """A convolution with each tap moved by `offset` and scaled by `mask`. The shapes decide the groups."""
    name = "deform_conv2d"
    x, w = of_rank(name, "input", input, 4), of_rank(name, "weight", weight, 4)
    if not w.shape[1] or differ(x.shape[1] % w.shape[1], 0):
        raise ValueError(f"{name}: weight has shape {w.shape}, whose second size must divide {x.shape[1]} channels")
    groups = x.shape[1] // w.shape[1] if isinstance(x.shape[1], int) else 1
    cells = arguments.per_axis(name, "padding", padding, 2, least=0)
    return deform_conv(x, offset, w, bias, mask=mask, stride=stride, padding=cells, dilation=dilation, groups=groups)


def nms(boxes: ArrayLike, scores: ArrayLike, iou_threshold: float) -> Value:
    """The indices of the boxes that overlap no better one by more than `iou_threshold`, the best first."""
    return non_max_suppression(of_rank("nms", "boxes", boxes, 2), of_rank("nms", "scores", scores, 1), iou_threshold)


def _rows(op: str, boxes: Any) -> Value:
    if not isinstance(boxes, list | tuple):
        return boxes
    rows = []
    for image, given in enumerate(boxes):
        corners = of_rank(op, f"boxes[{image}]", given, 2)
        check_shape(op, f"boxes[{image}]", corners.shape, (corners.shape[0], 4))
        rows.append(concatenate([np.full_like(corners[:, :1], image), corners], 1))
    return concatenate(rows)
