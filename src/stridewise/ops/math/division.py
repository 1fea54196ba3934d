"""Floor division and remainders with NumPy's results on any device.

CuPy rounds the quotient before it takes the floor, and computes the `fmod` of integers in float64.
"""

from types import ModuleType

import numpy as np

from stridewise.core.backend import Array


def fmod(xp: ModuleType, a: Array, b: Array) -> Array:
    if xp is np or a.dtype.kind == "f":
        return xp.fmod(a, b)
    rest = xp.remainder(a, b)
    return xp.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def remainder(xp: ModuleType, a: Array, b: Array) -> Array:
    if xp is np or a.dtype.kind != "f":
        return xp.remainder(a, b)
    rest = xp.fmod(a, b)
    return xp.copysign(xp.where(_opposes(rest, b), rest + b, rest), b)


def floor_divide(xp: ModuleType, a: Array, b: Array) -> Array:
    if xp is np or a.dtype.kind != "f":
        return xp.floor_divide(a, b)
    rest, quotient = xp.fmod(a, b), a / b
    nearly_whole = (a - rest) / b - _opposes(rest, b)
    whole = xp.floor(nearly_whole)
    return xp.where(b == 0, quotient, xp.copysign(whole + (nearly_whole - whole > 0.5), quotient))


def _opposes(rest: Array, b: Array) -> Array:
    return (rest != 0) & ((rest < 0) != (b < 0))
