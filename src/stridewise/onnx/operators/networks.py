"""Normalisation, softmax and dropout."""

from typing import Any

import numpy as np

from stridewise.core.dims import product
from stridewise.core.node import Value
from stridewise.core.op import as_tuple
from stridewise.onnx.operators.random import drawn
from stridewise.onnx.operators.registry import Site, applied, as_read, operator, single
from stridewise.onnx.tensors import dtype_of
from stridewise.ops.array.casts import cast, narrowed, widened
from stridewise.ops.array.reshape import ravel, reshape
from stridewise.ops.general import BOOL, parse_axis
from stridewise.ops.math.elementwise import where
from stridewise.ops.math.reduce import mean
from stridewise.ops.math.statistics import vector_norm
from stridewise.ops.nn.activations import Softmax
from stridewise.ops.nn.dropout import DropoutMask
from stridewise.ops.nn.normalization import BatchNorm, BatchNormFixed, LayerNorm, group_norm, instance_norm


@operator("BatchNormalization", scale="weight", bias="weight", center="setting", variance="setting")
def _batch_norm(
    site: Site,
    x: Value,
    scale: Value,
    bias: Value,
    center: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Value:
    # A vector is one channel. Before opset 9, every cell could have its own statistics.
    if x.ndim == 1 or (not spatial and scale.ndim > 1):
        rows, vectors = reshape(x, (x.shape[0], product(x.shape[1:]))), map(ravel, (scale, bias, center, variance))
        options: dict[str, Any] = {"epsilon": epsilon, "momentum": momentum, "training_mode": training_mode}
        y, *running = as_tuple(_batch_norm(site, rows, *vectors, **options))
        return reshape(y, x.shape), *(reshape(vector, scale.shape) for vector in running)
    # Before opset 14, asking for the statistics is what selects training.
    if not training_mode and site.outputs == 1:
        return cast(BatchNormFixed(epsilon)(x, scale, bias, center, variance), x.dtype)
    y, *batch = BatchNorm(epsilon)(x, scale, bias)
    pairs = zip((center, variance), batch, strict=True)
    return cast(y, x.dtype), *(cast(old * momentum + new * (1 - momentum), old.dtype) for old, new in pairs)


@operator("InstanceNormalization", scale="weight", bias="weight")
@as_read
def _instance_norm(site: Site, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return instance_norm(x, scale, bias, eps=epsilon)


@operator("GroupNormalization", scale="weight", bias="weight")
def _group_norm(
    site: Site, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    if site.opset < 21:  # It had one scale per group.
        scale, bias = (np.repeat(vector, x.shape[1] // num_groups) for vector in (scale, bias))
    return group_norm(x, num_groups, scale, bias, eps=epsilon)


@operator("LayerNormalization", scale="weight", bias="weight")
def _layer_norm(
    site: Site,
    x: Value,
    scale: Value,
    bias: Value = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    axes = _axes_from(axis, x)
    y = LayerNorm(axes, epsilon)(x) * scale
    y = y if bias is None else y + bias
    if site.outputs == 1:
        return y
    center = mean(widened(x), axes, keepdims=True)
    inverse = 1 / np.sqrt(mean(np.square(widened(x) - center), axes, keepdims=True) + epsilon)
    return y, cast(center, dtype_of(stash_type)), cast(inverse, dtype_of(stash_type))


@operator("RMSNormalization", scale="weight")
@as_read
def _rms_norm(
    site: Site, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    wide = widened(x)
    return narrowed(wide / np.sqrt(mean(np.square(wide), _axes_from(axis, x), keepdims=True) + epsilon), scale) * scale


@operator("LpNormalization")
@as_read
def _lp_normalization(site: Site, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = vector_norm(x, axis=axis, keepdims=True, ord=p)
    return x / where(norm == 0, 1, norm)


def _axes_from(axis: int, x: Value) -> tuple[int, ...]:
    return tuple(range(parse_axis("axis", axis, x.ndim), x.ndim))


@operator("Softmax", "LogSoftmax", since=13)
def _softmax(site: Site, x: Value, *, axis: int = -1) -> Value:
    return Softmax(parse_axis(site.operator, axis, x.ndim), site.operator == "LogSoftmax")(x)


@operator("Softmax", "LogSoftmax")
@operator("Hardmax", x="flat")
def _of_trailing_axes(site: Site, x: Value, *, axis: int = 1) -> Value:
    first = parse_axis(site.operator, axis, x.ndim)
    return reshape(applied(site, site.operator, reshape(x, (*x.shape[:first], product(x.shape[first:])))), x.shape)


@operator("Dropout", ratio="fixed", training_mode="fixed")
def _dropout(site: Site, x: Value, ratio: Any = None, training_mode: Any = None, *, seed: int = 0) -> Value:
    rate = 0.5 if ratio is None else single(ratio)
    if not single(training_mode) or rate == 0:
        return x if site.outputs == 1 else (x, np.ones_like(x, BOOL if site.opset >= 10 else x.dtype))
    if not 0 < rate < 1:
        raise ValueError(f"ratio must be at least 0 and below 1, but is {rate}")
    if site.graph is None:
        kept = DropoutMask(rate)(x, np.asarray(seed))
    else:
        kept = drawn(site, seed, lambda seeds: DropoutMask(rate)(x, *seeds))
    return where(kept, narrowed(widened(x) / (1 - rate), x), 0), kept
