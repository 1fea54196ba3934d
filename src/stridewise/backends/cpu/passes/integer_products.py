"""Turning products of codes into integer kernels, with the scales and shifts that follow them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stridewise.backends.cpu.integer_ops import IntegerProduct
from stridewise.backends.cpu.lowerings.quantized import Finish, has_integer_kernel
from stridewise.compiler.passes.folding import ADD, DIVIDE, MULTIPLY, SUBTRACT, reshaped
from stridewise.compiler.passes.hoisting import invariant_slots
from stridewise.compiler.program import Program
from stridewise.core.backend import Array
from stridewise.core.dtypes import FLOAT32, INT32
from stridewise.core.op import Op
from stridewise.core.spec import channels_last_order
from stridewise.ir.function import Step
from stridewise.ops.array.casts import Cast
from stridewise.ops.array.reshape import BroadcastTo, Reshape, Transpose
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.quantized.codes import BYTES, INT8, Dequantize
from stridewise.ops.quantized.products import IntegerOp
from stridewise.ops.window.conv import Conv, ConvTranspose

# The kernel itself interleaves the planes of a picture, which has at most so many.
_MOST_PLANES = 4


class Sums(NamedTuple):
    """A value that is (x - x_zero) times (w - w_zero), and then if it is `scaled`, times `multiplier` plus `bias`."""

    op: Conv | ConvTranspose | MatMul
    x: int
    w: int
    x_zero: int
    w_zero: int | None
    channels: int
    scaled: bool = False
    multiplier: int | None = None  # Each of these is one number, or one for each channel.
    bias: int | None = None
    finish: Finish = Finish()
    residual: int | None = None


class Products:
    """Rewrites steps in order. Each leaves its result in the same slot, and what is superseded is pruned later."""

    def __init__(self, program: Program) -> None:
        self.result, self.reads, self.invariant = program.with_steps(), program.reads(), invariant_slots(program)
        self.specs = self.result.specs
        self.writers: dict[int, Step] = {}  # As they were given.
        self.sums: dict[int, Sums] = {}

    def add(self, step: Step) -> None:
        self.writers[step.outputs[0]] = step
        if sums := self._product(step) or self._continued(step):
            self.emit(sums, step.outputs[0])
        else:
            self.result.steps.append(step)

    def emit(self, sums: Sums, y: int) -> None:
        self.sums[y] = sums
        op, x, ndim = sums.op, sums.x, self.specs[y].ndim
        order = tuple(range(ndim)) if self._channel_axis(sums) == -1 else channels_last_order(ndim)
        if not (isinstance(op, MatMul) or op.channels_last or self.specs[x].shape[1] in range(1, _MOST_PLANES + 1)):
            op, x = replace(op, channels_last=True), self.result.add(Transpose(order), x)
        inputs = [x, sums.w, sums.x_zero]
        if sums.w_zero is not None:
            inputs.append(self._for_each_channel(sums, self.result.add(Cast(INT32), sums.w_zero), 0))
        if sums.scaled:
            inputs += [self._for_each_channel(sums, sums.multiplier, 1), self._for_each_channel(sums, sums.bias, 0)]
        if sums.residual is not None:
            inputs.append(self.result.add(Transpose(order), sums.residual))
        finish = sums.finish._replace(has_w_zero=sums.w_zero is not None, scaled=sums.scaled)
        product = self.result.add(IntegerProduct(op, len(inputs), packed=True, finish=finish), *inputs)
        if y in self.result.names:
            self.result.names[product] = self.result.names[y]
        self.result.steps.append(Step(Transpose(tuple(map(order.index, range(ndim)))), (product,), (y,)))

    def sole_sums(self, slot: int) -> Sums | None:
        """The product in `slot`, if only one step reads it."""
        return self.sums.get(slot) if self.reads[slot] == 1 else None

    def scaled_by(self, sums: Sums, op: Op, factor: int) -> Sums:
        multiplier = (
            self.result.constant(np.float32(1)) if sums.multiplier is None and op == DIVIDE else sums.multiplier
        )
        return sums._replace(
            multiplier=factor if multiplier is None else self.result.add(op, multiplier, factor),
            bias=None if sums.bias is None else self.result.add(op, sums.bias, factor),
        )

    def decoded(self, slot: int) -> tuple[int, ...] | None:
        """The codes, scale and zero, if `slot` holds float32 numbers that were 8-bit codes."""
        step = self.writers.get(slot)
        if step and isinstance(step.op, Dequantize) and self.specs[slot].dtype == FLOAT32:
            codes = self.specs[step.inputs[0]]
            return step.inputs if codes.dtype in BYTES and codes.shape == self.specs[slot].shape else None
        return None

    def known(self, slot: int) -> Array | None:
        step = self.writers.get(slot)
        return self.known(step.inputs[0]) if step and isinstance(step.op, Reshape) else self.result.constants.get(slot)

    def _product(self, step: Step) -> Sums | None:
        op = step.op
        if not isinstance(op, IntegerOp | Conv | ConvTranspose | MatMul):
            return None
        x, w, *others = step.inputs
        if isinstance(op, IntegerOp):
            return self._sums(op.plain, x, w, *others) if self._varies_only(others[1], -1) else None
        if isinstance(op, MatMul) and w in self.writers and self.writers[w].op == Transpose((1, 0)):
            op, w = replace(op, transpose_b=not op.transpose_b), self.writers[w].inputs[0]
        if not ((data := self.decoded(x)) and (weights := self.decoded(w))):
            return None
        if any(self.specs[slot].dtype != FLOAT32 for slot in others) or not self._varies_only(data[1], None):
            return None
        ndim = self.specs[w].ndim
        axis = -1 - op.transpose_b if isinstance(op, MatMul) else -ndim + isinstance(op, ConvTranspose)
        if not all(self._varies_only(slot, axis) for slot in weights[1:]):
            return None
        if not (sums := self._sums(op, data[0], weights[0], data[2], weights[2])):
            return None
        multiplier = self.result.add(MULTIPLY, self._flat(data[1]), self._flat(weights[1]))
        return sums._replace(scaled=True, multiplier=multiplier, bias=others[0] if others else None)

    def _sums(self, op: Conv | ConvTranspose | MatMul, x: int, w: int, x_zero: int, w_zero: int) -> Sums | None:
        if w not in self.invariant or not has_integer_kernel(op, self.specs[w]) or not self._varies_only(x_zero, None):
            return None
        shape = self.specs[w].shape
        if isinstance(op, MatMul):
            channels = shape[not op.transpose_b]
        else:
            channels = shape[0] if isinstance(op, Conv) else shape[1] * op.groups
        zeros = self.known(w_zero)
        is_centred = zeros is not None and bool((zeros == (0 if self.specs[w].dtype == INT8 else 128)).all())
        return Sums(op, x, w, self._flat(x_zero), None if is_centred else self._flat(w_zero), int(channels))

    def _continued(self, step: Step) -> Sums | None:
        """The product that takes in a step which only converts, scales or shifts each of its channels."""
        op, inputs, (y, *_) = step
        if op == Cast(FLOAT32) and (sums := self.sole_sums(inputs[0])) and not sums.scaled:
            return sums._replace(scaled=True)
        for x, other in (
            [inputs] if op in (DIVIDE, SUBTRACT) else [inputs, inputs[::-1]] if op in (ADD, MULTIPLY) else []
        ):
            sums = self.sole_sums(x)
            if not sums or self.specs[y] != self.specs[x] or self.specs[y].dtype != FLOAT32:
                continue
            axis = self._channel_axis(sums)
            if not self._varies_only(other, axis if axis < 0 else axis - self.specs[y].ndim):
                continue
            vector = self._flat(other)
            if self.specs[vector].shape not in ((), (sums.channels,)):
                continue
            if op in (MULTIPLY, DIVIDE):
                return self.scaled_by(sums, op, vector)
            if sums.bias is None and op == ADD:
                return sums._replace(bias=vector)
            bias = self.result.constant(np.float32(0)) if sums.bias is None else sums.bias
            return sums._replace(bias=self.result.add(op, bias, vector))
        return None

    def _channel_axis(self, sums: Sums) -> int:
        return -1 if isinstance(sums.op, MatMul) or sums.op.channels_last else 1

    def _varies_only(self, slot: int, axis: int | None) -> bool:
        """Whether a value has one element along all axes but this one, counted from the end."""
        shape = self.specs[slot].shape
        return all(size == 1 or place == axis for place, size in enumerate(shape, -len(shape)))

    def _flat(self, slot: int) -> int:
        return reshaped(self.result, slot, tuple([size for size in self.specs[slot].shape if size != 1]))

    def _for_each_channel(self, sums: Sums, slot: int | None, default: float) -> int:
        channels = sums.channels
        if slot is None:
            return self.result.constant(np.full(channels, default, FLOAT32))
        if not self.specs[slot].ndim and self.specs[slot].dtype == FLOAT32:
            return self.result.add(
                MULTIPLY, slot, self.result.constant(np.ones(channels, FLOAT32))
            )  # It is a native step.
        (count,) = self.specs[slot].shape or (1,)
        if count == channels:
            return reshaped(self.result, slot, (channels,))
        # The groups of a transposed convolution share the values along their weights' second axis.
        return reshaped(self.result, self.result.add(BroadcastTo((channels // count, count)), slot), (channels,))
