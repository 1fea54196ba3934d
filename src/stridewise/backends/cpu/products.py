"""Kernels for convolutions and matrix products."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.backends.cpu.buffers import NativeKernel, contiguous, element
from stridewise.backends.cpu.fused import epilogue
from stridewise.backends.cpu.native import native, options
from stridewise.core.backend import Array, ConvProblem, FunctionKernel, Kernel
from stridewise.core.dims import known
from stridewise.core.dtypes import DType, accumulator
from stridewise.core.formula import Formula
from stridewise.core.spec import Spec


class Form(NamedTuple):
    """How a convolution is run inside an optimised program."""

    result: Spec
    transposed: bool
    biased: bool
    packed: bool
    epilogue: Formula | None  # Of the result, and then `operands`.
    operands: Sequence[Spec]


class PackedKernel(NativeKernel):
    """A convolution that takes one more input, at `position`: what `pack` makes of its weights.

    Kernels whose `packing` is equal make the same of the same weights.
    """

    def __init__(self, plan: Any, dtypes: Sequence[DType], form: Form, groups: int) -> None:
        self._packer, self.position, dtype = plan.packer(), 2 + form.biased, form.result.dtype
        super().__init__(plan, [*dtypes[: self.position], dtype, *dtypes[self.position :]], [form.result], [dtype])
        self.packed = Spec((self._packer.output_bytes[0] // dtype.itemsize,), dtype)
        self.packing = self._packer.algorithm, form.transposed, groups, self.packed

    def pack(self, w: Array) -> Array:
        shape, dtype = known(self.packed.shape), self.packed.dtype
        packed = np.ndarray(shape, dtype, native.Block(shape[0] * dtype.itemsize))
        self._packer.run(contiguous(w, dtype), packed)
        return packed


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


def placed_conv(problem: ConvProblem, lasts: tuple[bool, bool], form: Form) -> Kernel:
    """For float32 or float64 arrays that are not empty. `lasts` gives the layouts of x and y."""
    finish = None
    if form.epilogue:
        finish = epilogue(form.epilogue, [form.result, *form.operands])
        assert finish is not None, "passes keep a formula within the native limits"
    plan = native.plan_conv(
        native_problem(problem, lasts), options(), form.transposed, form.biased, form.packed, finish
    )
    dtypes = [problem.dtype] * (2 + form.biased) + [operand.dtype for operand in form.operands]
    if form.packed:
        return PackedKernel(plan, dtypes, form, problem.groups)
    return NativeKernel(plan, dtypes, [form.result], [problem.dtype])


def placed_weight_grad(problem: ConvProblem, lasts: tuple[bool, bool]) -> Kernel:
    plan = native.plan_conv_weight_grad(native_problem(problem, lasts), options())
    return _kernel(plan, 2, Spec(problem.w_shape, problem.dtype))


def dense_matmul(sizes: tuple[int, int, int, int], transpose_a: bool, transpose_b: bool, result: Spec) -> Kernel:
    """`sizes` are the batch, the rows, the depth and the columns."""
    return _kernel(native.plan_matmul(element(result.dtype), *sizes, transpose_a, transpose_b, options()), 2, result)


def native_problem(problem: ConvProblem, lasts: tuple[bool, bool] | None = None) -> Any:
    sizes = problem.batch, problem.groups, problem.x_channels, problem.y_channels
    lasts = lasts or (problem.channels_last, problem.channels_last)
    return native.ConvProblem(element(accumulator(problem.dtype)), *sizes, problem.axes, *lasts)


def _is_empty(problem: ConvProblem) -> bool:
    return 0 in problem.x_shape or 0 in problem.y_shape


def _filled(spec: Spec, value: Any) -> Array:
    return np.full(known(spec.shape), value, spec.dtype)


def _kernel(plan: Any, inputs: int, result: Spec) -> Kernel:
    dtype = accumulator(result.dtype)
    return NativeKernel(plan, [dtype] * inputs, [result], [dtype])
