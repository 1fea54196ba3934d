"""`np.einsum`, as transposes and batched matrix products."""

import itertools
import math
import re
import string
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.core.dims import Shape, differ, product
from stridewise.core.dtypes import parse_dtype
from stridewise.core.messages import quoted
from stridewise.core.node import Value
from stridewise.core.overrides import implements
from stridewise.core.values import as_numeric
from stridewise.ops.array.casts import cast
from stridewise.ops.array.reshape import broadcast_to, reshape, transpose
from stridewise.ops.general import broadcast_shapes, common_dtype
from stridewise.ops.math.elementwise import elementwise
from stridewise.ops.math.linalg import diagonal
from stridewise.ops.math.matmul import matmul
from stridewise.ops.math.reduce import sum_
from stridewise.ops.named import named_result

_LETTERS = string.ascii_uppercase + string.ascii_lowercase

# What an unknown size counts as when the order of the products is chosen.
_TYPICAL_SIZE = 64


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
        total = cast(sum_(self.value, axes), self.value.dtype) if axes else self.value
        return Term(total, [letter for letter in self.letters if letter in letters])


@implements(np.einsum)
def einsum(*arguments: Any, dtype: Any = None, optimize: Any = None) -> Value:
    """`optimize` is not read: the pair with the smallest result is always multiplied first."""
    equation, *given = arguments if isinstance(arguments[0], str) else _with_letters(arguments)
    operands = [as_numeric("einsum", f"operand {position}", x) for position, x in enumerate(given)]
    dtype = common_dtype(*operands) if dtype is None else parse_dtype("einsum", dtype)
    operands = [cast(x, dtype) for x in operands]
    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(operands):
        raise ValueError(
            f"einsum: {quoted(equation)} has {left.count(',') + 1} terms, but there are {len(operands)} operands"
        )
    terms = list(map(_term, left.split(","), operands))
    pairs = zip(left.split(","), terms, strict=True)
    spreads = {sum(map(str.isdigit, term.letters)) for text, term in pairs if "..." in text}
    spread = max(spreads, default=0)
    once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
    right = right if arrow else "..." * ("..." in left) + "".join(once)
    wanted = _letters(right, spread)
    if len(set(wanted)) < len(wanted) or not set(wanted) <= {letter for term in terms for letter in term.letters}:
        raise ValueError(
            f"einsum: each letter of the result of {quoted(equation)} must come once, and in an operand too"
        )
    while len(terms) > 1:
        pair = min(itertools.combinations(range(len(terms)), 2), key=lambda pair: _cost(terms, pair, wanted))
        needed, (b, a) = _needed(terms, pair, wanted), (terms.pop(pair[1]), terms.pop(pair[0]))
        terms.insert(pair[0], _contracted(a, b, needed))
    result = cast(terms[0].keeping(wanted).ordered(wanted), dtype)
    # ONNX Runtime takes no capitals, and does not sum over an ellipsis. ONNX's ellipses are all of one length.
    is_portable = left == left.lower() and ("..." in right or not spread) and len(spreads) < 2
    return named_result(result, "einsum", operands, f"{left}->{right}") if is_portable else result


def _with_letters(arguments: Sequence[Any]) -> list[Any]:
    """The equation and the operands of the form einsum(a, [0, 1], b, [1, 2], [0, 2])."""

    def text(numbers: Sequence[Any]) -> str:
        if any(number is not ... and number not in range(len(_LETTERS)) for number in numbers):
            raise ValueError(
                f"einsum: an axis's number must be from 0 to {len(_LETTERS) - 1}, but got {quoted(numbers)}"
            )
        return "".join("..." if number is ... else _LETTERS[number] for number in numbers)

    result = f"->{text(arguments[-1])}" if len(arguments) % 2 else ""
    return [",".join(map(text, arguments[1::2])) + result, *arguments[:-1:2]]


def _needed(terms: Sequence[Term], pair: tuple[int, int], wanted: Sequence[str]) -> set[str]:
    """The letters that outlast the product of a pair."""
    return {*wanted}.union(*(term.letters for position, term in enumerate(terms) if position not in pair))


def _cost(terms: Sequence[Term], pair: tuple[int, int], wanted: Sequence[str]) -> tuple[bool, int]:
    """Outer products come last, and otherwise small results come first."""
    a, b = (dict(zip(terms[position].letters, terms[position].value.shape, strict=True)) for position in pair)
    sizes = [size for letter, size in (a | b).items() if letter in _needed(terms, pair, wanted)]
    return a.keys().isdisjoint(b), math.prod(size if isinstance(size, int) else _TYPICAL_SIZE for size in sizes)


def _letters(text: str, spread: int) -> list[str]:
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text):
        raise ValueError(f"einsum: {quoted(text)} is not a term of letters with at most one ellipsis")
    before, ellipsis, after = text.partition("...")
    return [*before, *map(str, range(spread, 0, -1) if ellipsis else ()), *after]


def _term(text: str, value: Value) -> Term:
    letters = _letters(text, value.ndim - len(text.replace("...", "")))
    if len(letters) != value.ndim:
        raise ValueError(f"einsum: the term {quoted(text)} does not fit shape {value.shape}")
    while twice := next((letter for letter in letters if letters.count(letter) > 1), None):
        first = letters.index(twice)
        second = letters.index(twice, first + 1)
        if differ(value.shape[first], value.shape[second]):
            raise ValueError(f"einsum: the axes {twice!r} of the term {text!r} differ in size in shape {value.shape}")
        value = diagonal(value, 0, first, second)
        letters = [letter for axis, letter in enumerate(letters) if axis not in (first, second)] + [twice]
    return Term(value, letters)


def _contracted(a: Term, b: Term, needed: set[str]) -> Term:
    a, b = a.keeping(needed.union(b.letters)), b.keeping(needed.union(a.letters))
    shared = [letter for letter in a.letters if letter in b.letters]
    batch, summed = [x for x in shared if x in needed], [x for x in shared if x not in needed]
    rows, columns = ([letter for letter in term.letters if letter not in shared] for term in (a, b))
    depth = dict(zip(summed, broadcast_shapes("einsum", a.sizes(summed), b.sizes(summed)), strict=True))

    def matrices(term: Term, first: list[str], second: list[str]) -> Value:
        sizes = map(depth.get, term.letters, term.value.shape)
        term = term._replace(value=broadcast_to(term.value, tuple(sizes)))
        shape = (*term.sizes(batch), product(term.sizes(first)), product(term.sizes(second)))
        return reshape(term.ordered(batch + first + second), shape)

    left, right = matrices(a, rows, summed), matrices(b, summed, columns)
    result = matmul(left, right) if summed else elementwise("multiply", left, right)
    return Term(reshape(result, (*result.shape[:-2], *a.sizes(rows), *b.sizes(columns))), batch + rows + columns)
