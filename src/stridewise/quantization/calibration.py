"""Running a graph on the user's batches, to find each value's range and each layer's mean input."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.builder.nodes import GraphNode
from stridewise.core.backend import Array
from stridewise.core.messages import quoted
from stridewise.core.recorder import Call
from stridewise.core.values import to_host
from stridewise.graph import Graph
from stridewise.ops.window.conv import Conv
from stridewise.train.batches import Data, Inputs, Reader
from stridewise.train.prediction import with_progress


def usable_scale(step: Array) -> Array:
    """Values that are all zero, or nearly, still need a scale that can be divided by."""
    return np.maximum(step, 2.0**-50).astype(np.float32)


def feeds_of(
    op: str, graph: Graph, data: Data, inputs: Inputs, batch_size: int | None, progress: bool
) -> Iterator[dict[str, Array]]:
    """Each batch by its placeholders' names, under a progress bar. Data that is empty or not finite is refused."""
    batches = Reader(op, graph, inputs, batch_size, needed_by=graph.default_outputs()).batches("data", data)
    for number, batch in enumerate(with_progress(op, batches, progress), 1):
        feeds = {node.name: array for node, array in batch.feeds().items()}
        for name, array in feeds.items():
            if not np.isfinite(array).all():
                raise ValueError(f"{op}: batch {number} of {quoted(name)} holds NaN or an infinity; leave those out")
        yield feeds


class Calibration(NamedTuple):
    grids: dict[GraphNode, tuple[Array, Array]]  # A scale and a zero for each value.
    means: dict[Call, Array]  # Of each channel of a convolution's input.


def calibrate(
    graph: Graph, nodes: Sequence[GraphNode], layers: Sequence[Call], batches: Iterator[dict[str, Array]]
) -> Calibration:
    ranges = dict.fromkeys(nodes, (0.0, 0.0))  # Each holds 0, which padding and a ReLU need to have a code.
    axes = {call: -1 if call.op.channels_last else 1 for call in layers if isinstance(call.op, Conv)}
    sums, counts = dict.fromkeys(axes, np.float64(0)), dict.fromkeys(axes, 0)
    for number, feeds in enumerate(batches, 1):
        results = graph.run(feeds, list({*nodes, *(call.inputs[0] for call in axes)}), training=False)
        for node, (low, high) in ranges.items():
            values = to_host(results[node.name])
            ranges[node] = float(values.min(initial=low)), float(values.max(initial=high))
            if not np.isfinite(ranges[node]).all():
                raise ValueError(
                    f"quantize: node {quoted(node.name)} holds NaN or an infinity on batch {number}, so it has no "
                    "range; check the data, or name the layer that reads it in keep_float"
                )
        for call, axis in axes.items():
            x = np.moveaxis(to_host(results[call.inputs[0].name]), axis, -1)
            sums[call] += x.sum(tuple(range(x.ndim - 1)), np.float64)
            counts[call] += math.prod(x.shape[:-1])
    grids = {node: _grid(*bounds) for node, bounds in ranges.items()}
    return Calibration(grids, {call: sums[call] / max(counts[call], 1) for call in axes})


def _grid(low: float, high: float) -> tuple[Array, Array]:
    scale = usable_scale(np.float64(high - low) / 255)
    return scale, np.uint8(np.clip(np.rint(-low / scale), 0, 255))
