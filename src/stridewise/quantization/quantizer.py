"""`quantize`: a copy of a graph whose layers read codes."""

import numpy as np

from stridewise.builder.graph_builder import Nodes
from stridewise.builder.nodes import GraphNode
from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dtypes import FLOAT32
from stridewise.core.messages import quoted
from stridewise.core.node import Value
from stridewise.core.recorder import Call
from stridewise.core.values import to_host
from stridewise.graph import Graph
from stridewise.ops.array.casts import cast
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.quantized.codes import DynamicQuantize, Quantize, StraightThrough, dequantized, only_picks
from stridewise.ops.quantized.products import IntegerMatMul
from stridewise.quantization.calibration import Calibration, calibrate, feeds_of, usable_scale
from stridewise.quantization.selection import Selection, channel_axis, select
from stridewise.train.batches import Data, Inputs


def quantize(
    graph: Graph,
    data: Data,
    *,
    keep_float: Nodes = (),
    dynamic: bool | None = None,
    batch_size: int | None = None,
    inputs: Inputs = None,
    progress: bool = True,
) -> Graph:
    """A copy of `graph` whose convolutions and matrix products run in 8 bits. Every node keeps its name.

    `data`, as `fit` takes it, sets the range of each layer's input. Weights get a scale for each channel.
    `keep_float` names layers, or their weights, to leave alone. With `dynamic`, a matrix product finds its input's
    range in each run; by default those on sequences do.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"quantize: takes a graph and then data, but the first argument is a {type(graph).__name__}")
    names = [node.name for node in graph.find(keep_float, "quantize")]
    result = graph.copy()
    varies = None if dynamic is None else arguments.flag("quantize", "dynamic", dynamic)
    selection = select(result, set(result.find(names, "quantize")), varies)
    if not (selection.static or selection.dynamic or selection.tables):
        raise ValueError("quantize: the outputs need no convolution or matrix product with stored float32 weights")
    batches = feeds_of("quantize", graph, data, inputs, batch_size, progress)
    _Rewriter(result, selection, calibrate(result, selection.values, selection.static, batches)).rewrite()
    return result


class _Rewriter:
    def __init__(self, graph: Graph, selection: Selection, calibration: Calibration) -> None:
        self.graph, (self.grids, self.means) = graph, calibration
        self.static, self.dynamic, self.tables = set(selection.static), set(selection.dynamic), set(selection.tables)
        weights = [*(call.inputs[1] for call in (*selection.static, *selection.dynamic)), *selection.tables]
        self.weights = graph.run({}, weights, training=False)
        self.rounded: dict[GraphNode, Value] = {}  # What readers take in place of each.
        self.varying: dict[GraphNode, tuple[Value, ...]] = {}

    def rewrite(self) -> None:
        """Each call moves to the end of the graph in turn, after the nodes that it now reads."""
        calls, self.graph.calls[:] = self.graph.calls[:], []
        for call in calls:
            op, inputs = call.op, [self.rounded.get(node, node) for node in call.inputs]
            if op and only_picks(op) and len(inputs) == 1 and self.grids.keys() >= {*call.inputs, *call.results}:
                self.grids[call.results[0]] = self.grids[call.inputs[0]]  # Picking codes needs no second rounding.
            if call in self.static:
                inputs[1] = dequantized(*self._weight_codes(call.inputs[1], channel_axis(call)))
                if call in self.means:
                    inputs[2:] = [self._corrected_bias(call)]
            elif call in self.dynamic:
                op, inputs = StraightThrough(), self._dynamic_product(call, inputs[0])
            self.graph.calls.append(call.remade(op, inputs))
            for node in call.results:
                if node in self.tables:
                    self.rounded[node] = dequantized(*self._weight_codes(node, *range(node.ndim - 1)))
                elif node in self.grids:
                    self.rounded[node] = dequantized(*self._codes(node, *self.grids[node]))
        self.graph.forget_plans()

    def _codes(self, node: GraphNode, scale: Array, zero: Array) -> tuple[Value, Value, Value]:
        step, origin = self.graph.lift(np.asarray(scale)), self.graph.lift(np.asarray(zero))
        return Quantize()(node, step, origin), step, origin

    def _weight_codes(self, w: GraphNode, *channels: int) -> tuple[Value, Value, Value]:
        return self._codes(w, self._weight_scale(w, *channels), np.int8(0))

    def _weight_scale(self, w: GraphNode, *channels: int) -> Array:
        sizes = np.abs(to_host(self.weights[w.name]))
        if not np.isfinite(sizes).all():
            raise ValueError(f"quantize: the weights {quoted(w.name)} hold NaN or an infinity")
        return usable_scale(sizes.max(tuple(set(range(w.ndim)) - set(channels)), keepdims=True) / 127)

    def _corrected_bias(self, call: Call) -> Value:
        """Rounding a filter shifts the mean of its results, which its bias can undo (Nagel et al., 2019)."""
        w, scale = to_host(self.weights[call.inputs[1].name]), self._weight_scale(call.inputs[1], 0)
        errors = (w - np.rint(w / scale) * scale).reshape(*w.shape[:2], -1).sum(2)
        means = self.means[call].reshape(-1, 1, w.shape[1])  # By group.
        shift = (errors.reshape(len(means), -1, w.shape[1]) * means).sum(2).ravel().astype(FLOAT32)
        return call.inputs[2] + shift if call.inputs[2:] else self.graph.lift(shift)

    def _dynamic_product(self, call: Call, x: Value) -> list[Value]:
        """A float product for the gradient, and the integer one in the spelling that ONNX's runtimes know."""
        assert isinstance(call.op, MatMul)
        w = call.inputs[1]
        scales = self._weight_scale(w, channel_axis(call)).ravel()
        weights = self._codes(w.T if call.op.transpose_b else w, scales, np.int8(0))
        if x not in self.varying:
            self.varying[x] = DynamicQuantize()(x)
        codes, scale, zero = self.varying[x]
        sums = IntegerMatMul()(codes, weights[0], zero, weights[2])
        return [dequantized(codes, scale, zero) @ dequantized(*weights), cast(sums, FLOAT32) * (scale * weights[1])]
