"""From an op to its kernel on a GPU. A lowering is as on the CPU, but takes CuPy first."""

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from stridewise.backends.cuda import columns, dense, depthwise, matmul, pooling
from stridewise.core.backend import Array, FunctionKernel, Kernel, Lowerings
from stridewise.core.dims import known
from stridewise.core.dtypes import INT64, DType, accumulator, is_float
from stridewise.core.op import as_tuple
from stridewise.core.spec import Spec
from stridewise.core.window import Bins
from stridewise.ops.array.gather import ScatterAdd, in_ranges
from stridewise.ops.general import broadcast_shapes
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.window.avg_pool import AvgPool, AvgPoolGrad
from stridewise.ops.window.columns import Col2im, Im2col
from stridewise.ops.window.conv import Conv, ConvOp, ConvTranspose, ConvWeightGrad, conv_problem, only_bias
from stridewise.ops.window.interpolation import Blend
from stridewise.ops.window.lp_pool import LpPool, LpPoolGrad
from stridewise.ops.window.max_pool import MaxPool
from stridewise.ops.window.problems import PoolProblem
from stridewise.ops.window.resample import Resample
from stridewise.ops.window.unpool import Unpool

lowers = Lowerings()


@functools.cache
def processors(xp: ModuleType, device: int) -> int:
    return int(xp.cuda.Device(device).attributes["MultiProcessorCount"])


@lowers(Conv, ConvTranspose, ConvWeightGrad)
def _conv(xp: ModuleType, op: ConvOp, *inputs: Spec) -> Kernel:
    result = op.infer(*inputs)
    problem, transposed = conv_problem(op, inputs[0], inputs[1], result), isinstance(op, ConvTranspose)
    if 0 in problem.x_shape or 0 in problem.y_shape:
        return FunctionKernel(functools.partial(only_bias, xp, op, result))
    count = processors(xp, xp.cuda.runtime.getDevice())
    if isinstance(op, ConvWeightGrad):
        is_depthwise = problem.x_channels == 1
        return depthwise.conv_weight_grad(xp, problem) if is_depthwise else dense.conv_weight_grad(xp, problem, count)
    if problem.x_channels == 1:
        return depthwise.conv(xp, problem, transposed)
    return (dense.conv_input_grad if transposed else dense.conv)(xp, problem, count)


@lowers(MatMul)
def _matmul(xp: ModuleType, op: MatMul, a: Spec, b: Spec) -> Kernel | None:
    return op.as_stack(xp, a, b, functools.partial(matmul.matmul, xp))


@lowers(MaxPool)
def _max_pool(xp: ModuleType, op: MaxPool, x: Spec) -> Kernel:
    return pooling.max_pool(xp, op.problem(*x), as_tuple(op.infer(x))[1].dtype if op.indices else None)


@lowers(Unpool)
def _unpool(xp: ModuleType, op: Unpool, y: Spec, indices: Spec) -> Kernel:
    """Without a window, an index out of range makes its channel NaN."""
    return (pooling.unpool_windows if op.window else pooling.unpool_anywhere)(xp, op.problem(y), op.repeats == "add")


@lowers(AvgPool, AvgPoolGrad)
def _avg_pool(xp: ModuleType, op: AvgPool | AvgPoolGrad, given: Spec) -> Kernel:
    result, backward = op.infer(given), isinstance(op, AvgPoolGrad)
    return pooling.avg_pool(xp, op.problem((result if backward else given).shape, result.dtype), op.divisor, backward)


@lowers(LpPool, LpPoolGrad)
def _lp_pool(xp: ModuleType, op: LpPool | LpPoolGrad, *inputs: Spec) -> Kernel:
    return pooling.lp_pool(xp, op.problem(inputs[-1].shape, op.infer(*inputs).dtype), op.p, isinstance(op, LpPoolGrad))


@lowers(Im2col)
def _im2col(xp: ModuleType, op: Im2col, x: Spec) -> Kernel:
    return columns.im2col(xp, op.problem(x.shape, op.infer(x).dtype), op.fill)


@lowers(Col2im)
def _col2im(xp: ModuleType, op: Col2im, given: Spec) -> Kernel:
    return columns.col2im(xp, op.problem(*op.infer(given)))


@lowers(ScatterAdd)
def _scatter_add(xp: ModuleType, op: ScatterAdd, dy: Spec, *indices: Spec) -> Kernel | None:
    shape, end = known(op.shape), op.axis + len(indices)
    if not is_float(dy.dtype) or 0 in shape[op.axis : end]:
        return None
    if 0 in shape:  # The plain kernel would wait for the device, to check the indices.
        return FunctionKernel(lambda *_: xp.zeros(shape, dy.dtype))
    outer, sizes, inner = math.prod(shape[: op.axis]), shape[op.axis : end], math.prod(shape[end:])
    count = math.prod(known(broadcast_shapes(op.name, *(index.shape for index in indices))))
    kernel = pooling.scatter_add(xp, outer, count, math.prod(sizes), inner, dy.dtype)

    def run(values: Array, *arrays: Array) -> Array:
        flat: Array = 0
        for index, size in zip(arrays, sizes, strict=True):
            flat = flat * size + index.astype(INT64) % size
        places = xp.where(in_ranges(sizes, arrays, True), flat, -1)
        return kernel(values.reshape(outer, count, inner), places.ravel()).reshape(shape)

    return FunctionKernel(run, kernel.algorithm)


@lowers(Resample)
def _resample(xp: ModuleType, op: Resample, x: Spec) -> Kernel:
    y = op.infer(x)
    if 0 in x.shape or 0 in y.shape:
        return FunctionKernel(lambda _: xp.zeros(y.shape, y.dtype))
    source, target = map(known, (y.shape, x.shape) if op.is_adjoint else (x.shape, y.shape))
    if (blends := op.blends(x)) and op.only_repeats(source, target):
        return _block_kernel(xp, source, target, y.dtype, op.is_adjoint)

    def run(array: Array) -> Array:
        result = array.astype(accumulator(y.dtype), order="C", copy=not blends)
        for axis, blend in blends:
            result = _apply(xp, blend, result, axis)
        return result.astype(y.dtype, copy=False)

    return FunctionKernel(np.errstate(all="ignore")(run))


def _block_kernel(xp: ModuleType, small: Sequence[int], large: Sequence[int], dtype: DType, sums: bool) -> Kernel:
    """Repeating cells is the gradient of summing blocks, and the device has fast kernels for both."""
    changed = [axis for axis, (n, m) in enumerate(zip(small, large, strict=True)) if n != m]
    start, stop = changed[0], changed[-1] + 1
    leading, trailing = math.prod(small[:start]), math.prod(small[stop:])
    axes = Bins(tuple(small[start:stop])).resolve(tuple(large[start:stop]))
    given, result = (large, small) if sums else (small, large)
    if trailing > 1:
        problem, shape = PoolProblem(leading, trailing, axes, True, dtype), (leading, *given[start:stop], trailing)
    else:
        problem, shape = PoolProblem(1, leading, axes, False, dtype), (1, leading, *given[start:stop])
    kernel = pooling.avg_pool(xp, problem, 1.0, backward=not sums)
    return FunctionKernel(lambda array: kernel(array.reshape(shape)).reshape(result), kernel.algorithm)


def _apply(xp: ModuleType, blend: Blend, x: Array, axis: int) -> Array:
    total: Any = None
    for cells, weights in zip(blend.cells.T, blend.weights.T, strict=True):
        term = xp.take(x, xp.asarray(cells), axis)
        if np.any(weights != 1):
            term *= xp.asarray(weights, x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
            # A cell of no weight must not pass on its NaN or inf.
            xp.moveaxis(term, axis, 0)[xp.asarray(np.flatnonzero(weights == 0))] = 0
        total = term if total is None else xp.add(total, term, out=total)
    return total
