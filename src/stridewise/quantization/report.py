"""What quantising has cost and saved."""

import math
from collections.abc import Iterator
from typing import Self

import numpy as np

from stridewise.builder.mode import ancestors, live_inputs
from stridewise.builder.nodes import GraphNode
from stridewise.core.dims import known
from stridewise.core.dtypes import FLOAT64
from stridewise.core.recorder import Call
from stridewise.graph import Graph
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.quantized.codes import Quantize
from stridewise.ops.window.conv import Conv, ConvTranspose
from stridewise.quantization.calibration import feeds_of
from stridewise.train.batches import Data, Inputs


class Report(str):
    """A table as text. Its figures are attributes too."""

    errors: dict[str, float]  # By node: the norm of the difference, over that of the float value.
    float_bytes: int
    quantized_bytes: int

    @classmethod
    def of(cls, errors: dict[str, float], float_bytes: int, quantized_bytes: int) -> Self:
        width = max(map(len, ["node", *errors]))
        rows = [f"{name:<{width}}  {error:7.2%}" for name, error in errors.items()]
        sizes = f"{float_bytes:,} bytes in float, {quantized_bytes:,} quantised"
        saving = f"The weights take {sizes}, which saves {1 - quantized_bytes / max(float_bytes, 1):.0%}."
        report = cls("\n".join([f"{'node':<{width}}    error", *rows, "", saving]))
        report.errors, report.float_bytes, report.quantized_bytes = errors, float_bytes, quantized_bytes
        return report

    __repr__ = str.__str__


def quantization_report(
    graph: Graph,
    quantized: Graph,
    data: Data,
    *,
    batch_size: int | None = None,
    inputs: Inputs = None,
    progress: bool = True,
) -> Report:
    """Compare `quantized` with `graph` on `data`: the error of each layer and output, and the size of the weights.

    A layer's error includes that of the layers before it. If the error jumps at a layer, consider naming that layer
    in the `keep_float` of `quantize`.
    """
    op, outputs = "quantization_report", graph.default_outputs()
    calls = ancestors(outputs, training=False)
    nodes = [call.results[0] for call in calls if isinstance(call.op, Conv | ConvTranspose | MatMul)] + outputs
    totals: dict[str, np.ndarray] = {}
    for feeds in feeds_of(op, graph, data, inputs, batch_size, progress):
        names = [name for name in _computable(calls, feeds, nodes) if name in quantized]
        exact, rounded = (each.run(feeds, names, training=False) for each in (graph, quantized))
        for name in names:
            if exact[name].shape == rounded[name].shape:  # A detector may find another number of boxes.
                value = exact[name].astype(FLOAT64)
                squares = [float(np.square(part).sum()) for part in (rounded[name] - value, value)]
                totals[name] = totals.get(name, 0) + np.array(squares)
    errors = {name: math.sqrt(error / (size or 1)) for name, (error, size) in totals.items()}
    return Report.of(errors, _stored_bytes(calls), _stored_bytes(ancestors(quantized.default_outputs(), False)))


def _computable(calls: list[Call], feeds: dict[str, object], nodes: list[GraphNode]) -> Iterator[str]:
    """The nodes that need no other feed, such as the labels of a loss."""
    blocked = {call for call in calls if (node := call.results[0]).kind == "placeholder" and node.name not in feeds}
    for call in calls:
        if any(node.call in blocked for node in call.inputs):
            blocked.add(call)
    return (node.name for node in dict.fromkeys(nodes) if node.call not in blocked)


def _stored_bytes(calls: list[Call]) -> int:
    """The bytes of the stored arrays, with codes in place of the floats that they are made from."""
    stored = {call for call in calls if call.results[0].cell}
    derived = set(stored)
    for call in calls:
        if call.op and derived.issuperset(node.call for node in live_inputs(call, training=False)):
            derived.add(call)
    codes = {call for call in derived if isinstance(call.op, Quantize)}
    needed = {calls[-1]}.union(call for call in calls if call not in derived)
    for call in reversed(calls):
        if call in needed and call not in codes:
            needed.update(node.call for node in live_inputs(call, training=False))
    nodes = [call.results[0] for call in needed & (stored | codes)]
    return sum(math.prod(known(node.shape)) * node.dtype.itemsize for node in nodes)
