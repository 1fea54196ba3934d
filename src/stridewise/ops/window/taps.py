"""A window one tap at a time, as slices, for the ops that compute with an array module."""

import itertools
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from stridewise.core.dims import Shape, Size
from stridewise.core.window import Axis


class Tap(NamedTuple):
    """A kernel position, the outputs for which it falls inside the input, and the cells that they read."""

    position: tuple[int, ...]
    outputs: tuple[slice, ...]
    cells: tuple[slice, ...]


def real_taps(axes: Sequence[Axis]) -> Iterator[Tap]:
    """The taps that touch the input at all, in row-major order."""
    for parts in itertools.product(*map(_axis_taps, axes)):
        yield Tap(*zip(*parts, strict=True))


def channels_first(xp: ModuleType, array: Any, channels_last: bool) -> Any:
    """A view of an image as (N, C, *space)."""
    return xp.moveaxis(array, -1, 1) if channels_last else array


def columns_shape(batch: Size, channels: Size, kernel: Shape, out: Shape, channels_last: bool) -> Shape:
    return (batch, *out, *kernel, channels) if channels_last else (batch, channels, *kernel, *out)


def columns_first(xp: ModuleType, columns: Any, channels_last: bool) -> Any:
    """A view of im2col's result as (N, C, *kernel, *out)."""
    if not channels_last:
        return columns
    rank = columns.ndim // 2 - 1
    return xp.transpose(columns, (0, -1, *range(rank + 1, 2 * rank + 1), *range(1, rank + 1)))


def _axis_taps(axis: Axis) -> Iterator[tuple[int, slice, slice]]:
    for tap in range(axis.kernel):
        offset = tap * axis.dilation - axis.before
        first = max(0, -(offset // axis.stride))
        last = min(axis.out - 1, (axis.size - 1 - offset) // axis.stride)
        if first <= last:
            cells = slice(first * axis.stride + offset, last * axis.stride + offset + 1, axis.stride)
            yield tap, slice(first, last + 1), cells
