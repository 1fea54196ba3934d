"""Packing a recurrent layer's weights ahead of the runs, by steps that read only them and so are hoisted."""

from stridewise.backends.cpu.sequence_ops import PackedRecurrence, PackGates
from stridewise.compiler.passes.hoisting import invariant_slots
from stridewise.compiler.program import Program
from stridewise.ir.function import Step
from stridewise.ops.nn.recurrence import Recurrence


def pack_recurrent_weights(program: Program) -> Program:
    invariant, result = invariant_slots(program), program.with_steps()
    for step in program.steps:
        op, weights = step.op, step.inputs[1:3]
        if isinstance(op, Recurrence) and all(w in invariant and 0 not in program.specs[w].shape for w in weights):
            packed = [result.add(PackGates(len(op.cell.gates)), slot) for slot in weights]
            step = Step(PackedRecurrence(op), (*step.inputs, *packed), step.outputs)
        result.steps.append(step)
    return result
