"""The one table of elementwise functions: how each is typed, computed, differentiated and fused."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dtypes import native_order
from stridewise.core.node import Value
from stridewise.core.overrides import NUMPY_FUNCTIONS
from stridewise.ops.math.division import floor_divide, fmod, remainder
from stridewise.ops.math.erf import erf, erfc

# Which operands a function takes. "compare" takes any and gives bools; the others keep their operands' type.
Domain: TypeAlias = Literal["any", "number", "float", "bits", "bool", "compare"]

# (dy, y, *operands) -> the gradient of one operand. None stands for zero.
Rule: TypeAlias = Callable[..., Value] | None

_FEW_ELEMENTS = 4096


class ScalarFunction(NamedTuple):
    domain: Domain
    rules: tuple[Rule, ...]  # One for each operand.
    compute: Callable[..., Array] | None = None  # (xp, *operands); by default, xp's function of the same name.
    # A formula may hold a function in either of two cases: the native machine has an operation of its name, or it is
    # (apply, *operands) -> a composition of others by `apply(name, *operands)`, in which a truth value is 1 or 0.
    # A composition also computes a function that NumPy lacks.
    native: bool = False
    expansion: Callable[..., Any] | None = None


def _select(xp: ModuleType, condition: Array, a: Array, b: Array) -> Array:
    """`where` by bit operations. NumPy's branches on each element, and is several times slower on ReLU's masks."""
    if condition.size < _FEW_ELEMENTS or xp is not np or a.itemsize > 8:
        return xp.where(condition, a, b)
    dtype = native_order(a.dtype)
    a, b = (x.astype(dtype, copy=False).view(f"u{dtype.itemsize}") for x in (a, b))
    bits = xp.bitwise_xor(a, b, out=xp.empty(np.broadcast_shapes(condition.shape, a.shape, b.shape), a.dtype))
    bits *= condition
    bits ^= b
    return bits.view(dtype)


def _where(condition: Value, a: Value, b: Value) -> Value:
    """The op, on plain arrays too."""
    return NUMPY_FUNCTIONS[np.where](condition, a, b)


def _share(dy: Value, y: Value, own: Value, other: Value) -> Value:
    """The gradient of a maximum or a minimum: all to the winner, and half to each in a tie. NaN wins."""
    return _where((own == y) | np.isnan(own), _where(own == other, dy * 0.5, dy), 0)


def _power_base(dy: Value, y: Value, base: Value, exponent: Value) -> Value:
    # x ** 0 is flat at 0 too, where the plain formula gives 0 * inf.
    return dy * exponent * _where((base == 0) & (exponent == 0), 1, base) ** (exponent - 1)


def _softmax_of_two(own: Value, other: Value) -> Value:
    # From the difference alone, since exp(own - y) loses its digits where both are large.
    # Equal infinities have no difference: two of +inf share the gradient, and two of -inf get none.
    gap = _where((own == other) & np.isinf(own), np.maximum(-own, 0), other - own)
    return np.exp(-np.logaddexp(0, gap))


def _over_hypot(numerator: Value, hypot: Value) -> Value:
    return numerator / _where(hypot == 0, 1, hypot)


def _logaddexp(apply: Callable[..., Any], a: Any, b: Any) -> Any:
    # Equal infinities have a gap of 0, but their difference is NaN.
    gap = apply("negative", apply("absolute", apply("subtract", a, b)))
    gap = apply("where", apply("equal", a, b), 0.0, gap)
    return apply("add", apply("log1p", apply("exp", gap)), apply("maximum", a, b))


def _hard_swish(apply: Callable[..., Any], x: Any) -> Any:
    return apply(
        "multiply", x, apply("divide", apply("minimum", apply("maximum", apply("add", x, 3.0), 0.0), 6.0), 6.0)
    )


def _hard_swish_grad(dy: Value, y: Value, x: Value) -> Value:
    # A third of the steps that the chain rule takes, and the same mean of two slopes at each corner.
    return dy * (np.minimum(np.maximum(x, -3), 3) * (np.sign(3 - abs(x)) + 3) / 12 + 0.5)


_EXTREMUM: tuple[Rule, ...] = (_share, lambda dy, y, a, b: _share(dy, y, b, a))
_FLAT_1, _FLAT_2 = (None,), (None, None)

FUNCTIONS: dict[str, ScalarFunction] = {
    "add": ScalarFunction("any", (lambda dy, y, a, b: dy, lambda dy, y, a, b: dy), native=True),
    "subtract": ScalarFunction("number", (lambda dy, y, a, b: dy, lambda dy, y, a, b: -dy), native=True),
    "multiply": ScalarFunction("any", (lambda dy, y, a, b: dy * b, lambda dy, y, a, b: dy * a), native=True),
    "divide": ScalarFunction("float", (lambda dy, y, a, b: dy / b, lambda dy, y, a, b: -dy * (y / b)), native=True),
    "floor_divide": ScalarFunction("number", _FLAT_2, floor_divide),
    "remainder": ScalarFunction("number", (lambda dy, y, a, b: dy, lambda dy, y, a, b: -dy * (a // b)), remainder),
    "fmod": ScalarFunction("number", (lambda dy, y, a, b: dy, lambda dy, y, a, b: dy * np.rint((y - a) / b)), fmod),
    "power": ScalarFunction("number", (_power_base, lambda dy, y, a, b: dy * y * np.log(_where(a == 0, 1, a)))),
    "maximum": ScalarFunction("any", _EXTREMUM, native=True),
    "minimum": ScalarFunction("any", _EXTREMUM, native=True),
    "hypot": ScalarFunction(
        "float", (lambda dy, y, a, b: dy * _over_hypot(a, y), lambda dy, y, a, b: dy * _over_hypot(b, y))
    ),
    "arctan2": ScalarFunction(
        "float", (lambda dy, y, a, b: dy * b / (a * a + b * b), lambda dy, y, a, b: -dy * a / (a * a + b * b))
    ),
    "logaddexp": ScalarFunction(
        "float",
        (lambda dy, y, a, b: dy * _softmax_of_two(a, b), lambda dy, y, a, b: dy * _softmax_of_two(b, a)),
        expansion=_logaddexp,
    ),
    "where": ScalarFunction(
        "any",
        (None, lambda dy, y, c, a, b: _where(c, dy, 0), lambda dy, y, c, a, b: _where(c, 0, dy)),
        _select,
        native=True,
    ),
    "negative": ScalarFunction("number", (lambda dy, y, x: -dy,), expansion=lambda f, x: f("multiply", x, -1.0)),
    "absolute": ScalarFunction("any", (lambda dy, y, x: dy * np.sign(x),), native=True),
    "square": ScalarFunction("number", (lambda dy, y, x: dy * 2 * x,), native=True),
    "sqrt": ScalarFunction("float", (lambda dy, y, x: dy * 0.5 / y,), native=True),
    "cbrt": ScalarFunction("float", (lambda dy, y, x: dy / (3 * y * y),)),
    "exp": ScalarFunction("float", (lambda dy, y, x: dy * y,), native=True),
    "exp2": ScalarFunction("float", (lambda dy, y, x: dy * y * math.log(2),)),
    "expm1": ScalarFunction("float", (lambda dy, y, x: dy * np.exp(x),), native=True),
    "log": ScalarFunction("float", (lambda dy, y, x: dy / x,), native=True),
    "log2": ScalarFunction("float", (lambda dy, y, x: dy / x / math.log(2),)),
    "log10": ScalarFunction("float", (lambda dy, y, x: dy / x / math.log(10),)),
    "log1p": ScalarFunction("float", (lambda dy, y, x: dy / (1 + x),), native=True),
    "sin": ScalarFunction("float", (lambda dy, y, x: dy * np.cos(x),), native=True),
    "cos": ScalarFunction("float", (lambda dy, y, x: -dy * np.sin(x),), native=True),
    "tan": ScalarFunction("float", (lambda dy, y, x: dy * (1 + y * y),)),
    "arcsin": ScalarFunction("float", (lambda dy, y, x: dy / np.sqrt((1 - x) * (1 + x)),)),
    "arccos": ScalarFunction("float", (lambda dy, y, x: -dy / np.sqrt((1 - x) * (1 + x)),)),
    "arctan": ScalarFunction("float", (lambda dy, y, x: dy / (1 + x * x),)),
    "sinh": ScalarFunction("float", (lambda dy, y, x: dy * np.cosh(x),)),
    "cosh": ScalarFunction("float", (lambda dy, y, x: dy * np.sinh(x),)),
    "tanh": ScalarFunction("float", (lambda dy, y, x: dy * (1 - y * y),), native=True),
    "arcsinh": ScalarFunction("float", (lambda dy, y, x: dy / np.cosh(y),)),
    "arccosh": ScalarFunction("float", (lambda dy, y, x: dy / np.sinh(y),)),
    "arctanh": ScalarFunction("float", (lambda dy, y, x: dy / ((1 - x) * (1 + x)),)),
    "erf": ScalarFunction(
        "float", (lambda dy, y, x: dy * np.exp(-x * x) * (2 / math.sqrt(math.pi)),), erf, native=True
    ),
    "erfc": ScalarFunction("float", (lambda dy, y, x: dy * np.exp(-x * x) * (-2 / math.sqrt(math.pi)),), erfc),
    "sigmoid": ScalarFunction(
        "float", (lambda dy, y, x: dy * y * (1 - y),), lambda xp, x: 1 / (1 + xp.exp(-x)), native=True
    ),
    "relu": ScalarFunction(
        "any",
        (lambda dy, y, x: _where(y > 0, dy, 0),),
        lambda xp, x: xp.maximum(x, 0),
        expansion=lambda f, x: f("maximum", x, 0.0),
    ),
    "hard_swish": ScalarFunction("float", (_hard_swish_grad,), expansion=_hard_swish),
    "sign": ScalarFunction("number", _FLAT_1, native=True),
    "trunc": ScalarFunction("float", _FLAT_1),
    **dict.fromkeys(("floor", "ceil", "rint"), ScalarFunction("float", _FLAT_1, native=True)),
    "isnan": ScalarFunction("compare", _FLAT_1, expansion=lambda f, x: f("not_equal", x, x)),
    "isinf": ScalarFunction("compare", _FLAT_1, expansion=lambda f, x: f("equal", f("absolute", x), math.inf)),
    "isfinite": ScalarFunction("compare", _FLAT_1, expansion=lambda f, x: f("less", f("absolute", x), math.inf)),
    **dict.fromkeys(
        ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
        ScalarFunction("compare", _FLAT_2, native=True),
    ),
    "logical_not": ScalarFunction("bool", _FLAT_1, expansion=lambda f, x: f("equal", x, 0.0)),
    "logical_and": ScalarFunction("bool", _FLAT_2, expansion=lambda f, a, b: f("multiply", a, b)),
    "logical_or": ScalarFunction("bool", _FLAT_2, expansion=lambda f, a, b: f("maximum", a, b)),
    "logical_xor": ScalarFunction("bool", _FLAT_2, expansion=lambda f, a, b: f("not_equal", a, b)),
    "invert": ScalarFunction("bits", _FLAT_1),
    **dict.fromkeys(
        ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"), ScalarFunction("bits", _FLAT_2)
    ),
}
# These also take complex numbers. Those that have a gradient are holomorphic, so their rules give its conjugate.
ON_COMPLEX = frozenset(
    [
        *("add", "subtract", "multiply", "divide", "power", "negative", "square", "sqrt", "where"),
        *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "equal", "not_equal", "isnan", "isinf", "isfinite"),
        *(arc + name + h for arc in ("", "arc") for name in ("sin", "cos", "tan") for h in ("", "h")),
    ]
)
FUSIBLE = frozenset(name for name, function in FUNCTIONS.items() if function.native or function.expansion)


def computed(xp: ModuleType, name: str, *operands: Array) -> Array:
    function = FUNCTIONS[name]
    if function.compute:
        return function.compute(xp, *operands)
    if function.expansion and not hasattr(xp, name):
        return function.expansion(functools.partial(computed, xp), *operands)
    return getattr(xp, name)(*operands)
