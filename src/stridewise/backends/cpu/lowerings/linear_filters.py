"""Kernels for the linear filters."""

import math
from typing import Any

import numpy as np

from stridewise.backends.cpu.buffers import NativeKernel, allocator, contiguous, element
from stridewise.backends.cpu.lowerings import lowers
from stridewise.backends.cpu.native import native, options
from stridewise.core.backend import Array, Kernel
from stridewise.core.dims import known
from stridewise.core.dtypes import FLOAT64, accumulator
from stridewise.core.spec import Spec
from stridewise.ops.filters.linear import BoxFilter, Correlate, LinearFilter, SeparableFilter
from stridewise.ops.filters.polyphase import Polyphase

_KINDS = {Correlate: "dense", SeparableFilter: "separable", BoxFilter: "box"}


class FilterKernel(Kernel):
    """Reads and writes arrays of any type and layout where those lie."""

    def __init__(self, op: LinearFilter, x: Spec, *weights: Spec) -> None:
        self.algorithm = _KINDS[type(op)]
        passes = zip(op.axes, op.taps(*weights), op.pads, op.borders, strict=True)
        axes = [(axis, taps, before, native.Border[border]) for axis, taps, (before, _), border in passes]
        flags = isinstance(op, Correlate) and op.skips_zeros, isinstance(op, SeparableFilter) and op.norm
        self._filter, self._options = native.Filter(native.FilterKind[self.algorithm], axes, op.cval, *flags), options()
        self._allocate = allocator(known(op.infer(x, *weights).shape), op.dtype)

    def __call__(self, *inputs: Array) -> Array:
        return self._fill(self._allocate(), *inputs)

    def into(self, out: Array, *inputs: Array) -> Array:
        if any(np.may_share_memory(out, array) for array in inputs):
            return super().into(out, *inputs)
        return self._fill(out, *inputs)

    def _fill(self, out: Array, x: Array, *weights: Array) -> Array:
        self._filter.apply([contiguous(w, FLOAT64) for w in weights], _described(x), _described(out), self._options)
        return out


@lowers(*_KINDS)
def linear_filter(op: LinearFilter, x: Spec, *weights: Spec) -> Kernel | None:
    is_empty = 0 in x.shape or 0 in op.infer(x, *weights).shape
    return None if is_empty else FilterKernel(op, x, *weights)


@lowers(Polyphase)
def polyphase(op: Polyphase, x: Spec, h: Spec) -> Kernel | None:
    result, shape = op.infer(x, h), known(x.shape)
    if 0 in shape or op.size == 0:
        return None
    sizes = math.prod(shape[: op.axis]), shape[op.axis], math.prod(shape[op.axis + 1 :]), op.size, h.shape[0]
    dtype = accumulator(result.dtype)
    plan = native.plan_polyphase(element(dtype), *sizes, op.up, op.down, op.offset, options())
    return NativeKernel(plan, [dtype, dtype], [result], [dtype])


def _described(array: Array) -> tuple[Array, Any, bool]:
    # The buffer protocol has no code for bfloat16.
    dtype = array.dtype
    return array.view(np.uint16) if dtype.kind == "V" else array, element(dtype), not dtype.isnative
