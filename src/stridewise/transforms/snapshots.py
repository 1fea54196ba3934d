"""Keeping what a user's array holds now, although the user may write to it later."""

import mmap
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from stridewise.core.backend import BACKENDS, Array, array_package
from stridewise.core.caching import lazy

# Below this, a copy costs less than finding out that none is needed.
SMALL_BYTES = 1 << 14


class Snapshots:
    """An array that has not changed gives the same snapshot again, so a loop over one matrix keeps one copy."""

    @lazy
    def _copies(self) -> WeakValueDictionary[Any, Array]:
        return WeakValueDictionary()

    def of(self, array: Array) -> Array:
        if array.nbytes < SMALL_BYTES:
            return array.copy()
        if _is_read_only(array):
            return array
        on_host = isinstance(array, np.ndarray)
        key = array.ctypes.data if on_host else id(array), array.shape, array.strides, array.dtype
        copy = self._copies.get(key)
        if copy is None or not _same_bits(_unstretched(copy), _unstretched(array)):
            copy = BACKENDS["numpy" if on_host else array_package(array)]().copy(_unstretched(array))
            copy = self._copies[key] = copy if copy.shape == array.shape else np.broadcast_to(copy, array.shape)
        return copy


def _is_read_only(array: Any) -> bool:
    """Whether the memory's owner refuses writes too."""
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return array is None or (isinstance(array, bytes | mmap.mmap) and memoryview(array).readonly)


def _unstretched(array: Array) -> Array:
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def _same_bits(a: Array, b: Array) -> bool:
    if a.dtype.kind == "c":
        return _same_bits(a.real, b.real) and _same_bits(a.imag, b.imag)
    bits = f"u{a.dtype.itemsize}"
    if a.flags.c_contiguous and b.flags.c_contiguous and a.nbytes % 8 == 0:
        a, b, bits = a.reshape(-1), b.reshape(-1), "u8"  # Twice as fast for float32.
    return bool((a.view(bits) == b.view(bits)).all())
