"""A small program of elementwise functions, which a device may run as one pass over memory."""

from typing import NamedTuple

MODEST = 256


def is_modest(factor: float) -> bool:
    """Whether a constant factor may be merged with another: it is too near 1 to be keeping a product in range."""
    return 1 / MODEST <= abs(factor) <= MODEST


class Term(NamedTuple):
    """`function` of earlier values, by their numbers; or, made by `constant`, a float.

    A function is elementwise, or is "cast", which turns a bool into the formula's float type.
    """

    function: str
    sources: tuple[int, ...] = ()
    literal: str = ""  # As text, since 0.0 equals -0.0 and NaN does not equal itself.


def constant(value: float) -> Term:
    return Term("constant", (), float(value).hex())


class Formula(NamedTuple):
    """With n operands, values 0 to n - 1 are those, and value n + i is `terms[i]`. `results` names values.

    So relu(a + b) is Formula((Term("add", (0, 1)), Term("relu", (2,))), (3,)).
    """

    terms: tuple[Term, ...]
    results: tuple[int, ...]


class FormulaBuilder:
    """Collects terms. An int is the number of a value, and a float is a constant."""

    def __init__(self, operands: int) -> None:
        self.operands = operands
        self.terms: list[Term] = []

    def add(self, term: Term) -> int:
        self.terms.append(term)
        return self.operands + len(self.terms) - 1

    def apply(self, function: str, *sources: int | float) -> int:
        return self.add(Term(function, tuple([x if isinstance(x, int) else self.add(constant(x)) for x in sources])))

    def formula(self, *results: int) -> Formula:
        return Formula(tuple(self.terms), results)
