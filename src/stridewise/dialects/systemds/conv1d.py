"""Convolution along one axis, without a bias. Each function returns one matrix."""

from typing import Any

from numpy.typing import ArrayLike

from stridewise.core.node import Value
from stridewise.core.window import Window
from stridewise.dialects.systemds._layer import counts, flatten, parse_window, unflatten
from stridewise.ops.window.conv import Conv, ConvTranspose, ConvWeightGrad

__all__ = ["backward_data", "backward_filter", "forward"]


def forward(
    input: ArrayLike,
    filter: ArrayLike,
    pad: int,
    stride: int,
    numInput: int,
    numChannels: int,
    inputWidth: int,
    numFilters: int,
    filterSize: int,
) -> Value:
    """Correlate `input`, (N, C * W), with `filter`, (F, C * filterSize)."""
    sizes = pad, stride, numInput, numChannels, inputWidth, numFilters, filterSize
    window, _, operands = _parse("conv1d.forward", *sizes, input=input, filter=filter)
    return flatten(Conv(window)(*operands))


def backward_data(
    filter: ArrayLike,
    dout: ArrayLike,
    pad: int,
    stride: int,
    numInput: int,
    numChannels: int,
    inputWidth: int,
    numFilters: int,
    filterSize: int,
) -> Value:
    """The gradient of the input."""
    sizes = pad, stride, numInput, numChannels, inputWidth, numFilters, filterSize
    window, space, operands = _parse("conv1d.backward_data", *sizes, dout=dout, filter=filter)
    return flatten(ConvTranspose(window, space)(*operands))


def backward_filter(
    input: ArrayLike,
    dout: ArrayLike,
    pad: int,
    stride: int,
    numInput: int,
    numChannels: int,
    inputWidth: int,
    numFilters: int,
    filterSize: int,
) -> Value:
    """The gradient of the filter."""
    sizes = pad, stride, numInput, numChannels, inputWidth, numFilters, filterSize
    window, _, operands = _parse("conv1d.backward_filter", *sizes, input=input, dout=dout)
    return flatten(ConvWeightGrad(window)(*operands))


def _parse(op: str, pad: Any, stride: Any, *sizes: Any, **matrices: Any) -> tuple[Window, tuple[int, int], list[Value]]:
    """The window and the input's space, both one cell high, and the matrices in the core's shapes."""
    names = "numInput", "numChannels", "inputWidth", "numFilters", "filterSize"
    batch, channels, width, filters, taps = counts(op, **dict(zip(names, sizes, strict=True)))
    window = parse_window(op, 1, taps, 1, stride, 0, pad)
    shapes = {
        "input": (batch, channels, 1, width),
        "filter": (filters, channels, 1, taps),
        "dout": (batch, filters, *window.output((1, width), op)),
    }
    operands = [unflatten(op, name, matrix, shapes[name][0], shapes[name][1:]) for name, matrix in matrices.items()]
    return window, (1, width), operands
