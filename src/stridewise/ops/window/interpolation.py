"""The weights that resample one axis: where each output falls in the input, and which cells it blends."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stridewise.core.facts import Reach

Floats: TypeAlias = NDArray[np.floating[Any]]


class Filter(NamedTuple):
    radius: float
    weigh: Callable[[Floats, float], Floats]  # Of the distance, and of Keys's coefficient.
    interpolates: bool = True  # Whether it gives a cell's own value at that cell.


def _keys(distance: Floats, a: float) -> Floats:
    inner = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
    outer = a * (distance - 1) * (distance - 2) ** 2
    return np.select([distance <= 1, distance < 2], [inner, outer])


def _mitchell(distance: Floats, _: float) -> Floats:
    """Mitchell and Netravali's cubic with B = C = 1/3."""
    inner, outer = ((21 * distance - 36) * distance**2 + 16), (2 - distance) ** 2 * (8 - 7 * distance)
    return np.select([distance < 1, distance < 2], [inner, outer]) / 18


def _lanczos(lobes: int) -> Filter:
    # At a whole distance the sine is only nearly 0, which would let a NaN through.
    return Filter(lobes, lambda d, _: np.sinc(d) * np.sinc(d / lobes) * (d < lobes) * ((d % 1 > 0) | (d == 0)))


FILTERS = {
    "linear": Filter(1, lambda distance, _: np.maximum(1 - distance, 0)),
    "cubic": Filter(2, _keys),
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
    "mitchell": Filter(2, _mitchell, interpolates=False),
    "gaussian": Filter(1.5, lambda distance, _: np.exp(-2 * distance**2) * (distance < 1.5), interpolates=False),
}

MODES = ("nearest", *FILTERS, "area")

# Where output o lies among n input cells. `width` is n * scale, which the output's size may round.
COORDINATES: dict[str, Callable[[Floats, int, float], Floats]] = {
    "half_pixel": lambda o, n, width: (o + 0.5) * n / width - 0.5,
    "half_pixel_symmetric": lambda o, n, width: (o + 0.5 + (width - len(o)) / 2) * n / width - 0.5,
    "half_pixel_or_first": lambda o, n, width: (o + 0.5) * n / width - 0.5 if len(o) > 1 else o,
    "half_pixel_unshifted": lambda o, n, width: (o + 0.5) * n / width,
    "align_corners": lambda o, n, width: o * (n - 1) / max(len(o) - 1, 1),
    "asymmetric": lambda o, n, width: o * n / width,
}

# Which cell "nearest" takes.
ROUNDINGS: dict[str, Callable[[Floats], Floats]] = {
    "half_down": lambda at: np.ceil(at - 0.5),
    "half_up": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}

# An overlap below this is the rounding of a box's end.
_LEAST_OVERLAP = 1e-9

# ONNX Runtime takes a place this near to midway between two cells for a tie.
_TIE_WIDTH = 1e-6


class Blend(NamedTuple):
    """A sparse matrix in rows of equal length: output o is the sum of weights[o] * x[cells[o]]."""

    cells: NDArray[np.intp]
    weights: Floats

    def transposed(self, size: int) -> "Blend":
        """The adjoint for an input of `size` cells. It gathers too, so that its sums have a fixed order."""
        outputs, taps = np.nonzero(self.weights)
        order = np.argsort(self.cells[outputs, taps], kind="stable")
        outputs, taps = outputs[order], taps[order]
        rows = self.cells[outputs, taps]
        slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
        shape = (size, slots.max(initial=0) + 1)
        adjoint = Blend(np.zeros(shape, np.intp), np.zeros(shape))
        adjoint.cells[rows, slots], adjoint.weights[rows, slots] = outputs, self.weights[outputs, taps]
        return adjoint


def interpolates(mode: str) -> bool:
    """Whether an axis whose outputs lie on its cells stays as it is."""
    return mode not in FILTERS or FILTERS[mode].interpolates


def reach(stride: int, factor: int, mode: str, coordinates: str, antialias: bool) -> Reach | None:
    """What an output reads, where `stride` cells give `factor` outputs. Aligned corners depend on the whole size."""
    if stride == factor:
        cells = 0 if interpolates(mode) else math.ceil(FILTERS[mode].radius) - 1
        return Reach(cells, cells)
    if coordinates == "align_corners":
        return None
    # In units of half a cell over `factor`: how far output 0 lies from cell 0, and where the weights have ended.
    shift = {"asymmetric": 0, "half_pixel_unshifted": stride}.get(coordinates, stride - factor)
    width = int(2 * FILTERS[mode].radius) if mode in FILTERS else 2
    radius = stride + factor if mode == "area" else width * (max(stride, factor) if antialias else factor)
    before = max((radius - shift - 1) // 2, factor - 1)  # An output past the end reads the last cell.
    return Reach(before, (radius + shift - 1) // 2, stride, factor)


def across(first: float, last: float, outputs: int, size: int) -> Floats:
    """Evenly spaced places between two shares of an axis of `size` cells. A single one lies midway."""
    return (np.linspace(first, last, outputs) if outputs > 1 else np.array([(first + last) / 2])) * (size - 1)


def as_float32_division(at: Floats, coordinates: str) -> Floats:
    """Places from a given scale, with the division by it rounded to float32, as in ONNX Runtime.

    A float32 scale of 1/3 is a little more than a third, so exact division would put output 1 just before cell 3.
    """
    shift = 0.0 if coordinates in ("asymmetric", "half_pixel_unshifted", "align_corners") else 0.5
    rounded = (at + shift).astype(np.float32).astype(np.float64) - shift
    midway = np.floor(rounded) + 0.5
    return np.where(np.abs(rounded - midway) <= _TIE_WIDTH, midway, rounded)


def nearest(at: Floats, size: int, rounding: str) -> Blend:
    cells = np.clip(ROUNDINGS[rounding](at), 0, size - 1).astype(np.intp)[:, None]
    return Blend(cells, np.ones(cells.shape))


def filtered(at: Floats, size: int, mode: str, cubic: float, stretch: float, exclude_outside: bool) -> Blend:
    """One of `FILTERS`, `stretch` times as wide as usual, or the "area" of a box of `stretch` cells.

    Taps past an end read the end cell, or are dropped.
    """
    reach = math.ceil((stretch + 1) / 2 if mode == "area" else FILTERS[mode].radius * stretch)
    cells = np.floor(at).astype(np.intp)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(cells - at[:, None])
    if mode == "area":
        weights = np.minimum((stretch + 1) / 2 - distance, min(stretch, 1))
        weights[weights < _LEAST_OVERLAP * min(stretch, 1)] = 0
    else:
        weights = FILTERS[mode].weigh(distance / stretch, cubic)
    if exclude_outside:
        weights[(cells < 0) | (cells >= size)] = 0
    totals = weights.sum(axis=1, keepdims=True)
    return Blend(np.clip(cells, 0, size - 1), weights / np.where(totals == 0, 1, totals))
