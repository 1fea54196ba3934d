"""Telling the user what a `fit` is about to train."""

import math
import sys
import warnings
from collections.abc import Sequence

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.builder.mode import ancestors
from stridewise.builder.nodes import GraphNode
from stridewise.builder.summary import printable, shape_text
from stridewise.builder.tables import fixed_tables
from stridewise.core.dims import known
from stridewise.core.messages import listing, shortened

_LISTED_AT_EACH_END = 4


def warn_of_tables(graph: GraphBuilder, trained: Sequence[GraphNode]) -> None:
    if tables := fixed_tables(node for node in trained if node in graph.presumed_weights):
        warnings.warn(
            f"fit: these arrays look like fixed tables and not learnt weights, but will be trained: "
            f"{listing([node.name for node in tables])}. Load the model with freeze_tables=True, or call "
            "graph[name].freeze(); graph[name].unfreeze() confirms that one is to be trained",
            stacklevel=5,
        )


def show_trained(loss: GraphNode, trained: Sequence[GraphNode]) -> None:
    """Print each node that reads trained arrays, with those. Of a long list it prints both ends."""
    from tqdm.auto import tqdm

    unlisted, lines = set(trained), []
    for call in ancestors([loss], training=True):
        if own := [node for node in dict.fromkeys(call.inputs) if node in unlisted]:
            unlisted.difference_update(own)
            arrays = ", ".join(f"{node.name} {shape_text(node.shape)}" for node in own)
            lines.append(f"  {printable(shortened(f'{call.results[0].name}: {arrays}', 150))}")
    if (hidden := len(lines) - 2 * _LISTED_AT_EACH_END) > 1:
        lines[_LISTED_AT_EACH_END:-_LISTED_AT_EACH_END] = [f"  ... {hidden} more nodes; graph.summary() lists them all"]
    parameters = sum(math.prod(known(node.shape)) for node in trained)
    tqdm.write("\n".join([f"Training {parameters:,} parameters:", *lines]), sys.stderr)
