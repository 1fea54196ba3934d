"""Convolving the parts of a concatenation where they lie, and an enlarged image before it is enlarged."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from types import ModuleType

from stridewise.backends.cpu.passes.layout import MIN_CHANNELS_LAST
from stridewise.compiler.passes.folding import ADD, has_one_native_float
from stridewise.compiler.passes.hoisting import invariant_slots
from stridewise.compiler.passes.simplification import prune
from stridewise.compiler.program import Program
from stridewise.core.backend import Array
from stridewise.core.dims import Dim, Shape, Size, known
from stridewise.core.op import Op
from stridewise.core.spec import Spec, spatial_axes
from stridewise.core.window import Window
from stridewise.ir.function import Step
from stridewise.ir.sizes import typical
from stridewise.ops.array.slicing import Concatenate, Slice
from stridewise.ops.general import GeneralOp, replaced
from stridewise.ops.window.conv import Conv, ConvTranspose
from stridewise.ops.window.resample import Resample

# Larger weights of a transposed convolution take as long to fetch as they save. Small ones may grow at will.
_MOST_WEIGHTS, _FEW_WEIGHTS = 1 << 19, 1 << 16

# Each further part writes and reads the result once more. The copy that it saves must be so many times larger.
_COPY_OVER_RESULT = 3


@dataclass(frozen=True)
class RepeatedTaps(GeneralOp):
    """w -> the weights of the transposed convolution that does as w does on cells repeated by `factors`"""

    name = "repeated_taps"

    factors: tuple[int, ...]

    def infer(self, w: Spec) -> Spec:
        kernel = [taps + factor - 1 for taps, factor in zip(w.shape[2:], self.factors, strict=True)]
        return Spec((w.shape[1], w.shape[0], *kernel), w.dtype)

    def compute(self, xp: ModuleType, w: Array) -> Array:
        w = xp.flip(w.T, tuple(range(w.ndim - 2)))  # With the taps first, each sum runs over long rows.
        for axis, factor in enumerate(self.factors[::-1]):
            wider = xp.zeros(replaced(w.shape, axis, w.shape[axis] + factor - 1), w.dtype)
            for shift in range(factor):
                wider[*[slice(None)] * axis, shift : shift + w.shape[axis]] += w
            w = wider
        return w.T.swapaxes(0, 1)


def convolve_parts(program: Program) -> Program:
    """A convolution of joined channels is a sum of one for each part, as in a U-Net's decoder."""
    invariant, layers = invariant_slots(program), defaultdict[int, list[Step]](list)
    for step in program.steps:
        is_dense = isinstance(step.op, Conv) and step.op.groups == 1 and has_one_native_float(program, step)
        if is_dense and invariant.issuperset(step.inputs[1:]) and step.inputs[0] not in invariant:
            layers[step.inputs[0]].append(step)
    splitter = _Splitter(program)
    for step in program.steps:
        readers = layers.get(step.inputs[0], []) if isinstance(step.op, Conv) else []
        if not (step in readers and splitter.split(step, readers)):
            splitter.result.steps.append(step)
    return prune(splitter.result)


class _Splitter:
    def __init__(self, program: Program) -> None:
        self.result, self.reads = program.with_steps(), program.reads()
        self.specs, self.writers = self.result.specs, {step.outputs[0]: step for step in program.steps}

    def split(self, step: Step, readers: list[Step]) -> bool:
        """Add the steps that stand for one of the convolutions that read an image, if there are better ones."""
        op, (x, w, *bias), (y,) = step
        assert isinstance(op, Conv)
        axis, shape = self.specs[x].ndim - 1 if op.channels_last else 1, known(self.specs[w].shape)
        is_joined = x in self.writers and self.writers[x].op == Concatenate(axis) and self.reads[x] == len(readers)
        parts = self.writers[x].inputs if is_joined else (x,)
        widths = [self.specs[part].shape[axis] for part in parts]
        if Dim in map(type, widths) or min(shape[0], *known(tuple(widths))) < MIN_CHANNELS_LAST:
            return False
        shortcuts = [self._shortcut(op, part, shape[0], int(width)) for part, width in zip(parts, widths, strict=True)]
        # Neighbours without a shortcut stay joined, unless their copy costs more than a sum would.
        copied, *written = (math.prod(typical(self.specs[s].shape)) for s in (x, *(r.outputs[0] for r in readers)))
        is_apart = copied >= _COPY_OVER_RESULT * (len(parts) - 1) * sum(written)
        runs = itertools.groupby(range(len(parts)), lambda n: n if is_apart or shortcuts[n] else None)
        groups = sorted((list(run) for _, run in runs), key=lambda group: not shortcuts[group[0]])
        if len(groups) == 1 and not shortcuts[0]:
            return False
        # The concatenation would have refused parts of other sizes, which a sum might broadcast.
        pairs = [(replaced(self.specs[part].shape, axis), replaced(self.specs[x].shape, axis)) for part in parts]
        pairs += [pair for shortcut in shortcuts if shortcut for pair in shortcut[1]]
        if (guesses := [(a, b) for a, b in pairs if a != b]) and self.result.guessed is None:
            return False
        if guesses:
            self.result.guessed = (*(self.result.guessed or ()), *guesses)

        total, starts = None, list(itertools.accumulate(widths, initial=0))
        for group in groups:
            start, stop = starts[group[0]], starts[group[-1] + 1]
            cut = Slice(replaced((0,) * len(shape), 1, start), replaced(shape, 1, stop - start), (1,) * len(shape))
            weights = [self.result.add(cut, w) if is_joined else w, *(bias if group is groups[-1] else ())]
            if shortcut := shortcuts[group[0]]:
                term = self._before_enlarging(op, self.writers[parts[group[0]]], shortcut[0], weights, y)
            else:
                part = self.result.add(Concatenate(axis), *[parts[n] for n in group]) if group[1:] else parts[group[0]]
                term = self._add(op, [part, *weights], y)
            total = term if total is None else self._add(ADD, [term, total], y)
        self.result.steps.append(self.result.steps.pop()._replace(outputs=(y,)))
        return True

    def _add(self, op: Op, inputs: list[int], like: int) -> int:
        self.result.steps.append(Step(op, tuple(inputs), (slot := self.result.new_slot(self.specs[like], like),)))
        return slot

    def _shortcut(
        self, op: Conv, part: int, filters: int, channels: int
    ) -> tuple[tuple[int, ...], list[tuple[Shape, Shape]]] | None:
        """If the part repeats the cells of an image that is better convolved: how often, and what that rests on."""
        step, window = self.writers.get(part), op.window
        if not (step and type(step.op) is Resample and has_one_native_float(self.result, step)):
            return None
        resample, source, target = step.op, self.specs[step.inputs[0]].shape, self.specs[part].shape
        if resample.mode != "nearest" or resample.region or resample.coordinates == "align_corners":
            return None
        factors, space = [*map(_factor, source, target)], spatial_axes(len(source), op.channels_last)
        own = tuple(factors[axis] for axis in space)
        if 0 in factors or math.prod(factors) != math.prod(own) or {*window.stride, *window.dilation} != {1}:
            return None
        pairs: list[tuple[Shape, Shape]] = [(tuple(n * f for n, f in zip(source, factors, strict=True)), target)]
        scales = tuple(float(factors[axis]) for axis in resample.axes)
        for scale, factor in zip(resample.scale or (), scales, strict=False):
            if isinstance(scale, tuple):
                pairs.append((scale[:1], (scale[1] * int(factor),)))
            elif scale != factor:
                return None
        sample = replace(resample, size=(), scale=resample.scale and scales)
        if max(own) == 1 or not sample.only_repeats([3] * len(source), [3 * factor for factor in factors]):
            return None
        taps = math.prod(taps + factor - 1 for taps, factor in zip(window.kernel, own, strict=True))
        most = _MOST_WEIGHTS if taps <= 2 * math.prod(window.kernel) else _FEW_WEIGHTS
        pays = filters <= 2 * channels if _is_pointwise(window) else taps * filters * channels <= most
        return (own, pairs) if pays else None

    def _before_enlarging(self, op: Conv, enlarging: Step, factors: tuple[int, ...], weights: list[int], y: int) -> int:
        (x,), window, last = enlarging.inputs, op.window, op.channels_last
        space = spatial_axes(self.specs[x].ndim, last)
        size = tuple(self.specs[y].shape[axis] for axis in space)
        if _is_pointwise(window):
            return self._add(Resample(tuple(space), size), [self.result.add(op, x, *weights)], y)
        pads = window.pads(tuple(self.specs[enlarging.outputs[0]].shape[axis] for axis in space))
        padding = tuple((k - 1 - before, k - 1 - after) for k, (before, after) in zip(window.kernel, pads, strict=True))
        w = self.result.add(RepeatedTaps(factors), weights[0])
        wider = Window(known(self.specs[w].shape[2:]), factors, window.dilation, padding)
        return self._add(ConvTranspose(wider, size, channels_last=last), [x, w, *weights[1:]], y)


def _is_pointwise(window: Window) -> bool:
    return max(window.kernel) == 1 and (isinstance(window.padding, str) or set(window.padding) == {(0, 0)})


def _factor(source: Size, target: Size) -> int:
    """The whole number of times that `target` seems to be `source`, or 0."""
    if isinstance(source, Dim) != isinstance(target, Dim):
        return 0
    cells, outputs = typical((source, target))
    return outputs // cells if min(cells, outputs) > 0 and outputs % cells == 0 else 0
