"""Local response normalisation, and the sum over neighbouring channels that its gradient is written in."""

from collections.abc import Sequence
from types import ModuleType
from typing import Annotated, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dtypes import accumulator, float_result
from stridewise.core.facts import ALL_INPUTS, WholeAxis, between
from stridewise.core.node import Value
from stridewise.core.op import Op, register
from stridewise.core.spec import Spec
from stridewise.core.values import as_value
from stridewise.ops.array.casts import widened

_Channels: TypeAlias = Annotated[int, between(0, arguments.MAX_ARGUMENT)]


@register("neighbour_sum")
class NeighbourSum(Op):
    """x -> for each position c along `axis`, the sum from c - before to c + after, clipped to the axis."""

    before: _Channels
    after: _Channels
    axis: WholeAxis = 1

    linear_in = (ALL_INPUTS,)

    def infer(self, x: Spec) -> Spec:
        return _along_channels(self.name, x, self.axis)

    def compute(self, xp: ModuleType, x: Array) -> Array:
        dtype = float_result(x.dtype)
        total = x.astype(accumulator(dtype), order="C")
        sums, terms = xp.moveaxis(total, self.axis, 0), xp.moveaxis(x, self.axis, 0)
        for shift in range(1, min(self.before + 1, len(terms))):
            sums[shift:] += terms[:-shift]
        for shift in range(1, min(self.after + 1, len(terms))):
            sums[:-shift] += terms[shift:]
        return total.astype(dtype, copy=False)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [NeighbourSum(self.after, self.before, self.axis)(dy)]


@register("local_response_norm")
class LocalResponseNorm(Op):
    """x -> x / (bias + alpha * S)^beta, where S sums squares from channel c - before to c + after along `axis`.

    `alpha` is used as it is, not divided by the width.
    """

    before: _Channels
    after: _Channels
    alpha: float
    beta: float
    bias: float
    axis: WholeAxis = 1

    def infer(self, x: Spec) -> Spec:
        return _along_channels(self.name, x, self.axis)

    def compute(self, xp: ModuleType, x: Array) -> Array:
        dtype = float_result(x.dtype)
        wide = x.astype(accumulator(dtype), order="C", copy=False)
        with np.errstate(all="ignore"):
            return (wide * self.divisor_base(wide) ** -self.beta).astype(dtype, copy=False)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        x, dy = widened(x), widened(dy)
        base = self.divisor_base(x)
        direct = dy * base**-self.beta
        through_squares = NeighbourSum(self.after, self.before, self.axis)(direct * x / base)
        return [direct - 2 * self.alpha * self.beta * x * through_squares]

    def divisor_base(self, x: Value) -> Value:
        return self.bias + self.alpha * NeighbourSum(self.before, self.after, self.axis)(x * x)


def local_response_norm(
    x: ArrayLike,
    width: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
    channels_last: bool = False,
    out: Array | None = None,
) -> Value:
    """x / (bias + alpha / width * S)^beta, where S sums the squares of `width` channels round each one.

    An even width has its extra channel after.
    """
    name = "local_response_norm"
    image = as_value(name, "x", x)
    arguments.spatial_rank(name, "x", image.shape)
    width = arguments.integer(name, "width", width)
    op = LocalResponseNorm(
        (width - 1) // 2,
        width // 2,
        arguments.real(name, "alpha", alpha) / width,
        arguments.real(name, "beta", beta),
        arguments.real(name, "bias", bias),
        -1 if arguments.flag(name, "channels_last", channels_last) else 1,
    )
    return op(image, out=out)


def _along_channels(op: str, x: Spec, axis: int) -> Spec:
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"{op}: x has shape {x.shape}, so no channel axis {axis}")
    return Spec(x.shape, float_result(x.dtype))
