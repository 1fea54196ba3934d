"""Separable resampling of any axes, its adjoint, and `upsample`."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import PerAxis
from stridewise.core.backend import Array
from stridewise.core.dims import Dim, Shape, Size, known
from stridewise.core.dtypes import float_result
from stridewise.core.facts import ALL_INPUTS, AxisMap, AxisRole, Reach, Valid
from stridewise.core.node import Value
from stridewise.core.op import Op, register
from stridewise.core.spec import Spec, spatial_axes
from stridewise.core.values import as_numeric
from stridewise.ops.array.complex_parts import by_parts
from stridewise.ops.window import interpolation
from stridewise.ops.window.interpolation import Blend

_FACTORS = Valid(
    f"have one factor from 1/{arguments.MAX_ARGUMENT} to {arguments.MAX_ARGUMENT} for each axis",
    lambda scale, op: scale is None or (len(scale) == len(op.axes) and all(map(_is_factor, scale))),
)
_PAIRS = Valid(
    "have one finite pair for each axis",
    lambda pairs, op: pairs is None or (len(pairs) == len(op.axes) and all(map(math.isfinite, sum(pairs, ())))),
)


@register("resample")
class Resample(Op):
    """x -> y, whose `axes` have `size`.

    `scale`, one per axis, places the outputs where it is not just the ratio of the sizes. One that depends on
    unknown sizes is a numerator and a denominator.
    `coordinates` and `rounding` name the conventions of `interpolation`. `antialias` widens the filter on an axis
    that shrinks. With `exclude_outside`, taps past an end are dropped, where otherwise they read the end cell.
    `region` gives, per axis, where the first and the last output lie, as shares of the way from the first cell
    to the last. It overrides `coordinates`, and an output that falls outside the input is 0.
    """

    axes: Annotated[tuple[int, ...], AxisRole(lambda axes, order: tuple(map(order.place, axes)))]
    size: Shape
    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "half_down"
    scale: Annotated[tuple[float | tuple[Size, Size], ...] | None, _FACTORS] = None
    cubic_coefficient: Annotated[float, Valid("be finite", lambda value, _: math.isfinite(value))] = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    region: Annotated[tuple[tuple[float, float], ...] | None, _PAIRS] = None

    is_adjoint: ClassVar[bool] = False

    linear_in = (ALL_INPUTS,)

    def infer(self, x: Spec) -> Spec:
        arguments.choice(self.name, "mode", self.mode, interpolation.MODES)
        arguments.choice(self.name, "coordinates", self.coordinates, list(interpolation.COORDINATES))
        arguments.choice(self.name, "rounding", self.rounding, list(interpolation.ROUNDINGS))
        if len(set(self.axes) & set(range(x.ndim))) != len(self.axes) or len(self.size) != len(self.axes):
            raise ValueError(f"{self.name}: cannot give axes {self.axes} of shape {x.shape} the sizes {self.size}")
        sizes = dict(zip(self.axes, self.size, strict=True))
        shape = tuple(sizes.get(axis, n) for axis, n in enumerate(x.shape))
        source, target = (shape, x.shape) if self.is_adjoint else (x.shape, shape)
        if any(source[axis] == 0 and target[axis] != 0 for axis in self.axes):
            raise ValueError(f"{self.name}: shape {source} is empty, so it cannot be resampled to {target}")
        return Spec(shape, float_result(x.dtype))

    def axis_map(self, x: Spec) -> AxisMap:
        reach: dict[int, Reach | None] = dict.fromkeys(self.axes)
        # The adjoint gathers at each end all that the taps past it have read.
        if self.region is None and not self.is_adjoint:
            for position, axis in enumerate(self.axes):
                ratio = _ratio(x.shape[axis], self.size[position])
                if ratio and (self.scale is None or self.scale[position] == ratio[1] / ratio[0]):
                    reach[axis] = interpolation.reach(*ratio, self.mode, self.coordinates, self.antialias)
        return self.aligned([x], reach)

    def resized(self, shape: Shape) -> "Resample":
        return replace(self, size=tuple(shape[axis] for axis in self.axes))

    def blends(self, x: Spec) -> list[tuple[int, Blend]]:
        """Each axis that changes, with its blend, in the order in which to apply them. Nothing may be empty."""
        y = self.infer(x)
        source, target = map(known, (y.shape, x.shape) if self.is_adjoint else (x.shape, y.shape))
        blends = {axis: self._blend(i, source[axis], target[axis]) for i, axis in enumerate(self.axes)}

        def urgency(axis: int) -> tuple[float, int]:
            # Shrinking first leaves less for the other axes to do. Inner axes are slow, and get the smaller array.
            ratio = int(y.shape[axis]) / int(x.shape[axis])
            return ratio, axis if ratio < 1 else -axis

        return [
            (axis, blends[axis].transposed(source[axis]) if self.is_adjoint else blends[axis])
            for axis in sorted(self.axes, key=urgency)
            if _repeats(blends[axis], source[axis]) != 1
        ]

    def only_repeats(self, source: Sequence[int], target: Sequence[int]) -> bool:
        """Whether resampling an array of shape `source` repeats each cell alike."""
        return all(_repeats(self._blend(i, source[a], target[a]), source[a]) for i, a in enumerate(self.axes))

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        attributes = {field.name: getattr(self, field.name) for field in fields(self)}
        attributes["size"] = tuple(x.shape[axis] for axis in self.axes)
        return [(Resample if self.is_adjoint else ResampleGrad)(**attributes)(dy)]

    def _blend(self, position: int, cells: int, outputs: int) -> Blend:
        scale = self.scale[position] if self.scale else None
        if isinstance(scale, tuple):
            scale = int(scale[0]) / int(scale[1])
        width = outputs if scale is None else cells * scale
        if cells == width == outputs and (self.region is None or self.region[position] == (0, 1)):
            at: interpolation.Floats = np.arange(cells, dtype=np.float64)  # In every convention.
            if interpolation.interpolates(self.mode):
                return interpolation.nearest(at, cells, "floor")
        elif self.region is None:
            at = interpolation.COORDINATES[self.coordinates](np.arange(outputs, dtype=np.float64), cells, width)
            if self.mode == "nearest" and self.scale is not None:
                at = interpolation.as_float32_division(at, self.coordinates)
        else:
            at = interpolation.across(*self.region[position], outputs, cells)
        if self.mode == "nearest":
            blend = interpolation.nearest(at, cells, self.rounding)
        else:
            stretch = cells / width if self.mode == "area" else max(cells / width, 1) if self.antialias else 1
            blend = interpolation.filtered(at, cells, self.mode, self.cubic_coefficient, stretch, self.exclude_outside)
        if self.region is not None:
            blend.weights[(at < 0) | (at > cells - 1)] = 0
        return blend


@register("resample_grad")
class ResampleGrad(Resample):
    """dy -> dx, whose `axes` have `size`: the adjoint of the `Resample` with the other attributes."""

    is_adjoint: ClassVar[bool] = True


def upsample(
    x: ArrayLike, factor: PerAxis, *, mode: str = "nearest", channels_last: bool = False, out: Array | None = None
) -> Value:
    """Enlarge each spatial axis by a whole factor.

    The mode "nearest" repeats cells, and "linear" interpolates with half-pixel centres. For other sizes, use
    `resize`.
    """
    image = as_numeric("upsample", "x", x)
    factors = arguments.per_axis("upsample", "factor", factor, arguments.spatial_rank("upsample", "x", image.shape))
    axes = spatial_axes(image.ndim, arguments.flag("upsample", "channels_last", channels_last))
    if any(image.shape[axis] == 0 for axis in axes):
        raise ValueError(f"upsample: x has shape {image.shape}, so the result would have a spatial size below 1")
    size = tuple(image.shape[axis] * times for axis, times in zip(axes, factors, strict=True))
    op = Resample(axes, size, arguments.choice("upsample", "mode", mode, ("nearest", "linear")))
    return by_parts(op, image, out=out)


def _is_factor(scale: float | tuple[Size, Size]) -> bool:
    most = arguments.MAX_ARGUMENT
    return isinstance(scale[0], Dim) if isinstance(scale, tuple) else 1 / most <= scale <= most


def _ratio(cells: Size, outputs: Size) -> tuple[int, int] | None:
    """The two in lowest terms, if they keep one ratio."""
    if 0 in (cells, outputs):
        return None
    if isinstance(cells, int) and isinstance(outputs, int):
        return cells // math.gcd(cells, outputs), outputs // math.gcd(cells, outputs)
    factor = outputs // cells
    return (1, factor) if isinstance(factor, int) and factor * cells == outputs else None


def _repeats(blend: Blend, cells: int) -> int:
    """How many times the blend repeats each cell, or 0 if it does anything else."""
    factor, rest = divmod(len(blend.cells), cells)
    if rest:
        return 0
    own = blend.cells == (np.arange(len(blend.cells)) // factor)[:, None]
    return factor if np.all(own | (blend.weights == 0)) and np.all(blend.weights.sum(axis=1) == 1) else 0
