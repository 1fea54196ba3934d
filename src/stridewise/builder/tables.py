"""Telling the arrays that a formula made, such as filterbanks and anchors, from those that were learnt.

Learnt numbers are noisy, so each test here is one that noise practically never passes.
"""

import math
from collections.abc import Iterable

import numpy as np

from stridewise.builder.nodes import GraphNode
from stridewise.core.backend import Array
from stridewise.core.values import to_host

_SAMPLED_LINES = 48
_SHORTEST_CURVE = 12  # One line of noise in 200,000 has a single peak at this length.
_TOLERANCE = 1e-4  # Relative to the largest magnitude. Tables are often computed in float32.


def fixed_tables(variables: Iterable[GraphNode]) -> list[GraphNode]:
    return [node for node in variables if node.kind == "variable" and is_fixed_table(to_host(node.value))]


def is_fixed_table(array: Array) -> bool:
    if array.size == 1:
        return looks_chosen(float(array.item()), powers=(-1, 2, -2, -4))  # Attention scales q and k by d ** -0.25.
    sample = array.ravel()[:: array.size // 4096 | 1].astype(np.float64)
    if sample.any() and (_are_round(sample) and _are_round(array.astype(np.float64))):
        return True
    if (sample == sample[0]).all() and (array == sample[0]).all():
        return True
    for axis in (axis for axis, size in enumerate(array.shape) if size > 2):
        lines = _some_lines(array, axis)
        noise = _TOLERANCE * np.abs(lines).max()
        if noise and any(test(lines, noise) for test in (_are_symmetric, _have_one_peak, _are_sinusoids)):
            return True
    return False


def looks_chosen(number: float, powers: tuple[int, ...] = (-1, 2, -2)) -> bool:
    """Whether `number` has three digits, or is like 1/6, sqrt(2) or 1/sqrt(15)."""
    if not 1e-30 < abs(number) < 1e30 or math.isclose(number, float(f"{number:.3g}"), rel_tol=1e-7):
        return True
    results = (abs(number) ** power for power in powers)
    return any(result < 1025 and math.isclose(result, round(result), rel_tol=3e-7) for result in results)


def _are_round(values: Array) -> bool:
    """Sixteenths, such as anchors and strides, or three decimals, such as the mean colour of a data set."""
    return any(np.allclose(values * steps, np.rint(values * steps), rtol=2e-7, atol=0) for steps in (16, 1000))


def _some_lines(array: Array, axis: int) -> Array:
    moved = np.moveaxis(array, axis, -1)[None]
    count = array.size // array.shape[axis]
    chosen = np.linspace(0, count - 1, min(count, _SAMPLED_LINES)).astype(int)
    return moved[np.unravel_index(chosen, moved.shape[:-1])].astype(np.float64)


def _are_symmetric(lines: Array, noise: float) -> bool:
    """As blurs and windows are. A periodic window, and a Fourier basis under it, has one more cell in front."""
    parts = [np.abs(lines[:, first:]) for first in (0, 1) if lines.shape[1] - first > 2]
    return any(
        (np.abs(part - part[:, ::-1]) <= noise).all() and _enough(part[:, : part.shape[1] // 2], noise)
        for part in parts
    )


def _have_one_peak(lines: Array, noise: float) -> bool:
    """As mel filters, ramps and rotary frequencies have."""
    slopes = np.diff(lines)
    has_fallen = np.logical_or.accumulate(slopes < 0, axis=1)
    is_smooth = not (has_fallen & (slopes > 0)).any()
    return is_smooth and min(lines.shape[1], int(np.count_nonzero(slopes)) + 1) >= _SHORTEST_CURVE


def _are_sinusoids(lines: Array, noise: float) -> bool:
    """As position tables and cosine transforms are: the neighbours of a cell add up to a fixed multiple of it."""
    middle, sides = lines[:, 1:-1], lines[:, :-2] + lines[:, 2:]
    factors = (middle * sides).sum(1, keepdims=True) / np.maximum((middle**2).sum(1, keepdims=True), 1e-300)
    return lines.shape[1] >= _SHORTEST_CURVE and bool((np.abs(sides - factors * middle) <= 10 * noise).all())


def _enough(cells: Array, noise: float) -> bool:
    """Zeros agree with one another in any pruned layer, and one pair may agree by chance."""
    return int(np.count_nonzero(cells > 100 * noise)) > 1
