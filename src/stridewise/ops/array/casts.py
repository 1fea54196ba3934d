"""Ops that keep every value: a change of type, and the stop to a gradient."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core.backend import Array
from stridewise.core.dtypes import DType, accumulator, float_result, is_complex, is_inexact, native_order, parse_dtype
from stridewise.core.facts import ALL_INPUTS, Groups, sole_input
from stridewise.core.node import Node, Value, current, unwrapped
from stridewise.core.op import register
from stridewise.core.overrides import implements
from stridewise.core.spec import Spec
from stridewise.core.values import FOR_COMPLEX, as_numeric
from stridewise.ops.general import MovementOp


@register("cast")
class Cast(MovementOp):
    """x -> a copy of x in `dtype`"""

    dtype: DType

    is_elementwise = True
    unchanged_input = sole_input

    def infer(self, x: Spec) -> Spec:
        if is_complex(x.dtype) and self.dtype.kind not in "cb":
            raise TypeError(f"cast: {self.dtype} would lose the imaginary parts; {FOR_COMPLEX}")
        return Spec(x.shape, parse_dtype(self.name, self.dtype))

    @property
    def linear_in(self) -> Groups:
        return (ALL_INPUTS,) if is_inexact(self.dtype) else ()

    def compute(self, xp: ModuleType, x: Array) -> Array:
        return x.astype(self.dtype)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [dy]


@register("rounded")
class Rounded(Cast):
    """x -> x in a half-width `dtype`, for whoever asks for the node. Further steps read it through `unrounded`."""

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [unrounded(dy)]


@register("unrounded")
class Unrounded(MovementOp):
    """(x rounded, x) -> x. The gradient goes through the first, which a run does not compute for this."""

    is_elementwise = True

    def infer(self, rounded: Spec, x: Spec) -> Spec:
        return x

    def compute(self, xp: ModuleType, rounded: Array, x: Array) -> Array:
        return x

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, rounded: Value, x: Value) -> list[Value | None]:
        return [Rounded(rounded.dtype)(dy), None]


@register("bit_cast")
class BitCast(MovementOp):
    """x -> its bits, read as `dtype`"""

    dtype: DType

    is_elementwise = True
    takes_complex = False

    def infer(self, x: Spec) -> Spec:
        if x.dtype.itemsize != self.dtype.itemsize:
            raise TypeError(f"bit_cast: {x.dtype} and {self.dtype} differ in width")
        return Spec(x.shape, self.dtype)

    def compute(self, xp: ModuleType, x: Array) -> Array:
        bits = x.astype(native_order(x.dtype))
        return bits.view(np.uint8) != 0 if self.dtype.kind == "b" else bits.view(self.dtype)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [None]


@register("stop_gradient")
class StopGradient(MovementOp):
    """x -> x"""

    is_elementwise = True
    unchanged_input = sole_input

    def infer(self, x: Spec) -> Spec:
        return x

    def compute(self, xp: ModuleType, x: Array) -> Array:
        return x

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [None]


def stop_gradient(x: ArrayLike) -> Value:
    """A copy of `x` that is a constant to every gradient. Under `vjp` and `grad` this is a plain array."""
    value = unwrapped(current(as_numeric("stop_gradient", "x", x)))
    return StopGradient()(value) if isinstance(value, Node) else value.copy(order="K")


def cast(x: Value, dtype: DType) -> Value:
    """`x` in `dtype`, which is `x` itself if it has that type."""
    return x if x.dtype == dtype else Cast(dtype)(x)


def widened(x: Value) -> Value:
    """`x` in the type in which float results are computed."""
    return cast(x, accumulator(float_result(x.dtype)))


def is_rounded(x: Value) -> bool:
    # A tape keeps no node for the value before its rounding.
    return isinstance(x, Node) and isinstance(x.call.op, Rounded) and x.recorder.unwrap(x) is x


def unrounded(x: Value) -> Value:
    """As `widened`, but with the digits and the range that a `Rounded` node has lost."""
    return Unrounded()(x, x.call.inputs[0]) if is_rounded(x) else widened(x)


def narrowed(result: Value, x: Value) -> Value:
    """A `result` computed from `widened(x)`, in the float type that belongs to `x`."""
    return cast(result, float_result(x.dtype))


@implements(np.astype)
def _astype(x: Value, dtype: Any, *, copy: bool = True) -> Value:
    return cast(x, parse_dtype("astype", dtype))


@implements(np.copy)
def _copy(a: Value) -> Value:
    return Cast(a.dtype)(a)
