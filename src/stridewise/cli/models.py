"""Model files, and the arguments that refer to a model's nodes."""

import argparse
from collections.abc import Sequence

from stridewise.builder.mode import ancestors
from stridewise.builder.names import suggestion
from stridewise.builder.nodes import GraphNode
from stridewise.builder.summary import shape_text
from stridewise.cli.options import integers, suffix
from stridewise.core.dims import Shape
from stridewise.core.messages import listing
from stridewise.graph import Graph, load


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="FILE", help="a .onnx file, or a graph that stridewise saved")


def add_nodes(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--node", action="append", default=[], metavar="NAME", help=f"{purpose}, in place of the outputs; repeatable"
    )


def add_shapes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape", action="append", default=[], metavar="[NAME=]N,C,...", help="a placeholder's shape; repeatable"
    )


def is_onnx(path: str) -> bool:
    return suffix(path) == ".onnx"


def load_model(path: str) -> Graph:
    if not is_onnx(path):
        return load(path)
    import stridewise.onnx

    return stridewise.onnx.load(path)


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
    known = graph.placeholders
    if name not in known:
        raise ValueError(
            f"there is no placeholder named {name!r}; {suggestion(name, known)}the placeholders are {listing(known)}"
        )
    return known[name]


def given_shapes(graph: Graph, texts: Sequence[str], candidates: Sequence[GraphNode]) -> dict[GraphNode, Shape]:
    """The shapes that --shape gives. One without a name is for the only one of the `candidates`."""
    shapes: dict[GraphNode, Shape] = {}
    for text in texts:
        name, named, sizes = text.rpartition("=")
        if not named and len(candidates) != 1:
            names = listing([node.name for node in candidates])
            raise ValueError(f"--shape {text} does not say which placeholder it is for; write NAME={text} for {names}")
        node = placeholder(graph, name) if named else candidates[0]
        try:
            shape = integers(sizes)
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"--shape: {error}") from None
        if min(shape) < 0 or len(shape) != node.ndim:
            raise ValueError(f"--shape {text} does not fit {node.name!r}, which has shape {shape_text(node.shape)}")
        if shapes.setdefault(node, shape) != shape:
            raise ValueError(f"--shape gives {node.name!r} two shapes; keep one")
    return shapes


def shape_hint(node: GraphNode) -> str:
    """The argument that would fix a placeholder's sizes, with a ? for each that is unknown."""
    return f"--shape {node.name}=" + ",".join(str(size) if isinstance(size, int) else "?" for size in node.shape)
