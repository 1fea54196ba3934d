"""Kernels for pooling and its gradients."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.backends.cpu.buffers import DeferredKernel, NativeKernel, element
from stridewise.backends.cpu.deferred import Deferred
from stridewise.backends.cpu.lowerings import lowers, lowers_any_size
from stridewise.backends.cpu.lowerings.morphology import integer_max_pool
from stridewise.backends.cpu.lowerings.quantized import greatest_codes, window_cells
from stridewise.backends.cpu.lowerings.reductions import reduce
from stridewise.backends.cpu.native import native, options
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dims import known
from stridewise.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, accumulator, is_float
from stridewise.core.op import as_tuple
from stridewise.core.settings import current_settings
from stridewise.core.spec import Spec, spatial_axes
from stridewise.core.window import Bins
from stridewise.ops.math.reduce import Reduce
from stridewise.ops.quantized.codes import BYTES
from stridewise.ops.window.avg_pool import AvgPool, AvgPoolGrad
from stridewise.ops.window.lp_pool import LpPool, LpPoolGrad
from stridewise.ops.window.max_pool import MaxPool
from stridewise.ops.window.problems import PoolProblem
from stridewise.ops.window.unpool import Unpool

_SIGN_BIT = np.uint64(1 << 63)


@lowers(MaxPool)
def max_pool(op: MaxPool, x: Spec) -> Kernel:
    problem, index_dtype = op.problem(x.shape, x.dtype), as_tuple(op.infer(x))[1].dtype if op.indices else None
    dtype, shape = problem.dtype, problem.y_shape
    lowest = -np.inf if is_float(dtype) else 0 if dtype.kind == "b" else np.iinfo(dtype).min
    if 0 in problem.x_shape:
        if index_dtype is None:
            return FunctionKernel(lambda _: np.full(shape, lowest, dtype))
        return FunctionKernel(lambda _: (np.full(shape, lowest, dtype), np.full(shape, -1, index_dtype)))
    if dtype in BYTES and op.channels_last and not op.indices and all(axis.kernel for axis in problem.axes):
        tables = dict(enumerate(map(window_cells, problem.axes), 1))
        if all(table is not None for table in tables.values()):
            return greatest_codes(x, Spec(shape, dtype), tables)
    if not is_float(dtype) and (direct := integer_max_pool(problem, int(lowest), index_dtype)):
        return direct

    # Other integers are compared as floats that hold them exactly. Indices are as wide as those floats.
    compared = FLOAT32 if dtype == FLOAT32 or dtype.itemsize <= 2 else FLOAT64 if dtype.itemsize == 4 else dtype
    if compared == FLOAT32 and index_dtype is not None and math.prod(axis.size for axis in problem.axes) >= 2**31:
        compared = FLOAT64
    compared = INT64 if compared.kind == "u" else compared
    results, computed = [Spec(shape, dtype if is_float(dtype) else compared)], [compared]
    if index_dtype is not None:
        results.append(Spec(shape, index_dtype))
        computed.append(INT32 if compared == FLOAT32 else INT64)
    plan = native.plan_max_pool(_native_problem(problem, compared), index_dtype is not None, options())
    kernel = NativeKernel(plan, [compared], results, computed)
    if is_float(dtype) or dtype == INT64:
        return kernel

    def pool_integers(x: Array) -> Any:
        # Flipping the top bit orders unsigned numbers as signed ones.
        found = kernel((x ^ _SIGN_BIT).view(INT64) if compared == INT64 else x)
        y, *indices = found if index_dtype is not None else (found,)
        y = y.view(dtype) ^ _SIGN_BIT if compared == INT64 else np.maximum(y, lowest).astype(dtype)
        return (y, *indices) if indices else y

    return FunctionKernel(pool_integers, kernel.algorithm)


@lowers(Unpool)
def unpool(op: Unpool, y: Spec, indices: Spec) -> Kernel:
    x = op.infer(y, indices)
    if 0 in (*x.shape, *y.shape):
        return _zeros(known(x.shape), x.dtype)
    problem, accumulate, from_window = op.problem(y), op.repeats == "add", op.window is not None
    dtype, cells = accumulator(problem.dtype), math.prod(axis.size for axis in problem.axes)
    # The type of the indices that a forward pass saves, so that they need no copy.
    index_dtype = INT32 if cells < 2**31 and dtype == FLOAT32 and from_window else INT64
    plan = native.plan_unpool(_native_problem(problem, dtype), element(index_dtype), accumulate, from_window, options())
    kernel = NativeKernel(plan, [dtype, index_dtype], [Spec(problem.x_shape, problem.dtype)], [dtype])
    if from_window:
        return kernel

    def check_then_unpool(y: Array, indices: Array) -> Array:
        least, most = int(indices.min()), int(indices.max())
        if least < -1 or most >= cells:
            raise ValueError(
                f"max_unpool: indices holds {least if least < -1 else most}, but size "
                f"{tuple(axis.size for axis in problem.axes)} has positions 0 to {cells - 1}; "
                "pass the spatial shape of the array that was pooled"
            )
        return kernel(y, indices)

    return FunctionKernel(check_then_unpool, kernel.algorithm)


@lowers_any_size(AvgPool)
def avg_pool(op: AvgPool, inputs: Sequence[Spec], results: Sequence[Spec]) -> DeferredKernel | Deferred:
    """A global pool is a mean, since threads can share the sum of one image, where they could not share one window."""
    space = op.space(inputs[0].shape)
    if isinstance(op.window, Bins):
        is_whole = set(op.window.count) == {1}
    else:
        is_whole = op.window.kernel == op.window.span == space and set(op.window.pads(space)) == {(0, 0)}
        is_whole = is_whole and set(op.space(results[0].shape)) == {1}
    is_mean = is_whole and op.channels_last and isinstance(op.divisor, str) and not current_settings().algorithm
    mean = reduce(Reduce("mean", spatial_axes(inputs[0].ndim, True)), inputs, results) if is_mean else None
    return mean or Deferred(window_averages, op, *inputs)


@lowers(AvgPoolGrad)
def window_averages(op: AvgPool | AvgPoolGrad, given: Spec) -> Kernel:
    result, divisor, backward = op.infer(given), op.divisor, isinstance(op, AvgPoolGrad)
    problem = op.problem((result if backward else given).shape, result.dtype)
    counted, constant = native.Counted.none, divisor
    if divisor == "kernel":
        constant = math.prod(axis.kernel for axis in problem.axes)
    elif isinstance(divisor, str):
        counted, constant = native.Counted.input if divisor == "real" else native.Counted.input_and_padding, 1
    return _float_kernel(problem, backward, native.plan_avg_pool, counted, float(constant))


@lowers(LpPool, LpPoolGrad)
def lp_pool(op: LpPool | LpPoolGrad, *inputs: Spec) -> Kernel:
    problem = op.problem(inputs[-1].shape, op.infer(*inputs).dtype)
    return _float_kernel(problem, isinstance(op, LpPoolGrad), native.plan_lp_pool, op.p)


def _float_kernel(problem: PoolProblem, backward: bool, planner: Any, *attributes: Any) -> Kernel:
    shape, dtype = problem.x_shape if backward else problem.y_shape, accumulator(problem.dtype)
    if 0 in problem.x_shape:
        return _zeros(shape, problem.dtype)
    plan = planner(_native_problem(problem, dtype), *attributes, backward, options())
    return NativeKernel(plan, [dtype] * len(plan.input_bytes), [Spec(shape, problem.dtype)], [dtype])


def _zeros(shape: tuple[int, ...], dtype: DType) -> Kernel:
    return FunctionKernel(lambda *_: np.zeros(shape, dtype))


def _native_problem(problem: PoolProblem, dtype: DType) -> Any:
    return native.PoolProblem(element(dtype), problem.batch, problem.channels, problem.axes, problem.channels_last)
