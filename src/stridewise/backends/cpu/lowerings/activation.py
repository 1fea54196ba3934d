"""Recognising an epilogue as an activation, however it is spelled, by evaluating its formula on activations."""

import functools
import math
from typing import Literal, NamedTuple

from stridewise.core.dtypes import FLOAT32, DType
from stridewise.core.formula import MODEST, Formula, is_modest
from stridewise.ops.math.fused import expanded


class Activation(NamedTuple):
    """With v the sum plus the residual, and h = function(v * scale + shift): h * gain + offset.

    If it `multiplies`, h * v takes the place of h. The last three fields number operands, with 0 for none.
    """

    function: Literal["clamp", "sigmoid", "normal_cdf"] = "clamp"
    scale: float = 1.0
    shift: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    multiplies: bool = False
    gain: float = 1.0
    offset: float = 0.0
    residual: int = 0
    gain_operand: int = 0  # These two have one element, which multiplies the gain or adds to the offset.
    offset_operand: int = 0


class _Operand(NamedTuple):
    number: int
    is_scalar: bool


@functools.lru_cache(1024)
def as_activation(formula: Formula, dtype: DType, scalars: tuple[bool, ...]) -> Activation | None:
    """Operand 0 is the sum. `scalars` says which operands have one element."""
    formula = expanded(formula, len(scalars))
    values: list[object] = [Activation(), *(_Operand(n, scalars[n]) for n in range(1, len(scalars)))]
    for function, sources, literal in formula.terms:
        arguments = [values[source] for source in sources]
        values.append(float.fromhex(literal) if function == "constant" else _applied(function, *arguments))
    found = values[formula.results[0]]
    if not isinstance(found, Activation):
        return None
    has_kernel = found.function == "clamp" or (dtype == FLOAT32 and found.multiplies and not found.residual)
    return found if has_kernel else None


def _applied(function: str, x: object, y: object = None, *_: object) -> Activation | None:
    if function in ("add", "multiply", "maximum", "minimum") and not isinstance(x, Activation):
        x, y = y, x
    if not isinstance(x, Activation) or x.offset_operand or (x.gain_operand and function != "add"):
        return None
    match function, y:
        case "add" | "subtract", float(term) if abs(term) <= MODEST:
            return _shifted(x, term if function == "add" else -term)
        case "multiply" | "divide", float(factor) if is_modest(factor):
            return _scaled(x, factor if function == "multiply" else 1 / factor)
        case "maximum" | "minimum", float(bound) if _is_clamp(x) and not math.isnan(bound):
            pick = max if function == "maximum" else min
            return x._replace(low=pick(x.low, bound), high=pick(x.high, bound))
        case "add", _Operand(number, False) if x == Activation():
            return Activation(residual=number)
        case "add", _Operand(number, True):
            return x._replace(offset_operand=number)
        case "multiply", _Operand(number, True) if x.offset == 0:
            return x._replace(gain_operand=number)
        case "multiply", Activation() as other if not (other.gain_operand or other.offset_operand):
            return _product(x, other) or _product(other, x)
        case "sigmoid", None if _is_linear(x):
            return x._replace(function="sigmoid")
        case "erf", None if _is_linear(x):  # erf(u) is 2 normal_cdf(u sqrt(2)) - 1.
            return x._replace(function="normal_cdf", scale=x.scale * math.sqrt(2), gain=2.0, offset=-1.0)
    return None


def _is_clamp(x: Activation) -> bool:
    return x.function == "clamp" and not x.multiplies and not x.gain_operand


def _is_linear(x: Activation) -> bool:
    return _is_clamp(x) and (x.shift, x.low, x.high) == (0, -math.inf, math.inf)


def _shifted(x: Activation, term: float) -> Activation:
    if _is_clamp(x):
        return x._replace(shift=x.shift + term, low=x.low + term, high=x.high + term)
    return x._replace(offset=x.offset + term)


def _scaled(x: Activation, factor: float) -> Activation | None:
    """A clamp takes the factor inside, where it costs nothing."""
    if not is_modest(factor * (x.scale if x.function == "clamp" else x.gain)):
        return None
    x = x._replace(offset=x.offset * factor)
    if x.function != "clamp":
        return x._replace(gain=x.gain * factor)
    low, high = sorted((x.low * factor, x.high * factor))
    return x._replace(scale=x.scale * factor, shift=x.shift * factor, low=low, high=high)


def _product(linear: Activation, other: Activation) -> Activation | None:
    fits = _is_linear(linear) and linear.residual == other.residual and not other.multiplies and other.offset == 0
    return _scaled(other._replace(multiplies=True), linear.scale) if fits else None
