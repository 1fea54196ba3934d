"""Kernels that choose elements: by their positions, by their order, or by the overlap of boxes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.backends.cpu.buffers import NativeKernel, element
from stridewise.backends.cpu.lowerings import lowers
from stridewise.backends.cpu.native import native, options
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dims import known
from stridewise.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, accumulator, is_float
from stridewise.core.op import as_tuple, inferred_specs
from stridewise.core.spec import Spec, split_shape
from stridewise.ops.array.gather import Gather
from stridewise.ops.array.scatter import ScatterReduce
from stridewise.ops.array.selection import TopIndices
from stridewise.ops.general import OutOfRangeError
from stridewise.ops.nn.suppression import NonMaxSuppression, check_overlap
from stridewise.ops.window.unpool import Pick

native.raise_for_bad_indices(OutOfRangeError)


class _GatherKernel(NativeKernel):
    """Called by itself, it does not copy a whole strided table for the sake of a few rows."""

    plain: Kernel

    def __call__(self, *inputs: Array) -> Any:
        is_ready = inputs[0].flags.c_contiguous and inputs[0].flags.aligned and inputs[0].dtype.isnative
        return super().__call__(*inputs) if is_ready else self.plain(*inputs)


@lowers(Gather)
def gather(op: Gather, x: Spec, *indices: Spec) -> Kernel | None:
    (result,), shape = as_tuple(inferred_specs(op, x, *indices)), known(x.shape)
    if not _is_native(x, result, indices):
        return None
    problem = math.prod(shape[: op.axis]), *_indexing(x, op.axis, result, indices)
    plan = native.plan_gather(*problem, op.from_end, f" in shape {shape}", options())
    kernel = _GatherKernel(plan, [x.dtype, *[INT64] * len(indices)], [result], [x.dtype])
    kernel.plain = op.plain_kernel(np, x, *indices)
    return kernel


@lowers(ScatterReduce)
def scatter(op: ScatterReduce, x: Spec, updates: Spec, *indices: Spec) -> Kernel | None:
    if op.function != "replace" or not _is_native(x, updates, indices):
        return None
    plan = native.plan_scatter(*_indexing(x, 0, updates, indices), f" in shape {x.shape}")
    return NativeKernel(plan, [x.dtype, x.dtype, *[INT64] * len(indices)], [x], [x.dtype])


def _is_native(x: Spec, picked: Spec, indices: Sequence[Spec]) -> bool:
    # The buffer protocol has no code for bfloat16, and int64 does not hold every uint64.
    return not (0 in (*x.shape, *picked.shape) or x.dtype.kind == "V" or any(i.dtype == np.uint64 for i in indices))


def _indexing(x: Spec, first: int, picked: Spec, indices: Sequence[Spec]) -> tuple[Any, ...]:
    """The sizes of the indexed axes, the bytes of a row, and the indices' shapes: together and each."""
    shape, end = known(x.shape), first + len(indices)
    selected = picked.shape[first : picked.ndim - (x.ndim - end)]
    # The kernel walks along the last axis, so that must not be one of size 1.
    kept = [axis for axis, size in enumerate(selected) if size != 1]
    padded = [(1,) * (len(selected) - index.ndim) + index.shape for index in indices]
    whole, *parts = ([sizes[axis] for axis in kept] or [1] for sizes in (selected, *padded))
    return shape[first:end], math.prod(shape[end:]) * x.dtype.itemsize, whole, parts


@lowers(Pick)
def pick(op: Pick, x: Spec, indices: Spec) -> Kernel | None:
    if 0 in (*x.shape, *indices.shape) or x.dtype not in (FLOAT32, FLOAT64) or indices.dtype not in (INT32, INT64):
        return None
    (batch, channels, space), places = (split_shape(spec.shape, op.channels_last) for spec in (x, indices))
    planes, channels = (batch, channels) if op.channels_last else (batch * channels, 1)
    sizes = planes, math.prod(known(space)), math.prod(known(places[2])), channels
    plan = native.plan_plane_pick(x.dtype == FLOAT64, indices.dtype == INT64, *sizes, options())
    return NativeKernel(plan, [x.dtype, indices.dtype], [op.infer(x, indices)], [x.dtype])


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
