"""Convolution."""

from typing import Any

from numpy.typing import ArrayLike

from stridewise.core.node import Value
from stridewise.dialects.systemds._layer import Layer, images, parse_window, unflatten
from stridewise.ops.window.conv import Conv

__all__ = ["backward", "forward"]


def forward(
    X: ArrayLike,
    W: ArrayLike,
    b: ArrayLike,
    C: int,
    Hin: int,
    Win: int,
    Hf: int,
    Wf: int,
    strideh: int,
    stridew: int,
    padh: int,
    padw: int,
) -> tuple[Value, int, int]:
    """Correlate X with W of shape (F, C * Hf * Wf), and add b of shape (F, 1)."""
    return _layer("conv2d.forward", X, W, b, C, Hin, Win, Hf, Wf, strideh, stridew, padh, padw).forward()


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
    Hf: int,
    Wf: int,
    strideh: int,
    stridew: int,
    padh: int,
    padw: int,
) -> tuple[Value, ...]:
    """dX, dW, db."""
    return _layer("conv2d.backward", X, W, b, C, Hin, Win, Hf, Wf, strideh, stridew, padh, padw).backward(
        dout, Hout, Wout
    )


def _layer(name: str, X: Any, W: Any, b: Any, C: Any, Hin: Any, Win: Any, *geometry: Any) -> Layer:
    x, window = images(name, X, C, Hin, Win), parse_window(name, *geometry)
    w = unflatten(name, "W", W, None, (x.shape[1], *window.kernel))
    return Layer(name, Conv(window), (x, w, unflatten(name, "b", b, w.shape[0], ())))
