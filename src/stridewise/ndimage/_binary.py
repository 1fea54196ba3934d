"""Binary morphology, and the structures for it. Any non-zero cell is true, and `brute_force` changes nothing."""

import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core.arguments import MAX_ARGUMENT
from stridewise.core.backend import Array
from stridewise.core.dims import shapes_differ
from stridewise.core.messages import quoted
from stridewise.core.node import Value
from stridewise.ndimage._arguments import Output, as_array, parse_axes, parse_output, per_axis, window_on_all_axes
from stridewise.ndimage._grey import turned_origins
from stridewise.ndimage._lazy import lazy_on_dask
from stridewise.ndimage._order import Sizes, as_footprint, filtered, origins_on_all_axes
from stridewise.ops.filters.order import BinaryFilter, footprint_code
from stridewise.ops.general import BOOL, OutOfRangeError


def generate_binary_structure(rank: int, connectivity: int) -> Array:
    """The cells of a 3 x ... x 3 box that differ from its centre on at most `connectivity` axes."""
    if rank < 1:
        return np.array(True)
    return np.count_nonzero(np.indices([3] * rank) != 1, axis=0) <= max(connectivity, 1)


def iterate_structure(structure: ArrayLike, iterations: int, origin: Sizes | None = None) -> Any:
    """The structure that does in one step what `structure` does in `iterations`, and with an `origin`, its origin."""
    cells = np.asarray(structure)
    if iterations < 2:
        return cells.copy()
    steps = iterations - 1
    margins = [(steps * (size // 2), steps * ((size - 1) // 2)) for size in cells.shape]
    grown = binary_dilation(np.pad(cells != 0, margins), cells, steps)
    if origin is None:
        return grown
    return grown, [iterations * shift for shift in per_axis("iterate_structure", "origin", origin, cells.ndim)]


@lazy_on_dask
def binary_erosion(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    mask: ArrayLike | None = None,
    output: Any = None,
    border_value: int = 0,
    origin: Sizes = 0,
    brute_force: bool = False,
    *,
    axes: Sizes | None = None,
) -> Value:
    """Keeps the cells whose window is all true, within `mask`. With `iterations` under 1, until nothing changes."""
    return _binary("binary_erosion", True, input, structure, iterations, mask, output, border_value, origin, axes)


@lazy_on_dask
def binary_dilation(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    mask: ArrayLike | None = None,
    output: Any = None,
    border_value: int = 0,
    origin: Sizes = 0,
    brute_force: bool = False,
    *,
    axes: Sizes | None = None,
) -> Value:
    """Lays `structure` on every true cell, within `mask`. With `iterations` under 1, until nothing changes."""
    return _binary("binary_dilation", False, input, structure, iterations, mask, output, border_value, origin, axes)


@lazy_on_dask
def binary_opening(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    output: Any = None,
    origin: Sizes = 0,
    mask: ArrayLike | None = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Sizes | None = None,
) -> Value:
    """All the erosions and then all the dilations, which removes objects that the structure does not fit."""
    eroded = _binary("binary_opening", True, input, structure, iterations, mask, None, border_value, origin, axes)
    return _binary("binary_opening", False, eroded, structure, iterations, mask, output, border_value, origin, axes)


@lazy_on_dask
def binary_closing(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    output: Any = None,
    origin: Sizes = 0,
    mask: ArrayLike | None = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Sizes | None = None,
) -> Value:
    """All the dilations and then all the erosions, which fills gaps that the structure does not fit."""
    dilated = _binary("binary_closing", False, input, structure, iterations, mask, None, border_value, origin, axes)
    return _binary("binary_closing", True, dilated, structure, iterations, mask, output, border_value, origin, axes)


@lazy_on_dask
def binary_propagation(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    output: Any = None,
    border_value: int = 0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
) -> Value:
    """The cells of `mask` that are connected to a true cell of `input`, and those cells themselves."""
    return _binary("binary_propagation", False, input, structure, 0, mask, output, border_value, origin, axes)


@lazy_on_dask
def binary_fill_holes(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    output: Any = None,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
) -> Value:
    """`input` with every false region made true that is not connected to the border."""
    name = "binary_fill_holes"
    x = _truths(name, "input", input)
    outside = _binary(name, False, np.zeros_like(x), structure, 0, np.logical_not(x), None, 1, origin, axes)
    return _delivered(name, np.logical_not(outside), output)


@lazy_on_dask
def binary_hit_or_miss(
    input: ArrayLike,
    structure1: ArrayLike | None = None,
    structure2: ArrayLike | None = None,
    output: Any = None,
    origin1: Sizes = 0,
    origin2: Sizes | None = None,
    *,
    axes: Sizes | None = None,
) -> Value:
    """Where every cell of `structure1` is true, and every cell of `structure2`, by default the others, is false."""
    name = "binary_hit_or_miss"
    x = _truths(name, "input", input)
    hits = _structure(name, structure1, len(parse_axes(name, axes, x.ndim)))
    misses, origin2 = ~hits if structure2 is None else structure2, origin1 if origin2 is None else origin2
    are_true = _binary(name, True, x, hits, 1, None, None, 0, origin1, axes)
    are_false = _binary(name, True, np.logical_not(x), misses, 1, None, None, 1, origin2, axes)
    return _delivered(name, np.logical_and(are_true, are_false), output)


def _truths(name: str, argument: str, value: Any) -> Value:
    array = as_array(name, argument, value)
    return array if array.dtype == BOOL else array != 0


def _structure(name: str, structure: Any, rank: int) -> Array:
    return generate_binary_structure(rank, 1) if structure is None else as_footprint(name, "structure", structure)


def _target(name: str, output: Any, x: Value) -> Output:
    """As in SciPy, the result is bool unless `output` is an array."""
    if not isinstance(output, np.ndarray):
        return Output(BOOL)
    if output.dtype.kind == "c":
        raise TypeError(f"{name}: output is complex, but must hold real numbers")
    return parse_output(name, output, x)


def _delivered(name: str, result: Value, output: Any) -> Value:
    """SciPy's `binary_fill_holes` and `binary_hit_or_miss` return nothing when they fill an array."""
    target = _target(name, output, result)
    delivered = target.deliver(result)
    return delivered if target.array is None else None


def _binary(
    name: str,
    erodes: bool,
    input: Any,
    structure: Any,
    iterations: Any,
    mask: Any,
    output: Any,
    border_value: Any,
    origin: Any,
    axes: Any,
) -> Value:
    if not isinstance(iterations, int | np.integer):
        raise TypeError(f"{name}: iterations must be an integer, but is {quoted(iterations)}")
    x = _truths(name, "input", input)
    axes = parse_axes(name, axes, x.ndim)
    given = _structure(name, structure, len(axes))
    cells = window_on_all_axes(name, "structure", given, axes, x.ndim)
    if not erodes:
        cells, origin = np.flip(cells), turned_origins(name, origin, given.shape)
    origins = origins_on_all_axes(name, origin, axes, x.ndim)
    before = tuple(size // 2 + operator.index(shift) for size, shift in zip(cells.shape, origins, strict=True))
    if not all(-size <= cell < size for cell, size in zip(before, cells.shape, strict=True)):
        raise OutOfRangeError(f"{name}: invalid origin; it lies outside a structure of shape {given.shape}")
    masks = [] if mask is None else [_truths(name, "mask", mask)]
    if masks and shapes_differ(masks[0].shape, x.shape):
        raise RuntimeError(f"{name}: mask has shape {masks[0].shape} and input {x.shape}, but they must agree")
    window = cells.shape, before, ("constant",) * x.ndim, footprint_code(cells), int(bool(border_value))
    op = BinaryFilter(*window, erodes, min(max(int(iterations), 0), MAX_ARGUMENT))
    return filtered(op, _target(name, output, x), x, *masks)
