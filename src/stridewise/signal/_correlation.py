"""A correlation with padding, summed directly or as `conv` finds fastest. The public functions reduce to it."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from stridewise.core.dims import known, product
from stridewise.core.dtypes import INT64, DType, part_dtype
from stridewise.core.node import Node, Value
from stridewise.core.values import on_device_of
from stridewise.core.window import Window
from stridewise.ops.array.casts import cast
from stridewise.ops.filters.linear import Correlate
from stridewise.ops.window.conv import Conv
from stridewise.signal._products import by_digits, by_parts

# No transform pays for so few, and direct summation reads the array where it lies.
_MOST_TAPS_ALWAYS_SUMMED = 64


class Correlation(NamedTuple):
    """Slides the weights along the axes in `pads`, over the array extended by so many cells. Other axes broadcast."""

    op: str
    pads: Mapping[int, tuple[int, int]]
    is_direct: bool = False  # The weights must then have a size of 1 on the other axes.
    border: str = "constant"  # For a direct one.

    def __call__(self, x: Value, w: Value, dtype: DType) -> Value:
        w, taps = on_device_of(w, x), math.prod(known(self._along(w)))
        is_direct = self.is_direct or (taps <= _MOST_TAPS_ALWAYS_SUMMED and product(w.shape) == taps)
        is_traced = isinstance(x, Node) or isinstance(w, Node)
        if dtype.kind == "c":
            if is_direct or is_traced:
                return by_parts(functools.partial(self.__call__, dtype=part_dtype(dtype)), x, w)
            return self._complex_conv(x.astype(dtype, copy=False), w.astype(dtype, copy=False))
        if dtype.kind not in "biu":
            return self._summed(x, w, dtype) if is_direct else cast(self._conv(x, cast(w, dtype)), dtype)

        def whole(x: Value, w: Value) -> Value:
            return self._summed(x, w, INT64) if is_direct else cast(self._conv(x, w), INT64)

        return cast(whole(x, w) if is_traced else by_digits(whole, x, w), dtype)

    def _along(self, array: Value) -> list[int]:
        return _sizes(array, self.pads)

    def _summed(self, x: Value, w: Value, dtype: DType) -> Value:
        borders = (self.border,) * len(self.pads)
        op = Correlate(tuple(self.pads), tuple(self.pads.values()), borders, 0.0, dtype, skips_zeros=False)
        return op(x, w.reshape(self._along(w)))

    def _roles(self, x: Value, w: Value) -> tuple[list[int], list[int], list[int]]:
        """The other axes: those of the array alone, those of both, and those of the weights alone."""
        others = [axis for axis in range(x.ndim) if axis not in self.pads]
        batch = [axis for axis in others if w.shape[axis] == 1]
        bank = [axis for axis in others if w.shape[axis] != 1 and x.shape[axis] == 1]
        return batch, [axis for axis in others if axis not in batch + bank], bank

    def _window(self, w: Value) -> Window:
        return Window.parse(self.op, len(self.pads), self._along(w), padding=list(self.pads.values()))

    def _conv(self, x: Value, w: Value) -> Value:
        batch, groups, bank = self._roles(x, w)
        order, count = [*batch, *groups, *bank, *self.pads], math.prod(known(_sizes(w, groups)))
        image = x.transpose(order).reshape((product(_sizes(x, batch)), count, *self._along(x)))
        y = Conv(self._window(w), count)(image, w.transpose(order).reshape((-1, 1, *self._along(w))))
        return _in_order(y.reshape((*_sizes(x, batch), *_sizes(w, groups + bank), *y.shape[2:])), order)

    def _complex_conv(self, x: Value, w: Value) -> Value:
        """The real and imaginary parts are two channels, which come last."""
        batch, groups, bank = self._roles(x, w)
        order, count = [*batch, *self.pads, *groups, *bank], math.prod(_sizes(w, groups))
        image = np.ascontiguousarray(x.transpose(order)).reshape((-1, *self._along(x), count)).view(x.real.dtype)
        filters = w.transpose([*batch, *groups, *bank, *self.pads]).reshape((-1, *self._along(w)))
        matrices = np.stack([filters.real, -filters.imag, filters.imag, filters.real], axis=1)
        y = Conv(self._window(w), count, True)(image, matrices.reshape((-1, 2, *self._along(w)))).view(x.dtype)
        return _in_order(y.reshape((*_sizes(x, batch), *y.shape[1:-1], *_sizes(w, groups + bank))), order)


def _sizes(array: Value, axes: Iterable[int]) -> list[int]:
    return [array.shape[axis] for axis in axes]


def _in_order(y: Value, order: list[int]) -> Value:
    y = y.transpose(np.argsort(order).tolist())
    return y if isinstance(y, Node) or y.flags.c_contiguous else y.copy("C")
