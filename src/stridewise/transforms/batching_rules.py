"""How to batch the ops whose declarations do not say it all."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stridewise.core.dims import Size
from stridewise.core.dtypes import INT64
from stridewise.core.node import Value
from stridewise.core.spec import Spec
from stridewise.core.values import spec_of
from stridewise.ir.function import Function, evaluate
from stridewise.ir.tracing import Closure, trace
from stridewise.ops.array.creation import full, positions, positions_along
from stridewise.ops.array.gather import Gather, ScatterAdd
from stridewise.ops.array.reshape import BroadcastTo, Reshape, Transpose, moveaxis, swapaxes
from stridewise.ops.array.scatter import ScatterReduce
from stridewise.ops.control.branches import Cond, branched
from stridewise.ops.control.calls import Checkpoint, CustomVjp
from stridewise.ops.control.loops import Loop, Resizing, Scan, While, repeated, scanned
from stridewise.ops.math.elementwise import where
from stridewise.ops.math.reduce import extreme
from stridewise.ops.window.conv import Conv, ConvTranspose, ConvWeightGrad
from stridewise.transforms.batching import (
    Batching,
    Operand,
    Ragged,
    as_batches,
    batched,
    by_declarations,
    first_batch,
    looped,
    merged,
    per_example,
    unmerged,
)

Flags = tuple[bool, ...]


@batched.register(Reshape)
@batched.register(BroadcastTo)
def _to_shape(op: Reshape | BroadcastTo, inputs: list[Operand]) -> list[Operand]:
    x = inputs[0].value if isinstance(op, Reshape) else inputs[0].aligned(len(op.shape))
    return as_batches(type(op)((x.shape[0], *op.shape))(x))


@batched.register
def _transpose(op: Transpose, inputs: list[Operand]) -> list[Operand]:
    return as_batches(Transpose((0, *(axis + 1 for axis in op.axes)))(inputs[0].value))


@batched.register
def _gather(op: Gather, inputs: list[Operand]) -> list[Operand]:
    x, *indices = inputs
    if not any(index.is_batched for index in indices):
        return as_batches(replace(op, axis=op.axis + 1)(*[operand.value for operand in inputs]))
    example, *places = _with_example(indices)
    picked = op(moveaxis(x.value, 0, op.axis), example, *places) if x.is_batched else op(x.value, *places)
    return as_batches(moveaxis(picked, op.axis, 0))


@batched.register
def _scatter_add(op: ScatterAdd, inputs: list[Operand]) -> list[Operand]:
    like, (dy, *indices) = first_batch(inputs), inputs
    if not any(index.is_batched for index in indices):
        return as_batches(ScatterAdd(op.axis + 1, (like.shape[0], *op.shape))(*[x.value for x in inputs]))
    wider = replace(op, shape=(*op.shape[: op.axis], like.shape[0], *op.shape[op.axis :]))
    return as_batches(moveaxis(wider(moveaxis(dy.rows(like), 0, op.axis), *_with_example(indices)), op.axis, 0))


@batched.register
def _scatter_reduce(op: ScatterReduce, inputs: list[Operand]) -> list[Operand]:
    like, (x, updates, *indices) = first_batch(inputs), inputs
    places = _with_example([Operand(indices[0].rows(like)), *indices[1:]])
    return as_batches(op(x.rows(like), updates.rows(like), *places))


def _with_example(indices: Sequence[Operand]) -> list[Value]:
    """The indices, after one that holds each example's number."""
    like, ndim = first_batch(indices), max(index.spec.ndim for index in indices)
    return [positions_along(like.shape[0], 0, ndim + 1, like), *(index.aligned(ndim) for index in indices)]


@batched.register(Conv)
@batched.register(ConvTranspose)
@batched.register(ConvWeightGrad)
def _convolution(op: Conv | ConvTranspose | ConvWeightGrad, inputs: list[Operand]) -> list[Operand]:
    """Where both factors are batched, each example becomes a group."""
    if results := by_declarations(op, inputs):
        return results
    like, channels = first_batch(inputs), op.window.rank + 1 if op.channels_last else 1
    if not isinstance(size := like.shape[0], int) or size == 0:
        return looped(op, inputs)
    *given, made = (channels, channels, 0) if isinstance(op, ConvWeightGrad) else (channels, 0, 0, channels)
    grouped = replace(op, groups=op.groups * size)
    y = grouped(*[merged(x.rows(like), axis) for x, axis in zip(inputs, given, strict=False)])
    return as_batches(unmerged(y, made, size, y.shape[made] // size))


# A body is batched by evaluating it under `Batching`.


def _flags(operands: Sequence[Operand]) -> Flags:
    return tuple([x.is_batched for x in operands])


def _values(operands: Sequence[Operand], flags: Sequence[bool], like: Value) -> list[Value]:
    return [x.rows(like) if flag else x.value for x, flag in zip(operands, flags, strict=True)]


@functools.lru_cache(128)
def _batched_body(function: Function, flags: Flags, size: Size, forced: Flags = ()) -> tuple[Closure, Flags]:
    """For inputs that are batched as `flags` say, and which outputs then are. Those that are `forced` always are."""
    found: list[bool] = []

    def f(*values: Value) -> list[Value]:
        inputs = [*map(Operand, values, flags)]
        with Batching() as batching:
            outputs = [*map(batching.split, evaluate(function, [*map(batching.wrap, inputs)]))]
        found.extend(y.is_batched or any(forced[at : at + 1]) for at, y in enumerate(outputs))
        return _values(outputs, found, first_batch(inputs))

    specs = [
        Spec((size, *x.shape), x.dtype) if flag else x for x, flag in zip(function.input_specs, flags, strict=True)
    ]
    return trace(f, specs, stages=True), tuple(found)


@batched.register
def _checkpoint(op: Checkpoint, inputs: list[Operand]) -> list[Operand]:
    (function, captured), flags = _batched_body(op.body, _flags(inputs), first_batch(inputs).shape[0])
    return [*map(Operand, Checkpoint(function)(*[x.value for x in inputs], *captured), flags)]


@batched.register
def _custom_vjp(op: CustomVjp, inputs: list[Operand]) -> list[Operand]:
    flags, size = _flags(inputs), first_batch(inputs).shape[0]
    (function, captured), _ = _batched_body(op.body, flags, size, (True,) * len(op.body.outputs))

    def rule(arguments: Sequence[Value], cotangents: Sequence[Value | None]) -> list[Value | None]:
        """A shared argument gets each example's gradient, and the caller sums those."""
        with Batching() as batching:
            given = [*map(batching.wrap, map(Operand, arguments, flags))]
            gradients = op.rule(given, [None if dy is None else batching.wrap(Operand(dy)) for dy in cotangents])
        like = next(dy for dy in cotangents if dy is not None)
        return [None if dx is None else batching.split(dx).rows(like) for dx in gradients]

    return as_batches(CustomVjp(function, op.arguments, rule)(*[x.value for x in inputs], *captured))


@batched.register
def _cond(op: Cond, inputs: list[Operand]) -> list[Operand]:
    (predicate, *operands), size = inputs, first_batch(inputs).shape[0]
    if predicate.is_batched:
        if op.new_sizes:
            raise Ragged(op)
        chosen = predicate.value
        pairs = zip(_if_any(op.if_true, chosen, operands), _if_any(op.if_false, ~chosen, operands), strict=True)
        return [Operand(where(per_example(chosen, a), a, b)) for a, b in pairs]
    flags = tuple(map(max, *(_batched_body(branch, _flags(operands), size)[1] for branch in op.functions)))
    if_true, if_false = (_batched_body(branch, _flags(operands), size, flags)[0] for branch in op.functions)
    return [*map(Operand, branched(predicate.value, if_true, if_false, [x.value for x in operands]), flags)]


def _if_any(branch: Function, chosen: Value, operands: Sequence[Operand]) -> tuple[Value, ...]:
    """The branch's results, which hold for the `chosen` examples. If there is none, it is not computed."""
    flags, values = _flags(operands), [chosen, *(x.value for x in operands)]

    def computed(chosen: Value, *values: Value) -> list[Value]:
        return _on_chosen(branch, chosen, [*map(Operand, values, flags)])

    def skipped(chosen: Value, *values: Value) -> list[Value]:
        return [full((*chosen.shape, *shape), 0, dtype, like=chosen) for shape, dtype in branch.output_specs]

    if_any, if_none = (trace(f, [*map(spec_of, values)], stages=True) for f in (computed, skipped))
    return branched(np.any(chosen), if_any, if_none, values)


def _on_chosen(function: Function, chosen: Value, inputs: Sequence[Operand]) -> list[Value]:
    """In a traced body: the function on a batch in which one of the `chosen` examples stands in for all the others.

    So it sees no values that it was not meant for, on which it might fail, never end, or leave NaN in a gradient.
    """
    one = extreme("max", where(chosen, positions(chosen.shape[0], chosen), 0), (0,), False)
    values = [where(per_example(chosen, x), x, Gather(0)(x, one)) if flag else x for x, flag in inputs]
    with Batching() as batching:
        outputs = evaluate(function, [*map(batching.wrap, map(Operand, values, _flags(inputs)))])
    return [batching.split(y).rows(chosen) for y in outputs]


def _loop_flags(op: Loop, inputs: Sequence[Operand], size: Size) -> tuple[Closure, Flags, Flags]:
    """The batched body, and its inputs' and outputs' flags. A carry is batched from the start if it ever is."""
    flags, carried = _flags(inputs), op.carried
    while True:
        body, found = _batched_body(op.body, flags, size, flags[:carried])
        if found[:carried] == flags[:carried]:
            return body, flags, found
        flags = (*found[:carried], *flags[carried:])


@batched.register
def _scan(op: Scan, inputs: list[Operand]) -> list[Operand]:
    like, carried, end = first_batch(inputs), op.carried, op.carried + op.scanned
    (function, captured), flags, found = _loop_flags(op, inputs, like.shape[0])
    values = _values(inputs, flags, like)
    xs = [swapaxes(x, 0, 1) if flag else x for x, flag in inputs[carried:end]]
    results = scanned(Closure(function, [*values[end:], *captured]), values[:carried], xs, op.length, op.reverse)
    pairs = enumerate(zip(results, found, strict=True))
    return [Operand(swapaxes(y, 0, 1) if flag and at >= carried else y, flag) for at, (y, flag) in pairs]


@batched.register(Resizing)
@batched.register(While)
def _while(op: While, inputs: list[Operand]) -> list[Operand]:
    if op.new_sizes:
        raise Ragged(op)
    (starts, *operands), like, carried = inputs, first_batch(inputs), op.carried
    if not starts.is_batched:
        (function, captured), flags, found = _loop_flags(op, operands, like.shape[0])
        if not found[-1]:
            values = _values(operands, flags, like)
            results = repeated(Closure(function, [*values[carried:], *captured]), starts.value, values[:carried])
            return [*map(Operand, results, found)]

    def turn(going: Value, turns: Value, *values: Value) -> list[Value]:
        """Examples that have ended keep their state."""
        flags = (True,) * carried + _flags(operands[carried:])
        *following, goes_on = _on_chosen(op.body, going, [*map(Operand, values, flags)])
        kept = [where(per_example(going, old), new, old) for new, old in zip(following, values, strict=False)]
        return [(still := going & goes_on), turns + going, *kept, np.any(still)]

    state = [starts.rows(like), full(like.shape[:1], 0, INT64, like=like), *(x.rows(like) for x in operands[:carried])]
    shared = [x.value for x in operands[carried:]]
    function, captured = trace(turn, [*map(spec_of, (*state, *shared))], stages=True)
    _, turns, *carries, _ = repeated(Closure(function, [*shared, *captured]), np.any(starts.value), state)
    return as_batches((*carries, turns))
