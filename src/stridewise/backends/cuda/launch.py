"""Compiling a kernel, packing its arguments, and launching it on the current stream."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from stridewise.backends.cuda.sources import OPTIONS, Unit
from stridewise.core.backend import Array
from stridewise.core.dtypes import INT32, INT64, DType

BLOCK_THREADS = 256  # kBlockThreads in kernels/common.cuh

# Offsets and positions below this are computed in 32 bits, which leaves room for the sum of two.
NARROW_LIMIT = 1 << 29

# `add_parts` shares each total among more threads until it has about this many.
_ADDING_THREADS = 1 << 17


@functools.cache
def raw_kernel(xp: ModuleType, unit: Unit, name: str) -> Any:
    """Scalar arguments must be NumPy's, of the declared types: CuPy passes their bytes unchecked."""
    # CuPy compiles at the first launch on each device, and keeps the result in memory and on disk.
    return xp.RawKernel(unit.source(), name, OPTIONS)


def index_type(largest: int) -> DType:
    return INT32 if largest < NARROW_LIMIT else INT64


def struct(words: Sequence[int], index: DType = INT64) -> Array:
    """A struct of `Index` members. CuPy passes a NumPy array of one element by value."""
    return np.array(words, index).view(f"V{index.itemsize * len(words)}")


def count_blocks(count: int, per_block: int) -> int:
    return -(-count // per_block)


def part_adder(xp: ModuleType, parts: int, shape: tuple[int, ...], dtype: DType) -> Callable[[Array], Array]:
    """Contiguous (parts * shape[0], *shape[1:]) -> the sum of the parts, added in a fixed order."""
    if parts == 1:
        return lambda partial: partial
    count, rows = int(np.prod(shape)), 1
    while 4 * rows <= parts and rows * count < _ADDING_THREADS and rows < BLOCK_THREADS // 8:
        rows *= 2
    kernel = raw_kernel(xp, Unit(("parts.cu",), 1, dtype, INT64), "add_parts")
    grid, sizes = (count_blocks(count, BLOCK_THREADS // rows),), [np.int64(size) for size in (count, parts, rows)]

    def add(partial: Array) -> Array:
        totals = xp.empty(shape, dtype)
        kernel(grid, (BLOCK_THREADS,), (partial, totals, *sizes))
        return totals

    return add
