"""Converting a model to an older opset than the writer's own. ONNX's converter lacks most of the way down."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

OLDEST_WRITTEN = 13

# Values of attributes that an operator gained without a new name for them, with the opset that brought each.
_LATE_VALUES = {
    ("Pad", b"wrap"): 19,
    ("RoiAlign", b"half_pixel"): 16,
    ("Resize", b"half_pixel_symmetric"): 19,
    **{(operator, how): 18 for operator in ("ScatterND", "ScatterElements") for how in (b"max", b"min")},
}


def converted(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """The same computation in `opset`. It may change `model`."""
    own = model.opset_import[0]
    if opset < own.version:
        _lower(model.graph, {}, own.version, opset)
        own.version = opset
    model.ir_version = onnx.helper.find_min_ir_version_for([own])
    return model


def _lower(graph: onnx.GraphProto, outer: dict[str, onnx.TensorProto], source: int, target: int) -> None:
    stored = outer | {tensor.name: tensor for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        for entry in node.attribute:
            if entry.HasField("g"):
                _lower(entry.g, stored, source, target)
        try:
            nodes += _lowered(node, stored, source, target)
        except _TooNew as reason:
            raise ValueError(
                f"opset {target} lacks {reason}, which {node.output[0]!r} needs; choose a later one"
            ) from None
    del graph.node[:]
    graph.node.extend(nodes)


class _TooNew(Exception):
    pass


def _lowered(
    node: onnx.NodeProto, stored: dict[str, onnx.TensorProto], source: int, target: int
) -> list[onnx.NodeProto]:
    operator, inputs = node.op_type, list(node.input)
    attributes = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
    if not onnx.defs.has(operator, target):
        raise _TooNew(operator)
    old, new = (onnx.defs.get_schema(operator, opset) for opset in (target, source))
    if operator == "Shape" and attributes and "start" not in old.attributes:
        return list(_sliced_shape(node, attributes))
    if "axes" in old.attributes and "axes" not in new.attributes and len(inputs) > 1:
        if inputs[1] not in stored:
            raise _TooNew(f"{operator} over axes that are computed")
        attributes["axes"] = onnx.numpy_helper.to_array(stored[inputs.pop(1)]).tolist()
    lacks_flag = "allowzero" in attributes and "allowzero" not in old.attributes
    if lacks_flag and (inputs[1] not in stored or onnx.numpy_helper.to_array(stored[inputs[1]]).all()):
        del attributes["allowzero"]  # It matters only to empty arrays.
    if len(inputs) > old.max_input:
        raise _TooNew(f"{operator}'s input {new.inputs[len(inputs) - 1].name!r}")
    for name, value in list(attributes.items()):
        if isinstance(value, bytes) and _LATE_VALUES.get((operator, value), 0) > target:
            raise _TooNew(f"{operator} with {name}={value.decode()!r}")
        if name not in old.attributes:
            if not _is_default(new.attributes[name], value):
                raise _TooNew(f"{operator}'s attribute {name!r}")
            del attributes[name]
    return [onnx.helper.make_node(operator, inputs, node.output, node.name, **attributes)]


def _is_default(attribute: Any, value: Any) -> bool:
    if attribute.name == "dilations":
        return set(value) == {1}
    if value == b"output_half_pixel":  # RoiAlign's only way, before the attribute came with another default.
        return True
    return bool(attribute.default_value.type) and onnx.helper.get_attribute_value(attribute.default_value) == value


def _sliced_shape(node: onnx.NodeProto, attributes: dict[str, Any]) -> Iterator[onnx.NodeProto]:
    (y,) = node.output
    yield onnx.helper.make_node("Shape", node.input, [f"{y}/all"])
    yield _constant(f"{y}/start", [attributes.get("start", 0)])
    yield _constant(f"{y}/end", [attributes.get("end", 2**63 - 1)])
    yield onnx.helper.make_node("Slice", [f"{y}/all", f"{y}/start", f"{y}/end"], [y], node.name)


def _constant(name: str, values: list[int]) -> onnx.NodeProto:
    return onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(np.array(values, np.int64)))
