"""One copy in place of several slices, concatenations and transposes."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stridewise.backends.cpu.ops import Pick, Views
from stridewise.compiler.passes.folding import has_one_native_float
from stridewise.compiler.passes.simplification import prune
from stridewise.compiler.program import Program
from stridewise.core.backend import Array
from stridewise.core.dims import Dim, Shape, known, product
from stridewise.core.dtypes import INT64
from stridewise.core.op import Op
from stridewise.core.spec import Spec
from stridewise.ir.function import Step
from stridewise.ops.array.creation import Arange
from stridewise.ops.array.gather import Gather
from stridewise.ops.array.reshape import Reshape, Transpose, axis_runs
from stridewise.ops.array.slicing import Concatenate, Slice
from stridewise.ops.general import ViewOp

# Rows are followed element by element, so they may hold at most so many.
_LONGEST_ROW = 4096

# A shorter vector takes less time to copy than its position takes to read.
_SHORTEST_VECTOR = 16


class _Row(NamedTuple):
    """Where each element of a value's rows comes from. The first `lead` axes count the rows."""

    lead: int
    origins: Array  # In the shape of the other axes: a slot times `_LONGEST_ROW`, plus a position in that slot's row.


def merge_gathers(program: Program) -> Program:
    """Steps that move whole vectors of one array, as a roll and a cut into windows do, become one gather.

    The same steps move the vectors' positions instead. Those follow from the sizes alone, so a plan keeps them.
    """
    moves = {step.outputs[0]: step for step in program.steps if _moves_vectors(program, step)}
    written = set(program.outputs).union(*(step.inputs for step in program.steps if step.outputs[0] not in moves))
    for y, (op, inputs, _) in reversed(moves.items()):
        written.update(inputs if isinstance(op, Reshape) and y in written else ())
    chains: dict[int, tuple[int, dict[int, Step]]] = {}  # For a value that need not be written: its source and steps.
    result = program.with_steps()
    for step in program.steps:
        y = step.outputs[0]
        found = [chains.get(slot, (slot, {})) for slot in step.inputs] if y in moves else []
        if len({source for source, _ in found}) == 1:
            source, chain = found[0][0], {slot: own for _, steps in found for slot, own in steps.items()} | {y: step}
            if y not in written:
                chains[y] = source, chain
            elif not isinstance(step.op, Reshape) and _copies_twice(program, list(chain.values())):
                step = _gathered(result, source, chain)
        result.steps.append(step)
    return prune(result)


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


def _moves_vectors(program: Program, step: Step) -> bool:
    """Whether the step only moves what lies along the last axis, as a whole."""
    if not isinstance(step.op, Concatenate | Reshape | Slice | Transpose) or not has_one_native_float(program, step):
        return False
    shapes = [program.specs[slot].shape for slot in (*step.inputs, *step.outputs)]
    width = shapes[0][-1] if min(map(len, shapes)) > 1 else 0
    is_whole = isinstance(width, int) and width >= _SHORTEST_VECTOR and all(shape[-1] == width for shape in shapes)
    return is_whole and (isinstance(step.op, Concatenate) or _keeps(step.op, len(shapes[0]) - 1))


def _copies_twice(program: Program, steps: list[Step]) -> bool:
    """Whether the steps would, after `merge_views`."""
    copied = {step.outputs[0] for step in steps if not isinstance(step.op, Reshape)}
    shapes = [
        (program.specs[x].shape, program.specs[y].shape) for op, (x, *_), (y,) in steps[1:] if isinstance(op, Reshape)
    ]
    is_cut = any(isinstance(step.op, Concatenate) for step in steps) or not all(only_splits(*pair) for pair in shapes)
    return len(copied) > 1 and is_cut


def _gathered(program: Program, source: int, chain: dict[int, Step]) -> Step:
    """The gather that gives the last result of `chain`. This adds the steps that give its positions."""
    *lead, width = program.specs[source].shape
    numbers = program.add(Arange(0, product(lead)), program.constant(0, INT64))
    program.names[numbers] = program.names[source]
    positions = {source: program.add(Reshape((*lead, 1)), numbers)}
    for y, (op, inputs, _) in chain.items():
        shape = (*program.specs[y].shape[:-1], 1)
        op = Reshape(shape) if isinstance(op, Reshape) else replace(op, sizes=shape) if isinstance(op, Slice) else op
        positions[y] = program.new_slot(Spec(shape, INT64), y)
        program.steps.append(Step(op, tuple([positions[slot] for slot in inputs]), (positions[y],)))
    table = program.add(Reshape((product(lead), width)), source)
    return Step(Gather(0), (table, program.add(Reshape(shape[:-1]), positions[y])), (y,))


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
    """Whether reshaping from `source` to `target` merges no axes, apart from those of size 1."""
    return all(sum([source[axis] != 1 for axis in axes]) <= 1 for axes, _ in axis_runs(source, target))
