"""Average pooling."""

from typing import Any

from numpy.typing import ArrayLike

from stridewise.core.node import Value
from stridewise.dialects.systemds._layer import Layer, images, parse_window
from stridewise.ops.window.avg_pool import AvgPool

__all__ = ["backward", "forward"]


def forward(
    X: ArrayLike, C: int, Hin: int, Win: int, Hf: int, Wf: int, strideh: int, stridew: int, padh: int, padw: int
) -> tuple[Value, int, int]:
    """The sum of each window, divided by Hf * Wf wherever it lies."""
    return _layer("avg_pool2d.forward", X, C, Hin, Win, Hf, Wf, strideh, stridew, padh, padw).forward()


def backward(
    dout: ArrayLike,
    Hout: int,
    Wout: int,
    X: ArrayLike,
    C: int,
    Hin: int,
    Win: int,
    Hf: int,
    Wf: int,
    strideh: int,
    stridew: int,
    padh: int,
    padw: int,
) -> Value:
    """dX."""
    return _layer("avg_pool2d.backward", X, C, Hin, Win, Hf, Wf, strideh, stridew, padh, padw).backward(
        dout, Hout, Wout
    )[0]


def _layer(name: str, X: Any, C: Any, Hin: Any, Win: Any, *geometry: Any) -> Layer:
    return Layer(name, AvgPool(parse_window(name, *geometry), divisor="kernel"), (images(name, X, C, Hin, Win),))
