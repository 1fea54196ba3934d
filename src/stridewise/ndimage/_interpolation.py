"""Geometric transforms. Each output cell is a spline's value at a point of the input."""

import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.dims import Dim, Size, differ, maximum
from stridewise.core.dtypes import FLOAT64
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.ndimage._arguments import Output, as_array, parse_output, per_axis
from stridewise.ndimage._splines import Line, Spline
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import converted
from stridewise.ops.array.reshape import reshape
from stridewise.ops.general import parse_shape


def map_coordinates(
    input: ArrayLike,
    coordinates: ArrayLike,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Value:
    """The values at `coordinates`, which are (input.ndim, *shape)."""
    op = "map_coordinates"
    spline, x = Spline.parse(op, order, mode, cval, prefilter), _image(op, input)
    points = as_array(op, "coordinates", coordinates)
    if points.ndim < 2 or differ(points.shape[0], x.ndim):
        raise RuntimeError(
            f"{op}: invalid shape for coordinate array; it is {points.shape}, but must be ({x.ndim}, *shape)"
        )
    target = _target(op, output, x, points.shape[1:])
    return spline.interpolate(lambda spline, part: spline.at_points(part, points), x, target)


def affine_transform(
    input: ArrayLike,
    matrix: ArrayLike,
    offset: Any = 0.0,
    output_shape: Sequence[Size] | None = None,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Value:
    """Output cell o is the value at `matrix @ o + offset`. The matrix may be a diagonal, or hold the offset too."""
    op = "affine_transform"
    spline, x = Spline.parse(op, order, mode, cval, prefilter), _image(op, input)
    if output_shape is None:
        output_shape = output.shape if isinstance(output, np.ndarray) else x.shape
    if not (shape := parse_shape(op, "output_shape", output_shape)):
        raise RuntimeError(f"{op}: input and output rank must be > 0")
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ValueError(f"{op}: output_shape is {shape}, but no size can be negative")
    target = _target(op, output, x, shape)
    linear, offset = _split_matrix(op, cast(as_array(op, "matrix", matrix), FLOAT64), offset, x.ndim, len(shape))
    starts = _numbers(op, "offset", offset, x.ndim)
    if linear.ndim == 1:
        lines = list(map(Line, range(x.ndim), shape, _numbers(op, "matrix", linear, x.ndim), starts))
        return spline.interpolate(lambda spline, part: spline.along_axes(part, lines), x, target)
    return spline.interpolate(
        lambda spline, part: spline.through_matrix(part, range(x.ndim), linear, np.stack(starts), shape), x, target
    )


def shift(
    input: ArrayLike,
    shift: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Value:
    """Move the array by `shift` cells along each axis."""
    op = "shift"
    spline, x = Spline.parse(op, order, mode, cval, prefilter), _image(op, input)
    lines = [Line(axis, x.shape[axis], 1.0, -cells) for axis, cells in enumerate(_numbers(op, "shift", shift, x.ndim))]
    return spline.interpolate(lambda spline, part: spline.along_axes(part, lines), x, _target(op, output, x, x.shape))


def zoom(
    input: ArrayLike,
    zoom: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
    *,
    grid_mode: bool = False,
) -> Value:
    """Give each axis `round(n * zoom)` cells. The end cells' centres stay in place, or with `grid_mode` their edges."""
    op = "zoom"
    spline, x = Spline.parse(op, order, mode, cval, prefilter), _image(op, input)
    shape = tuple(map(_zoomed, x.shape, per_axis(op, "zoom", zoom, x.ndim)))
    if grid_mode and mode in ("constant", "wrap"):
        warnings.warn(
            f"It is recommended to use mode = grid-{mode} instead of {mode} when grid_mode is True.", stacklevel=2
        )

    def step(cells: Size, size: Size) -> Value:
        if cells == size:
            return 1.0
        ends = (cells, maximum(size, 1)) if grid_mode else (cells - 1, maximum(size - 1, 1))
        return operator.truediv(*(converted(op, n, FLOAT64, x) if isinstance(n, Dim) else n for n in ends))

    lines = [Line(axis, size, step(x.shape[axis], size), 0.0, bool(grid_mode)) for axis, size in enumerate(shape)]
    return spline.interpolate(lambda spline, part: spline.along_axes(part, lines), x, _target(op, output, x, shape))


def rotate(
    input: ArrayLike,
    angle: Any,
    axes: Sequence[int] = (1, 0),
    reshape: bool = True,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Value:
    """Turn the plane of two `axes` about its centre by `angle` degrees. With `reshape` the result holds all of it."""
    op = "rotate"
    spline, x = Spline.parse(op, order, mode, cval, prefilter), as_array(op, "input", input, allow_complex=True)
    plane, matrix = _plane(axes, x.ndim), _rotation(_number(op, "angle", angle))
    out = space = tuple(x.shape[axis] for axis in plane)
    if reshape:
        if isinstance(matrix, Node) or not all(isinstance(size, int) for size in space):
            raise TypeError(f"{op}: the result's shape needs a known angle and known sizes; pass reshape=False")
        corners = matrix @ (np.indices((2, 2)).reshape(2, 4) * np.array(space)[:, None])
        out = tuple(int(extent + 0.5) for extent in np.ptp(corners, axis=1))
    source, result = ((np.stack([converted(op, n, FLOAT64, x) for n in sizes]) - 1) / 2 for sizes in (space, out))
    offset = source - matrix @ result
    target = _target(op, output, x, [out[plane.index(axis)] if axis in plane else n for axis, n in enumerate(x.shape)])
    return spline.interpolate(lambda spline, part: spline.through_matrix(part, plane, matrix, offset, out), x, target)


def _image(op: str, input: Any) -> Value:
    x = as_array(op, "input", input, allow_complex=True)
    if x.ndim == 0:
        raise RuntimeError(f"{op}: input and output rank must be > 0")
    return x


def _target(op: str, output: Any, x: Value, shape: Sequence[Size]) -> Output:
    return parse_output(op, output, x, is_complex=x.dtype.kind == "c", shape=shape)


def _number(op: str, name: str, value: Any) -> Value:
    """A float, or a float64 node without axes."""
    number = as_array(op, name, value)
    if number.size != 1:
        raise RuntimeError(f"{op}: {name} must hold single numbers, but got shape {number.shape}")
    return reshape(cast(number, FLOAT64), ()) if isinstance(number, Node) else float(number.item())


def _numbers(op: str, name: str, value: Any, count: int) -> list[Value]:
    return [_number(op, name, entry) for entry in per_axis(op, name, value, count)]


def _split_matrix(op: str, matrix: Value, offset: Any, rank: int, out_rank: int) -> tuple[Value, Any]:
    """The linear part and the offset."""
    if matrix.shape in ((rank, rank + 1), (rank + 1, rank + 1)):
        bottom = [0] * rank + [1]
        if not isinstance(matrix, Node) and matrix[rank:].tolist() not in ([], [bottom]):
            raise ValueError(
                f"{op}: Expected homogeneous transformation matrix with shape {matrix.shape}, "
                f"but bottom row was not equal to {bottom}"
            )
        matrix, offset = matrix[:rank, :rank], matrix[:rank, rank]
    if matrix.shape != (rank, out_rank) and not (matrix.shape == (rank,) == (out_rank,)):
        raise RuntimeError(
            f"{op}: matrix has shape {matrix.shape}, but needs a row for each of the input's {rank} axes, "
            f"and a column for each of the output's {out_rank}"
        )
    return matrix, offset


def _zoomed(cells: Size, factor: Any) -> Size:
    if isinstance(factor, Node):
        raise TypeError("zoom: zoom decides the result's shape, so it cannot be a node; use affine_transform")
    if not 0 <= arguments.real("zoom", "zoom", factor) < math.inf:
        raise ValueError(f"zoom: zoom must be finite and not negative, but is {factor}")
    if isinstance(cells, int):
        return round(cells * factor)
    if factor % 1:
        raise TypeError(f"zoom: an axis of unknown size takes only a whole factor, not {factor}; use sw.resize")
    return cells * int(factor)


def _plane(axes: Any, ndim: int) -> list[int]:
    if ndim < 2:
        raise ValueError(f"rotate: input array should be at least 2D, but has {ndim} axes")
    given = list(axes)
    if len(given) != 2 or not all(float(axis).is_integer() and -ndim <= axis < ndim for axis in given):
        raise ValueError(f"rotate: axes must name two of the {ndim} axes, but is {quoted(axes)}")
    if len(plane := sorted({int(axis) % ndim for axis in given})) < 2:
        raise ValueError(f"rotate: axes names one axis twice: {quoted(axes)}")
    return plane


def _rotation(degrees: Value) -> Value:
    """Exact at each quarter turn, where a rounding would lose the cells on the border."""
    if not isinstance(degrees, Node) and not math.isfinite(degrees):
        raise ValueError(f"rotate: angle must be finite, but is {degrees}")
    quarters = np.floor(degrees / 90 + 0.5)
    rest = (degrees - 90 * quarters) * (math.pi / 180)
    turned_cos, turned_sin = (np.rint(part(quarters % 4 * (math.pi / 2))) for part in (np.cos, np.sin))
    cos = np.cos(rest) * turned_cos - np.sin(rest) * turned_sin
    sin = np.sin(rest) * turned_cos + np.cos(rest) * turned_sin
    return reshape(np.stack([cos, sin, -sin, cos]), (2, 2))
