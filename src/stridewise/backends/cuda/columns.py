"""im2col and col2im."""

import math
from types import ModuleType

from stridewise.backends.cuda.launch import struct
from stridewise.backends.cuda.windows import Launcher
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dtypes import accumulator
from stridewise.ops.window.problems import PoolProblem
from stridewise.ops.window.taps import columns_shape


def im2col(xp: ModuleType, problem: PoolProblem, fill: float) -> Kernel:
    batch, channels, axes, last, dtype = problem
    shape = columns_shape(batch, channels, tuple(a.kernel for a in axes), tuple(a.out for a in axes), last)
    wide = accumulator(dtype)
    launch, padding = Launcher(xp, "columns", "im2col", problem._replace(dtype=wide), "out"), wide.type(fill)

    def run(x: Array) -> Array:
        x, columns = launch.operand(x), xp.empty(shape, wide)
        launch(launch.view(x), _describe(_flattened(columns, problem)), padding)
        return columns.astype(dtype, copy=False)

    return FunctionKernel(run, "gather")


def col2im(xp: ModuleType, problem: PoolProblem) -> Kernel:
    wide = accumulator(problem.dtype)
    launch = Launcher(xp, "columns", "col2im", problem._replace(dtype=wide), "size")

    def run(columns: Array) -> Array:
        columns, x = _flattened(launch.operand(columns), problem), xp.empty(problem.x_shape, wide)
        launch(_describe(columns), launch.view(x))
        return x.astype(problem.dtype, copy=False)

    return FunctionKernel(run, "gather")


def _describe(columns: Array) -> Array:
    """The struct `Columns` of kernels/columns.cu."""
    return struct([columns.data.ptr, *(stride // columns.itemsize for stride in columns.strides)])


def _flattened(columns: Array, problem: PoolProblem) -> Array:
    """im2col's result as (N, C, flat tap, flat window): a view, if it is contiguous."""
    batch, channels, axes, last, _ = problem
    taps, windows = math.prod(axis.kernel for axis in axes), math.prod(axis.out for axis in axes)
    flat = columns.reshape(columns_shape(batch, channels, (taps,), (windows,), last))
    return flat.transpose(0, 3, 2, 1) if last else flat
