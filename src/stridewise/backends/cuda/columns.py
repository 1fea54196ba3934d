"""im2col and col2im, as ops and as the steps of a convolution."""

import math
from collections.abc import Callable
from types import ModuleType

import numpy as np

from stridewise.backends.cuda.launch import Launcher, address_and_strides, struct
from stridewise.core.backend import Array, FunctionKernel, Kernel, PoolProblem
from stridewise.core.dtypes import accumulator
from stridewise.core.taps import columns_shape

# (x, columns) -> None. Both have the problem's dtype, and the columns are (N, C, flat tap, flat window).
Step = Callable[[Array, Array], None]


def gatherer(xp: ModuleType, problem: PoolProblem, fill: float = 0.0) -> Step:
    """Fills the columns from x."""
    launch, threads = Launcher(xp, "columns", "im2col", problem), math.prod(problem.y_shape)
    padding = problem.dtype.type(fill)
    return lambda x, columns: launch(threads, launch.view(x), struct(address_and_strides(columns)), padding)


def spreader(xp: ModuleType, problem: PoolProblem, add: bool) -> Step:
    """Writes the sums of the columns into x, or with `add`, adds them to it."""
    launch = Launcher(xp, "columns", "col2im", problem)
    return lambda x, columns: launch(x.size, struct(address_and_strides(columns)), launch.view(x), np.int64(add))


def im2col(xp: ModuleType, problem: PoolProblem, fill: float) -> Kernel:
    batch, channels, axes, last, dtype = problem
    shape = columns_shape(batch, channels, tuple(a.kernel for a in axes), tuple(a.out for a in axes), last)
    wide = accumulator(dtype)
    gather = gatherer(xp, problem._replace(dtype=wide), fill)

    def run(x: Array) -> Array:
        columns = xp.empty(shape, wide)
        gather(x.astype(wide, copy=False), _flattened(columns, problem))
        return columns.astype(dtype, copy=False)

    return FunctionKernel(run, "gather")


def col2im(xp: ModuleType, problem: PoolProblem) -> Kernel:
    wide = accumulator(problem.dtype)
    spread = spreader(xp, problem._replace(dtype=wide), add=False)

    def run(columns: Array) -> Array:
        x = xp.empty(problem.x_shape, wide)
        spread(x, _flattened(columns.astype(wide, copy=False), problem))
        return x.astype(problem.dtype, copy=False)

    return FunctionKernel(run, "gather")


def _flattened(columns: Array, problem: PoolProblem) -> Array:
    """im2col's result as (N, C, flat tap, flat window): a view, if it is contiguous."""
    batch, channels, axes, last, _ = problem
    taps, windows = math.prod(axis.kernel for axis in axes), math.prod(axis.out for axis in axes)
    flat = columns.reshape(columns_shape(batch, channels, (taps,), (windows,), last))
    return flat.transpose(0, 3, 2, 1) if last else flat
