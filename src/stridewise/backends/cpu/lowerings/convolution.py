"""Kernels for convolutions and matrix products."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.backends.cpu.buffers import NativeKernel, contiguous, element
from stridewise.backends.cpu.lowerings import lowers
from stridewise.backends.cpu.native import native, options, threads
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dims import known
from stridewise.core.dtypes import FLOAT64, DType, accumulator
from stridewise.core.spec import Spec
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.window.conv import Conv, ConvTranspose, ConvWeightGrad
from stridewise.ops.window.problems import ConvProblem

# Up to this size of a sum, the fast algorithms' error in float64, 1e-12 of it, stays well below a half.
_LARGEST_ROUNDED_SUM = 2**38


@lowers(Conv, ConvTranspose)
def conv(op: Conv | ConvTranspose, *inputs: Spec) -> Kernel:
    problem, biased, transposed = op.problem(*inputs), len(inputs) > 2, isinstance(op, ConvTranspose)
    result = Spec(problem.x_shape if transposed else problem.y_shape, problem.dtype)
    bias_shape = (-1,) if problem.channels_last else (-1, *(1,) * len(problem.axes))
    if _is_empty(problem):
        return FunctionKernel(
            lambda _x, _w, *bias: _filled(result, bias[0].reshape(bias_shape) if bias and bias[0].size else 0)
        )
    if not problem.of_integers:
        return _kernel(native.plan_conv(native_problem(problem), options(), transposed, biased), 2 + biased, result)
    terms = (problem.y_channels if transposed else problem.x_channels) * math.prod(problem.w_shape[2:])
    sums = _integer_sums(lambda *given: native.plan_conv(*given, transposed, False), problem, result, terms)

    def add_bias(x: Array, w: Array, bias: Array) -> Array:
        y = sums(x, w)
        y += bias.reshape(bias_shape).astype(FLOAT64)
        return contiguous(y, result.dtype)

    return FunctionKernel(add_bias, sums.algorithm) if biased else sums


@lowers(ConvWeightGrad)
def conv_weight_grad(op: ConvWeightGrad, x: Spec, dy: Spec) -> Kernel:
    problem = op.problem(x, dy)
    result = Spec(problem.w_shape, problem.dtype)
    if _is_empty(problem):
        return FunctionKernel(lambda _x, _dy: _filled(result, 0))
    if problem.of_integers:
        terms = problem.batch * math.prod(axis.out for axis in problem.axes)
        return _integer_sums(native.plan_conv_weight_grad, problem, result, terms)
    return _kernel(native.plan_conv_weight_grad(native_problem(problem), options()), 2, result)


@lowers(MatMul)
def matmul(op: MatMul, a: Spec, b: Spec) -> Kernel | None:
    return op.as_stack(np, a, b, _multiplier)


def _multiplier(batch: int, rows: int, depth: int, columns: int, dtype: DType) -> Kernel:
    result = Spec((batch, rows, columns), dtype)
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


def _integer_sums(planner: Callable[[Any, Any], Any], problem: ConvProblem, result: Spec, terms: int) -> Kernel:
    """Exact float64 sums of `terms` products each: a fast algorithm's rounded, or if they may be large, direct ones."""
    described, result = native_problem(problem._replace(dtype=FLOAT64)), Spec(result.shape, FLOAT64)
    chosen = _kernel(planner(described, options()), 2, result)
    if not chosen.algorithm.startswith(("winograd", "fft")):
        return chosen
    directly = native.Options(threads(), True, "")
    direct = functools.cache(lambda: _kernel(planner(described, directly), 2, result))

    def run(a: Array, b: Array) -> Array:
        if terms * _largest_size(a) * _largest_size(b) > _LARGEST_ROUNDED_SUM:
            return direct()(a, b)
        sums = chosen(a, b)
        np.rint(sums, out=sums)
        sums += 0.0  # Turns -0.0 into 0.0.
        return sums

    return FunctionKernel(run, chosen.algorithm)


def _largest_size(integers: Array) -> int:
    return max(int(integers.max()), -int(integers.min()))


def _is_empty(problem: ConvProblem) -> bool:
    return 0 in problem.x_shape or 0 in problem.y_shape


def _filled(spec: Spec, value: Any) -> Array:
    return np.full(known(spec.shape), value, spec.dtype)


def _kernel(plan: Any, inputs: int, result: Spec) -> Kernel:
    dtype = accumulator(result.dtype)
    return NativeKernel(plan, [dtype] * inputs, [result], [dtype])
