"""Upsampling by whole factors. Each function returns one matrix."""

from numpy.typing import ArrayLike

from stridewise.core.node import Value
from stridewise.dialects.systemds._layer import counts, flatten, images, unflatten
from stridewise.ops.window.resample import ResampleGrad, upsample

__all__ = ["backward", "forward"]


def forward(X: ArrayLike, C: int, Hin: int, Win: int, size_h: int, size_w: int) -> Value:
    """Repeat each cell `size_h` times down and `size_w` times across."""
    name = "upsample2d.forward"
    return flatten(upsample(images(name, X, C, Hin, Win), counts(name, size_h=size_h, size_w=size_w)))


def backward(dout: ArrayLike, C: int, Hin: int, Win: int, size_h: int, size_w: int) -> Value:
    """dX."""
    name = "upsample2d.backward"
    C, Hin, Win, down, across = counts(name, C=C, Hin=Hin, Win=Win, size_h=size_h, size_w=size_w)
    return flatten(ResampleGrad((2, 3), (Hin, Win))(unflatten(name, "dout", dout, None, (C, Hin * down, Win * across))))
