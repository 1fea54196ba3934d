"""Which elements of a contiguous array a view shows."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self


class View(NamedTuple):
    """The offset and the strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> Self:
        return cls(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def transposed(self, axes: Sequence[int]) -> "View":
        return View(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes), self.offset)

    def sliced(self, starts: Sequence[int], sizes: tuple[int, ...], steps: Sequence[int]) -> "View":
        strides = tuple(stride * step for stride, step in zip(self.strides, steps, strict=True))
        return View(sizes, strides, self.offset + sum(n * s for n, s in zip(starts, self.strides, strict=True)))

    def stretched(self, shape: tuple[int, ...]) -> "View":
        strides = tuple(stride * (size != 1) for stride, size in zip(self.strides, self.shape, strict=True))
        return View(shape, (0,) * (len(shape) - len(strides)) + strides, self.offset)
