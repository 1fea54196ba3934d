"""Giving convolutions and matrix products their final form: weights packed, and what follows done in their store."""

import math
from dataclasses import replace

from stridewise.core.dims import known
from stridewise.core.formula import Formula
from stridewise.graph.passes.folding import has_one_native_float
from stridewise.graph.program import Program, Step
from stridewise.ops.conv import ConvWeightGrad
from stridewise.ops.fused import Fused
from stridewise.ops.matmul import MatMul
from stridewise.ops.products import DenseMatMul, PlacedConv, Product


def finish_products(program: Program) -> Program:
    """A formula becomes the epilogue of the latest product among its operands that nothing else reads."""
    reads, specs = program.reads(), program.specs
    steps: dict[int, Step] = {}  # By their first result, in order.
    ready: dict[int, int] = {}  # The results of products that could take an epilogue, with their positions.
    for position, step in enumerate(program.steps):
        y = step.outputs[0]
        if isinstance(step.op, PlacedConv | MatMul) and all(0 not in specs[slot].shape for slot in (*step.inputs, y)):
            step = _as_product(program, step)
            if _takes_epilogue(step) and reads[y] == 1:
                ready[y] = position
        elif isinstance(step.op, Fused):
            sources = [slot for slot in step.inputs if slot in ready and specs[slot] == specs[y]]
            if sources:
                step = _with_epilogue(steps.pop(max(sources, key=ready.__getitem__)), step)
        steps[y] = step
    return replace(program, steps=list(steps.values()))


def _as_product(program: Program, step: Step) -> Step:
    op, is_steady = step.op, step.inputs[1] in program.steady
    if isinstance(op, PlacedConv):
        return step._replace(op=replace(op, packed=True)) if is_steady and _takes_epilogue(step) else step
    assert isinstance(op, MatMul)
    a, b, c = (math.prod(known(program.specs[slot].shape[:-2])) for slot in (*step.inputs, *step.outputs))
    is_one_matrix = b == 1 and not op.transpose_a
    if has_one_native_float(program, step) and (is_one_matrix or a == b == c):
        return step._replace(op=DenseMatMul(op, packed=is_steady and is_one_matrix))
    return step


def _takes_epilogue(step: Step) -> bool:
    if isinstance(step.op, PlacedConv):
        return not isinstance(step.op.op, ConvWeightGrad)
    return isinstance(step.op, DenseMatMul) and step.op.packed


def _with_epilogue(product: Step, formula: Step) -> Step:
    assert isinstance(product.op, Product) and isinstance(formula.op, Fused)
    position = formula.inputs.index(product.outputs[0])
    epilogue = replace(formula.op, formula=_with_first(formula.op.formula, position))
    operands = formula.inputs[:position] + formula.inputs[position + 1 :]
    return Step(replace(product.op, epilogue=epilogue), product.inputs + operands, formula.outputs)


def _with_first(formula: Formula, operand: int) -> Formula:
    """The formula for the same operands, with that one moved to the front."""
    if operand == 0:
        return formula
    moved = {old: new for new, old in enumerate((operand, *range(operand)))}
    terms = [term._replace(sources=tuple([moved.get(n, n) for n in term.sources])) for term in formula.terms]
    return formula._replace(terms=tuple(terms))
