"""A graph in one safetensors file. docs/file-format.md describes it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.builder.labels import Origin, checked_metadata
from stridewise.builder.nodes import GraphNode
from stridewise.compiler.cell import Cell
from stridewise.core.backend import Array
from stridewise.core.dims import Dim, Size, within
from stridewise.core.dtypes import is_differentiable, parse_dtype
from stridewise.core.messages import MAX_QUOTED, quoted, shortened
from stridewise.core.op import Op, as_tuple
from stridewise.core.spec import Spec
from stridewise.ops.control.bodies import Control
from stridewise.storage.attributes import Shared, decode, decode_op, decode_shared, encode, encode_op, encode_shared
from stridewise.storage.files import FilePath, writable_path
from stridewise.storage.tensor_files import compact_json, read_tensors, verify_checksums, write_tensors

FORMAT = "stridewise"
FORMAT_VERSION = 2

_OPTIONAL_SETS = ("feedable", "weight_gradients", "presumed_weights")


class Attachment(NamedTuple):
    """What a checkpoint keeps beside the graph."""

    facts: dict[str, Any]  # In JSON's types.
    arrays: dict[str, Array]


def check_graph_path(path: FilePath) -> None:
    """Refuse a path that cannot be written, or under which the file would pass for ONNX, and perhaps replace some."""
    writable_path(path)
    if os.fspath(path).lower().endswith(".onnx"):
        raise ValueError(
            f"cannot save {os.fspath(path)}: a graph's own file is not ONNX; "
            "use stridewise.onnx.save(graph, path), or a name that ends in .safetensors"
        )


def save_graph(graph: GraphBuilder, path: FilePath, attachment: Attachment | None = None) -> None:
    check_graph_path(path)
    tensors: dict[str, Array] = {}
    structure = compact_json(describe(graph, tensors))
    # The oldest version that can hold it, so that older releases read what they can.
    version = 2 if any(isinstance(call.op, Control) for call in graph.calls) else 1
    metadata = {"format": FORMAT, "format_version": str(version), "graph": structure}
    if attachment is not None:
        keys = {name: _add_tensor(tensors, f"checkpoint/{name}", array) for name, array in attachment.arrays.items()}
        metadata["checkpoint"] = compact_json({"facts": attachment.facts, "tensors": keys})
    write_tensors(path, tensors, metadata)


def load_graph(graph: GraphBuilder, path: FilePath) -> Attachment | None:
    """Fill the empty `graph` from a file."""
    tensors, metadata = read_tensors(path)
    if metadata.get("format") != FORMAT:
        raise ValueError(
            f"{os.fspath(path)} is not a stridewise graph: it is a foreign safetensors file, with arrays but no "
            "structure; read those with safetensors.numpy.load_file, and give them to Graph.variable"
        )
    with checking(path):
        if (version := int(metadata["format_version"])) < 1:
            raise ValueError(f"there is no format version {version}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{os.fspath(path)} is from a newer stridewise: its format version is {version}, and this release "
            f"reads up to {FORMAT_VERSION}; upgrade stridewise"
        )
    with checking(path):
        rebuild(graph, json.loads(metadata["graph"]), tensors)
    # Last, since the other errors say more of what is wrong.
    verify_checksums(path, tensors, metadata)
    if "checkpoint" not in metadata:
        return None
    with checking(path):
        checkpoint = json.loads(metadata["checkpoint"])
        return Attachment(checkpoint["facts"], {name: tensors[key] for name, key in checkpoint["tensors"].items()})


@contextmanager
def checking(path: FilePath) -> Iterator[None]:
    """Report whatever goes wrong in making sense of a file's contents as that file's fault."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        reason = f"it lacks {error}" if type(error) is KeyError else str(error)
        raise ValueError(f"{os.fspath(path)} is inconsistent: {shortened(reason, 3 * MAX_QUOTED)}") from error


def describe(graph: GraphBuilder, tensors: dict[str, Array]) -> dict[str, Any]:
    """The structure of `graph` in JSON's types. Its arrays are added to `tensors`."""
    numbers = {node: number for number, node in enumerate(graph.nodes.values())}
    op_numbers: dict[str, int] = {}  # By text, since equal ops can differ: 0.0 == -0.0.
    shared: Shared = {}
    entries = []
    for call in graph.calls:
        if call.op is None:
            entries.append(_describe_leaf(call.results[0], tensors, shared))
        else:
            op = op_numbers.setdefault(compact_json(encode_op(call.op, shared)), len(op_numbers))
            inputs = [numbers[node] for node in call.inputs]
            entries.append({"op": op, "inputs": inputs, "names": [node.name for node in call.results]})
    return {
        **({"factors": encode_shared(shared)} if shared else {}),
        **{key: sorted(map(numbers.__getitem__, nodes)) for key in _OPTIONAL_SETS if (nodes := getattr(graph, key))},
        **({"metadata": checked_metadata(graph.metadata)} if graph.metadata else {}),
        **({"origin": graph.origin._asdict()} if graph.origin != Origin() else {}),
        "ops": [json.loads(text) for text in op_numbers],
        "nodes": entries,
        "named": [number for node, number in numbers.items() if node.is_named],
        "outputs": [numbers[node] for node in graph.outputs],
        "updates": [[numbers[node] for node in update] for update in graph.updates],
        "training": bool(graph.training),
    }


def rebuild(graph: GraphBuilder, structure: dict[str, Any], tensors: dict[str, Array]) -> None:
    """Fill the empty `graph` from what `describe` gave. Recording each op again checks it."""
    shared = decode_shared(structure.get("factors", []))
    ops: list[Op] = [decode_op(entry, shared) for entry in structure["ops"]]
    nodes: list[GraphNode] = []
    for entry in structure["nodes"]:
        if "op" not in entry:
            nodes.append(_rebuild_leaf(graph, entry, tensors, shared))
            continue
        try:
            (op,) = _pick(ops, [entry["op"]], "op")
            results = as_tuple(graph.record(op, _pick(nodes, entry["inputs"], "earlier node")))
            if results[0].call.op.new_sizes != op.new_sizes:
                raise ValueError(f"its sizes {op.new_sizes} are not numbered in the order in which they appear")
            for result in results:
                if not within(result.shape):
                    raise ValueError(f"{op.name} would give the shape {result.shape}")
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise ValueError(f"node {quoted(entry['names'][0])}: {error}") from error
        if len(results) != len(entry["names"]):
            raise ValueError(f"{op.name} has {len(results)} results, but its names are {entry['names']}")
        nodes += map(GraphNode.named, results, entry["names"])
    for node in set(nodes).difference(_pick(nodes, structure["named"], "node")):
        node.is_named = False
    graph.outputs = _pick(nodes, structure["outputs"], "node")
    for update in structure["updates"]:
        state, value, trigger = _pick(nodes, update, "node")
        graph.update(state, value, after=trigger)
    graph.feedable.update(node for node in _pick(nodes, structure.get("feedable", []), "node") if node.cell)
    graph.weight_gradients.update(_pick(nodes, structure.get("weight_gradients", []), "node"))
    graph.presumed_weights.update(_pick(nodes, structure.get("presumed_weights", []), "node"))
    graph.metadata, graph.origin = structure.get("metadata", {}), Origin.from_json(structure.get("origin", {}))
    graph.training = structure["training"] is True


def _describe_leaf(node: GraphNode, tensors: dict[str, Array], shared: Shared) -> dict[str, Any]:
    entry = {"kind": node.kind, "name": node.name, "dtype": node.dtype.name, "shape": encode(node.shape, shared)}
    if node.cell is not None and (key := _add_tensor(tensors, node.name, node.cell.array)) != node.name:
        entry["tensor"] = key
    return entry


def _rebuild_leaf(
    graph: GraphBuilder, entry: dict[str, Any], tensors: dict[str, Array], shared: list[Size]
) -> GraphNode:
    kind, name = entry["kind"], entry["name"]
    spec = Spec(decode(list(entry["shape"]), {}, shared), parse_dtype(f"node {quoted(name)}", str(entry["dtype"])))
    if not all(type(size) in (int, Dim) for size in spec.shape) or not within(spec.shape):
        raise ValueError(f"node {quoted(name)} has the shape {spec.shape}")
    if kind == "placeholder":
        return graph.add_leaf(kind, name, spec)
    if kind not in ("variable", "constant", "state") or (kind == "variable" and not is_differentiable(spec.dtype)):
        raise ValueError(f"node {quoted(name)} cannot be a {kind} of dtype {spec.dtype}")
    if (array := tensors.get(entry.get("tensor", name))) is None:
        raise ValueError(f"the tensor of {kind} {quoted(name)} is missing")
    if Spec(array.shape, array.dtype) != spec:
        raise ValueError(
            f"{kind} {quoted(name)} is {spec.dtype} {spec.shape}, but its tensor is {array.dtype} {array.shape}"
        )
    return graph.add_leaf(kind, name, Spec(array.shape, spec.dtype), Cell(array))


def _pick(items: list[Any], numbers: list[int], what: str) -> list[Any]:
    for number in numbers:
        if type(number) is not int or not 0 <= number < len(items):
            raise ValueError(f"there is no {what} with the number {quoted(number)}")
    return [items[number] for number in numbers]


def _add_tensor(tensors: dict[str, Array], name: str, array: Array) -> str:
    """Keep `array` under a key as near to `name` as safetensors allows."""
    key = name.encode(errors="backslashreplace").decode()
    while key in tensors or key == "__metadata__":
        key += "_"
    tensors[key] = array
    return key
