"""Specialising a loop's body on the assumption that the sizes it computes are the same in every iteration."""

from collections.abc import Mapping
from dataclasses import replace
from operator import sub

import numpy as np

from stridewise.compiler.program import Program
from stridewise.core.backend import Array
from stridewise.core.values import spec_of
from stridewise.ir.sizes import Substitution
from stridewise.ops.array.gather import Gather
from stridewise.ops.array.reshape import Reshape
from stridewise.ops.general import AsSizes
from stridewise.ops.math.elementwise import Elementwise


def assuming(program: Program, sizes: Mapping[str, int], may_stop: bool) -> Program:
    """`program` with these sizes in place of its `AsSizes` steps. Where one differs, an index is out of range.

    Its last output says whether to go on. Unless `program` already `may_stop`, that one is added.
    """
    substitution, result = Substitution(sizes), program.with_steps()
    result.specs[:] = map(substitution, program.specs)

    def constant(array: Array, like: int) -> int:
        result.constants[slot := result.new_slot(spec_of(array), like)] = array
        return slot

    holds = constant(np.ones((), bool), program.outputs[0])
    for step in program.steps:
        if not isinstance(op := step.op, AsSizes):
            result.steps.append(step._replace(op=substitution(op)))
            continue
        (x,), found = step.inputs, [sizes[name] for name in op.new_sizes]
        expected = np.array([*map(sub, found[::2], found[1::2])] if op.signed else found, result.specs[x].dtype)
        errors = result.add(Elementwise("subtract"), result.add(Reshape(expected.shape), x), constant(expected, x))
        for position in range(len(expected)):
            error = result.add(Gather(0), errors, constant(np.array(position), x))
            holds = result.add(Gather(0, from_end=False), result.add(Reshape((1,)), holds), error)
    if not may_stop:
        return replace(result, outputs=[*program.outputs, holds])
    goes_on = result.add(Elementwise("logical_and"), program.outputs[-1], holds)
    return replace(result, outputs=[*program.outputs[:-1], goes_on])
