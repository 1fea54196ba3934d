"""The functions that take NaN for a missing value. Such an element gets no gradient."""

from typing import Any

import numpy as np

from stridewise.core.dtypes import is_complex, is_inexact
from stridewise.core.node import Node, Value
from stridewise.core.overrides import implements
from stridewise.ops.array.casts import stop_gradient
from stridewise.ops.array.complex_parts import Complex, parts
from stridewise.ops.array.creation import converted, positions
from stridewise.ops.array.gather import take
from stridewise.ops.composed.inputs import as_term
from stridewise.ops.general import Axes, implements_each, parse_axes
from stridewise.ops.math.elementwise import elementwise, where
from stridewise.ops.math.reduce import count

_LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")
_NEUTRAL = {"sum": 0, "prod": 1, "max": -np.inf, "min": np.inf}


def _filled(op: str, a: Value) -> Value:
    """`a`, with what changes nothing in the reduction in place of NaN."""
    neutral = next(number for name, number in _NEUTRAL.items() if op.endswith(name))
    return where(np.isnan(a), neutral, a) if is_inexact(a.dtype) else a


def _plain(op: str) -> Any:
    return getattr(np, op.removeprefix("nan"))


def _total(op: str, a: Value, *args: Any, **options: Any) -> Value:
    return _plain(op)(_filled(op, a), *args, **options)


def _moment(op: str, a: Value, *args: Any, where: Any = True, **options: Any) -> Value:
    return _plain(op)(a, *args, where=~np.isnan(a) & where, **options)


def _extremum(op: str, a: Value, axis: Axes = None, *, keepdims: bool = False, **options: Any) -> Value:
    found = _plain(op)(_filled(op, a), axis, keepdims=keepdims, **options)
    if not is_inexact(a.dtype) or options.get("initial") is not None:
        return found
    return where(np.all(np.isnan(a), axis, keepdims=keepdims), np.nan, found)


def _position(op: str, a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    if not isinstance(x := stop_gradient(a), Node):
        return getattr(np, op)(x, axis, keepdims=keepdims)
    found, size = _plain(op)(_filled(op, x), axis, keepdims=keepdims), count(x, parse_axes(op, axis, x.ndim))
    # A slice of nothing but NaN has no answer, and is an index out of range.
    return take(positions(size, x), where(np.all(np.isnan(x), axis, keepdims=keepdims), size, found))


def _either(op: str, x1: Any, x2: Any) -> Value:
    a, b = as_term(op, "x1", x1), as_term(op, "x2", x2)
    operands = where(elementwise("isnan", a), b, a), where(elementwise("isnan", b), a, b)
    return elementwise("maximum" if op == "fmax" else "minimum", *operands)


implements_each(_total, "nansum", "nanprod", "nancumsum", "nancumprod")
implements_each(_moment, "nanmean", "nanvar", "nanstd")
implements_each(_extremum, "nanmax", "nanmin")
implements_each(_position, "nanargmax", "nanargmin")
implements_each(_either, "fmax", "fmin")


@implements(np.nan_to_num)
def _nan_to_num(x: Value, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    if not copy:
        raise TypeError("nan_to_num: copy=False is not supported on nodes; use the returned value")
    if not is_inexact(x.dtype):
        return x.copy()
    if is_complex(x.dtype):
        return Complex()(*(_nan_to_num(part, True, nan, posinf, neginf) for part in parts(x)))
    largest = _LARGEST_BFLOAT16 if x.dtype.kind == "V" else float(np.finfo(x.dtype).max)
    given = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
    for is_replaced, number in zip((np.isnan(x), x == np.inf, x == -np.inf), given, strict=True):
        x = where(is_replaced, converted("nan_to_num", as_term("nan_to_num", "a replacement", number), x.dtype, x), x)
    return x
