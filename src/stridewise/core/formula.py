"""A small program of elementwise functions, which a device may run as one pass over memory."""

from typing import NamedTuple

# A float32 or float64 formula may hold these. Apart from "cast", which turns a bool into the formula's
# float type, each is the elementwise primitive of the same name.
FUSIBLE = frozenset({
    "add", "subtract", "multiply", "divide", "maximum", "minimum", "negative", "absolute", "square", "sign",
    "sqrt", "exp", "expm1", "log", "log1p", "logaddexp", "tanh", "sigmoid", "erf",
    "relu", "floor", "ceil", "rint", "where", "cast",
    "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan", "isinf", "isfinite",
    "logical_not", "logical_and", "logical_or", "logical_xor",
})  # fmt: skip


class Term(NamedTuple):
    """`function` of earlier values, by their numbers; or, made by `constant`, a float."""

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
