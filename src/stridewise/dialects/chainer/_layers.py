"""Normalisation and activations."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.dims import maximum
from stridewise.core.dtypes import native_order
from stridewise.core.node import Value
from stridewise.core.values import as_value
from stridewise.dialects._networks import as_channels, sharp_softplus, update_averages
from stridewise.dialects._shared import check_shape
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import converted
from stridewise.ops.array.reshape import reshape
from stridewise.ops.general import parse_axes
from stridewise.ops.nn import activations
from stridewise.ops.nn.normalization import batch_norm, group_norm


def batch_normalization(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    *,
    eps: float = 2e-5,
    running_mean: Any = None,
    running_var: Any = None,
    decay: float = 0.9,
    axis: int | Sequence[int] | None = None,
    use_cudnn: Any = None,
) -> Value:
    """Normalise over `axis`, by default all but those that `gamma` has after the batch. Averages change in place."""
    name = "batch_normalization"
    if (running_mean is None) != (running_var is None):
        raise ValueError(f"{name}: give both running_mean and running_var, or neither")
    values, vectors, restored = _by_channel(name, x, axis, gamma=gamma, beta=beta)
    y, mean, variance = batch_norm(values, *vectors, eps=eps, return_statistics=True)
    if running_mean is not None:
        count, shape = values.size // maximum(values.shape[1], 1), as_value(name, "gamma", gamma).shape
        unbiased = variance * converted(name, count, y.dtype, y) / converted(name, maximum(count - 1, 1), y.dtype, y)
        averages, latest = {"running_mean": running_mean, "running_var": running_var}, (mean, unbiased)
        update_averages(name, averages, [reshape(v, shape) for v in latest], arguments.real(name, "decay", decay))
    return restored(y)


def fixed_batch_normalization(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    eps: float = 2e-5,
    axis: int | Sequence[int] | None = None,
    *,
    use_cudnn: Any = None,
) -> Value:
    """As `batch_normalization`, with statistics that are given."""
    given = {"gamma": gamma, "beta": beta, "mean": mean, "var": var}
    values, vectors, restored = _by_channel("fixed_batch_normalization", x, axis, **given)
    return restored(batch_norm(values, *vectors, eps=eps))


def group_normalization(x: ArrayLike, groups: int, gamma: ArrayLike, beta: ArrayLike, eps: float = 1e-5) -> Value:
    """Normalise each sample's `groups` runs of channels."""
    return group_norm(x, groups, gamma, beta, eps=eps)


def leaky_relu(x: ArrayLike, slope: float = 0.2) -> Value:
    """x where it is positive, and otherwise x * slope"""
    return activations.leaky_relu(x, slope)


def prelu(x: ArrayLike, W: ArrayLike) -> Value:
    """`leaky_relu` with the slopes `W`, whose axes are those of `x` after the batch."""
    values, slopes = as_value("prelu", "x", x), as_value("prelu", "W", W)
    check_shape("prelu", "W", slopes.shape, values.shape[1 : 1 + slopes.ndim])
    return activations.broadcast_prelu(values, reshape(slopes, slopes.shape + (1,) * (values.ndim - 1 - slopes.ndim)))


def elu(x: ArrayLike, alpha: float = 1.0) -> Value:
    """x where it is positive, and otherwise alpha * (exp(x) - 1)"""
    return activations.elu(x, alpha)


def softplus(x: ArrayLike, beta: float = 1.0) -> Value:
    """log(1 + exp(beta * x)) / beta"""
    return sharp_softplus("softplus", as_value("softplus", "x", x), beta)


def _by_channel(op: str, x: Any, axis: Any, **given: Any) -> tuple[Value, list[Value], Callable[[Value], Value]]:
    """`x` with one channel axis, the other arrays as vectors, and the way back to the shape and type of `x`."""
    values, arrays = as_value(op, "x", x), {name: as_value(op, name, array) for name, array in given.items()}
    pooled = (0, *range(arrays["gamma"].ndim + 1, values.ndim)) if axis is None else axis
    kept = sorted(set(range(values.ndim)) - set(parse_axes(op, pooled, values.ndim)))
    for name, array in arrays.items():
        check_shape(op, name, array.shape, tuple(values.shape[a] for a in kept))
    merged, restored = as_channels(values, kept)
    vectors = [reshape(array, (array.size,)) for array in arrays.values()]
    dtype = native_order(values.dtype)
    return merged, vectors, lambda y: restored(cast(y, dtype) if dtype.kind == "f" else y)
