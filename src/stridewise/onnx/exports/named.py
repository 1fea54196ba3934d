"""Results that ONNX has one operator for, though several ops compute them. Those ops' nodes are left unread."""

import json
from collections.abc import Iterator
from typing import Any

import onnx

from stridewise.core.dtypes import FLOAT32, is_float
from stridewise.core.node import Value
from stridewise.core.spec import Spec
from stridewise.onnx.exports.writer import OPSET, Writer, writes
from stridewise.ops.array.creation import zeros_like
from stridewise.ops.named import NamedResult

# Each function's operator, and the attribute for each of its options.
_OPERATORS = {
    "clip": ("Clip",),
    "einsum": ("Einsum", "equation"),
    "elu": ("Elu", "alpha"),
    "instance_norm": ("InstanceNormalization", "epsilon"),
    "leaky_relu": ("LeakyRelu", "alpha"),
    "prelu": ("PRelu",),
    "random_normal": ("RandomNormalLike", "mean", "scale", "seed"),
    "random_uniform": ("RandomUniformLike", "low", "high", "seed"),
    "softplus": ("Softplus",),
}


@writes(NamedResult)
def _named_result(w: Writer, op: NamedResult, result: Spec, y: Value, *operands: Value) -> Value:
    # For other types, ONNX Runtime lacks most of these operators, and ONNX would round their attributes.
    if operands and any(value.dtype != FLOAT32 for value in (y, *operands) if is_float(value.dtype)):
        return y
    if op.function not in _OPERATORS:
        return _as_read(w, op.function, y, iter(operands), **json.loads(str(op.options[0])))
    operator, *names = _OPERATORS[op.function]
    attributes: dict[str, Any] = dict(zip(names, op.options, strict=False))
    if not operands:  # A draw, in a type that every runtime can draw.
        zeros = zeros_like(w.lift(FLOAT32.type(0)), shape=result.shape)
        return w.emit(operator, zeros, dtype=onnx.TensorProto.FLOAT, **attributes)
    if any(value.dtype != FLOAT32 for value in (y, *operands)):
        return y
    return w.emit(operator, *operands, gives=result, **attributes)


def _as_read(
    w: Writer, operator: str, y: Value, operands: Iterator[Value], opset: int, given: list[Any], attributes: Any
) -> Value:
    """The node that the loader has marked, if it means the same in this file. Otherwise `y`."""
    if not w.has(operator):
        return y
    if "." in operator:
        w.domains.add(operator.rpartition(".")[0])
    else:
        schema = onnx.defs.get_schema(operator, w.target)
        # Later versions of the older operators only take more types and attributes.
        is_same = onnx.defs.has(operator, OPSET) or schema.since_version <= opset <= w.target
        if schema.deprecated or not is_same or not attributes.keys() <= schema.attributes.keys():
            return y
    inputs = [next(operands) if entry is True else w.sizes(entry) if entry else None for entry in given]
    return w.emit(operator, *inputs, gives=y.spec, **attributes)
