"""Convolutions, deconvolutions and their gradients, in every data format and weight format."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import Shape, Size, differ
from stridewise.core.node import Value
from stridewise.core.spec import join_shape, split_shape
from stridewise.core.window import Window
from stridewise.dialects import weights, windows
from stridewise.dialects._shared import check_shape, gradients, of_rank, transposed_size
from stridewise.dialects.nd4j._request import Request, geometry, integer_at, named, planned
from stridewise.ops.window.conv import Conv, ConvTranspose

# These take no kernel size from the weights.
STATED_KERNEL = ("sconv2d", "sconv2d_bp", "conv2d_bp", "conv2d_input_bp")

ONE_CELL = Window.parse("pointwise", 2, 1)


class Layer(NamedTuple):
    """A core op, and the ways from the weights' `order` to the core's and back."""

    name: str
    op: Conv | ConvTranspose
    order: str
    to_core: Callable[[Value, str], Value] = weights.to_core
    from_core: Callable[[Value, str], Value] = weights.from_core

    def forward(self, x: Value, w: Value, *bias: Value, out: Array | None = None) -> Value:
        return self.op(x, self.to_core(w, self.order), *(bias and [self._flat(bias[0])]), out=out)

    def backward(self, g: Value, x: Value, w: Value, *bias: Value) -> list[Value]:
        dx, dw, *db = gradients(self.name, self.op, g, x, self.to_core(w, self.order), *map(self._flat, bias))
        return [dx, self.from_core(dw, self.order), *(gradient.reshape(bias[0].shape) for gradient in db)]

    def _flat(self, bias: Value) -> Value:
        if bias.ndim > 2:
            raise ValueError(f"{self.name}: the bias has shape {bias.shape}, but may have at most 2 axes")
        return bias if bias.ndim == 1 else bias.reshape(bias.size)


def _plain(request: Request, rank: int, x: Value, w: Value) -> Layer:
    last, order, (_, channels, *kernel) = _read_weights(request, 4 * rank + 1, w)
    _check_channels(request, x, last, channels, order)
    return Layer(request.name, _conv(request.name, tuple(kernel), 1, last, request.iargs), order)


def _transposed(request: Request, rank: int, x: Value, w: Value) -> Layer:
    last, order, (channels, _, *kernel) = _read_weights(request, 4 * rank + 1, w)
    _check_channels(request, x, last, channels, order)
    window = _window(request.name, request.iargs, tuple(kernel), True)
    size = transposed_size(request.name, window, split_shape(x.shape, last)[2])
    return Layer(request.name, ConvTranspose(window, size, 1, last), order)


def _depthwise(request: Request, rank: int, x: Value, w: Value) -> Layer:
    last, order, (multiplier, channels, *kernel) = _read_weights(request, 4 * rank + 1, w)
    _check_channels(request, x, last, channels, order)
    groups = arguments.integer(request.name, "the number of channels", channels)
    op = _conv(request.name, tuple(kernel), groups, last, request.iargs)
    from_core = functools.partial(weights.depthwise_from_core, multiplier=multiplier)
    return Layer(request.name, op, order, weights.depthwise_to_core, from_core)


def _pointwise(request: Request, formats_at: int, x: Value, w: Value) -> Layer:
    last, order, shape = _read_weights(request, formats_at, of_rank(request.name, "the pointwise weights", w, 4))
    _check_channels(request, x, last, shape[1], order)
    check_shape(request.name, f"the pointwise kernel, read as {order},", shape[2:], (1, 1))
    return Layer(request.name, Conv(ONE_CELL, 1, last), order)


def _read_weights(request: Request, formats_at: int, w: Value) -> tuple[bool, str, Shape]:
    """Whether channels are last, the weights' order, and their shape in the core's order."""
    last, order = _formats(request.name, request.iargs, formats_at)
    return last, order, tuple(w.shape[axis] for axis in weights.axes_to_core(order, w.ndim) or range(w.ndim))


def _enrol(name: str, rank: int, build: Callable[[Request, int, Value, Value], Layer]) -> None:
    @planned(name)
    def forward(request: Request) -> Callable[..., Value]:
        return build(request, rank, *request.take("x", "w", ndim=rank + 2)).forward

    @named(f"{name}_bp")
    def backward(request: Request) -> list[Value]:
        request.take("x", "w", "g")
        x, w = request.take("x", "w", ndim=rank + 2)
        *bias, g = request.inputs[2:4]
        return build(request, rank, x, w).backward(g, x, w, *bias)


_enrol("conv1d", 1, _plain)
_enrol("conv2d", 2, _plain)
_enrol("conv3dnew", 3, _plain)
_enrol("deconv2d", 2, _transposed)
_enrol("deconv3d", 3, _transposed)
_enrol("depthwise_conv2d", 2, _depthwise)


@planned("pointwise_conv2d")
def _pointwise_conv2d(request: Request) -> Callable[..., Value]:
    return _pointwise(request, 0, *request.take("x", "w", ndim=4)).forward


@named("sconv2d")
def _sconv2d(request: Request) -> Value:
    x, w = request.take("x", "wDepth", ndim=4)
    mixer, bias = _mixer_and_bias(request.inputs[2:4])
    first = _depthwise(request, 2, x, w)
    if mixer is None:
        return first.forward(x, w, *bias, out=request.out)
    middle = first.forward(x, w)
    return _pointwise(request, 9, middle, mixer).forward(middle, mixer, *bias, out=request.out)


@named("sconv2d_bp")
def _sconv2d_bp(request: Request) -> list[Value]:
    x, g, w = request.take("x", "g", "wDepth", ndim=4)
    mixer, bias = _mixer_and_bias(request.inputs[3:5])
    first = _depthwise(request, 2, x, w)
    if mixer is None:
        return first.backward(g, x, w, *bias)
    middle = first.forward(x, w)
    d_middle, *rest = _pointwise(request, 9, middle, mixer).backward(g, middle, mixer, *bias)
    return [*first.backward(d_middle, x, w), *rest]


@named("conv2d_input_bp", "deconv2d_tf")
def _conv2d_input_bp(request: Request) -> Value:
    name = request.name
    _, w, g = request.take("shape", "w", "g")
    shape = request.listed(0, "shape")
    if len(shape) != 4 or min(shape) < 0:
        raise ValueError(f"{name}: shape must be the 4 sizes of the convolution's input, but is {list(shape)}")
    last, order = _formats(name, request.iargs, 9)
    w = weights.to_core(of_rank(name, "w", w, 4), order)
    window = _window(name, request.iargs, w.shape[2:], False)
    batch, channels, size = split_shape(shape, last)
    if differ(channels, w.shape[1]):
        raise ValueError(f"{name}: shape {shape} has {channels} channels, but w, read as {order}, has {w.shape[1]}")
    check_shape(name, "g", g.shape, join_shape(batch, w.shape[0], window.output(size, name), last))
    return ConvTranspose(window, size, 1, last)(g, w, out=request.out)


def _mixer_and_bias(extras: Sequence[Value]) -> tuple[Value | None, Sequence[Value]]:
    has_mixer = len(extras) == 2 or (len(extras) == 1 and extras[0].ndim == 4)
    return (extras[0], extras[1:]) if has_mixer else (None, extras)


def _check_channels(request: Request, x: Value, last: bool, channels: Size, order: str) -> None:
    if differ(given := split_shape(x.shape, last)[1], channels):
        raise ValueError(
            f"{request.name}: an input of shape {x.shape}, channels {'last' if last else 'first'}, has {given} "
            f"channels, but the weights, read as {order}, take {channels}; check the data and weight formats"
        )


@arguments.parsed_once
def _formats(op: str, iargs: Any, position: int) -> tuple[bool, str]:
    """Whether channels are last, and the weights' order."""
    weight_format = integer_at(op, iargs, position + 1, "the weight format", 0)
    if weight_format not in (0, 1, 2):
        raise ValueError(f"{op}: iargs[{position + 1}], the weight format, must be 0, 1 or 2, but is {weight_format}")
    return integer_at(op, iargs, position, "the data format", 0) != 0, f"nd4j_wf{weight_format}"


@arguments.parsed_once
def _conv(op: str, kernel: Shape, groups: int, last: bool, iargs: Any) -> Conv:
    return Conv(_window(op, iargs, kernel, False), groups, last)


@arguments.parsed_once
def _window(op: str, iargs: Any, kernel: Shape, transposed: bool) -> Window:
    rank = len(kernel)
    (stated, stride, padding, dilation), mode = geometry(op, rank, iargs)
    if any(k != actual and (k > 0 or op in STATED_KERNEL) for k, actual in zip(stated, kernel, strict=True)):
        raise ValueError(
            f"{op}: iargs state a kernel of {stated}, but the weights have {kernel}; check the weight format"
        )
    if transposed and mode:
        mode = windows.ND4J_SAME
    if rank == 3 and mode == windows.ND4J_CAUSAL:
        raise ValueError(f"{op}: padding mode 2, CAUSAL, is not offered in 3-D")
    return windows.nd4j(op, rank, kernel, stride, padding, dilation, mode)
