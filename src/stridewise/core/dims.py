"""Sizes that are unknown until a graph is fed.

A `Dim` is a polynomial over symbols, quotients and maxima, kept in one canonical form so
that sizes which are equal by plain algebra compare equal. Arithmetic that cancels every unknown
gives an ordinary int, so shape rules are written once for both.

A deep network's sizes are built from each other, so that written out they would double with every layer. They share
their factors instead, and nothing here looks below one level except through `factors_in`, which visits each once.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, NoReturn, TypeAlias

from stridewise.core.caching import lazy
from stridewise.core.callers import is_calling_with

# A polynomial with more terms, or a higher degree, becomes one factor. Algebra then no longer sees into it.
_MAX_TERMS = 64

# A maximum of more sizes is not merged into another.
_MAX_MERGED = 16

# A longer formula is printed as its kind and digest.
_MAX_TEXT = 200

Kind: TypeAlias = Literal["symbol", "floordiv", "max", "float"]


class Factor:
    """An unknown that polynomial algebra cannot see into. A symbol may have the text of a formula, and is not one."""

    __slots__ = ("digest", "is_abridged", "is_natural", "kind", "operands", "text")

    def __init__(self, kind: Kind, operands: tuple[Size, ...] = (), name: str = "") -> None:
        import hashlib  # It loads OpenSSL, which calls on arrays do without.

        self.kind, self.operands = kind, operands
        parts = [[(count, *[f.digest for f in monomial]) for monomial, count in _terms(size)] for size in operands]
        self.digest: str = hashlib.blake2b(ascii((kind, name, parts)).encode(), digest_size=16).hexdigest()
        self.is_natural: bool = (any if kind == "max" else all)(map(never_negative, operands))
        listed = f"{kind}({', '.join(map(repr, operands))})"
        formula = "//".join(map(_bracketed, operands)) if kind == "floordiv" else listed
        self.is_abridged = len(formula) > _MAX_TEXT
        self.text: str = f"<{kind} {self.digest[:16]}>" if self.is_abridged else name or formula

    def __eq__(self, other: object) -> bool:
        return type(other) is Factor and self.digest == other.digest

    def __lt__(self, other: Factor) -> bool:
        return (self.text, self.digest) < (other.text, other.digest)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return self.text


Monomial: TypeAlias = tuple[Factor, ...]


@dataclass(frozen=True, repr=False)
class Dim:
    """A size that depends on what is fed. Make one with `symbol`."""

    terms: tuple[tuple[Monomial, int], ...]

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def _hash(self) -> int:
        return hash(self.terms)

    def __reduce__(self) -> tuple[Any, ...]:
        # A flat list, since pickle would recurse through the factors.
        numbers = {factor: number for number, factor in enumerate(factors_in(self))}

        def flat(size: Size) -> FlatTerms:
            return [([numbers[factor] for factor in monomial], count) for monomial, count in _terms(size)]

        return _unpickled, ([(f.kind, [*map(flat, f.operands)], f.text) for f in numbers], flat(self))

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, Dim | Integral):
            return NotImplemented
        return _sum(self, other)

    __radd__ = __add__

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, Dim | Integral):
            return NotImplemented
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

    def __index__(self) -> int:
        # np.zeros and np.empty convert their shape before they hand it, as it was given, to the node in `like=`.
        # Anywhere else a number would be a wrong answer, as in range(n). Should NumPy keep this one, it refuses it.
        return -1 if is_calling_with(sys._getframe().f_back, "like") else self._refuse()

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
FlatTerms: TypeAlias = list[tuple[list[int], int]]


def symbol(name: str) -> Dim:
    """The unknown size called `name`."""
    return as_size(Factor("symbol", name=name))


def as_size(factor: Factor) -> Dim:
    return Dim((((factor,), 1),))


def factors_in(size: Size, done: Container[Factor] = ()) -> Iterator[Factor]:
    """Each factor of `size` at any depth, after those of its operands. What is `done` is neither given nor entered."""
    entered: set[Factor] = set()
    stack = [(factor, False) for factor in _own_factors(size)]
    while stack:
        factor, is_ready = stack.pop()
        if is_ready:
            yield factor
        elif factor not in done and factor not in entered:
            entered.add(factor)
            stack += [(factor, True), *((inner, False) for inner in _own_factors(*factor.operands))]


def substitute(size: Size, sizes: Mapping[str, Size], found: dict[Factor, Size] | None = None) -> Size:
    """Replace the symbols named in `sizes`; with all of them known the result is an int.

    `found` gathers what each factor comes to, for later calls with the same `sizes`.
    """
    values = {} if found is None else found

    def evaluate(size: Size) -> Size:
        return total([count * product([values[factor] for factor in monomial]) for monomial, count in _terms(size)])

    if not isinstance(size, Dim):
        return size
    for factor in factors_in(size, values):
        if factor.kind == "symbol":
            values[factor] = sizes.get(factor.text, as_size(factor))
        else:
            function: Any = {"floordiv": operator.floordiv, "max": maximum, "float": float_quotient}[factor.kind]
            values[factor] = function(*map(evaluate, factor.operands))
    return evaluate(size)


def total(sizes: Iterable[Size]) -> Size:
    return _collect([term for size in sizes for term in _terms(size)])


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result *= size
    return result


def maximum(*sizes: Size) -> Size:
    if len(set(sizes)) == 1:
        return sizes[0]
    # Sizes a constant apart can be ordered without knowing them.
    largest: dict[tuple[tuple[Monomial, int], ...], Size] = {}
    for size in (operand for given in sizes for operand in _max_operands(given)):
        constant, unknown = _split(size)
        if unknown not in largest or constant > _split(largest[unknown])[0]:
            largest[unknown] = size
    candidates = tuple([largest[unknown] for unknown in sorted(largest)])
    return candidates[0] if len(candidates) == 1 else as_size(Factor("max", tuple(sorted(candidates, key=repr))))


def minimum(*sizes: Size) -> Size:
    return -maximum(*(-size for size in sizes))


def ceil_div(size: Size, divisor: int) -> Size:
    return (size + (divisor - 1)) // divisor


def float_quotient(dividend: Size, divisor: Size, digits: int) -> Size:
    """The floor of the float nearest to the quotient, among those of that many binary digits."""
    if isinstance(dividend, Dim) or isinstance(divisor, Dim):
        return as_size(Factor("float", (dividend, divisor, digits)))
    from fractions import Fraction  # Slow to import, and seldom needed.

    exact = Fraction(dividend, divisor)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    last_place = Fraction(2) ** (exponent + (abs(exact) >= Fraction(2) ** exponent) - digits)
    return math.floor(round(exact / last_place) * last_place)


def never_negative(size: Size) -> bool:
    """Whether the form of `size` shows it to be at least 0, given that every symbol is."""
    if not isinstance(size, Dim):
        return size >= 0
    return all(count > 0 and all(factor.is_natural for factor in monomial) for monomial, count in size.terms)


def differ(a: Size, b: Size) -> bool:
    """Whether two sizes are certainly unequal. What stays open is checked again once it is known."""
    gap = a - b
    return isinstance(gap, int) and gap != 0


def shapes_differ(a: Shape, b: Shape) -> bool:
    """Whether two shapes are known to differ. A size that is still unknown does not count as a difference."""
    return len(a) != len(b) or any(map(differ, a, b))


def within(sizes: Iterable[Size], least: int = 0, most: int = 2**63 - 1) -> bool:
    """Whether the known sizes are in this range. Unknown ones are checked once they are known."""
    return all(least <= size <= most for size in sizes if isinstance(size, int))


def known(shape: Iterable[Size]) -> tuple[int, ...]:
    """`shape` as ints, where the caller needs every size to be known."""
    return tuple(map(int, shape))


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Dim) else (((), int(size)),)


def _own_factors(*sizes: Size) -> list[Factor]:
    return [factor for size in sizes for monomial, _ in _terms(size) for factor in monomial]


def _split(size: Size) -> tuple[int, tuple[tuple[Monomial, int], ...]]:
    """The constant term, and the others."""
    terms = _terms(size)
    return (0, terms) if terms[0][0] else (terms[0][1], terms[1:])


def _unpickled(entries: list[tuple[Kind, list[FlatTerms], str]], terms: FlatTerms) -> Size:
    factors: list[Factor] = []

    def size(terms: FlatTerms) -> Size:
        found = tuple([(tuple([factors[number] for number in numbers]), count) for numbers, count in terms])
        return Dim(found) if found[-1][0] else found[0][1]

    for kind, operands, text in entries:
        factors.append(Factor(kind, tuple(map(size, operands)), text if kind == "symbol" else ""))
    return size(terms)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    counts: dict[Monomial, int] = {(): 0}
    for monomial, count in terms:
        counts[monomial] = counts.get(monomial, 0) + count
    kept = sorted(item for item in counts.items() if item[1])
    if not (degree := max([len(monomial) for monomial, _ in kept], default=0)):
        return counts[()]
    size = Dim(tuple(kept))
    return size if max(len(kept), degree) <= _MAX_TERMS else as_size(Factor("max", (size,)))


@functools.lru_cache(1024)
def _sum(a: Size, b: Size) -> Size:
    return _collect([*_terms(a), *_terms(b)])


def _sole_factor(size: Size) -> Factor | None:
    (monomial, count), *others = _terms(size)
    return monomial[0] if not others and count == 1 and len(monomial) == 1 else None


def _max_operands(size: Size) -> Iterable[Size]:
    """Sizes whose maximum is `size`. Since max(a, b) + 1 is max(a + 1, b + 1), a chain of crops stays one maximum."""
    match _split(size):
        case constant, (((Factor(kind="max", operands=operands),), 1),) if 1 < len(operands) <= _MAX_MERGED:
            return [operand + constant for operand in operands]
    return (size,)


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
    return whole + as_size(Factor("floordiv", operands))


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
