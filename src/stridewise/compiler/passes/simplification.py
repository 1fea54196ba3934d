"""Passes that remove work: constants, repeats, steps that change nothing, and steps that nothing reads."""

import functools
import math
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from stridewise.compiler.program import Program
from stridewise.compiler.weights import SMALL_CONSTANT, contents
from stridewise.core.backend import Array
from stridewise.core.dims import Dim
from stridewise.core.dtypes import FLOAT32, FLOAT64
from stridewise.core.op import Op, as_tuple
from stridewise.core.spec import Spec
from stridewise.ir.function import Step, needed_steps
from stridewise.ir.sizes import holds_unknown_size
from stridewise.ops.array.reshape import BroadcastTo
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.nn.pullback import Expandable
from stridewise.ops.quantized.codes import Dequantize
from stridewise.ops.window.max_pool import MaxPool

# The functions that give each power in turn. A quotient is the reciprocal, and a product is with the base.
_EXPONENTS: dict[float | None, tuple[str, ...]] = {
    2: ("square",),
    3: ("square", "multiply"),
    4: ("square", "square"),
    0.5: ("sqrt",),
    -0.5: ("sqrt", "divide"),
    -1: ("divide",),
    -2: ("divide", "square"),
}


def prune(program: Program) -> Program:
    """Drop the steps that no output depends on."""
    return replace(program, steps=needed_steps(program.steps, program.outputs))


def simplify(program: Program) -> Program:
    """Compute small constants, merge common subexpressions, and drop identities."""
    result = program.with_steps()
    same: dict[int, int] = {}
    seen: dict[Hashable, tuple[int, ...]] = {}

    def note_constant(slot: int) -> None:
        if key := contents(result.constants[slot]):
            same[slot] = seen.setdefault(key, (slot,))[0]

    for slot in program.constants.keys() & program.reads().keys():
        note_constant(slot)
    for op, inputs, outputs in program.steps:
        step = _without_power(result, Step(op, tuple([same.get(slot, slot) for slot in inputs]), outputs))
        if (source := _unchanged_input(result, step)) is not None:
            same[outputs[0]] = source
        elif _is_small_constant(result, step):
            arrays = constant_results(step.op, *[result.constants[slot] for slot in step.inputs])
            for slot, array in zip(outputs, arrays, strict=True):
                result.constants[slot] = array
                result.invariant.add(slot)
                note_constant(slot)
        elif (earlier := seen.setdefault(_subexpression(step), outputs)) is not outputs:
            same.update(zip(outputs, earlier, strict=True))
        else:
            result.steps.append(step)
    result.outputs = [same.get(slot, slot) for slot in program.outputs]
    return prune(result)


def constant_results(op: Op, *arrays: Array) -> list[Array]:
    results = [np.array(result, order="C") for result in as_tuple(op(*arrays))]
    for result in results:
        result.flags.writeable = False
    return results


def share_forward_steps(program: Program) -> Program:
    """Where a gradient runs a step again to save more results, let the first save them too, so that the two merge."""
    saving: dict[tuple[Op, tuple[int, ...]], Step] = {}
    for step in program.steps:
        if isinstance(step.op, MaxPool) and step.op.indices:
            saving[replace(step.op, indices=None), step.inputs] = step
        elif isinstance(step.op, Expandable) and step.op.saves:
            saving[replace(step.op, saves=False), step.inputs] = step  # type: ignore[type-var]
    result = program.with_steps()
    for step in program.steps:
        if isinstance(step.op, MaxPool | Expandable) and (twin := saving.get((step.op, step.inputs))):
            saved = twin.outputs[-1]
            step = Step(twin.op, step.inputs, (*step.outputs, result.new_slot(result.specs[saved], saved)))
        result.steps.append(step)
    return result


def drop_broadcasts(program: Program) -> Program:
    """Leave broadcasting to the elementwise step that reads it, where another operand has the full shape."""
    sources = {step.outputs[0]: step.inputs[0] for step in program.steps if isinstance(step.op, BroadcastTo)}
    result = program.with_steps()
    for step in program.steps:
        if isinstance(step.op, Elementwise) and not sources.keys().isdisjoint(step.inputs):
            inputs = tuple([sources.get(slot, slot) for slot in step.inputs])
            if any(program.specs[slot].shape == program.specs[step.outputs[0]].shape for slot in inputs):
                step = step._replace(inputs=inputs)
        result.steps.append(step)
    return prune(result)


def scalar(program: Program, slot: int) -> float | None:
    """The value of a float constant that has one element."""
    array = program.constants.get(slot)
    is_scalar = isinstance(array, np.ndarray) and array.size == 1 and array.dtype in (FLOAT32, FLOAT64)
    return array.item() if is_scalar else None  # type: ignore[union-attr]


@functools.lru_cache(1024)
def size_if_known(spec: Spec) -> float:
    """The number of elements, or infinity."""
    return math.inf if Dim in map(type, spec.shape) else math.prod(spec.shape)  # type: ignore[arg-type]


def _subexpression(step: Step) -> Hashable:
    # Attributes of 0.0 and -0.0 compare equal.
    return step.op, step.inputs, *[math.copysign(1, value) for value in vars(step.op).values() if type(value) is float]


def _without_power(program: Program, step: Step) -> Step:
    """The last step of a common power in products, a root and a quotient, which fuse. It adds the earlier ones."""
    op, (x, *others), outputs = step
    exponent = scalar(program, others[0]) if isinstance(op, Elementwise) and op.function == "power" else None
    if exponent not in _EXPONENTS or program.specs[x] != program.specs[outputs[0]]:
        return step
    y = x
    for function in _EXPONENTS[exponent]:
        first = (
            [program.constant(1, program.specs[x].dtype)] if function == "divide" else [x] * (function == "multiply")
        )
        y = program.add(Elementwise(function), *first, y)
        program.names[y] = program.names[outputs[0]]
    return program.steps.pop()._replace(outputs=outputs)


def _unchanged_input(program: Program, step: Step) -> int | None:
    op, inputs, outputs = step
    kept = op.unchanged_input(*[scalar(program, slot) for slot in inputs])
    return inputs[kept] if kept is not None and program.specs[inputs[kept]] == program.specs[outputs[0]] else None


def _is_small_constant(program: Program, step: Step) -> bool:
    return (
        step.inputs[0] in program.constants
        and all(isinstance(program.constants.get(slot), np.ndarray) for slot in step.inputs)
        and all(size_if_known(program.specs[slot]) <= SMALL_CONSTANT for slot in step.outputs)
        and not holds_unknown_size(step.op)
        and not isinstance(step.op, Dequantize)  # A product may be faster on the codes.
    )
