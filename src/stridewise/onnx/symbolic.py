"""Shape arithmetic at load, on small arrays whose entries depend on sizes that are not yet known."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dims import Shape, Size, maximum, minimum, never_negative
from stridewise.core.dtypes import INT64, DType, is_float
from stridewise.core.node import Value
from stridewise.graph.base import BaseGraph
from stridewise.ops.casts import cast
from stridewise.ops.creation import SizeValue
from stridewise.ops.general import BOOL
from stridewise.ops.reshape import reshape
from stridewise.ops.slicing import stack

# Larger arrays are data, and are left to the graph.
MAX_ENTRIES = 64


class NotSymbolic(Exception):
    """The result cannot be written in sizes, so the graph has to compute it."""


@dataclass(frozen=True)
class Ratio:
    """An exact quotient of sizes, with a positive `bottom`. Integers and bools have a `bottom` of 1."""

    top: Size
    bottom: Size = 1
    is_length: bool = False  # Known not to be negative, even if its form does not show that.

    @staticmethod
    def of(number: Ratio | float) -> Ratio:
        if isinstance(number, Ratio):
            return number
        if not math.isfinite(number):
            raise NotSymbolic
        # A float32 of 0.7 means 7/10: rounding makes 10 times it 7, where the exact product is just below.
        simple = Fraction(number).limit_denominator(10_000)
        is_meant = isinstance(number, float) and abs(simple - Fraction(number)) <= abs(number) * 2**-24
        return Ratio(*(simple if is_meant else Fraction(number)).as_integer_ratio())

    @property
    def is_known(self) -> bool:
        return isinstance(self.top, int) and isinstance(self.bottom, int)

    @property
    def is_natural(self) -> bool:
        return self.is_length or never_negative(self.top)

    def __add__(self, other: Ratio) -> Ratio:
        top = self.top * other.bottom + other.top * self.bottom
        return Ratio(top, self.bottom * other.bottom, self.is_natural and other.is_natural)

    def __neg__(self) -> Ratio:
        return Ratio(-self.top, self.bottom)

    def __sub__(self, other: Ratio) -> Ratio:
        return self + -other

    def __mul__(self, other: Ratio) -> Ratio:
        return Ratio(self.top * other.top, self.bottom * other.bottom, self.is_natural and other.is_natural)

    def __truediv__(self, other: Ratio) -> Ratio:
        if other.top != 0 and other.is_natural:
            return self * Ratio(other.bottom, other.top, True)
        if other.top != 0 and (-other).is_natural:
            return -self / -other
        raise NotSymbolic

    def floor(self) -> Ratio:
        return Ratio(self.top // self.bottom, 1, self.is_natural)

    def ceil(self) -> Ratio:
        return Ratio((self.top + self.bottom - 1) // self.bottom, 1, self.is_natural)

    def trunc(self) -> Ratio:
        if self.is_natural or self.bottom == 1:
            return self.floor()
        return Ratio(maximum(self.top, 0) // self.bottom - maximum(-self.top, 0) // self.bottom)

    def positive_part(self) -> Ratio:
        return self if self.is_natural else Ratio(maximum(self.top, 0), self.bottom, True)

    def exceeds(self, other: Ratio) -> Ratio:
        """1 if this is the greater, and otherwise 0."""
        if (other - self).is_natural:
            return FALSE
        if self.is_natural and isinstance(other.top, int) and other.top < 0:
            return TRUE
        return Ratio(minimum((self - other).positive_part().top, 1), 1, True)

    def differs(self, other: Ratio) -> Ratio:
        above, below = self.exceeds(other), other.exceeds(self)
        return TRUE if 1 in (above.top, below.top) else above + below


FALSE, TRUE = Ratio(0), Ratio(1)


@dataclass(frozen=True)
class Symbolic:
    """An array of `Ratio`s that stands for one of `dtype`."""

    entries: Array
    dtype: DType

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entries.shape

    @staticmethod
    def of_sizes(sizes: Size | Shape) -> Array | Symbolic:
        return settled(_each(lambda size: Ratio(size, 1, True), np.array(sizes, object)), INT64)

    def tolist(self) -> Any:
        """As an array's `tolist`. An unknown integer is a size, and an unknown float a `Ratio`."""

        def plain(entry: Ratio) -> Any:
            if not is_float(self.dtype):
                return entry.top
            return int(entry.top) / int(entry.bottom) if entry.is_known else entry

        return _each(plain, self.entries).tolist()

    def record(self, graph: BaseGraph) -> Value:
        """A node that computes this array."""
        zero = graph.lift(np.zeros((), INT64))

        def number(entry: Ratio) -> Value:
            top = SizeValue(entry.top)(zero)
            return cast(top if entry.bottom == 1 else top / SizeValue(entry.bottom)(zero), self.dtype)

        numbers = [number(entry) for entry in self.entries.flat]
        return reshape(stack(numbers) if len(numbers) > 1 else numbers[0], self.shape)


def settled(entries: Array, dtype: DType) -> Array | Symbolic:
    """A plain array, if no unknown is left among the entries."""
    result = Symbolic(np.asarray(entries, object), dtype)
    if all(entry.is_known for entry in result.entries.flat):
        return np.array(result.tolist()).astype(dtype).reshape(result.shape)
    return result


def rearranged(move: Callable[..., Any], operands: Sequence[Any]) -> list[Array | Symbolic]:
    """The results of a function that only moves elements, found by letting it move their positions."""
    parts = [_entries(operand) for operand in operands]
    ends = np.cumsum([part.size for part in parts])
    places = [np.arange(end - part.size, end).reshape(part.shape) for part, end in zip(parts, ends, strict=True)]
    pool, moved = np.concatenate([part.ravel() for part in parts]), move(*places)
    if any(result.size > MAX_ENTRIES for result in moved):
        raise NotSymbolic
    return [settled(pool[result], operands[0].dtype) for result in moved]


def calculated(operator: str, operands: Sequence[Any], attributes: dict[str, Any], dtype: DType) -> Array | Symbolic:
    """The result, of `dtype`, of one of the operators in `FORMULAS`."""
    entries = _each(functools.partial(FORMULAS[operator], **attributes), *map(_entries, operands))
    if dtype == BOOL and operator.startswith("Cast"):
        entries = _each(FALSE.differs, entries)
    return settled(entries if is_float(dtype) else _each(Ratio.trunc, entries), dtype)


def reduced(operator: str, operand: Symbolic, shape: Shape) -> Array | Symbolic:
    """The result, of `shape`, of one of the operators in `REDUCTIONS`."""
    if any(size != 1 for size in shape):
        raise NotSymbolic
    total = functools.reduce(FORMULAS[REDUCTIONS[operator]], operand.entries.flat)
    return settled(np.full((1,) * len(shape), total, object), operand.dtype)


def _entries(operand: Any) -> Array:
    if isinstance(operand, Symbolic):
        return operand.entries
    if operand is None:  # An optional input that is left out.
        return np.array(None)
    if operand.size > MAX_ENTRIES:
        raise NotSymbolic
    return _each(Ratio.of, operand.astype(float if is_float(operand.dtype) else object))


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _max(a: Ratio, b: Ratio) -> Ratio:
    return Ratio(maximum(a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom, a.is_natural or b.is_natural)


def _min(a: Ratio, b: Ratio) -> Ratio:
    return Ratio(minimum(a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom, a.is_natural and b.is_natural)


def _clip(a: Ratio, min: Ratio | float | None = None, max: Ratio | float | None = None) -> Ratio:
    a = a if min is None else _max(a, Ratio.of(min))
    return a if max is None else _min(a, Ratio.of(max))


def _where(condition: Ratio, a: Ratio, b: Ratio) -> Ratio:
    return (a if condition.top else b) if condition.is_known else b + condition * (a - b)


FORMULAS: dict[str, Callable[..., Ratio]] = {
    "Cast": lambda a, **options: a,
    "CastLike": lambda a, **options: a,
    "Add": Ratio.__add__,
    "Sub": Ratio.__sub__,
    "Mul": Ratio.__mul__,
    "Div": Ratio.__truediv__,
    "Mod": lambda a, b, fmod=0: a - b * ((a / b).trunc() if fmod else (a / b).floor()),
    "Neg": Ratio.__neg__,
    "Abs": lambda a: a if a.is_natural else _max(a, -a),
    "Relu": Ratio.positive_part,
    "Reciprocal": lambda a: TRUE / a,
    "Floor": Ratio.floor,
    "Ceil": Ratio.ceil,
    "Sum": lambda *terms: functools.reduce(Ratio.__add__, terms),
    "Max": lambda *terms: functools.reduce(_max, terms),
    "Min": lambda *terms: functools.reduce(_min, terms),
    "Clip": _clip,
    "Equal": lambda a, b: TRUE - a.differs(b),
    "Greater": Ratio.exceeds,
    "Less": lambda a, b: b.exceeds(a),
    "GreaterOrEqual": lambda a, b: TRUE - b.exceeds(a),
    "LessOrEqual": lambda a, b: TRUE - a.exceeds(b),
    "Not": TRUE.__sub__,
    "And": Ratio.__mul__,
    "Or": _max,
    "Xor": Ratio.differs,
    "Where": _where,
}
REDUCTIONS = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMax": "Max", "ReduceMin": "Min"}

# The operators that only move the elements of their first input, or for Concat, of all.
MOVEMENTS = frozenset(
    ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile")
) | frozenset(("Concat", "Split", "Slice", "Gather", "GatherElements", "GatherND"))
