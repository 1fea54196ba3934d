"""Ops that choose elements by their values, or turn values into sizes."""

import numpy as np

from stridewise.core.dims import symbol
from stridewise.core.dtypes import FLOAT32, FLOAT64, INT64, is_float
from stridewise.core.node import Value
from stridewise.core.spec import Spec
from stridewise.onnx.exports.writer import Inexpressible, Writer, writes
from stridewise.ops.array.reshape import broadcast_to, ravel
from stridewise.ops.array.selection import NonZero, TopIndices
from stridewise.ops.general import AsSizes
from stridewise.ops.nn.suppression import NonMaxSuppression


@writes(NonZero)
def _nonzero(w: Writer, op: NonZero, result: Spec, mask: Value) -> Value:
    return w.emit("NonZero", mask, gives=result)


@writes(AsSizes)
def _as_sizes(w: Writer, op: AsSizes, result: Spec, x: Value) -> Value:
    numbers, sizes = ravel(w.cast(x, INT64)), list(map(symbol, op.new_sizes))
    for position, size in enumerate(sizes):
        at, is_negated = divmod(position, 1 + op.signed)
        number = numbers[at : at + 1]
        if is_negated:
            number = -np.maximum(number, -np.iinfo(INT64).max)
        w.define(size, np.maximum(number, 0) if op.signed else number)
    return tuple(broadcast_to(w.lift(np.zeros((), bool)), (0, size)) for size in sizes)


@writes(TopIndices)
def _top_indices(w: Writer, op: TopIndices, result: Spec, x: Value) -> Value:
    if x.dtype == np.uint64:
        raise Inexpressible("ONNX Runtime cannot sort uint64")
    keys = x if x.dtype == FLOAT64 else w.cast(x, FLOAT32 if is_float(x.dtype) else INT64)
    gives = [Spec(result.shape, keys.dtype), result]
    return w.emit("TopK", keys, w.sizes([op.k]), gives=gives, axis=op.axis, largest=int(op.largest))[1]


@writes(NonMaxSuppression)
def _suppression(w: Writer, op: NonMaxSuppression, result: Spec, boxes: Value, scores: Value, *numbers: Value) -> Value:
    return w.emit("NonMaxSuppression", boxes, scores, *map(ravel, numbers), gives=result)
