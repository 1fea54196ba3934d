"""Batch normalisation of images. Each statistic and parameter is (C, 1)."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.node import Value
from stridewise.dialects._networks import batch_gradients
from stridewise.dialects.systemds._layer import counts, flatten, images, unflatten
from stridewise.ops.nn.normalization import batch_norm

__all__ = ["backward", "forward", "init"]


def forward(
    X: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    C: int,
    Hin: int,
    Win: int,
    mode: str,
    ema_mean: ArrayLike,
    ema_var: ArrayLike,
    mu: float,
    epsilon: float,
) -> tuple[Value, ...]:
    """out, ema_mean_upd, ema_var_upd, cache_mean, cache_inv_var. `mode` is "train" or "test"."""
    name = "batch_norm2d.forward"
    x, kept = images(name, X, C, Hin, Win), arguments.real(name, "mu", mu)
    scale, bias, *averages = _vectors(name, x, gamma=gamma, beta=beta, ema_mean=ema_mean, ema_var=ema_var)
    is_training = arguments.choice(name, "mode", mode, ("train", "test")) == "train"
    y, *used = batch_norm(x, scale, bias, *([] if is_training else averages), eps=epsilon, return_statistics=True)
    if is_training:
        averages = [kept * average + (1 - kept) * latest for average, latest in zip(averages, used, strict=True)]
    vectors = *averages, used[0], 1 / np.sqrt(used[1] + float(epsilon))
    return flatten(y), *(flatten(vector).copy() for vector in vectors)


def backward(
    dout: ArrayLike,
    cache_mean: ArrayLike,
    cache_inv_var: ArrayLike,
    X: ArrayLike,
    gamma: ArrayLike,
    C: int,
    Hin: int,
    Win: int,
    epsilon: float,
) -> tuple[Value, ...]:
    """dX, dgamma, dbeta of a forward pass in training."""
    name = "batch_norm2d.backward"
    x = images(name, X, C, Hin, Win)
    scale, mean, inverse = _vectors(name, x, gamma=gamma, cache_mean=cache_mean, cache_inv_var=cache_inv_var)
    dy = unflatten(name, "dout", dout, x.shape[0], x.shape[1:])
    return tuple(map(flatten, batch_gradients(dy, x, scale, mean, 1 / (inverse * inverse), 0.0)))


def init(C: int) -> tuple[Value, ...]:
    """gamma, beta, ema_mean, ema_var."""
    shape = (*counts("batch_norm2d.init", C=C), 1)
    return np.ones(shape), np.zeros(shape), np.zeros(shape), np.ones(shape)


def _vectors(op: str, x: Value, **columns: Any) -> list[Value]:
    return [unflatten(op, name, column, x.shape[1], ()) for name, column in columns.items()]
