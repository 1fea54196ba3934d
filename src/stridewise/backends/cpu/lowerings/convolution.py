"""Kernels for convolutions and matrix products."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.backends.cpu.buffers import DeferredKernel, contiguous, element
from stridewise.backends.cpu.deferred import Deferred
from stridewise.backends.cpu.lowerings import lowers, lowers_any_size
from stridewise.backends.cpu.lowerings.fused import epilogue
from stridewise.backends.cpu.native import native, options
from stridewise.backends.cpu.ops import DenseMatMul, LayoutConv, WithEpilogue
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dims import Dim, Shape, product
from stridewise.core.dtypes import FLOAT64, DType, accumulator
from stridewise.core.settings import override
from stridewise.core.spec import Spec
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.window.conv import Conv, ConvOp, ConvTranspose, ConvWeightGrad, conv_problem, only_bias
from stridewise.ops.window.problems import ConvProblem

# Up to this size of a sum, the fast algorithms' error in float64, 1e-12 of it, stays well below a half.
_LARGEST_ROUNDED_SUM = 2**38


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
def conv(op: ConvOp, inputs: tuple[Spec, ...], results: Sequence[Spec]) -> DeferredKernel | Deferred:
    problem = conv_problem(op, inputs[0], inputs[1], results[0])
    kernel = None if problem.of_integers else _plain_conv(op, problem, inputs, results[0])
    return kernel or Deferred(_integer_conv, op, *inputs)


@lowers_any_size(LayoutConv)
def layout_conv(op: LayoutConv, inputs: tuple[Spec, ...], results: Sequence[Spec]) -> DeferredKernel | None:
    a, b, *_ = op.plain_inputs(inputs)
    problem = conv_problem(op.op, a, b, op.relaid_result(results[0], True))
    nhwc = op.nhwc[::-1] if isinstance(op.op, ConvTranspose) else op.nhwc
    return _conv_kernel(op, type(op.op), problem, nhwc, inputs, results[0])


def _plain_conv(op: ConvOp, problem: ConvProblem, inputs: Sequence[Spec], result: Spec) -> DeferredKernel | None:
    nhwc = op.channels_last, op.channels_last
    return _conv_kernel(WithEpilogue(op, len(inputs)), type(op), problem, nhwc, inputs, result)


def _conv_kernel(
    op: WithEpilogue, kind: type, problem: ConvProblem, nhwc: tuple[bool, bool], inputs: Sequence[Spec], result: Spec
) -> DeferredKernel | None:
    """Every native convolution is planned here. `nhwc` says whether x and y have their channels last."""
    inputs, operands = inputs[: op.arity], inputs[op.arity :]
    if any(0 in spec.shape for spec in (*inputs, result)):
        return None
    dtype, transposed = accumulator(result.dtype), kind is ConvTranspose
    sizes = problem.batch, problem.groups, problem.x_channels, problem.y_channels, tuple(map(tuple, problem.axes))
    described = Deferred(native.ConvProblem, element(dtype), *sizes, *nhwc)
    finish = op.epilogue and epilogue(op.epilogue.formula, [result, *operands])
    if op.epilogue and not finish:
        return None
    if kind is ConvWeightGrad:
        plan = Deferred(native.plan_conv_weight_grad, described, Deferred(options))
    else:
        flags = transposed, len(inputs) > 2, op.packed
        plan = Deferred(native.plan_conv, described, Deferred(options), *flags, finish, op.any_size)
    packer = Deferred(Packer, plan, dtype, transposed, problem.groups) if op.packed else None
    dtypes = [dtype] * len(inputs) + [operand.dtype for operand in operands]
    # With known channels and weights, any image will do that leaves the result some elements.
    fixed = [inputs[0].shape[-1 if nhwc[0] else 1], *(size for spec in inputs[1:] for size in spec.shape)]
    checks_shapes = kind is not Conv or Dim in map(type, fixed)
    return DeferredKernel(plan, dtypes, [result], [dtype], operands, checks_shapes, packer)


def _integer_conv(op: ConvOp, a: Spec, b: Spec, *bias: Spec) -> Kernel:
    """Exact float64 sums: a fast algorithm's rounded, or if they may be large, direct ones. Or none, of no terms."""
    result = op.infer(a, b, *bias)
    sums, problem = Spec(result.shape, FLOAT64), conv_problem(op, a, b, result)
    if (deferred := _plain_conv(op, problem, (a, b), sums)) is None:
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


@lowers_any_size(DenseMatMul)
def dense_matmul(op: DenseMatMul, inputs: Sequence[Spec], results: Sequence[Spec]) -> DeferredKernel | None:
    (a, b, *_), (result,), transposed = inputs, results, (op.op.transpose_a, op.op.transpose_b)
    if 0 in (*a.shape, *b.shape):
        return None
    *batch, rows, columns = result.shape
    count, depth = product(batch), a.shape[-2 if transposed[0] else -1]
    if set(b.shape[:-2]) <= {1} and not transposed[0]:
        count, rows = 1, count * rows
    if not (op.packed or op.epilogue or op.arity > 2):
        return _matmul_kernel((count, rows, depth, columns), transposed, result)
    # A matrix (depth, columns) lies as the weights of a transposed convolution do.
    kind, channels = (Conv, (depth, columns)) if transposed[1] else (ConvTranspose, (columns, depth))
    problem = ConvProblem._make((1, 1, *channels, [(rows, rows, 1, 1, 1, 0, 0)], True, result.dtype, False))
    kernel = _conv_kernel(op, kind, problem, (True, True), inputs, result)
    return kernel and kernel._replace(checks_shapes=depth != b.shape[-1 if transposed[1] else -2])


def _matmul_kernel(sizes: Shape, transposed: tuple[bool, ...], result: Spec) -> DeferredKernel:
    """`sizes` are the batch, the rows, the depth and the columns."""
    dtype = accumulator(result.dtype)
    plan = Deferred(native.plan_matmul, element(dtype), *sizes, *transposed, Deferred(options))
    return DeferredKernel(plan, [dtype, dtype], [result], [dtype], checks_shapes=True)


def _multiplier(batch: int, rows: int, depth: int, columns: int, dtype: DType) -> Kernel:
    @functools.cache
    def kernel(*transposed: bool) -> Kernel:
        return _matmul_kernel((batch, rows, depth, columns), transposed, Spec((batch, rows, columns), dtype)).resolve()

    def multiply(*operands: Array) -> Array:
        # A transposed view is read as it lies. That changes no bit of the result.
        flipped = [not m.flags.c_contiguous and m.mT.flags.c_contiguous for m in operands]
        return kernel(*flipped)(*(m.mT if flip else m for m, flip in zip(operands, flipped, strict=True)))

    return FunctionKernel(multiply, "matmul")


def _largest_size(integers: Array) -> int:
    return max(int(integers.max()), -int(integers.min()))
