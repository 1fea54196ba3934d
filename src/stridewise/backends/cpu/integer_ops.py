"""Steps on 8-bit codes in the forms that the CPU runs fastest. Only passes make them, as with those of `ops`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Self

import numpy as np

from stridewise.backends.cpu.buffers import DeferredKernel
from stridewise.backends.cpu.lowerings import lowers, lowers_any_size
from stridewise.backends.cpu.lowerings.fused import epilogue
from stridewise.backends.cpu.lowerings.quantized import (
    Decoding,
    Finish,
    Rounding,
    greatest_codes,
    integer_kernel,
    packing_each_call,
    streaming_kernel,
)
from stridewise.backends.cpu.native import native
from stridewise.backends.cpu.ops import DeviceOp, WithEpilogue
from stridewise.core.backend import Array, Kernel
from stridewise.core.dims import known, shapes_differ
from stridewise.core.dtypes import FLOAT32, INT32, DType
from stridewise.core.facts import AxisMap, AxisOrder
from stridewise.core.op import as_tuple
from stridewise.core.spec import Spec, join_shape, split_shape
from stridewise.ops.general import GeneralOp
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.quantized.codes import INT8, UINT8
from stridewise.ops.window.conv import Conv, ConvTranspose
from stridewise.ops.window.resample import Resample


@dataclass(frozen=True, eq=False)
class IntegerProduct(WithEpilogue):
    """(x, w, x_zero, [w_zero], [multiplier, bias], [residual], *operands) -> what `finish` makes of the sums

    The result has its channels last. x_zero is one code. The int32 w_zero and the floats are for each channel.
    """

    name = "int8"

    op: Conv | ConvTranspose | MatMul
    finish: Finish = Finish()  # noqa: RUF009 - It is a tuple.

    @property
    def label(self) -> str:
        return f"int8 {super().label}"

    def plain_inputs(self, inputs: tuple[Spec, ...]) -> tuple[Spec, ...]:
        return Spec(inputs[0].shape, FLOAT32), Spec(inputs[1].shape, FLOAT32)

    def infer(self, *inputs: Spec) -> Spec:
        (y,) = as_tuple(super().infer(*inputs))
        if self.finish.residual and shapes_differ(inputs[self.arity - 1].shape, y.shape):
            raise ValueError(f"{self.label}: the residual does not have shape {y.shape}")
        return y

    def relaid_result(self, y: Spec, to_plain: bool) -> Spec:
        moves, rounding = not (isinstance(self.op, MatMul) or self.op.channels_last), self.finish.rounding
        shape = join_shape(*split_shape(y.shape, False), True) if moves else y.shape
        return Spec(shape, _code_dtype(rounding) if rounding else FLOAT32 if self.finish.scaled else INT32)

    def before_epilogue(self, *inputs: Array) -> Array:
        finish, plain, specs = self.finish, replace(self, epilogue=None), [Spec(x.shape, x.dtype) for x in inputs]
        result = plain.infer(*specs)
        if deferred := _product(plain, specs, [result]):
            return packing_each_call(deferred)(*inputs)
        v = np.zeros(known(result.shape), FLOAT32 if finish.scaled else INT32)  # The image is empty.
        if finish.scaled:
            v += inputs[4 + finish.has_w_zero]
        if finish.inner_rounding:
            v = (_rounded(v, finish.inner_rounding).astype(FLOAT32) - finish.inner_rounding.zero) * finish.inner_scale
        if finish.residual:
            v += _decoded(inputs[-1], finish.residual)
        return _rounded(v, finish.rounding) if finish.rounding else v


@dataclass(frozen=True, eq=False)
class Requantize(DeviceOp, GeneralOp):
    """(*codes of one shape) -> the code of the sum of their numbers"""

    name = "requantize"

    terms: tuple[Decoding, ...]
    rounding: Rounding

    is_elementwise = True

    def infer(self, *codes: Spec) -> Spec:
        if shapes_differ(codes[0].shape, codes[-1].shape):
            raise ValueError(f"requantize: shapes {codes[0].shape} and {codes[-1].shape} differ")
        return Spec(codes[0].shape, _code_dtype(self.rounding))

    def compute(self, xp: ModuleType, *codes: Array) -> Array:
        return _rounded(sum(map(_decoded, codes, self.terms)), self.rounding)


@dataclass(frozen=True, eq=False)
class Lookup(DeviceOp, GeneralOp):
    """(codes, a table by their bits) -> codes"""

    name = "lookup"

    def infer(self, codes: Spec, table: Spec) -> Spec:
        return Spec(codes.shape, table.dtype)

    def axis_map(self, codes: Spec, table: Spec) -> AxisMap:
        return self.aligned([codes, table], {}, (None,))

    def for_axes(self, order: AxisOrder) -> Self:
        return self

    def compute(self, xp: ModuleType, codes: Array, table: Array) -> Array:
        return table[codes.view(UINT8)]


@dataclass(frozen=True, eq=False)
class NearestCodes(DeviceOp, GeneralOp):
    """codes -> the nearest resampling of them, in their own type"""

    name = "resample"

    op: Resample

    def infer(self, codes: Spec) -> Spec:
        return Spec(self.op.infer(codes).shape, codes.dtype)

    def axis_map(self, codes: Spec) -> AxisMap:
        return self.op.axis_map(codes)

    def for_axes(self, order: AxisOrder) -> Self | None:
        return replace(self, op=moved) if (moved := self.op.for_axes(order)) else None

    def compute(self, xp: ModuleType, codes: Array) -> Array:
        return self.op(codes)


@lowers_any_size(IntegerProduct)
def _product(op: IntegerProduct, inputs: Sequence[Spec], results: Sequence[Spec]) -> DeferredKernel | None:
    own, (result,) = op.arity - bool(op.finish.residual), results
    finishing = epilogue(op.epilogue.formula, [result, *inputs[own:]]) if op.epilogue else None
    if op.epilogue and not finishing:
        return None
    return integer_kernel(op.op, inputs[:own], result, op.finish, finishing, inputs[own:])


@lowers_any_size(Requantize)
def _requantize(op: Requantize, inputs: Sequence[Spec], results: Sequence[Spec]) -> DeferredKernel | None:
    return streaming_kernel(native.plan_requantize, inputs, results, op.terms, op.rounding)


@lowers_any_size(Lookup)
def _lookup(op: Lookup, inputs: Sequence[Spec], results: Sequence[Spec]) -> DeferredKernel | None:
    return streaming_kernel(native.plan_lookup, inputs, results)


@lowers(NearestCodes)
def _nearest(op: NearestCodes, codes: Spec) -> Kernel | None:
    result = op.infer(codes)
    blends = [] if 0 in (*codes.shape, *result.shape) else op.op.blends(codes)
    return greatest_codes(codes, result, {axis: blend.cells for axis, blend in blends}) if blends else None


def _code_dtype(rounding: Rounding) -> DType:
    return INT8 if rounding.is_signed else UINT8


def _decoded(codes: Array, decoding: Decoding) -> Array:
    return (codes.astype(FLOAT32) - decoding.zero) * decoding.scale


def _rounded(v: Array, rounding: Rounding) -> Array:
    return np.fmin(np.fmax(np.rint(v) + rounding.zero, rounding.low), rounding.high).astype(_code_dtype(rounding))
