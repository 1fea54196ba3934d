"""Gradients as nodes of a graph."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from stridewise.builder.conversion import as_array
from stridewise.builder.nodes import GraphNode
from stridewise.core.dims import shapes_differ
from stridewise.core.dtypes import is_differentiable
from stridewise.core.node import Node
from stridewise.transforms.backprop import backpropagate

if TYPE_CHECKING:
    from stridewise.builder.graph_builder import GraphBuilder


def add_gradients(
    graph: "GraphBuilder", results: Sequence[GraphNode], targets: Sequence[GraphNode], upstream: Sequence[Any]
) -> list[GraphNode]:
    """A new node for each target's gradient, so that naming one renames nothing else."""
    for node in (*results, *targets):
        if not is_differentiable(node.dtype):
            raise TypeError(f"gradients: {node!r} is not a float, so it has no gradient; leave it out, or cast it")
    if len(upstream) != len(results):
        raise ValueError(f"gradients: upstream has {len(upstream)} entries, but needs one for each of {len(results)}")
    with graph.all_or_nothing(), graph.scope("gradients"):
        first_new = len(graph.calls)
        seeds = [(node, _seed(graph, node, given)) for node, given in zip(results, upstream, strict=True)]
        found = backpropagate(seeds, targets)
        unclaimed = {node for call in graph.calls[first_new:] for node in call.results}
        gradients: list[Any] = []
        for target, gradient in zip(targets, found, strict=True):
            if gradient is None:
                gradient = np.zeros_like(target)
            elif not isinstance(gradient, Node) or gradient not in unclaimed:
                gradient = np.copy(graph.lift(gradient))
            unclaimed.discard(gradient)
            gradients.append(gradient)
    return gradients


def _seed(graph: "GraphBuilder", node: GraphNode, upstream: Any) -> Any:
    if upstream is None:
        return np.ones_like(node)
    is_node = isinstance(upstream, str | Node)
    seed = graph.find(upstream, "gradients")[0] if is_node else as_array("gradients", "upstream", upstream)
    if shapes_differ(seed.shape, node.shape):
        raise ValueError(f"gradients: upstream has shape {seed.shape}, but must have the shape of {node!r}")
    return graph.lift(seed)
