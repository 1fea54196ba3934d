"""Operators that read or write at positions held in arrays."""

from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.dims import Size, product
from stridewise.core.dtypes import INT64
from stridewise.core.node import Value
from stridewise.onnx.operators.registry import Site, operator, single
from stridewise.onnx.symbolic import Ratio
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import positions, positions_along
from stridewise.ops.array.gather import Gather, ScatterAdd, take
from stridewise.ops.array.reshape import expand_dims, reshape, squeeze
from stridewise.ops.array.slicing import concatenate, slice_axis
from stridewise.ops.general import parse_axis
from stridewise.ops.math.elementwise import where
from stridewise.ops.window.unpool import Unpool


def placed(values: Value, places: Value, size: Size) -> Value:
    """A vector of `size` zeros, with `values` at `places`. Where those repeat, the last wins."""
    row = (1, 1, product(values.shape))
    return cast(reshape(Unpool((size,))(reshape(values, row), reshape(places, row)), (size,)), values.dtype)


@operator("Gather", x="weight")
def _gather(site: Site, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return take(x, indices, axis)


@operator("GatherElements")
def _gather_elements(site: Site, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return Gather(0)(x, *_along(x, indices, axis))


@operator("GatherND")
def _gather_nd(site: Site, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    batches = [positions_along(x.shape[axis], axis, indices.ndim - 1, x) for axis in range(batch_dims)]
    return Gather(0)(x, *batches, *_columns(indices))


@operator("ScatterElements")
def _scatter_elements(
    site: Site, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scatter(x, _along(x, indices, axis), updates, reduction)


@operator("ScatterND")
def _scatter_nd(site: Site, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scatter(x, _columns(indices), updates, reduction)


@operator("OneHot", indices="flat", depth="fixed", values="setting")
def _one_hot(site: Site, indices: Value, depth: Any, values: Value, *, axis: int = -1) -> Value:
    size, axis = single(depth), parse_axis("OneHot", axis, indices.ndim + 1)
    size = Ratio.of(size).trunc().top if isinstance(size, float | Ratio) else size
    chosen, classes = expand_dims(cast(indices, INT64), axis), positions_along(size, axis, indices.ndim + 1, indices)
    return where((chosen == classes) | (chosen + size == classes), values[1], values[0])


@operator("Trilu", k="setting")
def _trilu(site: Site, x: Value, k: Value = None, *, upper: int = 1) -> Value:
    diagonal = positions_along(x.shape[-1], 1, 2, x) - positions_along(x.shape[-2], 0, 2, x)
    offset = 0 if k is None else reshape(k, ())
    return where(diagonal >= offset if upper else diagonal <= offset, x, np.zeros((), x.dtype))


def _along(x: Value, indices: Value, axis: int) -> list[Value]:
    """One index per axis of `x`: `indices` on `axis`, and each element's own position on the others."""
    axis = parse_axis("indices", axis, x.ndim)
    return [indices if other == axis else positions_along(n, other, x.ndim, x) for other, n in enumerate(indices.shape)]


def _columns(indices: Value) -> list[Value]:
    last = indices.ndim - 1
    return [squeeze(slice_axis(indices, last, column, 1), last) for column in range(int(indices.shape[-1]))]


def _scatter(x: Value, indices: list[Value], updates: Value, reduction: str) -> Value:
    if arguments.choice("scatter", "reduction", reduction, ("none", "add")) == "add":
        return x + ScatterAdd(0, x.shape)(updates, *indices)
    # Unpooling is in float64, which would round a large integer, so it moves only the updates' positions.
    size, count = product(x.shape), product(updates.shape)
    own = positions(size, x)
    places = Gather(0)(reshape(own, x.shape), *indices)
    writer = placed(positions(count, updates) + 1, places, size)
    sources = concatenate([reshape(x, (size,)), reshape(updates, (count,))])
    return reshape(Gather(0)(sources, where(writer > 0, writer - 1 + size, own)), x.shape)
