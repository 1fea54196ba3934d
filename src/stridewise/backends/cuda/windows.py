"""Launching the kernels that walk over windows, with arguments as kernels/windows.cuh declares them."""

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal

import numpy as np

from stridewise.backends.cuda import launch
from stridewise.backends.cuda.launch import BLOCK_THREADS, count_blocks, index_type, raw_kernel, struct
from stridewise.backends.cuda.sources import Unit, compiled_rank, declare
from stridewise.core.backend import Array
from stridewise.core.dtypes import INT32, INT64, DType
from stridewise.core.window import Axis
from stridewise.ops.window.problems import PoolProblem

MAX_BLOCKS = 1 << 20  # Past this, each thread takes several tiles.

# A problem of this many cells and windows gets a kernel compiled for its window. A smaller one costs only its launch.
FIXED_FROM = 1 << 15
# Larger windows would be unrolled past the registers.
MAX_FIXED_TAPS = 128

# The results that a thread takes. Windows that overlap much have more to gain from sharing their reads.
SHORT_TILE, LONG_TILE = 4, 8
_LONG_OVERLAP = 2

_TILED_FILES = ("maximum", "pooling", "depthwise")
_ONE_CELL = Axis(1, 1, 1, 1, 1, 0, 0)

# Whether threads take windows or cells, by the field of `Axis` that counts them.
Extent = Literal["out", "size"]


class Launcher:
    """One kernel on one problem, whose dtype is the one that the kernel computes in.

    `widest` counts the channels of an operand that has more than the problem.
    """

    def __init__(
        self, xp: ModuleType, file: str, name: str, problem: PoolProblem, extent: Extent, widest: int = 0
    ) -> None:
        rank, self._xp, self._problem = compiled_rank(len(problem.axes)), xp, problem
        axes = (_ONE_CELL,) * (rank - len(problem.axes)) + problem.axes
        self.is_fixed = file in _TILED_FILES and _is_fixable(problem)
        tile_axis, self.tile = _choose_tile(axes, extent) if self.is_fixed else (0, 1)
        largest = _largest_index(problem._replace(channels=max(problem.channels, widest)))
        self.index = index_type(largest) if self.is_fixed else INT64
        unit = window_unit(file, rank, problem.dtype)
        if self.is_fixed:
            unit = window_unit(file, rank, problem.dtype, self.index, axes, tile_axis, self.tile)._replace(only=name)
        self._kernel, self._added_axes = raw_kernel(xp, unit, name), rank - len(problem.axes)

        extents = [getattr(axis, extent) for axis in axes]
        extents[tile_axis] = count_blocks(extents[tile_axis], self.tile)
        self.tiles = problem.batch * math.prod(extents)  # Of each channel.
        self.blocks = min(count_blocks(self.tiles * problem.channels, BLOCK_THREADS), MAX_BLOCKS)
        words = [problem.batch, problem.channels, int(problem.channels_last)]
        for axis in axes:
            words += (*axis, axis.dilation // math.gcd(axis.stride, axis.dilation))
        self._geometry = struct(words, self.index)

    def __call__(self, *arguments: Any) -> None:
        if self.blocks:
            self._kernel((self.blocks,), (BLOCK_THREADS,), (self._geometry, *arguments))

    def operand(self, array: Array, dtype: DType | None = None) -> Array:
        """`array` as the kernel can read it: in its dtype, and with offsets that fit its indices."""
        dtype = self._problem.dtype if dtype is None else dtype
        if self.index == INT32 and _reach(array.shape, array.strides) >= launch.NARROW_LIMIT * array.itemsize:
            return self._xp.ascontiguousarray(array, dtype)
        return array if array.dtype == dtype else array.astype(dtype)

    def view(self, array: Array, channels_last: bool | None = None, *more: int) -> Array:
        """A `View` of an array in the problem's layout, unless another is given. The caller keeps the array alive."""
        last = self._problem.channels_last if channels_last is None else channels_last
        tail, dtype = _pack_strides(array.strides, array.itemsize, last, self._added_axes, self.index, more)
        return np.frombuffer(array.data.ptr.to_bytes(8, "little") + tail, dtype)

    def indices(self, array: Array | None, like: Array) -> Array:
        return self.view(like, None, 0) if array is None else self.view(array, None, array.itemsize)


def _is_fixable(problem: PoolProblem) -> bool:
    return (
        math.prod(problem.x_shape) + math.prod(problem.y_shape) >= FIXED_FROM
        and len(problem.axes) == compiled_rank(len(problem.axes)) <= 4
        and 0 < math.prod(axis.kernel for axis in problem.axes) <= MAX_FIXED_TAPS
        and all(1 in (axis.stride, axis.dilation) for axis in problem.axes)
        and all(max(map(abs, axis[2:])) < 1 << 20 for axis in problem.axes)
    )


def _choose_tile(axes: Sequence[Axis], extent: Extent) -> tuple[int, int]:
    """The axis along which a thread takes several results, and how many. Lanes run along the last, so it comes last."""
    for number in (*range(len(axes) - 2, -1, -1), len(axes) - 1):
        axis = axes[number]
        length = LONG_TILE if axis.kernel - axis.stride >= _LONG_OVERLAP else SHORT_TILE
        if extent == "size":
            length = axis.stride * max(length // axis.stride, 1)
        if axis.dilation == 1 and length <= min(2 * getattr(axis, extent), LONG_TILE):
            return number, length
    return 0, 1


def _largest_index(problem: PoolProblem) -> int:
    """A bound on the offsets of contiguous arrays, with the padding and a depthwise convolution's weights."""
    spans = (
        max(axis.size + abs(axis.before) + abs(axis.after), axis.out * axis.stride) + axis.kernel * axis.dilation
        for axis in problem.axes
    )
    return problem.batch * problem.channels * math.prod(spans)


def window_unit(
    file: str,
    rank: int,
    dtype: DType,
    index: DType = INT64,
    axes: Sequence[Axis] = (),
    tile_axis: int = 0,
    tile: int = 1,
) -> Unit:
    """For the window of `axes`, whatever their sizes, or without them for any window."""
    rows = ", ".join(f"{{{axis.kernel}, {axis.stride}, {axis.dilation}, {axis.before}}}" for axis in axes)
    is_dilated = not axes or any(axis.dilation > 1 for axis in axes)
    constants = (
        "struct FixedAxis { int kernel, stride, dilation, before; };\n"
        f"[[maybe_unused]] constexpr FixedAxis kWindow[{rank}] = {{{rows}}};\n"
    ) + declare(kFixed=bool(axes), kIsDilated=is_dilated, kTileAxis=tile_axis, kTile=tile)
    return Unit(("windows.cuh", f"{file}.cu"), rank, dtype, index, constants)


@functools.lru_cache(1024)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return sum(size * abs(stride) for size, stride in zip(shape, strides, strict=True) if size > 1)


@functools.lru_cache(1024)
def _pack_strides(
    strides: tuple[int, ...], itemsize: int, channels_last: bool, added_axes: int, index: DType, more: tuple[int, ...]
) -> tuple[bytes, DType]:
    """What follows the address in a `View`, then `more` as 8-byte words; and the dtype of the whole."""
    image, *others = (stride // itemsize for stride in strides)
    channel = others.pop(-1 if channels_last else 0)
    # The stride of an axis of one element may be anything, and is never used.
    packed = np.array([image, channel, *[0] * added_axes, *others], INT64).astype(index).tobytes()
    packed += bytes(-len(packed) % 8) + np.array(more, INT64).tobytes()
    return packed, np.dtype(f"V{8 + len(packed)}")
