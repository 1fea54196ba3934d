"""`grey_dilation`, `grey_erosion` and the max pooling of integers, on the kernels of the order filters."""

import math
from typing import Any

import numpy as np

from stridewise.backends.cpu.buffers import contiguous, empty
from stridewise.backends.cpu.lowerings import lowers
from stridewise.backends.cpu.lowerings.order import FilterKernel, flat_steps, native_problem, operand
from stridewise.backends.cpu.native import threads
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dtypes import FLOAT64, INT64, DType, accumulator, float_result, native_order
from stridewise.core.spec import Spec
from stridewise.ops.window.morphology import GreyDilation
from stridewise.ops.window.problems import PoolProblem

# The filters stage every cell that the windows span, padding too. Past this many for each real one, that is wasteful.
_MOST_SPANNED = 8


def integer_max_pool(problem: PoolProblem, lowest: int, index_dtype: DType | None) -> Kernel | None:
    if not _is_dense(problem) or (index_dtype is not None and problem.dtype.itemsize > 2):
        return None
    windows, count = _windows(problem, problem.dtype, b"", lowest), threads()
    kernel = FilterKernel(
        lambda x, y: windows.extreme(False, x, y, count), Spec(problem.y_shape, problem.dtype), "chords"
    )
    if index_dtype is None:
        return kernel

    def pool_and_find(x: Array) -> tuple[Array, Array]:
        y, cells = kernel(x), empty(problem.y_shape, INT64)
        windows.winners(False, None, -1, operand(x), y, cells, cells, _cell_steps(problem), True, count)
        return y, contiguous(cells, index_dtype)

    return FunctionKernel(pool_and_find, kernel.algorithm)


@lowers(GreyDilation)
def grey_morphology(op: GreyDilation, x: Spec, structure: Spec) -> Kernel | None:
    dtype = float_result(x.dtype, structure.dtype)
    wide, problem, count = accumulator(dtype), op.problem(x.shape, dtype), threads()
    if 0 in x.shape or not _is_dense(problem):
        return None
    padding = math.inf if op.erodes else -math.inf
    windows, channel_axis = _windows(problem, wide, b"", padding), x.ndim - 1 if op.channels_last else 1

    def run(image: Array, values: Array) -> Any:
        heights = contiguous(contiguous(values, wide), FLOAT64)
        if not (heights < math.inf).all():  # Staged padding plus such a height would be NaN.
            return op.compute(np, image, values)
        source = operand(image if native_order(image.dtype) == wide else contiguous(image, wide))
        y, footprint = empty(problem.y_shape, wide), heights[0] == 0
        if footprint.any() and (heights == np.where(footprint, 0, -math.inf)).all():
            flat = windows if footprint.all() else _windows(problem, wide, footprint.tobytes(), padding)
            flat.extreme(op.erodes, source, operand(y), count)
        else:
            windows.nonflat(op.erodes, heights, channel_axis, source, operand(y), count)
        if not op.indices:
            return contiguous(y, dtype)
        cells, taps = empty(problem.y_shape, INT64), empty(problem.y_shape, INT64)
        windows.winners(op.erodes, heights, channel_axis, source, y, taps, cells, _cell_steps(problem), True, count)
        return contiguous(y, dtype), cells, taps

    return FunctionKernel(run, "nonflat")


def _is_dense(problem: PoolProblem) -> bool:
    if not all(axis.kernel for axis in problem.axes):
        return False
    spanned = math.prod((axis.out - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1 for axis in problem.axes)
    return spanned <= _MOST_SPANNED * math.prod(max(axis.size, axis.out) for axis in problem.axes)


def _on_all_axes(problem: PoolProblem, batch: Any, channels: Any, space: list[Any]) -> list[Any]:
    return [batch, *space, channels] if problem.channels_last else [batch, channels, *space]


def _windows(problem: PoolProblem, dtype: DType, footprint: bytes, padding: float) -> Any:
    batch, channels = ((size, size, 1, 1, 1, 0, "constant") for size in (problem.batch, problem.channels))
    space = [(a.size, a.out, a.kernel, a.stride, a.dilation, a.before, "constant") for a in problem.axes]
    return native_problem(dtype, _on_all_axes(problem, batch, channels, space), footprint, padding)


def _cell_steps(problem: PoolProblem) -> list[int]:
    return _on_all_axes(problem, 0, 0, flat_steps([axis.size for axis in problem.axes]))
