"""Kernels that read images between their cells."""

from typing import Any

import numpy as np

from stridewise.backends.cpu.buffers import NativeKernel, element
from stridewise.backends.cpu.lowerings import lowers
from stridewise.backends.cpu.native import native, options
from stridewise.core.backend import FunctionKernel, Kernel
from stridewise.core.dims import known, product
from stridewise.core.dtypes import FLOAT32, INT64, accumulator
from stridewise.core.op import as_tuple
from stridewise.core.spec import Spec, split_shape
from stridewise.ops.sampling.filters import polynomials, tap_count
from stridewise.ops.sampling.points import Sample, SampleGrad, SampleOp
from stridewise.ops.sampling.regions import RoiPool, RoiPoolGrad, RoiWinners
from stridewise.ops.sampling.saturation import Saturate
from stridewise.ops.sampling.splines import SplineFilter


@lowers(Sample, SampleGrad)
def sample(op: SampleOp, source: Spec, at: Spec) -> Kernel | None:
    result: Any = op.infer(source, at)
    if 0 in source.shape or 0 in result.shape:
        return _zeros(result)
    is_adjoint, dtype = isinstance(op, SampleGrad), accumulator(result.dtype)
    batch, lead, space, trail = op.parts((result if is_adjoint else source).shape)
    if int(product(space)) > native.most_sampled_cells:
        return None
    is_centred, coordinate = op.points == "centres", op.coordinate_dtype(dtype, at.dtype)
    axes = [
        (polynomials(op.filter, order).ravel().tolist(), order, (size - is_centred) / 2, 0.0 if is_centred else -0.5)
        for size, order in zip(known(space), op.derivative, strict=True)
    ]
    plan = native.plan_sample(
        native.Images(element(dtype), batch, lead, space, trail),
        axes,
        op.point_shape(at.shape),
        native.Points[op.points if op.points in ("cells", "affine") else "grid"],
        element(coordinate),
        tap_count(op.filter),
        op.filter == "nearest_even",
        native.Beyond[op.beyond],
        op.fill,
        is_adjoint,
        options(),
    )
    return NativeKernel(plan, [dtype, coordinate], [result], [dtype])


@lowers(RoiPool)
def roi_pool(op: RoiPool, source: Spec, boxes: Spec, images: Spec) -> Kernel:
    results = as_tuple(op.infer(source, boxes, images))
    if 0 in source.shape or 0 in results[0].shape:
        return _zeros(*results)
    dtype, x = accumulator(results[-1].dtype), results[0] if isinstance(op, RoiPoolGrad) else source
    batch, channels, space = split_shape(x.shape, op.channels_last)
    lead, trail = (1, channels) if op.channels_last else (channels, 1)
    plan = native.plan_regions(
        native.Images(element(dtype), batch, lead, space, trail),
        images.shape[0],
        op.bins,
        [native.Slope[slope] for slope in op.slopes or ["none"] * len(space)],
        native.RegionKind[op.kind],
        op.scale,
        op.samples,
        op.half_pixel,
        native.RegionPass[{RoiPoolGrad: "adjoint", RoiWinners: "winners"}.get(type(op), "pool")],
        options(),
    )
    return NativeKernel(plan, [dtype, dtype, INT64], results, [INT64, dtype][-len(results) :])


@lowers(SplineFilter)
def spline_filter(op: SplineFilter, x: Spec) -> Kernel | None:
    if 0 in x.shape:
        return None
    y, size = op.infer(x), int(x.shape[op.axis])
    dtype = accumulator(y.dtype)
    lines = native.Images(element(dtype), 1, product(x.shape[: op.axis]), [size], product(x.shape[op.axis + 1 :]))
    return NativeKernel(
        native.plan_spline_filter(lines, op.poles(size), op.is_adjoint, options()), [dtype], [y], [dtype]
    )


@lowers(Saturate)
def saturate(op: Saturate, x: Spec) -> Kernel | None:
    if 0 in x.shape or x.dtype != FLOAT32 or op.dtype.itemsize > 2:
        return None
    limits = np.iinfo(op.dtype)
    plan = native.plan_saturate(product(x.shape), op.dtype.itemsize, limits.min, limits.max, options())
    return NativeKernel(plan, [FLOAT32], [op.infer(x)], [op.dtype])


def _zeros(*results: Spec) -> Kernel:
    def make(*inputs: Any) -> Any:
        arrays = tuple(np.zeros(known(spec.shape), spec.dtype) for spec in results)
        return arrays if len(arrays) > 1 else arrays[0]

    return FunctionKernel(make)
