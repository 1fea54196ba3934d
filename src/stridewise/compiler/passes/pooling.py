"""Taking a ReLU's gradient on the few values that the max pool after it has kept."""

from stridewise.compiler.passes.simplification import prune, scalar
from stridewise.compiler.program import Program
from stridewise.ir.function import Step
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.window.max_pool import MaxPool
from stridewise.ops.window.unpool import Unpool

_GREATER, _WHERE = Elementwise("greater"), Elementwise("where")


def mask_before_unpooling(program: Program) -> Program:
    """where(x > c, unpool(dy), 0) is unpool(where(max_pool(x) > c, dy, 0)), since only the maxima get any of dy."""
    writers, specs = {slot: step for step in program.steps for slot in step.outputs}, program.specs
    reads, result = program.reads(), program.with_steps()

    def moved(mask: int, dx: int, zero: int, masked: int) -> Step | None:
        if not (mask in writers and dx in writers and reads[dx] == 1 and specs[dx] == specs[masked]):
            return None
        compare, unpool = writers[mask], writers[dx]
        if compare.op != _GREATER or not isinstance(unpool.op, Unpool) or scalar(program, zero) != 0:
            return None
        (x, bound), (dy, indices) = compare.inputs, unpool.inputs
        pool = writers.get(indices)
        if not (pool and isinstance(pool.op, MaxPool) and pool.inputs == (x,) and specs[x] == specs[dx]):
            return None
        is_inverse = pool.op.channels_last == unpool.op.channels_last and specs[dy] == specs[pool.outputs[0]]
        if not is_inverse or scalar(program, bound) is None:
            return None
        kept = result.add(_WHERE, result.add(_GREATER, pool.outputs[0], bound), dy, zero)
        return Step(unpool.op, (kept, indices), (masked,))

    for step in program.steps:
        result.steps.append((step.op == _WHERE and moved(*step.inputs, *step.outputs)) or step)
    return prune(result)
