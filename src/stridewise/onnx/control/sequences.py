"""The operators on sequences and optionals. What is known at load leaves no node."""

import functools
import itertools
from typing import Any

import numpy as np

from stridewise.core.dims import Dim, Size, differ, maximum
from stridewise.core.dtypes import INT64
from stridewise.core.node import Value
from stridewise.onnx.containers import Maybe, Rows, is_container, is_sequence, mapped
from stridewise.onnx.control.forms import as_rows, chained
from stridewise.onnx.model import OnnxNode
from stridewise.onnx.operators.registry import construct, single
from stridewise.onnx.symbolic import Symbolic
from stridewise.onnx.translation import Translator
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import converted, positions
from stridewise.ops.array.gather import Gather
from stridewise.ops.array.reshape import expand_dims, moveaxis, ravel, reshape, squeeze
from stridewise.ops.array.selection import compress
from stridewise.ops.array.slicing import concatenate, slice_axis, stack
from stridewise.ops.control.checks import required
from stridewise.ops.general import as_sizes, parse_axis, replaced
from stridewise.ops.math.elementwise import where

# A tensor that is split into more parts stays one tensor.
_LONGEST_LIST = 64


def _sequence(t: Translator, name: str) -> Any:
    if not is_sequence(value := t.item(name)):
        raise ValueError(f"its input {name!r} must be a sequence")
    return value


def _tensor(t: Translator, name: str) -> Any:
    if is_container(value := t.item(name)):
        raise ValueError(f"its input {name!r} must be a tensor")
    return value


def _length(sequence: Any) -> Size:
    return len(sequence) if type(sequence) is list else sequence.rows.shape[0]


def _listed_position(t: Translator, sequence: Any, name: str, is_gap: bool = False) -> int | None:
    """A position in a list, if it is known at load. With `is_gap` it may be the end."""
    count = _length(sequence)
    if type(sequence) is not list or (name and not isinstance(t.item(name), np.ndarray)):
        return None
    position: int = single(t.item(name).tolist()) if name else len(sequence) - 1 + is_gap
    if not -len(sequence) <= position < len(sequence) + is_gap:
        raise ValueError(f"position {position} is out of range for a sequence of {count}")
    return position + len(sequence) * (position < 0)


def _position(t: Translator, step: OnnxNode, name: str, count: Size, is_gap: bool = False) -> Value:
    """The same as a node, counted from the front."""
    given = cast(reshape(t.node(name), ()), INT64) if name else converted("", count - 1 + is_gap, INT64, t.anchor)
    position = t.graph.lift(given)
    position = where(position < 0, position + count, position)
    return required((position >= 0) & (position < count + is_gap), f"{step}: its position is out of range", position)


def _picked(sequence: Rows, places: Value) -> Rows:
    picked: Rows = mapped(lambda x: Gather(0)(x, places), sequence)
    return picked


def _of_one_rank(step: OnnxNode, sequence: Rows) -> Rows:
    rows, sizes, ranks = sequence
    if ranks is None:
        return sequence
    message = f"{step} can take from this sequence only the tensors of its highest rank, {len(sizes)}"
    return Rows(required(np.all(ranks == len(sizes)), message, rows), sizes)


@construct("SequenceEmpty")
def _empty(t: Translator, step: OnnxNode, *, dtype: int = 1) -> list[Any]:
    return [[]]


@construct("SequenceConstruct")
def _construct(t: Translator, step: OnnxNode) -> list[Any]:
    return [[_tensor(t, name) for name in step.inputs]]


@construct("SequenceLength", "flat")
def _sequence_length(t: Translator, step: OnnxNode) -> list[Any]:
    return [Symbolic.of_sizes(_length(_sequence(t, *step.inputs)))]


@construct("SequenceAt", "data", "flat")
def _at(t: Translator, step: OnnxNode) -> list[Any]:
    source, place = step.inputs
    if (position := _listed_position(t, sequence := _sequence(t, source), place)) is not None:
        return [sequence[position]]
    item, sizes, _ = _of_one_rank(step, _picked(as_rows(t.recorded(sequence)), reshape(t.node(place), ())))
    for axis, size in enumerate(sizes):
        item = item if size is None else slice_axis(item, axis, 0, as_sizes(size, "an item's size")[0])
    return [item]


@construct("SequenceInsert", "data", "data", "flat")
def _insert(t: Translator, step: OnnxNode) -> list[Any]:
    source, name, place = (*step.inputs, "")[:3]
    sequence, item = _sequence(t, source), _tensor(t, name)
    if (position := _listed_position(t, sequence, place, is_gap=True)) is not None:
        return [[*sequence[:position], item, *sequence[position:]]]
    count = _length(sequence)
    longer = chained([as_rows(t.recorded(part)) for part in (sequence, [item]) if _length(part) != 0])
    if not place:
        return [longer]
    gap, places = _position(t, step, place, count, is_gap=True), positions(count + 1, t.anchor)
    return [_picked(longer, where(places == gap, count, places - (places > gap)))]


@construct("SequenceErase", "data", "flat")
def _erase(t: Translator, step: OnnxNode) -> list[Any]:
    source, place = (*step.inputs, "")[:2]
    if (position := _listed_position(t, sequence := _sequence(t, source), place)) is not None:
        return [[*sequence[:position], *sequence[position + 1 :]]]
    places = positions(maximum(_length(sequence) - 1, 0), t.anchor)
    erased = _position(t, step, place, _length(sequence))
    return [_picked(as_rows(t.recorded(sequence)), places + (places >= erased))]


@construct("ConcatFromSequence")
def _concat(t: Translator, step: OnnxNode, *, axis: int, new_axis: int = 0) -> list[Any]:
    sequence = _sequence(t, *step.inputs)
    if type(sequence) is list:
        if not sequence:
            raise ValueError("its sequence is empty")
        return [t.joined(functools.partial(stack if new_axis else concatenate, axis=axis), sequence)]
    rows, axis = (
        _of_one_rank(step, sequence).rows,
        parse_axis(step.operator, axis, sequence.rows.ndim - 1 + bool(new_axis)),
    )
    for other, sizes in enumerate(sequence.sizes):
        if sizes is not None and (new_axis or other != axis):
            size = required(np.all(sizes == sizes[0]), f"{step}: its items differ on axis {other}", sizes[0])
            rows = slice_axis(rows, other + 1, 0, as_sizes(size, "an item's size")[0])
    rows = moveaxis(rows, 0, axis)
    if new_axis:
        return [rows]
    count, longest = rows.shape[axis : axis + 2]
    merged = reshape(rows, (*rows.shape[:axis], count * longest, *rows.shape[axis + 2 :]))
    if (sizes := sequence.sizes[axis]) is None:
        return [merged]
    return [compress(ravel(positions(longest, rows) < expand_dims(sizes, 1)), merged, axis)]


@construct("SplitToSequence", "data", "size")
def _split(t: Translator, step: OnnxNode, *, axis: int = 0, keepdims: int = 1) -> list[Any]:
    source, split = (*step.inputs, "")[:2]
    x = t.node(source)
    axis = parse_axis(step.operator, axis, x.ndim)
    length, shape = x.shape[axis], t.value(split).shape if split else ()
    if shape and (isinstance(shape[0], Dim) or shape[0] > _LONGEST_LIST):
        sizes = cast(t.node(split), INT64)
        sizes = required((sizes.sum() == length) & np.all(sizes >= 0), f"{step}: its parts do not add up", sizes)
        (longest,) = as_sizes(concatenate([sizes, np.zeros(1, INT64)]).max(), "a part's size")
        return [_parts(x, axis, sizes, longest)]
    given: Any = t.sizes(split).tolist() if split else 1
    # The standard ignores keepdims beside a split, but PyTorch's unbind counts on ONNX Runtime, which does not.
    squeezes = not keepdims and given == 1
    if not shape:
        if isinstance(given, int) and given < 1:
            raise ValueError(f"it cannot split into parts of size {given}")
        count = (length + given - 1) // given
        if isinstance(count, int) and count <= _LONGEST_LIST:
            given = [*[given] * (count - 1), length - given * (count - 1)][:count]
        elif given == 1:
            rows = moveaxis(x, axis, 0)
            rows = rows if squeezes else expand_dims(rows, axis + 1)
            return [Rows(rows, [None] * (rows.ndim - 1))]
        else:
            starts = t.graph.lift(positions(count, x)) * given
            return [_parts(x, axis, np.minimum(-starts + length, given), given)]
    if differ(sum(given), length):
        raise ValueError(f"parts of sizes {given} do not add up to axis {axis} of shape {x.shape}")
    x = reshape(x, replaced(x.shape, axis, sum(given)))  # It checks the sizes that are still unknown.
    parts = [slice_axis(x, axis, *cut) for cut in zip(itertools.accumulate(given, initial=0), given, strict=False)]
    return [[squeeze(part, axis) for part in parts] if squeezes else parts]


def _parts(x: Value, axis: int, sizes: Value, longest: Size) -> Rows:
    places = expand_dims(np.cumsum(sizes) - sizes, 1) + positions(longest, x)
    rows = moveaxis(Gather(axis)(x, np.minimum(places, x.shape[axis] - 1)), axis, 0)
    return Rows(rows, [sizes if other == axis else None for other in range(x.ndim)])


@construct("Optional")
def _optional(t: Translator, step: OnnxNode, *, type: Any = None) -> list[Any]:
    return [t.item(step.inputs[0]) if any(step.inputs) else None]


@construct("OptionalHasElement", "flat")
def _has_element(t: Translator, step: OnnxNode) -> list[Any]:
    (value,) = _optional(t, step)
    return [value.is_there if type(value) is Maybe else np.array(value is not None)]


@construct("OptionalGetElement")
def _get_element(t: Translator, step: OnnxNode) -> list[Any]:
    if (value := t.item(*step.inputs)) is None:
        raise ValueError("its optional is empty")
    if type(value) is not Maybe:
        return [value]
    return [mapped(functools.partial(required, value.is_there, f"{step}: its optional is empty"), value.content)]
