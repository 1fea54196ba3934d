"""Results that ONNX has one operator for, though several ops compute them. Those ops' nodes are left unread."""

from typing import Any

import onnx

from stridewise.core.dtypes import FLOAT32
from stridewise.core.node import Value
from stridewise.core.spec import Spec
from stridewise.onnx.exports.writer import Writer, writes
from stridewise.ops.array.creation import zeros_like
from stridewise.ops.named import NamedResult

# Each function's operator, and the attribute for each of its options.
_OPERATORS = {
    "celu": ("Celu", "alpha"),
    "clip": ("Clip",),
    "einsum": ("Einsum", "equation"),
    "elu": ("Elu", "alpha"),
    "hard_sigmoid": ("HardSigmoid", "alpha", "beta"),
    "hard_swish": ("HardSwish",),
    "instance_norm": ("InstanceNormalization", "epsilon"),
    "leaky_relu": ("LeakyRelu", "alpha"),
    "mish": ("Mish",),
    "prelu": ("PRelu",),
    "random_normal": ("RandomNormalLike", "mean", "scale", "seed"),
    "random_uniform": ("RandomUniformLike", "low", "high", "seed"),
    "selu": ("Selu", "alpha", "gamma"),
    "softplus": ("Softplus",),
    "softsign": ("Softsign",),
    "thresholded_relu": ("ThresholdedRelu", "alpha"),
}


@writes(NamedResult)
def _named_result(w: Writer, op: NamedResult, result: Spec, y: Value, *operands: Value) -> Value:
    if op.function not in _OPERATORS:
        return y
    operator, *names = _OPERATORS[op.function]
    attributes: dict[str, Any] = dict(zip(names, op.options, strict=False))
    if not operands:  # A draw, in a type that every runtime can draw.
        zeros = zeros_like(w.lift(FLOAT32.type(0)), shape=result.shape)
        return w.emit(operator, zeros, dtype=onnx.TensorProto.FLOAT, **attributes)
    # For other types, ONNX Runtime lacks most of these operators, and ONNX would round their attributes.
    if any(value.dtype != FLOAT32 for value in (y, *operands)):
        return y
    return w.emit(operator, *operands, gives=result, **attributes)
