"""Operators that read or write at positions held in arrays."""

from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.dims import Size, product
from stridewise.core.dtypes import FLOAT64, INT64, is_float
from stridewise.core.node import Value
from stridewise.onnx.operators.registry import Site, as_read, operator, single
from stridewise.onnx.symbolic import Ratio
from stridewise.onnx.tensors import dtype_of
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import Arange, positions, positions_along
from stridewise.ops.array.gather import Gather, ScatterAdd, take
from stridewise.ops.array.reshape import expand_dims, reshape, squeeze
from stridewise.ops.array.scatter import ScatterReduce
from stridewise.ops.array.slicing import slice_axis
from stridewise.ops.general import parse_axis
from stridewise.ops.math.elementwise import where
from stridewise.ops.window.unpool import Unpool

# ONNX's names for the functions of `ScatterReduce`. Saving reads this table backwards.
SCATTERS: dict[str, Any] = {"mul": "multiply", "max": "maximum", "min": "minimum"}


def placed(values: Value, places: Value, size: Size) -> Value:
    """A vector of `size` zeros, with `values` at `places`. Where those repeat, the last wins."""
    row = (1, 1, product(values.shape))
    return cast(reshape(Unpool((size,))(reshape(values, row), reshape(places, row)), (size,)), values.dtype)


@operator("Gather", x="weight")
def _gather(site: Site, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return take(x, indices, axis)


@operator("GatherElements")
@as_read
def _gather_elements(site: Site, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return Gather(0)(x, *_along(x, indices, axis))


@operator("GatherND")
@as_read
def _gather_nd(site: Site, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    batches = [positions_along(x.shape[axis], axis, indices.ndim - 1, x) for axis in range(batch_dims)]
    return Gather(0)(x, *batches, *_columns(indices))


@operator("ScatterElements", "Scatter")
@as_read
def _scatter_elements(
    site: Site, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scatter(x, _along(x, indices, axis), updates, reduction)


@operator("ScatterND")
@as_read
def _scatter_nd(site: Site, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scatter(x, _columns(indices), updates, reduction)


@operator("TensorScatter")
@as_read
def _tensor_scatter(
    site: Site, cache: Value, update: Value, starts: Value = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis = parse_axis("TensorScatter", axis, cache.ndim)
    places = [positions_along(size, other, axis + 1, cache) for other, size in enumerate(update.shape[: axis + 1])]
    if starts is not None:
        places[-1] = places[-1] + reshape(starts, (-1, *(1,) * axis))
    if arguments.choice("TensorScatter", "mode", mode, ("linear", "circular")) == "circular":
        places[-1] = places[-1] % cache.shape[axis]
    return _scatter(cache, places, update, "none")


@operator("ReverseSequence")
@as_read
def _reverse_sequence(site: Site, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise ValueError(f"batch_axis and time_axis must be 0 and 1, but are {batch_axis} and {time_axis}")
    samples, times = (positions_along(x.shape[axis], axis, 2, x) for axis in (batch_axis, time_axis))
    ends = expand_dims(lengths, time_axis)
    sources = where(times < ends, ends - 1 - times, times)
    return Gather(0, from_end=False)(x, *((sources, samples) if batch_axis else (samples, sources)))


@operator("Hardmax", since=13, x="flat")
@as_read
def _hardmax(site: Site, x: Value, *, axis: int = -1) -> Value:
    axis = parse_axis("Hardmax", axis, x.ndim)
    return cast(np.argmax(x, axis, keepdims=True) == positions_along(x.shape[axis], axis, x.ndim, x), x.dtype)


@operator("EyeLike", x="shape")
def _eye_like(site: Site, x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    if len(x.shape) != 2:
        raise ValueError(f"its input must be a matrix, but has shape {x.shape}")
    rows, columns = (Arange(0, size)(site.lift(np.zeros((), INT64))) for size in x.shape)
    return cast(expand_dims(rows, 1) + k == columns, dtype_of(dtype) if dtype else x.dtype)


@operator("OneHot", indices="flat", depth="size", values="setting")
def _one_hot(site: Site, indices: Value, depth: Any, values: Value, *, axis: int = -1) -> Value:
    size, axis = single(depth), parse_axis("OneHot", axis, indices.ndim + 1)
    size = Ratio.of(size).trunc().top if isinstance(size, float | Ratio) else size
    chosen, classes = expand_dims(cast(indices, INT64), axis), positions_along(size, axis, indices.ndim + 1, indices)
    return where((chosen == classes) | (chosen + size == classes), values[1], values[0])


@operator("Trilu", k="setting")
@as_read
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
    arguments.choice("scatter", "reduction", reduction, ("none", "add", "mean", *SCATTERS))
    if not indices:  # Each update is for the whole of x.
        rows = reshape(updates, (product(updates.shape[: updates.ndim - x.ndim]), *x.shape))
        return _scatter(expand_dims(x, 0), [positions(rows.shape[0], x) * 0], rows, reduction)[0]
    if reduction in SCATTERS:
        return ScatterReduce(SCATTERS[reduction])(x, updates, *indices)
    add = ScatterAdd(0, x.shape)
    if reduction == "add":
        return x + add(updates, *indices)
    if reduction == "mean":
        wide = FLOAT64 if is_float(x.dtype) else INT64
        total, count = (
            cast(x, wide) + add(cast(updates, wide), *indices),
            add(np.ones_like(updates, wide), *indices) + 1,
        )
        return cast(total / count if is_float(x.dtype) else total // count, x.dtype)
    return ScatterReduce("replace")(x, updates, *indices)
