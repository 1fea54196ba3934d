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

    def split(self, shape: tuple[int, ...]) -> "View":
        """The same elements in `shape`, each of whose axes must lie within one of this view's."""
        axes = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        strides, left, stride = [], 1, 0
        for size in reversed(shape):
            if left == 1 and size != 1 and 0 not in shape:
                left, stride = axes.pop()
            strides.append(stride)
            left, stride = left // (size or 1), stride * size
        return View(shape, tuple(strides[::-1]), self.offset)

    def stretched(self, shape: tuple[int, ...]) -> "View":
        strides = tuple(stride * (size != 1) for stride, size in zip(self.strides, self.shape, strict=True))
        return View(shape, (0,) * (len(shape) - len(strides)) + strides, self.offset)
