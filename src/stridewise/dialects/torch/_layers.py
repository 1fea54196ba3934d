"""Normalisation and activations."""

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.dims import product
from stridewise.core.node import Value
from stridewise.core.values import as_value
from stridewise.dialects._networks import sharp_softplus, update_averages
from stridewise.ops.array.casts import stop_gradient, widened
from stridewise.ops.array.selection import top_k
from stridewise.ops.nn import activations, normalization


def group_norm(
    input: ArrayLike, num_groups: int, weight: ArrayLike | None = None, bias: ArrayLike | None = None, eps: float = 1e-5
) -> Value:
    """Normalise each sample's `num_groups` runs of channels."""
    return normalization.group_norm(input, num_groups, weight, bias, eps=eps)


def instance_norm(
    input: ArrayLike,
    running_mean: ArrayLike | None = None,
    running_var: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    """Normalise each channel of each sample, and update the running statistics in place; or else use those."""
    name = "instance_norm"
    x, is_own = as_value(name, "input", input), arguments.flag(name, "use_input_stats", use_input_stats)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not is_own):
        raise ValueError(f"{name}: give both running_mean and running_var, or with use_input_stats, neither")
    if not is_own:
        mean = as_value(name, "running_mean", running_mean)
        scale, shift = np.ones_like(mean) if weight is None else weight, np.zeros_like(mean) if bias is None else bias
        return normalization.batch_norm(x, scale, shift, mean, running_var, eps=eps)
    if product(x.shape[2:]) == 1:
        raise ValueError(f"{name}: input has shape {x.shape}, but needs more than one cell in each channel")
    y = normalization.instance_norm(x, weight, bias, eps=eps)
    if running_mean is not None:
        wide, space = widened(stop_gradient(x)), tuple(range(2, x.ndim))
        latest = wide.mean((0, *space)), wide.var(space, ddof=1).mean(0)
        decay = 1 - arguments.real(name, "momentum", momentum)
        update_averages(name, {"running_mean": running_mean, "running_var": running_var}, latest, decay)
    return y


def leaky_relu(input: ArrayLike, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    """x where it is positive, and otherwise x * `negative_slope`. `inplace` is ignored."""
    return activations.leaky_relu(input, negative_slope)


def prelu(input: ArrayLike, weight: ArrayLike) -> Value:
    """`leaky_relu` with the slopes `weight`: one, or one for each channel."""
    return activations.prelu(input, weight)


def elu(input: ArrayLike, alpha: float = 1.0, inplace: bool = False) -> Value:
    """x where it is positive, and otherwise alpha * (exp(x) - 1). `inplace` is ignored."""
    return activations.elu(input, alpha)


def softplus(input: ArrayLike, beta: float = 1.0, threshold: float = 20.0) -> Value:
    """log(1 + exp(beta * x)) / beta, or x where beta * x is above `threshold`."""
    x = as_value("softplus", "input", input)
    y = sharp_softplus("softplus", x, beta)
    return np.where(x * float(beta) > arguments.real("softplus", "threshold", threshold), x, y)


def topk(input: ArrayLike, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    """The `k` largest or smallest values along `dim`, always in order, and their indices."""
    return top_k(input, k, axis=dim, largest=largest)
