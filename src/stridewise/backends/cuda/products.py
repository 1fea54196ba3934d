"""Matrix products on cuBLAS, and dense and grouped convolution as products of bounded im2col tiles."""

import itertools
import math
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from stridewise.backends.cuda.columns import gatherer, spreader
from stridewise.core.backend import Array, ConvProblem, FunctionKernel, Kernel, PoolProblem
from stridewise.core.dtypes import DType, accumulator
from stridewise.core.taps import channels_first
from stridewise.core.window import Axis

# The most that a tile's columns take, unless one window alone needs more.
TILE_BYTES = 1 << 27

_MAX_BLAS_SIZE = 2**31 - 1  # CuPy hands sizes to cuBLAS as C ints, unchecked.


class Tile(NamedTuple):
    """Some images and a box of their windows, as a problem of its own."""

    problem: PoolProblem
    cells: tuple[slice, ...]  # The part of x that it reads, and
    windows: tuple[slice, ...]  # the part of y that it makes, both with channels first.


def matmul(xp: ModuleType, batch: int, rows: int, depth: int, columns: int, dtype: DType) -> Kernel:
    if (longest := max(batch, rows, depth, columns)) > _MAX_BLAS_SIZE:
        raise NotImplementedError(f"cuBLAS takes sizes up to {_MAX_BLAS_SIZE}, not {longest}")
    wide = accumulator(dtype)

    def multiply(a: Array, b: Array) -> Array:
        return _product(xp, a.astype(wide, copy=False), b.astype(wide, copy=False)).astype(dtype, copy=False)

    return FunctionKernel(multiply, "cublas")


def conv(xp: ModuleType, problem: ConvProblem) -> Kernel:
    wide, last = accumulator(problem.dtype), problem.channels_last
    steps = [(tile, gatherer(xp, tile.problem)) for tile in tiles(problem)]

    def run(x: Array, w: Array, bias: Array | None = None) -> Array:
        y, filters = xp.empty(problem.y_shape, problem.dtype), _filters(xp, w, problem)
        image, result = channels_first(xp, x.astype(wide, copy=False), last), channels_first(xp, y, last)
        for tile, gather in steps:
            columns = _new_columns(xp, tile, problem.groups)
            gather(image[tile.cells], _by_image(columns, tile))
            product = _product(xp, filters, columns)
            if bias is not None:
                product += bias.astype(wide, copy=False).reshape(problem.groups, -1, 1)
            target = result[tile.windows].swapaxes(0, 1)
            target[...] = product.reshape(target.shape)
            del columns, product  # The next tile takes their memory.
        return y

    return FunctionKernel(run, "im2col")


def conv_input_grad(xp: ModuleType, problem: ConvProblem) -> Kernel:
    wide, last = accumulator(problem.dtype), problem.channels_last
    steps = [(tile, spreader(xp, tile.problem, add=True)) for tile in tiles(problem)]

    def run(dy: Array, w: Array, bias: Array | None = None) -> Array:
        dx, filters = xp.zeros(problem.x_shape, wide), _filters(xp, w, problem).swapaxes(1, 2)
        image = channels_first(xp, dx, last)
        for tile, spread in steps:
            spread(image[tile.cells], _by_image(_product(xp, filters, _gradient(xp, dy, tile, problem)), tile))
        if bias is not None:
            image += bias.astype(wide, copy=False).reshape(-1, *(1,) * len(problem.axes))
        return dx.astype(problem.dtype, copy=False)

    return FunctionKernel(run, "im2col")


def conv_weight_grad(xp: ModuleType, problem: ConvProblem) -> Kernel:
    wide, shape = accumulator(problem.dtype), problem.w_shape
    steps = [(tile, gatherer(xp, tile.problem)) for tile in tiles(problem)]

    def run(x: Array, dy: Array) -> Array:
        image, dw = channels_first(xp, x.astype(wide, copy=False), problem.channels_last), xp.zeros(shape, wide)
        for tile, gather in steps:
            columns = _new_columns(xp, tile, problem.groups)
            gather(image[tile.cells], _by_image(columns, tile))
            dw += _product(xp, _gradient(xp, dy, tile, problem), columns.swapaxes(1, 2)).reshape(shape)
            del columns
        return dw.astype(problem.dtype, copy=False)

    return FunctionKernel(run, "im2col")


def tiles(problem: ConvProblem) -> Iterator[Tile]:
    """Tiles that hold each window once. Each takes whole rows before more rows, and whole images before more images."""
    wide, channels = accumulator(problem.dtype), problem.groups * problem.x_channels
    per_window = max(channels * math.prod(axis.kernel for axis in problem.axes), problem.w_shape[0])
    room = TILE_BYTES // (per_window * wide.itemsize)
    cuts: list[list[slice]] = []
    for length in reversed([problem.batch, *(axis.out for axis in problem.axes)]):
        step = min(max(room, 1), length)
        cuts.insert(0, [slice(start, min(start + step, length)) for start in range(0, length, step)])
        room //= length
    for images, *windows in itertools.product(*cuts):
        axes, cells = zip(*map(_part_of_axis, problem.axes, windows), strict=True)
        part = PoolProblem(images.stop - images.start, channels, axes, False, wide)
        yield Tile(part, (images, slice(None), *cells), (images, slice(None), *windows))


def _part_of_axis(axis: Axis, windows: slice) -> tuple[Axis, slice]:
    """The axis that has only these windows and the cells that they span, and those cells."""
    start = windows.start * axis.stride - axis.before
    stop = (windows.stop - 1) * axis.stride - axis.before + (axis.kernel - 1) * axis.dilation + 1
    low, high = (min(max(cell, 0), axis.size) for cell in (start, stop))
    part = axis._replace(size=high - low, out=windows.stop - windows.start, before=low - start, after=stop - high)
    return part, slice(low, high)


def _product(xp: ModuleType, a: Array, b: Array) -> Array:
    """A contiguous a @ b, for stacks of matrices."""
    # CuPy copies a stack of transposed matrices, but lets cuBLAS read a single one as it lies.
    return xp.matmul(a[0], b[0])[None] if len(a) == 1 else xp.matmul(a, b)


def _filters(xp: ModuleType, w: Array, problem: ConvProblem) -> Array:
    """(groups, filters of a group, channels of a group and taps)"""
    return xp.ascontiguousarray(w, accumulator(problem.dtype)).reshape(problem.groups, problem.y_channels, -1)


def _gradient(xp: ModuleType, dy: Array, tile: Tile, problem: ConvProblem) -> Array:
    """(groups, filters of a group, images and windows)"""
    part = channels_first(xp, dy, problem.channels_last)[tile.windows].swapaxes(0, 1)
    return xp.ascontiguousarray(part, tile.problem.dtype).reshape(problem.groups, problem.y_channels, -1)


def _new_columns(xp: ModuleType, tile: Tile, groups: int) -> Array:
    """(groups, channels of a group and taps, images and windows)"""
    batch, channels, axes, _, dtype = tile.problem
    taps, windows = math.prod(axis.kernel for axis in axes), math.prod(axis.out for axis in axes)
    return xp.empty((groups, channels // groups * taps, batch * windows), dtype)


def _by_image(columns: Array, tile: Tile) -> Array:
    """A view of contiguous columns as (N, C, flat tap, flat window)."""
    batch, channels, axes, _, _ = tile.problem
    return columns.reshape(channels, math.prod(axis.kernel for axis in axes), batch, -1).transpose(2, 0, 1, 3)
