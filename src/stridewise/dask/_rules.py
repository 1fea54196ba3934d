"""How one step computes a box of its results from boxes of its inputs, going by what its op declares."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from stridewise.core.dims import known
from stridewise.core.facts import Labels, Reach
from stridewise.core.op import Op, as_tuple, inferred_specs
from stridewise.core.spec import Spec
from stridewise.ir.function import Step
from stridewise.ops.array.reshape import BroadcastTo
from stridewise.ops.array.slicing import Slice

Extent: TypeAlias = tuple[int, int]  # The first cell, and the one after the last.
Box: TypeAlias = tuple[Extent, ...]
Chunks: TypeAlias = tuple[tuple[int, ...], ...]


class Placed(NamedTuple):
    """What a step reads and gives, as boxes of the whole arrays."""

    inputs: list[Box]
    results: list[Box]


class _Axis(NamedTuple):
    """The axes of one label. Taking a stride off an end of the inputs takes `factor` cells off the results."""

    size: int
    out: int
    reach: Reach
    wraps: bool = False

    @property
    def is_pointwise(self) -> bool:
        return self.reach == Reach() and self.size == self.out

    def extents(self, wanted: Extent) -> tuple[Extent, Extent]:
        """What to read so that the ends of the cut do not reach `wanted`, and what the op then gives."""
        if self.is_pointwise:
            return wanted, wanted
        (first, end), (before, after, stride, factor) = wanted, known(self.reach)
        low, high = -((before - first * stride) // factor), ((end - 1) * stride + after) // factor + 1
        front = min(low // stride, first // factor)
        back = min((self.size - high) // stride, (self.out - end) // factor)
        if not self.wraps:
            spare = self.size // stride - 2  # An axis of a single window is a special case to some ops.
            front = max(min(front, spare), 0)
            back = max(min(back, spare - front), 0)
        return (front * stride, self.size - back * stride), (front * factor, self.out - back * factor)


class Rule:
    """An axis without a label in `axes` is read, or made, whole. Along those in `wrapped`, a box may pass the ends."""

    def __init__(self, step: Step, specs: Sequence[Spec], wrapped: Collection[int | None] = ()) -> None:
        self.step = step
        self.given, self.made = ([specs[slot] for slot in slots] for slots in (step.inputs, step.outputs))
        self.axes: dict[int | None, _Axis] = {}
        inputs, self.result_labels, reaches = step.op.axis_map(*self.given)
        self.input_labels = list(inputs)
        for label, out in _sizes(self.result_labels, self.made).items():
            size = out if isinstance(step.op, BroadcastTo) else _sizes(inputs, self.given).get(label, 0)
            axis = _Axis(size, out, reaches.get(label, Reach()), label in wrapped)
            if axis.wraps or self._can_shorten(label, axis):
                self.axes[label] = axis
        self.input_labels = [self._unstretched(*pair) for pair in zip(inputs, self.given, strict=True)]

    def place(self, wanted: Sequence[Box | None]) -> Placed:
        """The least that gives the `wanted` box of each result."""
        asked: dict[int | None, Extent] = {}
        for labels, box in zip(self.result_labels, wanted, strict=True):
            for label, extent in zip(labels, box or (), strict=False):
                asked[label] = hull(extent, asked.get(label, extent))
        return self._placed({label: axis.extents(asked[label]) for label, axis in self.axes.items() if label in asked})

    def widened(self, placed: Placed, held: Sequence[Box]) -> Placed:
        """The same without cutting `held` along axes that the op takes cell by cell, so that it can still be fused."""
        if any(spec.dtype.kind != "f" for spec in self.given):
            return placed  # The spare cells are not right, and may be out of range as indices.
        inputs, results = _extents(self.input_labels, placed.inputs), _extents(self.result_labels, placed.results)
        extents = {label: (inputs[label][0], results[label][0]) for label in self.axes.keys() & inputs.keys()}
        extents |= {label: (results[label][0],) * 2 for label in self.axes.keys() - inputs.keys()}
        for label, found in _extents(self.input_labels, held).items():
            if label in self.axes and self.axes[label].is_pointwise and len(set(found)) == 1:
                extents[label] = found[0], found[0]
        return self._placed(extents)

    def op_for(self, placed: Placed) -> Op:
        return self.step.op.resized(shape_of(placed.results[0]))

    def chunks(self, given: Sequence[Chunks]) -> list[Chunks]:
        """The results' chunks, which follow those of the inputs."""
        found = {}
        for labels, chunks in zip(self.input_labels, given, strict=True):
            for label, lengths in zip(labels, chunks, strict=True):
                if label in self.axes and len(lengths) > 1 and label not in found:
                    found[label] = _scaled(lengths, self.axes[label])
        return [
            tuple(found.get(label, (size,)) for label, size in zip(labels, known(spec.shape), strict=True))
            for labels, spec in zip(self.result_labels, self.made, strict=True)
        ]

    def joined_chunks(self, given: Sequence[Chunks]) -> int:
        """How many chunks of an input lie along the axes that it reads whole."""
        return max(
            math.prod(len(lengths) for label, lengths in zip(labels, chunks, strict=True) if label not in self.axes)
            for labels, chunks in zip(self.input_labels, given, strict=True)
        )

    def _placed(self, extents: Mapping[int | None, tuple[Extent, Extent]]) -> Placed:
        def boxes(side: int, all_labels: Sequence[Labels], specs: Sequence[Spec]) -> list[Box]:
            return [
                tuple(extents[a][side] if a in extents else (0, n) for a, n in zip(own, known(x.shape), strict=True))
                for own, x in zip(all_labels, specs, strict=True)
            ]

        return Placed(boxes(0, self.input_labels, self.given), boxes(1, self.result_labels, self.made))

    def _unstretched(self, labels: Labels, spec: Spec) -> Labels:
        """Without the axes that are broadcast."""
        pairs = zip(labels, spec.shape, strict=True)
        return tuple(label if label in self.axes and size == self.axes[label].size else None for label, size in pairs)

    def _can_shorten(self, label: int, axis: _Axis) -> bool:
        """False if the axis is too short, or if an attribute fixes its size."""
        _, _, stride, factor = axis.reach
        if axis.size < (2 if axis.is_pointwise else 3 * stride) or axis.out <= factor:
            return False

        def shortened(all_labels: Sequence[Labels], specs: Sequence[Spec], size: int, cells: int) -> list[Spec]:
            return [
                x._replace(
                    shape=tuple(n - cells * ((a, n) == (label, size)) for a, n in zip(own, x.shape, strict=True))
                )
                for own, x in zip(all_labels, specs, strict=True)
            ]

        given = shortened(self.input_labels, self.given, axis.size, stride)
        made = shortened(self.result_labels, self.made, axis.out, factor)
        try:
            return list(as_tuple(inferred_specs(self.step.op.resized(made[0].shape), *given))) == made
        except ValueError:
            return False


class SliceRule(Rule):
    """A slice moves with its box. Kept as it is, it would read all that it skips."""

    def __init__(self, step: Step, specs: Sequence[Spec], op: Slice) -> None:
        self.step, self.given, self.made = step, [specs[step.inputs[0]]], [specs[step.outputs[0]]]
        self.starts, self.steps = known(op.starts), op.steps
        sizes = zip(known(self.given[0].shape), known(op.sizes), op.steps, strict=True)
        self.axes = {axis: _Axis(size, out, Reach(stride=abs(step))) for axis, (size, out, step) in enumerate(sizes)}
        self.input_labels, self.result_labels = [tuple(self.axes)], (tuple(self.axes),)

    def place(self, wanted: Sequence[Box | None]) -> Placed:
        box, read = wanted[0] or (), []
        for (first, end), start, step in zip(box, self.starts, self.steps, strict=True):
            low, high = sorted((start + first * step, start + (end - 1) * step))
            read.append((low, high + 1))
        return Placed([tuple(read)], [box])

    def widened(self, placed: Placed, held: Sequence[Box]) -> Placed:
        return placed

    def op_for(self, placed: Placed) -> Op:
        starts = [
            0 if step > 0 else size - 1 for size, step in zip(shape_of(placed.inputs[0]), self.steps, strict=True)
        ]
        return Slice(tuple(starts), shape_of(placed.results[0]), self.steps)


def rule_for(step: Step, specs: Sequence[Spec]) -> Rule:
    if isinstance(step.op, Slice) and 0 not in step.op.sizes:
        return SliceRule(step, specs, step.op)
    return Rule(step, specs)


def hull(a: Extent, b: Extent) -> Extent:
    return min(a[0], b[0]), max(a[1], b[1])


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple([end - first for first, end in box])


def _extents(all_labels: Sequence[Labels], boxes: Sequence[Box]) -> dict[int | None, list[Extent]]:
    found: dict[int | None, list[Extent]] = {}
    for labels, box in zip(all_labels, boxes, strict=True):
        for label, extent in zip(labels, box, strict=True):
            found.setdefault(label, []).append(extent)
    return found


def _sizes(all_labels: Sequence[Labels], specs: Sequence[Spec]) -> dict[int, int]:
    found = _extents(all_labels, [tuple((0, size) for size in known(spec.shape)) for spec in specs])
    return {label: max(extents)[1] for label, extents in found.items() if label is not None}


def _scaled(lengths: tuple[int, ...], axis: _Axis) -> tuple[int, ...]:
    """The same chunks if the size stays. Otherwise they are regular, as a store needs."""
    if axis.size == axis.out:
        return lengths
    length = -(-max(lengths) * axis.reach.factor // axis.reach.stride)
    return tuple(min(length, axis.out - first) for first in range(0, axis.out, length))
