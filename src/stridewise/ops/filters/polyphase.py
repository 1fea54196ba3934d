"""Upsampling, filtering and downsampling in one step. The op is its own adjoint, with the two rates exchanged."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Annotated, Any, TypeAlias

from stridewise.core.arguments import MAX_ARGUMENT
from stridewise.core.backend import Array
from stridewise.core.dims import Shape, Size, ceil_div, known, shapes_differ
from stridewise.core.dtypes import FLOAT64, float_result
from stridewise.core.facts import AxisMap, Reach, between
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.ops.array.slicing import flip
from stridewise.ops.general import GeneralOp, check_axes, is_negative, replaced

_Count: TypeAlias = Annotated[int, between(1, MAX_ARGUMENT)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _PolyphaseOp(GeneralOp):
    """Along `axis`, tap m * down + offset - j * up joins cell j of x to cell m of y."""

    axis: int
    up: _Count
    down: _Count
    offset: Annotated[int, between(-(2**40), 2**40)]

    linear_in = ((0,), (1,))

    def _forward(self, x: Value, h: Value, y: Value) -> Value:
        return Polyphase(self.axis, self.up, self.down, self.offset, y.shape[self.axis])(x, h)

    def _adjoint(self, x: Value, h: Value, y: Value) -> Value:
        offset = int(h.shape[0]) - 1 - self.offset
        return Polyphase(self.axis, self.down, self.up, offset, x.shape[self.axis])(y, flip(h))

    def _joined(self, taps: int, x: Array, y: Array) -> Iterator[tuple[int, Any, Any]]:
        """Each tap that is used, with the cells of x and of y that it joins."""
        common, lead = math.gcd(self.up, self.down), (slice(None),) * self.axis
        up, down = self.up // common, self.down // common
        inverse = pow(down, -1, up)
        for tap in range(self.offset % common, taps, common):
            gap = (tap - self.offset) // common
            m = gap * inverse % up
            j = (m * down - gap) // up
            first = max(0, -(j // down))
            count = min(ceil_div(y.shape[self.axis] - m, up), ceil_div(x.shape[self.axis] - j, down))
            if count > first:
                cells = slice(j + first * down, j + count * down, down), slice(m + first * up, m + count * up, up)
                yield tap, (*lead, cells[0]), (*lead, cells[1])


@register("polyphase")
class Polyphase(_PolyphaseOp):
    """(x, h) -> y, which has `size` cells along `axis`."""

    size: Size

    def infer(self, x: Spec, h: Spec) -> Spec:
        check_axes(self.name, [self.axis], x)
        if h.ndim != 1 or not 0 < known(h.shape)[0] <= MAX_ARGUMENT or is_negative(self.size):
            raise ValueError(f"{self.name}: a filter of shape {h.shape} cannot give {self.size} cells")
        return Spec(replaced(x.shape, self.axis, self.size), float_result(x.dtype, h.dtype))

    def axis_map(self, x: Spec, h: Spec) -> AxisMap:
        reach = Reach(h.shape[0] - 1 - self.offset, self.offset, self.down, self.up)
        return self.aligned([x, h], {self.axis: reach}, (None,))

    def resized(self, shape: Shape) -> "Polyphase":
        return dataclasses.replace(self, size=shape[self.axis])

    def compute(self, xp: ModuleType, x: Array, h: Array) -> Array:
        x, y = x.astype(FLOAT64), xp.zeros(replaced(x.shape, self.axis, self.size))
        for tap, cells, results in self._joined(h.size, x, y):
            y[results] += h[tap] * x[cells]
        return y

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value, h: Value) -> list[Value | None]:
        by_taps = PolyphaseFilterGrad(self.axis, self.up, self.down, self.offset, int(h.shape[0]))
        return [self._adjoint(x, h, dy) if wanted[0] else None, by_taps(x, dy) if wanted[1] else None]

    def flops(self, x: Spec, h: Spec) -> int:
        return 2 * int(h.shape[0]) * super().flops(x, h) // self.up


@register("polyphase_filter_grad")
class PolyphaseFilterGrad(_PolyphaseOp):
    """(x, dy) -> dh"""

    taps: _Count

    def infer(self, x: Spec, dy: Spec) -> Spec:
        check_axes(self.name, [self.axis], x)
        if x.ndim != dy.ndim or shapes_differ(replaced(x.shape, self.axis), replaced(dy.shape, self.axis)):
            raise ValueError(f"{self.name}: shapes {x.shape} and {dy.shape} may differ on axis {self.axis} alone")
        return Spec((self.taps,), float_result(x.dtype, dy.dtype))

    def compute(self, xp: ModuleType, x: Array, dy: Array) -> Array:
        x, dh = x.astype(FLOAT64), xp.zeros(self.taps)
        for tap, cells, results in self._joined(self.taps, x, dy):
            dh[tap] = (x[cells] * dy[results]).sum()
        return dh

    def grad(self, wanted: Sequence[bool], ddh: Value, dh: Value, x: Value, dy: Value) -> list[Value | None]:
        return [self._adjoint(x, ddh, dy) if wanted[0] else None, self._forward(x, ddh, dy) if wanted[1] else None]
