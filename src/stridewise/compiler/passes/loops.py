"""Removing dead code from branches and loops, and moving loop-invariant steps out of loops."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from stridewise.compiler.program import Program
from stridewise.ir.function import Step
from stridewise.ir.sizes import unknown_symbols
from stridewise.ops.array.casts import Cast
from stridewise.ops.array.reshape import BroadcastTo
from stridewise.ops.control.bodies import Control, live_steps, pick, rewired
from stridewise.ops.control.calls import CustomVjp, Foreign
from stridewise.ops.control.loops import Loop


def tidy_bodies(program: Program) -> Program:
    result = program.with_steps()
    for step in live_steps([*_without_rules(result, program.steps)], program.outputs):
        result.steps.append(_hoisted(result, step, step.op) if isinstance(step.op, Loop) else step)
    return replace(result, steps=live_steps(result.steps, result.outputs))


def _without_rules(program: Program, steps: Iterable[Step]) -> Iterator[Step]:
    """Gradients have been taken, so a call with a rule of its own is now just its steps, and a copy of each result."""
    for step in steps:
        if not isinstance(step.op, CustomVjp) or step.op.body.own_sizes:
            yield step
            continue
        body = step.op.body
        slots = dict(zip(body.inputs, step.inputs, strict=True))
        slots |= {s: program.new_slot(body.specs[s], step.outputs[0]) for inner in body.steps for s in inner.outputs}
        yield from _without_rules(program, [Step(op, pick(slots, a), pick(slots, b)) for op, a, b in body.steps])
        for slot, result in zip(body.outputs, step.outputs, strict=True):
            yield Step(Cast(body.specs[slot].dtype), (slots[slot],), (result,))


def _hoisted(program: Program, step: Step, op: Loop) -> Step:
    """The loop without the steps that read only its shared inputs. Those are added to `program`."""
    body, own = op.body, op.body.own_sizes | op.own_sizes
    outside = dict(zip(body.inputs[::-1][: op.shared], step.inputs[::-1], strict=False))
    moved: list[int] = []
    for inner, inputs, outputs in body.steps:
        # A broadcast is free where it is read, and a loop might never end on inputs that it was not meant for.
        stays = isinstance(inner, BroadcastTo | Control | Foreign)
        stays = stays or bool(own and own & {*inner.new_sizes, *unknown_symbols(inner)})
        if not stays and all(slot in outside for slot in inputs):
            outside |= {slot: program.new_slot(body.specs[slot], step.outputs[0]) for slot in outputs}
            program.steps.append(Step(inner, pick(outside, inputs), pick(outside, outputs)))
            moved += outputs
    op = replace(op, body=rewired(body, [*body.inputs, *moved], body.outputs))  # type: ignore[type-var]
    return Step(op, step.inputs + pick(outside, moved), step.outputs)
