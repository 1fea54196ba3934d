"""Activations, and the softmax."""

import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import shapes_differ
from stridewise.core.dtypes import accumulator, float_result
from stridewise.core.facts import WholeAxis
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.core.values import as_value
from stridewise.ops.array.casts import narrowed, widened
from stridewise.ops.array.reshape import reshape
from stridewise.ops.general import GeneralOp, check_axes, parse_axis
from stridewise.ops.math.elementwise import elementwise, where
from stridewise.ops.math.reduce import float64_sum, sum_
from stridewise.ops.named import named_result


@register("softmax")
class Softmax(GeneralOp):
    """x -> its softmax along `axis`, or with `log`, the logarithm of that"""

    axis: WholeAxis
    log: bool = False

    flops_per_element = 5

    @property
    def label(self) -> str:
        return "log_softmax" if self.log else self.name

    def infer(self, x: Spec) -> Spec:
        check_axes(self.name, (self.axis,), x)
        return Spec(x.shape, float_result(x.dtype))

    def compute(self, xp: ModuleType, x: Array) -> Array:
        if x.size == 0:
            return x.copy()
        x = x.astype(accumulator(float_result(x.dtype)), copy=False)
        shifted = x - x.max(axis=self.axis, keepdims=True)
        powers = xp.exp(shifted)
        total = float64_sum(xp, powers, (self.axis,))
        return shifted - xp.log(total).astype(x.dtype) if self.log else powers / total.astype(x.dtype)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        dy, y = widened(dy), widened(y)
        if self.log:
            return [dy - np.exp(y) * sum_(dy, self.axis, keepdims=True)]
        return [y * (dy - sum_(dy * y, self.axis, keepdims=True))]


def relu(x: ArrayLike) -> Value:
    """max(x, 0). NaN stays NaN, and the gradient at 0 is 0."""
    return elementwise("relu", as_value("relu", "x", x))


def sigmoid(x: ArrayLike) -> Value:
    """1 / (1 + exp(-x))"""
    return elementwise("sigmoid", as_value("sigmoid", "x", x))


def erf(x: ArrayLike) -> Value:
    """The error function."""
    return elementwise("erf", as_value("erf", "x", x))


def gelu(x: ArrayLike, *, approximate: bool = False) -> Value:
    """x times the standard normal distribution function, or with `approximate`, times its usual tanh form."""
    value = as_value("gelu", "x", x)
    wide = widened(value)
    if arguments.flag("gelu", "approximate", approximate):
        with np.errstate(over="ignore"):
            curve = elementwise("tanh", math.sqrt(2 / math.pi) * (wide + 0.044715 * (wide * wide * wide)))
    else:
        curve = erf(wide * math.sqrt(0.5))
    return narrowed(elementwise("multiply", 0.5 * wide, 1 + curve), value)


def silu(x: ArrayLike) -> Value:
    """x * sigmoid(x)"""
    value = as_value("silu", "x", x)
    wide = widened(value)
    return narrowed(elementwise("multiply", wide, sigmoid(wide)), value)


def hard_swish(x: ArrayLike) -> Value:
    """x * clip(x + 3, 0, 6) / 6"""
    value = as_value("hard_swish", "x", x)
    return narrowed(elementwise("hard_swish", widened(value)), value)


def leaky_relu(x: ArrayLike, slope: float = 0.01) -> Value:
    """x where it is positive, and otherwise x * slope"""
    value, factor = as_value("leaky_relu", "x", x), arguments.real("leaky_relu", "slope", slope)
    return named_result(_sloped(value, factor), "leaky_relu", [value], factor)


def prelu(x: ArrayLike, slope: ArrayLike, *, channels_last: bool = False) -> Value:
    """`leaky_relu` with a slope that can be trained: an array with one value, or with one per channel."""
    value, slopes = as_value("prelu", "x", x), as_value("prelu", "slope", slope)
    is_last = arguments.flag("prelu", "channels_last", channels_last)
    if slopes.shape in ((), (1,)):
        return broadcast_prelu(value, reshape(slopes, ()))
    if value.ndim < 2 or shapes_differ(slopes.shape, (value.shape[-1 if is_last else 1],)):
        raise ValueError(
            f"prelu: slope has shape {slopes.shape}, but must have one value, or one per channel of x, which has "
            f"shape {value.shape} and channels_last={is_last}"
        )
    return broadcast_prelu(value, slopes if is_last else reshape(slopes, slopes.shape + (1,) * (value.ndim - 2)))


def broadcast_prelu(x: Value, slope: Value) -> Value:
    return named_result(_sloped(x, slope), "prelu", [x, slope])


def _sloped(x: Value, slope: Value) -> Value:
    return where(x > 0, x, elementwise("multiply", x, slope))


def elu(x: ArrayLike, alpha: float = 1.0) -> Value:
    """x where it is positive, and otherwise alpha * (exp(x) - 1)"""
    value, factor = as_value("elu", "x", x), arguments.real("elu", "alpha", alpha)
    wide = widened(value)
    # The exponential never sees a positive value, whose overflow would make the gradient NaN.
    positive = wide > 0
    y = where(positive, wide, elementwise("multiply", elementwise("expm1", where(positive, 0, wide)), factor))
    return named_result(narrowed(y, value), "elu", [value], factor)


def softplus(x: ArrayLike) -> Value:
    """log(1 + exp(x)), without overflow"""
    value = as_value("softplus", "x", x)
    return named_result(elementwise("logaddexp", narrowed(value, value), 0), "softplus", [value])


def softmax(x: ArrayLike, axis: int = -1) -> Value:
    """exp(x), scaled to sum to 1 along `axis`. Large values do not overflow."""
    value = as_value("softmax", "x", x)
    return Softmax(parse_axis("softmax", axis, value.ndim))(value)


def log_softmax(x: ArrayLike, axis: int = -1) -> Value:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    value = as_value("log_softmax", "x", x)
    return Softmax(parse_axis("log_softmax", axis, value.ndim), log=True)(value)
