"""Convolutions and matrix products in the forms that the CPU runs fastest.

Passes make these after differentiating. They have no gradient, and are not registered, so no file can hold one.
"""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from stridewise.backends.cpu.lowerings import lowers, placed
from stridewise.backends.cpu.lowerings import reductions as groups
from stridewise.core.backend import Array, Kernel
from stridewise.core.dims import Dim, product
from stridewise.core.op import Op, as_tuple
from stridewise.core.spec import Spec, join_shape, split_shape
from stridewise.ops.general import can_broadcast
from stridewise.ops.math.fused import Fused
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.nn.normalization import BatchNorm, LayerNorm
from stridewise.ops.window.conv import Conv, ConvOp, ConvTranspose, ConvWeightGrad


@dataclass(frozen=True, eq=False)
class Product(Op):
    """(*the inputs of `op`, *operands) -> the result of `op`, or `epilogue` of that result and the operands

    None is empty. All are float32, or all float64, but for bool operands.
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

    def is_settled(self, inputs: tuple[Spec, ...]) -> bool:
        """Whether `op` takes these inputs at any sizes that leave its result some elements."""
        raise NotImplementedError

    def plan(self, inputs: tuple[Spec, ...], result: Spec) -> placed.Placed:
        """The native plan for a replay, whose sizes may be unknown."""
        raise NotImplementedError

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

    def form(self, inputs: tuple[Spec, ...], result: Spec, transposed: bool) -> placed.Form:
        formula = self.epilogue.formula if self.epilogue else None
        return placed.Form(
            result, transposed, self.arity > 2, self.packed, formula, inputs[self.arity :], self.any_size
        )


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

    def plain_result(self, *inputs: Array) -> Array:
        images = [np.moveaxis(x, -1, 1) if last else x for x, last in zip(inputs, self.input_lasts, strict=False)]
        result = self.op(*images, *inputs[len(images) :])
        return np.moveaxis(result, 1, -1) if self.lasts[1] and len(images) == 1 else result

    def is_settled(self, inputs: tuple[Spec, ...]) -> bool:
        x, *weights = self.plain_inputs(inputs)
        sizes = [x.shape[1], *(size for spec in weights for size in spec.shape)]
        return isinstance(self.op, Conv) and not any(isinstance(size, Dim) for size in sizes)

    def plan(self, inputs: tuple[Spec, ...], result: Spec) -> placed.Placed:
        if isinstance(self.op, ConvWeightGrad):
            return placed.conv_weight_grad(self._geometry(inputs[0], inputs[1], result, self.lasts), result.dtype)
        x, w, *_ = inputs
        if isinstance(self.op, ConvTranspose):
            return placed.conv(self._geometry(result, x, w, self.lasts[::-1]), self.form(inputs, result, True))
        return placed.conv(self._geometry(x, result, w, self.lasts), self.form(inputs, result, False))

    def _geometry(self, x: Spec, y: Spec, w: Spec, lasts: tuple[bool, bool]) -> placed.Geometry:
        (batch, _, size), (_, _, out) = split_shape(x.shape, lasts[0]), split_shape(y.shape, lasts[1])
        window, groups = self.op.window, self.op.groups
        columns = zip(size, out, window.kernel, window.stride, window.dilation, window.pads(size), strict=True)
        axes = tuple([(*sizes, *pair) for *sizes, pair in columns])
        return placed.Geometry(batch, groups, w.shape[1], w.shape[0] // groups, axes, *lasts)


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

    def is_settled(self, inputs: tuple[Spec, ...]) -> bool:
        return self.packed and inputs[0].shape[-1] == inputs[1].shape[-1 if self.op.transpose_b else -2]

    def plan(self, inputs: tuple[Spec, ...], result: Spec) -> placed.Placed:
        (a, b, *_), (*batch, rows, columns) = inputs, result.shape
        count, depth = product(batch), a.shape[-2 if self.op.transpose_a else -1]
        if set(b.shape[:-2]) <= {1} and not self.op.transpose_a:
            count, rows = 1, count * rows
        if not self.packed:
            return placed.matmul((count, rows, depth, columns), self.op.transpose_a, self.op.transpose_b, result.dtype)
        # A matrix (depth, columns) lies as the weights of a transposed convolution do.
        transposed = not self.op.transpose_b
        channels = (columns, depth) if transposed else (depth, columns)
        geometry = placed.Geometry(1, 1, *channels, ((rows, rows, 1, 1, 1, 0, 0),), True, True)
        return placed.conv(geometry, self.form(inputs, result, transposed))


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


@lowers(FinishedNorm)
def _finished_norm(op: FinishedNorm, *inputs: Spec) -> Kernel | None:
    # A size that was unknown may turn out to be 1, and be broadcast by the epilogue.
    if as_tuple(op.infer(*inputs))[0] != inputs[0]:
        return None
    return groups.normalize(op.op, *inputs[: op.arity], formula=op.epilogue.formula, operands=inputs[op.arity :])


def _relaid(spec: Spec, is_last: bool, to_last: bool) -> Spec:
    return spec if is_last == to_last else Spec(join_shape(*split_shape(spec.shape, is_last), to_last), spec.dtype)
