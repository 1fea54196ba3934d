"""Several elementwise functions as one op. Passes make it after differentiating, so it has no gradient."""

import functools
import math
from types import ModuleType
from typing import Any

from stridewise.core.backend import Array
from stridewise.core.dims import known
from stridewise.core.dtypes import FLOAT32, FLOAT64, DType
from stridewise.core.formula import Formula, FormulaBuilder
from stridewise.core.op import as_tuple, register
from stridewise.core.spec import Spec
from stridewise.ops.general import BOOL, GeneralOp, broadcast_shapes
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.math.scalar_functions import FUNCTIONS, FUSIBLE


def can_fuse(function: str, dtype: DType) -> bool:
    """Whether a formula may hold the primitive `function` of operands of `dtype` (for "where", of its branches)."""
    if dtype == BOOL:
        return function == "cast" or (function in FUSIBLE and FUNCTIONS[function].domain == "bool")
    return function in FUSIBLE and dtype in (FLOAT32, FLOAT64)


def expanded(formula: Formula, operands: int) -> Formula:
    """The same formula in native functions alone, whose truth values are 1 and 0."""
    builder, numbers = FormulaBuilder(operands), list(range(operands))

    def apply(function: str, *sources: int | float) -> int:
        expansion = FUNCTIONS[function].expansion
        return expansion(apply, *sources) if expansion else builder.apply(function, *sources)

    for term in formula.terms:
        sources = [numbers[source] for source in term.sources]
        if term.function == "constant":
            numbers.append(builder.add(term))
        else:
            numbers.append(sources[0] if term.function == "cast" else apply(term.function, *sources))
    return builder.formula(*[numbers[value] for value in formula.results])


@register("fused")
class Fused(GeneralOp):
    """(*operands) -> the results of `formula`, a tuple if there are several

    Each operand is bool or has `dtype`, and so is each result. Every result has the shape to which
    all the operands broadcast. A product may reach a sum unrounded.
    """

    is_saved = False

    formula: Formula
    dtype: DType

    @property
    def label(self) -> str:
        return "+".join(term.function for term in self.formula.terms if term.sources) or self.name

    def infer(self, *operands: Spec) -> Spec | tuple[Spec, ...]:
        dtypes = _value_dtypes(self.formula, self.dtype, *[x.dtype for x in operands])
        shape = broadcast_shapes(self.name, *(x.shape for x in operands))
        results = tuple(Spec(shape, dtypes[value]) for value in self.formula.results)
        return results if len(results) > 1 else results[0]

    def compute(self, xp: ModuleType, *operands: Array) -> Any:
        values = list(operands)
        for function, sources, literal in self.formula.terms:
            if function == "constant":
                values.append(xp.asarray(float.fromhex(literal), self.dtype))
            elif function == "cast":
                values.append(xp.asarray(values[sources[0]], self.dtype))
            else:
                values.append(xp.asarray(Elementwise(function).compute(xp, *(values[source] for source in sources))))
        shape = xp.broadcast_shapes(*(x.shape for x in operands))
        results = tuple(xp.broadcast_to(values[value], shape).copy() for value in self.formula.results)
        return results if len(results) > 1 else results[0]

    def flops(self, *operands: Spec) -> int:
        size = math.prod(known(as_tuple(self.infer(*operands))[0].shape))
        return size * sum(bool(term.sources) for term in self.formula.terms)


@functools.lru_cache(1024)
def _value_dtypes(formula: Formula, dtype: DType, *operands: DType) -> tuple[DType, ...]:
    if dtype not in (FLOAT32, FLOAT64) or any(given not in (dtype, BOOL) for given in operands):
        raise TypeError(f"fused: cannot compute in {dtype} on {', '.join(map(str, operands))}")
    dtypes = list(operands)
    for function, sources, _ in formula.terms:
        if not all(0 <= source < len(dtypes) for source in sources):
            raise ValueError(f"fused: {function} reads the values {sources}, but only {len(dtypes)} precede it")
        if function != "constant" and not (sources and can_fuse(function, dtypes[sources[-1]])):
            raise ValueError(f"fused: cannot hold {function} of {[str(dtypes[source]) for source in sources]}")
        if function in ("constant", "cast"):
            dtypes.append(dtype)
        else:
            dtypes.append(Elementwise(function).infer(*(Spec((), dtypes[source]) for source in sources)).dtype)
    return tuple(dtypes)
