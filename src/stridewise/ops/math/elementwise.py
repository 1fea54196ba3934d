"""Elementwise functions with broadcasting, as one op keyed by the function's name."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dtypes import FLOAT32, FLOAT64, DType, float_result, is_complex, is_float, is_inexact
from stridewise.core.facts import ALL_INPUTS, Groups
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.op import register
from stridewise.core.overrides import implements
from stridewise.core.spec import Spec
from stridewise.core.values import as_value
from stridewise.ops.array.casts import cast, narrowed, stop_gradient, widened
from stridewise.ops.array.complex_parts import Complex, conjugate, imag, parts, real
from stridewise.ops.array.creation import as_operand, converted
from stridewise.ops.general import BOOL, GeneralOp, broadcast_shapes, check_same_dtype, common_dtype
from stridewise.ops.math.scalar_functions import FUNCTIONS, ON_COMPLEX, computed

_KINDS = {"any": "biuf", "compare": "biuf", "number": "iuf", "float": "f", "bits": "biu", "bool": "b"}
_ROUNDINGS = ("floor", "ceil", "trunc")
_COUNTING = ("floor_divide", "remainder", "fmod", "power", "square", "left_shift", "right_shift")
_KEEPING_FLOATS = {name for name, function in FUNCTIONS.items() if function.domain != "bool" and name != "where"}
_LINEAR_IN: dict[str, Groups] = {
    **dict.fromkeys(("add", "subtract", "negative"), (ALL_INPUTS,)),
    "multiply": ((0,), (1,)),
    "divide": ((0,),),
    "where": ((1, 2),),
}
# One spelling for each function of bools, so that passes and exporters meet fewer cases.
_ON_BOOLS = {
    **dict.fromkeys(("bitwise_and", "multiply", "minimum"), "logical_and"),
    **dict.fromkeys(("bitwise_or", "add", "maximum"), "logical_or"),
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}
# The functions of complex numbers that are not holomorphic.
_BY_PARTS: dict[str, Callable[[Value], Value]] = {
    "absolute": lambda z: elementwise("hypot", *parts(z)),
    "sign": lambda z: where(z == 0, 0, z / where(z == 0, 1, elementwise("absolute", z))),
    "rint": lambda z: Complex()(*map(np.rint, parts(z))),
}


@register("elementwise")
class Elementwise(GeneralOp):
    """(*operands) -> `function` of them, broadcast together.

    The operands have one dtype, but for the bool condition of "where": `elementwise` casts them first.
    """

    function: str

    is_elementwise = True

    @property
    def label(self) -> str:
        return self.function

    @property
    def takes_complex(self) -> bool:  # type: ignore[override]
        return self.function in ON_COMPLEX

    def infer(self, *operands: Spec) -> Spec:
        name = self.function
        if name not in FUNCTIONS or len(operands) != len(FUNCTIONS[name].rules):
            raise ValueError(f"elementwise: there is no function {quoted(name)} of {len(operands)} operands")
        if name == "where" and operands[0].dtype != BOOL:
            raise TypeError(f"where: the condition must be bool, but is {operands[0].dtype}")
        dtype, domain = check_same_dtype(name, *operands[name == "where" :]), FUNCTIONS[name].domain
        if ("f" if is_inexact(dtype) else dtype.kind) not in _KINDS[domain]:
            raise TypeError(f"{name}: is not defined for {dtype}; convert with astype first")
        return Spec(broadcast_shapes(name, *(x.shape for x in operands)), BOOL if domain == "compare" else dtype)

    @property
    def linear_in(self) -> Groups:
        return _LINEAR_IN.get(self.function, ())

    def unchanged_input(self, *numbers: float | None) -> int | None:
        if self.function in ("multiply", "divide") and numbers[1] == 1:
            return 0
        return 1 if self.function == "multiply" and numbers[0] == 1 else None

    def compute(self, xp: ModuleType, *operands: Array) -> Array:
        if operands[-1].itemsize == 2 and is_float(operands[-1].dtype) and self.function != "where":
            operands = tuple(x.astype(FLOAT32) for x in operands)
        return computed(xp, self.function, *operands)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, *operands: Value) -> list[Value | None]:
        rules = zip(FUNCTIONS[self.function].rules, wanted, strict=True)
        if not is_complex(y.dtype) or self.function in ("add", "subtract", "negative", "where"):
            return [rule(dy, y, *operands) if rule and is_wanted else None for rule, is_wanted in rules]
        dy = conjugate(dy)
        return [conjugate(rule(dy, y, *operands)) if rule and is_wanted else None for rule, is_wanted in rules]


_op = functools.cache(Elementwise)


def elementwise(function: str, /, *operands: Any) -> Value:
    """Apply a primitive to arrays, nodes, Python numbers and unknown sizes, with NumPy's types."""
    values = [as_operand(function, "an operand", operand) for operand in operands]
    if function in _KEEPING_FLOATS and {getattr(value, "dtype", None) for value in values} in ({FLOAT32}, {FLOAT64}):
        return _op(function)(*values)
    dtype = _operand_dtype(function, values[function == "where" :])
    if function in _BY_PARTS and is_complex(dtype):
        return _BY_PARTS[function](converted(function, values[0], dtype, None))
    if function in _ROUNDINGS and not is_inexact(dtype):
        return converted(function, values[0], dtype, None)
    dtypes = (BOOL, dtype, dtype) if function == "where" else (dtype,) * len(values)
    like = next((value for value in values if isinstance(value, Node)), None)
    op = _op(_ON_BOOLS.get(function, function) if dtype == BOOL else function)
    return op(*[converted(function, value, goal, like) for value, goal in zip(values, dtypes, strict=True)])


def _operand_dtype(function: str, values: Sequence[Any]) -> DType:
    dtype, domain = common_dtype(*values), FUNCTIONS[function].domain
    if domain == "bool":
        return BOOL
    if is_inexact(dtype) or function in _ROUNDINGS:
        return dtype
    if domain == "float":
        # NumPy's functions of small integers give small floats, division apart.
        exact = function == "divide" or not hasattr(np, function)
        return float_result(dtype) if exact else np.result_type(dtype, np.float16)
    if domain == "compare":
        # A Python integer outside the array's range still has an order.
        numbers = [value for value in values if type(value) is int]
        outside = [value for value in numbers if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max]
        return np.result_type(dtype, *map(np.min_scalar_type, outside))
    if dtype == BOOL and function in _COUNTING:
        return np.dtype(np.int8)
    return dtype


for _name, _function in FUNCTIONS.items():
    if isinstance(getattr(np, _name, None), np.ufunc):
        implements(getattr(np, _name))(functools.partial(elementwise, _name))


def where(condition: Any, x: Any, y: Any) -> Value:
    return elementwise("where", condition, x, y)


@implements(np.power)
def _power(x1: Any, x2: Any) -> Value:
    # The common exponents are many times faster without a general power.
    if type(x2) in (int, float) and is_inexact(x1.dtype) and x2 in (0.5, 2, 3):
        return np.sqrt(x1) if x2 == 0.5 else np.square(x1) if x2 == 2 else np.square(x1) * x1
    return elementwise("power", x1, x2)


@implements(np.fabs)
def _fabs(x: Value) -> Value:
    return abs(cast(as_value("fabs", "x", x), _operand_dtype("sqrt", [x])))


@implements(np.reciprocal)
def _reciprocal(x: Value) -> Value:
    return cast(elementwise("divide", 1, x), x.dtype)


@implements(np.divmod)
def _divmod(x1: Any, x2: Any) -> tuple[Value, Value]:
    return elementwise("floor_divide", x1, x2), elementwise("remainder", x1, x2)


@implements(np.deg2rad, np.radians)
def _deg2rad(x: Value) -> Value:
    return as_value("deg2rad", "x", x) * (np.pi / 180)


@implements(np.rad2deg, np.degrees)
def _rad2deg(x: Value) -> Value:
    return as_value("rad2deg", "x", x) * (180 / np.pi)


@implements(np.angle)
def _angle(z: Value, deg: bool = False) -> Value:
    # At 0 there is no direction, and so no gradient.
    y, x = (where(z == 0, stop_gradient(part), part) for part in (imag(z), real(z)))
    angle = elementwise("arctan2", y, x)
    return _rad2deg(angle) if arguments.flag("angle", "deg", deg) else angle


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Value:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    x = as_operand("clip", "a", a)
    if (dtype := common_dtype(x)).kind in "iu":
        # As in NumPy, a bound beyond the type's range clips nothing.
        low = None if type(low) is int and low <= np.iinfo(dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(dtype).max else high
    x = x if low is None else elementwise("maximum", x, low)
    return x if high is None else elementwise("minimum", x, high)


@implements(np.round, np.around)
def _round(a: Value, decimals: int = 0) -> Value:
    places = arguments.integer("round", "decimals", decimals, least=-308, most=308)
    if places >= 0 and not is_inexact(a.dtype):
        return a
    if places == 0:
        return np.rint(a)
    x, scale = widened(a), 10.0 ** abs(places)
    rounded = np.rint(x * scale) / scale if places > 0 else np.rint(x / scale) * scale
    return cast(narrowed(rounded, a), a.dtype)
