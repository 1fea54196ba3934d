"""Kernels that choose elements: by their positions, by their order, or by the overlap of boxes."""

import math
from typing import Any

import numpy as np

from stridewise.backends.cpu.buffers import NativeKernel, element
from stridewise.backends.cpu.lowerings import lowers
from stridewise.backends.cpu.native import native, options
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dims import known
from stridewise.core.dtypes import INT64, accumulator, is_float
from stridewise.core.op import as_tuple, inferred_specs
from stridewise.core.spec import Spec
from stridewise.ops.array.gather import Gather
from stridewise.ops.array.selection import TopIndices
from stridewise.ops.general import OutOfRangeError
from stridewise.ops.nn.suppression import NonMaxSuppression, check_overlap

native.raise_for_bad_indices(OutOfRangeError)


class _GatherKernel(NativeKernel):
    """Called by itself, it does not copy a whole strided table for the sake of a few rows."""

    plain: Kernel

    def __call__(self, *inputs: Array) -> Any:
        is_ready = inputs[0].flags.c_contiguous and inputs[0].flags.aligned and inputs[0].dtype.isnative
        return super().__call__(*inputs) if is_ready else self.plain(*inputs)


@lowers(Gather)
def gather(op: Gather, x: Spec, *indices: Spec) -> Kernel | None:
    (result,), shape, end = as_tuple(inferred_specs(op, x, *indices)), known(x.shape), op.axis + len(indices)
    # The buffer protocol has no code for bfloat16, and int64 does not hold every uint64.
    if 0 in (*shape, *result.shape) or x.dtype.kind == "V" or any(index.dtype == np.uint64 for index in indices):
        return None
    selected = result.shape[op.axis : result.ndim - (x.ndim - end)]
    # The kernel walks along the last axis, so that must not be one of size 1.
    kept = [axis for axis, size in enumerate(selected) if size != 1]
    padded = [(1,) * (len(selected) - index.ndim) + index.shape for index in indices]
    whole, *parts = ([sizes[axis] for axis in kept] or [1] for sizes in (selected, *padded))
    sizes = math.prod(shape[: op.axis]), shape[op.axis : end], math.prod(shape[end:]) * x.dtype.itemsize
    plan = native.plan_gather(*sizes, whole, parts, op.from_end, f" in shape {shape}", options())
    kernel = _GatherKernel(plan, [x.dtype, *[INT64] * len(indices)], [result], [x.dtype])
    kernel.plain = op.plain_kernel(np, x, *indices)
    return kernel


@lowers(TopIndices)
def top_indices(op: TopIndices, x: Spec) -> Kernel | None:
    result, shape = op.infer(x), known(x.shape)
    if 0 in result.shape or x.dtype == np.uint64:
        return None
    dtype = accumulator(x.dtype) if is_float(x.dtype) else INT64
    sizes = math.prod(shape[: op.axis]), shape[op.axis], math.prod(shape[op.axis + 1 :])
    plan = native.plan_top_indices(element(dtype), *sizes, op.k, op.largest, options())
    return NativeKernel(plan, [dtype], [result], [INT64])


@lowers(NonMaxSuppression)
def suppression(op: NonMaxSuppression, boxes: Spec, scores: Spec, *_: Spec) -> Kernel | None:
    if 0 in scores.shape:
        return None
    dtype = accumulator(scores.dtype)
    plan = native.plan_suppression(element(dtype), *scores.shape, options())
    padded = NativeKernel(plan, [dtype, dtype, INT64, dtype, dtype], [Spec(scores.shape, INT64)], [INT64])

    def suppress(boxes: Array, scores: Array, most: Array, overlap: Array, floor: Array = math.nan) -> Array:
        check_overlap(overlap)
        chosen = padded(boxes, scores, *map(np.asarray, (most, overlap, floor))).ravel()
        places = np.flatnonzero(chosen >= 0)
        return np.stack([*np.divmod(places // scores.shape[2], scores.shape[1]), chosen[places]], axis=1)

    return FunctionKernel(suppress, plan.algorithm)
