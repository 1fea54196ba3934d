"""Combining values into an array at positions held in arrays."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dims import product
from stridewise.core.dtypes import FLOAT64, INT64, is_float
from stridewise.core.facts import Groups
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.core.values import FOR_COMPLEX
from stridewise.ops.array.casts import cast, widened
from stridewise.ops.array.creation import full_like, positions, zeros_like
from stridewise.ops.array.gather import Gather, ScatterAdd, check_ranges, in_ranges
from stridewise.ops.array.reshape import reshape
from stridewise.ops.general import GeneralOp, check_same_dtype
from stridewise.ops.math.elementwise import where


@register("scatter_reduce")
class ScatterReduce(GeneralOp):
    """(x, updates, *indices) -> x, with each update combined by `function` into the cell that `Gather(0)` reads

    Of several updates that "replace" one cell, the last stays.
    """

    function: Literal["multiply", "maximum", "minimum", "add", "replace"]

    overwrites = takes_complex = True

    @property
    def linear_in(self) -> Groups:
        return ((0, 1),) if self.function in ("add", "replace") else ()

    def infer(self, x: Spec, updates: Spec, *indices: Spec) -> Spec:
        if x.dtype.kind == "c" and not self.linear_in:
            raise TypeError(f"{self.function}.at: is defined for real numbers only; {FOR_COMPLEX}")
        return Spec(ScatterAdd(0, x.shape).infer(updates, *indices).shape, check_same_dtype(self.name, x, updates))

    def compute(self, xp: ModuleType, x: Array, updates: Array, *indices: Array) -> Array:
        result = x.copy()
        if xp is np:
            self.overwrite(result, updates, *indices)
            return result
        if not is_float(x.dtype) or not x.size:
            check_ranges(0, x.shape, indices, True)
        if updates.size:
            result = self._by_sorting(xp, result, updates, indices)
            if is_float(x.dtype):  # An error would have to wait for the device.
                result = xp.where(in_ranges(x.shape, indices, True).all(), result, xp.asarray(np.nan, x.dtype))
        return result

    @np.errstate(all="ignore")
    def overwrite(self, x: Array, updates: Array, *indices: Array) -> None:
        check_ranges(0, x.shape, indices, True)
        # NumPy goes through flat indices in their order, whatever the strides.
        places = tuple(index.astype(INT64, order="C").ravel() for index in np.broadcast_arrays(*indices))
        rows = updates.reshape(places[0].size, *x.shape[len(indices) :])
        if self.function == "replace":
            x[places] = rows
        else:
            getattr(np, self.function).at(x, places, rows)

    def _by_sorting(self, xp: ModuleType, x: Array, updates: Array, indices: Sequence[Array]) -> Array:
        """CuPy has no `multiply.at`. The updates of each row are brought together, and combined by doubling."""
        combine: Any = (lambda later, _: later.copy()) if self.function == "replace" else getattr(xp, self.function)
        count = math.prod(x.shape[: len(indices)])
        places: Array = 0
        for index, size in zip(indices, x.shape, strict=False):
            places = places * size + index.astype(INT64) % size
        order = xp.argsort(places.ravel() * places.size + xp.arange(places.size))  # Ties keep their order.
        places, rows = xp.take(places, order), xp.take(updates.reshape(places.size, -1), order, axis=0)
        for shift in (1 << power for power in range((len(rows) - 1).bit_length())):
            together = (places[shift:] == places[:-shift])[:, None]
            rows[shift:] = xp.where(together, combine(rows[shift:], rows[:-shift]), rows[shift:])
        # All but the last of each run go to a spare row.
        targets = xp.concatenate([xp.where(places[:-1] == places[1:], count, places[:-1]), places[-1:]])
        table = xp.concatenate([x.reshape(count, -1), rows[:1]])
        table[targets] = combine(rows, xp.take(table, targets, axis=0))
        return table[:count].reshape(x.shape)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, *inputs: Value) -> list[Value | None]:
        x, updates, *indices = inputs
        if self.function == "add":
            return [dy, Gather(0)(dy, *indices) if wanted[1] else None, *(None for _ in indices)]
        if self.function == "replace":
            dupdates = where(self._is_last(x, updates, indices), Gather(0)(dy, *indices), 0) if wanted[1] else None
            dx = self(dy, zeros_like(dy, shape=updates.shape), *indices) if wanted[0] else None
            return [dx, dupdates, *(None for _ in indices)]
        dy = widened(dy)

        def gathered(cells: Value) -> Value:
            return Gather(0)(cells, *indices)

        def totals(own: Value, scattered: Value) -> Value:
            return cast(own, dy.dtype) + ScatterAdd(0, x.shape)(cast(scattered, dy.dtype), *indices)

        if self.function != "multiply":
            # As in a reduction, equal winners share the gradient, and NaN wins.
            keeps, wins = (x == y) | (x != x), (updates == gathered(y)) | (updates != updates)
            share = dy / totals(keeps, wins)
            return [where(keeps, share, 0), where(wins, gathered(share), 0), *(None for _ in indices)]
        # The product of the others, in which zeros are counted so that nothing is divided by one.
        nonzero = dy * self(where(x == 0, 1, widened(x)), where(updates == 0, 1, widened(updates)), *indices)
        cells = nonzero, totals(x == 0, updates == 0), totals(where(x == 0, x, 0), where(updates == 0, updates, 0))
        return [_others(x, *cells), _others(updates, *map(gathered, cells)), *(None for _ in indices)]

    def _is_last(self, x: Value, updates: Value, indices: Sequence[Value]) -> Value:
        """Whether each update is the one that stays in its cell."""
        trailing = x.ndim - len(indices)
        selected = updates.shape[: updates.ndim - trailing]
        # With integers, a GPU would stop to check the indices.
        numbers = reshape(cast(positions(product(selected), updates), FLOAT64), selected)
        last = self(full_like(x, -1, FLOAT64, shape=x.shape[: len(indices)]), numbers, *indices)
        return reshape(Gather(0)(last, *indices) == numbers, (*selected, *(1,) * trailing))


def _others(x: Value, nonzero_product: Value, zero_count: Value, zero_sum: Value) -> Value:
    other_zeros = zero_count - (x == 0)
    vanishing = where(other_zeros == 1, zero_sum - where(x == 0, x, 0), other_zeros == 0)
    return nonzero_product / where(x == 0, 1, x) * vanishing
