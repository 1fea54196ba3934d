"""Convolution and pooling."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import PerAxis
from stridewise.core.dims import Shape, Size, differ, product
from stridewise.core.messages import quoted
from stridewise.core.node import Value
from stridewise.core.spec import join_shape, split_shape
from stridewise.core.values import as_value
from stridewise.core.window import PaddingArgument, Window
from stridewise.dialects import windows
from stridewise.dialects._shared import check_shape, of_rank
from stridewise.dialects.weights import depthwise_to_core, to_core
from stridewise.ops.nn.response_norm import LocalResponseNorm
from stridewise.ops.window.avg_pool import AvgPool
from stridewise.ops.window.conv import Conv, ConvTranspose
from stridewise.ops.window.max_pool import MaxPool
from stridewise.ops.window.morphology import GreyDilation, GreyErosion

# For each spatial rank: channels last, then channels first.
DATA_FORMATS = {1: ("NWC", "NCW"), 2: ("NHWC", "NCHW"), 3: ("NDHWC", "NCDHW")}


def conv1d(
    input: ArrayLike,
    filters: ArrayLike,
    stride: PerAxis,
    padding: str,
    data_format: str | None = "NWC",
    dilations: PerAxis | None = None,
    name: str | None = None,
) -> Value:
    """As `conv2d`, on one axis and without explicit padding."""
    if data_format in DATA_FORMATS[2]:  # TensorFlow takes the 2-D spellings here too.
        data_format = data_format.replace("H", "")
    return _conv("conv1d", 1, input, filters, stride, padding, data_format, dilations)


def conv2d(
    input: ArrayLike,
    filters: ArrayLike,
    strides: PerAxis,
    padding: PaddingArgument,
    data_format: str | None = "NHWC",
    dilations: PerAxis | None = None,
    name: str | None = None,
) -> Value:
    """Correlate `input` with `filters` of shape (*kernel, C_in / groups, C_out). The shapes decide the groups."""
    return _conv("conv2d", 2, input, filters, strides, padding, data_format, dilations)


def conv3d(
    input: ArrayLike,
    filters: ArrayLike,
    strides: Sequence[int],
    padding: str,
    data_format: str | None = "NDHWC",
    dilations: Sequence[int] | None = None,
    name: str | None = None,
) -> Value:
    """As `conv2d`, on three axes, without explicit padding, and with five `strides` and `dilations`."""
    _check_length("conv3d", "strides", strides, 5)
    if dilations is not None:
        _check_length("conv3d", "dilations", dilations, 5)
    return _conv("conv3d", 3, input, filters, strides, padding, data_format, dilations)


def depthwise_conv2d(
    input: ArrayLike,
    filter: ArrayLike,
    strides: Sequence[int],
    padding: PaddingArgument,
    data_format: str | None = None,
    dilations: Sequence[int] | None = None,
    name: str | None = None,
) -> Value:
    """Correlate each channel with its own kernels in `filter`, (kh, kw, C, M), giving channels c * M + m."""
    return _depthwise("depthwise_conv2d", input, filter, strides, padding, data_format, dilations)


def separable_conv2d(
    input: ArrayLike,
    depthwise_filter: ArrayLike,
    pointwise_filter: ArrayLike,
    strides: Sequence[int],
    padding: PaddingArgument,
    data_format: str | None = None,
    dilations: Sequence[int] | None = None,
    name: str | None = None,
) -> Value:
    """`depthwise_conv2d`, then a convolution with `pointwise_filter` of shape (1, 1, C * M, C_out)."""
    op = "separable_conv2d"
    spread, mixer = (
        of_rank(op, "depthwise_filter", depthwise_filter, 4),
        of_rank(op, "pointwise_filter", pointwise_filter, 4),
    )
    check_shape(op, "pointwise_filter", mixer.shape, (1, 1, product(spread.shape[2:]), mixer.shape[3]))
    middle = _depthwise(op, input, spread, strides, padding, data_format, dilations)
    return _conv(op, 2, middle, mixer, 1, "VALID", data_format, None)


def conv2d_transpose(
    input: ArrayLike,
    filters: ArrayLike,
    output_shape: Sequence[Size],
    strides: PerAxis,
    padding: PaddingArgument = "SAME",
    data_format: str | None = "NHWC",
    dilations: PerAxis | None = None,
    name: str | None = None,
) -> Value:
    """The input gradient of `conv2d` on an input of `output_shape`, with `filters` of shape (*kernel, C_out, C_in)."""
    return _transpose("conv2d_transpose", 2, input, filters, output_shape, strides, padding, data_format, dilations)


def conv3d_transpose(
    input: ArrayLike,
    filters: ArrayLike,
    output_shape: Sequence[Size],
    strides: PerAxis,
    padding: str = "SAME",
    data_format: str | None = "NDHWC",
    dilations: PerAxis | None = None,
    name: str | None = None,
) -> Value:
    """As `conv2d_transpose`, on three axes and without explicit padding."""
    return _transpose("conv3d_transpose", 3, input, filters, output_shape, strides, padding, data_format, dilations)


def max_pool(
    input: ArrayLike,
    ksize: PerAxis,
    strides: PerAxis | None,
    padding: PaddingArgument,
    data_format: str | None = None,
    name: str | None = None,
) -> Value:
    """The maximum of each window, over one to three axes."""
    x = as_value("max_pool", "input", input)
    return _parse_max_pool(x.shape, ksize, strides, padding, data_format)(x)


def avg_pool(
    input: ArrayLike,
    ksize: PerAxis,
    strides: PerAxis | None,
    padding: str,
    data_format: str | None = None,
    name: str | None = None,
) -> Value:
    """The mean of each window's real cells, over one to three axes."""
    x = as_value("avg_pool", "input", input)
    return _parse_avg_pool(x.shape, ksize, strides, padding, data_format)(x)


def dilation2d(
    input: ArrayLike,
    filters: ArrayLike,
    strides: Sequence[int],
    padding: str,
    data_format: str,
    dilations: Sequence[int],
    name: str | None = None,
) -> Value:
    """The maximum of `input` plus `filters`, (kh, kw, C), over each window. The filters are not flipped."""
    x, heights, window = _morphology("dilation2d", input, filters, strides, padding, data_format, dilations)
    return GreyDilation(window, channels_last=True)(x, heights)


def erosion2d(
    value: ArrayLike,
    filters: ArrayLike,
    strides: Sequence[int],
    padding: str,
    data_format: str,
    dilations: Sequence[int],
    name: str | None = None,
) -> Value:
    """The minimum of `value` minus the flipped `filters`, (kh, kw, C), over each window."""
    x, heights, window = _morphology("erosion2d", value, filters, strides, padding, data_format, dilations)
    return GreyErosion(window, channels_last=True)(x, heights[:, ::-1, ::-1])


def local_response_normalization(
    input: ArrayLike,
    depth_radius: int = 5,
    bias: float = 1,
    alpha: float = 1,
    beta: float = 0.5,
    name: str | None = None,
) -> Value:
    """x / (bias + alpha * S)^beta, where S sums the squares of the channels up to `depth_radius` away."""
    op = "local_response_normalization"
    radius = arguments.integer(op, "depth_radius", depth_radius, least=0)
    scale, power, offset = (arguments.real(op, *pair) for pair in (("alpha", alpha), ("beta", beta), ("bias", bias)))
    return LocalResponseNorm(radius, radius, scale, power, offset, axis=3)(of_rank(op, "input", input, 4))


def _conv(op: str, rank: int, input: Any, filters: Any, *options: Any) -> Value:
    x, w = as_value(op, "input", input), of_rank(op, "filters", filters, rank + 2)
    conv, w = _parse_conv(op, x.shape, w.shape, *options), to_core(w, "tensorflow")
    if x.ndim == rank + 2:
        return conv(x, w)
    batch, image = x.shape[: -rank - 1], x.shape[-rank - 1 :]
    y = conv(x.reshape(product(batch), *image), w)
    return y.reshape(*batch, *y.shape[1:])


def _depthwise(op: str, input: Any, filter: Any, strides: Any, padding: Any, data_format: Any, dilations: Any) -> Value:
    x, w = of_rank(op, "input", input, 4), of_rank(op, "filter", filter, 4)
    return _parse_depthwise(op, x.shape, w.shape, strides, padding, data_format, dilations)(
        x, depthwise_to_core(w, "tensorflow")
    )


def _transpose(op: str, rank: int, input: Any, filters: Any, *options: Any) -> Value:
    x, w = of_rank(op, "input", input, rank + 2), of_rank(op, "filters", filters, rank + 2)
    return _parse_transpose(op, x.shape, w.shape, *options)(x, to_core(w, "tensorflow"))


def _morphology(
    op: str, input: Any, filters: Any, strides: Any, padding: Any, data_format: Any, dilations: Any
) -> tuple[Value, Value, Window]:
    x, w = of_rank(op, "input", input, 4), of_rank(op, "filters", filters, 3)
    if data_format != "NHWC":
        raise ValueError(f"{op}: data_format must be 'NHWC', but is {quoted(data_format)}")
    _check_length(op, "strides", strides, 4)
    _check_length(op, "dilations", dilations, 4)
    check_shape(op, "filters", w.shape, (*w.shape[:2], x.shape[3]))
    return x, np.transpose(w, (2, 0, 1)), windows.tensorflow(op, 2, w.shape[:2], strides, padding, dilations)


@arguments.parsed_once
def _parse_conv(op: str, x: Shape, w: Shape, strides: Any, padding: Any, data_format: Any, dilations: Any) -> Conv:
    rank = len(w) - 2
    if len(x) < rank + 2:
        raise ValueError(f"{op}: input has shape {x}, but must have at least {rank + 2} axes")
    last = _channels_last(op, rank, data_format)
    window = windows.tensorflow(op, rank, w[:rank], strides, padding, dilations, last, explicit=rank == 2)
    return Conv(window, _groups(op, "input", x[-1 if last else -rank - 1], w), last)


@arguments.parsed_once
def _parse_depthwise(op: str, x: Shape, w: Shape, strides: Any, padding: Any, data_format: Any, dilations: Any) -> Conv:
    _check_length(op, "strides", strides, 4)
    if dilations is not None:
        _check_length(op, "dilations", dilations, 2)
    last = _channels_last(op, 2, data_format)
    check_shape(op, "filter", w, (*w[:2], split_shape(x, last)[1], w[3]))
    window = windows.tensorflow(op, 2, w[:2], strides, padding, dilations, last, explicit=True)
    return Conv(window, arguments.integer(op, "the number of channels", w[2]), last)


@arguments.parsed_once
def _parse_transpose(
    op: str, x: Shape, w: Shape, output_shape: Any, strides: Any, padding: Any, data_format: Any, dilations: Any
) -> ConvTranspose:
    rank = len(w) - 2
    last = _channels_last(op, rank, data_format)
    _check_length(op, "output_shape", output_shape, rank + 2)
    batch, channels, space = split_shape(tuple(output_shape), last)
    (channels,), size = (
        arguments.sizes(op, "output_shape", channels, 1),
        arguments.sizes(op, "output_shape", space, rank),
    )
    window = windows.tensorflow(op, rank, w[:rank], strides, padding, dilations, last, explicit=rank == 2)
    check_shape(op, "input", x, join_shape(batch, w[-1], window.output(size, op), last))
    return ConvTranspose(window, size, _groups(op, "output_shape", channels, w), last)


@arguments.parsed_once
def _parse_max_pool(x: Shape, ksize: Any, strides: Any, padding: Any, data_format: Any) -> MaxPool:
    last = _channels_last("max_pool", len(x) - 2, data_format)
    return MaxPool(windows.tensorflow_max_pool("max_pool", len(x) - 2, ksize, strides, padding, last), last)


@arguments.parsed_once
def _parse_avg_pool(x: Shape, ksize: Any, strides: Any, padding: Any, data_format: Any) -> AvgPool:
    last = _channels_last("avg_pool", len(x) - 2, data_format)
    return AvgPool(windows.tensorflow("avg_pool", len(x) - 2, ksize, strides, padding, None, last), last)


def _channels_last(op: str, rank: int, data_format: Any) -> bool:
    if rank not in DATA_FORMATS:
        raise ValueError(f"{op}: input has {rank + 2} axes, but must have 3, 4 or 5")
    return data_format is None or arguments.choice(op, "data_format", data_format, DATA_FORMATS[rank]).endswith("C")


def _groups(op: str, name: str, channels: Size, filters: Shape) -> int:
    if not isinstance(channels, int):
        return 1  # Groups cannot wait for the feed, and the op checks the channels then.
    if not channels or not filters[-2] or differ(channels % filters[-2], 0):
        raise ValueError(
            f"{op}: {name} has {channels} channels, but filters of shape {filters} need {filters[-2]}, or a multiple "
            "of that for groups; check data_format"
        )
    return int(channels // filters[-2])


def _check_length(op: str, name: str, value: Any, length: int) -> None:
    if not arguments.is_sequence(value) or len(value) != length:
        raise ValueError(f"{op}: {name} must be a list of {length} entries, but is {quoted(value)}")
