"""The same values in every kind of memory layout."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stridewise.core.dtypes import DType, is_inexact, native_order
from stridewise.core.values import as_numeric

_MARGIN_BEFORE, _MARGIN = 2, 5


def layouts(array: ArrayLike) -> Iterator[tuple[NDArray[Any], str]]:
    """Yield `(view, description)` pairs: the values of `array`, laid out in memory in every kind of way.

    The first is C-contiguous. No two share memory with each other or with `array`. The memory round
    and between a view's elements holds NaN (for integers, their maximum), so that a stray read shows.
    """
    values = np.asarray(as_numeric("layouts", "array", array))
    dtype = native_order(values.dtype)
    for view, description in _empty_views(values.shape, dtype):
        view[...] = values
        yield view, description
    frozen = values.astype(dtype, order="C")
    frozen.flags.writeable = False
    yield frozen, "read-only"
    repeated = [axis for axis in range(values.ndim) if _repeats_along(frozen, axis)]
    for axes in _each_then_all(repeated):
        first = frozen[tuple(slice(1 if axis in axes else None) for axis in range(values.ndim))]
        yield np.broadcast_to(first.copy(), values.shape), f"zero stride on {_named(axes)}"


def _empty_views(shape: tuple[int, ...], dtype: DType) -> Iterator[tuple[NDArray[Any], str]]:
    rank, size = len(shape), int(np.prod(shape))
    all_axes = range(rank)
    yield np.empty(shape, dtype), "C order"
    if rank > 1:
        yield np.empty(shape, dtype, order="F"), "Fortran order"
    for axes in _each_then_all(all_axes):
        parent = _poisoned([n + _MARGIN * (axis in axes) for axis, n in enumerate(shape)], dtype)
        starts = [_MARGIN_BEFORE * (axis in axes) for axis in all_axes]
        window = tuple(slice(start, start + n) for start, n in zip(starts, shape, strict=True))
        yield parent[window], f"a window in an array longer on {_named(axes)}"
    for axis in range(rank + 1):
        parent = _poisoned((*shape[:axis], 3, *shape[axis:]), dtype)
        yield np.moveaxis(parent, axis, 0)[1, ...], f"one index of axis {axis} of an array with one more axis"
    for order in _memory_orders(rank):
        stored = np.empty([shape[axis] for axis in order], dtype)
        yield stored.transpose(np.argsort(order)), f"axes permuted: stored in the order {order}"
    yield _poisoned([2 * size + 1], dtype)[1::2].reshape(shape), "reshaped from every second cell of a flat array"
    if rank:
        parent = _poisoned([2 * n for n in shape], dtype)
        yield parent[(slice(None, None, 2),) * rank], "every second cell on each axis"
    for axes in _each_then_all(all_axes):
        yield np.flip(np.empty(shape, dtype), axes), f"negative stride on {_named(axes)}"
    if dtype.itemsize > 1:
        yield np.empty(size * dtype.itemsize + 1, np.uint8)[1:].view(dtype).reshape(shape), "unaligned"
        records = np.zeros(shape, [("tag", np.uint8), ("value", dtype)])
        yield records["value"], "a field of packed records, so its strides are no multiple of the item size"
        if dtype.kind != "V":  # bfloat16 has no byte order.
            yield np.empty(shape, dtype.newbyteorder(">")), "big-endian"


def _memory_orders(rank: int) -> list[tuple[int, ...]]:
    """Orders other than C's and Fortran's: channels moved to either end, and the last two axes swapped."""
    if rank < 3:
        return [(1, 0)] if rank == 2 else []
    axes = tuple(range(rank))
    orders = [(0, *axes[2:], 1), (0, axes[-1], *axes[1:-1]), (*axes[:-2], axes[-1], axes[-2]), (*axes[1:], 0)]
    return list(dict.fromkeys(orders))


def _poisoned(shape: Sequence[int], dtype: DType) -> NDArray[Any]:
    return np.full(shape, np.nan if is_inexact(dtype) else True if dtype.kind == "b" else np.iinfo(dtype).max, dtype)


def _repeats_along(values: NDArray[Any], axis: int) -> bool:
    # Bits are compared, so that NaN repeats itself and -0.0 does not repeat 0.0.
    slabs = (slab.tobytes() for slab in np.moveaxis(values, axis, 0))
    return values.shape[axis] > 0 and all(a == b for a, b in itertools.pairwise(slabs))


def _each_then_all(axes: Sequence[int]) -> list[tuple[int, ...]]:
    return [(axis,) for axis in axes] + ([tuple(axes)] if len(axes) > 1 else [])


def _named(axes: Sequence[int]) -> str:
    return f"axis {axes[0]}" if len(axes) == 1 else f"axes {', '.join(map(str, axes))}"
