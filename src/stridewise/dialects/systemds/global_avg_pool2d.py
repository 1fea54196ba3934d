"""The mean of each channel."""

from typing import Any

from numpy.typing import ArrayLike

from stridewise.core.node import Value
from stridewise.dialects.systemds._layer import Layer, images, parse_window
from stridewise.ops.window.avg_pool import AvgPool

__all__ = ["backward", "forward"]


def forward(X: ArrayLike, C: int, Hin: int, Win: int) -> tuple[Value, int, int]:
    """The means, (N, C), and the sizes 1 and 1."""
    return _layer("global_avg_pool2d.forward", X, C, Hin, Win).forward()


def backward(dout: ArrayLike, X: ArrayLike, C: int, Hin: int, Win: int) -> Value:
    """dX."""
    name = "global_avg_pool2d.backward"
    return _layer(name, X, C, Hin, Win).backward(name, dout, 1, 1)


def _layer(name: str, X: Any, C: Any, Hin: Any, Win: Any) -> Layer:
    x = images(name, X, C, Hin, Win)
    return Layer(AvgPool(parse_window(name, Hin, Win, 1, 1, 0, 0)), (x,))
