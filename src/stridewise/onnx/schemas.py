"""What ONNX's standard says of its operators."""

import functools
from collections.abc import Iterable
from typing import Any

import onnx

STANDARD_DOMAINS = ("", "ai.onnx")


def standard_opset(imports: Iterable[onnx.OperatorSetIdProto], default: int) -> int:
    opset = max((entry.version for entry in imports if entry.domain in STANDARD_DOMAINS), default=default)
    if opset > (newest := onnx.defs.onnx_opset_version()):
        raise ValueError(f"its opset is {opset}, and the onnx package knows up to {newest}; upgrade onnx")
    return opset


def has_schema(operator: str) -> bool:
    """False for ONNX Runtime's own operators."""
    return bool(_schemas(operator, onnx.defs.onnx_opset_version()))


def function_schema(operator: str, opset: int) -> onnx.defs.OpSchema | None:
    """The operator's schema, if that defines it in terms of others."""
    schema: Any = next((schema for schema in _schemas(operator, opset) if schema.since_version <= opset), None)
    return schema if schema and (schema.has_function or schema.has_context_dependent_function) else None


@functools.lru_cache(1024)
def attribute_type(operator: str, opset: int, name: str) -> int | None:
    """The type of an attribute in `opset`, or else in the nearest opset that has it."""
    for schema in _schemas(operator, opset):
        if name in schema.attributes:
            return int(schema.attributes[name].type)  # type: ignore[call-overload]
    return None


@functools.lru_cache(1024)
def inputs_typed_like(operator: str, opset: int, output: int) -> tuple[int, ...]:
    """The positions of the inputs that must have the type of an output."""
    schema = _schemas(operator, opset)[0]
    kind = schema.outputs[min(output, len(schema.outputs) - 1)].type_str
    return tuple(position for position, entry in enumerate(schema.inputs) if entry.type_str == kind)


@functools.lru_cache(1024)
def _schemas(operator: str, opset: int) -> list[onnx.defs.OpSchema]:
    """Every version of an operator: that of `opset`, the older ones, and then the newer."""
    versions, limit = [], onnx.defs.onnx_opset_version()
    while isinstance(operator, str) and onnx.defs.has(operator, limit):  # A damaged name arrives as bytes.
        versions.append(onnx.defs.get_schema(operator, limit))
        limit = versions[-1].since_version - 1
    return sorted(versions, key=lambda schema: (schema.since_version > opset, abs(opset - schema.since_version)))
