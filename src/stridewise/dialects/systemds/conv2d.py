"""Convolution."""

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
    C: int,
    Hin: int,
    Win: int,
    Hf: int,
    Wf: int,
    strideh: int,
    stridew: int,
    padh: int,
    padw: int,
) -> Layer:
    """Correlate X with W of shape (F, C * Hf * Wf), and add b of shape (F, 1)."""
    x, window = images(name, X, C, Hin, Win), parse_window(name, Hf, Wf, strideh, stridew, padh, padw)
    w = unflatten(name, "W", W, None, (x.shape[1], *window.kernel))
    return Layer(Conv(window), (x, w, unflatten(name, "b", b, w.shape[0], ())))


forward, backward = forward_and_backward(_layer)


def init(F: int, C: int, Hf: int, Wf: int, seed: int = -1) -> tuple[Value, Value]:
    """W, b. A seed of -1 gives other numbers at each call."""
    F, C, Hf, Wf = counts("conv2d.init", F=F, C=C, Hf=Hf, Wf=Wf)
    return he_normal("conv2d.init", (F, C * Hf * Wf), C * Hf * Wf, F, seed)
