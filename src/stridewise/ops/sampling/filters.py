"""The filters that blend the cells round a point, as one polynomial for each tap."""

import functools
import math
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

# A tie goes to the upper cell in "nearest", and to the even one in "nearest_even". "cubic" is Keys's filter with the
# coefficient -0.75. A B-spline passes through the cells only after `SplineFilter`.
Filter: TypeAlias = Literal["nearest", "nearest_even", "linear", "cubic", "spline2", "spline3", "spline4", "spline5"]

# By order.
SPLINES: tuple[Filter, ...] = ("nearest", "linear", "spline2", "spline3", "spline4", "spline5")

_KEYS = ((-0.75, 1.5, -0.75, 0), (1.25, -2.25, 0, 1), (-1.25, 1.5, 0.75, 0), (0.75, -0.75, 0, 0))


def tap_count(name: Filter) -> int:
    return {"nearest_even": 1, "cubic": 4}.get(name) or SPLINES.index(name) + 1


@functools.cache
def polynomials(name: Filter, derivative: int = 0) -> NDArray[np.float64]:
    """A square table: for each tap, the coefficients of its weight, the highest power first.

    The variable is the point's distance from the cell below it, or with an odd number of taps, from the nearest cell.
    Tap `(taps - 1) // 2` reads that cell.
    """
    taps = tap_count(name)
    table = np.array(_KEYS if name == "cubic" else [_spline_piece(taps - 1, tap) for tap in range(taps)], np.float64)
    for _ in range(min(derivative, taps)):
        table = np.roll(table * np.arange(taps)[::-1], 1, axis=1)
    return table + 0.0  # No coefficient is -0.


def _spline_piece(order: int, tap: int) -> list[float]:
    """From the B-spline's sum of truncated powers. The knots that count are those at or before the tap's piece."""
    start = order - tap + (1 - order % 2) / 2  # Its powers are exact, so only the division rounds.
    return [
        math.comb(order, power)
        * sum(
            (-1) ** knot * math.comb(order + 1, knot) * (start - knot) ** (order - power)
            for knot in range(order - tap + 1)
        )
        / math.factorial(order)
        for power in range(order, -1, -1)
    ]
