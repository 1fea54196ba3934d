"""Max pooling."""

from numpy.typing import ArrayLike

from stridewise.dialects.systemds._layer import Layer, forward_and_backward, images, parse_window
from stridewise.ops.window.max_pool import MaxPool

__all__ = ["backward", "forward"]


def _layer(
    name: str,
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
) -> Layer:
    """The maximum of each window. NaN wins, and padding never does. The first maximum takes the gradient."""
    return Layer(MaxPool(parse_window(name, Hf, Wf, strideh, stridew, padh, padw)), (images(name, X, C, Hin, Win),))


forward, backward = forward_and_backward(_layer)
