"""Convolutions and matrix products in the forms that the CPU runs fastest.

Passes make these after differentiating. They have no gradient, and are not registered, so no file can hold one.
"""

import functools
import math
from dataclasses import dataclass

from stridewise.backends.cpu import groups, products
from stridewise.core.backend import Array, Backend, ConvProblem, FunctionKernel, Kernel
from stridewise.core.dims import known
from stridewise.core.op import Op, as_tuple
from stridewise.core.spec import Spec, join_shape, split_shape
from stridewise.core.window import Axis
from stridewise.ops.conv import ConvOp, ConvTranspose, ConvWeightGrad, conv_problem
from stridewise.ops.fused import Fused
from stridewise.ops.general import can_broadcast
from stridewise.ops.matmul import MatMul
from stridewise.ops.normalization import BatchNorm


@dataclass(frozen=True, eq=False)
class Product(Op):
    """(*the inputs of `op`, *operands) -> the result of `op`, or `epilogue` of that result and the operands

    None is empty. All are float32, or all float64, but for bool operands.
    With `packed`, the second input seldom changes.
    """

    op: Op
    arity: int = 2
    packed: bool = False
    epilogue: Fused | None = None

    # Each is made once for all sizes, so identity is enough, and quicker.
    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def label(self) -> str:
        return self.op.label + (f"+{self.epilogue.label}" if self.epilogue else "")

    def plain_inputs(self, inputs: tuple[Spec, ...]) -> tuple[Spec, ...]:
        """The specs as `op` takes them."""
        return inputs[: self.arity]

    def infer(self, *inputs: Spec) -> Spec:
        return _inferred(self, inputs)

    def result(self, inputs: tuple[Spec, ...]) -> Spec:
        return as_tuple(self.op.infer(*self.plain_inputs(inputs)))[0]

    def flops(self, *inputs: Spec) -> int:
        finishing = self.epilogue.flops(self.infer(*inputs), *inputs[self.arity :]) if self.epilogue else 0
        return self.op.flops(*self.plain_inputs(inputs)) + finishing

    def form(self, inputs: tuple[Spec, ...], result: Spec, transposed: bool) -> products.Form:
        formula = self.epilogue.formula if self.epilogue else None
        return products.Form(result, transposed, self.arity > 2, self.packed, formula, inputs[self.arity :])


@dataclass(frozen=True, eq=False)
class PlacedConv(Product):
    """A convolution or one of its gradients, whose two images each have their own layout.

    `op` is written for channels first. `lasts` says which images have them last, the inputs before the result.
    """

    name = "conv"

    op: ConvOp
    lasts: tuple[bool, bool] = (False, False)

    @property
    def input_lasts(self) -> tuple[bool, ...]:
        return self.lasts if isinstance(self.op, ConvWeightGrad) else self.lasts[:1]

    def plain_inputs(self, inputs: tuple[Spec, ...]) -> tuple[Spec, ...]:
        images = [_relaid(spec, last, False) for spec, last in zip(inputs, self.input_lasts, strict=False)]
        return (*images, *inputs[len(images) : self.arity])

    def result(self, inputs: tuple[Spec, ...]) -> Spec:
        plain = super().result(inputs)
        return plain if isinstance(self.op, ConvWeightGrad) else _relaid(plain, False, self.lasts[1])

    def prepare(self, backend: Backend, *inputs: Spec) -> Kernel:
        source, result = _relaid(inputs[0], self.lasts[0], False), self.infer(*inputs)
        if isinstance(self.op, ConvWeightGrad):
            return products.placed_weight_grad(conv_problem(self.op, source.shape, result.shape, result), self.lasts)
        transposed = isinstance(self.op, ConvTranspose)
        x = _relaid(result, self.lasts[1], False) if transposed else source
        problem = conv_problem(self.op, x.shape, inputs[1].shape, result)
        lasts = self.lasts[::-1] if transposed else self.lasts
        return products.placed_conv(problem, lasts, self.form(inputs, result, transposed))


@dataclass(frozen=True, eq=False)
class DenseMatMul(Product):
    """A product of matrices whose batch axes need no broadcasting.

    When it is `packed` it runs as a convolution of one tap, and only then may it have an epilogue.
    """

    name = "matmul"

    op: MatMul

    def prepare(self, backend: Backend, *inputs: Spec) -> Kernel:
        (a, b, *_), result = inputs, self.infer(*inputs)
        *batch, rows, columns = known(result.shape)
        count, depth = math.prod(batch), int(a.shape[-2 if self.op.transpose_a else -1])
        if set(b.shape[:-2]) <= {1} and not self.op.transpose_a:
            count, rows = 1, count * rows
        if not self.packed:
            return products.dense_matmul(
                (count, rows, depth, columns), self.op.transpose_a, self.op.transpose_b, result
            )
        # A matrix (depth, columns) lies as the weights of a transposed convolution do.
        transposed = not self.op.transpose_b
        channels = (columns, depth) if transposed else (depth, columns)
        problem = ConvProblem(1, 1, *channels, (Axis(rows, rows, 1, 1, 1, 0, 0),), True, result.dtype)
        return products.placed_conv(problem, (True, True), self.form(inputs, result, transposed))


@dataclass(frozen=True, eq=False)
class FinishedBatchNorm(Op):
    """(x, scale, bias, *operands) -> (`epilogue` of y and the operands, mean, variance)"""

    name = "batch_norm"

    op: BatchNorm
    epilogue: Fused

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def label(self) -> str:
        return f"{self.op.label}+{self.epilogue.label}"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        y, *statistics = self.op.infer(*inputs[:3])
        return *as_tuple(self.epilogue.infer(y, *inputs[3:])), *statistics

    def prepare(self, backend: Backend, *inputs: Spec) -> Kernel:
        op, results, kernel = self.op, self.infer(*inputs), None
        # A size that was unknown may turn out to be 1, and be broadcast by the epilogue.
        if results[0] == inputs[0]:
            kernel = groups.normalize("batch", op.axes(inputs[0]), op.eps, results, self.epilogue.formula, inputs[3:])

        def in_two_steps(*arrays: Array) -> tuple[Array, ...]:
            y, *statistics = op(*arrays[:3])
            return self.epilogue(y, *arrays[3:]), *statistics

        return kernel or FunctionKernel(in_two_steps)

    def flops(self, *inputs: Spec) -> int:
        return self.op.flops(*inputs[:3]) + self.epilogue.flops(inputs[0], *inputs[3:])


@functools.lru_cache(1024)
def _inferred(product: Product, inputs: tuple[Spec, ...]) -> Spec:
    """Planning for a new size asks three times."""
    result = product.result(inputs)
    if not all(can_broadcast(operand.shape, result.shape) for operand in inputs[product.arity :]):
        raise ValueError(f"{product.label}: an operand of the epilogue does not fit shape {result.shape}")
    return result


def _relaid(spec: Spec, is_last: bool, to_last: bool) -> Spec:
    return spec if is_last == to_last else Spec(join_shape(*split_shape(spec.shape, is_last), to_last), spec.dtype)
