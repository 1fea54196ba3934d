"""Model files, and the arguments that refer to a model's nodes."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from stridewise.builder.mode import ancestors
from stridewise.builder.names import suggestion
from stridewise.builder.nodes import GraphNode
from stridewise.builder.summary import shape_text
from stridewise.cli.options import entries, suffix
from stridewise.core.dims import Shape
from stridewise.core.messages import listing
from stridewise.graph import Graph, load


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="FILE", help="a .onnx file, or a graph that stridewise saved")
    parser.add_argument(
        "--shape", action="append", default=[], metavar="[NAME=]N,C,...", help="an input's shape; repeatable"
    )


def add_nodes(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--node", action="append", default=[], metavar="NAME", help=f"{purpose}, in place of the outputs; repeatable"
    )


def is_onnx(path: str) -> bool:
    return suffix(path) == ".onnx"


def load_model(options: argparse.Namespace, takes_sizes: bool = False) -> Graph:
    """The model, with the shapes of --shape if it is ONNX. With `takes_sizes`, the command itself also reads those."""
    if suffix(options.model) not in (".onnx", ".ort"):
        if options.shape and not takes_sizes:
            raise ValueError("--shape declares the inputs of an ONNX model, but a stridewise graph keeps its own")
        return load(options.model)
    from stridewise.onnx.errors import explained
    from stridewise.onnx.loading import build, read_model

    with explained(f"cannot load {options.model}"):
        model = read_model(options.model)
    inputs = model.inputs | model.defaults
    texts = [text for text in options.shape if "=" in text or len(model.inputs) == 1 or not takes_sizes]
    shapes = _shapes_by_name(texts, {name: entry.shape for name, entry in inputs.items()}, list(model.inputs))
    with explained(f"cannot load {options.model}"):
        return build(model, shapes, {})[0]


def save_model(graph: Graph, path: str, opset: int | None = None) -> None:
    if is_onnx(path):
        import stridewise.onnx

        stridewise.onnx.save(graph, path, opset=opset)
    else:
        graph.save(path)


def chosen_nodes(graph: Graph, names: Sequence[str]) -> list[GraphNode]:
    """The named nodes, or else those that `Graph.run` computes by default."""
    for name in names:
        if name not in graph:
            raise ValueError(
                f"there is no node named {name!r}; {suggestion(name, graph.nodes)}'stridewise summary' lists them all"
            )
    nodes = [graph[name] for name in dict.fromkeys(names)] or graph.default_outputs()
    if not nodes:
        raise ValueError("the graph has no ops, so there is nothing to compute; name a node with --node")
    return nodes


def needed_placeholders(graph: Graph, nodes: Sequence[GraphNode]) -> list[GraphNode]:
    return [node for call in ancestors(nodes, graph.training) if (node := call.results[0]).kind == "placeholder"]


def placeholder(graph: Graph, name: str) -> GraphNode:
    return _input_named(name, graph.placeholders)


def given_shapes(graph: Graph, texts: Sequence[str], candidates: Sequence[GraphNode]) -> dict[GraphNode, Shape]:
    """The shapes that --shape gives in full. One without a name is for the only one of the `candidates`."""
    declared = {name: node.shape for name, node in graph.placeholders.items()}
    shapes: dict[str, Any] = _shapes_by_name(texts, declared, [node.name for node in candidates])
    return {graph[name]: shape for name, shape in shapes.items() if all(isinstance(size, int) for size in shape)}


def _shapes_by_name(
    texts: Sequence[str], declared: Mapping[str, Any], candidates: Sequence[str]
) -> dict[str, tuple[int | str | None, ...]]:
    shapes: dict[str, tuple[int | str | None, ...]] = {}
    for text in texts:
        name, named, sizes = text.rpartition("=")
        if not named and len(candidates) != 1:
            names = listing(candidates)
            raise ValueError(f"--shape {text} does not say which placeholder it is for; write NAME={text} for {names}")
        name = name if named else candidates[0]
        old, shape = _input_named(name, declared), tuple(map(_size, entries(sizes)))
        if old is not None and len(shape) != len(old):
            raise ValueError(f"--shape {text} does not fit {name!r}, which has shape {shape_text(old)}")
        if shapes.setdefault(name, shape) != shape:
            raise ValueError(f"--shape gives {name!r} two shapes; keep one")
    return shapes


def _size(text: str) -> int | str | None:
    if not (text.isdecimal() or text.isidentifier() or text == "?"):
        raise ValueError(f"--shape: {text!r} is not a size; write whole numbers, and a name or ? for an unknown one")
    return int(text) if text.isdecimal() else None if text in ("?", "None") else text


def _input_named(name: str, known: Mapping[str, Any]) -> Any:
    if name not in known:
        raise ValueError(
            f"there is no placeholder named {name!r}; {suggestion(name, known)}the placeholders are {listing(known)}"
        )
    return known[name]


def shape_hint(node: GraphNode) -> str:
    """The argument that would fix a placeholder's sizes, with a ? for each that is unknown."""
    return f"--shape {node.name}=" + ",".join(str(size) if isinstance(size, int) else "?" for size in node.shape)
