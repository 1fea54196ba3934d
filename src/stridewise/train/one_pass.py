"""Running an optimiser's arithmetic as one formula, so that each array is read once and none is temporary."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.formula import Formula, Term
from stridewise.core.op import as_tuple
from stridewise.ops.math.fused import Fused

Function = TypeVar("Function", bound=Callable[..., Any])


def traceable(function: Function) -> Function:
    """Promise that `function` treats its arrays only with operators and the functions that a formula can hold."""
    function.is_traceable = True  # type: ignore[attr-defined]
    return function


def is_traceable(function: Callable[..., Any]) -> bool:
    return getattr(function, "is_traceable", False)


def in_one_pass(function: Callable[..., Sequence[Any]], arrays: Sequence[Array]) -> tuple[Array, ...]:
    """The results of `function` on arrays of one shape and float type.

    Python numbers become operands, so a rate that changes with every step needs no new kernel.
    """
    operands, steps = list(arrays), list[tuple[str, list[int]]]()
    results = function(*(Traced(operands, steps, number) for number in range(len(arrays))))

    def value(number: int) -> int:
        return number if number >= 0 else len(operands) + ~number

    terms = tuple([Term(name, tuple(map(value, sources))) for name, sources in steps])
    formula = Formula(terms, tuple([value(result.number) for result in results]))
    return as_tuple(Fused(formula, arrays[0].dtype)(*operands))


def _operators(name: str) -> tuple[Callable[..., "Traced"], Callable[..., "Traced"]]:
    return lambda self, other: self.apply(name, self, other), lambda self, other: self.apply(name, other, self)


class Traced:
    """Stands for operand `number` or, if that is negative, for the result of step `~number`."""

    __slots__ = ("number", "operands", "steps")

    def __init__(self, operands: list[Array], steps: list[tuple[str, list[int]]], number: int) -> None:
        self.operands, self.steps, self.number = operands, steps, number

    def apply(self, name: str, *values: Any) -> "Traced":
        sources = []
        for value in values:
            if type(value) is not Traced:
                self.operands.append(np.asarray(value, self.operands[0].dtype))
            sources.append(value.number if type(value) is Traced else len(self.operands) - 1)
        self.steps.append((name, sources))
        return Traced(self.operands, self.steps, -len(self.steps))

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")

    def __abs__(self) -> "Traced":
        return self.apply("absolute", self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *values: Any) -> "Traced":
        return self.apply(ufunc.__name__, *values)

    def copy(self) -> "Traced":
        return self  # Every result of a formula is a new array.
