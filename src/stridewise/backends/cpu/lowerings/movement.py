"""Kernels that move elements, or blend neighbours."""

import math
from collections.abc import Sequence
from typing import Any

from stridewise.backends.cpu.buffers import NativeKernel, element
from stridewise.backends.cpu.native import native, options
from stridewise.core.backend import Array
from stridewise.core.dims import known
from stridewise.core.dtypes import accumulator
from stridewise.core.spec import Spec
from stridewise.core.view import View

# A copy needs only the size of an element.
_BY_SIZE = {2: "float16", 4: "float32", 8: "float64"}


def concatenate(parts: Sequence[Spec], axis: int, result: Spec) -> NativeKernel | None:
    return pick(parts, axis, [(n, 0, math.prod(known(part.shape[axis:]))) for n, part in enumerate(parts)], result)


def pick(parts: Sequence[Spec], lead: int, pieces: Sequence[tuple[int, int, int]], result: Spec) -> NativeKernel | None:
    """The arguments are as `ops.copies.Pick` has them."""
    if 0 in result.shape:
        return None
    rows, widths = math.prod(known(result.shape[:lead])), [math.prod(known(part.shape[lead:])) for part in parts]
    return _mover(native.plan_pick(result.dtype.itemsize, rows, widths, pieces, options()), len(parts), result)


def copy(x: Spec, source: View, result: Spec, target: View) -> NativeKernel | None:
    size = x.dtype.itemsize
    if size not in _BY_SIZE or 0 in source.shape:
        return None
    views = [
        (math.prod(known(spec.shape)) * size, view.offset * size, [stride * size for stride in view.strides])
        for spec, view in ((x, source), (result, target))
    ]
    return _mover(native.plan_copy(native.Element[_BY_SIZE[size]], source.shape, *views, options()), 1, result)


def resample(x: Spec, blends: Sequence[tuple[int, Array, Array]], result: Spec) -> NativeKernel:
    dtype = accumulator(result.dtype)
    tables = [
        (axis, cells.shape[1], cells.ravel().tolist(), weights.ravel().tolist()) for axis, cells, weights in blends
    ]
    return NativeKernel(native.plan_resample(element(dtype), x.shape, tables, options()), [dtype], [result], [dtype])


def _mover(plan: Any, inputs: int, result: Spec) -> NativeKernel | None:
    # The buffer protocol has no code for bfloat16.
    return None if result.dtype.kind == "V" else NativeKernel(plan, [result.dtype] * inputs, [result], [result.dtype])
