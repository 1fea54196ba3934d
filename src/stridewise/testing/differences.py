"""Finite differences that judge a gradient, and tell a kink from a mistake."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

# How many roundings, in units of the last place, a function's result is allowed to have gathered.
_ROUNDING = 16 * float(np.finfo(np.float64).eps)
_REFINEMENTS, _REFINEMENT = 6, 8


class Slope(NamedTuple):
    central: float
    gap: float  # The slope on the right less the slope on the left.
    noise: float  # What rounding alone may have added to either.


class Finding(NamedTuple):
    verdict: Literal["right", "kink", "wrong"]
    elements: NDArray[np.intp]  # Flat positions; several only where they are right.
    numeric: float


@dataclass
class Differences:
    """The slopes of sum(cotangent * function(x)) round one `x`. The function gives a flat vector."""

    function: Callable[[Floats], Floats]
    x: Floats
    y: Floats
    cotangent: Floats
    eps: float
    rtol: float
    atol: float

    def judge(self, gradient: Floats, elements: NDArray[np.intp], rng: np.random.Generator) -> Iterator[Finding]:
        """Try all `elements` in one random projection. Halve any group that fails, down to single elements."""
        groups = [elements] if len(elements) else []
        while groups:
            group = groups.pop()
            if len(group) == 1:
                yield self._judge_one(float(gradient.flat[group[0]]), group)
                continue
            direction = random_weights(rng, len(group))
            terms = gradient.flat[group] * direction
            slope = self._slope(group, direction, self.eps)
            # The tolerance is that of a typical single element, so a large group hides no more than a small one.
            agrees = self._agree(float(terms.sum()), slope, scale=float(np.sqrt(np.mean(terms**2))))
            if agrees and not self._is_kink(slope, self._slope(group, direction, self.eps / _REFINEMENT)):
                yield Finding("right", group, slope.central)
            else:
                groups += reversed(np.array_split(group, 2))

    def _judge_one(self, analytic: float, element: NDArray[np.intp]) -> Finding:
        step, one = self.eps, np.ones(1)
        coarse = self._slope(element, one, step)
        for _ in range(_REFINEMENTS):
            # A shorter step clears a nearby kink, strong curvature, and the edge of the function's domain.
            step /= _REFINEMENT
            fine = self._slope(element, one, step)
            if self._agree(coarse.central, fine) and self._is_kink(coarse, fine):
                return Finding("kink" if np.isfinite(analytic) else "wrong", element, coarse.central)
            if self._agree(analytic, fine) or self._agree(analytic, coarse):
                return Finding("right", element, fine.central)
            if self._agree(coarse.central, fine):
                return Finding("wrong", element, coarse.central)
            coarse = fine
        return Finding("kink", element, coarse.central)  # The slopes never settled: a jump, or a vertical tangent.

    def _is_kink(self, coarse: Slope, fine: Slope) -> bool:
        """Curvature's gap shrinks with the step; a kink's stays."""
        return abs(fine.gap) > max(abs(coarse.gap) / 2, self.atol + self.rtol * abs(fine.central) + 4 * fine.noise)

    def _agree(self, value: float, slope: Slope, scale: float | None = None) -> bool:
        tolerance = self.atol + self.rtol * (abs(value) if scale is None else scale) + slope.noise
        return bool(np.isfinite(tolerance) and abs(value - slope.central) <= tolerance)

    def _slope(self, elements: NDArray[np.intp], direction: Floats, step: float) -> Slope:
        start = self.x.flat[elements]
        step = max(step, 1e-11 * float(np.abs(start).max()))  # Or a large x would absorb it.
        counted = self.cotangent != 0
        changes: list[Any] = []
        for sign in (1, -1):
            moved = self.x.copy()
            moved.flat[elements] = start + sign * step * direction
            # Subtracting before summing keeps the outputs that did not move out of the rounding.
            changes.append((self.function(moved) - self.y)[counted] * self.cotangent[counted])
        up, down = changes
        moving = (self.y * self.cotangent)[counted][(up != 0) | (down != 0)]
        noise = _ROUNDING * float(np.linalg.norm(moving)) / step
        return Slope(float(np.sum(up - down)) / (2 * step), float(np.sum(up + down)) / step, noise)


def random_weights(rng: np.random.Generator, size: int) -> Floats:
    """Of either sign and never near zero, so that no element is overlooked."""
    return rng.uniform(0.5, 1.5, size) * rng.choice([-1.0, 1.0], size)
