"""Separable resampling of any axes, its adjoint, and `upsample`."""

import math
from collections.abc import Sequence
from dataclasses import fields
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import PerAxis
from stridewise.core.backend import Array, Backend, FunctionKernel, Kernel, PoolProblem
from stridewise.core.dims import Shape, Size, known
from stridewise.core.dtypes import DType, accumulator, float_result
from stridewise.core.node import Value
from stridewise.core.op import Op, register
from stridewise.core.spec import Spec, spatial_axes
from stridewise.core.values import as_value
from stridewise.core.window import Bins
from stridewise.ops.window import interpolation
from stridewise.ops.window.interpolation import Blend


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

    axes: tuple[int, ...]
    size: Shape
    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "half_down"
    scale: tuple[float | tuple[Size, Size], ...] | None = None
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    region: tuple[tuple[float, float], ...] | None = None

    is_adjoint: ClassVar[bool] = False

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

    def prepare(self, backend: Backend, x: Spec) -> Kernel:
        y = self.infer(x)
        if 0 in x.shape or 0 in y.shape:
            return FunctionKernel(lambda _: backend.xp.zeros(y.shape, y.dtype))
        source, target = map(known, (y.shape, x.shape) if self.is_adjoint else (x.shape, y.shape))
        blends = {axis: self._blend(i, source[axis], target[axis]) for i, axis in enumerate(self.axes)}
        factors = {axis: _repeats(blend, source[axis]) for axis, blend in blends.items()}

        def urgency(axis: int) -> tuple[float, int]:
            # Shrinking first leaves less for the other axes to do. Inner axes are slow, and get the smaller array.
            ratio = int(y.shape[axis]) / int(x.shape[axis])
            return ratio, axis if ratio < 1 else -axis

        steps = [
            (axis, blends[axis].transposed(source[axis]) if self.is_adjoint else blends[axis])
            for axis in sorted(self.axes, key=urgency)
            if factors[axis] != 1
        ]
        if steps and (kernel := backend.resample(x, [(axis, *blend) for axis, blend in steps], y)):
            return kernel
        if steps and all(factors.values()):
            return _block_kernel(backend, source, target, y.dtype, self.is_adjoint)

        def run(array: Array) -> Array:
            result = array.astype(accumulator(y.dtype), order="C", copy=not steps)
            with np.errstate(all="ignore"):
                for axis, blend in steps:
                    result = _apply(backend.xp, blend, result, axis)
                return result.astype(y.dtype, copy=False)

        return FunctionKernel(run, table_bytes=sum(table.nbytes for blend in blends.values() for table in blend))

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
            return interpolation.nearest(np.arange(cells, dtype=np.float64), cells, "floor")  # In every convention.
        if self.region is None:
            at = interpolation.COORDINATES[self.coordinates](np.arange(outputs, dtype=np.float64), cells, width)
            if self.mode == "nearest" and self.scale is not None:
                at = interpolation.as_float32_division(at, self.coordinates)
        else:
            at = interpolation.across(*self.region[position], outputs, cells)
        if self.mode == "nearest":
            blend = interpolation.nearest(at, cells, self.rounding)
        else:
            cubic = self.cubic_coefficient if self.mode == "cubic" else None
            stretch = max(cells / width, 1) if self.antialias else 1
            blend = interpolation.filtered(at, cells, cubic, stretch, self.exclude_outside)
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
    """Enlarge each spatial axis by a whole factor: repeat cells, or blend them, "linear", at half-pixel centres."""
    image = as_value("upsample", "x", x)
    factors = arguments.per_axis("upsample", "factor", factor, arguments.spatial_rank("upsample", "x", image.shape))
    axes = spatial_axes(image.ndim, arguments.flag("upsample", "channels_last", channels_last))
    if any(image.shape[axis] == 0 for axis in axes):
        raise ValueError(f"upsample: x has shape {image.shape}, so the result would have a spatial size below 1")
    size = tuple(image.shape[axis] * times for axis, times in zip(axes, factors, strict=True))
    return Resample(axes, size, arguments.choice("upsample", "mode", mode, ("nearest", "linear")))(image, out=out)


def _repeats(blend: Blend, cells: int) -> int:
    """How many times the blend repeats each cell, or 0 if it does anything else."""
    factor, rest = divmod(len(blend.cells), cells)
    if rest:
        return 0
    own = blend.cells == (np.arange(len(blend.cells)) // factor)[:, None]
    return factor if np.all(own | (blend.weights == 0)) and np.all(blend.weights.sum(axis=1) == 1) else 0


def _block_kernel(backend: Backend, small: Sequence[int], large: Sequence[int], dtype: DType, sums: bool) -> Kernel:
    """Repeating cells is the gradient of summing blocks, and the device has fast kernels for both."""
    changed = [axis for axis, (n, m) in enumerate(zip(small, large, strict=True)) if n != m]
    start, stop = changed[0], changed[-1] + 1
    leading, trailing = math.prod(small[:start]), math.prod(small[stop:])
    axes = Bins(tuple(small[start:stop])).resolve(tuple(large[start:stop]))
    given, result = (large, small) if sums else (small, large)
    if trailing > 1:
        problem, shape = PoolProblem(leading, trailing, axes, True, dtype), (leading, *given[start:stop], trailing)
    else:
        problem, shape = PoolProblem(1, leading, axes, False, dtype), (1, leading, *given[start:stop])
    kernel = (backend.avg_pool if sums else backend.avg_pool_grad)(problem, 1.0)
    return FunctionKernel(lambda array: kernel(array.reshape(shape)).reshape(result), kernel.algorithm)


def _apply(xp: ModuleType, blend: Blend, x: Array, axis: int) -> Array:
    total: Any = None
    for cells, weights in zip(blend.cells.T, blend.weights.T, strict=True):
        term = xp.take(x, xp.asarray(cells), axis)
        if np.any(weights != 1):
            term *= xp.asarray(weights, x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
            # A cell of no weight must not pass on its NaN or inf.
            xp.moveaxis(term, axis, 0)[xp.asarray(np.flatnonzero(weights == 0))] = 0
        total = term if total is None else xp.add(total, term, out=total)
    return total
