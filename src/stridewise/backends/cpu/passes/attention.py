"""Finding attention where it is spelled out, and letting it read past the views that split and move its heads."""

import math
from dataclasses import replace
from typing import NamedTuple

from stridewise.backends.cpu.ops import Views
from stridewise.backends.cpu.passes.copies import only_splits
from stridewise.backends.cpu.sequence_ops import StridedAttention
from stridewise.compiler.passes.folding import ADD, DIVIDE, MULTIPLY, SUBTRACT, has_one_native_float
from stridewise.compiler.passes.simplification import prune, scalar
from stridewise.compiler.program import Program
from stridewise.core.dims import Shape, differ
from stridewise.core.op import Op
from stridewise.ir.function import Step
from stridewise.ops.array.reshape import BroadcastTo, Reshape, Transpose, axis_runs
from stridewise.ops.array.slicing import Slice
from stridewise.ops.general import ViewOp
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.nn.activations import Softmax
from stridewise.ops.nn.attention import Attention

_WHERE, _ISNAN, _TANH, _NOT, _NEGATIVE = map(Elementwise, ("where", "isnan", "tanh", "logical_not", "negative"))

# Adding this to a score gives what putting it in the score's place does.
_ABSORBING = -1e30

_MOST_STEPS = 12  # Between the first product and the softmax.


class _Scores(NamedTuple):
    """A value that is `product` times `scale`, capped at `softcap` unless that is 0, with each of `masks` in turn."""

    product: Step
    scale: float = 1.0
    softcap: float = 0.0
    masks: tuple[tuple[Step, int], ...] = ()  # A step, and the place of the scores among its inputs.


class _Operand(NamedTuple):
    """A stack of matrices that is `factor` times what `ops` show of `source`."""

    source: int
    ops: tuple[ViewOp | Reshape, ...] = ()
    factor: float = 1.0


def find_attention(program: Program) -> Program:
    """Make one step of softmax(q @ k.mT * scale + masks) @ v, unless something else reads the scores or the weights."""
    finder = _Finder(program)
    for step in program.steps:
        finder.add(step)
    return prune(finder.result)


class _Finder:
    def __init__(self, program: Program) -> None:
        self.result, self.reads = program.with_steps(), program.reads()
        self.specs, self.writers = self.result.specs, {step.outputs[0]: step for step in program.steps}
        self.found: dict[int, Step] = {}  # By their result.

    def add(self, step: Step) -> None:
        found = None
        if isinstance(step.op, MatMul) and has_one_native_float(self.result, step):
            found = self._spelled_out(step)
        elif isinstance(step.op, Attention) and not step.op.saves:
            found = self._explicit(step, step.op)
        elif step.inputs[0] in self.found and self.reads[step.inputs[0]] == 1:
            found = self._written_in_place(self.found[step.inputs[0]], step)
        if found:
            self.found[step.outputs[0]] = found
        self.result.steps.append(found or step)

    def _explicit(self, step: Step, op: Attention) -> Step | None:
        q, k, v = shapes = [op.heads_first(self.specs[slot].shape) for slot in step.inputs[:3]]
        if (
            len({shape[0] for shape in shapes}) > 1
            or k[1] != v[1]
            or (q[1] != k[1] and not isinstance(q[1] * k[1], int))
        ):
            return None  # The stacks would hide sizes that do not fit.
        axes = (0, 2, 1, 3) if op.heads_last else (0, 1, 2, 3)
        operands = [self._viewed(slot, (Transpose(axes),), 3, False) for slot in step.inputs[:3]]
        operands += [_Operand(slot, (BroadcastTo((*q[:3], k[2])),)) for slot in step.inputs[3:]]
        return _step(replace(op, heads_last=False), operands, q[:2], axes, step.outputs)

    def _spelled_out(self, step: Step) -> Step | None:
        second, (weights, values), stack = step.op, step.inputs, self.specs[step.outputs[0]].shape[:-2]
        assert isinstance(second, MatMul)
        if second.transpose_a or not _keeps(self.specs[weights].shape[:-2], stack):
            return None
        softmax, fill = self._softmax(weights)
        scores = softmax and self._scores(softmax.inputs[0], _MOST_STEPS)
        if not scores or not (0 < abs(scores.scale) < math.inf):
            return None
        first, (queries, keys), (product,) = scores.product
        assert isinstance(first, MatMul)
        if keys not in self.writers and values not in self.writers and keys not in self.result.feeds:
            return None  # Stored matrices are better packed once, as those of two dense layers.
        q = self._operand(queries, first.transpose_a, self.specs[product].shape[:-2], True)
        k = self._operand(keys, not first.transpose_b, self.specs[product].shape[:-2], True)
        v = self._operand(values, second.transpose_b, stack, False)
        op = Attention(scores.scale * q.factor * k.factor, softcap=scores.softcap, fill=fill)
        masks = [self._mask(*mask) for mask in scores.masks]
        return _step(op, [q, k, v, *masks], stack, tuple(range(len(stack) + 2)), step.outputs)

    def _written_in_place(self, attention: Step, step: Step) -> Step | None:
        op, (before,), (after,) = attention.op, attention.outputs, step.outputs
        assert isinstance(op, StridedAttention)
        if isinstance(step.op, Transpose) and step.op.axes[-1] == len(op.axes) - 1:
            op = replace(op, axes=tuple(op.axes[axis] for axis in step.op.axes))
        elif isinstance(step.op, Reshape) and op.axes == tuple(sorted(op.axes)) and self._same_matrices(before, after):
            op = replace(op, stack=step.op.shape[:-2], axes=tuple(range(len(step.op.shape))))
        else:
            return None
        return Step(op, attention.inputs, step.outputs)

    def _sole_writer(self, slot: int, reads: int = 1) -> Step | None:
        """The step that gives `slot`, past any reshapes of its stack, if nothing else reads these."""
        while (step := self.writers.get(slot)) and self.reads[slot] == reads:
            if not (isinstance(step.op, Reshape) and self._same_matrices(step.inputs[0], slot)):
                return step
            slot, reads = step.inputs[0], 1
        return None

    def _softmax(self, weights: int) -> tuple[Step | None, float]:
        """The softmax along rows that gives the weights, and what a row of only -inf gets."""
        step, fill = self._sole_writer(weights), math.nan
        if step and step.op == _WHERE and scalar(self.result, step.inputs[1]) == 0:
            test, kept = self._sole_writer(step.inputs[0]), step.inputs[2]
            is_guard = test and test[:2] == (_ISNAN, (kept,)) and self.specs[kept] == self.specs[step.outputs[0]]
            step, fill = self._sole_writer(kept, 2) if is_guard else None, 0.0
        return (step if step and step.op == Softmax(self.specs[step.outputs[0]].ndim - 1) else None), fill

    def _scores(self, slot: int, steps_left: int) -> _Scores | None:
        if not steps_left or not (step := self._sole_writer(slot)):
            return None
        if isinstance(step.op, MatMul):
            return _Scores(step) if has_one_native_float(self.result, step) else None
        if scaled := self._scaled(step):
            inner, factor = self._scores(scaled[0], steps_left - 1), scaled[1]
            if not inner or inner.masks or (inner.softcap and factor < 0):
                return None
            return inner._replace(scale=inner.scale * factor, softcap=inner.softcap * factor)
        for place in _score_places(step.op):
            fits = _keeps(self.specs[step.inputs[place]].shape, self.specs[step.outputs[0]].shape)
            if not fits or not (inner := self._scores(step.inputs[place], steps_left - 1)):
                continue
            if step.op == _TANH:
                return None if inner.masks or inner.softcap else inner._replace(softcap=1.0)
            hidden = scalar(self.result, step.inputs[3 - place]) if step.op == _WHERE else -math.inf
            if hidden == -math.inf or (hidden is not None and hidden <= _ABSORBING and not inner.masks):
                return inner._replace(masks=(*inner.masks, (step, place)))
        return None

    def _mask(self, step: Step, place: int) -> _Operand:
        scores, mask = step.inputs[place], step.inputs[1 - place if step.op != _WHERE else 0]
        if step.op == SUBTRACT:
            mask = self.result.add(_NEGATIVE, mask)
        elif step.op == _WHERE and (hidden := scalar(self.result, step.inputs[3 - place])) != -math.inf:
            assert hidden is not None
            terms = (0.0, hidden) if place == 1 else (hidden, 0.0)
            dtype = self.specs[scores].dtype
            mask = self.result.add(_WHERE, mask, *(self.result.constant(term, dtype) for term in terms))
        elif step.op == _WHERE and place == 2:
            mask = self.result.add(_NOT, mask)
        return _Operand(mask, (BroadcastTo(self.specs[scores].shape),))

    def _scaled(self, step: Step) -> tuple[int, float] | None:
        """(x, a) of a step that gives x * a, for a number a that is finite and not 0."""
        for place in (0, 1) if step.op == MULTIPLY else (0,) if step.op == DIVIDE else ():
            x, number = step.inputs[place], scalar(self.result, step.inputs[1 - place])
            if number and math.isfinite(number) and self.specs[x] == self.specs[step.outputs[0]]:
                return x, 1 / number if step.op == DIVIDE else number
        return None

    def _operand(self, slot: int, transposed: bool, stack: Shape, takes_factor: bool) -> _Operand:
        """A factor of a product, with a row for each position, and broadcast to the product's `stack`."""
        broadcasts, factor = self.specs[slot].shape[:-2] != stack, 1.0
        while (step := self.writers.get(slot)) and not broadcasts:
            if takes_factor and (scaled := self._scaled(step)):
                slot, factor = scaled[0], factor * scaled[1]
            elif step.op == _swap(self.specs[slot].ndim):
                slot, transposed = step.inputs[0], not transposed
            elif isinstance(step.op, Reshape) and self._same_matrices(step.inputs[0], slot):
                slot = step.inputs[0]
            else:
                break
        shape = self.specs[slot].shape
        ops: tuple[ViewOp, ...] = (BroadcastTo((*stack, *shape[-2:])),) if broadcasts else ()
        swap = (_swap(len(stack) + 2 if broadcasts else len(shape)),) if transposed else ()
        operand = self._viewed(slot, ops + swap, len(shape) - 1 - transposed, takes_factor)
        if operand.source == slot and transposed and shape[-1] != 1:
            ops = (BroadcastTo((*stack, shape[-1], shape[-2])),) if broadcasts else ()
            operand = _Operand(self.result.add(_swap(len(shape)), slot), ops)
        return operand._replace(factor=factor * operand.factor)

    def _viewed(self, slot: int, ops: tuple[ViewOp | Reshape, ...], axis: int, takes_factor: bool) -> _Operand:
        """The farthest source of which `slot` is a view in which `axis` is contiguous. Failing that, `slot` itself."""
        best = current = _Operand(slot, ops)
        while step := self.writers.get(current.source):
            source = step.inputs[0]
            if takes_factor and (scaled := self._scaled(step)):
                current = current._replace(source=scaled[0], factor=current.factor * scaled[1])
            elif isinstance(step.op, ViewOp | Reshape):
                moved = _source_axis(step.op, axis, self.specs[source].shape, self.specs[current.source].shape)
                if moved is None:
                    break
                axis, current = moved, current._replace(source=source, ops=(step.op, *current.ops))
            else:
                break
            if set(self.specs[current.source].shape[axis + 1 :]) <= {1}:
                best = current
        return best

    def _same_matrices(self, a: int, b: int) -> bool:
        return self.specs[a].ndim >= 2 and self.specs[a].shape[-2:] == self.specs[b].shape[-2:]


def _step(
    op: Attention, operands: list[_Operand], stack: Shape, axes: tuple[int, ...], outputs: tuple[int, ...]
) -> Step:
    strided = StridedAttention(op, tuple(Views(operand.ops) for operand in operands), stack, axes)
    return Step(strided, tuple(operand.source for operand in operands), outputs)


def _score_places(op: Op) -> tuple[int, ...]:
    """Which inputs of a step that masks or caps the scores these may be."""
    return (0, 1) if op == ADD else (1, 2) if op == _WHERE else (0,) if op in (SUBTRACT, _TANH) else ()


def _keeps(shape: Shape, result: Shape) -> bool:
    """Whether broadcasting to `result` surely or probably changes nothing. The step's shape rule makes sure."""
    pairs = zip(shape, result, strict=False)
    return len(shape) == len(result) and all(a == b or not (a == 1 or differ(a, b)) for a, b in pairs)


def _swap(ndim: int) -> Transpose:
    return Transpose((*range(ndim - 2), ndim - 1, ndim - 2))


def _source_axis(op: ViewOp | Reshape, axis: int, source: Shape, result: Shape) -> int | None:
    """The axis of the source along which `axis` of a view moves one element at a time, if there is one."""
    if isinstance(op, Transpose):
        return op.axes[axis]
    if isinstance(op, Slice):
        return axis if op.steps[axis] == 1 else None
    if isinstance(op, BroadcastTo):
        own = axis - len(result) + len(source)
        return own if own >= 0 and source[own] == result[axis] else None
    if not isinstance(op, Reshape) or not only_splits(source, result):
        return None
    sources, targets = next(run for run in axis_runs(source, result) if axis in run[1])
    is_innermost = set(result[axis + 1 : targets.stop]) <= {1}
    return next((own for own in sources if source[own] != 1), None) if is_innermost else None
