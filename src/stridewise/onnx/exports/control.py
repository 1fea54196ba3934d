"""Branches, loops, and the other ops that hold functions."""

import functools
from collections.abc import Sequence

import numpy as np

from stridewise.core.dims import Dim, Size
from stridewise.core.dtypes import INT64
from stridewise.core.node import Value
from stridewise.core.op import Op, as_tuple
from stridewise.core.spec import Spec
from stridewise.ir.function import evaluate
from stridewise.onnx.exports.writer import Writer, writes
from stridewise.ops.array.gather import Gather
from stridewise.ops.array.reshape import reshape
from stridewise.ops.array.slicing import flip
from stridewise.ops.control.branches import FLAG, Cond
from stridewise.ops.control.calls import Checkpoint, CustomVjp
from stridewise.ops.control.checks import Require
from stridewise.ops.control.loops import Resizing, Scan, While

_COUNTER = Spec((), INT64)


def _results(op: Op, inputs: Sequence[Value]) -> list[Spec]:
    return [*as_tuple(op.infer(*(x.spec for x in inputs)))]


@writes(Checkpoint, CustomVjp)
def _call(w: Writer, op: Checkpoint | CustomVjp, result: Spec, *inputs: Value) -> tuple[Value, ...]:
    with w.scope():
        return tuple(evaluate(op.body, inputs))


@writes(Require)
def _require(w: Writer, op: Require, result: Spec, flags: Value) -> Value:
    return ~flags  # As an index it is out of range, which is the nearest that ONNX has to an assertion.


@writes(Cond)
def _cond(w: Writer, op: Cond, result: Spec, flag: Value, *operands: Value) -> tuple[Value, ...]:
    first, second = (w.subgraph(functools.partial(evaluate, branch, operands), []) for branch in op.functions)
    return tuple(w.emit("If", flag, gives=_results(op, [flag, *operands]), then_branch=first, else_branch=second))


@writes(Scan)
def _scan(w: Writer, op: Scan, result: Spec, *inputs: Value) -> tuple[Value, ...]:
    carried, end, gives = op.carried, op.carried + op.scanned, _results(op, inputs)
    if op.scanned and isinstance(op.length, int) and op.length:
        body = w.subgraph(lambda *values: evaluate(op.body, [*values, *inputs[end:]]), op.body.input_specs[:end])
        counts = {"scan_input_directions": op.scanned, "scan_output_directions": len(gives) - carried}
        directions = {name: [1] * count for name, count in counts.items() if op.reverse and count}
        return tuple(w.emit("Scan", *inputs[:end], gives=gives, body=body, num_scan_inputs=op.scanned, **directions))

    # ONNX's Scan needs something to scan, and ONNX Runtime's at least one row of it.
    def turn(done: Value, flag: Value, *carries: Value) -> list[Value]:
        row = -done + (op.length - 1) if op.reverse else done
        return [flag, *evaluate(op.body, [*carries, *(Gather(0)(x, row) for x in inputs[carried:end]), *inputs[end:]])]

    body = w.subgraph(turn, [_COUNTER, FLAG, *op.body.input_specs[:carried]])
    results = w.emit(
        "Loop", reshape(w.sizes([op.length]), ()), np.array(True), *inputs[:carried], gives=gives, body=body
    )
    ys = [_with_rows(w, y, op.length) for y in results[carried:]]
    return (*results[:carried], *(flip(y, 0) if op.reverse else y for y in ys))


@writes(While, Resizing)
def _while(w: Writer, op: While | Resizing, result: Spec, starts: Value, *inputs: Value) -> tuple[Value, ...]:
    carried, gives = op.carried, _results(op, [starts, *inputs])
    ys = gives[carried : len(op.body.outputs) - 1]

    def turn(done: Value, flag: Value, count: Value, *carries: Value) -> list[Value]:
        *results, goes_on = evaluate(op.body, [*carries, *inputs[carried:]])
        return [goes_on, done + 1, *results]

    body = w.subgraph(turn, [_COUNTER, FLAG, _COUNTER, *op.body.input_specs[:carried]])
    state, gives = [np.zeros((), INT64), *inputs[:carried]], [_COUNTER, *gives[:carried], *ys]
    count, *results = w.emit("Loop", None, starts, *state, gives=gives, body=body)
    if isinstance(op, Resizing):
        return tuple(results)
    for y in ys:
        w.define(y.shape[0], reshape(count, (1,)))
    return (*results[:carried], *(_with_rows(w, y, y.shape[0]) for y in results[carried:]), count)


def _with_rows(w: Writer, y: Value, length: Size) -> Value:
    """After no turns, a runtime cannot know the sizes of the rows."""
    if (isinstance(length, int) and length) or not any(isinstance(size, Dim) for size in y.shape[1:]):
        return y
    return w.emit("Reshape", y, w.sizes(y.shape), allowzero=1)
