"""Views that rearrange axes: reshaping, transposing and broadcasting."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import Dim, Shape, Size, differ, known, product
from stridewise.core.facts import ALL_INPUTS, AxisMap, FullShape, Reach, sole_input
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.op import register
from stridewise.core.overrides import implements
from stridewise.core.spec import Spec
from stridewise.core.values import as_numeric
from stridewise.core.view import View
from stridewise.ops.general import (
    Axes,
    MovementOp,
    ViewOp,
    broadcast_shapes,
    can_broadcast,
    is_negative,
    lifted,
    parse_axes,
    parse_axis,
    parse_shape,
    replaced,
)


@register("reshape")
class Reshape(MovementOp):
    """x -> its elements in row-major order, in `shape`"""

    shape: Shape

    linear_in = (ALL_INPUTS,)
    unchanged_input = sole_input

    def infer(self, x: Spec) -> Spec:
        if any(map(is_negative, self.shape)) or differ(product(x.shape), product(self.shape)):
            raise ValueError(
                f"reshape: the {product(x.shape)} elements of shape {x.shape} do not fit {quoted(self.shape)}"
            )
        return Spec(self.shape, x.dtype)

    def axis_map(self, x: Spec) -> AxisMap:
        kept, reach = {}, {}
        for sources, targets in axis_runs(x.shape, self.shape):
            match [a for a in sources if x.shape[a] != 1], [a for a in targets if self.shape[a] != 1]:
                case [source], [target]:
                    kept[target] = source
                case [source, *merged], [target, *split]:
                    # Only the leading axes of a run can be cut, as when cells are shuffled into channels.
                    inner, outer = product(x.shape[a] for a in merged), product(self.shape[a] for a in split)
                    if isinstance(inner, int) and isinstance(outer, int) and inner and outer and inner != outer:
                        factor, stride = (size // math.gcd(inner, outer) for size in (inner, outer))
                        kept[target], reach[source] = source, Reach(factor - 1, stride - 1, stride, factor)
        labels = tuple(axis if axis in kept.values() else None for axis in range(x.ndim))
        return AxisMap((labels,), (tuple(map(kept.get, range(len(self.shape)))),), reach)

    def resized(self, shape: Shape) -> "Reshape":
        return Reshape(shape)

    def compute(self, xp: ModuleType, x: Array) -> Array:
        return x.reshape(self.shape)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [Reshape(x.shape)(dy)]


@register("transpose")
class Transpose(ViewOp):
    """x -> x with its axes in the order `axes`"""

    axes: tuple[int, ...]

    def infer(self, x: Spec) -> Spec:
        if sorted(self.axes) != list(range(x.ndim)):
            raise ValueError(f"transpose: axes {self.axes} must name each axis of shape {x.shape} once")
        return Spec(tuple(x.shape[axis] for axis in self.axes), x.dtype)

    def axis_map(self, x: Spec) -> AxisMap:
        return AxisMap((tuple(range(x.ndim)),), (self.axes,))

    def view(self, whole: View) -> View:
        return whole.transposed(self.axes)

    def compute(self, xp: ModuleType, x: Array) -> Array:
        return x.transpose(self.axes)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [Transpose(tuple(map(self.axes.index, range(x.ndim))))(dy)]


@register("broadcast_to")
class BroadcastTo(ViewOp):
    """x -> x stretched to `shape`"""

    shape: FullShape

    unchanged_input = sole_input

    def infer(self, x: Spec) -> Spec:
        if any(map(is_negative, self.shape)) or not can_broadcast(x.shape, self.shape):
            raise ValueError(f"broadcast_to: shape {x.shape} cannot be broadcast to {quoted(self.shape)}")
        return Spec(self.shape, x.dtype)

    def axis_map(self, x: Spec) -> AxisMap:
        return self.broadcasting(x)

    def view(self, whole: View) -> View:
        return whole.stretched(known(self.shape))

    def compute(self, xp: ModuleType, x: Array) -> Array:
        return xp.broadcast_to(x, self.shape)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [dy]


def axis_runs(source: Shape, target: Shape) -> list[tuple[range, range]]:
    """The shortest runs of axes of one shape that hold the same elements as runs of the other."""
    ends: list[dict[Any, int]] = [
        {total: end for end, total in enumerate(itertools.accumulate(shape, operator.mul, initial=1))}
        for shape in (source, target)
    ]
    shared: list[Size] = [] if 0 in source else [total for total in ends[0] if total in ends[1]]
    cuts = [(0, 0), *((ends[0][total], ends[1][total]) for total in shared), (len(source), len(target))]
    return [(range(a[0], b[0]), range(a[1], b[1])) for a, b in itertools.pairwise(cuts) if a != b]


@implements(np.reshape)
def reshape(a: Value, shape: Any, order: str = "C") -> Value:
    sizes = parse_shape("reshape", "shape", shape)
    if order != "C" and arguments.choice("reshape", "order", order, ("C", "F")):
        return transpose(reshape(transpose(a), sizes[::-1]))
    sizes = filled_in(a.shape, sizes)
    return a if sizes == a.shape else Reshape(sizes)(a)


def filled_in(shape: Shape, wanted: Shape) -> Shape:
    """The shape that reshaping from `shape` to `wanted` gives."""
    return replaced(wanted, wanted.index(-1), _free_size(shape, wanted)) if -1 in wanted else wanted


def _free_size(shape: Shape, wanted: Shape) -> Size:
    """What the -1 in `wanted` stands for. Sizes on both sides cancel first, so they may be unknown, or 0."""
    have, given = Counter(shape), Counter(replaced(wanted, wanted.index(-1)))
    total, divisor = product((have - given).elements()), product((given - have).elements())
    if any(map(is_negative, given)) or divisor == 0 or differ(total % divisor, 0):
        raise ValueError(f"reshape: the {product(shape)} elements of shape {shape} do not fit {quoted(wanted)}")
    return total // divisor


@implements(np.positive)
def _identity(x: Value) -> Value:
    return Reshape(x.shape)(x)


@implements(np.ravel)
def ravel(a: Value, order: str = "C") -> Value:
    return reshape(a, -1, order)


@implements(np.expand_dims)
def expand_dims(a: Value, axis: Any) -> Value:
    ndim = a.ndim + (len(axis) if arguments.is_sequence(axis) else 1)
    new, sizes = parse_axes("expand_dims", axis, ndim), iter(a.shape)
    return reshape(a, [1 if position in new else next(sizes) for position in range(ndim)])


@implements(np.squeeze)
def squeeze(a: Value, axis: Axes = None) -> Value:
    if axis is None:
        if any(isinstance(size, Dim) for size in a.shape):
            raise ValueError(f"squeeze: an unknown size in {a.shape} may or may not be 1; say which axis to drop")
        axis = tuple(position for position, size in enumerate(a.shape) if size == 1)
    dropped = parse_axes("squeeze", axis, a.ndim)
    if any(differ(a.shape[position], 1) for position in dropped):
        raise ValueError(f"squeeze: axis {axis} of shape {a.shape} must have size 1")
    return reshape(a, [size for position, size in enumerate(a.shape) if position not in dropped])


def with_ndim(a: Value, ndim: int) -> Value:
    """`a` with leading axes of size 1, up to `ndim` axes."""
    return reshape(a, (1,) * (ndim - a.ndim) + a.shape)


@implements(np.atleast_1d)
def _atleast_1d(a: Value) -> Value:
    return with_ndim(a, 1)


@implements(np.atleast_2d)
def _atleast_2d(a: Value) -> Value:
    return with_ndim(a, 2)


@implements(np.transpose)
def transpose(a: Value, axes: Any = None) -> Value:
    if axes is None:
        order = tuple(reversed(range(a.ndim)))
    else:
        order = parse_axes("transpose", parse_shape("transpose", "axes", axes), a.ndim)
    return a if order == tuple(range(a.ndim)) else Transpose(order)(a)


@implements(np.swapaxes)
def swapaxes(a: Value, axis1: int, axis2: int) -> Value:
    first, second = parse_axis("swapaxes", axis1, a.ndim), parse_axis("swapaxes", axis2, a.ndim)
    return transpose(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Value) -> Value:
    if x.ndim < 2:
        raise ValueError(f"matrix_transpose: needs at least two axes, but got shape {x.shape}")
    return swapaxes(x, -2, -1)


@implements(np.moveaxis)
def moveaxis(a: Value, source: Any, destination: Any) -> Value:
    moved, places = parse_axes("moveaxis", source, a.ndim), parse_axes("moveaxis", destination, a.ndim)
    if len(moved) != len(places):
        raise ValueError(f"moveaxis: source {source} and destination {destination} must be equally long")
    others = (axis for axis in range(a.ndim) if axis not in moved)
    return transpose(a, [moved[places.index(place)] if place in places else next(others) for place in range(a.ndim)])


@implements(np.broadcast_to)
def broadcast_to(array: Value, shape: Any) -> Value:
    sizes = parse_shape("broadcast_to", "shape", shape)
    return array if sizes == array.shape else BroadcastTo(sizes)(array)


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Value, ...]:
    values = [as_numeric("broadcast_arrays", "an argument", value) for value in args]
    shape = broadcast_shapes("broadcast_arrays", *(value.shape for value in values))
    like = next(value for value in values if isinstance(value, Node))
    return tuple(broadcast_to(lifted(value, like), shape) for value in values)


@implements(np.tile)
def tile(A: Value, reps: Any) -> Value:
    counts = parse_shape("tile", "reps", reps)
    if any(map(is_negative, counts)):
        raise ValueError(f"tile: reps must not be negative, but are {quoted(counts)}")
    x = with_ndim(A, len(counts))
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    spaced = reshape(x, [entry for _, size in pairs for entry in (1, size)])
    copies = broadcast_to(spaced, [entry for pair in pairs for entry in pair])
    return reshape(copies, [count * size for count, size in pairs])


def repeat_each(x: Value, count: Size, axis: int) -> Value:
    size = x.shape[axis]
    if is_negative(count):
        raise ValueError(f"repeat: repeats must not be negative, but is {count}")
    copies = broadcast_to(expand_dims(x, axis + 1), replaced(x.shape, axis, size, count))
    return reshape(copies, replaced(x.shape, axis, size * count))


@implements(np.shape)
def _shape(a: Value) -> Shape:
    return a.shape


@implements(np.ndim)
def _ndim(a: Value) -> int:
    return a.ndim


@implements(np.size)
def _size(a: Value, axis: Axes = None) -> Size:
    return product(a.shape[position] for position in parse_axes("size", axis, a.ndim))
