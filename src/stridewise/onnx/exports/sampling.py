"""Ops that read images between their cells."""

from dataclasses import replace

import numpy as np

from stridewise.core.dims import product
from stridewise.core.dtypes import FLOAT32, INT64, accumulator
from stridewise.core.node import Value
from stridewise.core.spec import Spec
from stridewise.onnx.exports.windows import writes_channels_first
from stridewise.onnx.exports.writer import Inexpressible, Writer, writes
from stridewise.ops.array.creation import converted
from stridewise.ops.array.reshape import moveaxis, reshape
from stridewise.ops.array.slicing import concatenate, stack
from stridewise.ops.sampling.points import Sample, SampleGrad
from stridewise.ops.sampling.regions import RoiPool

_MODES = {"nearest_even": "nearest", "linear": "linear", "cubic": "cubic"}
_PADDING_MODES = {
    ("constant", "edges"): "zeros",
    ("constant", "centres"): "zeros",
    ("edge", "edges"): "border",
    ("edge", "centres"): "border",
    ("symmetric", "edges"): "reflection",
    ("reflect", "centres"): "reflection",
}


@writes(Sample)
def _sample(w: Writer, op: Sample, result: Spec, x: Value, at: Value) -> Value:
    """As GridSample where that can say it. Before opset 20 it takes only planes."""
    is_plain = op.rank == 2 and x.ndim == 4 and op.fill == 0 and not any(op.derivative)
    if not is_plain or op.coordinate_dtype(result.dtype, at.dtype) != FLOAT32:
        return op.expanded(x, at)
    if op.points == "cells" and (op.filter, op.beyond) == ("linear", "constant"):
        sizes = [converted(op.name, size, FLOAT32, x) for size in op.space(x.shape)]
        grid = stack([(w.cast(at, FLOAT32)[:, axis] * 2 + 1) / sizes[axis] - 1 for axis in (1, 0)], -1)
        return replace(op, points="edges")(x, grid)
    if op.filter not in _MODES or (op.beyond, op.points) not in _PADDING_MODES:
        return op.expanded(x, at)
    if op.axis == 1:
        return moveaxis(replace(op, axis=2)(moveaxis(x, -1, 1), at), 1, -1)
    out = at.shape[1:-1]
    plane = out if len(out) == 2 else (1, product(out))
    y = w.emit(
        "GridSample",
        w.cast(x, FLOAT32),
        reshape(w.cast(at, FLOAT32), (at.shape[0], *plane, 2)),
        gives=Spec((*x.shape[:2], *plane), FLOAT32),
        mode=("bi" if w.opset < 20 and op.filter != "nearest_even" else "") + _MODES[op.filter],
        padding_mode=_PADDING_MODES[op.beyond, op.points],
        align_corners=int(op.points == "centres"),
    )
    return reshape(y, result.shape)


@writes(SampleGrad)
def _sample_grad(w: Writer, op: SampleGrad, result: Spec, dy: Value, at: Value) -> Value:
    return op.expanded(dy, at)


@writes_channels_first(RoiPool)
def _roi_pool(w: Writer, op: RoiPool, result: Spec, x: Value, boxes: Value, images: Value) -> Value:
    if len(op.bins) > 2 or any(slope != "none" for slope in op.slopes):
        raise Inexpressible(f"ONNX's counterpart of {op.label} has neither three spatial axes nor a gradient")
    dtype = accumulator(result.dtype)
    x, boxes = w.cast(x, dtype), w.cast(boxes, dtype)
    if len(op.bins) == 1 and op.kind == "max_term":  # The weights of 0 on a second axis would win over negative cells.
        raise Inexpressible(f"ONNX's counterpart of {op.label} takes a maximum only on two spatial axes")
    if len(op.bins) == 1:
        # An image of one row, in which a box of any small height has all of its samples.
        top = boxes[:, :1] * 0
        tall = concatenate([boxes[:, :1], top, boxes[:, 1:], top + 0.25 / (op.scale or 1)], 1)
        return replace(op, bins=(1, *op.bins), slopes=())(x[:, :, None], tall, images)[:, :, 0]
    spec = Spec(result.shape, dtype)
    if op.kind == "max_cell":
        rois = concatenate([w.cast(images, dtype)[:, np.newaxis], boxes], 1)
        return w.emit("MaxRoiPool", x, rois, gives=spec, pooled_shape=op.bins, spatial_scale=float(op.scale))
    return w.emit(
        "RoiAlign",
        x,
        boxes,
        w.cast(images, INT64),
        gives=spec,
        output_height=op.bins[0],
        output_width=op.bins[1],
        mode="avg" if op.kind == "mean" else "max",
        sampling_ratio=op.samples,
        spatial_scale=float(op.scale),
        coordinate_transformation_mode="half_pixel" if op.half_pixel else "output_half_pixel",
    )
