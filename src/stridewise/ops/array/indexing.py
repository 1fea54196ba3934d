"""`node[...]`: NumPy's basic and advanced indexing, as a slice followed by a gather."""

import operator
from numbers import Integral
from typing import Any

import numpy as np

from stridewise.core.dims import Dim, Size, shapes_differ
from stridewise.core.node import Node, Value
from stridewise.core.overrides import implements
from stridewise.core.recorder import STAGING
from stridewise.core.values import as_value, on_device_of
from stridewise.ops.array.gather import Gather, as_indices, moving_slice
from stridewise.ops.array.reshape import moveaxis, reshape
from stridewise.ops.array.slicing import Span, from_front, slice_spans, span
from stridewise.ops.general import OutOfRangeError, is_negative, parse_size


@implements(operator.getitem)
def getitem(x: Value, index: Any) -> Value:
    entries = [_parse(entry) for entry in (index if isinstance(index, tuple) else (index,))]
    # NumPy counts an integer among the arrays when it decides whether those stand side by side.
    places = [place for place, entry in enumerate(entries) if isinstance(entry, int | Dim) or _is_array(entry)]
    adjacent = not places or places[-1] - places[0] == len(places) - 1

    spans: list[Span] = []
    shape: list[Size] = []
    arrays: dict[int, Value] = {}  # By the axis of `shape` that they index.
    for entry in _one_per_axis(entries, x):
        if entry is None:
            shape.append(1)
            continue
        length = x.shape[len(spans)]
        if isinstance(entry, int | Dim):
            position = from_front(entry, length)
            if is_negative(position) or is_negative(length - 1 - position):
                raise OutOfRangeError(f"indexing: {entry} is out of range for axis {len(spans)} of shape {x.shape}")
            spans.append((position, 1, 1))
            continue
        if _is_array(entry):
            arrays[len(shape)] = on_device_of(entry, x)
        elif isinstance(entry, slice) and _is_moving(entry):
            step = 1 if entry.step is None else int(parse_size("slice", "the step", entry.step))
            x, entry = moving_slice(x, len(spans), entry.start, entry.stop, step), None
            length = x.shape[len(spans)]
        spans.append(span(entry, length) if isinstance(entry, slice) else (0, length, 1))
        shape.append(spans[-1][1])

    sliced = reshape(slice_spans(x, spans), shape)
    if not arrays:
        return sliced
    if adjacent:
        return Gather(min(arrays))(sliced, *arrays.values())
    return Gather(0)(moveaxis(sliced, tuple(arrays), tuple(range(len(arrays)))), *arrays.values())


def _parse(entry: Any) -> Any:
    if entry is None or entry is Ellipsis or isinstance(entry, slice | Dim):
        return entry
    if isinstance(entry, Integral) and not isinstance(entry, bool):
        return parse_size("indexing", "an index", entry)
    if isinstance(entry, list | tuple) and any(isinstance(part, Node) for part in entry):
        return as_indices("indexing", "an index", entry)
    value = as_value("indexing", "an index", entry)
    if value.dtype != bool:
        return as_indices("indexing", "an index", entry)
    if value.ndim == 0:
        raise TypeError("indexing: a single bool is not supported as an index on nodes; use None to add an axis")
    return value


def _is_moving(cut: slice) -> bool:
    """Whether a bound may change from one turn of a loop to the next."""
    nodes = [bound for bound in (cut.start, cut.stop) if isinstance(bound, Node)]
    is_computed = any(node.recorder is STAGING.get() and node.recorder.constant_value(node) is None for node in nodes)
    return is_computed and all(node.dtype.kind == "i" and not node.shape for node in nodes)


def _is_array(entry: Any) -> bool:
    return hasattr(entry, "dtype")


def _one_per_axis(entries: list[Any], x: Value) -> list[Any]:
    """The entries with the ellipsis spelt out and masks turned into positions. None stays."""

    def is_mask(entry: Any) -> bool:
        return _is_array(entry) and entry.dtype == bool

    ellipses = sum(entry is Ellipsis for entry in entries)
    used = sum(entry.ndim if is_mask(entry) else entry is not None for entry in entries) - ellipses
    if ellipses > 1:
        raise OutOfRangeError("indexing: an index can hold only one ellipsis")
    if used > x.ndim:
        raise OutOfRangeError(f"indexing: got indices for {used} axes, but the shape is {x.shape}")
    spelt: list[Any] = []
    for entry in entries if ellipses else (*entries, Ellipsis):
        if entry is Ellipsis:
            spelt += [slice(None)] * (x.ndim - used)
        elif is_mask(entry):
            axis = sum(earlier is not None for earlier in spelt)
            if shapes_differ(entry.shape, wanted := x.shape[axis : axis + entry.ndim]):
                raise OutOfRangeError(f"indexing: a mask of shape {entry.shape} does not fit axis {axis} of {x.shape}")
            # The reshape checks the sizes that are still unknown.
            spelt += np.nonzero(reshape(entry, wanted) if isinstance(entry, Node) else entry)
        else:
            spelt.append(entry)
    return spelt
