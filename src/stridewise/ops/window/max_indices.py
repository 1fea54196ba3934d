"""Max pooling's indices as they are when padding counts as cells of -inf."""

from types import ModuleType

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dims import Shape, ceil_div
from stridewise.core.dtypes import INT64
from stridewise.core.facts import ChannelsLast
from stridewise.core.op import Op, register
from stridewise.core.spec import Spec, spatial_axes
from stridewise.core.window import Bins, Window
from stridewise.ops.window.pooling import PoolOp


@register("padded_indices")
class PaddedIndices(PoolOp):
    """(indices, y) -> the indices, with -1 where a window starts in padding that ties with its maximum."""

    window: Window | Bins
    size: Shape
    channels_last: ChannelsLast = False

    flops = Op.flops

    def infer(self, indices: Spec, y: Spec) -> Spec:
        self.unpooled_shape(y.shape, self.size)
        return indices

    def compute(self, xp: ModuleType, indices: Array, y: Array) -> Array:
        # Only the first windows of an axis can start in padding, so the rest of y is never read.
        for dimension, axis in zip(
            spatial_axes(y.ndim, self.channels_last), self.window.resolve(self.size), strict=True
        ):
            border = (slice(None),) * dimension + (slice(max(ceil_div(axis.before, axis.stride), 0)),)
            tied = y[border] == -xp.inf
            if xp is not np or tied.any():  # On a GPU, asking costs more than the copy.
                indices = indices.copy()
                xp.copyto(indices[border], -1, where=tied)
        return indices


@register("tap_indices")
class TapIndices(PoolOp):
    """(indices, y) -> each first maximum's flat position within its own window, padding counted."""

    window: Window
    size: Shape
    channels_last: ChannelsLast = False

    flops = Op.flops

    def infer(self, indices: Spec, y: Spec) -> Spec:
        return Spec(self.pooled_shape(self.unpooled_shape(y.shape, self.size)), INT64)

    def compute(self, xp: ModuleType, indices: Array, y: Array) -> Array:
        taps, rest, weight = xp.zeros(y.shape, INT64), indices, 1
        axes = zip(spatial_axes(y.ndim, self.channels_last), self.window.resolve(self.size), strict=True)
        for dimension, axis in reversed(list(axes)):
            rest, cell = xp.divmod(rest, max(axis.size, 1))
            start = (xp.arange(axis.out) * axis.stride - axis.before).reshape(-1, *(1,) * (y.ndim - 1 - dimension))
            taps += (cell - start) // axis.dilation * weight
            weight *= axis.kernel
        xp.copyto(taps, 0, where=(indices < 0) | (y == -xp.inf))
        return taps
