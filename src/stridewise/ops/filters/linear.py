"""Linear filters along some axes of a bare array: by dense weights, by separable ones, and by a box.

The gradient by the array is the same filter reversed, over the borders too, which are then folded back.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, Self

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dims import known
from stridewise.core.dtypes import FLOAT64, DType, accumulator, is_float, parse_dtype
from stridewise.core.facts import AxisMap, AxisOrder, Groups
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.core.window import Window
from stridewise.ops.array.casts import cast
from stridewise.ops.array.pad import MODES
from stridewise.ops.array.reshape import reshape
from stridewise.ops.array.slicing import flip
from stridewise.ops.filters.borders import FoldBorders, Pads, extended, reach_of
from stridewise.ops.general import GeneralOp, check_axes, is_negative, replaced
from stridewise.ops.math.elementwise import where
from stridewise.ops.window.conv import ConvWeightGrad

# Along one axis. Each tap takes memory, even in a box.
MAX_TAPS = 2**24


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LinearFilter(GeneralOp):
    """Each of `axes` is extended by its pair of `pads`, as its entry of `borders` says, and windows slide over that.

    A pad is less than the window. The result is summed in floats and then cast to `dtype`, where integers wrap round.
    """

    axes: tuple[int, ...]
    pads: Pads
    borders: tuple[str, ...]  # By the names of `numpy.pad`.
    cval: float
    dtype: DType

    def taps(self, *weights: Any) -> tuple[int, ...]:
        """The window's size along each of `axes`."""
        raise NotImplementedError

    def infer(self, x: Spec, *weights: Spec) -> Spec:
        check_axes(self.name, self.axes, x)
        if not 0 < len(set(self.axes)) == len(self.axes) == len(self.pads) == len(self.borders):
            raise ValueError(f"{self.name}: needs distinct axes, and a pair of pads and a border for each")
        shape = x.shape
        for axis, pair, border, taps in zip(self.axes, self.pads, self.borders, self.taps(*weights), strict=True):
            check_taps(self.name, taps)
            size = shape[axis] + sum(pair) - (taps - 1)
            if not 0 <= min(pair) <= max(pair) < taps or is_negative(size) or border not in MODES:
                raise ValueError(
                    f"{self.name}: a window of {taps} with pads {pair} and the border {border!r} does not fit "
                    f"axis {axis} of shape {x.shape}"
                )
            shape = replaced(shape, axis, size)
        return Spec(shape, parse_dtype(self.name, self.dtype))

    @property
    def linear_in(self) -> Groups:
        return ((0,),) if self.cval == 0 and is_float(self.dtype) else ()

    def axis_map(self, x: Spec, *weights: Spec) -> AxisMap:
        reach = map(reach_of, self.taps(*weights), self.pads, self.borders)
        return self.aligned(
            [x, *weights], dict(zip(self.axes, reach, strict=True)), *((None,) * w.ndim for w in weights)
        )

    def unwrapped(self) -> Self:
        return replace(self, borders=tuple("edge" if border == "wrap" else border for border in self.borders))

    def _along(self, passes: slice) -> Self:
        return replace(self, axes=self.axes[passes], pads=self.pads[passes], borders=self.borders[passes])

    def _input_grad(self, dy: Value, *weights: Value) -> Value:
        pads, folded, borders = [], [(0, 0)] * dy.ndim, ["constant"] * dy.ndim
        for axis, pair, border, taps in zip(self.axes, self.pads, self.borders, self.taps(*weights), strict=True):
            if border != "constant":
                folded[axis], borders[axis], pair = pair, border, (0, 0)
            pads.append((taps - 1 - pair[0], taps - 1 - pair[1]))
        zeros = ("constant",) * len(pads)
        reverse = replace(self, pads=tuple(pads), borders=zeros, cval=0.0, dtype=accumulator(self.dtype))
        dx = reverse(dy, *map(flip, weights))
        return FoldBorders(tuple(folded), tuple(borders))(dx) if any(map(any, folded)) else dx

    def _weight_grad(self, x: Value, dy: Value, w: Value) -> Value:
        """For a single pass, or a dense one, whose `axes` rise."""
        dtype, taps = accumulator(self.dtype), dict(zip(self.axes, w.shape, strict=True))
        x = extended(cast(x, dtype), self.axes, self.pads, self.borders, self.cval)
        window = Window.parse(self.name, x.ndim, [taps.get(axis, 1) for axis in range(x.ndim)])
        return reshape(ConvWeightGrad(window)(*(reshape(a, (1, 1, *a.shape)) for a in (x, dy))), w.shape)

    def _summed(self, xp: ModuleType, x: Array, w: Array, skips_zeros: bool = False) -> Array:
        """A single pass, or a dense one, plainly and in float64."""
        growth = {axis: sum(pair) + 1 - taps for axis, pair, taps in zip(self.axes, self.pads, w.shape, strict=True)}
        shape = [size + growth.get(axis, 0) for axis, size in enumerate(x.shape)]
        total = xp.zeros(shape)
        if not total.size:
            return total
        x = extended(x.astype(FLOAT64), self.axes, self.pads, self.borders, self.cval)
        for tap in np.ndindex(w.shape):
            starts = dict(zip(self.axes, tap, strict=True))
            term = w[tap] * x[tuple(slice(starts.get(a, 0), starts.get(a, 0) + n) for a, n in enumerate(shape))]
            total += xp.where(w[tap] == 0, 0, term) if skips_zeros else term
        return total

    def _passes(self, xp: ModuleType, x: Array, weights: Sequence[Array], is_mean: bool = False) -> Array:
        for p, w in enumerate(weights):
            x = self._stored(self._along(slice(p, p + 1))._summed(xp, x, w) / (w.size if is_mean else 1))
        return x

    def _stored(self, sums: Array) -> Array:
        if is_float(self.dtype):
            return sums
        return sums.astype(np.int64).astype(np.uint8 if self.dtype.kind == "b" else self.dtype)


@register("correlate")
class Correlate(LinearFilter):
    """(x, w) -> y. The weights have an axis for each of `axes`, which rise."""

    skips_zeros: bool = True  # Whether a weight of zero reads nothing, so that a NaN under it does not count.

    def taps(self, w: Any) -> tuple[int, ...]:
        if w.ndim != len(self.axes) or list(self.axes) != sorted(self.axes):
            raise ValueError(f"{self.name}: weights of shape {w.shape} do not fit the rising axes {self.axes}")
        return known(w.shape)

    @property
    def linear_in(self) -> Groups:
        return (*super().linear_in, (1,)) if is_float(self.dtype) else ()

    def compute(self, xp: ModuleType, x: Array, w: Array) -> Array:
        return self._stored(self._summed(xp, x, w, self.skips_zeros))

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value, w: Value) -> list[Value | None]:
        if 0 in x.shape:
            return [None, None]
        return [self._input_grad(dy, w) if wanted[0] else None, self._weight_grad(x, dy, w) if wanted[1] else None]

    def flops(self, x: Spec, w: Spec) -> int:
        return 2 * math.prod(self.taps(w)) * super().flops(x, w)


@register("separable_filter")
class SeparableFilter(LinearFilter):
    """(x, a vector of weights for each of `axes`) -> y, by a pass along each in turn. Each pass gives a `dtype`.

    More sets of vectors give more terms, in float32 or float64. The result is their sum, or with `norm` their length.
    """

    norm: bool = False

    def taps(self, *weights: Any) -> tuple[int, ...]:
        count, shapes = len(self.axes), [w.shape for w in weights]
        if not shapes or shapes != shapes[:count] * (len(shapes) // count) or any(w.ndim != 1 for w in weights):
            raise ValueError(f"{self.name}: weights of shapes {shapes} are not like sets of {count} vectors")
        if (self.norm or len(shapes) > count) and self.dtype.char not in "fd":
            raise TypeError(f"{self.name}: terms are combined in float32 or float64, not in {self.dtype}")
        return known(shape[0] for shape in shapes[:count])

    @property
    def linear_in(self) -> Groups:
        return () if self.norm else super().linear_in

    def _terms(self, weights: Sequence[Value]) -> Iterator[Sequence[Value]]:
        return (weights[first : first + len(self.axes)] for first in range(0, len(weights), len(self.axes)))

    def compute(self, xp: ModuleType, x: Array, *weights: Array) -> Array:
        terms = [self._passes(xp, x, vectors) for vectors in self._terms(weights)]
        return xp.sqrt(sum(term * term for term in terms)) if self.norm else sum(terms[1:], terms[0])

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value, *weights: Value) -> list[Value | None]:
        if 0 in x.shape:
            return [None] * len(wanted)
        one, dx = replace(self, norm=False, dtype=accumulator(self.dtype)), None
        dws: list[Value | None] = []
        if self.norm:
            dy = dy / where(y == 0, 1, y)  # Every term is 0 there, and so is the gradient.
        for vectors in self._terms(weights):
            dterm = dy * one(x, *vectors) if self.norm else dy
            if wanted[0]:
                part = one._input_grad(dterm, *vectors)
                dx = part if dx is None else dx + part
            for p in range(len(vectors)):
                dws.append(one._vector_grad(p, x, dterm, vectors) if wanted[1 + len(dws)] else None)
        return [dx, *dws]

    def _vector_grad(self, p: int, x: Value, dy: Value, vectors: Sequence[Value]) -> Value:
        if earlier := vectors[:p]:
            x = self._along(slice(p))(x, *earlier)
        if later := vectors[p + 1 :]:
            dy = self._along(slice(p + 1, None))._input_grad(dy, *later)
        return self._along(slice(p, p + 1))._weight_grad(x, dy, vectors[p])

    def flops(self, x: Spec, *weights: Spec) -> int:
        return 2 * sum(int(w.shape[0]) for w in weights) * super().flops(x, *weights)


@register("box_filter")
class BoxFilter(LinearFilter):
    """x -> the means of windows of `sizes`, by a pass along each of `axes` in turn. Each pass gives a `dtype`."""

    sizes: tuple[int, ...]

    def taps(self) -> tuple[int, ...]:
        return self.sizes

    def for_axes(self, order: AxisOrder) -> Self:
        return replace(self, axes=tuple(map(order.place, self.axes)))

    def compute(self, xp: ModuleType, x: Array) -> Array:
        return self._passes(xp, x, [xp.ones(size) for size in self.sizes], is_mean=True)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [None if 0 in x.shape else self._input_grad(dy)]


def check_taps(op: str, taps: int) -> None:
    if not 1 <= taps <= MAX_TAPS:
        raise ValueError(f"{op}: a window has {taps} taps along one axis, but must have from 1 to {MAX_TAPS}")
