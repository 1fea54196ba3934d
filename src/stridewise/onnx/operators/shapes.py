"""Operators that rearrange, cut, join and create arrays."""

import itertools
import math
from typing import Any

import numpy as np

from stridewise.builder.graph_builder import MAX_SIZE
from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import Dim, Shape, Size, ceil_div, differ, maximum, minimum, never_negative, product
from stridewise.core.dtypes import FLOAT32, FLOAT64, INT64, DType, is_float, is_half
from stridewise.core.node import Node, Value
from stridewise.onnx.errors import NeedsShapes
from stridewise.onnx.operators.registry import Ints, Site, Sizes, as_read, operator, several, single
from stridewise.onnx.symbolic import FALSE, Ratio, Symbolic
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import Arange, range_size
from stridewise.ops.array.gather import moving_slice
from stridewise.ops.array.pad import pad
from stridewise.ops.array.reshape import broadcast_to, expand_dims, filled_in, reshape, squeeze, tile, transpose
from stridewise.ops.array.slicing import concatenate, from_front, slice_axis, slice_spans, span
from stridewise.ops.general import as_sizes, broadcast_shapes, parse_axes, parse_axis
from stridewise.ops.window.blocks import depth_to_space, space_to_depth

# ONNX spells "to the end" as a limit of either integer type.
_INT32_LIMITS = (2**31 - 1, 1 - 2**31, -(2**31))


@operator("Identity")
def _identity(site: Site, x: Value) -> Value:
    return x


@operator("Shape", x="shape")
def _shape(site: Site, x: Value, *, start: int = 0, end: int | None = None) -> Array | Symbolic:
    return Symbolic.of_sizes(x.shape[start:end])


@operator("Size", x="shape")
def _size(site: Site, x: Value) -> Array | Symbolic:
    return Symbolic.of_sizes(product(x.shape))


@operator("Reshape", shape="size")
def _reshape(site: Site, x: Value, shape: Sizes, *, allowzero: int = 0) -> Value:
    return reshape(x, reshaped_sizes(x.shape, several(shape), allowzero))


def reshaped_sizes(shape: Shape, target: Sizes, allowzero: int) -> Shape:
    """In `target`, 0 keeps the axis's size and -1 takes what is left."""
    wanted = tuple(shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(target))
    sizes, total = filled_in(shape, wanted), product(shape)
    doubtful = [axis for axis, n in enumerate(wanted) if isinstance(n, Dim) and not (never_negative(n) or n in shape)]
    if not doubtful or product(sizes) == total:
        return sizes
    # A difference of unknown sizes may turn out to be either.
    entries = list(wanted)
    for axis in doubtful:
        if not allowzero and axis < len(shape):
            entries[axis] += shape[axis] * (1 - Ratio(entries[axis]).differs(FALSE).top)
    rest = total // product(maximum(n, 1) for n in entries)
    return tuple(
        rest if n == -1 else n + maximum(-n, 0) * (rest + 1) if axis in doubtful else n
        for axis, n in enumerate(entries)
    )


@operator("Flatten")
def _flatten(site: Site, x: Value, *, axis: int = 1) -> Value:
    cut = axis if axis == x.ndim else parse_axis("Flatten", axis, x.ndim)
    return reshape(x, (product(x.shape[:cut]), product(x.shape[cut:])))


@operator("Squeeze", axes="fixed")
def _squeeze(site: Site, x: Value, axes: Ints | None = None) -> Value:
    if axes not in (None, []):
        return squeeze(x, tuple(several(axes)))
    if any(isinstance(size, Dim) for size in x.shape):
        raise NeedsShapes(f"it drops every axis of size 1, and sizes in {x.shape} are unknown; fix them with shapes=")
    return squeeze(x)


@operator("Unsqueeze", axes="fixed")
def _unsqueeze(site: Site, x: Value, axes: Ints) -> Value:
    return expand_dims(x, axes)


@operator("Transpose")
def _transpose(site: Site, x: Value, *, perm: Ints | None = None) -> Value:
    return transpose(x, perm)


@operator("Expand", shape="size")
def _expand(site: Site, x: Value, shape: Sizes) -> Value:
    target = tuple(several(shape))
    sizes = list(broadcast_shapes("Expand", x.shape, target))
    for axis in range(-min(x.ndim, len(target)), 0):
        if sizes[axis] not in (x.shape[axis], target[axis]):  # It is their maximum, but 0 and 1 give 0.
            sizes[axis] = minimum(sizes[axis], x.shape[axis] * target[axis])
    return broadcast_to(x, sizes)


@operator("Tile", repeats="size")
@as_read
def _tile(site: Site, x: Value, repeats: Sizes) -> Value:
    return tile(x, repeats)


@operator("Concat")
def _concat(site: Site, *parts: Value, axis: int) -> Value:
    return concatenate(parts, axis)


@operator("Split", split="size")
def _split(site: Site, x: Value, split: Sizes | None = None, *, axis: int = 0, num_outputs: int = 0) -> Value:
    axis = parse_axis("Split", axis, x.ndim)
    if not split:
        count = num_outputs or site.outputs
        size = ceil_div(x.shape[axis], count)
        split = [*[size] * (count - 1), x.shape[axis] - size * (count - 1)]
    if differ(sum(split), x.shape[axis]):
        raise ValueError(f"parts of sizes {split} do not add up to axis {axis} of shape {x.shape}")
    cuts = zip(itertools.accumulate(split, initial=0), split, strict=False)
    return tuple(slice_axis(x, axis, *cut) for cut in cuts)


@operator("Slice", starts="size", ends="size", axes="fixed", steps="fixed")
def _slice(
    site: Site, x: Value, starts: Sizes, ends: Sizes, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    starts, ends = several(starts), several(ends)
    chosen = parse_axes("Slice", range(len(starts)) if axes in (None, []) else axes, x.ndim)
    spans, moving = [(0, length, 1) for length in x.shape], []
    for axis, start, end, step in zip(chosen, starts, ends, several(steps or [1] * len(starts)), strict=True):
        if isinstance(start, Node) or isinstance(end, Node):  # In a loop, so that its plans hold wherever it slices.
            moving.append((axis, start, end, step))
        else:
            spans[axis] = _span(start, end, step, x.shape[axis])
    x = slice_spans(x, spans)
    for cut in moving:
        x = moving_slice(x, *cut, is_clamped=True)
    return x


def _span(start: Size, end: Size, step: int, length: Size) -> Any:
    def is_open(bound: Size, direction: int) -> bool:
        # Left as numbers, open ends would stay in every later size.
        return isinstance(bound, int) and bound * direction > 0 and (abs(bound) > MAX_SIZE or bound in _INT32_LIMITS)

    first = None if is_open(start, -step) else start
    if step < 0 and first not in (None, -1) and not never_negative(start):
        first = maximum(from_front(start, length), 0)  # Where Python's slice would be empty, ONNX's starts at 0.
    return span(slice(first, None if is_open(end, step) else end, step), length)


@operator("Pad", pads="size", value="setting", axes="fixed")
def _pad(
    site: Site, x: Value, pads: Sizes, value: Any = None, axes: Ints | None = None, *, mode: str = "constant"
) -> Value:
    chosen = parse_axes("Pad", axes, x.ndim)
    if len(pads) != 2 * len(chosen):
        raise ValueError(f"pads needs two entries for each of {len(chosen)} axes, but is {pads}")
    given = dict(zip(chosen, zip(pads, pads[len(chosen) :], strict=False), strict=True))
    pairs = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    if arguments.choice("Pad", "mode", mode, ("constant", "reflect", "edge", "wrap")) != "constant":
        return _pad_with_copies(site, x, [pair[side] for side in (0, 1) for pair in pairs], mode=mode)
    if hasattr(value, "dtype"):
        known = site.constant(value)
        value = reshape(value, ()) if known is None else known.reshape(()) if known.size else None
    return _crop(pad(x, _widths(pairs), constant_values=value), pairs)


@as_read
def _pad_with_copies(site: Site, x: Value, pads: Sizes, *, mode: str) -> Value:
    pairs = list(zip(pads, pads[x.ndim :], strict=False))
    return pad(_crop(x, pairs), _widths(pairs), mode)


def _widths(pairs: list[tuple[Size, Size]]) -> list[tuple[Size, Size]]:
    return [(maximum(before, 0), maximum(after, 0)) for before, after in pairs]


def _crop(x: Value, pairs: list[tuple[Size, Size]]) -> Value:
    """Cut off what negative padding removes."""
    cuts = [(maximum(before, 0) - before, maximum(after, 0) - after) for before, after in pairs]
    return slice_spans(x, [(front, n - front - back, 1) for n, (front, back) in zip(x.shape, cuts, strict=True)])


@operator("DepthToSpace")
@as_read
def _depth_to_space(site: Site, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return depth_to_space(x, blocksize, mode=mode)


@operator("SpaceToDepth")
@as_read
def _space_to_depth(site: Site, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return space_to_depth(x, blocksize, mode=mode)


@operator("ConstantOfShape", shape="size")
def _constant_of_shape(site: Site, shape: Shape, *, value: Array = None) -> Value:
    return broadcast_to(site.lift(np.zeros((), FLOAT32) if value is None else value.reshape(())), shape)


@operator("Range", start="bound", limit="bound", delta="bound")
def _range(site: Site, start: Any, limit: Any, delta: Any, *, stash_type: int = 1) -> Value:
    start, limit, delta = map(single, (start, limit, delta))
    dtype = site.dtypes[0]
    if (
        any(isinstance(x, Node) for x in (start, limit, delta))
        or isinstance(delta, Dim | Ratio)
        or type(start) is Ratio
    ):
        return _computed_range(site, *(_as_node(site, x, dtype) for x in (start, limit, delta)))
    if delta == 0:
        raise ValueError("delta must be a number other than 0")
    if not is_float(dtype):
        return Arange(start, range_size(start, limit, delta), delta)(site.lift(np.zeros((), dtype)))
    if isinstance(limit, Ratio):
        count = ((limit - Ratio.of(start)).rounded(FLOAT64) / Ratio.of(delta)).rounded(FLOAT64).ceil().top
    else:
        count = math.ceil((limit - start) / delta)
    steps = Arange(0, maximum(count, 0))(site.lift(np.zeros((), INT64)))
    return cast(cast(steps, FLOAT64 if dtype == FLOAT64 else FLOAT32) * delta + start, dtype)


def _computed_range(site: Site, start: Value, limit: Value, delta: Value) -> Value:
    if is_float(start.dtype):
        count = np.ceil((cast(limit, FLOAT64) - start) / delta)
        is_valid = abs(count) < MAX_SIZE
    else:
        count, is_valid = -((cast(start, INT64) - limit) // np.where(delta == 0, 1, delta)), delta != 0
    what = "Range: its length, which needs finite bounds and a delta other than 0,"
    (size,) = as_sizes(cast(np.where(is_valid, np.maximum(count, 0), -1), INT64), what)
    return cast(Arange(0, size)(site.lift(np.zeros((), INT64))), start.dtype) * delta + start


def _as_node(site: Site, number: Any, dtype: DType) -> Value:
    dtype = FLOAT32 if is_half(dtype) else dtype
    if isinstance(number, Dim | Ratio):
        assert site.graph is not None
        return Symbolic(np.array(number if isinstance(number, Ratio) else Ratio(number)), dtype).record(site.graph)
    return reshape(cast(number, dtype), ()) if isinstance(number, Node) else site.lift(np.asarray(number, dtype))
