"""Elementwise operators, casts and matrix products."""

import functools
from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.dtypes import FLOAT64, is_float
from stridewise.core.node import Value
from stridewise.onnx.operators.quantized import with_gradient
from stridewise.onnx.operators.registry import Site, as_read, operator
from stridewise.onnx.tensors import dtype_of
from stridewise.ops.array.casts import BitCast, cast, narrowed, widened
from stridewise.ops.array.reshape import reshape, squeeze, with_ndim
from stridewise.ops.math.einsum import einsum
from stridewise.ops.math.elementwise import clip, elementwise, where
from stridewise.ops.math.linalg import Det
from stridewise.ops.math.matmul import MatMul, matmul
from stridewise.ops.math.scalar_functions import FUNCTIONS
from stridewise.ops.named import named_result
from stridewise.ops.nn import activations

# The operators that are one elementwise primitive. Saving reads this table backwards.
PRIMITIVES = {
    **{name: name.lower() for name in ("Add", "Sqrt", "Exp", "Log", "Erf", "Sigmoid", "Relu", "Sign", "Floor", "Ceil")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Equal", "Less", "Greater")},
    **{f"A{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
    "BitwiseNot": "invert",
    "Sub": "subtract",
    "Mul": "multiply",
    "Neg": "negative",
    "Abs": "absolute",
    "Round": "rint",
    "IsNaN": "isnan",
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
    "Where": "where",
    "Expm1": "expm1",
    "Log1p": "log1p",
}


@operator(*(name for name, function in PRIMITIVES.items() if any(FUNCTIONS[function].rules)))
@operator(*(name for name, function in PRIMITIVES.items() if not any(FUNCTIONS[function].rules)), operands="flat")
def _primitive(site: Site, *operands: Value) -> Value:
    result = elementwise(function := PRIMITIVES[site.operator], *operands)
    return cast(result, operands[0].dtype) if FUNCTIONS[function].domain == "float" else result


@operator("Sum", "Mean", "Max", "Min")
def _of_several(site: Site, *operands: Value) -> Value:
    result = functools.reduce({"Max": np.maximum, "Min": np.minimum}.get(site.operator, np.add), operands)
    return elementwise("divide", result, len(operands)) if site.operator == "Mean" else result


@operator("Div")
def _div(site: Site, a: Value, b: Value) -> Value:
    # Integers round towards zero.
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


@operator("Mod", b="setting")
def _mod(site: Site, a: Value, b: Value, *, fmod: int = 0) -> Value:
    return elementwise("fmod" if fmod else "remainder", a, b)


@operator("BitShift", x="flat", shift="flat")
def _bit_shift(site: Site, x: Value, shift: Value, *, direction: str) -> Value:
    side = arguments.choice("BitShift", "direction", direction, ("LEFT", "RIGHT"))
    return elementwise(f"{side.lower()}_shift", x, shift)


@operator("BitCast", x="flat")
def _bit_cast(site: Site, x: Value, *, to: int) -> Value:
    return BitCast(dtype_of(to))(cast(x, site.dtypes[0]))


@operator("Reciprocal")
def _reciprocal(site: Site, x: Value) -> Value:
    return elementwise("divide", 1, x)


@operator("Pow", exponent="setting")
def _pow(site: Site, base: Value, exponent: Value) -> Value:
    known = site.constant(exponent)
    if not is_float(base.dtype) and not is_float(exponent.dtype):
        if known is not None and np.all(known >= 0):
            return cast(base**exponent, base.dtype)
        # Under a negative exponent only 1 and -1 are not rounded to 0.
        powers = base ** where(exponent < 0, exponent % 2, exponent)
        return cast(where((exponent < 0) & (abs(base) != 1), 0, powers), base.dtype)
    if is_float(base.dtype):
        if known is not None and known.size == 1 and known.ndim <= base.ndim and known.item() in (0.5, 2, 3):
            return cast(base ** float(known.item()), base.dtype)  # A Python number selects the fast forms.
        if np.can_cast(exponent.dtype, base.dtype) or (known is not None and np.all(cast(known, base.dtype) == known)):
            return base ** cast(exponent, base.dtype)
    # Rounding the exponent could make an odd one even.
    return cast(cast(base, FLOAT64) ** cast(exponent, FLOAT64), base.dtype)


@operator("IsInf", x="flat")
def _is_inf(site: Site, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return np.isinf(x) & where(x > 0, bool(detect_positive), bool(detect_negative))


@operator("Clip", min="setting", max="setting")
def _clip(site: Site, x: Value, min: Any = None, max: Any = None) -> Value:
    bounds = [bound if bound is None or isinstance(bound, float) else reshape(bound, ()) for bound in (min, max)]
    if any(bound is None for bound in bounds):
        return clip(x, *bounds)
    bounds = [site.lift(np.asarray(bound, x.dtype)) if isinstance(bound, float) else bound for bound in bounds]
    return named_result(clip(x, *bounds), "clip", [x, *bounds])


# `saturate` and `round_mode` concern only the 8-bit floats, which are refused.
@operator("Cast")
def _cast(site: Site, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return with_gradient(x, cast(x, dtype_of(to)))


@operator("CastLike", like="shape")
def _cast_like(site: Site, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(x, like.dtype)


@operator("LeakyRelu")
@as_read
def _leaky_relu(site: Site, x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha)


@operator("PRelu", slope="weight")
@as_read
def _prelu(site: Site, x: Value, slope: Value) -> Value:
    return activations.broadcast_prelu(x, slope)


@operator("ThresholdedRelu")
@as_read
def _thresholded_relu(site: Site, x: Value, *, alpha: float = 1.0) -> Value:
    return where(x > alpha, x, 0)


@operator("HardSigmoid")
@as_read
def _hard_sigmoid(site: Site, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return narrowed(clip(widened(x) * alpha + beta, 0, 1), x)


@operator("HardSwish")
@as_read
def _hard_swish(site: Site, x: Value) -> Value:
    return activations.hard_swish(x)


@operator("Gelu")
@as_read
def _gelu(site: Site, x: Value, *, approximate: str = "none") -> Value:
    form = arguments.choice("Gelu", "approximate", approximate, ("none", "tanh"))
    return activations.gelu(x, approximate=form == "tanh")


@operator("Swish")
@as_read
def _swish(site: Site, x: Value, *, alpha: float = 1.0) -> Value:
    return activations.silu(x) if alpha == 1 else x * activations.sigmoid(elementwise("multiply", x, alpha))


@operator("Softplus")
@as_read
def _softplus(site: Site, x: Value) -> Value:
    return activations.softplus(x)


@operator("Softsign")
@as_read
def _softsign(site: Site, x: Value) -> Value:
    return x / (1 + abs(x))


@operator("Mish")
@as_read
def _mish(site: Site, x: Value) -> Value:
    return x * np.tanh(activations.softplus(x))


@operator("Elu")
@as_read
def _elu(site: Site, x: Value, *, alpha: float = 1.0) -> Value:
    return activations.elu(x, alpha)


@operator("Selu")
@as_read
def _selu(site: Site, x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return elementwise("multiply", activations.elu(x, alpha), gamma)


@operator("Celu")
@as_read
def _celu(site: Site, x: Value, *, alpha: float = 1.0) -> Value:
    positive = x > 0
    return where(positive, x, narrowed(np.expm1(widened(where(positive, 0, x)) / alpha) * alpha, x))


@operator("MatMul", a="weight", b="weight")
def _matmul(site: Site, a: Value, b: Value) -> Value:
    return matmul(a, b)


@operator("Einsum", operands="weight")
def _einsum(site: Site, *operands: Value, equation: str) -> Value:
    return einsum(equation, *operands)


@operator("Det")
def _det(site: Site, x: Value) -> Value:
    return Det()(x)


@operator("Gemm", a="weight", b="weight", c="weight")
def _gemm(
    site: Site,
    a: Value,
    b: Value,
    c: Value = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = MatMul(bool(transA) and a.ndim > 1, bool(transB))(with_ndim(a, 2), b)
    y = squeeze(y, 0) if a.ndim == 1 else y
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        y = y + (c if beta == 1 else c * beta)
    return cast(y, a.dtype)
