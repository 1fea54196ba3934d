"""Transposed convolution."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core.dims import Shape, product
from stridewise.core.node import Value
from stridewise.core.window import Window
from stridewise.dialects._shared import of_rank
from stridewise.dialects.systemds._layer import Layer, counts, he_normal, images, padded_size, parse_window, unflatten
from stridewise.ops.window.conv import ConvTranspose

__all__ = ["backward", "forward", "init", "init_bilinear", "init_seed"]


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
    return _layer(name, x, W, b, window, padded_size(name, window, x.shape[2:], out_padh, out_padw)).forward()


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


def init(F: int, C: int, Hf: int, Wf: int) -> tuple[Value, Value]:
    """W, b."""
    return init_seed(F, C, Hf, Wf)


def init_seed(F: int, C: int, Hf: int, Wf: int, seed: int = -1) -> tuple[Value, Value]:
    """W, b. A seed of -1 gives other numbers at each call."""
    name = "conv2d_transpose.init"
    F, C, Hf, Wf = counts(name, F=F, C=C, Hf=Hf, Wf=Wf)
    return he_normal(name, (C, F * Hf * Wf), C * Hf * Wf, F, seed)


def init_bilinear(C: int, K: int) -> tuple[Value, Value]:
    """W, b that enlarge each of C channels by linear interpolation, with a kernel of K by K."""
    C, K = counts("conv2d_transpose.init_bilinear", C=C, K=K)
    factor = (K + 1) // 2
    line = 1 - np.abs(np.arange(K) - (factor - (1 + factor % 2) / 2)) / factor
    return np.kron(np.eye(C), np.outer(line, line).ravel()), np.zeros((C, 1))


def _layer(name: str, x: Value, W: Any, b: Any, window: Window, size: Shape) -> Layer:
    filters = of_rank(name, "W", W, 2).shape[1] // product(window.kernel)
    w = unflatten(name, "W", W, x.shape[1], (filters, *window.kernel))
    return Layer(ConvTranspose(window, size), (x, w, unflatten(name, "b", b, filters, ())))
