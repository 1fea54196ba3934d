"""Einsum, as transposes and batched matrix products."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from stridewise.core.dims import Shape, product
from stridewise.core.node import Value
from stridewise.onnx.operators.registry import Site, operator
from stridewise.ops.array.casts import cast
from stridewise.ops.array.reshape import broadcast_to, reshape, transpose
from stridewise.ops.general import broadcast_shapes
from stridewise.ops.math.linalg import diagonal
from stridewise.ops.math.matmul import matmul
from stridewise.ops.math.reduce import sum_


class Term(NamedTuple):
    """An operand with a letter for each axis. The axes under an ellipsis are numbered from its end."""

    value: Value
    letters: list[str]

    def sizes(self, letters: Sequence[str]) -> Shape:
        return tuple(self.value.shape[self.letters.index(letter)] for letter in letters)

    def ordered(self, letters: Sequence[str]) -> Value:
        return transpose(self.value, [self.letters.index(letter) for letter in letters])

    def keeping(self, letters: Collection[str]) -> "Term":
        """Summed over all other letters."""
        axes = tuple(axis for axis, letter in enumerate(self.letters) if letter not in letters)
        return Term(sum_(self.value, axes) if axes else self.value, [a for a in self.letters if a in letters])


@operator("Einsum", operands="weight")
def _einsum(site: Site, *operands: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_term(text, value) for text, value in zip(left.split(","), operands, strict=True)]
    spread = max(sum(map(str.isdigit, term.letters)) for term in terms)
    once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
    wanted = _letters(right if arrow else "..." + "".join(once), spread)
    total, *others = terms
    for position, term in enumerate(others, 1):
        total = _contracted(
            total, term, {*wanted, *(letter for later in others[position:] for letter in later.letters)}
        )
    return cast(total.keeping(wanted).ordered(wanted), operands[0].dtype)


def _letters(text: str, spread: int) -> list[str]:
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text):
        raise ValueError(f"{text!r} is not a term of letters with at most one ellipsis")
    before, ellipsis, after = text.partition("...")
    return [*before, *map(str, range(spread, 0, -1) if ellipsis else ()), *after]


def _term(text: str, value: Value) -> Term:
    letters = _letters(text, value.ndim - len(text.replace("...", "")))
    if len(letters) != value.ndim:
        raise ValueError(f"the term {text!r} does not fit shape {value.shape}")
    while twice := next((letter for letter in letters if letters.count(letter) > 1), None):
        first = letters.index(twice)
        second = letters.index(twice, first + 1)
        value = diagonal(value, 0, first, second)
        letters = [letter for axis, letter in enumerate(letters) if axis not in (first, second)] + [twice]
    return Term(value, letters)


def _contracted(a: Term, b: Term, needed: set[str]) -> Term:
    a, b = a.keeping(needed.union(b.letters)), b.keeping(needed.union(a.letters))
    shared = [letter for letter in a.letters if letter in b.letters]
    batch, summed = [x for x in shared if x in needed], [x for x in shared if x not in needed]
    rows, columns = ([letter for letter in term.letters if letter not in shared] for term in (a, b))
    depth = dict(zip(summed, broadcast_shapes("Einsum", a.sizes(summed), b.sizes(summed)), strict=True))

    def matrices(term: Term, first: list[str], second: list[str]) -> Value:
        sizes = map(depth.get, term.letters, term.value.shape)
        term = term._replace(value=broadcast_to(term.value, tuple(sizes)))
        shape = (*term.sizes(batch), product(term.sizes(first)), product(term.sizes(second)))
        return reshape(term.ordered(batch + first + second), shape)

    result = matmul(matrices(a, rows, summed), matrices(b, summed, columns))
    return Term(reshape(result, (*result.shape[:-2], *a.sizes(rows), *b.sizes(columns))), batch + rows + columns)
