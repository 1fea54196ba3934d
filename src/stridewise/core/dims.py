"""Sizes that are unknown until a graph is fed.

A `Dim` is a polynomial over symbols, floor divisions and maxima, kept in one canonical form so
that sizes which are equal by plain algebra compare equal. Arithmetic that cancels every unknown
gives an ordinary int, so shape rules are written once for both.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, NoReturn, TypeAlias

# Each axis of a product can double the terms. Real shapes stay below a hundred.
MAX_TERMS = 2**14


@dataclass(frozen=True)
class Factor:
    """An unknown that polynomial algebra cannot see into. A symbol may have the text of a formula, and is not one."""

    text: str
    kind: Literal["symbol", "floordiv", "max"]
    operands: tuple[Size, ...] = ()

    def __lt__(self, other: Factor) -> bool:
        return (self.text, self.kind) < (other.text, other.kind)

    def __hash__(self) -> int:
        return hash(self.text)

    def substitute(self, sizes: Mapping[str, Size]) -> Size:
        if self.kind == "symbol":
            return sizes[self.text] if self.text in sizes else _lift(self)
        operands = [substitute(operand, sizes) for operand in self.operands]
        return operands[0] // operands[1] if self.kind == "floordiv" else maximum(*operands)


Monomial: TypeAlias = tuple[Factor, ...]


@dataclass(frozen=True, repr=False)
class Dim:
    """A size that depends on what is fed. Make one with `symbol`."""

    terms: tuple[tuple[Monomial, int], ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dim, (self.terms,)  # Without the hash, which differs from process to process.

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, Dim | Integral):
            return NotImplemented
        return _sum(self, other)

    __radd__ = __add__

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, Dim | Integral):
            return NotImplemented
        if len(self.terms) * len(_terms(other)) > MAX_TERMS:
            raise ValueError(f"a product of unknown sizes has over {MAX_TERMS} terms; give some axes a fixed size")
        return _collect((tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in _terms(other))

    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if isinstance(other, Dim | Integral) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other) if isinstance(other, Dim | Integral) else NotImplemented

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other if isinstance(other, Dim | Integral) else NotImplemented

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(
            f"the size {self} is unknown until the graph is fed, so it cannot be compared or used as a "
            "number here; pass it to an op such as reshape, or give the placeholder a fixed size"
        )

    __bool__ = __int__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __repr__(self) -> str:
        def term(monomial: Monomial, count: int) -> str:
            texts = [
                f"({f.text})" if f.kind == "floordiv" and (count != 1 or monomial[1:]) else f.text for f in monomial
            ]
            return "*".join(texts if count == 1 and texts else [str(count), *texts])

        ordered = sorted(self.terms, key=lambda item: not item[0])
        return "+".join(term(*item) for item in ordered).replace("+-", "-")


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]


def symbol(name: str) -> Dim:
    """The unknown size called `name`."""
    return _lift(Factor(name, "symbol"))


def substitute(size: Size, sizes: Mapping[str, Size]) -> Size:
    """Replace the symbols named in `sizes`; with all of them known the result is an int."""
    if not isinstance(size, Dim):
        return size
    total: Size = 0
    for monomial, count in size.terms:
        total += count * product(factor.substitute(sizes) for factor in monomial)
    return total


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result *= size
    return result


def maximum(*sizes: Size) -> Size:
    if len(set(sizes)) == 1:
        return sizes[0]
    candidates: list[Size] = []
    for size in (operand for given in sizes for operand in _max_operands(given)):
        # Two sizes a constant apart can be ordered without knowing either.
        for position, rival in enumerate(candidates):
            if isinstance(gap := size - rival, int):
                candidates[position] = size if gap > 0 else rival
                break
        else:
            candidates.append(size)
    if len(candidates) == 1:
        return candidates[0]
    candidates.sort(key=repr)
    return _lift(Factor(f"max({', '.join(map(repr, candidates))})", "max", tuple(candidates)))


def minimum(*sizes: Size) -> Size:
    return -maximum(*(-size for size in sizes))


def ceil_div(size: Size, divisor: int) -> Size:
    return (size + (divisor - 1)) // divisor


def differ(a: Size, b: Size) -> bool:
    """Whether two sizes are certainly unequal. What stays open is checked again once it is known."""
    gap = a - b
    return isinstance(gap, int) and gap != 0


def shapes_differ(a: Shape, b: Shape) -> bool:
    return len(a) != len(b) or any(map(differ, a, b))


def known(shape: Iterable[Size]) -> tuple[int, ...]:
    """`shape` as ints, where the caller needs every size to be known."""
    return tuple(map(int, shape))


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Dim) else (((), int(size)),)


def _lift(factor: Factor) -> Dim:
    return Dim((((factor,), 1),))


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    counts: dict[Monomial, int] = {(): 0}
    for monomial, count in terms:
        counts[monomial] = counts.get(monomial, 0) + count
    kept = sorted(item for item in counts.items() if item[1])
    return Dim(tuple(kept)) if any(monomial for monomial, _ in kept) else counts[()]


@functools.lru_cache(1024)
def _sum(a: Size, b: Size) -> Size:
    return _collect([*_terms(a), *_terms(b)])


def _sole_factor(size: Size) -> Factor | None:
    (monomial, count), *others = _terms(size)
    return monomial[0] if not others and count == 1 and len(monomial) == 1 else None


def _max_operands(size: Size) -> tuple[Size, ...]:
    factor = _sole_factor(size)
    return factor.operands if factor and factor.kind == "max" else (size,)


@functools.lru_cache(1024)  # A network divides the same few sizes in layer after layer.
def _floordiv(dividend: Size, divisor: Size) -> Size:
    if dividend == divisor:
        return 1
    if divisor == 1:
        return dividend
    (unit, scale), *others = _terms(divisor)
    whole: Size = 0
    if not others:
        # Whatever the divisor goes into exactly comes out of the floor.
        whole = _collect(
            (rest, count // scale)
            for monomial, count in _terms(dividend)
            if (count % scale == 0 or not monomial) and (rest := _without(monomial, unit)) is not None
        )
        dividend -= whole * divisor
    if isinstance(dividend, int) and (dividend == 0 or isinstance(divisor, int)):
        return whole + (dividend // divisor if dividend else 0)
    common = math.gcd(*(count for size in (dividend, divisor) for _, count in _terms(size)))
    operands = tuple(_collect((m, count // common) for m, count in _terms(size)) for size in (dividend, divisor))
    return whole + _lift(Factor("//".join(map(_bracketed, operands)), "floordiv", operands))


def _without(monomial: Monomial, unit: Monomial) -> Monomial | None:
    """The quotient, if `unit` divides the monomial."""
    rest = list(monomial)
    for factor in unit:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _bracketed(size: Size) -> str:
    factor = _sole_factor(size)
    return repr(size) if isinstance(size, int) or (factor and factor.kind != "floordiv") else f"({size})"
