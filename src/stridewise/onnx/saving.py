"""`save`: a graph as an ONNX file."""

import os
from collections.abc import Mapping, Sequence

import onnx

import stridewise
from stridewise.builder.graph_builder import GraphBuilder, Nodes
from stridewise.builder.lowering import lower
from stridewise.builder.nodes import GraphNode
from stridewise.core.op import as_tuple
from stridewise.core.values import to_host
from stridewise.ir.function import Step, evaluate, needed_steps
from stridewise.ir.sizes import symbol_name
from stridewise.onnx.errors import explained
from stridewise.onnx.exports.writer import OPSET, Emitted, Inexpressible, Tensor, Writer
from stridewise.onnx.loading import ORIGINS, Origin
from stridewise.storage.files import FilePath, writable_path, write_atomically

IR_VERSION = 9  # The one that came with the opset, so that older runtimes read the file.


def save(graph: GraphBuilder, path: FilePath, outputs: Nodes | None = None) -> None:
    """Write what `outputs` need in inference mode as an ONNX file, or refuse and name each node that ONNX lacks.

    `outputs` defaults to what `graph.run` computes: for a loaded model, its own outputs.
    """
    if not isinstance(graph, GraphBuilder):
        raise TypeError(f"save: takes a graph and then a path, but the first argument is a {type(graph).__name__}")
    writable_path(path)
    with explained(f"cannot save {os.fspath(path)} as ONNX"):
        model = _model(graph, outputs)
    write_atomically(path, model)


def _model(graph: GraphBuilder, outputs: Nodes | None) -> bytes:
    results = list(dict.fromkeys(graph.default_outputs() if outputs is None else graph.find(outputs, "save")))
    if not results:
        raise ValueError("there are no outputs; name some with outputs=")
    writer, names = _written(graph, results)
    wanted = {node.name for node in results}
    nodes = needed_steps(writer.nodes, {label for label, name in names.items() if name in wanted})
    read = {label for node in nodes for label in node.inputs} | wanted
    arrays = {label: array for label, array in writer.arrays.items() if label in read}
    if (size := sum(array.nbytes for array in arrays.values())) > 0.99 * onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError(f"its arrays take {size:,} bytes, and one ONNX file holds 2 GiB")

    origin = ORIGINS.get(graph, Origin((), {}))
    # Code that feeds the original model must be able to feed this one, even an input that nothing reads.
    kept = read.union(origin.inputs if outputs is None else ())
    inputs = [node for name, node in graph.placeholders.items() if name in kept]
    inputs += [node for node in graph.nodes.values() if node in graph.feedable and node.name in arrays]
    body = onnx.helper.make_graph(
        [_node(node, names) for node in nodes],
        "stridewise",
        list(map(_declared, inputs)),
        list(map(_declared, results)),
    )
    model = onnx.helper.make_model(
        body,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="stridewise",
        producer_version=stridewise.__version__,
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(to_host(array), name) for name, array in arrays.items())
    onnx.helper.set_model_props(model, origin.metadata)
    data = model.SerializeToString()
    del model
    try:
        onnx.checker.check_model(data, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(f"ONNX's checker refuses it: {error}") from None
    return data


def _written(graph: GraphBuilder, results: Sequence[GraphNode]) -> tuple[Writer, dict[str, str]]:
    """A writer that holds `results`, and the graph's name for each of its labels that has one."""
    writer, placeholders = Writer(graph.names.nodes), list(graph.placeholders.values())
    function, leaves, _ = lower(results, placeholders, training=False)
    # An unknown size is read from the first tensor that has it, which should be one that is needed anyway.
    read = {slot for step in function.steps for slot in step.inputs}.union(function.outputs)
    for slot in sorted(range(len(placeholders)), key=lambda slot: slot not in read):
        writer.tensor(placeholders[slot].name, placeholders[slot].spec)
    inputs = [writer.tensor(node.name, node.spec) for node in placeholders]
    inputs += [writer.stored(leaf.name, leaf.value) for leaf in leaves]
    names: dict[str, str] = {}
    refusals, wanted = [], {node.name for node in results}

    def named(tensor: Tensor, name: str) -> Tensor:
        if tensor.label in names or tensor.label in graph or tensor.label in writer.arrays:
            if name not in wanted or names.get(tensor.label, tensor.label) == name:
                return tensor
            tensor = writer.emit("Identity", tensor)
        names[tensor.label] = name
        return tensor

    def write(step: Step, operands: list[Tensor]) -> tuple[Tensor, ...]:
        try:
            written = zip(as_tuple(writer.record(step.op, operands)), step.outputs, strict=True)
            return tuple(named(tensor, function.names[slot]) for tensor, slot in written)
        except Inexpressible as reason:
            refusals.append(f"{function.names[step.outputs[0]]!r} ({reason})")
            return tuple(Tensor(writer, function.names[slot], function.specs[slot]) for slot in step.outputs)

    for node, tensor in zip(results, evaluate(function, inputs, write), strict=True):
        if not refusals:
            named(tensor, node.name)
    if refusals:
        raise ValueError(f"these nodes cannot be expressed: {'; '.join(refusals)}")
    return writer, names


def _node(node: Emitted, names: Mapping[str, str]) -> onnx.NodeProto:
    inputs, outputs = ([names.get(label, label) for label in labels] for labels in (node.inputs, node.outputs))
    return onnx.helper.make_node(node.operator, inputs, outputs, outputs[0], **node.attributes)


def _declared(node: GraphNode) -> onnx.ValueInfoProto:
    shape = [size if isinstance(size, int) else symbol_name(size) for size in node.shape]
    return onnx.helper.make_tensor_value_info(node.name, onnx.helper.np_dtype_to_tensor_dtype(node.dtype), shape)
