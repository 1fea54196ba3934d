"""Functions that are linear in each of two arrays, carried over from floats to complex numbers and to integers."""

from collections.abc import Callable
from typing import TypeAlias

from stridewise.core.backend import Array
from stridewise.core.node import Value
from stridewise.ops.array.complex_parts import Complex

Bilinear: TypeAlias = Callable[[Value, Value], Value]

# Up to this size of a sum, a convolution of integers may use the FFT and still be exact.
_LARGEST_SUM = 2**38


def by_parts(real: Bilinear, x: Value, w: Value) -> Value:
    """Where either is complex, from a function of the real and imaginary parts."""
    first = real(x.real, w.real)
    if x.dtype.kind == w.dtype.kind == "c":
        return Complex()(first - real(x.imag, w.imag), real(x.real, w.imag) + real(x.imag, w.real))
    return Complex()(first, real(x.imag, w) if x.dtype.kind == "c" else real(x, w.imag))


def by_digits(small: Bilinear, x: Array, w: Array) -> Array:
    """Sums of `w.size` products of integers, modulo 2**64, from a function that gives small ones as int64."""
    x_size, w_size = (max(int(array.max()), -int(array.min())) for array in (x, w))
    if x_size * w_size * w.size <= _LARGEST_SUM:
        return small(x, w)
    larger, bits = x if x_size > w_size else w, max(x_size, w_size).bit_length() // 2
    parts = larger >> bits, larger & ((1 << bits) - 1)
    high, low = (by_digits(small, part, w) if x_size > w_size else by_digits(small, x, part) for part in parts)
    return (high << bits) + low
