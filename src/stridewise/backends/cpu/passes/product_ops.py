"""Convolutions and matrix products in the forms that the CPU runs fastest.

Passes make these after differentiating. They have no gradient, and are not registered, so no file can hold one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from stridewise.backends.cpu.buffers import DeferredKernel
from stridewise.backends.cpu.lowerings import lowers, lowers_any_size
from stridewise.backends.cpu.lowerings.convolution import Extras, conv_kernel, matmul_kernel
from stridewise.backends.cpu.lowerings.reductions import normalize
from stridewise.core.backend import Array, Kernel
from stridewise.core.dims import product
from stridewise.core.op import Op, as_tuple
from stridewise.core.spec import Spec, join_shape, split_shape
from stridewise.ops.general import can_broadcast
from stridewise.ops.math.fused import Fused
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.nn.normalization import BatchNorm, LayerNorm
from stridewise.ops.window.conv import Conv, ConvOp, ConvTranspose, ConvWeightGrad, conv_problem
from stridewise.ops.window.problems import ConvProblem


@dataclass(frozen=True, eq=False)
class Product(Op):
    """(*the inputs of `op`, *operands) -> the result of `op`, or `epilogue` of that result and the operands

    All are float32, or all float64, but for bool operands.
    With `packed`, the second input seldom changes. With `any_size`, one packing of it is to serve feeds of all sizes.
    """

    op: Op
    arity: int = 2
    packed: bool = False
    epilogue: Fused | None = None
    any_size: bool = False

    # Each is made once for all sizes, so identity is enough, and quicker.
    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def label(self) -> str:
        return self.op.label + (f"+{self.epilogue.label}" if self.epilogue else "")

    def plain_inputs(self, inputs: tuple[Spec, ...]) -> tuple[Spec, ...]:
        """The specs as `op` takes them."""
        return inputs[: self.arity]

    def infer(self, *inputs: Spec) -> Spec:
        result = self.result(inputs)
        if not all(can_broadcast(operand.shape, result.shape) for operand in inputs[self.arity :]):
            raise ValueError(f"{self.label}: an operand of the epilogue does not fit shape {result.shape}")
        return result

    def result(self, inputs: tuple[Spec, ...]) -> Spec:
        return as_tuple(self.op.infer(*self.plain_inputs(inputs)))[0]

    def compute(self, xp: ModuleType, *inputs: Array) -> Array:
        result = self.plain_result(*inputs[: self.arity])
        return self.epilogue(result, *inputs[self.arity :]) if self.epilogue else result

    def plain_result(self, *inputs: Array) -> Array:
        return self.op(*inputs)

    def flops(self, *inputs: Spec) -> int:
        finishing = self.epilogue.flops(self.infer(*inputs), *inputs[self.arity :]) if self.epilogue else 0
        return self.op.flops(*self.plain_inputs(inputs)) + finishing

    def extras(self, inputs: Sequence[Spec]) -> Extras:
        formula = self.epilogue.formula if self.epilogue else None
        return Extras(self.packed, self.any_size, formula, inputs[self.arity :])


@dataclass(frozen=True, eq=False)
class LayoutConv(Product):
    """A convolution or one of its gradients, whose two images each have their own layout.

    `op` is written for channels first. `nhwc` says which images have them last, the inputs before the result.
    """

    name = "conv"

    op: ConvOp
    nhwc: tuple[bool, bool] = (False, False)

    @property
    def input_nhwc(self) -> tuple[bool, ...]:
        return self.nhwc if isinstance(self.op, ConvWeightGrad) else self.nhwc[:1]

    def plain_inputs(self, inputs: tuple[Spec, ...]) -> tuple[Spec, ...]:
        images = [_relaid(spec, last, False) for spec, last in zip(inputs, self.input_nhwc, strict=False)]
        return (*images, *inputs[len(images) : self.arity])

    def result(self, inputs: tuple[Spec, ...]) -> Spec:
        plain = super().result(inputs)
        return plain if isinstance(self.op, ConvWeightGrad) else _relaid(plain, False, self.nhwc[1])

    def plain_result(self, *inputs: Array) -> Array:
        images = [np.moveaxis(x, -1, 1) if last else x for x, last in zip(inputs, self.input_nhwc, strict=False)]
        result = self.op(*images, *inputs[len(images) :])
        return np.moveaxis(result, 1, -1) if self.nhwc[1] and len(images) == 1 else result


@dataclass(frozen=True, eq=False)
class DenseMatMul(Product):
    """A product of matrices whose batch axes need no broadcasting.

    When it is `packed` it runs as a convolution of one tap, and only then may it have an epilogue, or a third input: a
    bias for each column.
    """

    name = "matmul"

    op: MatMul

    def plain_inputs(self, inputs: tuple[Spec, ...]) -> tuple[Spec, ...]:
        return inputs[:2]

    def plain_result(self, *inputs: Array) -> Array:
        product = self.op(*inputs[:2])
        return product + inputs[2] if inputs[2:] else product


@dataclass(frozen=True, eq=False)
class FinishedNorm(Op):
    """(*the inputs of `op`, *operands) -> its results, the first being `epilogue` of that result and the operands"""

    name = "norm"

    op: BatchNorm | LayerNorm
    epilogue: Fused

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def label(self) -> str:
        return f"{self.op.label}+{self.epilogue.label}"

    @property
    def arity(self) -> int:
        return 3 if isinstance(self.op, BatchNorm) else 1

    def infer(self, *inputs: Spec) -> Spec | tuple[Spec, ...]:
        y, *statistics = as_tuple(self.op.infer(*inputs[: self.arity]))
        (y,) = as_tuple(self.epilogue.infer(y, *inputs[self.arity :]))
        return (y, *statistics) if statistics else y

    def compute(self, xp: ModuleType, *inputs: Array) -> Array | tuple[Array, ...]:
        y, *statistics = as_tuple(self.op(*inputs[: self.arity]))
        y = self.epilogue(y, *inputs[self.arity :])
        return (y, *statistics) if statistics else y

    def flops(self, *inputs: Spec) -> int:
        return self.op.flops(*inputs[: self.arity]) + self.epilogue.flops(inputs[0], *inputs[self.arity :])


@lowers_any_size(LayoutConv)
def _layout_conv(op: LayoutConv, inputs: tuple[Spec, ...], results: Sequence[Spec]) -> DeferredKernel | None:
    (a, b, *_), (result,) = op.plain_inputs(inputs), results
    plain = result if isinstance(op.op, ConvWeightGrad) else _relaid(result, op.nhwc[1], False)
    nhwc = op.nhwc[::-1] if isinstance(op.op, ConvTranspose) else op.nhwc
    return conv_kernel(
        type(op.op), conv_problem(op.op, a, b, plain), nhwc, inputs[: op.arity], result, op.extras(inputs)
    )


@lowers_any_size(DenseMatMul)
def _dense_matmul(op: DenseMatMul, inputs: Sequence[Spec], results: Sequence[Spec]) -> DeferredKernel | None:
    (a, b, *_), (result,), transposed = inputs, results, (op.op.transpose_a, op.op.transpose_b)
    if 0 in (*a.shape, *b.shape):
        return None
    *batch, rows, columns = result.shape
    count, depth = product(batch), a.shape[-2 if transposed[0] else -1]
    if set(b.shape[:-2]) <= {1} and not transposed[0]:
        count, rows = 1, count * rows
    if not op.packed:
        return matmul_kernel((count, rows, depth, columns), transposed, result)
    # A matrix (depth, columns) lies as the weights of a transposed convolution do.
    kind, channels = (Conv, (depth, columns)) if transposed[1] else (ConvTranspose, (columns, depth))
    problem = ConvProblem._make((1, 1, *channels, [(rows, rows, 1, 1, 1, 0, 0)], True, result.dtype, False))
    kernel = conv_kernel(kind, problem, (True, True), inputs[: op.arity], result, op.extras(inputs))
    return kernel and kernel._replace(checks_shapes=depth != b.shape[-1 if transposed[1] else -2])


@lowers(FinishedNorm)
def _finished_norm(op: FinishedNorm, *inputs: Spec) -> Kernel | None:
    # A size that was unknown may turn out to be 1, and be broadcast by the epilogue.
    if as_tuple(op.infer(*inputs))[0] != inputs[0]:
        return None
    return normalize(op.op, *inputs[: op.arity], formula=op.epilogue.formula, operands=inputs[op.arity :])


def _relaid(spec: Spec, is_last: bool, to_last: bool) -> Spec:
    return spec if is_last == to_last else Spec(join_shape(*split_shape(spec.shape, is_last), to_last), spec.dtype)
