"""Depthwise convolution."""

from numpy.typing import ArrayLike

from stridewise.core.node import Value
from stridewise.dialects.systemds._layer import (
    Layer,
    counts,
    forward_and_backward,
    he_normal,
    images,
    parse_window,
    unflatten,
)
from stridewise.ops.window.conv import Conv

__all__ = ["backward", "forward", "init"]


def _layer(
    name: str,
    X: ArrayLike,
    W: ArrayLike,
    b: ArrayLike,
    Hin: int,
    Win: int,
    M: int,
    Hf: int,
    Wf: int,
    strideh: int,
    stridew: int,
    padh: int,
    padw: int,
) -> Layer:
    """Correlate channel c with the M kernels in row c of W, giving channels c * M + m. b is (C * M, 1)."""
    window = parse_window(name, Hf, Wf, strideh, stridew, padh, padw)
    w = unflatten(name, "W", W, None, (*counts(name, M=M), *window.kernel))
    channels, filters = w.shape[0], w.shape[0] * w.shape[1]
    x, bias = images(name, X, channels, Hin, Win), unflatten(name, "b", b, filters, ())
    return Layer(Conv(window, channels), (x, w.reshape(filters, 1, *window.kernel), bias), channels)


forward, backward = forward_and_backward(_layer)


def init(C: int, M: int, Hf: int, Wf: int) -> tuple[Value, Value]:
    """W, b."""
    C, M, Hf, Wf = counts("conv2d_depthwise.init", C=C, M=M, Hf=Hf, Wf=Wf)
    return he_normal("conv2d_depthwise.init", (C, M * Hf * Wf), Hf * Wf, C * M)
