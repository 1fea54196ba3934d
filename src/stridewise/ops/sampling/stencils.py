"""Which cells each point reads, and their weights, in simple ops: for ONNX, and for devices without a kernel."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from stridewise.core.dims import Shape, Size, maximum, product
from stridewise.core.dtypes import INT64, DType
from stridewise.core.node import Value
from stridewise.core.values import on_device_of
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import converted, positions_along
from stridewise.ops.array.reshape import broadcast_to, reshape
from stridewise.ops.array.slicing import stack
from stridewise.ops.general import lifted
from stridewise.ops.math.elementwise import clip, where
from stridewise.ops.sampling.filters import Filter, polynomials

# The first five extend the cells as `numpy.pad` does. The other two act on the coordinate, and their taps reflect:
# "cut" gives the constant as soon as it passes an end cell, and "overlap" wraps it round, the last cell on the first.
Beyond: TypeAlias = Literal["constant", "edge", "symmetric", "reflect", "wrap", "cut", "overlap"]


class Stencil(NamedTuple):
    """Each is (N, points, terms), but for the last, which is (N, points)."""

    cells: Value  # Flat positions in (N, *space).
    weights: Value
    is_read: Value  # Otherwise the term takes the constant.
    is_void: Value  # The whole point takes the constant.


def homogeneous_indices(shape: Shape, dtype: DType, like: Value) -> Value:
    """(len(shape) + 1, cells): the indices of each cell of `shape`, and a 1."""
    rows = [cast(positions_along(size, axis, len(shape), like), dtype) for axis, size in enumerate(shape)]
    whole = sum(rows) * 0  # Unknown sizes are read from the rows.
    return reshape(stack([*(row + whole for row in rows), whole + 1]), (len(shape) + 1, product(shape)))


def affine_cells(matrices: Value, out: Shape) -> Value:
    """(N, rank, *out). The terms are added in the kernel's order, so that the same points fall on an end."""
    ones = (1,) * len(out)
    *columns, cells = (reshape(matrices[..., c], (*matrices.shape[:2], *ones)) for c in range(len(out) + 1))
    for axis, (size, column) in enumerate(zip(out, columns, strict=True)):
        cells = cells + cast(positions_along(size, axis, len(out), matrices), matrices.dtype) * column
    return cells


def stencil(
    coordinates: Sequence[Value], space: Shape, name: Filter, derivative: Sequence[int], beyond: Beyond, dtype: DType
) -> Stencil:
    """From the coordinates along each axis, which are (N, points)."""
    shape = coordinates[0].shape
    cells = lifted(positions_along(shape[0], 0, 3, coordinates[0]), coordinates[0])
    for axis, (at, size, order) in enumerate(zip(coordinates, space, derivative, strict=True)):
        own = _along_axis(at, size, name, order, beyond, dtype)
        if axis == 0:
            whole = own._replace(cells=cells * size + own.cells)
            continue
        terms = (*shape, whole.cells.shape[2] * own.cells.shape[2])
        whole = Stencil(
            reshape(whole.cells[..., None] * size + own.cells[:, :, None], terms),
            reshape(whole.weights[..., None] * own.weights[:, :, None], terms),
            reshape(whole.is_read[..., None] & own.is_read[:, :, None], terms),
            whole.is_void | own.is_void,
        )
    return whole


def _along_axis(at: Value, size: Size, name: Filter, derivative: int, beyond: Beyond, dtype: DType) -> Stencil:
    table, length = polynomials(name, derivative), converted("sample", size, at.dtype, at)
    taps, sign = len(table), 1
    if beyond not in ("constant", "edge", "cut"):
        at, sign = _folded(at, length, beyond)
    reach = 0 if beyond == "cut" else taps / 2 + 1
    is_nan, inner = np.isnan(at), clip(at, -reach, length - 1 + reach)
    is_void = (inner != at) & (True if beyond == "cut" else ~is_nan if beyond == "constant" else False)
    at = where(is_nan, 0.0, inner)
    centre = np.rint(at) if name == "nearest_even" else np.floor(at + taps % 2 / 2)
    distance = where(is_nan, math.nan, at - centre)[..., None]
    weights = 0.0
    for coefficients in table.T.astype(at.dtype):
        weights = weights * distance + on_device_of(coefficients, at)
    if derivative % 2 and beyond in ("symmetric", "reflect"):
        weights = weights * sign[..., None]  # type: ignore[index]
    tapped = cast(centre, INT64)[..., None] + on_device_of(np.arange(taps) - (taps - 1) // 2, at)
    cells = _source_cells(tapped, size, beyond)
    is_read = cells == (tapped if beyond == "constant" else cells)
    return Stencil(cells, cast(broadcast_to(weights, cells.shape), dtype), is_read, is_void)


def _folded(at: Value, length: Value, beyond: Beyond) -> tuple[Value, Value]:
    """Coordinates next to the cells, and -1 for those that were mirrored. Ties fall as they do in SciPy."""
    is_outside, is_before, gap = (at < 0) | (at > length - 1), at < 0, int(beyond == "symmetric")
    period = {"wrap": length, "overlap": length - 1}.get(beyond, 2 * (length - 1 + gap))
    if beyond in ("wrap", "overlap"):
        inner, sign = np.fmod(at, np.maximum(period, 1)) + where(is_before, period, 0.0), 1
    else:
        first = at < -gap / 2
        inner = np.fmod(where(first, -at - gap, at), np.maximum(period, 1))
        second = (is_before & (inner > length - 1 + gap / 2)) | (inner >= length)
        inner, sign = where(second, period - gap - inner, inner), 1 - 2 * cast(first ^ second, at.dtype)
    return where(is_outside, inner * np.minimum(period, 1), at), sign


def _source_cells(tapped: Value, size: Size, beyond: Beyond) -> Value:
    if beyond in ("constant", "edge"):
        return clip(tapped, 0, converted("sample", size - 1, INT64, tapped))
    if beyond == "wrap":
        return tapped % size
    gap = int(beyond == "symmetric")
    period = maximum(2 * (size - 1 + gap), 1)
    phase = tapped % period
    return where(phase < size, phase, -phase + (period - gap))
