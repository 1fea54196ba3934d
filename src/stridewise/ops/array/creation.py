"""Arrays made from sizes, which may be unknown.

The ops here take a zero with no axes, from which the result gets its dtype, its device and its graph.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dims import Dim, Size, ceil_div, maximum, never_negative
from stridewise.core.dtypes import FLOAT64, INT64, DType, parse_dtype
from stridewise.core.node import Node, Value
from stridewise.core.op import register
from stridewise.core.overrides import implements
from stridewise.core.spec import Spec
from stridewise.core.values import as_numeric, on_device_of
from stridewise.ops.array.casts import cast
from stridewise.ops.array.reshape import broadcast_to, reshape
from stridewise.ops.general import MovementOp, common_dtype, implements_each, is_weak, lifted, parse_size, replaced


@register("size_value")
class SizeValue(MovementOp):
    """zero -> `size` as a number"""

    size: Size

    def infer(self, zero: Spec) -> Spec:
        return Spec((), zero.dtype)

    def compute(self, xp: ModuleType, zero: Array) -> Array:
        return xp.asarray(float(int(self.size)) if zero.dtype == FLOAT64 else int(self.size))

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, zero: Value) -> list[Value | None]:
        return [None]


@register("arange")
class Arange(MovementOp):
    """zero -> `size` numbers from `start`, `step` apart"""

    start: Size
    size: Size
    step: int = 1

    def infer(self, zero: Spec) -> Spec:
        return Spec((self.size,), zero.dtype)

    def compute(self, xp: ModuleType, zero: Array) -> Array:
        return xp.arange(int(self.size)) * self.step + int(self.start)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, zero: Value) -> list[Value | None]:
        return [None]


def as_operand(op: str, name: str, value: Any) -> Any:
    """`value` as an array or a node, unless it is a weak number, whose type is still open."""
    return value if is_weak(value) else as_numeric(op, name, value)


def converted(op: str, value: Any, dtype: DType, like: Value) -> Value:
    """An operand as an array or a node of `dtype`. An unknown size joins the graph of `like`."""
    if isinstance(value, Dim):
        return SizeValue(value)(lifted(np.zeros((), dtype), like))
    if not is_weak(value):
        return cast(value, dtype)
    try:
        return np.asarray(value, dtype)
    except OverflowError:
        raise ValueError(f"{op}: {value} does not fit {dtype}; cast the array to a wider type first") from None


def positions(size: Size, like: Value) -> Value:
    """0, 1, ..., size - 1, for use with `like`."""
    zero = on_device_of(np.zeros((), INT64), like)
    return Arange(0, size)(lifted(zero, like) if isinstance(size, Dim) else zero)


def positions_along(size: Size, axis: int, ndim: int, like: Value) -> Value:
    """0, 1, ..., size - 1 along one of `ndim` axes."""
    return reshape(positions(size, like), replaced((1,) * ndim, axis, size))


@implements(np.arange)
def arange(start: Any, stop: Any = None, step: int = 1, dtype: Any = None, *, like: Value) -> Value:
    first, end = (parse_size("arange", "a bound", bound) for bound in ((0, start) if stop is None else (start, stop)))
    stride = int(parse_size("arange", "step", step))
    if stride == 0:
        raise ValueError("arange: step must not be 0")
    size = range_size(first, end, stride)
    return Arange(first, size, stride)(lifted(np.zeros((), parse_dtype("arange", dtype or INT64)), like))


def range_size(start: Size, stop: Size, step: int) -> Size:
    """`len(range(start, stop, step))`"""
    size = ceil_div(stop - start if step > 0 else start - stop, abs(step))
    return size if never_negative(size) else maximum(size, 0)


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, like: Value) -> Value:
    value = as_operand("full", "fill_value", fill_value)
    value = converted("full", value, common_dtype(value) if dtype is None else parse_dtype("full", dtype), like)
    return broadcast_to(lifted(value, like), shape).copy()


def _filled(op: str, shape: Any, dtype: Any = None, order: str = "C", *, like: Value) -> Value:
    return full(shape, int(op == "ones"), FLOAT64 if dtype is None else dtype, like=like)


implements_each(_filled, "zeros", "empty", "ones")


@implements(np.full_like)
def full_like(a: Value, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Value:
    return full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype, like=a)


def _filled_like(op: str, a: Value, dtype: Any = None, *, shape: Any = None) -> Value:
    return full_like(a, int(op == "ones_like"), dtype, shape=shape)


zeros_like, *_ = implements_each(_filled_like, "zeros_like", "empty_like", "ones_like")


@implements(np.result_type)
def _result_type(*arrays_and_dtypes: Any) -> DType:
    return np.result_type(*(entry.dtype if isinstance(entry, Node) else entry for entry in arrays_and_dtypes))
