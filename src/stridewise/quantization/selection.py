"""Which layers, weights and values of a graph become 8-bit."""

import math
from collections.abc import Collection
from typing import NamedTuple

from stridewise.builder.mode import ancestors, chosen_input
from stridewise.builder.nodes import GraphNode
from stridewise.core.dims import known
from stridewise.core.dtypes import FLOAT32
from stridewise.core.recorder import Call
from stridewise.graph import Graph
from stridewise.ops.array.reshape import Reshape, Transpose
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.quantized.codes import Dequantize, only_picks
from stridewise.ops.window.conv import Conv, ConvTranspose

# A smaller table saves too few bytes to be worth its error.
_SMALLEST_TABLE = 16384


class Selection(NamedTuple):
    static: list[Call]  # Layers whose input has a calibrated range,
    dynamic: list[Call]  # and those that find its range in each run.
    values: list[GraphNode]  # What is calibrated, and kept as codes.
    tables: list[GraphNode]  # Other large weights, such as embeddings, which are only stored in 8 bits.


def select(graph: Graph, kept: set[GraphNode], dynamic: bool | None) -> Selection:
    calls = ancestors(graph.default_outputs(), training=False)
    weights: set[GraphNode] = set()
    for call in calls:
        node = call.results[0]
        is_stored = node.kind in ("variable", "constant") and node not in graph.feedable
        if is_stored or (isinstance(call.op, Reshape | Transpose) and call.inputs[0] in weights):
            weights.add(node)
    for call in reversed(calls):  # A layer's name is often that of the step which adds its bias.
        if call.results[0] in kept and call.op == Elementwise("add") and not weights.isdisjoint(call.inputs):
            kept = {*kept, *call.inputs}
    layers = [call for call in calls if _is_layer(call, weights) and not kept & {call.results[0], call.inputs[1]}]
    # The values along a sequence differ too much from one input to the next to share a range.
    varying = [c for c in layers if isinstance(c.op, MatMul) and (c.inputs[0].ndim > 2 if dynamic is None else dynamic)]
    static = [call for call in layers if call not in varying]
    in_layers = {node for call in calls if isinstance(call.op, Conv | ConvTranspose | MatMul) for node in call.inputs}
    for call in reversed(calls):
        if call.results[0] in in_layers and call.results[0] in weights:
            in_layers.update(call.inputs)
    left_alone = {*kept, *in_layers, *(node for kept_node in kept for node in kept_node.call.inputs)}
    tables = [
        node
        for call in calls
        if (node := call.results[0]).kind == "variable" and node in weights and node not in left_alone
        if node.dtype == FLOAT32 and node.ndim > 1 and math.prod(known(node.shape)) >= _SMALLEST_TABLE
    ]
    return Selection(static, varying, _kept_as_codes(calls, static, weights.union(kept)), tables)


def channel_axis(call: Call) -> int:
    """The axis of a layer's weights that runs over the result's channels."""
    return int(not call.op.transpose_b if isinstance(call.op, MatMul) else isinstance(call.op, ConvTranspose))


def _is_layer(call: Call, weights: Collection[GraphNode]) -> bool:
    if not isinstance(call.op, Conv | ConvTranspose | MatMul):
        return False
    x, w = call.inputs[:2]
    is_plain = not isinstance(call.op, MatMul) or (w.ndim == 2 and not call.op.transpose_a)
    return is_plain and w in weights and x not in weights and 0 not in w.shape and x.dtype == w.dtype == FLOAT32


def _kept_as_codes(calls: list[Call], layers: list[Call], excluded: Collection[GraphNode]) -> list[GraphNode]:
    """The layers' inputs, and what those are picked or summed from, so that the steps between need no floats."""
    chosen = {call.inputs[0] for call in layers}
    sums: set[GraphNode] = set()  # What becomes codes after a ReLU or a clip.
    for call in reversed(calls):
        node, op = call.results[0], call.op
        if op is None or not (node in chosen or node in sums):
            continue
        function = op.function if isinstance(op, Elementwise) else ""
        if only_picks(op):
            if node in chosen and not any(source in excluded for source in call.inputs):
                chosen.update(call.inputs)
        elif (source := chosen_input(False, call)) is not None or function in ("relu", "maximum", "minimum"):
            sums.add(call.inputs[0] if source is None else source)
        elif function == "add" and call.inputs[0].spec == call.inputs[1].spec and chosen.isdisjoint(call.inputs):
            # A layer can add codes to its own sums, so only one term is rounded.
            chosen.update([source for source in call.inputs[1:] if source not in excluded])
    return [node for call in calls for node in call.results if node in chosen and not _is_rounded(node)]


def _is_rounded(node: GraphNode) -> bool:
    while (source := chosen_input(False, node.call)) is not None:
        node = source
    return isinstance(node.call.op, Dequantize)
