"""The forms that the CPU's passes give to recurrent layers and attention."""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from stridewise.backends.cpu.buffers import contiguous, element
from stridewise.backends.cpu.native import native, options
from stridewise.backends.cpu.ops import DeviceOp, Views
from stridewise.core.backend import Array
from stridewise.core.dims import Shape, product, shapes_differ
from stridewise.core.op import Op
from stridewise.core.spec import Spec
from stridewise.ops.nn.attention import Attention
from stridewise.ops.nn.recurrence import Recurrence


@dataclass(frozen=True)
class PackGates(Op):
    """w or r of a layer with so many `gates` -> its elements in the order in which the kernel reads them"""

    name = "pack_gates"

    gates: int

    def infer(self, weights: Spec) -> Spec:
        return Spec((self._plan(weights).output_bytes[0] // weights.dtype.itemsize,), weights.dtype)

    def compute(self, xp: ModuleType, weights: Array) -> Array:
        spec = Spec(weights.shape, weights.dtype.newbyteorder("="))
        plan = self._plan(spec)
        (size,) = plan.output_bytes
        packed = np.ndarray(size // spec.dtype.itemsize, spec.dtype, native.Block(size, recycled=False))
        plan.run(contiguous(weights, spec.dtype), packed)
        return packed

    def _plan(self, weights: Spec) -> Any:
        directions, rows, depth = weights.shape
        sizes = directions * self.gates, rows // self.gates, depth
        return native.plan_gate_packing(element(weights.dtype), *sizes, options())


@dataclass(frozen=True)
class PackedRecurrence(Op):
    """(*the inputs of `op`, packed w, packed r) -> its results"""

    name = "recurrence"

    op: Recurrence

    @property
    def label(self) -> str:
        return self.op.label

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return self.op.infer(*inputs[:-2])

    def compute(self, xp: ModuleType, *inputs: Array) -> Any:
        return self.op(*inputs[:-2])

    def flops(self, *inputs: Spec) -> int:
        return self.op.flops(*inputs[:-2])


@dataclass(frozen=True, eq=False)
class StridedAttention(DeviceOp):
    """(q, k, v, *masks) -> `op` of the stacks of matrices that their `views` show

    Only the order of the matrices in a stack matters, and not its shape. Those of q, k and v have contiguous rows.
    The result is a stack of shape `stack`, with its axes then put in the order `axes`, which keeps the last in place.
    """

    name = "attention"

    op: Attention
    views: tuple[Views, ...]
    stack: Shape
    axes: tuple[int, ...]

    def infer(self, *inputs: Spec) -> Spec:
        q, k, v, *masks = self._stacked(inputs)
        y = self.op.infer(q, k, v)
        assert isinstance(y, Spec)
        scores = (1, product(self.stack), q.shape[2], k.shape[2])
        if any(shapes_differ(shape, scores) for shape in ((*y.shape[:3], k.shape[2]), *(m.shape for m in masks))):
            raise ValueError(f"attention: the masks or the values broadcast the scores, of shape {scores}")
        shape = (*self.stack, *y.shape[2:])
        return Spec(tuple(shape[axis] for axis in self.axes), y.dtype)

    def compute(self, xp: ModuleType, *inputs: Array) -> Array:
        shown = [view.compute(xp, x) for view, x in zip(self.views, inputs, strict=True)]
        y = self.op.expansion(*(x.reshape(1, math.prod(x.shape[:-2]), *x.shape[-2:]) for x in shown))[0]
        return y.reshape(*self.stack, *y.shape[2:]).transpose(self.axes)

    def flops(self, *inputs: Spec) -> int:
        return self.op.flops(*self._stacked(inputs))

    def _stacked(self, inputs: tuple[Spec, ...]) -> list[Spec]:
        shown = [view.infer(x) for view, x in zip(self.views, inputs, strict=True)]
        return [Spec((1, product(x.shape[:-2]), *x.shape[-2:]), x.dtype) for x in shown]
