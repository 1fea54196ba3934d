"""The error function and its complement, which NumPy lacks: a short Taylor series round the nearest point of a grid."""

import functools
import math
from types import ModuleType
from typing import NamedTuple

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dtypes import FLOAT64, DType

_POINTS_PER_UNIT = 64


class _Series(NamedTuple):
    is_complement: bool
    saturation: int  # From here on, the function rounds to its limit in float64.
    degrees: tuple[int, int]  # For float32 and for float64.


def erf(xp: ModuleType, x: Array) -> Array:
    """erf of a float32 or float64 array, to two units in the last place."""
    return xp.copysign(_at_magnitudes(xp, x, _Series(False, 6, (3, 7))), x)


def erfc(xp: ModuleType, x: Array) -> Array:
    """1 - erf, with all its digits however small it is."""
    tail = _at_magnitudes(xp, x, _Series(True, 28, (5, 13)))
    return xp.where(x < 0, 2 - tail, tail)


def _at_magnitudes(xp: ModuleType, x: Array, series: _Series) -> Array:
    scaled = xp.minimum(xp.abs(x), series.saturation) * _POINTS_PER_UNIT
    nearest = xp.rint(xp.fmin(scaled, series.saturation * _POINTS_PER_UNIT))  # NaN stays in the offset alone.
    offset, point = (scaled - nearest) / _POINTS_PER_UNIT, nearest.astype(xp.intp)
    highest, *others = xp.asarray(_coefficients(series, scaled.dtype))
    total = highest.take(point)
    for row in others:
        total *= offset
        total += row.take(point)
    return total


@functools.cache
def _coefficients(series: _Series, dtype: DType) -> Array:
    """A row for each power, highest first, with a column for each point."""
    grid = np.arange(series.saturation * _POINTS_PER_UNIT + 1) / _POINTS_PER_UNIT
    function, sign = (math.erfc, -1) if series.is_complement else (math.erf, 1)
    derivatives = [np.array([function(point) for point in grid]), sign * 2 / math.sqrt(math.pi) * np.exp(-grid * grid)]
    for order in range(series.degrees[dtype == FLOAT64] - 1):
        # Differentiating f'' = -2 x f' a further `order` times.
        derivatives.append(-2 * grid * derivatives[-1] - 2 * order * derivatives[-2])
    rows = [derivative / math.factorial(power) for power, derivative in enumerate(derivatives)]
    return np.array(rows[::-1], dtype)
