"""Kernels for pooling, its gradients, and scattering."""

import math
from types import ModuleType
from typing import Any

import numpy as np

from stridewise.backends.cuda.sources import UINT64
from stridewise.backends.cuda.windows import Extent, Launcher
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dtypes import INT32, INT64, DType, accumulator, is_float
from stridewise.core.window import Axis, Divisor
from stridewise.ops.window.problems import PoolProblem

# One thread sums a whole window. Windows of more cells than this are averaged an axis at a time, on more threads.
LARGE_WINDOW = 1024

_COUNTED = {"real": 1, "padded": 2}  # The enum `Counted` of kernels/pooling.cu.


def max_pool(xp: ModuleType, problem: PoolProblem, index_dtype: DType | None) -> Kernel:
    dtype, shape = problem.dtype, problem.y_shape
    compared = accumulator(dtype) if is_float(dtype) else UINT64 if dtype == UINT64 else INT64
    lowest = compared.type(-np.inf if is_float(dtype) else 0 if dtype.kind == "b" else np.iinfo(dtype).min)
    launch = Launcher(xp, "maximum", "max_pool", problem._replace(dtype=compared), "out")

    def pool(x: Array) -> Any:
        x, y = launch.operand(x), xp.empty(shape, compared)
        indices = None if index_dtype is None else xp.empty(shape, index_dtype)
        launch(launch.view(x), launch.view(y), launch.indices(indices, y), lowest)
        y = y.astype(dtype, copy=False)
        return y if indices is None else (y, indices)

    return FunctionKernel(pool, "gather")


def unpool_windows(xp: ModuleType, problem: PoolProblem, accumulate: bool) -> Kernel:
    """For indices that each lie in their own window."""
    wide, shape = accumulator(problem.dtype), problem.x_shape
    launch = Launcher(xp, "pooling", "max_pool_grad", problem._replace(dtype=wide), "size")

    def unpool(y: Array, indices: Array) -> Array:
        y, x = launch.operand(y), xp.empty(shape, wide)
        indices = launch.operand(indices, INT32 if indices.dtype == INT32 else INT64)
        launch(launch.view(y), launch.indices(indices, y), launch.view(x), np.bool_(accumulate))
        return x.astype(problem.dtype, copy=False)

    return FunctionKernel(unpool, "gather")


def unpool_anywhere(xp: ModuleType, problem: PoolProblem, accumulate: bool) -> Kernel:
    batch, channels, axes, last, dtype = problem
    flat = _flat_problem(
        batch, channels, math.prod(axis.size for axis in axes), math.prod(axis.out for axis in axes), last, dtype
    )
    scatter = _scatter(xp, flat, accumulate)

    def unpool(y: Array, indices: Array) -> Array:
        if indices.dtype == UINT64:
            indices = xp.minimum(indices, np.uint64(2**63 - 1))  # So that none turns into -1.
        positions = indices.astype(INT64, copy=False).reshape(flat.y_shape)
        positions = positions.swapaxes(1, 2) if last else positions
        return scatter(y.reshape(flat.y_shape), positions).reshape(problem.x_shape)

    return FunctionKernel(unpool, "sorted")


def scatter_add(xp: ModuleType, outer: int, count: int, size: int, inner: int, dtype: DType) -> Kernel:
    scatter = _scatter(xp, _flat_problem(outer, inner, size, count, True, dtype), accumulate=True)
    return FunctionKernel(lambda values, positions: scatter(values, positions[None, None]), "sorted")


def avg_pool(xp: ModuleType, problem: PoolProblem, divisor: Divisor, backward: bool) -> Kernel:
    if divisor == "kernel" or (isinstance(divisor, str) and all(_counts_all(axis, divisor) for axis in problem.axes)):
        divisor = float(math.prod(axis.kernel for axis in problem.axes))
    if backward:
        return _float_kernel(xp, "avg_pool_grad", problem, "size", *_divisor(divisor, problem.dtype))
    window_cells = math.prod(axis.kernel or axis.size // axis.out for axis in problem.axes)
    stages = _axis_by_axis(problem) if window_cells > LARGE_WINDOW else [problem]
    # A count of cells is a product over the axes, but a fixed divisor must be used only once.
    divisors = [divisor] + [divisor if isinstance(divisor, str) else 1.0] * (len(stages) - 1)
    kernels = [
        _float_kernel(xp, "avg_pool", stage, "out", *_divisor(own, stage.dtype))
        for stage, own in zip(stages, divisors, strict=True)
    ]

    def pool(x: Array) -> Array:
        for kernel in kernels:
            x = kernel(x)
        return x

    return FunctionKernel(pool, "gather" if len(kernels) == 1 else "separable")


def lp_pool(xp: ModuleType, problem: PoolProblem, p: float, backward: bool) -> Kernel:
    with np.errstate(over="ignore"):
        exponent = accumulator(problem.dtype).type(p)
    if backward:
        return _float_kernel(xp, "lp_pool_grad", problem, "size", exponent)
    return _float_kernel(xp, "lp_pool", problem, "out", exponent)


def _float_kernel(xp: ModuleType, name: str, problem: PoolProblem, extent: Extent, *scalars: Any) -> Kernel:
    """A kernel that takes a view of each input, a view of its result, and then `scalars`."""
    wide, shape = accumulator(problem.dtype), problem.y_shape if extent == "out" else problem.x_shape
    launch = Launcher(xp, "pooling", name, problem._replace(dtype=wide), extent)

    def run(*inputs: Array) -> Array:
        arrays = [*map(launch.operand, inputs), result := xp.empty(shape, wide)]
        launch(*map(launch.view, arrays), *scalars)
        return result.astype(problem.dtype, copy=False)

    return FunctionKernel(run, "gather")


def _counts_all(axis: Axis, divisor: str) -> bool:
    """Whether every tap of every window is counted."""
    low, high = (0, axis.size) if divisor == "real" else (-axis.before, axis.size + axis.after)
    last = (axis.out - 1) * axis.stride - axis.before + (axis.kernel - 1) * axis.dilation
    return axis.kernel > 0 and -axis.before >= low and last < high


def _divisor(divisor: Divisor, dtype: DType) -> tuple[Any, Any]:
    counted, constant = (_COUNTED[divisor], 1.0) if isinstance(divisor, str) else (0, divisor)
    return np.int32(counted), accumulator(dtype).type(constant)


def _axis_by_axis(problem: PoolProblem) -> list[PoolProblem]:
    """Poolings along one axis each, which one after another do what `problem` does."""

    def untouched(size: int) -> Axis:
        return Axis(size, size, 1, 1, 1, 0, 0)

    axes, stages = problem.axes, []
    for number, axis in enumerate(axes):
        done, later = (untouched(a.out) for a in axes[:number]), (untouched(a.size) for a in axes[number + 1 :])
        stages.append(problem._replace(axes=(*done, axis, *later), dtype=accumulator(problem.dtype)))
    return [*stages[:-1], stages[-1]._replace(dtype=problem.dtype)]


def _flat_problem(batch: int, channels: int, size: int, count: int, channels_last: bool, dtype: DType) -> PoolProblem:
    return PoolProblem(batch, channels, (Axis(size, count, 0, 1, 1, 0, 0),), channels_last, dtype)


def _scatter(xp: ModuleType, problem: PoolProblem, accumulate: bool) -> Kernel:
    """(values, positions) -> x. The positions broadcast to (N, C, count) in either layout."""
    wide, per_channel = accumulator(problem.dtype), (problem.batch, problem.channels, problem.axes[0].out)
    launch = Launcher(xp, "scatter", "scatter_sorted", problem._replace(dtype=wide), "size")

    def scatter(values: Array, positions: Array) -> Array:
        if values.size == 0:
            return xp.zeros(problem.x_shape, problem.dtype)
        order = xp.argsort(positions, axis=-1, kind="stable")
        ranking = [xp.broadcast_to(array, per_channel) for array in (xp.take_along_axis(positions, order, -1), order)]
        values, x = values.astype(wide, copy=False), xp.empty(problem.x_shape, wide)
        views = launch.view(values), *(launch.view(array, channels_last=False) for array in ranking), launch.view(x)
        launch(*views, np.bool_(accumulate), wide.type(np.nan))
        return x.astype(problem.dtype, copy=False)

    return FunctionKernel(scatter)
