"""From a formula to instructions for the native machine, which has one register and reads sources from memory."""

import math
from collections import Counter
from typing import Literal, NamedTuple, TypeAlias

from stridewise.core.formula import Formula, Term, is_modest

# How far the arithmetic may depart from the formula's. "contracted" leaves a product unrounded on its way into
# a sum. "loose" also multiplies by a reciprocal, so that x / 3 may be a last place off even where it is whole.
Rounding: TypeAlias = Literal["exact", "contracted", "loose"]

# Faster operations for a second source that is known not to be NaN.
_WITH_BOUND = {"maximum": "at_least", "minimum": "at_most"}


class Assembly(NamedTuple):
    """Sources are numbered through the operands, the results, the temporaries and then the constants."""

    temporaries: int
    constants: tuple[float, ...]
    instructions: tuple[tuple[str, int, int, bool], ...]  # An operation, its sources, and whether it is swapped.


def assemble(formula: Formula, operands: int, rounding: Rounding) -> Assembly:
    """`formula` is of native functions."""
    values = _Values(formula, operands)
    values.use_constants(reciprocals=rounding == "loose")
    if rounding != "exact":
        values.contract()
    return _schedule(values)


class _Values:
    """`terms` is by value, in an order in which they can be computed. Constants have negative numbers."""

    def __init__(self, formula: Formula, operands: int) -> None:
        self.operands = operands
        self.terms: dict[int, Term] = {}
        self.constants: dict[int, float] = {}
        numbers = list(range(operands))
        for number, (function, sources, literal) in enumerate(formula.terms, operands):
            if function != "constant":
                self.terms[number] = Term(function, tuple([numbers[source] for source in sources]))
            numbers.append(self._constant(float.fromhex(literal)) if function == "constant" else number)
        self.results = [numbers[value] for value in formula.results]

    def _constant(self, value: float) -> int:
        self.constants[number := -1 - len(self.constants)] = value
        return number

    def use_constants(self, reciprocals: bool) -> None:
        for number, (function, sources, _) in self.terms.items():
            x, *others = sources[::-1] if function in _WITH_BOUND and sources[0] in self.constants else sources
            value = self.constants.get(others[0], math.nan) if others else math.nan
            if function in _WITH_BOUND and not math.isnan(value):
                self.terms[number] = Term(_WITH_BOUND[function], (x, *others))
            elif function == "divide" and reciprocals and is_modest(value):
                self.terms[number] = Term("multiply", (x, self._constant(1 / value)))

    def contract(self) -> None:
        readers = Counter([*self.results, *(source for term in self.terms.values() for source in term.sources)])
        for number, (function, sources, _) in list(self.terms.items()):
            if function != "add":
                continue
            # The later product is the one that is in the register.
            for product, other in sorted((sources, sources[::-1]), reverse=True):
                if readers[product] == 1 and product in self.terms and self.terms[product].function == "multiply":
                    self.terms[number] = Term("multiply_add", (*self.terms.pop(product).sources, other))
                    break


def _spelling(term: Term, held: int | None) -> tuple[str, int, tuple[int, ...], bool]:
    """An operation, the value that it needs in the register (`held`, if that can be), its sources, and their order."""
    function, (first, *others), _ = term
    if held != first and held in others:
        if len(others) == 1:
            return function, others[0], (first,), True
        if function == "multiply_add" and held == others[0]:
            return function, others[0], (first, others[1]), False
        if function == "multiply_add":
            return "add_product", others[1], (first, others[0]), False
    return function, first, tuple(others), False


def _schedule(values: _Values) -> Assembly:
    # First with values for sources. A value that some instruction reads from memory is stored when it is made.
    code: list[tuple[str, tuple[int, ...], bool, int | None]] = []
    held = None
    for number, term in values.terms.items():
        operation, needed, sources, swapped = _spelling(term, held)
        if needed != held:
            code.append(("load", (needed,), False, None))
        code.append((operation, sources, swapped, held := number))
    code += [("load", (value,), False, value) for value in dict.fromkeys(values.results) if value not in values.terms]
    last_read = {source: position for position, (_, sources, _, _) in enumerate(code) for source in sources}

    arrays = values.operands + len(values.results)
    places = {value: value for value in (*range(values.operands), *values.constants)}
    instructions: list[tuple[str, int, int, bool]] = []
    free: list[int] = []
    temporaries = 0
    for position, (operation, sources, swapped, made) in enumerate(code):
        a, b, *_ = *(places[source] for source in sources), 0, 0
        instructions.append((operation, a, b, swapped))
        free += {places[s] for s in sources if last_read[s] == position and places[s] >= arrays}
        targets = [values.operands + i for i, value in enumerate(values.results) if value == made]
        if made is not None and made in values.terms and made in last_read:
            if not free:
                free.append(arrays + temporaries)
                temporaries += 1
            targets.append(places.setdefault(made, free.pop()))
        instructions += [("store", target, 0, False) for target in targets]

    while instructions[-1][0] != "store":  # Nothing reads these.
        instructions.pop()

    def final(place: int) -> int:
        return place if place >= 0 else arrays + temporaries - 1 - place

    numbered = tuple((operation, final(a), final(b), swapped) for operation, a, b, swapped in instructions)
    return Assembly(temporaries, tuple(values.constants.values()), numbered)
