"""Packing the weights of convolutions and matrix products, and fusing the steps after them into their kernels."""

from dataclasses import replace

from stridewise.backends.cpu.ops import DenseMatMul, LayoutConv, WithEpilogue
from stridewise.compiler.passes.folding import ADD, has_one_native_float, reshaped
from stridewise.compiler.passes.simplification import prune
from stridewise.compiler.program import Program
from stridewise.core import dims
from stridewise.core.dims import Dim, Shape
from stridewise.core.dtypes import is_float
from stridewise.core.formula import Formula
from stridewise.core.spec import Spec
from stridewise.ir.function import Step
from stridewise.ops.array.reshape import Reshape
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.math.fused import Fused
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.nn.normalization import BatchNorm, LayerNorm
from stridewise.ops.window.conv import ConvWeightGrad

# With fewer rows, packing a matrix for a single run costs more than an epilogue saves.
_FEWEST_ROWS = 128


def postpone_reshapes(program: Program) -> Program:
    """Let elementwise steps come before the reshapes that part them from a product."""
    reads, result = program.reads(), program.with_steps()
    specs = result.specs
    finishing: set[int] = set()  # The results of products, and of the elementwise steps that follow those.
    sources: dict[int, int] = {}  # For a reshape's result, which of those holds its elements.
    for step in program.steps:
        op, inputs, (y, *_) = step
        full = [slot for slot in inputs if specs[slot].shape == specs[y].shape]
        found = [sources[slot] for slot in full if slot in sources]
        follows = any(slot in finishing and (reads[slot] == 1 or not found) for slot in full)
        if (isinstance(op, WithEpilogue | MatMul) and is_float(specs[y].dtype)) or (
            isinstance(op, Elementwise) and follows
        ):
            finishing.add(y)
        elif isinstance(op, Reshape) and reads[x := inputs[0]] == 1 and (x in finishing or x in sources):
            sources[y] = sources.get(x, x)
        elif isinstance(op, Elementwise) and found:
            shape = specs[found[0]].shape
            shapes = {slot: _operand_shape(specs[slot].shape, specs[y].shape, shape) for slot in inputs}
            if None not in shapes.values():
                moved = {s: reshaped(result, sources.get(s, s), new) for s, new in shapes.items() if new is not None}
                sources[y] = result.new_slot(Spec(shape, specs[y].dtype), y)
                result.steps.append(Step(op, tuple([moved[slot] for slot in inputs]), (sources[y],)))
                step = Step(Reshape(specs[y].shape), (sources[y],), (y,))
        result.steps.append(step)
    return prune(result)


def absorb_biases(program: Program) -> Program:
    """A vector that is added to a product with one matrix becomes its bias, which the tile adds."""
    reads, specs = program.reads(), program.specs
    steps: dict[int, Step] = {}  # By their first result, in order.
    for step in program.steps:
        for y, bias in (step.inputs, step.inputs[::-1]) if step.op == ADD else ():
            if not (y in steps and isinstance(steps[y].op, MatMul) and reads[y] == 1):
                continue
            shape, op = specs[bias].shape, _as_product(program, steps[y], []).op
            is_vector = shape[-1:] == specs[y].shape[-1:] and set(shape[:-1]) <= {1}
            if is_vector and specs[y] == specs[step.outputs[0]] and isinstance(op, DenseMatMul) and op.is_layer:
                step = Step(replace(op, arity=3), (*steps.pop(y).inputs, bias), step.outputs)
                break
        steps[step.outputs[0]] = step
    return program.with_steps(steps.values())


def finish_products(program: Program, any_size: bool) -> Program:
    """A formula becomes the epilogue of the latest product or norm among its operands that only it reads.

    Where unknown sizes meet, it assumes that they are equal, and that neither is broadcast.
    """
    reads, specs = program.reads(), program.specs
    assumed: list[tuple[Shape, Shape]] = []
    steps: dict[int, Step] = {}  # By their first result, in order.
    ready: dict[int, int] = {}  # The results of products that could take an epilogue, with their positions.
    normalised: dict[int, int] = {}  # A batch norm's result, by each of its statistics.
    for position, step in enumerate(program.steps):
        y = step.outputs[0]
        for slot in normalised.keys() & step.inputs:
            ready.pop(normalised[slot], None)  # An epilogue would move the batch norm past this reader.
        if isinstance(step.op, WithEpilogue | MatMul):
            step = _as_product(program, step, assumed, any_size)
            if _takes_epilogue(step) and reads[y] == 1 and is_float(specs[y].dtype):
                ready[y] = position
        elif isinstance(step.op, BatchNorm | LayerNorm) and reads[y] == 1 and has_one_native_float(program, step):
            ready[y] = position
            normalised.update(dict.fromkeys(step.outputs[1:], y))
        elif isinstance(step.op, Fused):
            sources = [slot for slot in step.inputs if slot in ready and _may_be_equal(specs[slot], specs[y])]
            if sources:
                source = max(sources, key=ready.__getitem__)
                step = _with_epilogue(steps.pop(source), step)
                assumed.append((specs[source].shape, specs[y].shape))
        steps[y] = step
    return replace(program, steps=list(steps.values()), assumed=tuple([(a, b) for a, b in assumed if a != b]))


def _operand_shape(operand: Shape, old: Shape, new: Shape) -> Shape | None:
    """The shape in which an operand meets the same elements, once the result's changes from `old` to `new`."""
    if operand == old:
        return new
    if set(operand) <= {1}:
        return operand[: len(new)]
    return operand[-1:] if set(operand[:-1]) <= {1} and operand[-1:] == old[-1:] == new[-1:] else None


def _may_be_equal(a: Spec, b: Spec) -> bool:
    pairs = zip(a.shape, b.shape, strict=False)
    is_close = all(m == n or (isinstance(m, Dim) and n != 1) for m, n in pairs)
    return is_close and (a.ndim, a.dtype) == (b.ndim, b.dtype)


def _as_product(program: Program, step: Step, assumed: list[tuple[Shape, Shape]], any_size: bool = False) -> Step:
    op, is_invariant = step.op, step.inputs[1] in program.invariant
    if not isinstance(op, MatMul):
        assert isinstance(op, WithEpilogue)
        packs = is_invariant and isinstance(op, LayoutConv) and not op.packed and _takes_epilogue(step)
        return step._replace(op=replace(op, packed=True, any_size=any_size)) if packs else step
    a, b, c = (tuple([n for n in program.specs[slot].shape[:-2] if n != 1]) for slot in (*step.inputs, *step.outputs))
    is_one_matrix = not b and not op.transpose_a
    if not has_one_native_float(program, step) or not (is_one_matrix or len(a) == len(b) == len(c)):
        return step
    assumed += [] if is_one_matrix else [(a, c), (b, c)]
    rows = dims.product(program.specs[step.outputs[0]].shape[:-1])
    is_layer = is_one_matrix and (is_invariant or isinstance(rows, Dim) or rows >= _FEWEST_ROWS)
    return step._replace(op=DenseMatMul(op, packed=is_invariant and is_layer, is_layer=is_layer))


def _takes_epilogue(step: Step) -> bool:
    op = step.op
    if not isinstance(op, WithEpilogue) or op.epilogue:
        return False
    return op.is_layer if isinstance(op, DenseMatMul) else not isinstance(op.op, ConvWeightGrad)


def _with_epilogue(product: Step, formula: Step) -> Step:
    assert isinstance(formula.op, Fused)
    position = formula.inputs.index(product.outputs[0])
    epilogue = replace(formula.op, formula=_with_first(formula.op.formula, position))
    operands = formula.inputs[:position] + formula.inputs[position + 1 :]
    op = product.op if isinstance(product.op, WithEpilogue) else WithEpilogue(product.op, len(product.inputs))
    return Step(replace(op, epilogue=epilogue), product.inputs + operands, formula.outputs + product.outputs[1:])


def _with_first(formula: Formula, operand: int) -> Formula:
    """The formula for the same operands, with that one moved to the front."""
    if operand == 0:
        return formula
    moved = {old: new for new, old in enumerate((operand, *range(operand)))}
    terms = [term._replace(sources=tuple([moved.get(n, n) for n in term.sources])) for term in formula.terms]
    return formula._replace(terms=tuple(terms))
