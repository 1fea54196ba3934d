"""Depthwise convolution."""

from typing import Any

from numpy.typing import ArrayLike

from stridewise.core.node import Value
from stridewise.dialects.systemds._layer import Layer, counts, images, parse_window, unflatten
from stridewise.ops.window.conv import Conv

__all__ = ["backward", "forward"]


def forward(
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
) -> tuple[Value, int, int]:
    """Correlate channel c with the M kernels in row c of W, giving channels c * M + m. b is (C * M, 1)."""
    return _layer("conv2d_depthwise.forward", X, W, b, Hin, Win, M, Hf, Wf, strideh, stridew, padh, padw).forward()


def backward(
    dout: ArrayLike,
    Hout: int,
    Wout: int,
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
) -> tuple[Value, ...]:
    """dX, dW, db."""
    dX, dW, db = _layer(
        "conv2d_depthwise.backward", X, W, b, Hin, Win, M, Hf, Wf, strideh, stridew, padh, padw
    ).backward(dout, Hout, Wout)
    return dX, dW.reshape(dW.shape[0] // M, M * dW.shape[1]), db


def _layer(name: str, X: Any, W: Any, b: Any, Hin: Any, Win: Any, M: Any, *geometry: Any) -> Layer:
    window = parse_window(name, *geometry)
    w = unflatten(name, "W", W, None, (*counts(name, M=M), *window.kernel))
    channels, filters = w.shape[0], w.shape[0] * w.shape[1]
    x = images(name, X, channels, Hin, Win)
    return Layer(
        name, Conv(window, channels), (x, w.reshape(filters, 1, *window.kernel), unflatten(name, "b", b, filters, ()))
    )
