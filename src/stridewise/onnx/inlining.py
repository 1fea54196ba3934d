"""The steps of a standard operator that has no translation, but that ONNX defines by a function body."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx

from stridewise.core.spec import Spec
from stridewise.onnx.functions import Functions, Scope
from stridewise.onnx.model import Body, OnnxNode, parse_body, renamed
from stridewise.onnx.schemas import attribute_type, function_schema


def inlined(step: OnnxNode, inputs: Sequence[Spec | None] | None, taken: set[str]) -> Body:
    """The body for inputs of these specs, or for typical ones. It adds the names of its inner values to `taken`."""
    schema = function_schema(step.operator, step.opset)
    if schema is None:
        raise ValueError("the operator has no function body")
    node = onnx.helper.make_node(step.operator, step.inputs, step.outputs, step.name)
    for name, value in step.attributes.items():
        kind = attribute_type(step.operator, step.opset, name)
        node.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": step.opset}
    try:
        onnx.checker.check_node(node, context)
        function = _function(schema, node, step.opset, _typical(schema, node) if inputs is None else map(_type, inputs))
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(f"ONNX gives no function body for it: {error}") from None
    defaults = [entry.default_value for entry in schema.attributes.values() if entry.default_value.name]
    function.attribute_proto.extend(defaults)
    function.domain, function.name = node.domain, node.op_type
    functions = Functions([function], taken, f"__{step.name}")
    body = parse_body(onnx.GraphProto(node=[node]), None, functions, Scope(step.opset))
    return renamed(body, {}, taken)._replace(outputs=tuple(filter(None, step.outputs)))


def _function(
    schema: onnx.defs.OpSchema, node: onnx.NodeProto, opset: int, inputs: Iterable[onnx.TypeProto]
) -> onnx.FunctionProto:
    source: Any = schema
    if schema.has_function:  # type: ignore[attr-defined]
        data = source.get_function_with_opset_version(_nearest(source.function_opset_versions, opset))
    else:
        version = _nearest(source.context_dependent_function_opset_versions, opset)
        types = [entry.SerializeToString() for entry in inputs]
        data = source.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise ValueError("ONNX gives no function body for such inputs and attributes")
    return function


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _typical(schema: onnx.defs.OpSchema, node: onnx.NodeProto) -> Iterator[onnx.TypeProto]:
    for position, name in enumerate(node.input):
        allowed = schema.inputs[min(position, len(schema.inputs) - 1)].types
        kinds = [kind for kind in ("float", "int64", "int32", "uint8", "bool") if f"tensor({kind})" in allowed]
        code = onnx.TensorProto.DataType.Value(kinds[0].upper()) if name and kinds else None
        yield onnx.helper.make_tensor_type_proto(code, None) if code else onnx.TypeProto()


def _type(spec: Spec | None) -> onnx.TypeProto:
    if spec is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in spec.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(spec.dtype), shape)
