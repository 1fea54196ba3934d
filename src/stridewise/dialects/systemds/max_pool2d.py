"""Max pooling."""

from typing import Any

from numpy.typing import ArrayLike

from stridewise.core.node import Value
from stridewise.dialects.systemds._layer import Layer, images, parse_window
from stridewise.ops.window.max_pool import MaxPool

__all__ = ["backward", "forward"]


def forward(
    X: ArrayLike, C: int, Hin: int, Win: int, Hf: int, Wf: int, strideh: int, stridew: int, padh: int, padw: int
) -> tuple[Value, int, int]:
    """The maximum of each window. NaN wins, and padding never does."""
    return _layer("max_pool2d.forward", X, C, Hin, Win, Hf, Wf, strideh, stridew, padh, padw).forward()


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
    """dX. The first maximum of a window takes its gradient."""
    return _layer("max_pool2d.backward", X, C, Hin, Win, Hf, Wf, strideh, stridew, padh, padw).backward(
        dout, Hout, Wout
    )[0]


def _layer(name: str, X: Any, C: Any, Hin: Any, Win: Any, *geometry: Any) -> Layer:
    return Layer(name, MaxPool(parse_window(name, *geometry)), (images(name, X, C, Hin, Win),))
