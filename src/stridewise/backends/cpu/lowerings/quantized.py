"""Kernels on 8-bit codes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.backends.cpu.buffers import DeferredKernel, NativeKernel, element
from stridewise.backends.cpu.deferred import Deferred
from stridewise.backends.cpu.lowerings import lowers, lowers_any_size
from stridewise.backends.cpu.lowerings.convolution import Packer
from stridewise.backends.cpu.native import native, options
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dims import known, product
from stridewise.core.dtypes import FLOAT32, INT32
from stridewise.core.spec import Spec, join_shape, split_shape
from stridewise.core.window import Axis
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.quantized.codes import BYTES, INT8, Dequantize, DynamicQuantize, Quantize
from stridewise.ops.quantized.products import MAX_TERMS, IntegerConv, IntegerMatMul
from stridewise.ops.window.conv import Conv, ConvTranspose, conv_problem


class Rounding(NamedTuple):
    """From a number v to the code clip(rint(v) + zero, low, high)."""

    is_signed: bool
    zero: int
    low: int
    high: int


class Decoding(NamedTuple):
    """From a code to the number (code - zero) * scale."""

    is_signed: bool
    zero: int
    scale: float


class Finish(NamedTuple):
    """What becomes of a product's sums. See `IntegerConvForm` in native/quantized/quantized.h."""

    has_w_zero: bool = False
    scaled: bool = False
    rounding: Rounding | None = None
    residual: Decoding | None = None
    inner_rounding: Rounding | None = None
    inner_scale: float = 1.0


def integer_kernel(
    op: Conv | ConvTranspose | MatMul,
    inputs: Sequence[Spec],
    result: Spec,
    finish: Finish,
    epilogue: Deferred | None = None,
    operands: Sequence[Spec] = (),
) -> DeferredKernel | None:
    """A convolution reads x as `op` says, but writes its channels last. A matrix product has one matrix of weights."""
    x, w = inputs[:2]
    if any(0 in spec.shape for spec in (x, w, result)):
        return None
    if isinstance(op, MatMul):
        # A matrix (depth, columns) lies as the weights of a transposed convolution do.
        rows, transposed, groups, x_last = product(x.shape[:-1]), not op.transpose_b, 1, True
        sizes: Any = 1, 1, w.shape[1], w.shape[0], ((rows, rows, 1, 1, 1, 0, 0),)
    else:
        transposed, groups, x_last = isinstance(op, ConvTranspose), op.groups, op.channels_last
        problem = conv_problem(op, x, w, Spec(join_shape(*split_shape(result.shape, True), x_last), result.dtype))
        sizes = problem.batch, groups, problem.x_channels, problem.y_channels, tuple(map(tuple, problem.axes))
    layouts = (True, x_last) if transposed else (x_last, True)
    described = Deferred(native.ConvProblem, element(FLOAT32), *sizes, *layouts)
    flags = transposed, x.dtype == INT8, w.dtype == INT8, finish.has_w_zero, finish.scaled
    plan = Deferred(_plan_product, described, Deferred(options), flags, epilogue, finish)
    packer = Deferred(Packer, plan, w.dtype, transposed, groups)
    dtypes = [spec.dtype for spec in (*inputs, *operands)]
    return DeferredKernel(plan, dtypes, [result], [result.dtype], operands, True, packer)


def _plan_product(problem: Any, settings: Any, flags: tuple[bool, ...], epilogue: Any, finish: Finish) -> Any:
    return native.plan_integer_conv(problem, settings, flags, epilogue, *finish[2:])


def packing_each_call(deferred: DeferredKernel) -> Kernel:
    assert deferred.packer
    packer, position = deferred.packer.resolve(), len(deferred.input_dtypes) - len(deferred.operands)
    dtypes = list(deferred.input_dtypes)
    dtypes.insert(position, dtypes[1])
    kernel = deferred._replace(input_dtypes=dtypes).resolve()
    return FunctionKernel(
        lambda *inputs: kernel(*inputs[:position], packer.pack(inputs[1]), *inputs[position:]), kernel.algorithm
    )


@lowers(IntegerConv, IntegerMatMul)
def integer_product(op: IntegerConv | IntegerMatMul, x: Spec, w: Spec, x_zero: Spec, w_zero: Spec) -> Kernel | None:
    plain, result = op.plain, op.infer(x, w, x_zero, w_zero)
    if not has_integer_kernel(plain, w) or set(x_zero.shape) - {1} or set(w_zero.shape[:-1]) - {1}:
        return None
    moves = isinstance(plain, Conv) and not plain.channels_last
    written = Spec(join_shape(*split_shape(result.shape, False), True), INT32) if moves else result
    zeros = Spec((), x.dtype), Spec(written.shape[-1:], INT32)
    if not (deferred := integer_kernel(plain, (x, w, *zeros), written, Finish(has_w_zero=True))):
        return None
    kernel = packing_each_call(deferred)

    def run(x: Array, w: Array, x_zero: Array, w_zero: Array) -> Array:
        sums = kernel(x, w, x_zero, np.broadcast_to(w_zero.ravel(), known(zeros[1].shape)))
        return np.ascontiguousarray(np.moveaxis(sums, -1, 1)) if moves else sums

    return FunctionKernel(run, kernel.algorithm)


def has_integer_kernel(op: Conv | ConvTranspose | MatMul, w: Spec) -> bool:
    """Whether the weights have a known shape that the kernel takes, and too few terms to overflow."""
    if not all(isinstance(size, int) and size for size in w.shape):
        return False
    shape = known(w.shape)
    if isinstance(op, MatMul):
        return w.ndim == 2 and not op.transpose_a and shape[op.transpose_b] <= MAX_TERMS
    return (shape[1] if isinstance(op, Conv) else shape[0] // op.groups) * math.prod(shape[2:]) <= MAX_TERMS


@lowers_any_size(Quantize, Dequantize)
def convert(op: Quantize | Dequantize, inputs: Sequence[Spec], results: Sequence[Spec]) -> DeferredKernel | None:
    _, scale, zero = inputs
    is_whole = set(scale.shape + zero.shape) <= {1} and not (isinstance(op, Quantize) and op.bits < 8)
    if not is_whole or scale.dtype != FLOAT32 or zero.dtype not in BYTES:
        return None
    planner = native.plan_quantize if isinstance(op, Quantize) else native.plan_dequantize
    return streaming_kernel(planner, inputs, results, zero.dtype == INT8)


@lowers_any_size(DynamicQuantize)
def dynamic_quantize(op: DynamicQuantize, inputs: Sequence[Spec], results: Sequence[Spec]) -> DeferredKernel | None:
    return streaming_kernel(native.plan_dynamic_quantize, inputs, results)


def streaming_kernel(
    planner: Any, inputs: Sequence[Spec], results: Sequence[Spec], *attributes: Any
) -> DeferredKernel | None:
    if 0 in inputs[0].shape:
        return None
    plan = Deferred(planner, product(inputs[0].shape), *attributes, Deferred(options))
    return DeferredKernel(plan, [spec.dtype for spec in inputs], results, [spec.dtype for spec in results])


def greatest_codes(x: Spec, result: Spec, tables: dict[int, Array]) -> Kernel:
    """Along each axis that has a table of shape (outputs, taps), the greatest of the cells that it lists."""
    shape, first, last = known(x.shape), min(tables), max(tables)
    cells = [tables.get(axis, np.arange(shape[axis])[:, None]) for axis in range(first, last + 1)]
    axes = [(size, table.shape[1], table.ravel().tolist()) for size, table in zip(shape[first:], cells, strict=False)]
    outer, inner = math.prod(shape[:first]), math.prod(shape[last + 1 :])
    plan = native.plan_greatest(outer, axes, inner, x.dtype == INT8, options())
    return NativeKernel(plan, [x.dtype], [result], [x.dtype])


def window_cells(axis: Axis) -> Array | None:
    """The cells of each window, with a real one in place of padding. None if a window has no real one."""
    cells = np.arange(axis.out)[:, None] * axis.stride - axis.before + np.arange(axis.kernel) * axis.dilation
    inside = (cells >= 0) & (cells < axis.size)
    if not inside.any(axis=1).all():
        return None
    return np.where(inside, cells, np.take_along_axis(cells, inside.argmax(axis=1)[:, None], 1))
