"""One copy in place of several slices, concatenations and transposes."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from stridewise.backends.cpu.ops import Pick, Views
from stridewise.compiler.passes.folding import has_one_native_float
from stridewise.compiler.passes.simplification import prune
from stridewise.compiler.program import Program
from stridewise.core.backend import Array
from stridewise.core.dims import Dim, Shape, known
from stridewise.core.op import Op
from stridewise.ir.function import Step
from stridewise.ops.array.reshape import Reshape, Transpose, axis_runs
from stridewise.ops.array.slicing import Concatenate, Slice
from stridewise.ops.general import ViewOp

# Rows are followed element by element, so they may hold at most so many.
_LONGEST_ROW = 4096


class _Row(NamedTuple):
    """Where each element of a value's rows comes from. The first `lead` axes count the rows."""

    lead: int
    origins: Array  # In the shape of the other axes: a slot times `_LONGEST_ROW`, plus a position in that slot's row.


def merge_picks(program: Program) -> Program:
    """Steps that only rearrange the last axes, as those on channels do, read past one another to the first sources."""
    leads = {step.outputs[0]: _lead(program, step) for step in program.steps}
    # What must be written anyway is the better source, being one array.
    written = set(program.outputs)
    for op, inputs, (y, *_) in reversed(program.steps):
        if leads[y] is None or (isinstance(op, Reshape) and y in written):
            written.update(inputs)
    rows: dict[int, _Row] = {}
    result = program.with_steps()
    for step in program.steps:
        y, lead = step.outputs[0], leads[step.outputs[0]]
        if lead is not None:
            sources = {slot: rows[slot] for slot in step.inputs if slot in rows and slot not in written}
            lead = min([lead, *(row.lead for row in sources.values())])
            sources = {slot: row for slot, row in sources.items() if row.lead == lead}
            is_free = isinstance(step.op, Reshape)
            if (sources or not is_free) and (row := _followed(program, step, lead, sources)):
                rows[y] = row
                step = _pick(row, y) if sources and not is_free else step
        result.steps.append(step)
    return prune(result)


def merge_views(program: Program) -> Program:
    """A view of a view becomes one step, unless something else needs the first."""
    specs, written = program.specs, set(program.outputs)
    for op, inputs, (y, *_) in reversed(program.steps):
        splits = isinstance(op, Reshape) and y not in written and only_splits(specs[inputs[0]].shape, specs[y].shape)
        if not (splits or isinstance(op, ViewOp)):
            written.update(inputs)
    chains: dict[int, tuple[int, tuple[ViewOp | Reshape, ...]]] = {}
    result = program.with_steps()
    for step in program.steps:
        op, (x, *_), (y, *_) = step
        if isinstance(op, ViewOp) or (isinstance(op, Reshape) and x in chains):
            source, earlier = chains.get(x, (x, ()))
            if y not in written:
                chains[y] = source, (*earlier, op)
            if earlier and isinstance(op, ViewOp):
                step = Step(Views((*earlier, op)), (source,), (y,))
        result.steps.append(step)
    return prune(result)


def _lead(program: Program, step: Step) -> int | None:
    """How many leading axes a step leaves alone, if it only moves elements within short rows of known length."""
    op = step.op
    if not isinstance(op, Concatenate | Reshape | Slice | Transpose) or not has_one_native_float(program, step):
        return None
    shapes = [program.specs[slot].shape for slot in (*step.inputs, *step.outputs)]
    columns = enumerate(zip(*shapes, strict=False))
    kept = itertools.takewhile(lambda column: len(set(column[1])) == 1 and _keeps(op, column[0]), columns)
    lead = len(list(kept))
    return lead if _has_short_rows(shapes, lead) else None


def _keeps(op: Op, axis: int) -> bool:
    if isinstance(op, Slice):
        return (op.starts[axis], op.steps[axis]) == (0, 1)
    return op.axes[axis] == axis if isinstance(op, Transpose) else not isinstance(op, Concatenate) or axis < op.axis


def _has_short_rows(shapes: list[Shape], lead: int) -> bool:
    """And several, since a piece costs much more in the first row than in the others."""
    tails = [shape[lead:] for shape in shapes]
    is_short = all(Dim not in map(type, tail) and 0 < math.prod(known(tail)) <= _LONGEST_ROW for tail in tails)
    return is_short and any(size != 1 for size in shapes[0][:lead])


def _followed(program: Program, step: Step, lead: int, rows: dict[int, _Row]) -> _Row | None:
    """The step's result, from the `rows` of those inputs that need not be written."""
    op, inputs, (y,) = step
    shapes = [program.specs[slot].shape for slot in (*inputs, y)]
    if not _has_short_rows(shapes, lead) or (isinstance(op, Slice) and Dim in map(type, op.starts)):
        return None
    *tails, tail = (known(shape[lead:]) for shape in shapes)
    parts = [
        rows[slot].origins if slot in rows else slot * _LONGEST_ROW + np.arange(math.prod(own)).reshape(own)
        for slot, own in zip(inputs, tails, strict=True)
    ]
    if isinstance(op, Concatenate):
        op = Concatenate(op.axis - lead)
    elif isinstance(op, Slice):
        op = Slice(op.starts[lead:], tail, op.steps[lead:])
    elif isinstance(op, Transpose):
        op = Transpose(tuple(axis - lead for axis in op.axes[lead:]))
    else:
        op = Reshape(tail)
    return _Row(lead, op.compute(np, *parts))


def _pick(row: _Row, y: int) -> Step:
    origins = row.origins.ravel()
    slots, positions = np.divmod(origins, _LONGEST_ROW)
    starts = np.flatnonzero((np.diff(origins, prepend=-2) != 1) | (positions == 0))
    sources, parts = np.unique(slots[starts], return_inverse=True)
    pieces = zip(parts.tolist(), positions[starts].tolist(), np.diff(starts, append=origins.size).tolist(), strict=True)
    return Step(Pick(row.lead, row.origins.shape, tuple(pieces)), tuple(sources.tolist()), (y,))


def only_splits(source: Shape, target: Shape) -> bool:
    return all(sum([source[axis] != 1 for axis in axes]) <= 1 for axes, _ in axis_runs(source, target))
