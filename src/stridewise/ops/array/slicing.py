"""Cutting arrays along axes, and joining them."""

import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import Annotated, Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import Dim, Shape, Size, differ, known, maximum, minimum, never_negative, shapes_differ
from stridewise.core.dtypes import parse_dtype
from stridewise.core.facts import ALL_INPUTS, AxisMap, FullShape, Reach, WholeAxis, per_axis, sole_input
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.overrides import implements
from stridewise.core.spec import Spec
from stridewise.core.values import as_numeric
from stridewise.core.view import View
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import range_size
from stridewise.ops.array.reshape import expand_dims, ravel, reshape, squeeze, with_ndim
from stridewise.ops.general import (
    Axes,
    MovementOp,
    OutOfRangeError,
    ViewOp,
    check_axes,
    check_same_dtype,
    common_dtype,
    is_negative,
    parse_axes,
    parse_axis,
    parse_shape,
    parse_size,
    replaced,
)

# The start, the number of elements and the step of a slice along one axis.
Span = tuple[Size, Size, int]


@register("slice")
class Slice(ViewOp):
    """x -> along each axis, `sizes` elements from `starts`, `steps` apart. An empty slice may start anywhere."""

    starts: Annotated[Shape, per_axis(0)]
    sizes: FullShape
    steps: Annotated[tuple[int, ...], per_axis(1)]

    def infer(self, x: Spec) -> Spec:
        _check_spans(self.starts, self.sizes, self.steps, x.shape)
        return Spec(self.sizes, x.dtype)

    def axis_map(self, x: Spec) -> AxisMap:
        return self.aligned([x], dict(enumerate(map(_reach, self.starts, self.steps))))

    def view(self, whole: View) -> View:
        return whole.sliced(known(self.starts), known(self.sizes), self.steps)

    def compute(self, xp: ModuleType, x: Array) -> Array:
        return x[self.index()]

    def index(self) -> tuple[slice, ...]:
        return _slices(self.starts, self.sizes, self.steps)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [SliceGrad(self.starts, x.shape, self.steps)(dy)]


@register("slice_grad")
class SliceGrad(MovementOp):
    """dy -> zeros of `shape`, with dy in the slice that has these `starts` and `steps`"""

    starts: Annotated[Shape, per_axis(0)]
    shape: FullShape
    steps: Annotated[tuple[int, ...], per_axis(1)]

    linear_in = (ALL_INPUTS,)

    def infer(self, dy: Spec) -> Spec:
        _check_spans(self.starts, dy.shape, self.steps, self.shape)
        return Spec(self.shape, dy.dtype)

    def axis_map(self, dy: Spec) -> AxisMap:
        return self.aligned([dy], dict(enumerate(r and r.adjoint() for r in map(_reach, self.starts, self.steps))))

    def compute(self, xp: ModuleType, dy: Array) -> Array:
        dx = xp.zeros(self.shape, dy.dtype)
        dx[_slices(self.starts, dy.shape, self.steps)] = dy
        return dx

    def grad(self, wanted: Sequence[bool], ddx: Value, dx: Value, dy: Value) -> list[Value | None]:
        return [Slice(self.starts, dy.shape, self.steps)(ddx)]


@register("concatenate")
class Concatenate(MovementOp):
    """(*parts) of one dtype -> the parts joined along `axis`"""

    axis: WholeAxis

    linear_in = (ALL_INPUTS,)
    unchanged_input = sole_input

    def infer(self, *parts: Spec) -> Spec:
        first = parts[0]
        check_axes(self.name, (self.axis,), first)
        for part in parts:
            if part.ndim != first.ndim or shapes_differ(*(replaced(x.shape, self.axis) for x in (first, part))):
                raise ValueError(
                    f"concatenate: shapes {first.shape} and {part.shape} must agree on every axis but {self.axis}"
                )
        columns = list(zip(*(part.shape for part in parts), strict=True))
        shape = tuple(next((size for size in sizes if isinstance(size, int)), sizes[0]) for sizes in columns)
        return Spec(replaced(shape, self.axis, sum(columns[self.axis])), check_same_dtype(self.name, *parts))

    def compute(self, xp: ModuleType, *parts: Array) -> Array:
        return xp.concatenate(parts, axis=self.axis)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, *parts: Value) -> list[Value | None]:
        sizes = [part.shape[self.axis] for part in parts]
        spans = zip(wanted, itertools.accumulate(sizes, initial=0), sizes, strict=False)
        return [slice_axis(dy, self.axis, start, size) if is_wanted else None for is_wanted, start, size in spans]


def _reach(start: Size, step: int) -> Reach | None:
    return Reach(-start, start, step) if step > 0 else None


def _check_spans(starts: Shape, sizes: Shape, steps: tuple[int, ...], shape: Shape) -> None:
    if not len(starts) == len(sizes) == len(steps) == len(shape) or 0 in steps or any(map(is_negative, sizes)):
        raise ValueError(f"slice: starts {starts}, sizes {sizes} and steps {steps} do not fit shape {shape}")
    for axis, (start, size, step, length) in enumerate(zip(starts, sizes, steps, shape, strict=True)):
        if isinstance(size, int) and size > 0:
            for position in (start, start + (size - 1) * step):
                if is_negative(position) or is_negative(length - 1 - position):
                    raise OutOfRangeError(f"slice: position {position} is out of range for axis {axis} of {shape}")


def _slices(starts: Shape, sizes: Shape, steps: tuple[int, ...]) -> tuple[slice, ...]:
    def one(start: Size, size: Size, step: int) -> slice:
        stop = start + size * step
        return slice(start, None if stop < 0 else stop, step) if size else slice(0)

    return tuple(map(one, starts, sizes, steps))


def span(cut: slice, length: Size) -> Span:
    """Python's reading of a slice, where the axis's length and the bounds may be unknown."""
    step = 1 if cut.step is None else int(parse_size("slice", "the step", cut.step))
    if step == 0:
        raise ValueError("slice: the step must not be 0")
    start, stop = (None if b is None else parse_size("slice", "a bound", b) for b in (cut.start, cut.stop))
    # Each bound is clamped on one side only: past the other the slice is empty, and sizes stay simple.
    if step > 0:
        first = 0 if start is None else start if never_negative(start) else maximum(from_front(start, length), 0)
        end = length if stop is None else _at_most(stop, length, length)
    else:
        first = length - 1 if start is None else _at_most(start, length, length - 1)
        end = -1 if stop is None else stop if never_negative(stop) else maximum(from_front(stop, length), -1)
    return first, length if (end - first) * step == length and abs(step) == 1 else range_size(first, end, step), step


def from_front(position: Size, length: Size) -> Size:
    """A position that may count from the end, counted from the front."""
    if is_negative(position):
        return position + length
    if never_negative(position) or position == length:
        return position
    return position + length * minimum(maximum(-position, 0), 1)


def _at_most(bound: Size, length: Size, limit: Size) -> Size:
    return bound + length if is_negative(bound) else minimum(from_front(bound, length), limit)


def slice_spans(x: Value, spans: Sequence[Span]) -> Value:
    if all(cut == (0, length, 1) for cut, length in zip(spans, x.shape, strict=True)):
        return x
    return Slice(*zip(*spans, strict=True))(x)


def slice_axis(x: Value, axis: int, start: Size, size: Size, step: int = 1) -> Value:
    return slice_spans(x, replaced(tuple((0, length, 1) for length in x.shape), axis, (start, size, step)))


@implements(np.flip)
def flip(m: Value, axis: Axes = None) -> Value:
    axes = parse_axes("flip", axis, m.ndim)
    return slice_spans(m, [(n - 1, n, -1) if position in axes else (0, n, 1) for position, n in enumerate(m.shape)])


@implements(np.roll)
def _roll(a: Value, shift: Any, axis: Any = None) -> Value:
    if axis is None:
        return reshape(_roll(ravel(a), shift, 0), a.shape)
    for places, entry in np.broadcast(shift, axis):
        along = parse_axis("roll", entry, a.ndim)
        length = a.shape[along]
        tail = parse_size("roll", "shift", places) % maximum(length, 1)
        a = concatenate([slice_axis(a, along, length - tail, tail), slice_axis(a, along, 0, length - tail)], along)
    return a


@implements(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Value:
    parts = _parts("concatenate", arrays)
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    common = common_dtype(*parts) if dtype is None else parse_dtype("concatenate", dtype)
    return Concatenate(parse_axis("concatenate", axis, parts[0].ndim))(*(cast(part, common) for part in parts))


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Value:
    parts = _parts("stack", arrays)
    if any(shapes_differ(part.shape, parts[0].shape) for part in parts):
        raise ValueError(f"stack: the arrays must have one shape, but have {[part.shape for part in parts]}")
    axis = parse_axis("stack", axis, parts[0].ndim + 1)
    return concatenate([expand_dims(part, axis) for part in parts], axis, dtype=dtype)


@implements(np.hstack)
def _hstack(tup: Any) -> Value:
    parts = [with_ndim(part, 1) for part in _parts("hstack", tup)]
    return concatenate(parts, min(1, parts[0].ndim - 1))


@implements(np.vstack)
def _vstack(tup: Any) -> Value:
    return concatenate([with_ndim(part, 2) for part in _parts("vstack", tup)])


def _parts(op: str, arrays: Any) -> list[Value]:
    return [as_numeric(op, f"array {position}", part) for position, part in enumerate(arrays)]


@implements(np.array_split)
def array_split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    axis = parse_axis("split", axis, ary.ndim)
    length = ary.shape[axis]
    if arguments.is_sequence(indices_or_sections):
        cuts = itertools.pairwise((None, *parse_shape("split", "indices", indices_or_sections), None))
        return [slice_axis(ary, axis, *span(slice(*bounds), length)) for bounds in cuts]
    sections = arguments.integer("split", "the number of sections", indices_or_sections)
    sizes = [(length + sections - 1 - part) // sections for part in range(sections)]
    return [slice_axis(ary, axis, *cut) for cut in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)]


@implements(np.split)
def split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    if arguments.is_sequence(indices_or_sections):
        return array_split(ary, indices_or_sections, axis)
    axis = parse_axis("split", axis, ary.ndim)
    length, sections = ary.shape[axis], arguments.integer("split", "the number of sections", indices_or_sections)
    if differ(length % sections, 0):
        raise ValueError(f"split: {sections} sections do not divide axis {axis} of {ary.shape}; use np.array_split")
    size = length // sections
    if isinstance(length, Dim):
        # This fails when the graph runs, if the sections do not divide the length.
        ary = reshape(ary, replaced(ary.shape, axis, sections * size))
    return [slice_axis(ary, axis, part * size, size) for part in range(sections)]


def _unstack(x: Value, *, axis: int = 0) -> tuple[Value, ...]:
    axis = parse_axis("unstack", axis, x.ndim)
    return tuple(squeeze(slice_axis(x, axis, position, 1), axis) for position in range(int(x.shape[axis])))


if hasattr(np, "unstack"):  # New in NumPy 2.1.
    implements(np.unstack)(_unstack)
