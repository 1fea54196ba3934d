"""Functions that are linear in each of two arrays, carried over from floats to complex numbers and to integers."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dtypes import DType
from stridewise.core.node import Node, Value

Bilinear: TypeAlias = Callable[[Value, Value], Value]

# Up to this size of a sum, a convolution of integers may use the FFT and still be exact.
_LARGEST_SUM = 2**38


def check_no_nodes(op: str, *values: Value) -> None:
    if any(isinstance(value, Node) for value in values):
        raise TypeError(f"{op}: complex arrays cannot be filtered together with nodes")


def by_parts(real: Bilinear, x: Array, w: Array, dtype: DType) -> Array:
    """For a complex `dtype`, from a function of the real and imaginary parts."""
    first = real(x.real, w.real)
    result = np.empty(first.shape, dtype)
    if x.dtype.kind == w.dtype.kind == "c":
        np.subtract(first, real(x.imag, w.imag), out=result.real)
        np.add(real(x.real, w.imag), real(x.imag, w.real), out=result.imag)
    else:
        result.real, result.imag = first, real(x.imag, w) if x.dtype.kind == "c" else real(x, w.imag)
    return result


def by_digits(small: Bilinear, x: Array, w: Array) -> Array:
    """Sums of `w.size` products of integers, modulo 2**64, from a function that gives small ones as int64."""
    x_size, w_size = (max(int(array.max()), -int(array.min())) for array in (x, w))
    if x_size * w_size * w.size <= _LARGEST_SUM:
        return small(x, w)
    larger, bits = x if x_size > w_size else w, max(x_size, w_size).bit_length() // 2
    parts = larger >> bits, larger & ((1 << bits) - 1)
    high, low = (by_digits(small, part, w) if x_size > w_size else by_digits(small, x, part) for part in parts)
    return (high << bits) + low
