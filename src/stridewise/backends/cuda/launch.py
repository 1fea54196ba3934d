"""Packing a kernel's arguments as kernels/common.cuh declares them, and launching it on the current stream."""

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from stridewise.backends.cuda.sources import OPTIONS, Unit, unit_for
from stridewise.core.backend import Array, PoolProblem
from stridewise.core.dims import ceil_div
from stridewise.core.window import Axis

BLOCK_THREADS = 256
MAX_BLOCKS = 1 << 20  # Past this, each thread takes several elements.

_ONE_CELL = Axis(1, 1, 1, 1, 1, 0, 0)


class Launcher:
    """One kernel on one problem, whose dtype is the one that the kernel computes in."""

    def __init__(self, xp: ModuleType, file: str, name: str, problem: PoolProblem) -> None:
        unit = unit_for(file, len(problem.axes), problem.dtype)
        self._kernel = _raw_kernel(xp, unit, name)
        self._channels_last, self._added_axes = problem.channels_last, unit.rank - len(problem.axes)
        self._view_words = 3 + unit.rank
        words = [problem.batch, problem.channels, int(problem.channels_last)]
        for axis in (*[_ONE_CELL] * self._added_axes, *problem.axes):
            words += (*axis, axis.dilation // math.gcd(axis.stride, axis.dilation))
        self._problem = struct(words)

    def __call__(self, threads: int, *arguments: Any) -> None:
        """Scalars among the `arguments` must be NumPy's, of the declared types: CuPy passes their bytes unchecked."""
        if threads:
            blocks = min(int(ceil_div(threads, BLOCK_THREADS)), MAX_BLOCKS)
            self._kernel((blocks,), (BLOCK_THREADS,), (self._problem, *arguments))

    def view(self, array: Array, channels_last: bool | None = None) -> Array:
        """A `View` of an array in the problem's layout, unless another is given. The caller keeps the array alive."""
        return struct(self._describe(array, self._channels_last if channels_last is None else channels_last))

    def indices(self, array: Array | None) -> Array:
        if array is None:
            return struct([0] * (self._view_words + 1))
        return struct([*self._describe(array, self._channels_last), array.itemsize])

    def _describe(self, array: Array, channels_last: bool) -> list[int]:
        address, image, *others = address_and_strides(array)
        channel = others.pop(-1 if channels_last else 0)
        return [address, image, channel, *[0] * self._added_axes, *others]


def address_and_strides(array: Array) -> list[int]:
    return [array.data.ptr, *(stride // array.itemsize for stride in array.strides)]


def struct(words: Sequence[int]) -> Array:
    """A struct of 8-byte members. CuPy passes a NumPy array of one element by value."""
    return np.array(words, np.int64).view(f"V{8 * len(words)}")


@functools.cache
def _raw_kernel(xp: ModuleType, unit: Unit, name: str) -> Any:
    # CuPy compiles at the first launch on each device, and keeps the result in memory and on disk.
    return xp.RawKernel(unit.source(), name, OPTIONS)
