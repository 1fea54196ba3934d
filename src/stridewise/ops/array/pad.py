"""Padding, as `numpy.pad` does it."""

from collections.abc import Sequence
from types import ModuleType
from typing import Annotated, Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import Size
from stridewise.core.dtypes import is_inexact, part_dtype
from stridewise.core.facts import ALL_INPUTS, AxisMap, Groups, Reach, per_axis, sole_input
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.op import register
from stridewise.core.overrides import implements
from stridewise.core.spec import Spec
from stridewise.core.values import as_numeric, as_value
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import full_like, positions
from stridewise.ops.array.gather import ScatterAdd
from stridewise.ops.array.slicing import concatenate, slice_axis, slice_spans
from stridewise.ops.general import BOOL, MovementOp, is_negative, parse_size, replaced
from stridewise.ops.math.elementwise import where

MODES = ("constant", "reflect", "symmetric", "edge", "wrap")


@register("pad")
class Pad(MovementOp):
    """x -> x with (before, after) more cells on each axis. `value` fills them in the "constant" mode."""

    widths: Annotated[tuple[tuple[Size, Size], ...], per_axis((0, 0))]
    mode: str = "constant"
    value: int | float = 0

    unchanged_input = sole_input

    def infer(self, x: Spec) -> Spec:
        arguments.choice(self.name, "mode", self.mode, MODES)
        if len(self.widths) != x.ndim or any(is_negative(width) for pair in self.widths for width in pair):
            raise ValueError(f"pad: needs two widths of at least 0 per axis of shape {x.shape}, but got {self.widths}")
        axes = list(zip(x.shape, self.widths, strict=True))
        if self.mode != "constant" and any(size == 0 and pair != (0, 0) for size, pair in axes):
            raise ValueError(f"pad: mode {self.mode!r} cannot extend an empty axis of shape {x.shape}")
        return Spec(tuple(before + size + after for size, (before, after) in axes), x.dtype)

    @property
    def linear_in(self) -> Groups:
        return (ALL_INPUTS,) if self.value == 0 else ()

    def axis_map(self, x: Spec) -> AxisMap:
        return self.aligned([x], {axis: self._reach(*pair) for axis, pair in enumerate(self.widths) if pair != (0, 0)})

    def unwrapped(self) -> "Pad":
        return Pad(self.widths) if self.mode == "wrap" else self

    def _reach(self, before: Size, after: Size) -> Reach | None:
        if self.mode == "constant":
            return Reach(before, -before)
        return None if self.mode == "wrap" else Reach(before + 2 * after, before)  # As far as a mirror reads.

    def compute(self, xp: ModuleType, x: Array) -> Array:
        axes = list(zip(x.shape, self.widths, strict=True))
        if self.mode != "constant":
            return xp.pad(x, self.widths, self.mode) if xp is np else _pad_by_taking(xp, x, self.widths, self.mode)
        padded = xp.full([before + size + after for size, (before, after) in axes], self.value, x.dtype)
        padded[tuple(slice(before, before + size) for size, (before, _) in axes)] = x
        return padded

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        axes = list(zip(x.shape, self.widths, strict=True))
        if self.mode == "constant":
            return [slice_spans(dy, [(before, size, 1) for size, (before, _) in axes])]
        for axis, (size, pair) in enumerate(axes):
            if pair != (0, 0):
                # Padding the positions shows which cell each border cell copies.
                sources = Pad((pair,), self.mode)(positions(size, dy))
                inside = slice_axis(dy, axis, pair[0], size)
                dy = inside + ScatterAdd(axis, inside.shape)(_borders(dy, axis, *pair), _borders(sources, 0, *pair))
        return [dy]


def _pad_by_taking(xp: ModuleType, x: Array, widths: Any, mode: Any) -> Array:
    """CuPy's own pad loses the period where a border is longer than its axis."""
    padded = x
    for axis, pair in enumerate(widths):
        if any(pair):
            padded = xp.take(padded, xp.asarray(np.pad(np.arange(x.shape[axis]), pair, mode)), axis)
    return x.copy() if padded is x else padded


def _borders(x: Value, axis: int, before: Size, after: Size) -> Value:
    return concatenate([slice_axis(x, axis, 0, before), slice_axis(x, axis, x.shape[axis] - after, after)], axis)


@implements(np.pad)
def pad(array: Value, pad_width: Any, mode: str = "constant", *, constant_values: Any = None) -> Value:
    arguments.choice("pad", "mode", mode, MODES)
    if constant_values is not None and mode != "constant":
        raise ValueError(f"pad: constant_values belongs to mode 'constant', not {quoted(mode)}")
    if isinstance(pad_width, dict):
        by_axis = {range(array.ndim)[axis]: _pairs("pad_width", entry, 1)[0] for axis, entry in pad_width.items()}
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(array.ndim)]
    pairs = _pairs("pad_width", pad_width, array.ndim)
    widths = tuple((parse_size("pad", "pad_width", a), parse_size("pad", "pad_width", b)) for a, b in pairs)
    if not widths:
        return array
    if constant_values is None:
        return Pad(widths, mode)(array)
    if np.iscomplexobj(constant_values):
        constant_values = as_numeric("pad", "constant_values", constant_values)
    if isinstance(constant_values, Node) or np.iscomplexobj(constant_values):
        if constant_values.ndim:
            raise ValueError(
                f"pad: a node or complex constant_values must have no axes, but has {constant_values.shape}"
            )
        inside = Pad(widths)(full_like(array, True, BOOL))
        return where(inside, Pad(widths)(array), cast(constant_values, array.dtype))

    def number(value: Any) -> int | float:
        stored = as_value("pad", "constant_values", value).astype(part_dtype(array.dtype))
        return float(stored) if is_inexact(array.dtype) else int(stored)

    if np.ndim(constant_values) == 0:
        return Pad(widths, mode, number(constant_values))(array)
    # Later axes fill the corners, as in NumPy.
    unpadded = ((0, 0),) * array.ndim
    for axis, values in enumerate(_pairs("constant_values", constant_values, array.ndim)):
        for side, value in zip(((widths[axis][0], 0), (0, widths[axis][1])), values, strict=True):
            array = Pad(replaced(unpadded, axis, side), mode, number(value))(array)
    return array


def _pairs(name: str, value: Any, ndim: int) -> list[Any]:
    try:
        return np.broadcast_to(np.array(value, object), (ndim, 2)).tolist()
    except ValueError:
        raise ValueError(
            f"pad: {name} must be one value, one (before, after) pair or a pair for each of the {ndim} axes, "
            f"but is {quoted(value)}"
        ) from None
