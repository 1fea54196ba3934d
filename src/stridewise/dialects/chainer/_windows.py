"""Convolution and pooling."""

import operator
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import PerAxis, SizeArgument
from stridewise.core.dims import Shape, product, shapes_differ
from stridewise.core.dtypes import INT64
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.values import as_value
from stridewise.core.window import Window
from stridewise.dialects import windows
from stridewise.dialects._shared import at_ranks, check_near, check_shape, of_rank, optional, transposed_size
from stridewise.dialects.weights import depthwise_to_core
from stridewise.ops.array.casts import cast as converted
from stridewise.ops.array.creation import positions
from stridewise.ops.nn.response_norm import LocalResponseNorm
from stridewise.ops.window.avg_pool import AvgPool, AvgPoolGrad
from stridewise.ops.window.columns import Col2im, Im2col
from stridewise.ops.window.conv import Conv, ConvTranspose
from stridewise.ops.window.max_indices import TapIndices
from stridewise.ops.window.max_pool import MaxPool
from stridewise.ops.window.unpool import Unpool


def _max_pooling(
    name: str,
    rank: int | None,
    x: ArrayLike,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    cover_all: bool = True,
    return_indices: bool = False,
    *,
    use_cudnn: Any = None,
) -> Value:
    """The maximum of each window, and with `return_indices` its flat position in that window. Padding holds -inf."""
    image = _image(name, rank, x)
    op = _parse_max_pooling(name, image.ndim - 2, ksize, stride, pad, cover_all)
    if not arguments.flag(name, "return_indices", return_indices):
        return op(image)
    y, cells = replace(op, indices="compact")(image)
    return y, TapIndices(cast(Window, op.window), image.shape[2:])(cells, y)


def _average_pooling(
    name: str,
    rank: int | None,
    x: ArrayLike,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    pad_value: int | None = 0,
    *,
    use_cudnn: Any = None,
) -> Value:
    """The mean of each window, with zeros for padding, or with `pad_value=None` of its real cells."""
    image = _image(name, rank, x)
    return _parse_average_pooling(name, image.ndim - 2, ksize, stride, pad, pad_value)(image)


def average_pooling_2d(
    x: ArrayLike, ksize: PerAxis, stride: PerAxis | None = None, pad: PerAxis = 0, *, use_cudnn: Any = None
) -> Value:
    """The mean of each window, with zeros for padding."""
    return _average_pooling("average_pooling_2d", 2, x, ksize, stride, pad)


def _convolution(
    name: str,
    rank: int | None,
    x: ArrayLike,
    W: ArrayLike,
    b: ArrayLike | None = None,
    stride: PerAxis = 1,
    pad: PerAxis = 0,
    cover_all: bool = False,
    dilate: PerAxis = 1,
    groups: int = 1,
    *,
    use_cudnn: Any = None,
) -> Value:
    """Correlate `x` with `W` of shape (C_out, C_in / groups, *kernel)."""
    image = _image(name, rank, x)
    w = of_rank(name, "W", W, image.ndim)
    return _parse_convolution(name, w.shape[2:], stride, pad, dilate, cover_all, groups)(
        image, w, *optional(name, "b", b)
    )


def _deconvolution(
    name: str,
    rank: int | None,
    x: ArrayLike,
    W: ArrayLike,
    b: ArrayLike | None = None,
    stride: PerAxis = 1,
    pad: PerAxis = 0,
    outsize: SizeArgument | None = None,
    dilate: PerAxis = 1,
    groups: int = 1,
    *,
    use_cudnn: Any = None,
) -> Value:
    """The input gradient of a convolution, with `W` of shape (C_in, C_out / groups, *kernel).

    `outsize` cuts or extends the end of each axis, by less than the stride.
    """
    image = _image(name, rank, x)
    w = of_rank(name, "W", W, image.ndim)
    op = _parse_deconvolution(name, image.shape[2:], w.shape[2:], stride, pad, dilate, groups, outsize)
    return op(image, w, *optional(name, "b", b))


def _unpooling(
    name: str,
    rank: int | None,
    x: ArrayLike,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    outsize: SizeArgument | None = None,
    cover_all: bool = True,
) -> Value:
    """Add each value to every cell of its window."""
    image = _image(name, rank, x)
    return _parse_unpooling(name, image.shape[2:], ksize, stride, pad, outsize, cover_all)(image)


_RANKS = (1, 2, 3, None)

max_pooling_1d, max_pooling_2d, max_pooling_3d, max_pooling_nd = at_ranks(_max_pooling, _RANKS, "_{}d")
average_pooling_1d, average_pooling_3d, average_pooling_nd = at_ranks(_average_pooling, (1, 3, None), "_{}d")
convolution_1d, convolution_2d, convolution_3d, convolution_nd = at_ranks(_convolution, _RANKS, "_{}d")
deconvolution_1d, deconvolution_2d, deconvolution_3d, deconvolution_nd = at_ranks(_deconvolution, _RANKS, "_{}d")
unpooling_1d, unpooling_2d, unpooling_3d, unpooling_nd = at_ranks(_unpooling, _RANKS, "_{}d")


def dilated_convolution_2d(
    x: ArrayLike,
    W: ArrayLike,
    b: ArrayLike | None = None,
    stride: PerAxis = 1,
    pad: PerAxis = 0,
    dilate: PerAxis = 1,
    cover_all: bool = False,
    *,
    use_cudnn: Any = None,
) -> Value:
    """`convolution_2d`, with `dilate` before `cover_all`."""
    return _convolution("dilated_convolution_2d", 2, x, W, b, stride, pad, cover_all, dilate)


def depthwise_convolution_2d(
    x: ArrayLike, W: ArrayLike, b: ArrayLike | None = None, stride: PerAxis = 1, pad: PerAxis = 0
) -> Value:
    """Correlate each channel with its own kernels in `W`, (M, C, kh, kw), giving channels c * M + m."""
    name = "depthwise_convolution_2d"
    image, w = _image(name, 2, x), of_rank(name, "W", W, 4)
    check_shape(name, "W", w.shape, (w.shape[0], image.shape[1], *w.shape[2:]))
    return _convolution(name, 2, image, depthwise_to_core(w, "chainer"), b, stride, pad, groups=w.shape[1])


def upsampling_2d(
    x: ArrayLike,
    indexes: ArrayLike,
    ksize: PerAxis,
    stride: PerAxis | None = None,
    pad: PerAxis = 0,
    outsize: SizeArgument | None = None,
    cover_all: bool = True,
) -> Value:
    """Add each value to one cell of its window, whose flat position `max_pooling_2d` has given."""
    name = "upsampling_2d"
    image, taps = _image(name, 2, x), as_value(name, "indexes", indexes)
    check_shape(name, "indexes", taps.shape, image.shape)
    spread = _parse_unpooling(name, image.shape[2:], ksize, stride, pad, outsize, cover_all)
    window, (height, width) = cast(Window, spread.window), spread.size
    if taps.dtype.kind not in "iu":
        raise TypeError(f"{name}: indexes must be integers, but has dtype {taps.dtype}")
    if not isinstance(taps, Node) and taps.size and not 0 <= taps.min() <= taps.max() < product(window.kernel):
        raise ValueError(f"{name}: indexes go from {taps.min()} to {taps.max()}, outside a window of {window.kernel}")
    (down, across), ((top, _), (left, _)), taps = window.stride, window.pads(spread.size), converted(taps, INT64)
    rows = positions(image.shape[2], image)[:, None] * down - top + taps // window.kernel[1]
    columns = positions(image.shape[3], image) * across - left + taps % window.kernel[1]
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return Unpool(spread.size, repeats="add")(image, np.where(is_inside, rows * width + columns, -1))


def im2col(
    x: ArrayLike, ksize: PerAxis, stride: PerAxis = 1, pad: PerAxis = 0, cover_all: bool = False, dilate: PerAxis = 1
) -> Value:
    """Every window of an image, as (N, C * kh * kw, oh, ow)."""
    columns = Im2col(windows.chainer("im2col", 2, ksize, stride, pad, dilate, cover_all))(_image("im2col", 2, x))
    return columns.reshape(columns.shape[0], product(columns.shape[1:4]), *columns.shape[4:])


def col2im(col: ArrayLike, sy: int, sx: int, ph: int, pw: int, h: int, w: int, dy: int = 1, dx: int = 1) -> Value:
    """Add windows (N, C, kh, kw, oh, ow) into an image (N, C, h, w), as `chainer.utils.conv.col2im_cpu` does."""
    columns = of_rank("col2im", "col", col, 6)
    window = windows.chainer("col2im", 2, columns.shape[2:4], (sy, sx), (ph, pw), (dy, dx), cover_all=True)
    size, out = arguments.sizes("col2im", "h, w", (h, w), 2), columns.shape[4:]
    most = window.output(size, "col2im")
    if any(isinstance(spare, int) and spare < 0 for spare in map(operator.sub, most, out)):
        raise ValueError(f"col2im: col has shape {columns.shape}, but an image of {size} holds at most {most} windows")
    return Col2im(window.fitted(size, out), size)(columns)


def local_response_normalization(
    x: ArrayLike, n: int = 5, k: float = 2, alpha: float = 1e-4, beta: float = 0.75
) -> Value:
    """x / (k + alpha * S)^beta, where S sums the squares of the channels up to n // 2 away."""
    name = "local_response_normalization"
    image, radius = as_value(name, "x", x), arguments.integer(name, "n", n, least=0) // 2
    if image.ndim < 2:
        raise ValueError(f"{name}: x has shape {image.shape}, but needs a batch axis and a channel axis")
    scale, power, bias = (arguments.real(name, *pair) for pair in (("alpha", alpha), ("beta", beta), ("k", k)))
    return LocalResponseNorm(radius, radius, scale, power, bias)(image)


def _image(name: str, rank: int | None, x: Any) -> Value:
    image = as_value(name, "x", x) if rank is None else of_rank(name, "x", x, rank + 2)
    arguments.spatial_rank(name, "x", image.shape)
    return image


@arguments.parsed_once
def _parse_max_pooling(name: str, rank: int, ksize: Any, stride: Any, pad: Any, cover_all: Any) -> MaxPool:
    window = windows.chainer(name, rank, ksize, stride, pad, cover_all=cover_all)
    return MaxPool(window, padding_ties=window.padding != ((0, 0),) * rank)


@arguments.parsed_once
def _parse_average_pooling(name: str, rank: int, ksize: Any, stride: Any, pad: Any, pad_value: Any) -> AvgPool:
    if pad_value is not None and pad_value != 0:
        raise ValueError(f"{name}: pad_value must be 0 or None, but is {quoted(pad_value)}")
    return AvgPool(windows.chainer(name, rank, ksize, stride, pad), divisor="real" if pad_value is None else "kernel")


@arguments.parsed_once
def _parse_convolution(
    name: str, kernel: Shape, stride: Any, pad: Any, dilate: Any, cover_all: Any, groups: Any
) -> Conv:
    steps = arguments.per_axis(name, "stride", stride, len(kernel))
    window = windows.chainer(name, len(kernel), kernel, steps, pad, dilate, cover_all)
    return Conv(window, arguments.integer(name, "groups", groups))


@arguments.parsed_once
def _parse_deconvolution(
    name: str, space: Shape, kernel: Shape, stride: Any, pad: Any, dilate: Any, groups: Any, outsize: Any
) -> ConvTranspose:
    forward = _parse_convolution(name, kernel, stride, pad, dilate, False, groups)
    if outsize is None:
        size = transposed_size(name, forward.window, space)
    else:
        size = arguments.sizes(name, "outsize", outsize, len(space))
        check_near(name, "outsize", size, forward.window, space)
    return ConvTranspose(forward.window.fitted(size, space), size, forward.groups)


@arguments.parsed_once
def _parse_unpooling(
    name: str, space: Shape, ksize: Any, stride: Any, pad: Any, outsize: Any, cover_all: Any
) -> AvgPoolGrad:
    window = windows.chainer(name, len(space), ksize, stride, pad, cover_all=cover_all)
    if outsize is None:
        size = transposed_size(name, window, space, [1 - step if cover_all else 0 for step in window.stride])
    else:
        size = arguments.sizes(name, "outsize", outsize, len(space))
        if shapes_differ(pooled := window.output(size, name), space):
            raise ValueError(f"{name}: pooling outsize {size} gives {pooled}, but x has spatial shape {space}")
    return AvgPoolGrad(window, size, divisor=1.0)
