"""One layout through a network. Axes are moved only where a step cannot work in the order that it is given."""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from stridewise.backends.cpu.ops import LayoutConv
from stridewise.compiler.passes.folding import has_one_native_float
from stridewise.compiler.passes.hoisting import invariant_slots
from stridewise.compiler.passes.simplification import prune
from stridewise.compiler.program import Program
from stridewise.core.dims import Shape
from stridewise.core.facts import AxisOrder
from stridewise.core.op import Op
from stridewise.core.spec import Spec, channels_last_order
from stridewise.ir.function import Step
from stridewise.ir.sizes import typical
from stridewise.ops.array.reshape import Reshape, Transpose, axis_runs
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.window.conv import Conv, ConvTranspose, ConvWeightGrad
from stridewise.ops.window.resample import Resample

# A value is held in an order: what lies in memory is `value.transpose(order)`.
Order: TypeAlias = tuple[int, ...]

Entry = TypeVar("Entry")

# With fewer channels than this, vectors along the row are fuller than vectors across channels.
MIN_CHANNELS_LAST = 8


def choose_layouts(program: Program) -> Program:
    """Convolutions write channels last, later steps follow, and a transpose is put off until a step needs it."""
    layouts = _Layouts(program)
    for step in program.steps:
        layouts.add(step)
    layouts.result.outputs = [layouts.fetch(slot) for slot in program.outputs]
    return prune(layouts.result)


class _Layouts:
    def __init__(self, program: Program) -> None:
        self.result, self.specs = program.with_steps(), program.specs
        self.invariant, self.only_outputs = invariant_slots(program), _only_outputs(program)
        self.held: dict[int, tuple[int, Order]] = {}  # The slot and the order in which each value was written.
        self.copies: dict[tuple[int, Order], int] = {}

    def add(self, step: Step) -> None:
        op, first = step.op, step.inputs[0]
        order = self.order(first)
        if isinstance(op, Transpose):
            self.held[step.outputs[0]] = self.fetch(first, order), tuple(map(op.axes.index, order))
        elif isinstance(op, Conv | ConvTranspose | ConvWeightGrad) and has_one_native_float(self.result, step):
            self.add_conv(step, op)
        elif self.held.keys().isdisjoint(step.inputs):
            self.result.steps.append(step)
        elif op.reads_shape_only:
            shaped = self.result.add(Reshape(self.specs[first].shape), self.fetch(first, order))
            self.emit(step, op, [shaped, *map(self.fetch, step.inputs[1:])], ())
        elif isinstance(op, Reshape):
            self.add_reshape(step)
        elif isinstance(op, Resample) and step.outputs[0] in self.only_outputs and self.grows(step):
            self.result.steps.append(step._replace(inputs=(self.fetch(first),)))
        elif isinstance(op, MatMul):
            self.add_matmul(step, op)
        elif (order := self.preferred_order(step)) != _plain(len(order)) and (moved := op.for_axes(AxisOrder(order))):
            self.write(step, moved, order)
        else:
            self.result.steps.append(step._replace(inputs=tuple(map(self.fetch, step.inputs))))

    def grows(self, step: Step) -> bool:
        before, after = (math.prod(typical(self.specs[slot].shape)) for slot in (step.inputs[0], step.outputs[0]))
        return before < after

    def order(self, slot: int) -> Order:
        return self.held[slot][1] if slot in self.held else _plain(self.specs[slot].ndim)

    def fetch(self, slot: int, order: Order | None = None) -> int:
        """A slot that holds the value in `order`, with leading axes of size 1 if that is longer."""
        source, own = self.held.get(slot) or (slot, self.order(slot))
        order = _plain(len(own)) if order is None else order
        if order == own:
            return source
        if (slot, order) not in self.copies:
            extra = len(order) - len(own)
            shape, dtype = (1,) * extra + self.specs[slot].shape, self.specs[slot].dtype
            own, spec = (*range(extra), *(axis + extra for axis in own)), Spec(_permuted(shape, order), dtype)
            op: Op = Transpose(tuple(map(own.index, order)))
            if _keeps_elements(shape, own, order):
                op = Reshape(spec.shape)
            elif extra:
                source = self.result.add(Reshape(_permuted(shape, own)), source)
            self.copies[slot, order] = self.result.new_slot(spec, slot)
            self.result.steps.append(Step(op, (source,), (self.copies[slot, order],)))
        return self.copies[slot, order]

    def emit(self, step: Step, op: Op, inputs: Sequence[int], order: Order) -> None:
        """Add `op` in place of the step's. It writes each result of that rank in `order`."""
        outputs = []
        for slot in step.outputs:
            shape, dtype = self.specs[slot]
            if len(shape) == len(order) and order != _plain(len(order)):
                self.held[slot] = self.result.new_slot(Spec(_permuted(shape, order), dtype), slot), order
            outputs.append(self.held[slot][0] if slot in self.held else slot)
        self.result.steps.append(Step(op, tuple(inputs), tuple(outputs)))

    def write(self, step: Step, op: Op, order: Order) -> None:
        """The same, with the inputs in that order too, as far as they have its axes. A number stays as it is."""
        specs, orders = [self.specs[slot] for slot in step.inputs], list[Any]()
        if op.is_elementwise:
            for slot, (shape, _) in zip(step.inputs, specs, strict=True):
                is_number = set(shape) <= {1} and (slot not in self.held or len(shape) < len(order))
                orders.append(None if is_number else order)
            orders.append(order)
        else:
            inputs, results, _ = step.op.axis_map(*specs)
            for labels in (*inputs, results[0]):
                is_table = len(labels) < len(order) and set(labels) == {None}
                orders.append(_plain(len(labels)) if is_table else AxisOrder(order).of_operand(labels, inputs[0]))
        self.emit(step, op, list(map(self.fetch, step.inputs, orders)), orders[-1])

    def preferred_order(self, step: Step) -> Order:
        """The order in which most of the step's largest inputs lie. In a tie, channels last wins."""
        if len(step.inputs) == 1:
            return self.order(step.inputs[0])
        ndim = max(self.specs[slot].ndim for slot in step.inputs)
        voters = [slot for slot in step.inputs if self.specs[slot].ndim == ndim and slot not in self.invariant]
        if len(orders := set(map(self.order, voters))) == 1:
            return orders.pop()
        extents = {slot: len(self.specs[slot].shape) - self.specs[slot].shape.count(1) for slot in voters}
        largest = max(extents.values(), default=0)
        votes = Counter([self.order(slot) for slot, extent in extents.items() if extent == largest])
        last = [channels_last_order(ndim)] if ndim > 2 and channels_last_order(ndim) in votes else []
        return max([*last, _plain(ndim), *votes], key=votes.__getitem__)

    def add_conv(self, step: Step, op: Conv | ConvTranspose | ConvWeightGrad) -> None:
        """A convolution reads and writes either layout at no cost."""
        ndim, y = self.specs[step.inputs[0]].ndim, step.outputs[0]
        first, last = (_first(ndim), _plain(ndim)) if op.channels_last else (_plain(ndim), channels_last_order(ndim))
        images = step.inputs[: 1 + isinstance(op, ConvWeightGrad)]
        orders = [first if self.order(slot) == first else last for slot in images]
        inputs = [*map(self.fetch, images, orders), *map(self.fetch, step.inputs[len(images) :])]
        order = _plain(ndim)
        if not isinstance(op, ConvWeightGrad):
            channels = self.specs[y].shape[last[-1]]
            if y not in self.only_outputs and isinstance(channels, int) and channels >= MIN_CHANNELS_LAST:
                order = last
            orders.append(order)
        op = replace(op, channels_last=False) if op.channels_last else op
        self.emit(step, LayoutConv(op, len(inputs), nhwc=(orders[0] == last, orders[1] == last)), inputs, order)

    def add_matmul(self, step: Step, op: MatMul) -> None:
        orders = [self.order(slot) for slot in step.inputs]
        swaps = [order.index(len(order) - 1) < len(order) - 1 == order.index(len(order) - 2) for order in orders]
        inputs = [
            self.fetch(slot, (*range(len(order) - 2), len(order) - 1, len(order) - 2) if swap else None)
            for slot, order, swap in zip(step.inputs, orders, swaps, strict=True)
        ]
        self.emit(step, MatMul(op.transpose_a != swaps[0], op.transpose_b != swaps[1]), inputs, ())

    def add_reshape(self, step: Step) -> None:
        """Axes that a reshape merges or splits must lie together, but such runs may lie in any order."""
        (x,), (y,) = step.inputs, step.outputs
        own, source, target = self.order(x), self.specs[x].shape, self.specs[y].shape
        runs = axis_runs(source, target)
        # Where they do not, the fastest axis stays the fastest.
        places = [max([own.index(axis) for axis in axes if source[axis] != 1], default=-1) for axes, _ in runs]
        runs = [run for _, run in sorted(zip(places, runs, strict=True), key=operator.itemgetter(0))]
        before, after = (tuple(itertools.chain.from_iterable(run[side] for run in runs)) for side in (0, 1))
        if len(target) > 2 and _keeps_elements(target, after, channels_last_order(len(target))):
            after = channels_last_order(len(target))
        elif _keeps_elements(target, after, _plain(len(target))):
            after = _plain(len(target))
        self.emit(step, Reshape(_permuted(target, after)), [self.fetch(x, before)], after)


def _only_outputs(program: Program) -> set[int]:
    """The values that only become outputs, elementwise, and so are best written in the user's own order."""
    leaving, staying = set(program.outputs), set[int]()
    for op, inputs, outputs in reversed(program.steps):
        passes_on = op.is_elementwise and outputs[0] in leaving and outputs[0] not in staying
        (leaving if passes_on else staying).update(inputs)
    return leaving - staying


def _keeps_elements(shape: Shape, order: Order, other: Order) -> bool:
    return [axis for axis in order if shape[axis] != 1] == [axis for axis in other if shape[axis] != 1]


def _permuted(entries: Sequence[Entry], order: Order) -> tuple[Entry, ...]:
    return tuple([entries[axis] for axis in order])


@functools.cache
def _plain(ndim: int) -> Order:
    return tuple(range(ndim))


def _first(ndim: int) -> Order:
    return (0, ndim - 1, *range(1, ndim - 1))
