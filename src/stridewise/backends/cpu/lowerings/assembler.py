"""From a formula to instructions for the native machine, which has one register and reads sources from memory."""

import math
from collections import Counter
from typing import Literal, NamedTuple, TypeAlias

from stridewise.core.formula import Formula, Term, constant

# How far the arithmetic may depart from the formula's. "contracted" leaves a product unrounded on its way into
# a sum. "loose" also merges constant factors, so that x / 3 may be a last place off even where it is whole.
Rounding: TypeAlias = Literal["exact", "contracted", "loose"]

# The opcode for when the register holds a function's second argument.
_REVERSED = {
    "subtract": "reversed_subtract",
    "divide": "reversed_divide",
    "less": "greater",
    "greater": "less",
    "less_equal": "greater_equal",
    "greater_equal": "less_equal",
}
# Truth values are 1 and 0, so logic is arithmetic.
_RENAMED = {"logical_and": "multiply", "logical_or": "maximum", "logical_xor": "not_equal", "where": "select"}
_WITH_CONSTANT = {"relu": ("maximum", 0.0), "negative": ("multiply", -1.0), "logical_not": ("equal", 0.0)}
_OF_MAGNITUDE = {"isinf": "equal", "isfinite": "less"}


class Assembly(NamedTuple):
    """Sources are numbered through the operands, the results, the temporaries and then the constants."""

    temporaries: int
    constants: tuple[float, ...]
    instructions: tuple[tuple[str, int, int], ...]


def assemble(formula: Formula, operands: int, rounding: Rounding) -> Assembly:
    values = _Values(formula, operands)
    if rounding == "loose":
        values.merge_factors()
    if rounding != "exact":
        values.contract()
    return _schedule(values)


class _Values:
    """A formula in the machine's own functions. `terms` is by value, in an order in which they can be computed."""

    def __init__(self, formula: Formula, operands: int) -> None:
        self.operands = operands
        self.terms: dict[int, Term] = {}
        self.constants: dict[int, float] = {}
        numbers = list(range(operands))
        for term in formula.terms:
            numbers.append(self._lower(term._replace(sources=tuple(numbers[source] for source in term.sources))))
        self.results = [numbers[value] for value in formula.results]

    def _lower(self, term: Term) -> int:
        function, sources, literal = term
        if function == "constant":
            self.constants[number := -1 - len(self.constants)] = float.fromhex(literal)
            return number
        if function == "cast":
            return sources[0]
        if function == "logaddexp":
            return self._logaddexp(*sources)
        if function == "isnan":
            function, sources = "not_equal", sources * 2
        elif function in _WITH_CONSTANT:
            function, value = _WITH_CONSTANT[function]
            sources += (self._lower(constant(value)),)
        elif function in _OF_MAGNITUDE:
            function = _OF_MAGNITUDE[function]
            sources = self._lower(Term("absolute", sources)), self._lower(constant(math.inf))
        self.terms[number := self.operands + len(self.terms)] = Term(_RENAMED.get(function, function), sources)
        return number

    def _logaddexp(self, a: int, b: int) -> int:
        def apply(function: str, *sources: int) -> int:
            return self._lower(Term(function, sources))

        # Equal infinities have a gap of 0, but their difference is NaN.
        gap = apply("negative", apply("absolute", apply("subtract", a, b)))
        gap = apply("where", apply("equal", a, b), self._lower(constant(0)), gap)
        return apply("add", apply("log1p", apply("exp", gap)), apply("maximum", a, b))

    def readers(self) -> Counter[int]:
        return Counter([*self.results, *(source for term in self.terms.values() for source in term.sources)])

    def _scaling(self, number: int) -> tuple[int, float] | None:
        """(x, factor), if the value is x times a constant far enough from the ends of the range to be merged."""
        function, sources, _ = self.terms.get(number, Term(""))
        if function not in ("multiply", "divide"):
            return None
        x, by = sources[::-1] if function == "multiply" and sources[0] in self.constants else sources
        if not 1e-6 < abs(factor := self.constants.get(by, 0.0)) < 1e6:
            return None
        return x, factor if function == "multiply" else 1 / factor

    def merge_factors(self) -> None:
        readers = self.readers()
        for number in list(self.terms):
            if scaling := self._scaling(number):
                x, factor = scaling
                if readers[x] == 1 and (inner := self._scaling(x)):
                    del self.terms[x]
                    x, factor = inner[0], factor * inner[1]
                self.terms[number] = Term("multiply", (x, self._lower(constant(factor))))

    def contract(self) -> None:
        readers = self.readers()
        for number, (function, sources, _) in list(self.terms.items()):
            if function != "add":
                continue
            # The later product is the one that is in the register.
            for product, other in sorted((sources, sources[::-1]), reverse=True):
                if readers[product] == 1 and product in self.terms and self.terms[product].function == "multiply":
                    self.terms[number] = Term("multiply_add", (*self.terms.pop(product).sources, other))
                    break


def _spelling(term: Term, held: int | None) -> tuple[str, int, tuple[int, ...]]:
    """An opcode, the value that it needs in the register, and its sources: with `held` there, if that can be."""
    function, (first, *others), _ = term
    if held != first and held in others and function != "select":
        if function != "multiply_add":
            return _REVERSED.get(function, function), others[0], (first,)
        if held == others[0]:
            return function, others[0], (first, others[1])
        return "add_product", others[1], (first, others[0])
    return function, first, tuple(others)


def _schedule(values: _Values) -> Assembly:
    # First with values for sources. A value that some instruction reads from memory is stored when it is made.
    code: list[tuple[str, tuple[int, ...], int | None]] = []
    held = None
    for number, term in values.terms.items():
        opcode, needed, sources = _spelling(term, held)
        if needed != held:
            code.append(("load", (needed,), None))
        code.append((opcode, sources, held := number))
    code += [("load", (value,), value) for value in dict.fromkeys(values.results) if value not in values.terms]
    last_read = {source: position for position, (_, sources, _) in enumerate(code) for source in sources}

    arrays = values.operands + len(values.results)
    places = {value: value for value in (*range(values.operands), *values.constants)}
    instructions: list[tuple[str, int, int]] = []
    free: list[int] = []
    temporaries = 0
    for position, (opcode, sources, made) in enumerate(code):
        a, b, *_ = *(places[source] for source in sources), 0, 0
        instructions.append((opcode, a, b))
        free += {places[s] for s in sources if last_read[s] == position and places[s] >= arrays}
        targets = [values.operands + i for i, value in enumerate(values.results) if value == made]
        if made is not None and made in values.terms and made in last_read:
            if not free:
                free.append(arrays + temporaries)
                temporaries += 1
            targets.append(places.setdefault(made, free.pop()))
        instructions += [("store", target, 0) for target in targets]

    while instructions[-1][0] != "store":  # Nothing reads these.
        instructions.pop()

    def final(place: int) -> int:
        return place if place >= 0 else arrays + temporaries - 1 - place

    numbered = tuple((opcode, final(a), final(b)) for opcode, a, b in instructions)
    return Assembly(temporaries, tuple(values.constants.values()), numbered)
