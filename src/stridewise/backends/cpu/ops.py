"""Ops that only the CPU's passes make, after differentiating. They have no gradient, and no file can hold one."""

import functools
import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dims import known, shapes_differ
from stridewise.core.op import Op, as_tuple
from stridewise.core.spec import Spec, join_shape, split_shape
from stridewise.core.view import View
from stridewise.ops.array.reshape import Reshape
from stridewise.ops.array.slicing import Slice
from stridewise.ops.general import MovementOp, ViewOp, can_broadcast
from stridewise.ops.math.fused import Fused
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.math.reduce import Reduce
from stridewise.ops.window.conv import ConvOp, ConvWeightGrad


class DeviceOp(Op):
    # Each is made once for all sizes, so identity is enough, and quicker.
    __eq__, __hash__ = object.__eq__, object.__hash__


@dataclass(frozen=True, eq=False)
class WithEpilogue(DeviceOp):
    """(*the `arity` inputs of `op`, *operands) -> its results, the first being `epilogue` of that and the operands

    All are float32, or all float64, but for bool operands.
    With `packed`, the second input seldom changes. With `any_size`, one packing of it is to serve feeds of all sizes.
    """

    name = "with_epilogue"

    op: Op
    arity: int = 2
    packed: bool = False
    epilogue: Fused | None = None
    any_size: bool = False

    @property
    def label(self) -> str:
        return self.op.label + (f"+{self.epilogue.label}" if self.epilogue else "")

    def plain_inputs(self, inputs: tuple[Spec, ...]) -> tuple[Spec, ...]:
        """The specs as `op` takes them."""
        return inputs[: self.arity]

    def infer(self, *inputs: Spec) -> Spec | tuple[Spec, ...]:
        y, *others = as_tuple(self.op.infer(*self.plain_inputs(inputs)))
        y = self.relaid_result(y, False)
        if not all(can_broadcast(operand.shape, y.shape) for operand in inputs[self.arity :]):
            raise ValueError(f"{self.label}: an operand of the epilogue does not fit shape {y.shape}")
        return (y, *others) if others else y

    def relaid_result(self, y: Spec, to_plain: bool) -> Spec:
        """The spec of this op's result from that of `op`, or the reverse."""
        return y

    def compute(self, xp: ModuleType, *inputs: Array) -> Any:
        y, *others = as_tuple(self.before_epilogue(*inputs[: self.arity]))
        y = self.epilogue(y, *inputs[self.arity :]) if self.epilogue else y
        return (y, *others) if others else y

    def before_epilogue(self, *inputs: Array) -> Any:
        return self.op(*inputs)

    def flops(self, *inputs: Spec) -> int:
        finishing = self.epilogue.flops(as_tuple(self.infer(*inputs))[0], *inputs[self.arity :]) if self.epilogue else 0
        return self.op.flops(*self.plain_inputs(inputs)) + finishing


@dataclass(frozen=True, eq=False)
class LayoutConv(WithEpilogue):
    """A convolution or one of its gradients, whose two images each have their own layout.

    `op` is written for channels first. `nhwc` says which images have them last, the inputs before the result.
    """

    op: ConvOp
    nhwc: tuple[bool, bool] = (False, False)

    @property
    def input_nhwc(self) -> tuple[bool, ...]:
        return self.nhwc if isinstance(self.op, ConvWeightGrad) else self.nhwc[:1]

    def plain_inputs(self, inputs: tuple[Spec, ...]) -> tuple[Spec, ...]:
        images = [_relaid(x, True) if last else x for x, last in zip(inputs, self.input_nhwc, strict=False)]
        return (*images, *inputs[len(images) : self.arity])

    def relaid_result(self, y: Spec, to_plain: bool) -> Spec:
        return _relaid(y, to_plain) if self.nhwc[1] and not isinstance(self.op, ConvWeightGrad) else y

    def before_epilogue(self, *inputs: Array) -> Array:
        images = [np.moveaxis(x, -1, 1) if last else x for x, last in zip(inputs, self.input_nhwc, strict=False)]
        result = self.op(*images, *inputs[len(images) :])
        return np.moveaxis(result, 1, -1) if self.nhwc[1] and len(images) == 1 else result


@dataclass(frozen=True, eq=False)
class DenseMatMul(WithEpilogue):
    """A product of matrices whose batch axes need no broadcasting.

    If it `is_layer`, the second input is one matrix. Only then may it be `packed`, or have an epilogue, or a third
    input: a bias for each column. With any of these it runs as a convolution of one tap.
    """

    op: MatMul
    is_layer: bool = False

    def plain_inputs(self, inputs: tuple[Spec, ...]) -> tuple[Spec, ...]:
        return inputs[:2]

    def before_epilogue(self, *inputs: Array) -> Array:
        product = self.op(*inputs[:2])
        return product + inputs[2] if inputs[2:] else product


@dataclass(frozen=True, eq=False)
class Pick(DeviceOp, MovementOp):
    """(*parts) -> rows of shape `tail`, each made of `pieces` of the same row of the parts

    The first `lead` axes count the rows. A piece is a part's number, a start in its flattened row, and a length.
    """

    name = "pick"

    lead: int
    tail: tuple[int, ...]
    pieces: tuple[tuple[int, int, int], ...]

    def infer(self, *parts: Spec) -> Spec:
        rows = parts[0].shape[: self.lead]
        if any(shapes_differ(part.shape[: self.lead], rows) for part in parts):
            raise ValueError(f"pick: the parts must all have a shape that starts with {rows}")
        return Spec((*rows, *self.tail), parts[0].dtype)

    def compute(self, xp: ModuleType, *parts: Array) -> Array:
        lead = parts[0].shape[: self.lead]
        rows = [part.reshape(*lead, math.prod(part.shape[self.lead :])) for part in parts]
        pieces = [rows[part][..., start : start + count] for part, start, count in self.pieces]
        return xp.concatenate(pieces, axis=-1).reshape(*lead, *self.tail)


@dataclass(frozen=True, eq=False)
class Views(DeviceOp, ViewOp):
    """x -> the result of one of `ops` after another. A reshape among them may split axes, but merges none."""

    name = "views"

    ops: tuple[ViewOp | Reshape, ...]

    @property
    def label(self) -> str:
        return "+".join(op.label for op in self.ops if not isinstance(op, Reshape))

    def infer(self, x: Spec) -> Spec:
        return functools.reduce(lambda spec, op: as_tuple(op.infer(spec))[0], self.ops, x)

    def view(self, whole: View) -> View:
        for op in self.ops:
            whole = whole.split(known(op.shape)) if isinstance(op, Reshape) else op.view(whole)
        return whole

    def compute(self, xp: ModuleType, x: Array) -> Array:
        return functools.reduce(lambda array, op: op.compute(xp, array), self.ops, x)


@dataclass(frozen=True, eq=False)
class SumOfProducts(DeviceOp):
    """(x, y) -> `op` of x * y, a sum or a mean. Both have one shape, and are float32 or float64."""

    name = "sum_of_products"

    op: Reduce

    @property
    def label(self) -> str:
        return f"multiply+{self.op.label}"

    def infer(self, x: Spec, y: Spec) -> Spec:
        if shapes_differ(x.shape, y.shape):
            raise ValueError(f"{self.label}: shapes {x.shape} and {y.shape} differ")
        return self.op.infer(x)

    def compute(self, xp: ModuleType, x: Array, y: Array) -> Array:
        return self.op(x * y)

    def flops(self, x: Spec, y: Spec) -> int:
        return 2 * self.op.flops(x)


def _relaid(image: Spec, is_last: bool) -> Spec:
    """The image in the other layout."""
    return Spec(join_shape(*split_shape(image.shape, is_last), not is_last), image.dtype)


@dataclass(frozen=True, eq=False)
class SlicedFormula(DeviceOp):
    """(*arrays) -> `formula` of a slice of each, or of the whole where its cut is None"""

    name = "sliced_formula"

    formula: Fused
    cuts: tuple[Slice | None, ...]

    @property
    def label(self) -> str:
        return f"slice+{self.formula.label}"

    def operands(self, *arrays: Spec) -> list[Spec]:
        return [cut.infer(x) if cut else x for cut, x in zip(self.cuts, arrays, strict=True)]

    def infer(self, *arrays: Spec) -> Any:
        return self.formula.infer(*self.operands(*arrays))

    def compute(self, xp: ModuleType, *arrays: Array) -> Any:
        return self.formula(*[cut(x) if cut else x for cut, x in zip(self.cuts, arrays, strict=True)])

    def flops(self, *arrays: Spec) -> int:
        return self.formula.flops(*self.operands(*arrays))
