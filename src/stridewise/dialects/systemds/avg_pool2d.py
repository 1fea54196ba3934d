"""Average pooling."""

from numpy.typing import ArrayLike

from stridewise.dialects.systemds._layer import Layer, forward_and_backward, images, parse_window
from stridewise.ops.window.avg_pool import AvgPool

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
    """The sum of each window, divided by Hf * Wf wherever it lies."""
    window = parse_window(name, Hf, Wf, strideh, stridew, padh, padw)
    return Layer(AvgPool(window, divisor="kernel"), (images(name, X, C, Hin, Win),))


forward, backward = forward_and_backward(_layer)
