"""Transposed convolution."""

from typing import Any

from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.dims import Shape, product
from stridewise.core.node import Value
from stridewise.core.window import Window
from stridewise.dialects._shared import of_rank, transposed_size
from stridewise.dialects.systemds._layer import Layer, counts, images, parse_window, unflatten
from stridewise.ops.window.conv import ConvTranspose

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
    out_padh: int,
    out_padw: int,
) -> tuple[Value, int, int]:
    """The input gradient of a convolution with W of shape (C, F * Hf * Wf), plus b of shape (F, 1)."""
    name = "conv2d_transpose.forward"
    x, window = images(name, X, C, Hin, Win), parse_window(name, Hf, Wf, strideh, stridew, padh, padw)
    return _layer(name, x, W, b, window, _size(name, window, x.shape[2:], out_padh, out_padw)).forward()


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
    name = "conv2d_transpose.backward"
    x, window = images(name, X, C, Hin, Win), parse_window(name, Hf, Wf, strideh, stridew, padh, padw)
    return _layer(name, x, W, b, window, counts(name, Hout=Hout, Wout=Wout)).backward(name, dout, Hout, Wout)


@arguments.parsed_once
def _size(name: str, window: Window, space: Shape, *out_pad: Any) -> Shape:
    extra = arguments.per_axis(name, "out_pad", out_pad, 2, least=0)
    if any(cells >= step for cells, step in zip(extra, window.stride, strict=True)):
        raise ValueError(f"{name}: out_padh, out_padw are {extra}, but must be below the stride {window.stride}")
    return transposed_size(name, window, space, extra)


def _layer(name: str, x: Value, W: Any, b: Any, window: Window, size: Shape) -> Layer:
    filters = of_rank(name, "W", W, 2).shape[1] // product(window.kernel)
    w = unflatten(name, "W", W, x.shape[1], (filters, *window.kernel))
    return Layer(ConvTranspose(window, size), (x, w, unflatten(name, "b", b, filters, ())))
