"""The CPU back end: NumPy arrays, on the native core."""

import functools
from typing import Any

import numpy as np

from stridewise.backends.cpu import buffers
from stridewise.backends.cpu.lowerings import (  # noqa: F401 - Importing a module enters its lowerings.
    convolution,
    fused,
    linear_filters,
    lowers_any_size,
    morphology,
    movement,
    order,
    pooling,
    quantized,
    reductions,
    sampling,
    selection,
    sequences,
)
from stridewise.backends.cpu.native import show_config
from stridewise.core.backend import Array, Backend, Kernel
from stridewise.core.op import Op, as_tuple, inferred_specs
from stridewise.core.spec import Spec

__all__ = ["cpu_backend", "show_config"]


class CpuBackend(Backend):
    xp = np

    def kernel(self, op: Op, *inputs: Spec) -> Kernel:
        lowered = lowers_any_size.find(op)(op, inputs, as_tuple(inferred_specs(op, *inputs)))
        is_packed = isinstance(lowered, buffers.DeferredKernel) and lowered.packer  # Only a plan keeps packed weights.
        return (lowered and not is_packed and lowered.resolve()) or op.plain_kernel(np, *inputs)

    def compilation(self) -> Any:
        from stridewise.backends.cpu.compilation import CpuCompilation  # Eager calls do without it.

        return CpuCompilation

    empty = staticmethod(buffers.empty)

    def copy(self, array: Array) -> Array:
        """A copy in the same order, in recycled memory: page faults would take longer than the copying."""
        axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        ordered = array.transpose(axes)
        return buffers.copy_into(buffers.empty(ordered.shape, array.dtype), ordered).transpose(np.argsort(axes))


@functools.cache
def cpu_backend() -> Backend:
    return CpuBackend()
