"""Convolution, its input gradient and its weight gradient. Each differentiates into the other two."""

import math
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Annotated, Any, TypeAlias

from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import PerAxis, SizeArgument
from stridewise.core.backend import Array
from stridewise.core.dims import Shape, Size, differ, known, shapes_differ
from stridewise.core.dtypes import float_result, is_inexact
from stridewise.core.facts import AxisMap, Reach, between
from stridewise.core.messages import quoted
from stridewise.core.node import Value
from stridewise.core.op import Op, register
from stridewise.core.spec import Spec, join_shape, spatial_axes, split_shape
from stridewise.core.values import as_numeric
from stridewise.core.window import Axis, PaddingArgument, Window
from stridewise.ops.array.complex_parts import by_parts, conjugate
from stridewise.ops.array.pad import pad
from stridewise.ops.math.reduce import sum_
from stridewise.ops.window.pooling import parse_sliding_window
from stridewise.ops.window.problems import ConvProblem

PADDING_MODES = ("zeros", "reflect", "symmetric", "edge", "wrap")

GroupCount: TypeAlias = Annotated[int, between(1, arguments.MAX_ARGUMENT)]


@register("conv")
class Conv(Op):
    """(x, w, [bias]) -> y"""

    window: Window
    groups: GroupCount = 1
    channels_last: bool = False

    linear_in = ((0, 2), (1, 2))

    def infer(self, x: Spec, w: Spec, *bias: Spec) -> Spec:
        _check_weights(self, x, w)
        batch, channels, space = split_shape(x.shape, self.channels_last)
        if differ(channels, w.shape[1] * self.groups):
            raise ValueError(
                f"conv: x has shape {x.shape}, so {channels} channels, but w of shape {w.shape} with "
                f"groups={self.groups} takes {w.shape[1] * self.groups}; w is (C_out, C_in / groups, *kernel)"
                + _layout_hint(self, x, w.shape[1] * self.groups)
            )
        _check_bias(self, bias, w.shape[0])
        shape = join_shape(batch, w.shape[0], self.window.output(space, self.name), self.channels_last)
        return Spec(shape, float_result(*(spec.dtype for spec in (x, w, *bias))))

    def axis_map(self, x: Spec, *weights: Spec) -> AxisMap:
        return _axis_map(self, self.window.reach(split_shape(x.shape, self.channels_last)[2]), weights, 0)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value, w: Value, *bias: Value) -> list[Value | None]:
        return [
            _input_grad(self, x)(dy, w) if wanted[0] else None,
            ConvWeightGrad(self.window, self.groups, self.channels_last)(x, dy) if wanted[1] else None,
            *(_bias_grad(self, dy) if wanted[2] else None for _ in bias),
        ]

    def flops(self, x: Spec, w: Spec, *bias: Spec) -> int:
        return _flops(self.infer(x, w, *bias), w)


@register("conv_transpose")
class ConvTranspose(Op):
    """(y, w, [bias]) -> x of spatial `size`: the input gradient of the convolution with this window."""

    window: Window
    size: Shape
    groups: GroupCount = 1
    channels_last: bool = False

    linear_in = ((0, 2), (1, 2))

    def infer(self, y: Spec, w: Spec, *bias: Spec) -> Spec:
        _check_weights(self, y, w)
        batch, channels, space = split_shape(y.shape, self.channels_last)
        if differ(channels, w.shape[0]):
            raise ValueError(
                f"conv_transpose: x has shape {y.shape}, so {channels} channels, but w of shape {w.shape} takes "
                f"{w.shape[0]}; w is (C_in, C_out / groups, *kernel)" + _layout_hint(self, y, w.shape[0])
            )
        if shapes_differ(reached := self.window.output(self.size, self.name), space):
            raise ValueError(
                f"conv_transpose: convolving output_size {self.size} gives {reached}, but x has spatial shape "
                f"{space}; the smallest output_size that fits is {self.window.smallest_input(space)}"
            )
        _check_bias(self, bias, w.shape[1] * self.groups)
        shape = join_shape(batch, w.shape[1] * self.groups, self.size, self.channels_last)
        return Spec(shape, float_result(*(spec.dtype for spec in (y, w, *bias))))

    def axis_map(self, y: Spec, *weights: Spec) -> AxisMap:
        return _axis_map(self, [reach.adjoint() for reach in self.window.reach(self.size)], weights, 1)

    def resized(self, shape: Shape) -> "ConvTranspose":
        return replace(self, size=split_shape(shape, self.channels_last)[2])

    def grad(self, wanted: Sequence[bool], dx: Value, x: Value, y: Value, w: Value, *bias: Value) -> list[Value | None]:
        return [
            Conv(self.window, self.groups, self.channels_last)(dx, w) if wanted[0] else None,
            ConvWeightGrad(self.window, self.groups, self.channels_last)(dx, y) if wanted[1] else None,
            *(_bias_grad(self, dx) if wanted[2] else None for _ in bias),
        ]

    def flops(self, y: Spec, w: Spec, *bias: Spec) -> int:
        return _flops(y, w)


@register("conv_weight_grad")
class ConvWeightGrad(Op):
    """(x, dy) -> dw"""

    window: Window
    groups: GroupCount = 1
    channels_last: bool = False

    linear_in = ((0,), (1,))

    def infer(self, x: Spec, dy: Spec) -> Spec:
        if dy.ndim != x.ndim:
            raise ValueError(f"conv_weight_grad: x has shape {x.shape} and dy {dy.shape}, but their ranks must agree")
        batch, channels, space = split_shape(x.shape, self.channels_last)
        filters = split_shape(dy.shape, self.channels_last)[1]
        _check_groups(self, channels, "the channels of x")
        _check_groups(self, filters, "the channels of dy")
        expected = join_shape(batch, filters, self.window.output(space, self.name), self.channels_last)
        if shapes_differ(dy.shape, expected):
            raise ValueError(
                f"conv_weight_grad: dy has shape {dy.shape}, but convolving x of shape {x.shape} gives {expected}; "
                "pass the kernel, stride, padding and dilation of the forward call"
            )
        return Spec((filters, channels // self.groups, *self.window.kernel), float_result(x.dtype, dy.dtype))

    def axis_map(self, x: Spec, dy: Spec) -> AxisMap:
        """Without groups, the channels of dy and of x are the first two axes of the result."""
        filters, channels = (0, 1) if self.groups == 1 else (None, None)
        space: Any = (None,) * self.window.rank
        x_axes, dy_axes = ((None, *space, a) if self.channels_last else (None, a, *space) for a in (channels, filters))
        return AxisMap((x_axes, dy_axes), ((filters, channels, *space),))

    def grad(self, wanted: Sequence[bool], ddw: Value, dw: Value, x: Value, dy: Value) -> list[Value | None]:
        return [
            _input_grad(self, x)(dy, ddw) if wanted[0] else None,
            Conv(self.window, self.groups, self.channels_last)(x, ddw) if wanted[1] else None,
        ]

    def flops(self, x: Spec, dy: Spec) -> int:
        return _flops(dy, self.infer(x, dy))


ConvOp = Conv | ConvTranspose | ConvWeightGrad


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    channels_last: bool = False,
    out: Array | None = None,
) -> Value:
    """Convolve `x` with the weights `w`, and add `bias`. As in neural networks, the kernel is not flipped.

    `x` has the shape (N, C, *space), or (N, *space, C) with `channels_last`. `w` has the shape (C_out, C_in /
    groups, *kernel). `stride` and `dilation` are an int, or one for each spatial axis. `padding` is an int, an int
    or a (before, after) pair for each axis, or one of "valid", "same", "same_lower", "causal" and "full". `out` is
    an array to write the result into.
    """
    image, weights = as_numeric("conv", "x", x), as_numeric("conv", "w", w)
    op = parse_conv("conv", image.shape, weights.shape, stride, padding, dilation, groups, channels_last)
    if padding_mode != "zeros":
        op, image = _pad_first(op, image, arguments.choice("conv", "padding_mode", padding_mode, PADDING_MODES))
    if bias is None:
        return by_parts(op, image, weights, out=out)
    return by_parts(op, image, weights, as_numeric("conv", "bias", bias), out=out)


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    output_padding: PerAxis = 0,
    output_size: SizeArgument | None = None,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: Array | None = None,
) -> Value:
    """Compute the transposed convolution, which is the gradient of `conv` for its input.

    `w` has the shape (C_in, C_out / groups, *kernel). With a stride above 1, several sizes of result are possible:
    choose one with `output_size`, or add `output_padding` to the smallest.
    """
    image, weights = as_numeric("conv_transpose", "x", x), as_numeric("conv_transpose", "w", w)
    op = _parse_transpose(
        image.shape, weights.shape, stride, padding, dilation, groups, channels_last, output_padding, output_size
    )
    return by_parts(
        op, image, weights, *(() if bias is None else [as_numeric("conv_transpose", "bias", bias)]), out=out
    )


def conv_weight_grad(
    x: ArrayLike,
    dy: ArrayLike,
    kernel: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    out: Array | None = None,
) -> Value:
    """The gradient of `conv` for its weights, given its input `x` and the gradient `dy` of its result."""
    name = "conv_weight_grad"
    image, gradient = as_numeric(name, "x", x), as_numeric(name, "dy", dy)
    taps = arguments.per_axis(name, "kernel", kernel, arguments.spatial_rank(name, "x", image.shape))
    forward = parse_conv(name, image.shape, (1, 1, *taps), stride, padding, dilation, groups, channels_last)
    op = ConvWeightGrad(forward.window, forward.groups, forward.channels_last)
    return by_parts(op, conjugate(image), gradient, out=out)


def separable_conv(
    x: ArrayLike,
    depthwise: ArrayLike,
    pointwise: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    channels_last: bool = False,
    out: Array | None = None,
) -> Value:
    """Convolve each channel with its own filters, then mix the channels with a 1x1 convolution.

    With M filters for each of C channels, `depthwise` has the shape (C * M, 1, *kernel), and `pointwise` the shape
    (C_out, C * M, 1, ...).
    """
    name = "separable_conv"
    image = as_numeric(name, "x", x)
    filters, mixer = as_numeric(name, "depthwise", depthwise), as_numeric(name, "pointwise", pointwise)
    biases = [] if bias is None else [as_numeric(name, "bias", bias)]
    spread = parse_conv(name, image.shape, filters.shape, stride, padding, dilation, 1, channels_last)
    channels = int(split_shape(image.shape, spread.channels_last)[1])
    if filters.shape[1] != 1 or channels == 0 or filters.shape[0] % channels:
        raise ValueError(
            f"{name}: depthwise has shape {filters.shape}, but for the {channels} channels of x it must be "
            f"({channels} * multiplier, 1, *kernel)"
        )
    ones = (1,) * spread.window.rank
    if mixer.shape[1:] != (filters.shape[0], *ones):
        raise ValueError(
            f"{name}: pointwise has shape {mixer.shape}, but after depthwise of shape {filters.shape} it must be "
            f"(C_out, {', '.join(map(str, (filters.shape[0], *ones)))})"
        )
    # The first stage computes in the type of the whole, so that integer or narrow inputs lose nothing.
    dtype = float_result(*(value.dtype for value in (image, filters, mixer, *biases)))
    is_narrow = float_result(image.dtype, filters.dtype) != dtype
    middle = by_parts(replace(spread, groups=channels), image, filters.astype(dtype) if is_narrow else filters)
    return by_parts(Conv(Window.parse(name, len(ones), 1), 1, spread.channels_last), middle, mixer, *biases, out=out)


@arguments.parsed_once
def parse_conv(name: str, x: Shape, w: Shape, stride: Any, padding: Any, dilation: Any, groups: Any, last: Any) -> Conv:
    rank = arguments.spatial_rank(name, "x", x)
    if len(w) != len(x):
        raise ValueError(
            f"{name}: x has shape {x} and the weights {w}, but their ranks must agree: "
            "weights have two channel axes, then one axis per spatial axis of x"
        )
    window = parse_sliding_window(name, rank, w[2:], stride, padding, dilation)
    return Conv(window, arguments.integer(name, "groups", groups), arguments.flag(name, "channels_last", last))


@arguments.parsed_once
def _parse_transpose(
    x: Shape, w: Shape, stride: Any, padding: Any, dilation: Any, groups: Any, last: Any, extra: Any, size: Any
) -> ConvTranspose:
    name = "conv_transpose"
    forward = parse_conv(name, x, w, stride, padding, dilation, groups, last)
    window, space = forward.window, split_shape(x, forward.channels_last)[2]
    extra = arguments.per_axis(name, "output_padding", extra, window.rank, least=0)
    by_stride = isinstance(padding, str) and padding in ("same", "same_lower", "causal")
    if any(extra) and (by_stride or size is not None):
        fixed_by = f"padding={quoted(padding)}" if size is None else "output_size"
        raise ValueError(f"{name}: {fixed_by} fixes the result's size, so output_padding must be 0, not {extra}")
    check_output_padding(name, window, extra)
    if size is not None:
        size = arguments.sizes(name, "output_size", size, window.rank)
    elif by_stride:
        size = tuple(n * step for n, step in zip(space, window.stride, strict=True))
    else:
        size = tuple(n + cells for n, cells in zip(window.smallest_input(space), extra, strict=True))
    if any(isinstance(n, int) and n < 1 for n in size):
        raise ValueError(
            f"{name}: x of shape {x} with padding {quoted(padding)} gives spatial shape {size}; use less padding"
        )
    if any(cells >= step for cells, step in zip(extra, window.stride, strict=True)):
        window = window.fitted(size, space)  # The extra cells would hold more windows than x has.
    return ConvTranspose(window, size, forward.groups, forward.channels_last)


def check_output_padding(op: str, window: Window, extra: tuple[int, ...]) -> None:
    if any(cells >= max(steps) for cells, *steps in zip(extra, window.stride, window.dilation, strict=True)):
        raise ValueError(
            f"{op}: output_padding {extra} must be below the stride {window.stride} or the dilation "
            f"{window.dilation} on every axis"
        )


def _pad_first(op: Conv, x: Value, mode: Any) -> tuple[Conv, Value]:
    """Move the padding out of the convolution and into its input."""
    pads = op.window.pads(split_shape(x.shape, op.channels_last)[2])
    widths: Any = ((0, 0), *pads, (0, 0)) if op.channels_last else ((0, 0), (0, 0), *pads)
    return replace(op, window=replace(op.window, padding=((0, 0),) * len(pads))), pad(x, widths, mode)


def _axis_map(op: ConvOp, reach: list[Reach], weights: Sequence[Spec], filter_axis: int) -> AxisMap:
    """Without groups, the result's channels line up with the bias, and with the `filter_axis` of the weights."""
    ndim = op.window.rank + 2
    space, filters = spatial_axes(ndim, op.channels_last), -1 if op.groups == 1 else None
    x, y = ((0, *space, label) if op.channels_last else (0, label, *space) for label in (None, filters))
    w = tuple(filters if axis == filter_axis else None for axis in range(ndim))
    return AxisMap((x, w, *[(filters,) for _ in weights[1:]]), (y,), dict(zip(space, reach, strict=True)))


def _check_weights(op: ConvOp, x: Spec, w: Spec) -> None:
    if x.ndim != op.window.rank + 2 or shapes_differ(w.shape[2:], op.window.kernel):
        raise ValueError(
            f"{op.name}: x of shape {x.shape} and w of shape {w.shape} do not fit kernel {op.window.kernel}"
        )
    _check_groups(op, w.shape[0], f"the first axis of w, {w.shape}")


def _check_groups(op: ConvOp, channels: Size, what: str) -> None:
    if differ(channels % op.groups, 0):
        raise ValueError(f"{op.name}: groups={op.groups} must divide {what}, which is {channels}")


def _check_bias(op: ConvOp, bias: Sequence[Spec], channels: Size) -> None:
    if bias and shapes_differ(bias[0].shape, (channels,)):
        raise ValueError(
            f"{op.name}: bias has shape {bias[0].shape}, but needs one value per output channel: ({channels},)"
        )


def _layout_hint(op: ConvOp, x: Spec, channels: Size) -> str:
    fits = split_shape(x.shape, not op.channels_last)[1] == channels
    return f". Did you mean channels_last={not op.channels_last}?" if fits else ""


def only_bias(xp: ModuleType, op: ConvOp, result: Spec, _a: Array, _b: Array, bias: Array | None = None) -> Array:
    """The result where an image is empty, so that there is nothing to sum."""
    filled = xp.zeros(result.shape, result.dtype)
    if bias is not None and filled.size:
        filled[...] = bias if op.channels_last else bias.reshape(-1, *(1,) * op.window.rank)
    return filled


def conv_problem(op: ConvOp, a: Spec, b: Spec, result: Spec) -> ConvProblem:
    """From the op's first two inputs and its result. Sizes that are unknown stay so."""
    x, w, y = {Conv: (a, b, result), ConvTranspose: (result, b, a), ConvWeightGrad: (a, result, b)}[type(op)]
    (batch, _, size), (_, _, out) = split_shape(x.shape, op.channels_last), split_shape(y.shape, op.channels_last)
    window = op.window
    columns: Any = zip(size, out, window.kernel, window.stride, window.dilation, window.pads(size), strict=True)
    sizes: Any = batch, op.groups, w.shape[1], w.shape[0] // op.groups
    axes = tuple([Axis(*row, *pads) for *row, pads in columns])
    of_integers = not (is_inexact(a.dtype) or is_inexact(b.dtype))
    return ConvProblem._make((*sizes, axes, op.channels_last, result.dtype, of_integers))


def _input_grad(op: ConvOp, x: Value) -> ConvTranspose:
    return ConvTranspose(op.window, split_shape(x.shape, op.channels_last)[2], op.groups, op.channels_last)


def _bias_grad(op: ConvOp, dy: Value) -> Value:
    return sum_(dy, (0, *spatial_axes(dy.ndim, op.channels_last)))


def _flops(y: Spec, w: Spec) -> int:
    return 2 * math.prod(known(y.shape)) * math.prod(known(w.shape[1:]))
