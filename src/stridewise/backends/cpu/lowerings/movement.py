"""Kernels that move elements, or blend neighbours."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.backends.cpu.buffers import NativeKernel, element
from stridewise.backends.cpu.lowerings import lowers
from stridewise.backends.cpu.native import native, options
from stridewise.backends.cpu.ops import Pick
from stridewise.core.backend import FunctionKernel, Kernel
from stridewise.core.dims import known
from stridewise.core.dtypes import FLOAT32, FLOAT64, accumulator
from stridewise.core.spec import Spec
from stridewise.core.view import View
from stridewise.ops.array.casts import Cast
from stridewise.ops.array.pad import Pad
from stridewise.ops.array.slicing import Concatenate, SliceGrad
from stridewise.ops.array.updates import UpdateSlices
from stridewise.ops.general import ViewOp
from stridewise.ops.window.interpolation import Blend
from stridewise.ops.window.resample import Resample

# A longer axis takes more time to plan, cell by cell, than NumPy takes to pad it.
_LONGEST_TABLE = 4096

# A copy needs only the size of an element.
_BY_SIZE = {2: "float16", 4: "float32", 8: "float64"}


@lowers(Concatenate, Pick)
def pick(op: Concatenate | Pick, *parts: Spec) -> NativeKernel | None:
    result, lead = op.infer(*parts), op.lead if isinstance(op, Pick) else op.axis
    if 0 in result.shape:
        return None
    rows, widths = math.prod(known(result.shape[:lead])), [math.prod(known(part.shape[lead:])) for part in parts]
    pieces = op.pieces if isinstance(op, Pick) else [(part, 0, width) for part, width in enumerate(widths)]
    return _mover(native.plan_pick(result.dtype.itemsize, rows, widths, pieces, options()), len(parts), result)


def cast(op: Cast, x: Spec) -> NativeKernel | None:
    """For a plan. An eager cast keeps the layout of its input."""
    if 0 in x.shape or not {x.dtype.name, op.dtype.name} <= native.Element.__members__.keys():
        return None
    plan = native.plan_cast(element(x.dtype), element(op.dtype), math.prod(known(x.shape)), options())
    return plan and NativeKernel(plan, [x.dtype], [op.infer(x)], [op.dtype])


@lowers(SliceGrad)
def slice_grad(op: SliceGrad, dy: Spec) -> NativeKernel | None:
    target = View.whole(known(op.shape)).sliced(known(op.starts), known(dy.shape), op.steps)
    return _copy(dy, View.whole(target.shape), op.infer(dy), target)


@lowers(UpdateSlices)
def update_slices(op: UpdateSlices, x: Spec, *pieces: Spec) -> NativeKernel | None:
    size = x.dtype.itemsize
    if size not in _BY_SIZE or any(0 in piece.shape for piece in pieces):
        return None
    targets = [(cut.sizes, _in_bytes(x, cut.view(View.whole(known(x.shape))))) for cut in op.cuts(pieces)]
    return _mover(native.plan_update(native.Element[_BY_SIZE[size]], targets, options()), 1 + len(pieces), x)


@lowers(Pad)
def pad(op: Pad, x: Spec) -> NativeKernel | None:
    y = op.infer(x)
    if op.mode == "constant":
        inside = View.whole(known(y.shape)).sliced([int(n) for n, _ in op.widths], known(x.shape), (1,) * x.ndim)
        is_zero = op.value == 0 and math.copysign(1, op.value) > 0
        return _copy(x, View.whole(inside.shape), y, inside) if is_zero else None
    # Each padded cell copies one cell of x, which is a resampling with weights of 1.
    axes = [axis for axis in reversed(range(x.ndim)) if op.widths[axis] != (0, 0)]
    if not axes or x.dtype not in (FLOAT32, FLOAT64) or 0 in x.shape:
        return None
    if any(int(y.shape[axis]) > _LONGEST_TABLE for axis in axes):
        return None
    cells = [Pad((op.widths[a],), op.mode).compute(np, np.arange(int(x.shape[a])))[:, None] for a in axes]
    return _blend(x, [(a, Blend(c, np.ones(c.shape))) for a, c in zip(axes, cells, strict=True)], y)


@lowers(Resample)
def resample(op: Resample, x: Spec) -> Kernel:
    y = op.infer(x)
    if 0 in x.shape or 0 in y.shape:
        return FunctionKernel(lambda _: np.zeros(known(y.shape), y.dtype))
    blends = op.blends(x)
    return _blend(x, blends, y) if blends else FunctionKernel(lambda array: array.astype(y.dtype, order="C"))


def copy_of_view(op: ViewOp, x: Spec) -> NativeKernel | None:
    """For a plan that needs the view's elements in a buffer of their own."""
    source = op.view(View.whole(known(x.shape)))
    return _copy(x, source, Spec(source.shape, x.dtype), View.whole(source.shape))


def _copy(x: Spec, source: View, result: Spec, target: View) -> NativeKernel | None:
    """x -> y, whose `target` takes the `source` of x, and whose other elements are zero"""
    size = x.dtype.itemsize
    if size not in _BY_SIZE or 0 in source.shape:
        return None
    views = _in_bytes(x, source), _in_bytes(result, target)
    return _mover(native.plan_copy(native.Element[_BY_SIZE[size]], source.shape, *views, options()), 1, result)


def _in_bytes(spec: Spec, view: View) -> tuple[int, int, list[int]]:
    size = spec.dtype.itemsize
    return math.prod(known(spec.shape)) * size, view.offset * size, [stride * size for stride in view.strides]


def _blend(x: Spec, blends: Sequence[tuple[int, Blend]], result: Spec) -> NativeKernel:
    dtype = accumulator(result.dtype)
    tables = [
        (axis, cells.shape[1], cells.ravel().tolist(), weights.ravel().tolist()) for axis, (cells, weights) in blends
    ]
    return NativeKernel(native.plan_resample(element(dtype), x.shape, tables, options()), [dtype], [result], [dtype])


def _mover(plan: Any, inputs: int, result: Spec) -> NativeKernel | None:
    # The buffer protocol has no code for bfloat16.
    return None if result.dtype.kind == "V" else NativeKernel(plan, [result.dtype] * inputs, [result], [result.dtype])
