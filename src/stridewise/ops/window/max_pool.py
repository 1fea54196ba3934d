"""Max pooling. Its gradient is `Unpool` at the indices that the forward pass found."""

from collections.abc import Sequence
from typing import Any, Literal

from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import PerAxis, SizeArgument
from stridewise.core.backend import Array
from stridewise.core.dims import Shape, product
from stridewise.core.dtypes import INT32, INT64
from stridewise.core.facts import AxisMap, ChannelsLast
from stridewise.core.node import Value
from stridewise.core.op import Op, register
from stridewise.core.spec import Spec
from stridewise.core.values import as_value
from stridewise.core.window import Bins, PaddingArgument, Window
from stridewise.ops.window.max_indices import PaddedIndices
from stridewise.ops.window.pooling import PoolOp, parse_bins, parse_window
from stridewise.ops.window.unpool import Unpool


@register("max_pool")
class MaxPool(PoolOp):
    """x -> y, or (y, indices). `indices` is "int64", or "compact" for the narrowest type that holds them.

    With `padding_ties`, padding counts as cells of -inf when the gradient goes to the first maximum, so a
    window that starts in padding and holds only -inf passes none.
    """

    window: Window | Bins
    channels_last: ChannelsLast = False
    indices: Literal["int64", "compact"] | None = None
    padding_ties: bool = False

    def infer(self, x: Spec) -> Spec | tuple[Spec, ...]:
        y = Spec(self.pooled_shape(x.shape), x.dtype)
        if self.indices is None:
            return y
        cells = product(self.space(x.shape))
        narrow = self.indices == "compact" and x.dtype.itemsize <= 4 and isinstance(cells, int) and cells < 2**31
        return y, Spec(y.shape, INT32 if narrow else INT64)

    def axis_map(self, x: Spec) -> AxisMap:
        # An index counts from the start of the whole image.
        return super().axis_map(x) if self.indices else self.sliding(x)

    def for_gradient(self) -> Op:
        return self if self.indices else MaxPool(self.window, self.channels_last, "compact", self.padding_ties)

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, x: Value) -> list[Value | None]:
        dy, (y, indices) = (dy[0], y) if self.indices else (dy, self.for_gradient()(x))
        size = self.space(x.shape)
        if self.padding_ties:
            indices = PaddedIndices(self.window, size, self.channels_last)(indices, y)
        return [Unpool(size, self.channels_last, "add", self.window)(dy, indices)]


def max_pool(
    x: ArrayLike,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> Value:
    """Take the maximum of each window. Padding is never picked, and a window that holds NaN gives NaN.

    `x` has the shape (N, C, *space), or (N, *space, C) with `channels_last`. `stride` defaults to `kernel`, and
    `ceil_mode` rounds the output size up. With `return_indices`, the result is (values, indices), where an index is
    the flat position of the window's first maximum within its channel.
    """
    image = as_value("max_pool", "x", x)
    op = _parse(image.shape, kernel, stride, padding, dilation, ceil_mode, channels_last, return_indices)
    return op(image, out=out)


def adaptive_max_pool(
    x: ArrayLike,
    size: SizeArgument,
    *,
    return_indices: bool = False,
    channels_last: bool = False,
    out: Array | None = None,
) -> Value:
    """Max-pool `x` to the spatial shape `size`. Windows overlap where `size` does not divide the input."""
    name = "adaptive_max_pool"
    image = as_value(name, "x", x)
    return MaxPool(*parse_bins(name, image.shape, size, channels_last), _indices(name, return_indices))(image, out=out)


@arguments.parsed_once
def _parse(
    x: Shape, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: Any, last: Any, indices: Any
) -> MaxPool:
    return MaxPool(
        *parse_window("max_pool", x, kernel, stride, padding, dilation, ceil, last), _indices("max_pool", indices)
    )


def _indices(name: str, return_indices: Any) -> Literal["int64"] | None:
    return "int64" if arguments.flag(name, "return_indices", return_indices) else None
