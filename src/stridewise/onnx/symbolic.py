"""Shape arithmetic at load, on small arrays whose entries depend on sizes that are not yet known."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.core.backend import Array
from stridewise.core.dims import Shape, Size, float_quotient, maximum, minimum, never_negative, product
from stridewise.core.dtypes import FLOAT64, INT64, DType, is_float
from stridewise.core.node import Value
from stridewise.onnx.errors import NeedsShapes
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import SizeValue
from stridewise.ops.array.reshape import reshape
from stridewise.ops.array.slicing import stack
from stridewise.ops.general import BOOL, as_sizes

# Larger arrays are data, and are left to the graph.
MAX_ENTRIES = 64

_DIGITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}

# An unknown float is held in fixed point. A quotient of unknowns keeps all its digits while it is above 2**-24.
_QUOTIENT_BITS = 24
_MAX_FRACTION_BITS = 256

# A float that a run decides is a scale or a count. A float32 from 2**-16 on is a whole number of these parts.
_SCALE_UNIT = 2**39


class NotSymbolic(Exception):
    """The result cannot be written in sizes, so the graph has to compute it."""

    def __str__(self) -> str:
        return "its result cannot be written in sizes"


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
        return Ratio(*number.as_integer_ratio())

    @property
    def is_known(self) -> bool:
        return isinstance(self.top, int) and isinstance(self.bottom, int)

    @property
    def is_natural(self) -> bool:
        return self.is_length or never_negative(self.top)

    @property
    def is_power_of_two(self) -> bool:
        return self.is_known and int(self.top).bit_count() == int(self.bottom).bit_count() == 1

    def __add__(self, other: Ratio) -> Ratio:
        a, b, bottom = self._over_one_bottom(other)
        return Ratio(a + b, bottom, self.is_natural and other.is_natural)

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

    def rounded(self, dtype: DType) -> Ratio:
        """The nearest float, which is what the same step gives on known sizes. float32 is taken to hold any size."""
        digits, whole = _DIGITS[dtype.name], self.floor()
        if digits >= _DIGITS["float32"] and not self.is_known and whole.top * self.bottom == self.top:
            return whole
        if isinstance(self.bottom, int):
            bits = self.bottom.bit_length() + (-1 if self.bottom.bit_count() == 1 else digits)
        else:
            bits = _QUOTIENT_BITS + digits
        if bits > _MAX_FRACTION_BITS:
            raise NotSymbolic
        unit = 2**bits
        common = math.gcd(unit, self.bottom) if isinstance(self.bottom, int) else 1
        top = float_quotient(self.top * (unit // common), self.bottom // common, digits)
        return Ratio(top, unit, self.is_natural)

    def times(self, factor: Ratio, dtype: DType) -> Ratio:
        """The product of two floats of `dtype`."""
        is_exact = self.is_power_of_two or factor.is_power_of_two
        return self * factor if is_exact else (self * factor).rounded(dtype)

    def maximum(self, other: Ratio) -> Ratio:
        a, b, bottom = self._over_one_bottom(other)
        return Ratio(maximum(a, b), bottom, self.is_natural or other.is_natural)

    def minimum(self, other: Ratio) -> Ratio:
        a, b, bottom = self._over_one_bottom(other)
        return Ratio(minimum(a, b), bottom, self.is_natural and other.is_natural)

    def plain(self) -> Ratio | float:
        return int(self.top) / int(self.bottom) if self.is_known else self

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

    def _over_one_bottom(self, other: Ratio) -> tuple[Size, Size, Size]:
        a, b = self.bottom, other.bottom
        common = math.gcd(a, b) if isinstance(a, int) and isinstance(b, int) else 1
        return self.top * (b // common), other.top * (a // common), a * (b // common)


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

    @staticmethod
    def of_node(node: Value, name: str) -> Array | Symbolic:
        """The values that a node has in a run."""
        if not is_small(node.shape):
            raise NeedsShapes(
                f"{name!r} decides a shape, so its own must be known and small, not {node.shape}; fix it with shapes="
            )
        unit = _SCALE_UNIT if is_float(node.dtype) else 1
        numbers = node
        if unit > 1:
            scaled = np.rint(cast(node, FLOAT64) * unit)
            numbers = cast(np.where(abs(scaled) < 2**63, scaled, -1), INT64)
        sizes = as_sizes(numbers, f"{name!r}, which must also be below {2**63 // unit},", signed=unit == 1)
        return settled(np.array([Ratio(size, unit) for size in sizes], object).reshape(node.shape), node.dtype)

    def tolist(self) -> Any:
        """As an array's `tolist`. An unknown integer is a size, and an unknown float a `Ratio`."""
        return _each(Ratio.plain if is_float(self.dtype) else lambda entry: entry.top, self.entries).tolist()

    def record(self, graph: GraphBuilder) -> Value:
        """A node that computes this array."""
        # The parts of a fraction can be too large for any integer type.
        has_fractions = any(entry.bottom != 1 for entry in self.entries.flat)
        zero = graph.lift(np.zeros((), FLOAT64 if has_fractions else INT64))

        def number(entry: Ratio) -> Value:
            top = SizeValue(entry.top)(zero)
            return cast(top if entry.bottom == 1 else top / SizeValue(entry.bottom)(zero), self.dtype)

        numbers = [number(entry) for entry in self.entries.flat]
        return reshape(stack(numbers) if len(numbers) > 1 else numbers[0], self.shape)


def is_small(shape: Shape) -> bool:
    return isinstance(count := product(shape), int) and count <= MAX_ENTRIES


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
    formula = functools.partial(FORMULAS[operator], **attributes)
    if is_float(dtype) and operator in _IN_FLOATS:
        formula = functools.partial(_IN_FLOATS[operator], dtype)
    entries = _each(formula, *map(_entries, operands))
    if dtype == BOOL and operator.startswith("Cast"):
        entries = _each(FALSE.differs, entries)
    return settled(entries if is_float(dtype) else _each(lambda entry: _wrapped(entry.trunc(), dtype), entries), dtype)


def reduced(operator: str, operand: Symbolic, shape: Shape) -> Array | Symbolic:
    """The result, of `shape`, of one of the operators in `REDUCTIONS`."""
    if any(size != 1 for size in shape):
        raise NotSymbolic
    total = functools.reduce(FORMULAS[REDUCTIONS[operator]], operand.entries.flat)
    if is_float(operand.dtype) and REDUCTIONS[operator] in _IN_FLOATS:
        total = total.rounded(operand.dtype)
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


def _wrapped(number: Ratio, dtype: DType) -> Ratio:
    """An integer as `dtype` holds it. Types of 32 bits are taken to hold any size."""
    if dtype == BOOL or (dtype.itemsize >= 4 and (dtype.kind == "i" or number.is_natural)):
        return number
    least = int(np.iinfo(dtype).min)
    return Ratio((number.top - least) % 2 ** (8 * dtype.itemsize) + least, 1, least == 0)


def _quotient(dtype: DType, a: Ratio, b: Ratio) -> Ratio:
    return a / b if b.is_power_of_two else (a / b).rounded(dtype)


def _clip(a: Ratio, min: Ratio | float | None = None, max: Ratio | float | None = None) -> Ratio:
    a = a if min is None else a.maximum(Ratio.of(min))
    return a if max is None else a.minimum(Ratio.of(max))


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
    "Abs": lambda a: a if a.is_natural else a.maximum(-a),
    "Relu": Ratio.positive_part,
    "Reciprocal": lambda a: TRUE / a,
    "Floor": Ratio.floor,
    "Ceil": Ratio.ceil,
    "Sum": lambda *terms: functools.reduce(Ratio.__add__, terms),
    "Max": lambda *terms: functools.reduce(Ratio.maximum, terms),
    "Min": lambda *terms: functools.reduce(Ratio.minimum, terms),
    "Clip": _clip,
    "Equal": lambda a, b: TRUE - a.differs(b),
    "Greater": Ratio.exceeds,
    "Less": lambda a, b: b.exceeds(a),
    "GreaterOrEqual": lambda a, b: TRUE - b.exceeds(a),
    "LessOrEqual": lambda a, b: TRUE - a.exceeds(b),
    "Not": TRUE.__sub__,
    "And": Ratio.__mul__,
    "Or": Ratio.maximum,
    "Xor": Ratio.differs,
    "Where": _where,
}
# The formulas whose exact result a float may not hold.
_IN_FLOATS: dict[str, Callable[..., Ratio]] = {
    "Cast": lambda dtype, a: a.rounded(dtype),
    "CastLike": lambda dtype, a: a.rounded(dtype),
    "Add": lambda dtype, a, b: (a + b).rounded(dtype),
    "Sub": lambda dtype, a, b: (a - b).rounded(dtype),
    "Mul": lambda dtype, a, b: a.times(b, dtype),
    "Div": _quotient,
    "Reciprocal": lambda dtype, a: _quotient(dtype, TRUE, a),
    "Sum": lambda dtype, *terms: functools.reduce(lambda a, b: (a + b).rounded(dtype), terms),
}
REDUCTIONS = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMax": "Max", "ReduceMin": "Min"}

# The operators that only move the elements of their first input, or for Concat, of all.
MOVEMENTS = frozenset(
    ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile")
) | frozenset(("Concat", "Split", "Slice", "Gather", "GatherElements", "GatherND"))
