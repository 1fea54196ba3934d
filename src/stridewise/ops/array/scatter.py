"""Combining values into an array at positions held in arrays, other than by adding them."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Literal

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dtypes import INT64, is_float
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.ops.array.casts import cast, widened
from stridewise.ops.array.gather import Gather, ScatterAdd, check_ranges, in_ranges
from stridewise.ops.general import GeneralOp, check_same_dtype
from stridewise.ops.math.elementwise import where


@register("scatter_reduce")
class ScatterReduce(GeneralOp):
    """(x, updates, *indices) -> x, with each update combined by `function` into the cell that `Gather(0)` reads"""

    function: Literal["multiply", "maximum", "minimum"]

    def infer(self, x: Spec, updates: Spec, *indices: Spec) -> Spec:
        return Spec(ScatterAdd(0, x.shape).infer(updates, *indices).shape, check_same_dtype(self.name, x, updates))

    def compute(self, xp: ModuleType, x: Array, updates: Array, *indices: Array) -> Array:
        if xp is np or not is_float(x.dtype) or not x.size:
            check_ranges(0, x.shape, indices, True)
        result = x.copy()
        if xp is np:
            getattr(np, self.function).at(result, tuple(index.astype(INT64) for index in indices), updates)
        elif updates.size:
            result = self._by_sorting(xp, result, updates, indices)
            if is_float(x.dtype):  # An error would have to wait for the device.
                result = xp.where(in_ranges(x.shape, indices, True).all(), result, xp.asarray(np.nan, x.dtype))
        return result

    def _by_sorting(self, xp: ModuleType, x: Array, updates: Array, indices: Sequence[Array]) -> Array:
        """CuPy has no `multiply.at`. The updates of each row are brought together, and combined by doubling."""
        combine, count = getattr(xp, self.function), math.prod(x.shape[: len(indices)])
        places: Array = 0
        for index, size in zip(indices, x.shape, strict=False):
            places = places * size + index.astype(INT64) % size
        order = xp.argsort(places.ravel())
        places, rows = xp.take(places, order), xp.take(updates.reshape(places.size, -1), order, axis=0)
        for shift in (1 << power for power in range((len(rows) - 1).bit_length())):
            together = (places[shift:] == places[:-shift])[:, None]
            rows[shift:] = xp.where(together, combine(rows[shift:], rows[:-shift]), rows[shift:])
        # All but the last of each run go to a spare row.
        targets = xp.concatenate([xp.where(places[:-1] == places[1:], count, places[:-1]), places[-1:]])
        table = xp.concatenate([x.reshape(count, -1), rows[:1]])
        table[targets] = combine(xp.take(table, targets, axis=0), rows)
        return table[:count].reshape(x.shape)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, *inputs: Value) -> list[Value | None]:
        x, updates, *indices = inputs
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
        product = dy * self(where(x == 0, 1, widened(x)), where(updates == 0, 1, widened(updates)), *indices)
        cells = product, totals(x == 0, updates == 0), totals(where(x == 0, x, 0), where(updates == 0, updates, 0))
        return [_others(x, *cells), _others(updates, *map(gathered, cells)), *(None for _ in indices)]


def _others(x: Value, nonzero_product: Value, zero_count: Value, zero_sum: Value) -> Value:
    other_zeros = zero_count - (x == 0)
    vanishing = where(other_zeros == 1, zero_sum - where(x == 0, x, 0), other_zeros == 0)
    return nonzero_product / where(x == 0, 1, x) * vanishing
