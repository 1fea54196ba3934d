"""Kernels for convolutions and matrix products."""

import functools
from typing import Any

import numpy as np

from stridewise.backends.cpu.buffers import NativeKernel, element
from stridewise.backends.cpu.native import native, options
from stridewise.core.backend import Array, ConvProblem, FunctionKernel, Kernel
from stridewise.core.dims import known
from stridewise.core.dtypes import DType, accumulator
from stridewise.core.spec import Spec


def conv(problem: ConvProblem, biased: bool, transposed: bool) -> Kernel:
    result = Spec(problem.x_shape if transposed else problem.y_shape, problem.dtype)
    if _is_empty(problem):
        bias_shape = (-1,) if problem.channels_last else (-1, *(1,) * len(problem.axes))
        return FunctionKernel(
            lambda _x, _w, *bias: _filled(result, bias[0].reshape(bias_shape) if bias and bias[0].size else 0)
        )
    plan = native.plan_conv(native_problem(problem), options(), transposed, biased)
    return _kernel(plan, 2 + biased, result)


def conv_weight_grad(problem: ConvProblem) -> Kernel:
    result = Spec(problem.w_shape, problem.dtype)
    if _is_empty(problem):
        return FunctionKernel(lambda _x, _dy: _filled(result, 0))
    return _kernel(native.plan_conv_weight_grad(native_problem(problem), options()), 2, result)


def matmul(batch: int, rows: int, depth: int, columns: int, dtype: DType) -> Kernel:
    result = Spec((batch, rows, columns), dtype)
    if 0 in (batch, rows, depth, columns):
        return FunctionKernel(lambda _a, _b: _filled(result, 0))
    planned_with = options()

    @functools.cache
    def kernel(*transposed: bool) -> Kernel:
        plan = native.plan_matmul(element(accumulator(dtype)), batch, rows, depth, columns, *transposed, planned_with)
        return _kernel(plan, 2, result)

    def multiply(*operands: Array) -> Array:
        # A transposed view is read as it lies. That changes no bit of the result.
        flipped = [not m.flags.c_contiguous and m.mT.flags.c_contiguous for m in operands]
        return kernel(*flipped)(*(m.mT if flip else m for m, flip in zip(operands, flipped, strict=True)))

    return FunctionKernel(multiply, "matmul")


def native_problem(problem: ConvProblem) -> Any:
    sizes = problem.batch, problem.groups, problem.x_channels, problem.y_channels
    lasts = problem.channels_last, problem.channels_last
    return native.ConvProblem(element(accumulator(problem.dtype)), *sizes, problem.axes, *lasts)


def _is_empty(problem: ConvProblem) -> bool:
    return 0 in problem.x_shape or 0 in problem.y_shape


def _filled(spec: Spec, value: Any) -> Array:
    return np.full(known(spec.shape), value, spec.dtype)


def _kernel(plan: Any, inputs: int, result: Spec) -> Kernel:
    dtype = accumulator(result.dtype)
    return NativeKernel(plan, [dtype] * inputs, [result], [dtype])
