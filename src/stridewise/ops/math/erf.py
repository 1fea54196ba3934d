"""The error function, which NumPy lacks: a short Taylor series round the nearest point of a grid."""

import functools
import math
from types import ModuleType

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dtypes import FLOAT64, DType

_POINTS_PER_UNIT = 64
_SATURATION = 6  # From here on, erf rounds to 1 in float64.


def erf(xp: ModuleType, x: Array) -> Array:
    """erf of a float32 or float64 array, to two units in the last place."""
    scaled = xp.minimum(xp.abs(x), _SATURATION) * _POINTS_PER_UNIT
    nearest = xp.rint(xp.fmin(scaled, _SATURATION * _POINTS_PER_UNIT))  # NaN stays in the offset alone.
    offset, point = (scaled - nearest) / _POINTS_PER_UNIT, nearest.astype(xp.intp)
    highest, *others = xp.asarray(_coefficients(scaled.dtype))
    total = highest.take(point)
    for row in others:
        total *= offset
        total += row.take(point)
    return xp.copysign(total, x)


@functools.cache
def _coefficients(dtype: DType) -> Array:
    """A row for each power, highest first, with a column for each point."""
    grid = np.arange(_SATURATION * _POINTS_PER_UNIT + 1) / _POINTS_PER_UNIT
    derivatives = [np.array([math.erf(point) for point in grid]), 2 / math.sqrt(math.pi) * np.exp(-grid * grid)]
    for order in range(6 if dtype == FLOAT64 else 2):
        # Differentiating erf'' = -2 x erf' a further `order` times.
        derivatives.append(-2 * grid * derivatives[-1] - 2 * order * derivatives[-2])
    rows = [derivative / math.factorial(power) for power, derivative in enumerate(derivatives)]
    return np.array(rows[::-1], dtype)
