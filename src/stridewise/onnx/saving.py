"""`save`: a graph as an ONNX file."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import BinaryIO

import numpy as np
import onnx

import stridewise
from stridewise.builder.graph_builder import GraphBuilder, Nodes
from stridewise.builder.labels import Origin, checked_metadata
from stridewise.builder.lowering import lower
from stridewise.builder.nodes import GraphNode
from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import Size
from stridewise.core.dtypes import is_complex
from stridewise.core.messages import listing, quoted
from stridewise.core.op import as_tuple
from stridewise.core.values import to_host
from stridewise.ir.function import Step, evaluate, needed_steps
from stridewise.ir.sizes import symbol_name
from stridewise.onnx.errors import explained
from stridewise.onnx.exports.merging import merged
from stridewise.onnx.exports.writer import OPSET, Emitted, Inexpressible, Subgraph, Tensor, Writer
from stridewise.onnx.opsets import OLDEST_WRITTEN, converted
from stridewise.onnx.tensors import value_info
from stridewise.storage.files import FilePath, staged, writable_path, write_atomically

_MOST_INLINE_BYTES = 0.99 * onnx.checker.MAXIMUM_PROTOBUF
_LARGE_BYTES = 1024  # Smaller arrays may hold shapes, which the checker and runtimes must find in the model itself.
_ALIGNMENT = 4096  # Of external arrays, so that a runtime can map them.


def save(
    graph: GraphBuilder,
    path: FilePath | BinaryIO,
    outputs: Nodes | None = None,
    *,
    opset: int | None = None,
    external_data: bool | None = None,
) -> None:
    """Export `graph` in inference mode as an ONNX model. If ONNX cannot express some nodes, the error names them.

    `path` may also be a binary file or a buffer. Only what `outputs` need is written. They default to what
    `graph.run` computes, which for a loaded model is its own outputs. With `external_data` the weights go to a
    second file, `path` + ".data". By default that happens only above the 2 GiB that one ONNX file can hold.
    """
    if not isinstance(graph, GraphBuilder):
        raise TypeError(f"save: takes a graph and then a path, but the first argument is a {type(graph).__name__}")
    if opset is not None:
        opset = arguments.integer("save", "opset", opset, least=OLDEST_WRITTEN, most=onnx.defs.onnx_opset_version())
    is_external = None if external_data is None else arguments.flag("save", "external_data", external_data)
    if hasattr(path, "write"):
        if hasattr(path, "encoding"):
            raise TypeError(f"save: {quoted(path)} is open as text; open it with mode 'wb'")
        with explained("cannot save the graph as ONNX"):
            model, weights = _model(graph, outputs, opset)
            if is_external or _is_too_large(weights):
                raise ValueError("external data needs a path to lie beside, and one file holds only 2 GiB")
        path.write(_whole(model, weights))
        return
    target = writable_path(path)
    with explained(f"cannot save {os.fspath(path)} as ONNX"):
        model, weights = _model(graph, outputs, opset)
        if is_external is False and _is_too_large(weights):
            raise ValueError("its arrays exceed the 2 GiB that one ONNX file holds; allow external_data")
    if not (is_external or _is_too_large(weights)):
        write_atomically(path, _whole(model, weights))
        return
    data = target.with_name(f"{target.name}.data")
    # Both are complete before either replaces an old file.
    with staged(data, _external(model, weights, data.name)), staged(path, model.SerializeToString()):
        pass


def _is_too_large(weights: Mapping[str, Array]) -> bool:
    return sum(array.nbytes for array in weights.values()) > _MOST_INLINE_BYTES


def _whole(model: onnx.ModelProto, weights: Mapping[str, Array]) -> bytes:
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(to_host(array), name))
    return model.SerializeToString()


def _external(model: onnx.ModelProto, weights: Mapping[str, Array], location: str) -> Iterator[bytes | memoryview]:
    """The contents of the data file. The model learns where each array lies as they are produced."""
    offset = 0
    for name, array in weights.items():
        tensor = model.graph.initializer.add(name=name, dims=array.shape, data_location=onnx.TensorProto.EXTERNAL)
        tensor.data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        for key, value in {"location": location, "offset": offset, "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        yield np.ravel(to_host(array)).view(np.uint8).data
        yield bytes(gap := -array.nbytes % _ALIGNMENT)
        offset += array.nbytes + gap


def _model(graph: GraphBuilder, outputs: Nodes | None, opset: int | None) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The checked model without its large arrays, and those."""
    results = list(dict.fromkeys(graph.default_outputs() if outputs is None else graph.find(outputs, "save")))
    if not results:
        raise ValueError("there are no outputs; name some with outputs=")
    wanted, origin = {node.name for node in results}, graph.origin
    default = min(max(origin.opset, OPSET), onnx.defs.onnx_opset_version())
    writer = Writer(graph.names.nodes, opset or default, takes_other_domains=opset is None)
    names = _written(writer, graph, results)
    labels = {label for label, name in names.items() if name in wanted}
    nodes = merged(writer, needed_steps(writer.nodes, labels), labels, graph)
    read = {label for node in nodes for label in node.inputs} | wanted
    arrays = {label: array for label, array in writer.arrays.items() if label in read}
    weights = {label: array for label, array in arrays.items() if array.nbytes >= _LARGE_BYTES}

    # Code that feeds the original model must be able to feed this one, even an input that nothing reads.
    kept = read.union(origin.inputs if outputs is None else ())
    inputs = [node for name, node in graph.placeholders.items() if name in kept]
    inputs += [node for node in graph.nodes.values() if node in graph.feedable and node.name in arrays]
    # While the model is converted and checked, the large arrays are further inputs. So nothing copies them.
    stand_ins = [
        value_info(label, array.dtype, array.shape)
        for label, array in weights.items()
        if label not in graph or graph[label] not in graph.feedable
    ]
    body = onnx.helper.make_graph(
        _named([_node(node, names) for node in nodes], origin),
        origin.name or "stridewise",
        [_declared(node, origin) for node in inputs] + stand_ins,
        [_declared(node, origin) for node in results],
        [onnx.numpy_helper.from_array(to_host(x), label) for label, x in arrays.items() if label not in weights],
        origin.graph_doc_string,
        _inner_values(graph, (names[y] for node in nodes for y in node.outputs if y in names and y not in labels)),
    )
    versions = {"": writer.opset} | dict.fromkeys(sorted(writer.domains), 1)
    imports = [onnx.helper.make_opsetid(*entry) for entry in versions.items()]
    model = converted(onnx.helper.make_model(body, opset_imports=imports), writer.target)
    model.MergeFrom(onnx.ModelProto(doc_string=origin.doc_string, domain=origin.domain, model_version=origin.version))
    model.producer_name, model.producer_version = "stridewise", stridewise.__version__
    onnx.helper.set_model_props(model, checked_metadata(graph.metadata))
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(f"ONNX's checker refuses it: {error}") from None
    del model.graph.input[len(inputs) :]
    return model, weights


def _written(writer: Writer, graph: GraphBuilder, results: Sequence[GraphNode]) -> dict[str, str]:
    """Write `results`, and give the graph's name for each of the writer's labels that has one."""
    placeholders = list(graph.placeholders.values())
    function, leaves, _ = lower(results, placeholders, training=False)
    # An unknown size is read from the first tensor that has it, which should be one that is needed anyway.
    read = {slot for step in function.steps for slot in step.inputs}.union(function.outputs)
    ends = [*results, *(node for slot, node in enumerate(placeholders) if slot in read)]
    if refused := [node.name for node in ends if is_complex(node.dtype)]:
        raise ValueError(f"ONNX computes on no complex inputs or outputs, such as {listing(refused)}; use their parts")
    for slot in sorted(range(len(placeholders)), key=lambda slot: slot not in read):
        writer.tensor(placeholders[slot].name, placeholders[slot].spec)
    inputs = [writer.tensor(node.name, node.spec) for node in placeholders]
    inputs += [writer.stored(leaf.name, leaf.value) for leaf in leaves]
    names: dict[str, str] = {}
    refusals, wanted = [], {node.name for node in results}

    def named(tensor: Tensor, name: str) -> Tensor:
        if is_complex(tensor.dtype):
            return tensor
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
            return tuple(writer.stand_in(function.names[slot], function.specs[slot]) for slot in step.outputs)

    for node, tensor in zip(results, evaluate(function, inputs, write), strict=True):
        if not refusals:
            named(tensor, node.name)
    if refusals:
        raise ValueError(f"these nodes cannot be expressed: {'; '.join(refusals)}")
    return names


def _node(node: Emitted, names: Mapping[str, str]) -> onnx.NodeProto:
    inputs, outputs = ([names.get(label, label) for label in labels] for labels in (node.inputs, node.outputs))
    attributes = {
        key: _subgraph(value, f"{outputs[0]}/{key}", names) if type(value) is Subgraph else value
        for key, value in node.attributes.items()
    }
    (domain, _, operator), inputs = node.operator.rpartition("."), inputs[: len(inputs) - node.captured]
    return onnx.helper.make_node(operator, inputs, outputs, outputs[0], domain=domain or None, **attributes)


def _subgraph(graph: Subgraph, name: str, names: Mapping[str, str]) -> onnx.GraphProto:
    inputs, outputs = ([value_info(x.label, x.dtype, x.shape) for x in side] for side in (graph.inputs, graph.outputs))
    return onnx.helper.make_graph([_node(node, names) for node in graph.nodes], name, inputs, outputs)


def _inner_values(graph: GraphBuilder, names: Iterable[str]) -> list[onnx.ValueInfoProto]:
    """A runtime fuses more where it is told that unknown sizes are equal."""
    numbers: dict[Size, int] = {}

    def declared(size: Size) -> int | str:
        return size if isinstance(size, int) else f"stridewise_{numbers.setdefault(size, len(numbers))}"

    return [value_info(name, graph[name].dtype, map(declared, graph[name].shape)) for name in names if name in graph]


def _named(nodes: list[onnx.NodeProto], origin: Origin) -> list[onnx.NodeProto]:
    """Nodes get back the names that they had in the file. ONNX Runtime refuses a name that is there twice."""
    taken: set[str] = set()
    for node in sorted(nodes, key=lambda node: node.name not in origin.nodes):
        node.name = origin.nodes.get(node.name, node.name)
        while node.name in taken:
            node.name += "_"
        taken.add(node.name)
    return nodes


def _declared(node: GraphNode, origin: Origin) -> onnx.ValueInfoProto:
    names = origin.axes.get(node.name, ())
    if len(names) != node.ndim:
        names = [symbol_name(size) for size in node.shape]
    shape = [size if isinstance(size, int) else name for size, name in zip(node.shape, names, strict=True)]
    return value_info(node.name, node.dtype, shape)
