"""Tidying the nodes that the rules have written one op at a time, so that a runtime finds its fused kernels."""

from collections import Counter
from collections.abc import Collection, Container, Sequence
from typing import Any

from stridewise.core.dims import Size
from stridewise.ir.function import needed_steps
from stridewise.onnx.exports.writer import Emitted, Subgraph, Writer


def merged(w: Writer, nodes: Sequence[Emitted], outputs: Collection[str], own: Container[str]) -> list[Emitted]:
    """`outputs` must keep their nodes. `own` are the graph's arrays, as opposed to those that rules have made."""

    def body(value: Any) -> Any:
        if type(value) is not Subgraph:
            return value
        return value._replace(nodes=merged(w, value.nodes, [y.label for y in value.outputs], own))

    nodes = [node._replace(attributes={k: body(v) for k, v in node.attributes.items()}) for node in nodes]
    return needed_steps(_with_scales_and_biases(w, _with_late_shapes(w, nodes), outputs, own), outputs)


def _with_late_shapes(w: Writer, nodes: Sequence[Emitted]) -> list[Emitted]:
    """A size is read from the last tensor that has it. A second reader of the first may keep that from being fused."""
    last: dict[Size, tuple[str, int]] = {}
    results = []
    for node in nodes:
        if node.operator == "Shape" and "start" in node.attributes:
            own = node.inputs[0], node.attributes["start"]
            source, axis = last.get(w.specs[own[0]].shape[own[1]], own)
            node = node._replace(inputs=[source], attributes={"start": axis, "end": axis + 1})
        last |= {size: (y, axis) for y in node.outputs if y in w.specs for axis, size in enumerate(w.specs[y].shape)}
        results.append(node)
    return results


def _with_scales_and_biases(
    w: Writer, nodes: Sequence[Emitted], outputs: Container[str], own: Container[str]
) -> list[Emitted]:
    """Gemm and LayerNormalization take back what in a graph are steps of their own."""
    readers = Counter(label for node in nodes for label in node.inputs)
    makers: dict[str, Emitted] = {}

    def is_ones(label: str) -> bool:
        label = makers[label].inputs[0] if label in makers and makers[label].operator == "Expand" else label
        return label in w.arrays and label not in own and bool((w.arrays[label] == 1).all())

    def extended(maker: Emitted, node: Emitted, other: str) -> list[str] | None:
        if len(maker.inputs) != 2 or not all(label in w.specs for label in (*node.inputs, *node.outputs)):
            return None
        if w.specs[maker.outputs[0]] != w.specs[node.outputs[0]]:
            return None
        x, weights = maker.inputs
        if maker.operator == "LayerNormalization" and w.specs[other] == w.specs.get(weights):
            if node.operator == "Add":
                return [x, weights, other]
            return [x, other] if is_ones(weights) else None
        # A runtime knows best when to add a matrix within the product.
        is_bias = node.operator == "Add" and w.specs[other].shape == w.specs[maker.outputs[0]].shape[1:]
        return [x, weights, other] if maker.operator == "Gemm" and is_bias else None

    for node in nodes:
        for first, other in (node.inputs, node.inputs[::-1]) if node.operator in ("Add", "Mul") else ():
            is_private = first in makers and readers[first] == 1 and first not in outputs
            if is_private and (inputs := extended(makers[first], node, other)):
                node = makers.pop(first)._replace(inputs=inputs, outputs=node.outputs)
                break
        makers[node.outputs[0]] = node
    return list(makers.values())
