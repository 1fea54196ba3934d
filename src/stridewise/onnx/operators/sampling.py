"""Operators that read images between their cells."""

from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.dims import differ
from stridewise.core.dtypes import float_result, is_float
from stridewise.core.node import Value
from stridewise.onnx.operators.registry import Ints, Site, Sizes, as_read, operator
from stridewise.onnx.operators.windows import convolution
from stridewise.ops.array.casts import cast, stop_gradient
from stridewise.ops.array.creation import positions
from stridewise.ops.array.gather import take
from stridewise.ops.array.reshape import ravel, reshape
from stridewise.ops.sampling.convolutions import deform_conv
from stridewise.ops.sampling.grids import affine_grid, grid_sample, padding_mode_named
from stridewise.ops.sampling.regions import MAX_SAMPLES, RoiPool, roi_pool


@operator("GridSample", since=16)
def _grid_sample(
    site: Site, x: Value, grid: Value, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    is_aligned = bool(align_corners)
    border = padding_mode_named("GridSample", padding_mode, is_aligned)

    def sampled(image: Value) -> Value:
        # Before opset 20 the modes were "bilinear" and "bicubic".
        return grid_sample(image, grid, mode=mode.removeprefix("bi"), padding_mode=border, align_corners=is_aligned)

    if is_float(x.dtype):
        return cast(sampled(x), x.dtype)
    if mode == "nearest" and x.dtype.itemsize == 8:
        # Sampling is in float64, which would round a large integer, so it moves only the positions.
        places = cast(sampled(reshape(positions(x.size, x) + 1, x.shape)), x.dtype)
        return np.where(places == 0, places, take(ravel(x), np.maximum(places, 1) - 1, 0))
    y = sampled(cast(x, float_result(x.dtype)))
    return cast(y if x.dtype.kind == "b" else np.clip(y, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max), x.dtype)


@operator("AffineGrid", since=20, size="fixed")
def _affine_grid(site: Site, theta: Value, size: Sizes, *, align_corners: int = 0) -> Value:
    return affine_grid(site.lift(theta), size[2:], align_corners=bool(align_corners))


@operator("RoiAlign", since=16, rois="setting", batch_indices="setting")
def _roi_align(
    site: Site,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    output_height: int = 1,
    output_width: int = 1,
    mode: str = "avg",
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> Value:
    name, conventions = "RoiAlign", ("half_pixel", "output_half_pixel")
    is_mean = arguments.choice(name, "mode", mode.lower(), ("avg", "max")) == "avg"
    op = RoiPool(
        arguments.per_axis(name, "the output size", (output_height, output_width), 2),
        "mean" if is_mean else "max_term",
        spatial_scale,
        arguments.integer(name, "sampling_ratio", max(sampling_ratio, 0), 0, MAX_SAMPLES),
        arguments.choice(name, "the coordinate mode", coordinate_transformation_mode, conventions) == "half_pixel",
    )
    return op(x, rois if is_mean else stop_gradient(rois), batch_indices)


@operator("RoiAlign", since=10, rois="setting", batch_indices="setting")
def _unshifted_roi_align(site: Site, x: Value, rois: Value, batch_indices: Value, **options: Any) -> Value:
    return _roi_align(site, x, rois, batch_indices, coordinate_transformation_mode="output_half_pixel", **options)


@operator("MaxRoiPool", rois="setting")
def _max_roi_pool(site: Site, x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    return roi_pool(x, rois, pooled_shape, spatial_scale=spatial_scale)


@operator("DeformConv", since=19, w="weight", bias="weight")
@as_read
def _deform_conv(
    site: Site,
    x: Value,
    w: Value,
    offset: Value,
    bias: Value = None,
    mask: Value = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **options: Any,
) -> Value:
    window = convolution(w, **options).window
    channels = arguments.integer("DeformConv", "offset_group", offset_group) * int(np.prod(window.kernel)) * window.rank
    if offset.ndim != x.ndim or differ(offset.shape[1], channels):
        raise ValueError(f"offset has shape {offset.shape}, but offset_group={offset_group} needs {channels} channels")
    offset = reshape(offset, (offset.shape[0], channels, *offset.shape[2:]))
    geometry: Any = {"stride": window.stride, "padding": window.padding, "dilation": window.dilation}
    return deform_conv(x, offset, w, bias, mask=mask, groups=group, **geometry)
