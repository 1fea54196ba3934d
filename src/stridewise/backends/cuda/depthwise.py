"""Convolution with one input channel in each group, in its three passes."""

import math
from types import ModuleType

import numpy as np

from stridewise.backends.cuda.launch import Launcher
from stridewise.core.backend import Array, ConvProblem, FunctionKernel, Kernel, PoolProblem
from stridewise.core.dtypes import FLOAT64, accumulator

# A weight gradient is dealt out to about this many threads, which fill the largest cards,
_WANTED_THREADS = 1 << 19
# as long as each gets this many windows.
_LEAST_WINDOWS = 16


def conv(xp: ModuleType, problem: ConvProblem, transposed: bool) -> Kernel:
    wide, multiplier = accumulator(problem.dtype), np.int64(problem.y_channels)
    if transposed:
        launch, shape = _launcher(xp, "depthwise_input_grad", problem, problem.groups), problem.x_shape
    else:
        launch, shape = _launcher(xp, "depthwise", problem, problem.w_shape[0]), problem.y_shape

    def run(given: Array, w: Array, bias: Array | None = None) -> Array:
        given, w, result = given.astype(wide, copy=False), w.astype(wide, copy=False), xp.empty(shape, wide)
        offsets = None if bias is None else xp.ascontiguousarray(bias, wide)  # CuPy passes None as a null pointer.
        views = launch.view(given), launch.view(w, channels_last=False)
        launch(result.size, *views, offsets, launch.view(result), multiplier)
        return result.astype(problem.dtype, copy=False)

    return FunctionKernel(run, "depthwise")


def conv_weight_grad(xp: ModuleType, problem: ConvProblem) -> Kernel:
    wide, shape = accumulator(problem.dtype), problem.w_shape
    launch = _launcher(xp, "depthwise_weight_grad", problem, shape[0])
    weights, windows = math.prod(shape), problem.batch * math.prod(axis.out for axis in problem.axes)
    parts = max(min(_WANTED_THREADS // weights, windows // _LEAST_WINDOWS), 1)

    def run(x: Array, dy: Array) -> Array:
        x, dy, partial = x.astype(wide, copy=False), dy.astype(wide, copy=False), xp.empty((weights, parts), wide)
        launch(partial.size, launch.view(x), launch.view(dy), partial, np.int64(problem.y_channels), np.int64(parts))
        return xp.sum(partial, axis=1, dtype=FLOAT64).astype(problem.dtype, copy=False).reshape(shape)

    return FunctionKernel(run, "depthwise")


def _launcher(xp: ModuleType, name: str, problem: ConvProblem, channels: int) -> Launcher:
    geometry = PoolProblem(problem.batch, channels, problem.axes, problem.channels_last, accumulator(problem.dtype))
    return Launcher(xp, "depthwise", name, geometry)
