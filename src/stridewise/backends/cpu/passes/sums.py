"""Summing products and squares without storing them."""

from stridewise.backends.cpu.ops import SumOfProducts
from stridewise.compiler.passes.folding import MULTIPLY, has_one_native_float
from stridewise.compiler.passes.simplification import prune
from stridewise.compiler.program import Program
from stridewise.ir.function import Step
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.math.reduce import Reduce

_SQUARE = Elementwise("square")


def sum_products(program: Program) -> Program:
    """Move a product into the sum or mean that reads it, unless that would store two results in place of one."""
    writers, reads, specs = {step.outputs[0]: step for step in program.steps}, program.reads(), program.specs

    def would_fuse(slot: int) -> bool:
        return slot in writers and isinstance(writers[slot].op, Elementwise) and reads[slot] == 1

    def rewritten(step: Step) -> Step:
        op, (terms, *_), outputs = step
        if not (isinstance(op, Reduce) and op.function in ("sum", "mean") and would_fuse(terms)):
            return step
        if (product := writers[terms]).op not in (_SQUARE, MULTIPLY) or not has_one_native_float(program, product):
            return step
        x, y = product.inputs[0], product.inputs[-1]
        pays = specs[x] == specs[y] and (x == y or not (would_fuse(x) and would_fuse(y)))
        return Step(SumOfProducts(op), (x, y), outputs) if pays else step

    return prune(program.with_steps(map(rewritten, program.steps)))
