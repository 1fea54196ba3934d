"""Ops that move, cut, pad and create elements."""

import numpy as np

from stridewise.core.dims import Dim, Size, maximum, product
from stridewise.core.dtypes import INT64
from stridewise.core.node import Value
from stridewise.core.op import Op
from stridewise.core.spec import Spec
from stridewise.onnx.exports.writer import Inexpressible, Writer, writes
from stridewise.onnx.operators.indexing import SCATTERS
from stridewise.ops.array.casts import Cast, Rounded, StopGradient
from stridewise.ops.array.creation import Arange, SizeValue, zeros_like
from stridewise.ops.array.gather import Gather, ScatterAdd
from stridewise.ops.array.pad import Pad
from stridewise.ops.array.random import RandomBits, random_words
from stridewise.ops.array.reshape import BroadcastTo, Reshape, Transpose, broadcast_to, reshape
from stridewise.ops.array.scatter import ScatterReduce
from stridewise.ops.array.slicing import Concatenate, Slice, SliceGrad
from stridewise.ops.array.updates import UpdateSlices
from stridewise.ops.general import replaced
from stridewise.ops.math.elementwise import where
from stridewise.ops.math.reduce import SumTo

_OPEN_END = int(np.iinfo(INT64).max)


def numbers(w: Writer, size: Size, start: Size = 0, step: int = 1) -> Value:
    """`size` integers from `start`, `step` apart."""
    return Arange(start, size, step)(w.lift(np.zeros((), INT64)))


@writes(Cast, Rounded, StopGradient)
def _same_values(w: Writer, op: Op, result: Spec, x: Value) -> Value:
    return x  # The writer casts every result to its inferred type.


@writes(Reshape)
def _reshape(w: Writer, op: Reshape, result: Spec, x: Value) -> Value:
    if op.shape == x.shape or op.shape == (x := w.before_reshapes(x)).shape:
        return x
    if sum(isinstance(size, Dim) for size in op.shape) <= 1 and 0 not in op.shape:
        return w.emit("Reshape", x, w.sizes(-1 if isinstance(size, Dim) else size for size in op.shape))
    # Where sizes need not be computed, a runtime has fewer steps, and recognises more.
    kept = [
        0 if isinstance(size, Dim) and x.shape[at : at + 1] == (size,) else size for at, size in enumerate(op.shape)
    ]
    if 0 not in op.shape and all(isinstance(size, int) for size in kept):
        return w.emit("Reshape", x, w.sizes(kept))
    if [size for size in x.shape if size != 1] != [size for size in op.shape if size != 1]:
        return w.emit("Reshape", x, w.sizes(op.shape), allowzero=1)
    for operator, shape in (("Squeeze", x.shape), ("Unsqueeze", op.shape)):
        if axes := [axis for axis, size in enumerate(shape) if size == 1]:
            x = w.emit(operator, x, w.sizes(axes), gives=Spec(tuple(size for size in shape if size != 1), x.dtype))
    return x


@writes(Transpose)
def _transpose(w: Writer, op: Transpose, result: Spec, x: Value) -> Value:
    return w.emit("Transpose", x, perm=op.axes)


@writes(BroadcastTo)
def _broadcast_to(w: Writer, op: BroadcastTo, result: Spec, x: Value) -> Value:
    return w.emit("Expand", x, w.sizes(op.shape))


@writes(Concatenate)
def _concatenate(w: Writer, op: Concatenate, result: Spec, *parts: Value) -> Value:
    return w.emit("Concat", *parts, axis=op.axis)


@writes(SizeValue)
def _size_value(w: Writer, op: SizeValue, result: Spec, zero: Value) -> Value:
    return reshape(w.size(op.size, result.dtype), ())


@writes(Arange)
def _arange(w: Writer, op: Arange, result: Spec, zero: Value) -> Value:
    # From 0 upwards, since ONNX Runtime turns Range and Gather into a Slice, which misreads negative bounds.
    counted = w.emit(
        "Range", np.int64(0), reshape(w.sizes([op.size]), ()), np.int64(1), gives=Spec(result.shape, INT64)
    )
    spaced = counted if op.step == 1 else counted * op.step
    return spaced if op.start == 0 else spaced + op.start


@writes(Slice)
def _slice(w: Writer, op: Slice, result: Spec, x: Value) -> Value:
    cuts: list[tuple[Size, ...]] = []
    for axis, (start, size, step, length) in enumerate(zip(op.starts, op.sizes, op.steps, x.shape, strict=True)):
        end = start + size * step
        if size == 0:
            cuts.append((0, 0, axis, 1))
        elif step > 0 and (start, size, step) != (0, length, 1):
            cuts.append((start, _OPEN_END if end == length else end, axis, step))
        elif step < 0 and isinstance(end, int) and (isinstance(size, int) or start == length - 1):
            cuts.append((-1 if start == length - 1 else start, -_OPEN_END if end < 0 else end, axis, step))
        elif step < 0:
            # An unknown bound may turn out negative, which ONNX would count from the end.
            x = Gather(axis)(x, numbers(w, size, start, step))
    return w.emit("Slice", x, *map(w.sizes, zip(*cuts, strict=True))) if cuts else x


@writes(SliceGrad)
def _slice_grad(w: Writer, op: SliceGrad, result: Spec, dy: Value) -> Value:
    for axis, (start, step, length) in enumerate(zip(op.starts, op.steps, op.shape, strict=True)):
        if (start, dy.shape[axis], step) != (0, length, 1):
            dy = ScatterAdd(axis, replaced(dy.shape, axis, length))(dy, numbers(w, dy.shape[axis], start, step))
    return dy


@writes(SumTo)
def _sum_to(w: Writer, op: SumTo, result: Spec, x: Value) -> Value:
    for axis, size in enumerate(op.shape):
        if size != x.shape[axis]:
            x = ScatterAdd(axis, replaced(x.shape, axis, size))(x, numbers(w, x.shape[axis]) % maximum(size, 1))
    return x


@writes(Gather)
def _gather(w: Writer, op: Gather, result: Spec, x: Value, *indices: Value) -> Value:
    if len(indices) == 1:
        return w.emit("Gather", x, w.cast(indices[0], INT64), axis=op.axis)
    end = op.axis + len(indices)
    merged = reshape(x, (*x.shape[: op.axis], product(x.shape[op.axis : end]), *x.shape[end:]))
    return Gather(op.axis)(merged, _flat_index(w, indices, x.shape[op.axis : end]))


@writes(ScatterAdd)
def _scatter_add(w: Writer, op: ScatterAdd, result: Spec, dy: Value, *indices: Value) -> Value:
    end = op.axis + len(indices)
    outer, inner = product(op.shape[: op.axis]), product(op.shape[end:])
    places = _flat_index(w, indices, op.shape[op.axis : end])
    shape = (outer, places.size, inner)
    zeros = zeros_like(dy, shape=(outer, product(op.shape[op.axis : end]), inner))
    spread = broadcast_to(reshape(places, (places.size, 1)), shape)
    return reshape(w.emit("ScatterElements", zeros, spread, reshape(dy, shape), axis=1, reduction="add"), op.shape)


@writes(ScatterReduce)
def _scatter_reduce(w: Writer, op: ScatterReduce, result: Spec, x: Value, updates: Value, *indices: Value) -> Value:
    places, inner = _flat_index(w, indices, x.shape[: len(indices)]), product(x.shape[len(indices) :])
    rows, shape = reshape(x, (product(x.shape[: len(indices)]), inner)), (places.size, inner)
    spread = broadcast_to(reshape(places, (places.size, 1)), shape)
    names = {"replace": "none", "add": "add"} | {function: name for name, function in SCATTERS.items()}
    reduction = names[op.function]
    return reshape(w.emit("ScatterElements", rows, spread, reshape(updates, shape), reduction=reduction), x.shape)


@writes(UpdateSlices)
def _update_slices(w: Writer, op: UpdateSlices, result: Spec, x: Value, *pieces: Value) -> Value:
    for starts, steps, piece in zip(op.starts, op.steps, pieces, strict=True):
        spans = list(zip(piece.shape, starts, steps, strict=True))
        count = max((axis + 1 for axis, span in enumerate(spans) if span != (x.shape[axis], 0, 1)), default=0)
        grids = [reshape(numbers(w, *spans[a]), replaced((1,) * count, a, piece.shape[a])) for a in range(count)]
        x = ScatterReduce("replace")(x, piece, *grids) if grids else piece
    return x


@writes(RandomBits)
def _random_bits(w: Writer, op: RandomBits, result: Spec, *seeds: Value) -> Value:
    if any(isinstance(seed.size, Dim) for seed in seeds):
        raise Inexpressible("the length of its seed is unknown")
    return reshape(random_words(w.cast(numbers(w, product(op.shape)), result.dtype), seeds), op.shape)


def _flat_index(w: Writer, indices: tuple[Value, ...], sizes: tuple[Size, ...]) -> Value:
    flat = None
    for index, size in zip(indices, sizes, strict=True):
        place = w.cast(index, INT64)
        place = where(place < 0, place + size, place)
        flat = place if flat is None else flat * size + place
    return flat


@writes(Pad)
def _pad(w: Writer, op: Pad, result: Spec, x: Value) -> Value:
    if op.mode in ("constant", "edge") or (op.mode == "reflect" and all(map(_is_one_mirror, x.shape, op.widths))):
        return padded(w, x, op.widths, op.value if op.mode == "constant" else None, op.mode)
    # ONNX has no symmetric padding, and ONNX Runtime reflects and wraps only once.
    for axis, (size, (before, after)) in enumerate(zip(x.shape, op.widths, strict=True)):
        if (before, after) != (0, 0):
            x = Gather(axis)(x, _folded(numbers(w, before + size + after, -before), size, op.mode))
    return x


def _is_one_mirror(size: Size, widths: tuple[Size, Size]) -> bool:
    return all(width == 0 or (isinstance(room := size - width, int) and room > 0) for width in widths)


def _folded(places: Value, size: Size, mode: str) -> Value:
    """The cell of an axis of `size` that each place beyond its ends copies."""
    if mode == "wrap":
        return places % size
    period = 2 * size if mode == "symmetric" else maximum(2 * size - 2, 1)
    phase = places % period
    return where(phase < size, phase, -phase + (period - (mode == "symmetric")))


def padded(
    w: Writer, x: Value, widths: tuple[tuple[Size, Size], ...], value: float | None, mode: str = "constant"
) -> Value:
    """`x` with cells of `value` round it. Unlike the op, this takes negative widths, which cut cells off."""
    if all(pair == (0, 0) for pair in widths):
        return x
    shape = tuple(before + size + after for size, (before, after) in zip(x.shape, widths, strict=True))
    pads = w.sizes([pair[side] for side in (0, 1) for pair in widths])
    fill = [] if value is None else [np.array(value, x.dtype)]
    return w.emit("Pad", x, pads, *fill, gives=Spec(shape, x.dtype), mode=mode)
