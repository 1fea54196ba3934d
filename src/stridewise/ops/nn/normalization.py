"""Batch, layer, group and instance norm."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Annotated, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import Shape, differ, product, shapes_differ
from stridewise.core.dtypes import DType, accumulator, float_result
from stridewise.core.facts import AxisMap, ChannelsLast, Valid, WholeAxes
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec, spatial_axes
from stridewise.core.values import as_value
from stridewise.ops.array.casts import cast, widened
from stridewise.ops.array.reshape import broadcast_to, reshape, transpose
from stridewise.ops.general import Axes, GeneralOp, check_axes, common_dtype, parse_axes
from stridewise.ops.math.elementwise import elementwise
from stridewise.ops.math.reduce import count, float64_mean, float64_sum, kept_shape, mean, sum_
from stridewise.ops.named import named_result

_Eps: TypeAlias = Annotated[float, Valid("be finite and at least 0", lambda eps, _: 0 <= eps < math.inf)]


class ChannelOp(GeneralOp):
    """An op on an array with a channel axis, and on vectors that hold one value per channel."""

    eps: float
    channels_last: bool

    flops_per_element = 7

    def axes(self, x: Value) -> tuple[int, ...]:
        """All but the channel axis."""
        return tuple(range(x.ndim - 1)) if self.channels_last else (0, *range(2, x.ndim))

    def channels(self, x: Spec, **vectors: Spec) -> Shape:
        """The shape that `vectors` have been checked to have."""
        if x.ndim < 2:
            raise ValueError(f"batch_norm: x has shape {x.shape}, but needs a batch axis and a channel axis")
        shape, other = ((x.shape[-1],), (x.shape[1],)) if self.channels_last else ((x.shape[1],), (x.shape[-1],))
        for name, vector in vectors.items():
            if shapes_differ(vector.shape, shape):
                hint = f". Did you mean channels_last={not self.channels_last}?" if vector.shape == other else ""
                raise ValueError(
                    f"batch_norm: {name} has shape {vector.shape}, but x of shape {x.shape} needs one value per "
                    f"channel: {shape}{hint}"
                )
        return shape

    def spread(self, vector: Value, x: Value) -> Value:
        """`vector` in a shape that broadcasts along the channel axis of `x`."""
        return vector if self.channels_last else reshape(vector, vector.shape + (1,) * (x.ndim - 2))

    def axis_map(self, *inputs: Spec) -> AxisMap:
        return self.aligned(inputs, dict.fromkeys(self.axes(inputs[0])))


@register("batch_norm")
class BatchNorm(ChannelOp):
    """(x, scale, bias) -> (y, mean, variance), with the batch's statistics in the type that is computed in"""

    eps: _Eps = 1e-05
    channels_last: ChannelsLast = False

    def infer(self, x: Spec, scale: Spec, bias: Spec) -> tuple[Spec, ...]:
        dtype = _result_dtype(x, scale, bias)
        statistic = Spec(self.channels(x, scale=scale, bias=bias), accumulator(dtype))
        return Spec(x.shape, dtype), statistic, statistic

    def compute(self, xp: ModuleType, x: Array, scale: Array, bias: Array) -> tuple[Array, ...]:
        dtype = accumulator(_result_dtype(x, scale, bias))
        y, center, variance = _centred(xp, x, self.axes(x), dtype)
        y *= (scale.astype(dtype).reshape(center.shape) / xp.sqrt(variance + self.eps)).astype(dtype)
        y += bias.astype(dtype).reshape(center.shape)
        return y, center.ravel(), variance.ravel()

    def grad(self, wanted: Sequence[bool], dys: Any, y: Any, x: Value, scale: Value, bias: Value) -> list[Value | None]:
        (dy, dmean, dvariance), (_, center, variance) = dys, y
        dx = dscale = dbias = None
        if dy is not None:
            dx, dscale, dbias = BatchNormGrad(self.eps, self.channels_last)(dy, x, scale, center, variance)
        terms = [] if dmean is None else [broadcast_to(self.spread(dmean, x), x.shape)]
        if dvariance is not None:
            terms.append(2 * self.spread(dvariance, x) * (x - self.spread(center, x)))
        for term in terms:
            share = elementwise("divide", term, count(x, self.axes(x)))
            dx = share if dx is None else dx + share
        return [dx, dscale, dbias]


@register("batch_norm_grad")
class BatchNormGrad(ChannelOp):
    """(dy, x, scale, mean, variance) -> (dx, dscale, dbias), where the statistics are those of x"""

    eps: _Eps = 1e-05
    channels_last: ChannelsLast = False

    linear_in = ((0,),)

    def infer(self, dy: Spec, x: Spec, scale: Spec, center: Spec, variance: Spec) -> tuple[Spec, ...]:
        if shapes_differ(dy.shape, x.shape):
            raise ValueError(f"batch_norm_grad: dy has shape {dy.shape}, but x has shape {x.shape}")
        dtype = _result_dtype(dy, x, scale)
        vector = Spec(self.channels(x, scale=scale, mean=center, variance=variance), accumulator(dtype))
        return Spec(x.shape, dtype), vector, vector

    def compute(self, xp: ModuleType, dy: Array, x: Array, *vectors: Array) -> tuple[Array, ...]:
        dtype, axes = accumulator(_result_dtype(dy, x, vectors[0])), self.axes(x)
        scale, center, variance = (vector.astype(dtype).reshape(kept_shape(x.shape, axes)) for vector in vectors)
        if x.size == 0:
            return xp.zeros(x.shape, dtype), xp.zeros(scale.size, dtype), xp.zeros(scale.size, dtype)
        dy, inverse = dy.astype(dtype, copy=False), 1 / xp.sqrt(variance + self.eps)
        dx = x.astype(dtype, copy=False) - center
        dscale, dbias = float64_sum(xp, dy * dx, axes) * inverse, float64_sum(xp, dy, axes)
        dx *= (-dscale * inverse / count(x, axes)).astype(dtype)
        dx -= (dbias / count(x, axes)).astype(dtype)
        dx += dy
        dx *= scale * inverse
        return dx, dscale.ravel(), dbias.ravel()

    def grad(self, wanted: Sequence[bool], cotangents: Any, results: Any, *inputs: Value) -> list[Value | None]:
        # With n = (x - mean) * inverse: dbias = sum(dy), dscale = sum(dy * n), and
        # dx = scale * inverse * (dy - mean(dy) - n * mean(dy * n)). The statistics count as separate inputs.
        dy, x, scale, center, variance = map(widened, inputs)
        axes = self.axes(x)
        ddx, ddscale, ddbias = (
            np.zeros_like(result) if given is None else given for given, result in zip(cotangents, results, strict=True)
        )
        scale, center, variance, ddscale, ddbias = (
            self.spread(vector, x) for vector in (scale, center, variance, ddscale, ddbias)
        )
        inverse = 1 / np.sqrt(variance + self.eps)
        normal, gain = (x - center) * inverse, scale * inverse
        slope = mean(dy * normal, axes, keepdims=True)
        via_dscale = ddscale - gain * mean(ddx * normal, axes, keepdims=True)
        via_dbias = ddbias - gain * mean(ddx, axes, keepdims=True)
        dnormal = via_dscale * dy - gain * slope * ddx
        dgain = sum_(ddx * (dy - mean(dy, axes, keepdims=True) - normal * slope), axes, keepdims=True)
        dinverse = dgain * scale + sum_(dnormal * (x - center), axes, keepdims=True)
        vectors = dgain * inverse, -inverse * sum_(dnormal, axes, keepdims=True), -0.5 * inverse**3 * dinverse
        return [gain * ddx + via_dbias + via_dscale * normal, dnormal * inverse, *(reshape(v, -1) for v in vectors)]


@register("batch_norm_fixed")
class BatchNormFixed(ChannelOp):
    """(x, scale, bias, mean, variance) -> y"""

    eps: _Eps = 1e-05
    channels_last: ChannelsLast = False

    linear_in = ((1, 2), (0, 2, 3))
    flops_per_element = 3

    def infer(self, x: Spec, scale: Spec, bias: Spec, center: Spec, variance: Spec) -> Spec:
        self.channels(x, scale=scale, bias=bias, mean=center, variance=variance)
        return Spec(x.shape, _result_dtype(x, scale, bias, center, variance))

    def axis_map(self, *inputs: Spec) -> AxisMap:
        return self.aligned(inputs, {}, *super().axis_map(*inputs).inputs[1:])

    def compute(self, xp: ModuleType, x: Array, *vectors: Array) -> Array:
        dtype, shape = accumulator(_result_dtype(x, *vectors)), kept_shape(x.shape, self.axes(x))
        scale, bias, center, variance = (vector.astype(dtype).reshape(shape) for vector in vectors)
        y = x.astype(dtype, copy=False) - center
        y *= scale / xp.sqrt(variance + self.eps)
        y += bias
        return y

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value, *vectors: Value) -> list[Value | None]:
        dy, axes = widened(dy), self.axes(x)
        scale, _, center, variance = (cast(vector, dy.dtype) for vector in vectors)
        inverse = 1 / np.sqrt(variance + self.eps)
        dx = dy * self.spread(scale * inverse, x) if wanted[0] else None
        if not any(wanted[1:]):
            return [dx, None, None, None, None]
        dscale, dbias = sum_(dy * (x - self.spread(center, x)), axes) * inverse, sum_(dy, axes)
        return [dx, dscale, dbias, -dbias * scale * inverse, -0.5 * dscale * scale * inverse * inverse]


@register("layer_norm")
class LayerNorm(GeneralOp):
    """x -> (x - mean) / sqrt(variance + eps), over the sorted `axes`"""

    axes: WholeAxes
    eps: _Eps = 1e-05

    flops_per_element = 5

    def infer(self, x: Spec) -> Spec:
        check_axes(self.name, self.axes, x)
        return Spec(x.shape, float_result(x.dtype))

    def compute(self, xp: ModuleType, x: Array) -> Array:
        y, _, variance = _centred(xp, x, self.axes, accumulator(float_result(x.dtype)))
        y *= (1 / xp.sqrt(variance + self.eps)).astype(y.dtype)
        return y

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [LayerNormGrad(self.axes, self.eps)(dy, x)]


@register("layer_norm_grad")
class LayerNormGrad(GeneralOp):
    """(dy, x) -> the gradient of x through `LayerNorm`"""

    axes: WholeAxes
    eps: _Eps = 1e-05

    linear_in = ((0,),)
    flops_per_element = 10

    def infer(self, dy: Spec, x: Spec) -> Spec:
        check_axes(self.name, self.axes, x)
        if shapes_differ(dy.shape, x.shape):
            raise ValueError(f"layer_norm_grad: dy has shape {dy.shape}, but x has shape {x.shape}")
        return Spec(x.shape, _result_dtype(dy, x))

    def compute(self, xp: ModuleType, dy: Array, x: Array) -> Array:
        return self.expansion(dy, x)

    @np.errstate(all="ignore")
    def expansion(self, dy: Value, x: Value) -> Value:
        dy, (normal, deviation) = widened(dy), self._normalised(x)
        return (dy - self._mean(dy) - normal * self._mean(dy * normal)) / deviation

    @np.errstate(all="ignore")
    def grad(self, wanted: Sequence[bool], ddx: Value, dx: Value, dy: Value, x: Value) -> list[Value | None]:
        ddx, dx, dy = map(widened, (ddx, dx, dy))
        ddy = self(ddx, x)  # The Jacobian is symmetric.
        if not wanted[1]:
            return [ddy, None]
        normal, deviation = self._normalised(x)
        bent = ddy * self._mean(dy * normal) + dx * self._mean(ddx * normal) + normal * self._mean(ddx * dx)
        return [ddy, -bent / deviation]

    def _mean(self, x: Value) -> Value:
        return mean(x, self.axes, keepdims=True)

    def _normalised(self, x: Value) -> tuple[Value, Value]:
        x = widened(x)
        return LayerNorm(self.axes, self.eps)(x), np.sqrt(self._mean(np.square(x - self._mean(x))) + self.eps)


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    return_statistics: bool = False,
    channels_last: bool = False,
) -> Value:
    """(x - mean) / sqrt(variance + eps) * scale + bias, with one value of each vector per channel.

    Without `mean` and `variance` it uses the batch's, the variance biased. `return_statistics`
    gives (y, mean, variance).
    """
    name = "batch_norm"
    inputs = as_value(name, "x", x), as_value(name, "scale", scale), as_value(name, "bias", bias)
    attributes = _parse_eps(name, eps), arguments.flag(name, "channels_last", channels_last)
    if (mean is None) != (variance is None):
        raise ValueError(f"{name}: give both mean and variance, or neither to use the batch's")
    if mean is None:
        y, *statistics = BatchNorm(*attributes)(*inputs)
    else:
        statistics = [as_value(name, "mean", mean), as_value(name, "variance", variance)]
        y = BatchNormFixed(*attributes)(*inputs, *statistics)
    if arguments.flag(name, "return_statistics", return_statistics):
        return y, *(cast(statistic, y.dtype) for statistic in statistics)
    return y


def layer_norm(
    x: ArrayLike, scale: ArrayLike | None = None, bias: ArrayLike | None = None, *, axis: Axes = -1, eps: float = 1e-5
) -> Value:
    """Give `x` mean 0 and variance 1 over `axis`, then apply `scale` and `bias`, which have those axes' shape."""
    value = as_value("layer_norm", "x", x)
    axes = parse_axes("layer_norm", axis, value.ndim)
    expected, ordered = tuple(value.shape[position] for position in axes), tuple(sorted(axes))
    y = LayerNorm(ordered, _parse_eps("layer_norm", eps))(value)
    for function, name, given in (("multiply", "scale", scale), ("add", "bias", bias)):
        if given is None:
            continue
        factor = as_value("layer_norm", name, given)
        if shapes_differ(factor.shape, expected):
            raise ValueError(
                f"layer_norm: {name} has shape {factor.shape}, but axis {axis} of x, {value.shape}, needs {expected}"
            )
        shape = [factor.shape[axes.index(a)] if a in axes else 1 for a in range(min(axes, default=y.ndim), y.ndim)]
        y = elementwise(function, y, reshape(transpose(factor, [axes.index(a) for a in ordered]), shape))
    return y


def group_norm(
    x: ArrayLike,
    groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    channels_last: bool = False,
) -> Value:
    """Normalise each sample to mean 0 and variance 1, separately in each of `groups` groups of adjacent channels.

    `scale` and `bias` have one value for each channel.
    """
    name = "group_norm"
    value, is_last = as_value(name, "x", x), arguments.flag(name, "channels_last", channels_last)
    if value.ndim < 2:
        raise ValueError(f"{name}: x has shape {value.shape}, but needs a batch axis and a channel axis")
    number, channels = arguments.integer(name, "groups", groups), value.shape[-1 if is_last else 1]
    if differ(channels % number, 0):
        raise ValueError(f"{name}: the {channels} channels of x, {value.shape}, do not divide into {number} groups")
    batch, width, cells = value.shape[0], channels // number, product(value.shape[1:-1] if is_last else value.shape[2:])
    shape, axes = ((batch, cells, number, width), (1, 3)) if is_last else ((batch, number, width * cells), (2,))
    y = reshape(LayerNorm(axes, _parse_eps(name, eps))(reshape(value, shape)), value.shape)
    return _by_channel(name, y, scale, bias, is_last)


def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    channels_last: bool = False,
) -> Value:
    """Give each channel of each sample mean 0 and variance 1. `scale` and `bias` are per channel."""
    name = "instance_norm"
    value, is_last = as_value(name, "x", x), arguments.flag(name, "channels_last", channels_last)
    arguments.spatial_rank(name, "x", value.shape)
    op = LayerNorm(tuple(spatial_axes(value.ndim, is_last)), _parse_eps(name, eps))
    y = _by_channel(name, op(value), scale, bias, is_last)
    if is_last or scale is None or bias is None:
        return y
    return named_result(y, name, [value, as_value(name, "scale", scale), as_value(name, "bias", bias)], op.eps)


def _by_channel(op: str, y: Value, scale: ArrayLike | None, bias: ArrayLike | None, channels_last: bool) -> Value:
    expected = (y.shape[-1 if channels_last else 1],)
    for function, name, given in (("multiply", "scale", scale), ("add", "bias", bias)):
        if given is None:
            continue
        if shapes_differ((vector := as_value(op, name, given)).shape, expected):
            raise ValueError(
                f"{op}: {name} has shape {vector.shape}, but x of shape {y.shape} needs one value per channel: "
                f"{expected}, with channels_last={channels_last}"
            )
        y = elementwise(function, y, vector if channels_last else reshape(vector, vector.shape + (1,) * (y.ndim - 2)))
    return y


def _parse_eps(op: str, eps: Any) -> float:
    if not 0 <= arguments.real(op, "eps", eps) < math.inf:
        raise ValueError(f"{op}: eps must be finite and at least 0, but is {eps}")
    return float(eps)


def _result_dtype(*values: Any) -> DType:
    return float_result(common_dtype(*values))


def _centred(xp: ModuleType, x: Array, axes: tuple[int, ...], dtype: DType) -> tuple[Array, Array, Array]:
    """A fresh x - mean, the mean and the biased variance. Two passes, so that a large mean does no harm."""
    center = float64_mean(xp, x, axes).astype(dtype)
    centred = x.astype(dtype, copy=False) - center
    return centred, center, float64_mean(xp, centred * centred, axes)
