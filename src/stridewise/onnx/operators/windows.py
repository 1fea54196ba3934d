"""Convolution, pooling and the other window operators."""

from dataclasses import replace
from typing import Any

from stridewise.core import arguments
from stridewise.core.dims import Shape, known, maximum, product, shapes_differ
from stridewise.core.node import Value
from stridewise.core.window import Bins, Window
from stridewise.onnx.operators.indexing import placed
from stridewise.onnx.operators.registry import Ints, Site, Sizes, operator
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import positions_along
from stridewise.ops.array.reshape import reshape
from stridewise.ops.nn.response_norm import local_response_norm
from stridewise.ops.window.avg_pool import AvgPool
from stridewise.ops.window.columns import Col2im
from stridewise.ops.window.conv import Conv, ConvTranspose
from stridewise.ops.window.lp_pool import LpPool
from stridewise.ops.window.max_pool import MaxPool

_PADDING_WORDS = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def _window(
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Window:
    return _parse_window(kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)


@arguments.parsed_once
def _parse_window(kernel_shape: Any, strides: Any, pads: Any, dilations: Any, auto_pad: Any, ceil_mode: Any) -> Window:
    rank = len(kernel_shape)
    if pads and len(pads) != 2 * rank:
        raise ValueError(f"pads needs two entries for each of {rank} spatial axes, but is {pads}")
    padding: Any = list(zip(pads, pads[rank:], strict=False)) if pads else 0
    if arguments.choice("window", "auto_pad", auto_pad or "NOTSET", ("NOTSET", *_PADDING_WORDS)) != "NOTSET":
        padding = _PADDING_WORDS[auto_pad]
    ceil = bool(ceil_mode) and not auto_pad.startswith("SAME")
    return Window.parse("window", rank, kernel_shape, strides or 1, padding, dilations or 1, ceil)


def convolution(w: Value, group: int = 1, kernel_shape: Ints | None = None, **window: Any) -> Conv:
    if kernel_shape and shapes_differ(tuple(kernel_shape), w.shape[2:]):
        raise ValueError(f"kernel_shape is {kernel_shape}, but the weights have shape {w.shape}")
    return Conv(_window(kernel_shape or known(w.shape[2:]), **window), arguments.integer("Conv", "group", group))


@operator("Conv", w="weight", bias="weight")
def _conv(site: Site, x: Value, w: Value, bias: Value = None, **options: Any) -> Value:
    op = convolution(w, **options)
    return op(x, w) if bias is None else op(x, w, bias)


@operator("ConvTranspose", w="weight", bias="weight")
def _conv_transpose(
    site: Site,
    x: Value,
    w: Value,
    bias: Value = None,
    *,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **options: Any,
) -> Value:
    forward = convolution(w, **options)
    window, space = forward.window, x.shape[2:]
    extra = arguments.per_axis("ConvTranspose", "output_padding", output_padding or 0, window.rank, least=0)
    if output_shape or isinstance(window.padding, str):
        size: Shape = tuple(output_shape[-window.rank :]) if output_shape else window.smallest_input(space)
        whole = replace(window, padding=((0, 0),) * window.rank).smallest_input(space)
        # What the output has beyond the whole transposed convolution goes at its end.
        cut = [maximum(n + more - goal, 0) for n, more, goal in zip(whole, extra, size, strict=True)]
        halves = [(total // 2, total - total // 2) for total in cut]
        window = replace(window, padding=tuple((a, b) if window.padding == "same" else (b, a) for a, b in halves))
    else:
        size = tuple(n + more for n, more in zip(window.smallest_input(space), extra, strict=True))
    op = ConvTranspose(window.fitted(size, space), size, forward.groups)
    return op(x, w) if bias is None else op(x, w, bias)


@operator("MaxPool")
def _max_pool(site: Site, x: Value, *, storage_order: int = 0, **window: Any) -> Value:
    if site.outputs == 1:
        return MaxPool(_window(**window))(x)
    y, indices = MaxPool(_window(**window), indices="int64")(x)
    space = x.shape[2:]
    if storage_order:
        cells = [indices // product(space[axis + 1 :]) % size for axis, size in enumerate(space)]
        indices = sum(cell * product(space[:axis]) for axis, cell in enumerate(cells))
    # ONNX counts through the whole array, not within one channel.
    channels = reshape(positions_along(product(x.shape[:2]), 0, 1, x), (*x.shape[:2], *(1,) * len(space)))
    return y, indices + channels * product(space)


@operator("AveragePool")
def _average_pool(site: Site, x: Value, *, count_include_pad: int = 0, **window: Any) -> Value:
    return AvgPool(_window(**window), divisor="padded" if count_include_pad else "real")(x)


@operator("LpPool", "GlobalLpPool")
def _lp_pool(site: Site, x: Value, *, p: int = 2, **window: Any) -> Value:
    cells = _window(**window) if site.operator == "LpPool" else Bins((1,) * (x.ndim - 2))
    return LpPool(cells, p=float(arguments.integer(site.operator, "p", p)))(x)


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(site: Site, x: Value) -> Value:
    return (MaxPool if site.operator == "GlobalMaxPool" else AvgPool)(Bins((1,) * (x.ndim - 2)))(x)


@operator("MaxUnpool", output_shape="size")
def _max_unpool(site: Site, x: Value, indices: Value, output_shape: Sizes | None = None, **window: Any) -> Value:
    shape = output_shape or (*x.shape[:2], *_window(**window).smallest_input(x.shape[2:]))
    return reshape(placed(x, indices, product(shape)), shape)


@operator("Col2Im", image_shape="size", block_shape="fixed")
def _col2im(site: Site, x: Value, image_shape: Sizes, block_shape: Ints, **options: Any) -> Value:
    window, size = _window(block_shape, **options), tuple(image_shape)
    columns = reshape(x, (x.shape[0], x.shape[1] // product(window.kernel), *window.kernel, *window.output(size)))
    return cast(Col2im(window, size)(columns), x.dtype)


@operator("LRN")
def _lrn(site: Site, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    return local_response_norm(x, size, alpha=alpha, beta=beta, bias=bias)
