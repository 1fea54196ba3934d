"""Placing values at flat positions within each channel, and its adjoint, picking them up again."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import SizeArgument
from stridewise.core.backend import Array
from stridewise.core.dims import Shape, known, shapes_differ
from stridewise.core.dtypes import float_result
from stridewise.core.facts import ChannelsLast, Groups
from stridewise.core.node import Value
from stridewise.core.op import Op, register
from stridewise.core.spec import Spec, join_shape, split_shape
from stridewise.core.values import as_value
from stridewise.core.window import Bins, Window
from stridewise.ops.window.problems import PoolProblem


@register("max_unpool")
class Unpool(Op):
    """(y, indices) -> x of spatial `size`, zero where no index points. An index of -1 is skipped.

    Where indices repeat, `repeats` decides: "add" sums the values; "last" keeps the last one;
    "last_shared" keeps it too, but gives each of them the gradient. `window` is the pooling that
    found the indices, if it is known, and lets one channel be split between threads.
    """

    size: Shape
    channels_last: ChannelsLast = False
    repeats: Literal["add", "last", "last_shared"] = "last"
    window: Window | Bins | None = None

    def infer(self, y: Spec, indices: Spec) -> Spec:
        if indices.dtype.kind not in "iu":
            raise TypeError(f"max_unpool: indices must be integers, as max_pool returns them, but are {indices.dtype}")
        if shapes_differ(y.shape, indices.shape):
            raise ValueError(f"max_unpool: x has shape {y.shape} and indices {indices.shape}, but they must agree")
        batch, channels, space = split_shape(y.shape, self.channels_last)
        if len(space) != len(self.size) or (self.window and shapes_differ(self.window.output(self.size), space)):
            raise ValueError(f"max_unpool: x has shape {y.shape}, which no pooling of spatial shape {self.size} gives")
        return Spec(join_shape(batch, channels, self.size, self.channels_last), float_result(y.dtype))

    @property
    def linear_in(self) -> Groups:
        return () if self.repeats == "last_shared" else ((0,),)  # That one's gradient is not its adjoint.

    def problem(self, y: Spec) -> PoolProblem:
        batch, channels, space = split_shape(y.shape, self.channels_last)
        axes = (self.window or Bins(space)).resolve(self.size)
        return PoolProblem(int(batch), int(channels), axes, self.channels_last, float_result(y.dtype))

    def grad(self, wanted: Sequence[bool], dx: Value, x: Value, y: Value, indices: Value) -> list[Value | None]:
        if self.repeats == "last":
            indices = LastIndices(self.channels_last)(indices)
        return [Pick(self.channels_last)(dx, indices), None]


@register("pick")
class Pick(Op):
    """(x, indices) -> the cells of x at those flat positions within each channel, and 0 at -1."""

    channels_last: ChannelsLast = False

    linear_in = ((0,),)

    def infer(self, x: Spec, indices: Spec) -> Spec:
        planes = (split_shape(spec.shape, self.channels_last)[:2] for spec in (x, indices))
        if indices.dtype.kind not in "iu" or indices.ndim != x.ndim or shapes_differ(*planes):
            raise ValueError(f"pick: indices of {indices.dtype} {indices.shape} do not point into shape {x.shape}")
        return Spec(indices.shape, x.dtype)

    def compute(self, xp: ModuleType, x: Array, indices: Array) -> Array:
        cells, axis = _flatten_space(x, self.channels_last)
        positions, _ = _flatten_space(indices, self.channels_last)
        picked = xp.take_along_axis(cells, xp.maximum(positions, 0), axis)
        xp.copyto(picked, 0, where=positions < 0)
        return xp.ascontiguousarray(picked, x.dtype.newbyteorder("=")).reshape(indices.shape)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value, indices: Value) -> list[Value | None]:
        size = split_shape(x.shape, self.channels_last)[2]
        return [Unpool(size, self.channels_last, "add")(dy, indices), None]


@register("last_indices")
class LastIndices(Op):
    """Indices with -1 in place of each one that comes again later in its channel."""

    channels_last: ChannelsLast = False

    def infer(self, indices: Spec) -> Spec:
        return Spec(indices.shape, np.dtype(np.int64))

    def compute(self, xp: ModuleType, indices: Array) -> Array:
        positions, axis = _flatten_space(indices.astype(np.int64), self.channels_last)
        rows = xp.moveaxis(positions, axis, -1)
        order = xp.argsort(rows, axis=-1, kind="stable")
        ranked = xp.take_along_axis(rows, order, -1)
        xp.copyto(ranked[..., :-1], -1, where=ranked[..., :-1] == ranked[..., 1:])
        xp.put_along_axis(rows, order, ranked, -1)
        return positions.reshape(indices.shape)


def max_unpool(
    x: ArrayLike,
    indices: ArrayLike,
    size: SizeArgument,
    *,
    accumulate: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> Value:
    """Reverse `max_pool`: write the values `x` at their `indices` in zeros of the spatial shape `size`.

    If an index repeats, the last value stays, or with `accumulate` the values add up. An index of -1 is skipped.
    """
    name = "max_unpool"
    values = as_value(name, "x", x)
    op = Unpool(
        arguments.sizes(name, "size", size, arguments.spatial_rank(name, "x", values.shape)),
        arguments.flag(name, "channels_last", channels_last),
        "add" if arguments.flag(name, "accumulate", accumulate) else "last",
    )
    return op(values, as_value(name, "indices", indices), out=out)


def _flatten_space(array: Array, channels_last: bool) -> tuple[Array, int]:
    batch, channels, space = split_shape(array.shape, channels_last)
    flat = join_shape(batch, channels, (math.prod(known(space)),), channels_last)
    return array.reshape(flat), 1 if channels_last else 2
