"""Splines through an array's cells: their coefficients, and their values at points."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.dims import Shape, Size
from stridewise.core.dtypes import FLOAT32, FLOAT64, DType
from stridewise.core.node import Value
from stridewise.core.values import on_device_of
from stridewise.ndimage._arguments import Output, as_array, parse_axis, parse_mode, parse_output
from stridewise.ops.array.casts import cast
from stridewise.ops.array.complex_parts import Complex
from stridewise.ops.array.creation import full, positions
from stridewise.ops.array.pad import Pad
from stridewise.ops.array.reshape import moveaxis, reshape
from stridewise.ops.general import replaced
from stridewise.ops.math.elementwise import where
from stridewise.ops.sampling.filters import SPLINES
from stridewise.ops.sampling.points import Sample
from stridewise.ops.sampling.saturation import Saturate
from stridewise.ops.sampling.splines import SplineBorder, SplineFilter
from stridewise.ops.sampling.stencils import Beyond

# In SciPy's interpolation these two modes act on the coordinate. Their "grid-" forms extend the cells.
_ON_COORDINATES: dict[str, Beyond] = {"constant": "cut", "wrap": "overlap"}
_FILTER_BORDERS: dict[Beyond, SplineBorder] = {"symmetric": "symmetric", "edge": "symmetric", "wrap": "wrap"}

# The recursion has no start for an edge or a constant, so SciPy pads by so many cells first.
_MARGIN = 12

# From this length on, the error of SciPy's start for a symmetric line is below float64's rounding.
_LONG_LINE = 24

# A blend of ones may come out just below 1.
_NEARLY_ONE = 1 - 1e-9


class Spline(NamedTuple):
    """The arguments that every transform has. Coordinates are float64, whatever the array's type."""

    order: int
    beyond: Beyond
    cval: Any = 0.0
    prefilter: bool = True

    @classmethod
    def parse(cls, op: str, order: Any, mode: Any, cval: Any = 0.0, prefilter: Any = True, least: int = 0) -> "Spline":
        if not least <= operator.index(order) < len(SPLINES):
            raise RuntimeError(f"{op}: spline order not supported; it must be from {least} to 5, but is {order}")
        beyond: Any = parse_mode(op, mode)
        fill = complex(cval) if np.iscomplexobj(cval) else arguments.real(op, "cval", np.asarray(cval) + 0.0)
        return cls(operator.index(order), _ON_COORDINATES.get(mode, beyond), fill, bool(prefilter))

    @property
    def margin(self) -> int:
        """How far the coefficients reach before the first cell."""
        return _MARGIN if self.prefilter and self.order > 1 and self.beyond in ("edge", "constant") else 0

    def keeps_cells(self, size: Size) -> bool:
        """Whether reading an axis at its own cells gives them back."""
        is_short = self.beyond == "symmetric" and not (isinstance(size, int) and size >= _LONG_LINE)
        return self.order < 2 or (self.prefilter and not is_short)

    def filtered(self, x: Value, axes: Sequence[int]) -> Value:
        for axis in axes if self.order > 1 else ():
            x = SplineFilter(axis, self.order, _FILTER_BORDERS.get(self.beyond, "reflect"))(x)
        return x

    def coefficients(self, x: Value, axes: Sequence[int]) -> Value:
        if self.margin and axes:
            widths = tuple((self.margin * (axis in axes),) * 2 for axis in range(x.ndim))
            x = Pad(widths, self.beyond, self.cval if self.beyond == "constant" else 0)(x)
        return self.filtered(x, axes) if self.prefilter else x

    def sampled(self, coefficients: Value, axis: int, points: Value, out: Shape | None = None) -> Value:
        """The values along the axes from `axis` on, at coordinates, or with `out` where a matrix maps its indices."""
        op = Sample(
            axis + 1,
            (0,) * int(points.shape[0]),
            SPLINES[self.order],
            self.beyond,
            "cells" if out is None else "affine",
            out,
            self.cval if self.beyond in ("cut", "constant") else 0.0,
        )
        points = on_device_of(points, coefficients)
        y = op(reshape(coefficients, (1, *coefficients.shape)), reshape(points, (1, *points.shape)))
        return reshape(y, y.shape[1:])

    def at_points(self, x: Value, coordinates: Value) -> Value:
        if self.margin:
            coordinates = cast(coordinates, FLOAT64) + self.margin
        return self.sampled(self.coefficients(x, range(x.ndim)), 0, coordinates)

    def through_matrix(self, x: Value, axes: Sequence[int], matrix: Value, offset: Value, out: Shape) -> Value:
        """The rising `axes` are replaced by `out`. Unless they are neighbours, there must be as many of each."""
        run = list(range(axes[0], axes[0] + len(axes)))
        if list(axes) != run:
            return moveaxis(self.through_matrix(moveaxis(x, axes, run), run, matrix, offset, out), run, axes).copy()
        rows = np.concatenate([matrix, reshape(offset + self.margin, (len(axes), 1))], axis=1)
        return self.sampled(self.coefficients(x, axes), axes[0], rows, out)

    def along_axes(self, x: Value, lines: Sequence["Line"]) -> Value:
        """A map that treats each axis apart takes one pass for each."""
        lines = [line for line in lines if not line.is_identity(x) or not self.keeps_cells(x.shape[line.axis])]
        lines.sort(key=lambda line: line.urgency(x))
        if not lines:
            return x.copy()
        y, is_inside = self.coefficients(x, [line.axis for line in lines]), True
        # A later pass would blend the constant that an earlier one has put in, and round it.
        fills_last = self.beyond == "cut" and self.cval != 0 and len(lines) > 1
        plain = self._replace(cval=0.0)
        for line in lines:
            points = line.points(self.margin, x)
            y = (plain if fills_last else self).sampled(y, line.axis, *points)
            if fills_last:
                read = plain._replace(order=0).sampled(full((x.shape[line.axis],), 1.0, like=x), 0, *points)
                is_inside = is_inside & reshape(read != 0, replaced((1,) * x.ndim, line.axis, line.size))
        return where(is_inside, y, self.cval) if fills_last else y

    def run(self, transform: Callable[["Spline", Value], Value], x: Value, target: Output) -> Value:
        """`transform` of each real part of `x`, as `target` asks."""
        if target.dtype.kind == "c":
            parts = (x.real, np.real(self.cval)), (x.imag, np.imag(self.cval))
            dtype = _work_type(x.real.dtype, np.finfo(target.dtype).dtype)
            real, imaginary = (transform(self._replace(cval=float(c)), cast(part, dtype)) for part, c in parts)
            return target.deliver(Complex()(real, imaginary))
        if isinstance(self.cval, complex):
            raise TypeError(f"cval is {self.cval}, but the input is real")
        return target.deliver(transform(self, cast(x, _work_type(x.dtype, target.dtype))))

    def interpolate(self, transform: Callable[["Spline", Value], Value], x: Value, target: Output) -> Value:
        """As `run`, but integers are rounded and clipped."""
        if target.dtype.kind in "iu":
            return self.run(lambda spline, part: Saturate(target.dtype)(transform(spline, part)), x, target)
        if target.dtype.kind == "b":
            return self.run(lambda spline, part: abs(transform(spline, part)) >= _NEARLY_ONE, x, target)
        return self.run(transform, x, target)


class Line(NamedTuple):
    """Along `axis`, output o of `size` lies at `start + step * o`. With `is_centred`, that holds of cells' edges."""

    axis: int
    size: Size
    step: Value
    start: Value
    is_centred: bool = False

    def is_identity(self, x: Value) -> bool:
        is_known = isinstance(self.step, float) and isinstance(self.start, float)
        return is_known and (self.size, self.step, self.start) == (x.shape[self.axis], 1, 0)

    def urgency(self, x: Value) -> tuple[float, int]:
        """Shrinking first leaves less for the other axes to do. Inner axes are slow, and get the smaller array."""
        cells = x.shape[self.axis]
        ratio = self.size / max(cells, 1) if isinstance(self.size, int) and isinstance(cells, int) else 1
        return (ratio, self.axis) if ratio < 1 else (1, -self.axis)

    def points(self, margin: int, like: Value) -> tuple[Value, Shape | None]:
        if self.is_centred:  # Rounded in SciPy's order, which decides the ties.
            centres = positions(self.size, like) + 0.5
            return reshape(centres * self.step - 0.5 + margin, (1, self.size)), None
        return reshape(np.stack([self.step, self.start + margin]), (1, 2)), (self.size,)


def spline_filter1d(
    input: ArrayLike, order: int = 3, axis: int = -1, output: Any = np.float64, mode: str = "mirror"
) -> Value:
    """The coefficients of the B-spline of `order` that passes through the cells along one axis."""
    op = "spline_filter1d"
    spline, x = Spline.parse(op, order, mode), as_array(op, "input", input, allow_complex=True)
    return _filter(op, spline, x, [parse_axis(op, axis, x.ndim)] if order > 1 else [], output)


def spline_filter(input: ArrayLike, order: int = 3, output: Any = np.float64, mode: str = "mirror") -> Value:
    """The coefficients of the B-spline of `order` that passes through the cells."""
    op = "spline_filter"
    spline, x = Spline.parse(op, order, mode, least=2), as_array(op, "input", input, allow_complex=True)
    return _filter(op, spline, x, range(x.ndim), output)


def _filter(op: str, spline: Spline, x: Value, axes: Sequence[int], output: Any) -> Value:
    target = parse_output(op, output, x, is_complex=x.dtype.kind == "c")
    return spline.run(lambda spline, part: spline.filtered(part, axes) if axes else part.copy(), x, target)


@functools.cache
def _work_type(source: DType, target: DType) -> DType:
    is_narrow = all(dtype.itemsize <= (4 if dtype.kind == "f" else 2) for dtype in (source, target))
    return FLOAT32 if is_narrow and target.kind != "b" else FLOAT64
