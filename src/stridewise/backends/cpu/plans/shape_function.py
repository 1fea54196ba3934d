"""Values that depend on unknown sizes, as a flat list of calls that is quick to run for any sizes."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stridewise.backends.cpu.deferred import Deferred
from stridewise.core.dims import Dim, Factor, Size, factors_in, float_quotient
from stridewise.ir.sizes import holds_unknown_size


class _Call(NamedTuple):
    target: int  # The index of its result.
    function: Callable[..., Any]
    arguments: Callable[[list[Any]], Sequence[Any]]
    symbols: int  # A bit for each that it depends on.


class ShapeFunction:
    """Each distinct value has one index in a list. One that depends on no unknown size is computed when it is added.

    Once all is added, threads may share it.
    """

    def __init__(self) -> None:
        self.symbols: dict[str, int] = {}  # Their indices.
        self._values: list[Any] = []
        self._needs: list[int] = []
        self._calls: list[_Call] = []
        self._indices: dict[tuple[Any, ...], int] = {}
        self._factors: dict[Factor, int] = {}  # Added from the inside out, so that depth costs no recursion.
        self._added: dict[int, tuple[int, Any]] = {}  # By id, with the object, so that its id stays its own.
        self._latest = self._values

    def add(self, value: Any) -> int:
        """The index of a size, a `Deferred`, or a tuple or an op that nests them. Anything else stands for itself."""
        if (found := self._added.get(id(value))) is None:
            found = self._added[id(value)] = self._find(value), value
        return found[0]

    def __call__(self, sizes: Mapping[str, Size]) -> list[Any]:
        """The values by index. Those whose symbols are as in the latest call are taken from that."""
        values = self._latest.copy()
        changed = 0
        for name, index in self.symbols.items():
            if values[index] != sizes[name]:
                values[index], changed = sizes[name], changed | self._needs[index]
        for index, function, arguments, symbols in self._calls:
            if changed & symbols:
                values[index] = function(*arguments(values))
        self._latest = values
        return values

    def _find(self, value: Any) -> int:
        if isinstance(value, Deferred):
            return self._call(value.function, value.arguments)
        if isinstance(value, tuple):
            return self._call(_tuple if type(value) is tuple else type(value), value)
        # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
        key = type(value), repr(value) if isinstance(value, float) else value
        if key not in self._indices:
            self._indices[key] = self._add_atom(value)
        return self._indices[key]

    def _add_atom(self, value: Any) -> int:
        match value:
            case Dim(terms=terms):
                for factor in factors_in(value, self._factors):
                    self._factors[factor] = self.add(factor)
                if len(terms) == 1 and len(terms[0][0]) == terms[0][1] == 1:
                    return self._factors[terms[0][0][0]]
                return self._call(sum, [tuple(Deferred(math.prod, (count, *factors)) for factors, count in terms)])
            case Factor(kind="symbol"):
                index = self.symbols[value.text] = self._append(None, 1 << len(self.symbols))
                return index
            case Factor(kind="floordiv"):
                return self._call(operator.floordiv, value.operands)
            case Factor(kind="float"):
                return self._call(float_quotient, value.operands)
            case Factor():
                return self._call(max, [value.operands])
        if holds_unknown_size(value):
            return self._call(type(value), [getattr(value, field.name) for field in dataclasses.fields(value)])
        return self._append(value, 0)

    def _call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> int:
        added = self._added  # Most arguments have been seen, and a call for each would be half the time.
        indices = [added[id(value)][0] if id(value) in added else self.add(value) for value in arguments]
        if (key := (function, *indices)) not in self._indices:
            if symbols := functools.reduce(operator.or_, map(self._needs.__getitem__, indices), 0):
                getter = operator.itemgetter(*indices if indices[1:] else [slice(indices[0], indices[0] + 1)])
                self._calls.append(_Call(len(self._values), function, getter, symbols))
            value = None if symbols else function(*[self._values[index] for index in indices])
            self._indices[key] = self._append(value, symbols)
        return self._indices[key]

    def _append(self, value: Any, symbols: int) -> int:
        self._values.append(value)
        self._needs.append(symbols)
        return len(self._values) - 1


def _tuple(*entries: Any) -> tuple[Any, ...]:
    return entries
