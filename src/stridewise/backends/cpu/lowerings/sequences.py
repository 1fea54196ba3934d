"""Kernels for recurrent layers and attention. Empty arrays, and gradients past the first, are left to `compute`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from stridewise.backends.cpu.buffers import NativeKernel, element
from stridewise.backends.cpu.lowerings import lowers
from stridewise.backends.cpu.native import native, options
from stridewise.backends.cpu.sequence_ops import PackedRecurrence, StridedAttention
from stridewise.core.dims import known
from stridewise.core.op import Op, as_tuple
from stridewise.core.spec import Spec
from stridewise.core.view import View
from stridewise.ops.general import BOOL
from stridewise.ops.nn.attention import Attention, AttentionGrad
from stridewise.ops.nn.cells import ROLES
from stridewise.ops.nn.recurrence import REVERSALS, Recurrence, RecurrenceGrad


@lowers(Recurrence)
def recurrence(op: Recurrence, *inputs: Spec, packed: Sequence[Spec] = ()) -> NativeKernel | None:
    """`packed` are two more inputs: w and r as `plan_gate_packing` gives them."""
    if _has_empty(inputs):
        return None
    plan = native.plan_recurrence(_recurrent_problem(op, inputs), op.saves, bool(packed), options())
    return _kernel(plan, op, inputs, packed)


@lowers(PackedRecurrence)
def packed_recurrence(op: PackedRecurrence, *inputs: Spec) -> NativeKernel | None:
    return recurrence(op.op, *inputs[:-2], packed=inputs[-2:])


@lowers(RecurrenceGrad)
def recurrence_grad(op: RecurrenceGrad, *inputs: Spec) -> NativeKernel | None:
    if _has_empty(inputs) or len(op.wanted) > 1:
        return None
    (wanted,) = op.wanted
    problem = _recurrent_problem(op.op, inputs[: len(wanted)])
    return _kernel(native.plan_recurrence_grad(problem, wanted[: op.op.float_inputs], options()), op, inputs)


def _recurrent_problem(op: Recurrence, inputs: Sequence[Spec]) -> Any:
    cell = op.cell
    functions = [[(native.GateFunction[name], alpha, beta) for name, alpha, beta in own] for own in op.activations]
    return native.RecurrentProblem(
        element(inputs[0].dtype),
        op.sizes(inputs[0], inputs[4]),
        op.time_major,
        len(inputs) > op.float_inputs,
        native.CellKind["gru_linear" if cell.linear_before_reset else cell.kind],
        [cell.gates.index(role) for role in ROLES[cell.kind]],
        list(zip(REVERSALS[op.direction], functions, strict=True)),
        cell.clip,
        cell.peepholes,
        cell.coupled,
    )


@lowers(Attention)
def attention(op: Attention, *inputs: Spec) -> NativeKernel | None:
    if _has_empty(inputs):
        return None
    return _kernel(native.plan_attention(_whole_problem(op, *inputs), op.saves, options()), op, inputs)


@lowers(AttentionGrad)
def attention_grad(op: AttentionGrad, *inputs: Spec) -> NativeKernel | None:
    if _has_empty(inputs) or op.wanted not in (((True, True, True),), ((True, True, True, False),)):
        return None
    problem = _whole_problem(op.op, *inputs[: len(op.wanted[0])])
    return _kernel(native.plan_attention_grad(problem, options()), op, inputs)


@lowers(StridedAttention)
def strided_attention(op: StridedAttention, *inputs: Spec) -> NativeKernel | None:
    if _has_empty([view.infer(x) for view, x in zip(op.views, inputs, strict=True)]):
        return None
    q, k, v, *masks = (
        _Viewed(x, view.view(View.whole(known(x.shape)))) for view, x in zip(op.views, inputs, strict=True)
    )
    y = _Viewed.whole(op.infer(*inputs), [op.axes.index(axis) for axis in range(len(op.axes))])
    if (repeats := _repeats(k.view)) > 1 and repeats == _repeats(v.view):
        k, v = (x._replace(view=x.view._replace(shape=(*x.view.shape[:-3], 1, *x.view.shape[-2:]))) for x in (k, v))
    return _kernel(native.plan_attention(_attention_problem(op.op, [q, k, v, y], masks), False, options()), op, inputs)


def _repeats(view: View) -> int:
    """How often in a row a stack shows each matrix. That is how exporters spell grouped heads."""
    return view.shape[-3] if view.strides[-3:-2] == (0,) else 1


def _whole_problem(op: Attention, q: Spec, k: Spec, v: Spec, *masks: Spec) -> Any:
    order = (0, 2, 1, 3) if op.heads_last else range(4)
    operands = [_Viewed.whole(spec, order) for spec in (q, k, v, as_tuple(op.infer(q, k, v))[0])]
    scores = (*operands[0].view.shape[:3], operands[1].view.shape[2])
    return _attention_problem(op, operands, [_Viewed(m, View.whole(known(m.shape)).stretched(scores)) for m in masks])


class _Viewed(NamedTuple):
    """A stack of matrices, as a view of an array."""

    array: Spec
    view: View

    @classmethod
    def whole(cls, array: Spec, order: Sequence[int]) -> "_Viewed":
        return cls(array, View.whole(known(array.shape)).transposed(order))

    def described(self) -> tuple[Any, ...]:
        return math.prod(self.array.shape), *self.view


def _attention_problem(op: Attention, operands: Sequence[_Viewed], masks: Sequence[_Viewed]) -> Any:
    """The operands are q, k, v and the result. Neighbouring matrices of q may share one of k and v."""
    (*stack, queries, depth), (*key_stack, keys, value_depth) = operands[0].view.shape, operands[2].view.shape
    bounds = -queries if op.first is None else op.first, keys if op.last is None else op.last
    heads = math.prod(key_stack)
    return native.AttentionProblem(
        element(operands[0].array.dtype),
        (heads, math.prod(stack) // heads, queries, keys, depth, value_depth),
        [operand.described() for operand in operands],
        [(mask.array.dtype == BOOL, mask.described()) for mask in masks],
        1 / math.sqrt(depth) if op.scale is None else op.scale,
        op.softcap,
        *(min(max(bound, -queries), keys) for bound in known(bounds)),
        op.fill,
    )


def _kernel(plan: Any, op: Op, inputs: Sequence[Spec], more: Sequence[Spec] = ()) -> NativeKernel:
    """A plan that reads and writes the op's own types."""
    results = as_tuple(op.infer(*inputs))
    return NativeKernel(plan, [spec.dtype for spec in (*inputs, *more)], results, [spec.dtype for spec in results])


def _has_empty(inputs: Sequence[Spec]) -> bool:
    return any(0 in spec.shape for spec in inputs)
