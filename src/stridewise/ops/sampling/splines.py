"""The recursive filter that gives a B-spline's coefficients (Unser, Aldroubi and Eden, 1991)."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Annotated, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stridewise.core.backend import Array
from stridewise.core.dtypes import accumulator, float_result
from stridewise.core.facts import ALL_INPUTS, WholeAxis, between
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.ops.general import GeneralOp, check_axes
from stridewise.ops.sampling.filters import SPLINES, polynomials

SplineBorder: TypeAlias = Literal["reflect", "symmetric", "wrap"]
Start: TypeAlias = list[tuple[int, float]]

# A cell of less weight than this in a start is left out. It is far below float64's rounding.
_LEAST_WEIGHT = 1e-40


class Pole(NamedTuple):
    """c[i] = x[i] + z * c[i - 1], and then d[i] = z * (d[i + 1] - c[i]), times the gain that keeps a constant."""

    z: float
    causal: Start  # The cells of x that give the first c, with their weights.
    anticausal: Start  # Those of c that give the last d.


@register("spline_filter")
class SplineFilter(GeneralOp):
    """x -> the coefficients of the B-spline through its cells along `axis`, which `border` extends as numpy.pad does"""

    axis: WholeAxis
    order: Annotated[int, between(2, len(SPLINES) - 1)]
    border: SplineBorder = "reflect"
    is_adjoint: bool = False

    linear_in = (ALL_INPUTS,)
    flops_per_element = 5

    def infer(self, x: Spec) -> Spec:
        check_axes(self.name, [self.axis], x)
        return Spec(x.shape, float_result(x.dtype))

    def poles(self, size: int) -> list[Pole]:
        return [Pole(z, *_starts(z, size, self.border)) for z in _roots(self.order) if size > 1]

    def compute(self, xp: ModuleType, x: Array) -> Array:
        y = x.astype(accumulator(float_result(x.dtype)), order="C")
        lines, poles = xp.moveaxis(y, self.axis, 0), self.poles(x.shape[self.axis])
        for pole in poles[::-1] if self.is_adjoint else poles:
            (_recurse_adjoint if self.is_adjoint else _recurse)(lines, pole)
            lines *= (1 - pole.z) * (1 - 1 / pole.z)
        return y

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [replace(self, is_adjoint=not self.is_adjoint)(dy)]


@functools.cache
def _roots(order: int) -> list[float]:
    """Those inside the unit circle, of the polynomial whose coefficients are the spline's values at the cells."""
    return sorted(float(z) for z in np.roots(polynomials(SPLINES[order])[:, -1]).real if -1 < z < 0)


def _starts(z: float, size: int, border: SplineBorder) -> tuple[Start, Start]:
    """Each recursion starts as if it had run over the endless extension of the line."""
    period = {"reflect": 2 * size - 2, "symmetric": 2 * size, "wrap": size}[border]
    steps = np.arange(min(period, math.ceil(math.log(_LEAST_WEIGHT, -z))))
    powers, last = z**steps / (1 - z**period), size - 1
    if border == "wrap":
        return _start(-steps % size, powers), _start((steps - 1) % size, -z * powers)
    if border == "reflect":
        return _start(np.minimum(steps, period - steps), powers), [
            (last, z / (z * z - 1)),
            (last - 1, z * z / (z * z - 1)),
        ]
    return [(0, 1.0), *_start(np.minimum(steps, period - 1 - steps), z * powers)], [(last, z / (z - 1))]


def _start(cells: NDArray[np.int64], weights: NDArray[np.float64]) -> Start:
    return list(zip(cells.tolist(), weights.tolist(), strict=True))


def _recurse(c: Array, pole: Pole) -> None:
    c[0] = sum(weight * c[cell] for cell, weight in pole.causal)
    for i in range(1, len(c)):
        c[i] += pole.z * c[i - 1]
    c[-1] = sum(weight * c[cell] for cell, weight in pole.anticausal)
    for i in reversed(range(len(c) - 1)):
        c[i] = pole.z * (c[i + 1] - c[i])


def _recurse_adjoint(c: Array, pole: Pole) -> None:
    def spread(source: int, start: Start) -> None:
        value, c[source] = c[source].copy(), 0
        for cell, weight in start:
            c[cell] += weight * value

    for i in range(len(c) - 1):
        c[i + 1] += pole.z * c[i]
        c[i] *= -pole.z
    spread(-1, pole.anticausal)
    for i in reversed(range(len(c) - 1)):
        c[i] += pole.z * c[i + 1]
    spread(0, pole.causal)
