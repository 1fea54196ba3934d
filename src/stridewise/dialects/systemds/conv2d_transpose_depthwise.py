"""Depthwise transposed convolution."""

from typing import Any

from numpy.typing import ArrayLike

from stridewise.core.dims import Shape
from stridewise.core.node import Value
from stridewise.core.window import Window
from stridewise.dialects.systemds._layer import Layer, counts, he_normal, images, padded_size, parse_window, unflatten
from stridewise.ops.window.conv import ConvTranspose

__all__ = ["backward", "forward", "init"]


def forward(
    X: ArrayLike,
    W: ArrayLike,
    b: ArrayLike,
    C: int,
    Hin: int,
    Win: int,
    M: int,
    Hf: int,
    Wf: int,
    strideh: int,
    stridew: int,
    padh: int,
    padw: int,
    out_padh: int,
    out_padw: int,
) -> tuple[Value, int, int]:
    """Each run of M channels gives one, through a row of W, which is (C / M, M * Hf * Wf). b is (C / M, 1)."""
    name = "conv2d_transpose_depthwise.forward"
    x, window = images(name, X, C, Hin, Win), parse_window(name, Hf, Wf, strideh, stridew, padh, padw)
    return _layer(name, x, W, b, M, window, padded_size(name, window, x.shape[2:], out_padh, out_padw)).forward()


def backward(
    dout: ArrayLike,
    Hout: int,
    Wout: int,
    X: ArrayLike,
    W: ArrayLike,
    b: ArrayLike,
    C: int,
    Hin: int,
    Win: int,
    M: int,
    Hf: int,
    Wf: int,
    strideh: int,
    stridew: int,
    padh: int,
    padw: int,
) -> tuple[Value, ...]:
    """dX, dW, db."""
    name = "conv2d_transpose_depthwise.backward"
    x, window = images(name, X, C, Hin, Win), parse_window(name, Hf, Wf, strideh, stridew, padh, padw)
    return _layer(name, x, W, b, M, window, counts(name, Hout=Hout, Wout=Wout)).backward(name, dout, Hout, Wout)


def init(C: int, M: int, Hf: int, Wf: int) -> tuple[Value, Value]:
    """W, b."""
    name = "conv2d_transpose_depthwise.init"
    C, M, Hf, Wf = counts(name, C=C, M=M, Hf=Hf, Wf=Wf)
    filters = _filters(name, C, M)
    return he_normal(name, (filters, M * Hf * Wf), M * Hf * Wf, filters)


def _filters(name: str, C: int, M: int) -> int:
    if C % M:
        raise ValueError(f"{name}: M is {M}, but must divide C, {C}")
    return C // M


def _layer(name: str, x: Value, W: Any, b: Any, M: Any, window: Window, size: Shape) -> Layer:
    (depth,), channels = counts(name, M=M), x.shape[1]
    filters = _filters(name, channels, depth)
    w = unflatten(name, "W", W, filters, (depth, *window.kernel)).reshape(channels, 1, *window.kernel)
    return Layer(ConvTranspose(window, size, filters), (x, w, unflatten(name, "b", b, filters, ())), filters)
