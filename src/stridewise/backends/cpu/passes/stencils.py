"""Formulas that read slices where they lie, so that a stencil and its gradient copy no shifted arrays."""

import math
from collections import defaultdict
from operator import add, sub

from stridewise.backends.cpu.native import native
from stridewise.backends.cpu.ops import SlicedFormula
from stridewise.compiler.passes.simplification import prune
from stridewise.compiler.program import Program
from stridewise.core.dims import known
from stridewise.core.spec import Spec
from stridewise.ir.function import Step
from stridewise.ir.sizes import holds_unknown_size
from stridewise.ops.array.slicing import Slice, SliceGrad
from stridewise.ops.math.fused import Fused

# How many times the elements of one shifted array the padding that several share may have.
_MOST_GROWTH = 1.5


def share_padding(program: Program) -> Program:
    """Copies of one array that are shifted among zeros, as a stencil's gradient makes, become slices of one."""
    groups: dict[tuple[int, Spec], list[tuple[int, ...]]] = defaultdict(list)

    def key(step: Step) -> tuple[int, Spec] | None:
        y, op = program.specs[step.outputs[0]], step.op
        is_shift = isinstance(op, SliceGrad) and set(op.steps) == {1} and not holds_unknown_size(op)
        return (step.inputs[0], y) if is_shift and _has_long_rows(y) else None

    for step in program.steps:
        if (found := key(step)) and not holds_unknown_size(program.specs[found[0]].shape):
            groups[found].append(known(step.op.starts))  # type: ignore[attr-defined]
    result, padded = program.with_steps(), dict[tuple[int, Spec], int]()
    for step in program.steps:
        if (found := key(step)) and len(starts := groups[found]) > 1 and isinstance(op := step.op, SliceGrad):
            last, first = (tuple(map(extreme, *starts)) for extreme in (max, min))
            shape = tuple(map(add, op.shape, map(sub, last, first)))
            if math.prod(shape) <= _MOST_GROWTH * math.prod(known(op.shape)):
                if found not in padded:
                    padded[found] = result.add(SliceGrad(last, shape, op.steps), *step.inputs)
                step = Step(Slice(tuple(map(sub, last, op.starts)), op.shape, op.steps), (padded[found],), step.outputs)
        result.steps.append(step)
    return result


def read_slices(program: Program) -> Program:
    """Let a formula read its sliced operands straight from their source arrays."""
    specs = program.specs
    slices = {
        step.outputs[0]: step
        for step in program.steps
        if isinstance(step.op, Slice)
        and step.op.steps[-1:] == (1,)
        and not holds_unknown_size((step.op, specs[step.inputs[0]].shape))
    }
    result = program.with_steps()
    for step in program.steps:
        op, inputs, outputs = step
        if isinstance(op, Fused) and len(outputs) == 1 and not slices.keys().isdisjoint(inputs):
            y = specs[outputs[0]]
            if y.dtype == op.dtype and _has_long_rows(y) and all(_fits(specs[slot], y) for slot in inputs):
                cuts = tuple([slices[slot].op if slot in slices else None for slot in inputs])
                sources = tuple([slices[slot].inputs[0] if slot in slices else slot for slot in inputs])
                step = Step(SlicedFormula(op, cuts), sources, outputs)  # type: ignore[arg-type]
        result.steps.append(step)
    return prune(result) if slices else program


def _has_long_rows(y: Spec) -> bool:
    if not y.shape or 0 in y.shape or holds_unknown_size(y.shape):
        return False
    return bool(y.shape[-1] * y.dtype.itemsize >= native.least_sliced_row_bytes)


def _fits(x: Spec, y: Spec) -> bool:
    is_whole_or_one = x.shape[-1:] == y.shape[-1:] or set(x.shape) <= {1}
    return x.dtype == y.dtype and is_whole_or_one and not holds_unknown_size(x.shape)
