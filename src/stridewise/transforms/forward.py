"""Forward mode. An op needs no rule for it: it is linear, or its gradient rule is transposed."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from stridewise.compiler.ownership import owned
from stridewise.core.dims import shapes_differ
from stridewise.core.dtypes import is_differentiable
from stridewise.core.messages import shortened
from stridewise.core.node import Node, Value, current, detached
from stridewise.core.op import Op, as_tuple, inferred_specs
from stridewise.core.recorder import Call
from stridewise.core.spec import Spec
from stridewise.core.values import as_numeric, on_device_of, spec_of
from stridewise.ir.function import Function, evaluate
from stridewise.ir.tracing import Closure, trace
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import full, zeros_like
from stridewise.ops.backprop import backpropagate, conform
from stridewise.ops.control.bodies import active_outputs, closed_under, where
from stridewise.ops.control.branches import Cond, branched
from stridewise.ops.control.calls import Checkpoint
from stridewise.ops.control.loops import Loop, Scan, While, repeated, scanned
from stridewise.ops.general import lifted
from stridewise.transforms.control import called
from stridewise.transforms.gradients import differentiable_leaves, zero_like
from stridewise.transforms.tape import Differentiation, Traced, like_argument
from stridewise.transforms.trees import flatten

# A value and its tangent, where None is zero.
Pair: TypeAlias = tuple[Value, Value | None]

# From this many elements on, compiling a tangent's steps into one pass repays itself in a few calls.
_FUSED_SIZE = 1 << 15

_NO_CALL = Call(None)


def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`f(*primals)`, and its derivative in the direction of `tangents`, which are nested and shaped as `primals` are.

    A tangent of None is zero. `f` runs once, and nothing of it is kept.
    """
    if not callable(f):
        raise TypeError(f"jvp: f must be a function, but is a {type(f).__name__}")
    for name, value in (("primals", primals), ("tangents", tangents)):
        if not isinstance(value, tuple | list):
            raise TypeError(f"jvp: {name} must be a tuple with an entry for each argument of f, as in (x,)")
    given, structure = flatten(tuple(primals))
    values = differentiable_leaves("jvp", given, lambda: structure.paths("primals"))
    directions = [*map(_checked, structure.paths("tangents"), structure.leaves_of(tangents, "jvp", "tangents"), values)]
    with Forward() as forward:
        leaves = [
            value if dx is None else like_argument(forward.dual(detached(value), detached(dx)), leaf)
            for leaf, value, dx in zip(given, values, directions, strict=True)
        ]
        results, nesting = flatten(f(*structure.build(leaves)))
    pairs = [forward.split(current(as_numeric("jvp", "the function's result", y))) for y in results]
    flat = [*(y for y, _ in pairs), *(zero_like(y) if dy is None else dy for y, dy in pairs)]
    flat = owned(flat, borrowed=[*values, *directions])
    return nesting.build(flat), nesting.build(flat[len(pairs) :])


def _checked(path: str, tangent: Any, primal: Value) -> Value | None:
    if tangent is None:
        return None
    tangent = current(as_numeric("jvp", path, tangent))
    if shapes_differ(tangent.shape, primal.shape):
        raise ValueError(f"jvp: {shortened(path)} has shape {tangent.shape}, but its primal has shape {primal.shape}")
    return lifted(cast(tangent, spec_of(primal).dtype), primal)


class Dual(Traced):
    __slots__ = ("tangent",)

    tangent: Value


class Forward(Differentiation):
    def dual(self, primal: Value, tangent: Value | None) -> Value:
        if tangent is None:
            return primal
        node = Dual(self, _NO_CALL, 0, primal)
        node.tangent = tangent
        return node

    def adopt(self, value: Value, like: Node) -> Value:
        return self.dual(value, zero_like(value)) if is_differentiable(value.dtype) else value

    def split(self, value: Value) -> Pair:
        return (value.primal, value.tangent) if self.owns(value) else (value, None)

    def record(self, op: Op, inputs: Sequence[Value]) -> Any:
        self.check_running(op, "jvp")
        results = [self.dual(*pair) for pair in _pushed(op, [*map(self.split, inputs)])]
        return tuple(results) if len(results) > 1 or _gives_tuple(op, inputs) else results[0]


def _gives_tuple(op: Op, inputs: Sequence[Value]) -> bool:
    return type(inferred_specs(op, *map(spec_of, inputs))) is tuple


@functools.singledispatch
def _pushed(op: Op, inputs: list[Pair]) -> list[Pair]:
    primals, tangents = [x for x, _ in inputs], [dx for _, dx in inputs if dx is not None]
    specs = tuple(map(spec_of, primals))
    saving = op.for_gradient()
    results = as_tuple(saving(*primals))
    count = len(results if saving is op else as_tuple(inferred_specs(op, *specs)))
    active = tuple(where(dx is not None for _, dx in inputs))
    (function, captured), moved = _tangent_function(saving, specs, tuple(map(spec_of, results)), active, count)
    values = [*primals, *results, *tangents, *captured]
    if type(results[0]) is not np.ndarray:
        values = [on_device_of(value, results[0]) for value in values]
    if any(isinstance(value, Node) for value in values):
        found = called(Closure(function, []), values)
    elif len(function.steps) > 1 and op.is_elementwise and results[0].size >= _FUSED_SIZE:
        found = Checkpoint(function)(*values)
    else:
        found = evaluate(function, values)
    by_position = dict(zip(moved, found, strict=True))
    return [(y, by_position.get(position)) for position, y in enumerate(results[:count])]


@functools.lru_cache(1024)
def _tangent_function(
    op: Op, inputs: tuple[Spec, ...], results: tuple[Spec, ...], active: tuple[int, ...], count: int
) -> tuple[Closure, list[int]]:
    """(*inputs, *results, *the active inputs' tangents) -> tangents; and whose, among the first `count` results."""
    moved: list[int] = []

    def f(*values: Value) -> list[Value]:
        end = len(inputs) + len(results)
        primals, ys, tangents = (
            values[: len(inputs)],
            values[len(inputs) : end],
            dict(zip(active, values[end:], strict=True)),
        )
        floats = where(is_differentiable(spec.dtype) for spec in results[:count])
        found = floats and (_by_linearity(op, primals, tangents) or _by_transposing(op, primals, ys, floats, tangents))
        moved.extend(position for position in floats if found[position] is not None)
        return [found[position] for position in moved]

    return trace(f, [*inputs, *results, *(inputs[position] for position in active)], stages=True), moved


def _by_linearity(op: Op, primals: Sequence[Value], tangents: dict[int, Value]) -> list[Value] | None:
    """The product rule: a term for each group of inputs that the op is linear in."""
    calls, left = [], dict(tangents)
    for group in op.linear_in:
        if any(position in group for position in left):
            if op.is_elementwise and any(at in group and at not in left for at in range(len(primals))):
                return None  # It would add zeros.
            calls.append([left.pop(at, zeros_like(x)) if at in group else x for at, x in enumerate(primals)])
    if left:
        return None
    return [sum(terms[1:], terms[0]) for terms in zip(*(as_tuple(op(*call)) for call in calls), strict=True)]


def _by_transposing(
    op: Op, primals: Sequence[Value], results: Sequence[Value], floats: list[int], tangents: dict[int, Value]
) -> list[Value | None]:
    """The gradient rule is linear in its cotangents. So its own gradient for those, at zero, is the forward rule."""
    zeros = {at: full(results[at].shape, 0, results[at].dtype, like=results[at]) for at in floats}
    dy = tuple(map(zeros.get, range(len(results))))
    arrived = (dy, tuple(results)) if len(results) > 1 else (dy[0], results[0])
    gradients = op.grad([at in tangents for at in range(len(primals))], *arrived, *primals)
    seeds = [(conform(gradients[at], dx.spec), dx) for at, dx in tangents.items() if isinstance(gradients[at], Node)]
    found = dict(zip(zeros, backpropagate(seeds, list(zeros.values())), strict=True))
    return [*map(found.get, range(len(results)))]


# A body is differentiated by evaluating it under `Forward`. Each active value is then followed by its tangent.


def _interleaved(pairs: Iterable[Pair], active: Iterable[bool]) -> list[Value]:
    values = []
    for (x, dx), is_active in zip(pairs, active, strict=True):
        values += [x, np.zeros_like(x) if dx is None else dx] if is_active else [x]
    return values


def _paired(values: Iterable[Value], active: Iterable[bool]) -> list[Pair]:
    given = iter(values)
    return [(next(given), next(given) if is_active else None) for is_active in active]


def _activity(pairs: Iterable[Pair]) -> tuple[bool, ...]:
    return tuple([dx is not None for _, dx in pairs])


def _moved(functions: Sequence[Function], active: Sequence[bool]) -> tuple[bool, ...]:
    reached = set().union(*(active_outputs(function, where(active)) for function in functions))
    return tuple([position in reached for position in range(len(functions[0].outputs))])


@functools.lru_cache(128)
def _pushed_body(function: Function, active: tuple[bool, ...], moved: tuple[bool, ...]) -> Closure:
    def f(*values: Value) -> list[Value]:
        with Forward() as forward:
            outputs = evaluate(function, [forward.dual(*pair) for pair in _paired(values, active)])
        return _interleaved(map(forward.split, outputs), moved)

    return trace(f, _interleaved([(spec, spec) for spec in function.input_specs], active), stages=True)


@_pushed.register
def _checkpoint(op: Checkpoint, inputs: list[Pair]) -> list[Pair]:
    moved = _moved(op.functions, active := _activity(inputs))
    function, captured = _pushed_body(op.body, active, moved)
    return _paired(Checkpoint(function)(*_interleaved(inputs, active), *captured), moved)


@_pushed.register
def _cond(op: Cond, inputs: list[Pair]) -> list[Pair]:
    moved = _moved(op.functions, active := _activity(inputs[1:]))
    if_true, if_false = (_pushed_body(branch, active, moved) for branch in op.functions)
    return _paired(branched(inputs[0][0], if_true, if_false, _interleaved(inputs[1:], active)), moved)


def _loop_parts(op: Loop, inputs: list[Pair]) -> tuple[Closure, list[Value], list[Value], tuple[bool, ...]]:
    """The body with its shared inputs, the carries, the xs, and which of the body's outputs have tangents."""
    carried, end = op.carried, len(inputs) - op.shared
    found = closed_under(where(_activity(inputs)), lambda known: {*range(carried)} & active_outputs(op.body, known))
    active = tuple([position in found for position in range(len(inputs))])
    moved = (*active[:carried], *_moved(op.functions, active)[carried:])
    function, captured = _pushed_body(op.body, active, moved)
    parts = slice(carried), slice(carried, end), slice(end, None)
    carries, xs, shared = (_interleaved(inputs[part], active[part]) for part in parts)
    return Closure(function, [*shared, *captured]), carries, xs, moved


@_pushed.register
def _scan(op: Scan, inputs: list[Pair]) -> list[Pair]:
    body, carries, xs, moved = _loop_parts(op, inputs)
    return _paired(scanned(body, carries, xs, op.length, op.reverse), moved)


@_pushed.register
def _while(op: While, inputs: list[Pair]) -> list[Pair]:
    body, carries, _, moved = _loop_parts(op, inputs[1:])
    return _paired(repeated(body, inputs[0][0], carries), moved)
