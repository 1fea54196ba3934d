"""Kernels for convolutions and matrix products."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.backends.cpu.buffers import DeferredKernel, contiguous, element
from stridewise.backends.cpu.lowerings import lowers, lowers_any_size
from stridewise.backends.cpu.lowerings.fused import epilogue
from stridewise.backends.cpu.native import native, options
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.deferred import Deferred
from stridewise.core.dims import Dim, Shape
from stridewise.core.dtypes import FLOAT64, DType, accumulator
from stridewise.core.formula import Formula
from stridewise.core.op import Op
from stridewise.core.settings import override
from stridewise.core.spec import Spec
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.window.conv import Conv, ConvOp, ConvTranspose, ConvWeightGrad, conv_problem, only_bias
from stridewise.ops.window.problems import ConvProblem

# Up to this size of a sum, the fast algorithms' error in float64, 1e-12 of it, stays well below a half.
_LARGEST_ROUNDED_SUM = 2**38


class Extras(NamedTuple):
    """What the optimiser may add to a convolution."""

    packed: bool = False  # Whether the weights are laid out ahead of the runs,
    any_size: bool = False  # and in a form that also serves other sizes.
    epilogue: Formula | None = None  # Of the result, and then `operands`.
    operands: Sequence[Spec] = ()


class Packer:
    """Lays weights out for one plan. Packers whose `key` is equal make the same of the same weights."""

    def __init__(self, plan: Any, dtype: DType, transposed: bool, groups: int) -> None:
        self._plan, self._dtype = plan.packer(), dtype
        self.key = f"{self._plan.algorithm} {transposed} {groups} {self._plan.output_bytes[0]}"

    def pack(self, w: Array) -> Array:
        (size,) = self._plan.output_bytes
        packed = np.ndarray(size // self._dtype.itemsize, self._dtype, native.Block(size, recycled=False))
        self._plan.run(contiguous(w, self._dtype), packed)
        return packed


@lowers_any_size(Conv, ConvTranspose, ConvWeightGrad)
def conv(op: ConvOp, inputs: Sequence[Spec], results: Sequence[Spec]) -> DeferredKernel | None:
    problem = conv_problem(op, inputs[0], inputs[1], results[0])
    if problem.of_integers:
        return None
    return conv_kernel(type(op), problem, (op.channels_last, op.channels_last), inputs, results[0], Extras())


def conv_kernel(
    kind: type[Op], problem: ConvProblem, nhwc: tuple[bool, bool], inputs: Sequence[Spec], result: Spec, extras: Extras
) -> DeferredKernel | None:
    """Every native convolution is planned here. `nhwc` says whether x and y have their channels last."""
    if any(0 in spec.shape for spec in (*inputs, result)):
        return None
    dtype, transposed = accumulator(result.dtype), kind is ConvTranspose
    sizes = problem.batch, problem.groups, problem.x_channels, problem.y_channels, tuple(map(tuple, problem.axes))
    described = Deferred(native.ConvProblem, element(dtype), *sizes, *nhwc)
    packed, any_size, formula, operands = extras
    finish = formula and epilogue(formula, [result, *operands])
    if formula and not finish:
        return None
    if kind is ConvWeightGrad:
        plan = Deferred(native.plan_conv_weight_grad, described, Deferred(options))
    else:
        flags = transposed, len(inputs) > 2, packed
        plan = Deferred(native.plan_conv, described, Deferred(options), *flags, finish, any_size)
    packer = Deferred(Packer, plan, dtype, transposed, problem.groups) if packed else None
    dtypes = [dtype] * len(inputs) + [operand.dtype for operand in operands]
    # With known channels and weights, any image will do that leaves the result some elements.
    fixed = [inputs[0].shape[-1 if nhwc[0] else 1], *(size for spec in inputs[1:] for size in spec.shape)]
    return DeferredKernel(
        plan, dtypes, [result], [dtype], operands, kind is not Conv or Dim in map(type, fixed), packer
    )


@lowers(Conv, ConvTranspose, ConvWeightGrad)
def integer_conv(op: ConvOp, a: Spec, b: Spec, *bias: Spec) -> Kernel:
    """Exact float64 sums: a fast algorithm's rounded, or if they may be large, direct ones. Or none, of no terms."""
    result = op.infer(a, b, *bias)
    sums, problem = Spec(result.shape, FLOAT64), conv_problem(op, a, b, result)
    deferred = conv_kernel(type(op), problem, (op.channels_last, op.channels_last), (a, b), sums, Extras())
    if deferred is None:
        return FunctionKernel(functools.partial(only_bias, np, op, result))
    chosen = deferred.resolve()
    is_rounded = chosen.algorithm.startswith(("winograd", "fft"))
    if isinstance(op, ConvWeightGrad):
        terms = problem.batch * math.prod(axis.out for axis in problem.axes)
    else:
        terms = (problem.x_channels if isinstance(op, Conv) else problem.y_channels) * math.prod(op.window.kernel)

    @functools.cache
    def direct() -> Kernel:
        with override(exact=True, algorithm=""):
            return deferred.resolve()

    def run(first: Array, second: Array, shift: Array | None = None) -> Array:
        if is_rounded and terms * _largest_size(first) * _largest_size(second) > _LARGEST_ROUNDED_SUM:
            y = direct()(first, second)
        else:
            y = chosen(first, second)
            if is_rounded:
                np.rint(y, out=y)
                y += 0.0  # Turns -0.0 into 0.0.
        if shift is None:
            return y
        y += shift.reshape(-1, *(1,) * (0 if op.channels_last else op.window.rank)).astype(FLOAT64)
        return contiguous(y, result.dtype)

    return FunctionKernel(run, chosen.algorithm, chosen.table_bytes) if is_rounded or bias else chosen


@lowers(MatMul)
def matmul(op: MatMul, a: Spec, b: Spec) -> Kernel | None:
    return op.as_stack(np, a, b, _multiplier)


def matmul_kernel(sizes: Shape, transposed: tuple[bool, ...], result: Spec) -> DeferredKernel:
    """`sizes` are the batch, the rows, the depth and the columns."""
    dtype = accumulator(result.dtype)
    plan = Deferred(native.plan_matmul, element(dtype), *sizes, *transposed, Deferred(options))
    return DeferredKernel(plan, [dtype, dtype], [result], [dtype], checks_shapes=True)


def _multiplier(batch: int, rows: int, depth: int, columns: int, dtype: DType) -> Kernel:
    @functools.cache
    def kernel(*transposed: bool) -> Kernel:
        return matmul_kernel((batch, rows, depth, columns), transposed, Spec((batch, rows, columns), dtype)).resolve()

    def multiply(*operands: Array) -> Array:
        # A transposed view is read as it lies. That changes no bit of the result.
        flipped = [not m.flags.c_contiguous and m.mT.flags.c_contiguous for m in operands]
        return kernel(*flipped)(*(m.mT if flip else m for m, flip in zip(operands, flipped, strict=True)))

    return FunctionKernel(multiply, "matmul")


def _largest_size(integers: Array) -> int:
    return max(int(integers.max()), -int(integers.min()))
