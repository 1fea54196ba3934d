"""Operators that choose elements by their values."""

from typing import Any

import numpy as np

from stridewise.core.dtypes import INT64
from stridewise.core.node import Value
from stridewise.onnx.operators.registry import Site, operator, single
from stridewise.ops.array.casts import cast
from stridewise.ops.array.gather import take
from stridewise.ops.array.reshape import ravel, reshape
from stridewise.ops.array.selection import argsort, compress, distinct, top_k, true_positions
from stridewise.ops.array.slicing import concatenate
from stridewise.ops.general import parse_axis
from stridewise.ops.nn.suppression import NonMaxSuppression


@operator("NonZero", x="flat")
def _nonzero(site: Site, x: Value) -> Value:
    return true_positions(x) if x.ndim else true_positions(ravel(x))[:0]


@operator("Compress", condition="flat")
def _compress(site: Site, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    return compress(condition, x, axis)


@operator("TopK", k="size")
def _top_k(site: Site, x: Value, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Value:
    return top_k(x, single(k), axis=axis, largest=bool(largest))


@operator("Unique")
def _unique(site: Site, x: Value, *, axis: int | None = None, sorted: int = 1) -> Value:
    x, axis = (ravel(x), 0) if axis is None else (x, parse_axis("Unique", axis, x.ndim))
    values, indices, inverse, counts = distinct(x, axis)
    if sorted:
        return values, indices, inverse, counts
    order = argsort(indices)
    return take(values, order, axis), take(indices, order), take(argsort(order), inverse), take(counts, order)


@operator("NonMaxSuppression", boxes="flat", scores="flat", most="setting", overlap="setting", floor="setting")
def _non_max_suppression(
    site: Site,
    boxes: Value,
    scores: Value,
    most: Value = None,
    overlap: Value = None,
    floor: Value = None,
    *,
    center_point_box: int = 0,
) -> Value:
    if center_point_box:
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = concatenate([centres - halves, centres + halves], -1)
    settings = [(most, INT64), (overlap, boxes.dtype), *([] if floor is None else [(floor, boxes.dtype)])]
    numbers = [np.zeros((), dtype) if x is None else cast(reshape(x, ()), dtype) for x, dtype in settings]
    return NonMaxSuppression()(boxes, scores, *numbers)
