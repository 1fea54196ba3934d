"""Minimum, maximum, median, rank and percentile filters."""

import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core.arguments import MAX_ARGUMENT, integer
from stridewise.core.backend import Array, array_package
from stridewise.core.dtypes import FLOAT64, DType, is_float, native_order
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.op import Op
from stridewise.ndimage._arguments import (
    Output,
    as_array,
    cells_before,
    on_all_axes,
    parse_axes,
    parse_axis,
    parse_mode,
    parse_modes,
    parse_output,
    per_axis,
    window_on_all_axes,
)
from stridewise.ndimage._lazy import lazy_on_dask
from stridewise.ops.array.casts import cast
from stridewise.ops.filters.order import ExtremeFilter, NonflatFilter, RankFilter, footprint_code

Sizes = int | Sequence[int]
Modes = str | Sequence[str]


class Shaped(NamedTuple):
    """A window on all the axes of an array, as the first fields of a `Neighbourhood`."""

    size: tuple[int, ...]
    before: tuple[int, ...]
    borders: tuple[str, ...]
    footprint: str = ""


@lazy_on_dask
def minimum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Value:
    """The minimum of each run of `size` cells along `axis`."""
    return _extreme_along("minimum_filter1d", True, input, size, axis, output, mode, cval, origin)


@lazy_on_dask
def maximum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Value:
    """The maximum of each run of `size` cells along `axis`."""
    return _extreme_along("maximum_filter1d", False, input, size, axis, output, mode, cval, origin)


@lazy_on_dask
def minimum_filter(
    input: ArrayLike,
    size: Sizes | None = None,
    footprint: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
) -> Value:
    """The minimum of a box of `size`, or of the true cells of `footprint`, round each cell. NaN wins."""
    warn_of_ignored_size("minimum_filter", size, footprint)
    return extreme("minimum_filter", True, input, size, footprint, None, output, mode, cval, origin, axes)


@lazy_on_dask
def maximum_filter(
    input: ArrayLike,
    size: Sizes | None = None,
    footprint: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
) -> Value:
    """The maximum of a box of `size`, or of the true cells of `footprint`, round each cell. NaN wins."""
    warn_of_ignored_size("maximum_filter", size, footprint)
    return extreme("maximum_filter", False, input, size, footprint, None, output, mode, cval, origin, axes)


@lazy_on_dask
def rank_filter(
    input: ArrayLike,
    rank: int,
    size: Sizes | None = None,
    footprint: ArrayLike | None = None,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
) -> Value:
    """The value at `rank` in each sorted window. A negative rank counts from the top, and NaN sorts last."""
    name = "rank_filter"
    place = integer(name, "rank", rank, least=-MAX_ARGUMENT)
    warn_of_ignored_size(name, size, footprint)
    return _ranked(name, lambda _: place, input, size, footprint, output, mode, cval, origin, axes)


@lazy_on_dask
def median_filter(
    input: ArrayLike,
    size: Sizes | None = None,
    footprint: ArrayLike | None = None,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
) -> Value:
    """The middle value of each sorted window, or the upper of the two middle ones."""
    warn_of_ignored_size("median_filter", size, footprint)
    return _ranked("median_filter", lambda cells: cells // 2, input, size, footprint, output, mode, cval, origin, axes)


@lazy_on_dask
def percentile_filter(
    input: ArrayLike,
    percentile: float,
    size: Sizes | None = None,
    footprint: ArrayLike | None = None,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
) -> Value:
    """The value that has `percentile` percent of each window below it. A negative one counts down from 100."""
    name = "percentile_filter"
    warn_of_ignored_size(name, size, footprint)
    if not -100 <= percentile <= 100:
        raise RuntimeError(f"{name}: invalid percentile {quoted(percentile)}; it must be from -100 to 100")
    percent = percentile + 100.0 if percentile < 0 else percentile

    def rank_among(cells: int) -> int:
        return min(int(float(cells) * percent / 100), cells - 1)

    return _ranked(name, rank_among, input, size, footprint, output, mode, cval, origin, axes)


def warn_of_ignored_size(name: str, size: Any, footprint: Any) -> None:
    if size is not None and footprint is not None:
        warnings.warn(f"ignoring size because footprint is set in {name}", UserWarning, stacklevel=4)


def as_footprint(name: str, argument: str, footprint: Any) -> Array:
    if isinstance(footprint, Node):
        raise TypeError(f"{name}: {argument} gives the window its shape, so it must be an array and not a node")
    if array_package(footprint) == "cupy":
        raise TypeError(f"{name} runs only on the CPU; move the arrays there with array.get()")
    return np.asarray(footprint, bool)


def origins_on_all_axes(name: str, origin: Any, axes: Sequence[int], ndim: int) -> list[Any]:
    """As in SciPy, when every axis is filtered a footprint's origins are in rising order, as its own axes are."""
    origins = per_axis(name, "origin", origin, len(axes))
    return origins if len(axes) == ndim else on_all_axes(origins, axes, ndim, 0)


def filtered(op: Op, output: Output, x: Value, *others: Value) -> Value:
    """The op's result, which has the type of `x`, written straight to the output if that has the same."""
    is_eager = not any(isinstance(value, Node) for value in (x, *others))
    if is_eager and output.dtype == native_order(x.dtype):
        return op(x, *others, out=output.array)
    return output.deliver(op(x, *others))


def extreme(
    name: str,
    minimum: bool,
    input: Any,
    size: Any,
    footprint: Any,
    structure: Any,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
) -> Value:
    """The minimum or the maximum over a box, a footprint, or a structure of heights."""
    if size is None and footprint is None and structure is None:
        raise RuntimeError(f"{name}: no footprint provided; pass size or footprint")
    cells = None if footprint is None else as_footprint(name, "footprint", footprint)
    if cells is not None and not cells.any():
        raise ValueError(f"{name}: an all-zero footprint is not supported")
    x = as_array(name, "input", input)
    target, axes = parse_output(name, output, x), parse_axes(name, axes, x.ndim)
    if structure is not None:
        return _nonflat(
            name, minimum, x, cells, as_array(name, "structure", structure), target, mode, cval, origin, axes
        )
    if cells is None or cells.all():
        return _box(name, minimum, x, size if cells is None else cells.shape, target, mode, cval, origin, axes)
    cells = window_on_all_axes(name, "footprint", cells, axes, x.ndim)
    window = _shaped(name, cells.shape, footprint_code(cells), mode, origin, axes)
    return filtered(ExtremeFilter(*window, _constant(window, cval, x.dtype), minimum), target, x)


def _extreme_along(
    name: str, minimum: bool, input: Any, size: Any, axis: Any, output: Any, mode: Any, cval: Any, origin: Any
) -> Value:
    x = as_array(name, "input", input)
    axes = (parse_axis(name, axis, x.ndim),)
    if operator.index(size) < 1:
        raise RuntimeError(f"{name}: incorrect filter size {size}; it must be at least 1")
    cells_before(name, size, origin)
    parse_mode(name, mode)
    return _box(name, minimum, x, size, parse_output(name, output, x), mode, cval, origin, axes)


def _box(
    name: str,
    minimum: bool,
    x: Value,
    size: Any,
    target: Output,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Sequence[int],
) -> Value:
    sizes = [integer(name, "size", max(int(entry), 1)) for entry in per_axis(name, "size", size, len(axes))]
    origins = per_axis(name, "origin", origin, len(axes))
    before = [cells_before(name, n, shift) if n > 1 else 0 for n, shift in zip(sizes, origins, strict=True)]
    window = Shaped(
        tuple(on_all_axes(sizes, axes, x.ndim, 1)),
        tuple(on_all_axes(before, axes, x.ndim, 0)),
        tuple(on_all_axes(parse_modes(name, mode, len(axes)), axes, x.ndim, "edge")),
    )
    # Over a box SciPy compares with cval itself, and only then converts the result.
    constant = _constant(window, cval, x.dtype, wraps=False)
    if "constant" in window.borders and target.dtype != native_order(x.dtype) and not _holds(x.dtype, cval):
        x, constant = cast(x, FLOAT64), _constant(window, cval, FLOAT64)
    return filtered(ExtremeFilter(*window, constant, minimum), target, x)


def _nonflat(
    name: str,
    minimum: bool,
    x: Value,
    cells: Array | None,
    structure: Value,
    target: Output,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Sequence[int],
) -> Value:
    heights = window_on_all_axes(name, "structure", structure, axes, x.ndim)
    if cells is not None and cells.shape != structure.shape:
        raise RuntimeError(
            f"{name}: footprint has shape {cells.shape} and structure {structure.shape}; they must agree"
        )
    if not is_float(x.dtype) and not isinstance(heights, Node) and not np.all(heights < math.inf):
        raise ValueError(f"{name}: structure holds inf or NaN, which cannot be added to {x.dtype}")
    window = _shaped(name, heights.shape, "" if cells is None else footprint_code(cells), mode, origin, axes)
    constant = _constant(window, cval, x.dtype)
    if not isinstance(heights, Node) and not heights.any():
        return filtered(ExtremeFilter(*window, constant, minimum), target, x)
    image = cast(x, np.dtype(np.uint8)) if x.dtype == bool else x  # SciPy sums bools as bytes.
    return filtered(NonflatFilter(*window, constant, minimum), target, image, heights)


def _ranked(
    name: str,
    rank_among: Any,
    input: Any,
    size: Any,
    footprint: Any,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
) -> Value:
    x = as_array(name, "input", input)
    axes = parse_axes(name, axes, x.ndim)
    if footprint is not None:
        cells = window_on_all_axes(name, "footprint", as_footprint(name, "footprint", footprint), axes, x.ndim)
        shape, code, count = cells.shape, footprint_code(cells), int(np.count_nonzero(cells))
    elif size is not None:
        sizes = [integer(name, "size", entry, least=0) for entry in per_axis(name, "size", size, len(axes))]
        shape, code, count = tuple(on_all_axes(sizes, sorted(axes), x.ndim, 1)), "", math.prod(sizes)
    else:
        raise RuntimeError(f"{name}: no footprint or filter size provided")
    rank = rank_among(count)
    if not -count <= rank < count:
        raise RuntimeError(f"{name}: rank not within filter footprint size: it is {rank}, among {count} cells")
    rank, target = rank % count, parse_output(name, output, x)
    if rank in (0, count - 1) and not code:
        modes = on_all_axes(per_axis(name, "mode", mode, len(axes)), axes, x.ndim, "nearest")
        origins = origins_on_all_axes(name, origin, axes, x.ndim)
        return _box(name, rank == 0, x, shape, target, modes, cval, origins, range(x.ndim))
    window = _shaped(name, shape, code, mode, origin, axes)
    constant = _constant(window, cval, x.dtype)
    op = ExtremeFilter(*window, constant, rank == 0) if rank in (0, count - 1) else RankFilter(*window, constant, rank)
    return filtered(op, target, x)


def _shaped(name: str, shape: tuple[int, ...], code: str, mode: Any, origin: Any, axes: Sequence[int]) -> Shaped:
    origins = origins_on_all_axes(name, origin, axes, len(shape))
    before = tuple(cells_before(name, size, shift) for size, shift in zip(shape, origins, strict=True))
    return Shaped(shape, before, (parse_mode(name, mode),) * len(shape), code)


def _holds(dtype: DType, cval: Any) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.array(float(cval)).astype(dtype).astype(FLOAT64) == float(cval))


def _constant(window: Shaped, cval: Any, dtype: DType, wraps: bool = True) -> int | float:
    """`cval` as a value of `dtype`. With `wraps`, one that is out of an integer's range wraps round as in a C cast."""
    if isinstance(cval, Node):
        raise TypeError("cval must be a number and not a node")
    number = float(cval)
    if "constant" not in window.borders:
        return 0
    if is_float(dtype):
        with np.errstate(over="ignore"):
            return math.nan if math.isnan(number) else float(np.array(number).astype(dtype))
    if math.isnan(number):
        raise ValueError(f"cval is NaN, which {dtype} cannot hold; convert the input to floats")
    least, most = (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    if wraps and abs(number) < 2**31:
        return int(np.array(int(number)).astype(dtype))
    return int(min(max(int(cval) if isinstance(cval, int | np.integer) else number, least), most))
