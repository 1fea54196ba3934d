"""Convolution with one input channel in each group, in its three passes."""

import math
from types import ModuleType

from stridewise.backends.cuda.launch import BLOCK_THREADS, count_blocks, part_adder
from stridewise.backends.cuda.windows import Extent, Launcher
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dtypes import accumulator
from stridewise.ops.window.problems import ConvProblem, PoolProblem

# A weight gradient is dealt out to about this many blocks, which fill the largest cards,
WANTED_BLOCKS = 2048
# as long as each thread gets enough tiles to repay adding up the block, and so few that its sum does not drift.
LEAST_TILES, _MOST_TILES = 4, 256

_WARP = 32


def conv(xp: ModuleType, problem: ConvProblem, transposed: bool) -> Kernel:
    wide, taps = accumulator(problem.dtype), math.prod(problem.w_shape[1:])
    if transposed:
        launch, shape = _launcher(xp, "depthwise_input_grad", problem, problem.groups, "size"), problem.x_shape
    else:
        launch, shape = _launcher(xp, "depthwise", problem, problem.w_shape[0], "out"), problem.y_shape
    sizes = [launch.index.type(size) for size in (problem.y_channels, taps)]

    def run(given: Array, w: Array, bias: Array | None = None) -> Array:
        given, result = launch.operand(given), xp.empty(shape, wide)
        w = xp.ascontiguousarray(w.reshape(-1, taps).T if problem.channels_last else w, wide)
        offsets = None if bias is None else xp.ascontiguousarray(bias, wide)  # CuPy passes None as a null pointer.
        launch(launch.view(given), w, offsets, launch.view(result), *sizes)
        return result.astype(problem.dtype, copy=False)

    return FunctionKernel(run, "depthwise")


def conv_weight_grad(xp: ModuleType, problem: ConvProblem) -> Kernel:
    wide, (filters, *rest) = accumulator(problem.dtype), problem.w_shape
    launch, taps = _launcher(xp, "depthwise_weight_grad", problem, filters, "out"), math.prod(rest)
    lanes = _count_lanes(filters) if problem.channels_last else 1
    blocks, rows = count_blocks(filters, lanes) * (1 if launch.is_fixed else taps), BLOCK_THREADS // lanes
    parts = min(count_blocks(WANTED_BLOCKS, blocks), count_blocks(launch.tiles, rows * LEAST_TILES))
    if launch.is_fixed:
        parts = max(parts, count_blocks(launch.tiles, rows * _MOST_TILES))
    launch.blocks, add = blocks * parts, part_adder(xp, parts, problem.w_shape, wide)
    sizes = [launch.index.type(size) for size in (problem.y_channels, taps, parts, lanes)]

    def run(x: Array, dy: Array) -> Array:
        x, dy, partial = launch.operand(x), launch.operand(dy), xp.empty((parts * filters, *rest), wide)
        launch(launch.view(x), launch.view(dy), partial, *sizes)
        return add(partial).astype(problem.dtype, copy=False)

    return FunctionKernel(run, "depthwise")


def _count_lanes(filters: int) -> int:
    """The most threads side by side, up to a warp, of which at most a quarter find no filter."""
    lanes = _WARP
    while 4 * filters < 3 * lanes * count_blocks(filters, lanes):
        lanes //= 2
    return lanes


def _launcher(xp: ModuleType, name: str, problem: ConvProblem, channels: int, extent: Extent) -> Launcher:
    geometry = PoolProblem(problem.batch, channels, problem.axes, problem.channels_last, accumulator(problem.dtype))
    return Launcher(xp, "depthwise", name, geometry, extent, widest=problem.w_shape[0])
