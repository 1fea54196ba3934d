"""Finding layer norm where it is spelled out, as it is in every ONNX model before opset 17."""

import math

from stridewise.compiler.passes.folding import ADD, DIVIDE, MULTIPLY, SUBTRACT, has_one_native_float
from stridewise.compiler.passes.simplification import prune, scalar
from stridewise.compiler.program import Program
from stridewise.core.op import Op
from stridewise.ir.function import Step
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.math.reduce import Reduce
from stridewise.ops.nn.normalization import LayerNorm

_SQUARE, _SQRT = Elementwise("square"), Elementwise("sqrt")


def find_layer_norms(program: Program) -> Program:
    """Make one step of u / sqrt(mean(u * u) + eps), where u is x - mean(x), unless something else reads the parts."""
    writers, reads = {step.outputs[0]: step for step in program.steps}, program.reads()

    def read_by(slot: int, op: Op) -> tuple[int, ...]:
        return writers[slot].inputs if slot in writers and writers[slot].op == op else ()

    def layer_norm(step: Step) -> Step | None:
        centred, deviation = step.inputs
        match read_by(centred, SUBTRACT), read_by(deviation, _SQRT):
            case (x, center), (padded,) if center in writers and reads[deviation] == 1:
                mean = writers[center].op
            case _:
                return None
        if not (isinstance(mean, Reduce) and mean == Reduce("mean", mean.axes, True) and read_by(center, mean) == (x,)):
            return None
        terms = read_by(padded, ADD)
        for variance, number in (terms, terms[::-1]) if terms else ():
            eps, squares = scalar(program, number), read_by(variance, mean)
            factors = squares and (read_by(squares[0], _SQUARE) * 2 or read_by(squares[0], MULTIPLY))
            is_same = program.specs[x] == program.specs[step.outputs[0]]
            if factors == (centred, centred) and eps is not None and 0 < eps < math.inf and is_same:
                return Step(LayerNorm(mean.axes, eps), (x,), step.outputs)
        return None

    def rewritten(step: Step) -> Step:
        return (step.op == DIVIDE and has_one_native_float(program, step) and layer_norm(step)) or step

    return prune(program.with_steps(map(rewritten, program.steps)))
