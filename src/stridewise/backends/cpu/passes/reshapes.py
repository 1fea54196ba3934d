"""Moving reshapes out of the way of epilogues."""

from stridewise.backends.cpu.passes.product_ops import Product
from stridewise.compiler.passes.folding import reshaped
from stridewise.compiler.passes.simplification import prune
from stridewise.compiler.program import Program
from stridewise.core.dims import Shape
from stridewise.core.spec import Spec
from stridewise.ir.function import Step
from stridewise.ops.array.reshape import Reshape
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.math.matmul import MatMul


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
        if isinstance(op, Product | MatMul) or (isinstance(op, Elementwise) and follows):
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


def _operand_shape(operand: Shape, old: Shape, new: Shape) -> Shape | None:
    """The shape in which an operand meets the same elements, once the result's changes from `old` to `new`."""
    if operand == old:
        return new
    if set(operand) <= {1}:
        return operand[: len(new)]
    return operand[-1:] if set(operand[:-1]) <= {1} and operand[-1:] == old[-1:] == new[-1:] else None
