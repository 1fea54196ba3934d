"""Finding what depends on no feed, and taking it out of the run."""

from dataclasses import replace

from stridewise.compiler.passes.simplification import size_if_known
from stridewise.compiler.program import Program
from stridewise.ir.function import Step
from stridewise.ir.sizes import holds_unknown_size

# A result may be kept between runs if it has no more elements than this, or than twice its inputs.
_ALWAYS_KEPT = 1 << 16


def mark_invariant(program: Program, trains: bool) -> Program:
    """Constants are invariant. So are variables, unless this is a training step, after which they all change."""
    return replace(program, invariant={*program.constants, *(() if trains else program.variables)})


def is_invariant(program: Program, step: Step, invariant: set[int]) -> bool:
    """Whether `step` reads only slots in `invariant`, and its results are worth keeping."""
    if not invariant.issuperset(step.inputs) or holds_unknown_size(step.op):
        return False
    # The inputs' sizes are known, as those of all invariant values are.
    written = _elements(program, step.outputs)
    return written <= _ALWAYS_KEPT or written <= 2 * _elements(program, step.inputs)


def invariant_slots(program: Program) -> set[int]:
    """The invariant leaves, and all that is derived from them alone."""
    invariant = program.invariant.copy()
    for step in program.steps:
        if is_invariant(program, step, invariant):
            invariant.update(step.outputs)
    return invariant


def separate(program: Program) -> tuple[Program, Program]:
    """The steps of a run, and a program whose outputs are all that the run reads apart from its feeds."""
    invariant = invariant_slots(program)
    run = replace(
        program, steps=[step for step in program.steps if step.outputs[0] not in invariant], invariant=invariant
    )
    stored = invariant | program.variables.keys() | program.constants.keys()
    read = run.reads().keys() & stored
    steps = [step for step in program.steps if step.outputs[0] in invariant]
    derivation = replace(program, feeds=[], steps=steps, outputs=sorted(read))
    run.constants = {slot: array for slot, array in program.constants.items() if slot in read}
    return run, derivation


def _elements(program: Program, slots: tuple[int, ...]) -> float:
    return sum([size_if_known(program.specs[slot]) for slot in slots])
