"""The arguments that SciPy's filters share. An error has the class that SciPy gives it."""

import operator
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dtypes import DType, is_supported, native_order
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.values import as_numeric
from stridewise.ops.array.casts import cast

Entry = TypeVar("Entry")

# From SciPy's names to those of `numpy.pad`, which the ops use.
BORDERS = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "grid-wrap": "wrap",
    "constant": "constant",
    "grid-constant": "constant",
}


def as_array(op: str, name: str, value: Any, *, allow_complex: bool = False) -> Value:
    """`value` as a node or an array, without a copy."""
    array = as_numeric(op, name, value)
    if array.dtype.kind == "c" and not allow_complex:
        raise TypeError(f"{op}: {name} is complex, but must hold real numbers")
    return array


def parse_axis(op: str, axis: Any, ndim: int) -> int:
    if not -ndim <= operator.index(axis) < ndim:
        raise np.exceptions.AxisError(f"{op}: axis {axis} is out of range for an array of {ndim} axes")
    return operator.index(axis) % ndim


def parse_axes(op: str, axes: Any, ndim: int) -> tuple[int, ...]:
    """The filtered axes, counted from 0, in the order given."""
    if axes is None:
        return tuple(range(ndim))
    if not np.isscalar(axes) and not isinstance(axes, Iterable):
        raise ValueError(f"{op}: axes must be an integer, a sequence of integers or None, but is {quoted(axes)}")
    parsed = tuple(parse_axis(op, axis, ndim) for axis in (axes if np.iterable(axes) else [axes]))
    if len(set(parsed)) != len(parsed):
        raise ValueError(f"{op}: axes must be unique, but are {quoted(axes)}")
    return parsed


def is_per_axis(value: Any) -> bool:
    if value is None or isinstance(value, (str, int, float)):  # NumPy would raise and catch an error for each.
        return False
    return value.ndim > 0 if isinstance(value, Node) else np.iterable(value)


def per_axis(op: str, name: str, value: Any, count: int) -> list[Any]:
    """One entry for each of `count` filtered axes, from a sequence of that length or from a single value."""
    entries = list(value) if is_per_axis(value) else [value] * count
    if len(entries) != count:
        raise RuntimeError(
            f"{op}: {name} has {len(entries)} entries for {count} filtered axes; "
            "a sequence argument must have length equal to input rank, or to len(axes)"
        )
    return entries


def on_all_axes(entries: Sequence[Entry], axes: Sequence[int], ndim: int, default: Entry) -> list[Entry]:
    """The entries of the filtered axes at their places, and `default` on the other axes."""
    by_axis = dict(zip(axes, entries, strict=True))
    return [by_axis.get(axis, default) for axis in range(ndim)]


def parse_mode(op: str, mode: Any) -> str:
    """The border by the name that `numpy.pad` has for it."""
    if is_per_axis(mode):
        raise RuntimeError(f"{op}: this filter takes one mode for all axes, but got {quoted(mode)}")
    if not isinstance(mode, str) or mode not in BORDERS:
        raise RuntimeError(f"{op}: mode must be one of {', '.join(map(repr, BORDERS))}, but is {quoted(mode)}")
    return BORDERS[mode]


def parse_modes(op: str, mode: Any, count: int) -> list[str]:
    return [parse_mode(op, entry) for entry in per_axis(op, "mode", mode, count)]


def cells_before(op: str, size: int, origin: Any) -> int:
    """How many of a window's `size` cells lie before the cell that gets its result."""
    before = size // 2 + operator.index(origin)
    if not 0 <= before < size:
        raise ValueError(
            f"{op}: invalid origin {origin}; for a window of {size} it must be from {-(size // 2)} to {(size - 1) // 2}"
        )
    return before


def window_on_all_axes(op: str, name: str, window: Value, axes: Sequence[int], ndim: int) -> Value:
    """Weights or a footprint with an axis of size 1 for each axis that is not filtered.

    As in SciPy, the window's axes meet the filtered ones in rising order, whatever the order of `axes`.
    """
    if window.ndim != len(axes):
        raise RuntimeError(f"{op}: {name}.ndim ({window.ndim}) must match len(axes) ({len(axes)})")
    if 0 in window.shape:
        raise RuntimeError(f"{op}: {name} has shape {window.shape}, but must not be empty")
    return window if len(axes) == ndim else window.reshape(on_all_axes(window.shape, sorted(axes), ndim, 1))


class Output(NamedTuple):
    """Where a result goes: into `array`, or if there is none, into a new one of `dtype`, in native byte order."""

    dtype: DType
    array: Array | None = None

    def deliver(self, result: Value) -> Value:
        """A `result` that the caller owns, cast as NumPy casts. An op of the right type takes `out=array` instead."""
        if self.array is None:
            return cast(result, self.dtype)
        if isinstance(result, Node):
            raise TypeError("output cannot be an array when an input is a node; use the returned value")
        np.copyto(self.array, result, casting="unsafe")
        return self.array


def parse_output(op: str, output: Any, x: Value, *, is_complex: bool = False, shape: Any = None) -> Output:
    """SciPy's `output`: None, a dtype, or an array of `shape`, which is that of `x` unless it is given."""
    shape = x.shape if shape is None else tuple(shape)
    if output is None:
        return Output(np.promote_types(x.dtype, np.complex64) if is_complex else native_order(x.dtype))
    if isinstance(output, Node):
        raise TypeError(f"{op}: output cannot be a node; use the returned value")
    array = None if isinstance(output, type | np.dtype | str) else np.asanyarray(output)
    dtype = np.dtype(output) if array is None else array.dtype
    if is_complex and dtype.kind != "c":
        if not isinstance(output, type | np.dtype):
            raise RuntimeError(f"{op}: output must have complex dtype, but has {dtype}")
        warnings.warn(f"{op}: promoting specified output dtype to complex", stacklevel=5)
        dtype = np.promote_types(dtype, np.complex64)
    if not (is_complex if dtype.kind == "c" else is_supported(dtype)):
        raise RuntimeError(f"{op}: output must have numeric dtype, real if the inputs are, but has {dtype}")
    if array is not None and array.shape != shape:
        raise RuntimeError(f"{op}: output has shape {array.shape}, but the result has shape {shape}")
    if array is not None and not array.flags.writeable:
        raise ValueError(f"{op}: output is read-only")
    if array is None and not dtype.isnative and not isinstance(x, Node):
        array = np.empty(shape, dtype)
    return Output(native_order(dtype), array)
