"""Elementwise functions, reductions and matrix products."""

import math
from collections.abc import Callable

import numpy as np

from stridewise.core.dtypes import FLOAT32, INT32, INT64, is_float
from stridewise.core.node import Value
from stridewise.core.spec import Spec
from stridewise.onnx.exports.writer import Inexpressible, Writer, writes
from stridewise.onnx.operators.arithmetic import PRIMITIVES
from stridewise.ops.general import BOOL
from stridewise.ops.math.elementwise import Elementwise, elementwise, where
from stridewise.ops.math.linalg import Det
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.math.reduce import ArgReduce, Cumsum, Reduce
from stridewise.ops.math.scalar_functions import FUNCTIONS

_OPERATORS = {function: name for name, function in PRIMITIVES.items()}
_OPERATORS |= {"divide": "Div", "power": "Pow", "maximum": "Max", "minimum": "Min"}


def _remainder(w: Writer, a: Value, b: Value) -> Value:
    if not is_float(a.dtype):
        return w.emit("Mod", a, b)
    rest = np.fmod(a, b)
    return where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _floor_divide(w: Writer, a: Value, b: Value) -> Value:
    return np.rint((a - a % b) / b) if is_float(a.dtype) else w.emit("Div", a - a % b, b)


def _log1p(w: Writer, x: Value) -> Value:
    # Near 0, the quotient undoes the rounding of the sum.
    total = 1 + x
    return where(total == 1, x, np.log(total) * where(abs(x) < 1, x / (total - 1), 1))


def _arctan2(w: Writer, a: Value, b: Value) -> Value:
    angle = np.arctan(where(a == 0, 0, a / b))
    return where(b < 0, where(a < 0, angle - math.pi, angle + math.pi), angle)


_FORMULAS: dict[str, Callable[..., Value]] = {
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "log1p": _log1p,
    "arctan2": _arctan2,
    "fmod": lambda w, a, b: w.emit("Mod", a, b, fmod=1),
    "left_shift": lambda w, a, b: w.emit("BitShift", a, b, direction="LEFT"),
    "right_shift": lambda w, a, b: w.emit("BitShift", a, b, direction="RIGHT"),
    # Runtimes look for the power in a layer norm that is spelled out.
    "square": lambda w, x: elementwise("power", x, 2) if x.dtype == FLOAT32 else x * x,
    "hypot": lambda w, a, b: np.sqrt(a * a + b * b),
    "logaddexp": lambda w, a, b: np.maximum(a, b) + w.emit("Softplus", where(a == b, 0, -abs(a - b))),
    "cbrt": lambda w, x: np.sign(x) * abs(x) ** (1 / 3),
    "erfc": lambda w, x: 1 - elementwise("erf", x),  # The far tail rounds to 0.
    "exp2": lambda w, x: 2**x,
    "expm1": lambda w, x: np.tanh(x / 2) * (np.exp(x) + 1),  # Unlike exp(x) - 1, this keeps its digits near 0.
    "log2": lambda w, x: np.log(x) / math.log(2),
    "log10": lambda w, x: np.log(x) / math.log(10),
    "trunc": lambda w, x: where(x < 0, np.ceil(x), np.floor(x)),
    "not_equal": lambda w, a, b: np.logical_not(a == b),
}


@writes(Elementwise)
def _elementwise(w: Writer, op: Elementwise, result: Spec, *operands: Value) -> Value:
    if op.function in _FORMULAS:
        return _FORMULAS[op.function](w, *operands)
    if op.function not in _OPERATORS:
        if expansion := FUNCTIONS[op.function].expansion:
            return expansion(elementwise, *operands)
        raise Inexpressible(f"ONNX has no counterpart of {op.function}")
    # ONNX Runtime lacks these two for such types.
    if op.function == "where" and result.dtype == BOOL:
        condition, a, b = operands
        return (condition & a) | (~condition & b)
    if op.function == "relu" and not is_float(result.dtype):
        return np.maximum(operands[0], 0)
    return w.emit(_OPERATORS[op.function], *operands, gives=result)


def _counted(w: Writer, x: Value) -> Value:
    """`x` in a type that ONNX's reductions take."""
    return x if is_float(x.dtype) or x.dtype.itemsize >= 4 else w.cast(x, INT32)


@writes(Reduce)
def _reduce(w: Writer, op: Reduce, result: Spec, x: Value) -> Value:
    if not op.axes:
        return x
    terms = _counted(w, w.cast(x, result.dtype))
    return w.emit(f"Reduce{op.function.title()}", terms, w.sizes(op.axes), keepdims=int(op.keepdims))


@writes(ArgReduce)
def _arg_reduce(w: Writer, op: ArgReduce, result: Spec, x: Value) -> Value:
    operator = "ArgMax" if op.function == "argmax" else "ArgMin"
    return w.emit(operator, _counted(w, x), gives=result, axis=op.axis, keepdims=int(op.keepdims))


@writes(Cumsum)
def _cumsum(w: Writer, op: Cumsum, result: Spec, x: Value) -> Value:
    return w.emit("CumSum", w.cast(x, result.dtype), np.array(op.axis, INT64))


@writes(MatMul)
def _matmul(w: Writer, op: MatMul, result: Spec, a: Value, b: Value) -> Value:
    if a.ndim == b.ndim == 2 and (op.transpose_a or op.transpose_b) and is_float(a.dtype):
        return w.emit("Gemm", a, b, transA=int(op.transpose_a), transB=int(op.transpose_b))
    return w.emit("MatMul", a.mT if op.transpose_a else a, b.mT if op.transpose_b else b)


@writes(Det)
def _det(w: Writer, op: Det, result: Spec, x: Value) -> Value:
    return w.emit("Det", w.cast(x, result.dtype))
