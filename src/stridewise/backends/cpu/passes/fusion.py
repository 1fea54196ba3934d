"""Joining elementwise steps into formulas, each of which is one pass over memory."""

import itertools

from stridewise.compiler.passes.simplification import scalar
from stridewise.compiler.program import Program
from stridewise.core.dtypes import FLOAT32, FLOAT64, DType
from stridewise.core.formula import Formula, Term, constant
from stridewise.ir.function import Step
from stridewise.ops.array.casts import Cast
from stridewise.ops.general import BOOL
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.math.fused import Fused, can_fuse

# So many steps stay within the native limits on operands and temporaries, however they are joined.
MAX_STEPS = 20

_MOST_REPEATS = 2
_NO_FORMULA = -1


def fuse_elementwise(program: Program) -> Program:
    """A step joins its readers' formula if they all have the same one, and it would not be repeated by broadcasting.

    A function of one array that is kept anyway joins each of several, since reading that array costs no more than
    reading the step's result. So an activation's gradient needs nothing stored but its input.
    """
    steps, repeatable = program.steps, _functions_of_shared_arrays(program)
    groups: dict[int, list[Step]] = {}  # By the number of the last step, which gives the result; in reverse.
    dtypes: dict[int, DType] = {}
    readers: dict[int, set[int]] = {slot: {_NO_FORMULA} for slot in program.outputs}
    joined = set()

    def fits(step: Step, dtype: DType, group: int) -> bool:
        has_room = group != _NO_FORMULA and len(groups[group]) < MAX_STEPS
        is_alike = has_room and (BOOL in (dtype, dtypes[group]) or dtype == dtypes[group])
        return is_alike and _have_one_extent(program, step, groups[group][0])

    for number in reversed(range(len(steps))):
        step, homes = steps[number], {_NO_FORMULA}
        if (dtype := _computed_type(program, step)) is not None:
            homes = readers.get(step.outputs[0], homes)
            most = _MOST_REPEATS if step.outputs[0] in repeatable else 1
            if len(homes) > most or not all(fits(step, dtype, group) for group in homes):
                homes, groups[number], dtypes[number] = {number}, [], BOOL
            for group in homes:
                groups[group].append(step)
                dtypes[group] = dtypes[group] if dtype == BOOL else dtype
            joined.add(number)
        for slot in step.inputs:
            readers.setdefault(slot, set()).update(homes)
    result = program.with_steps()
    for number, step in enumerate(steps):
        if number in groups:
            dtype = FLOAT32 if dtypes[number] == BOOL else dtypes[number]
            result.steps.append(_fused(program, groups[number][::-1], dtype))
        elif number not in joined:
            result.steps.append(step)
    return result


def _functions_of_shared_arrays(program: Program) -> set[int]:
    """The values that follow elementwise from numbers and from one array that has several readers."""
    reads, found = program.reads(), set[int]()
    for op, inputs, outputs in program.steps:
        arrays = {slot for slot in inputs if scalar(program, slot) is None} if isinstance(op, Elementwise) else set()
        if len(arrays) == 1 and any(slot in found or reads[slot] > 1 for slot in arrays):
            found.add(outputs[0])
    return found


def _computed_type(program: Program, step: Step) -> DType | None:
    """The type that a step works in, if a formula can hold it."""
    given, dtype = program.specs[step.inputs[-1]].dtype, program.specs[step.outputs[0]].dtype
    if isinstance(step.op, Cast):
        return dtype if given == BOOL and dtype in (FLOAT32, FLOAT64) else None
    return given if isinstance(step.op, Elementwise) and can_fuse(step.op.function, given) else None


def _have_one_extent(program: Program, *steps: Step) -> bool:
    """Whether the steps' results are broadcast along the same axes, counted from the last."""
    a, b = [program.specs[step.outputs[0]].shape for step in steps]
    return a == b or all((m == 1) == (n == 1) for m, n in itertools.zip_longest(a[::-1], b[::-1], fillvalue=1))


def _fused(program: Program, steps: list[Step], dtype: DType) -> Step:
    made, outputs = {step.outputs[0] for step in steps}, steps[-1].outputs
    read = dict.fromkeys(slot for step in steps for slot in step.inputs if slot not in made)
    literals = {slot: value for slot in read if (value := scalar(program, slot)) is not None}
    # A constant stays an operand if the result has its rank from it.
    if all(program.specs[slot].ndim < program.specs[outputs[0]].ndim for slot in read.keys() - literals.keys()):
        literals = {}
    operands = [slot for slot in read if slot not in literals]
    values = {slot: number for number, slot in enumerate([*operands, *literals, *(s.outputs[0] for s in steps)])}
    terms = [constant(value) for value in literals.values()]
    terms += [Term(step.op.label, tuple([values[slot] for slot in step.inputs])) for step in steps]
    return Step(Fused(Formula(tuple(terms), (len(values) - 1,)), dtype), tuple(operands), outputs)
