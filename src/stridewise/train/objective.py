"""A loss with its metrics and gradients, computed on batches that ranks may share."""

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.builder.lowering import lower, lower_for_feeds, stored_in
from stridewise.builder.mode import ancestors, triggered
from stridewise.builder.nodes import GraphNode
from stridewise.compiler.program import Computation
from stridewise.compiler.runner import Runner
from stridewise.core.backend import Array
from stridewise.core.dtypes import is_float
from stridewise.core.messages import quoted
from stridewise.core.node import Value
from stridewise.core.op import as_tuple
from stridewise.core.values import to_host
from stridewise.ir.function import Step, evaluate
from stridewise.ir.tracing import trace
from stridewise.ops.backprop import backpropagate
from stridewise.ops.nn.dropout import DropoutMask
from stridewise.train.batches import Batch
from stridewise.train.ranks import Ranks
from stridewise.train.totals import batch_totals


class Outcome(NamedTuple):
    figures: Array  # The loss, then each metric, in float64 on the batch's device.
    gradients: dict[GraphNode, Array]
    states: dict[GraphNode, Array]  # What the graph's updates would assign.


class Objective:
    """Gradients are traced apart from the graph, so that training adds nothing to it."""

    def __init__(self, graph: GraphBuilder, loss: GraphNode, metrics: Sequence[GraphNode], ranks: Ranks) -> None:
        if not is_float(loss.dtype):
            raise TypeError(f"fit: the loss {loss!r} is not a float, so it has no gradient")
        self.graph, self.figures, self.ranks = graph, [loss, *metrics], ranks
        # Whether the loss sums over the batch or averages. It is None until known, and only matters between ranks.
        self._is_sum: bool | None = None if ranks.size > 1 else False
        self._reset()

    def on_training_batch(self, batch: Batch) -> Outcome:
        self._follow_graph()
        if self._is_sum is None:
            self._check_same_examples(batch)
            self._is_sum = self.ranks.from_first(lambda: self._find_whether_sum(batch))
        part, share = self._own_part(batch)
        figures, own_gradients, states = self._run(part, batch)
        gradients = self.ranks.summed(list(own_gradients.values()), self._loss_weight(share))
        return Outcome(self._combined(figures, share), dict(zip(own_gradients, gradients, strict=True)), states)

    def on_validation_batch(self, batch: Batch) -> list[float]:
        self._follow_graph()
        part, share = self._own_part(batch)
        return self._combined(self.graph.runner(self.figures, self._feeds(part, batch, False), False), share).tolist()

    def check_feeds(self, batch: Batch, training: bool) -> None:
        """Refuse bad feeds before any epoch has run, and in terms of the user's own nodes."""
        lower_for_feeds(self.figures, batch.feeds(), training)

    def _check_same_examples(self, batch: Batch) -> None:
        feeds = batch.feeds()
        own = {node.name: zlib.crc32(to_host(feeds[node]).tobytes()) for node in batch.examples}
        first, *others = self.ranks.gathered(own)
        # One feed in common is enough, since each rank may add its own noise to the rest.
        if not any(all(other.get(name) == checksum for other in others) for name, checksum in first.items()):
            raise ValueError("fit: the ranks hold different examples; give each all of the data, and fit will split it")

    def _find_whether_sum(self, batch: Batch) -> bool | None:
        """Examples repeated leave a mean as it is, batch statistics included, and double a sum."""
        batches = batch, batch._replace(rows=np.tile(batch.rows, 2))
        once, twice = (float(self.graph.runner(self.figures[:1], b.feeds(), False)[0].sum()) for b in batches)
        # Dropout gives the repeats other masks.
        is_noisy = any(isinstance(call.op, DropoutMask) for call in ancestors(self.figures[:1], training=False))
        if not once:
            once, twice = (sum(float(abs(dx).sum()) for dx in self._run(b, b)[1].values()) for b in batches)
            is_noisy = True
        if not once or not math.isfinite(growth := twice / once):
            return None  # This batch moves nothing, or stops training.
        if not is_noisy and min(abs(growth - 1), abs(growth - 2)) > 0.01:
            raise ValueError(
                f"fit: the loss {quoted(self.figures[0].name)} is neither a mean nor a sum over the batch, so ranks "
                "cannot share it; make it a mean, to which penalties on the variables may be added"
            )
        return growth > math.sqrt(2)

    def _run(self, part: Batch, whole: Batch) -> tuple[list[Array], dict[GraphNode, Array], dict[GraphNode, Array]]:
        """The figures, the gradients and the new states in training mode. Nothing is assigned."""
        feeds = self._feeds(part, whole, True)
        if (fed := tuple(feeds)) not in self._steps:
            self._steps[fed] = self._training_step(fed)
        computation, trained = self._steps[fed]
        results = iter(self._runner(computation, list(feeds.values())))
        figures, states = [next(results) for _ in self.figures], {u.state: next(results) for u in self._updates}
        return figures, dict(zip(trained, results, strict=True)), states

    def _feeds(self, part: Batch, whole: Batch, training: bool) -> dict[GraphNode, Array]:
        """The part's feeds, and the whole's totals. A sum is scaled to the part, as the sums that it divides are."""
        feeds, totals = part.feeds(), self._totals[training]
        if totals:
            values = self.graph.runner(list(totals), whole.feeds(), training)
            for (node, is_sum), value in zip(totals.items(), values, strict=True):
                feeds[node] = np.asarray(value * (part.size / whole.size), node.dtype, like=value) if is_sum else value
        return feeds

    def _own_part(self, batch: Batch) -> tuple[Batch, float]:
        part = batch.part(self.ranks.share(batch.size))
        # A rank left without an example runs one that counts for nothing, to keep its state in step.
        return (part, part.size / batch.size) if part.size else (batch.part(slice(1)), 0.0)

    def _loss_weight(self, share: float) -> float:
        return 1.0 if self._is_sum and share else share

    def _combined(self, values: Sequence[Array], share: float) -> Array:
        loss, *metrics = (value.astype(np.float64) for value in values)
        weighted = [loss.sum() * self._loss_weight(share), *(metric.mean() * share for metric in metrics)]
        return self.ranks.summed([np.stack(weighted)])[0]

    def _follow_graph(self) -> None:
        if self._built_for is not self.graph.runner:
            self._reset()  # A callback has frozen a variable or assigned a constant.

    def _reset(self) -> None:
        graph, is_shared = self.graph, self.ranks.size > 1
        self._built_for, self._updates = graph.runner, triggered(graph.updates, self.figures)
        self._totals = {mode: batch_totals(graph, self.figures, mode) if is_shared else {} for mode in (True, False)}
        self._runner = Runner()
        self._steps: dict[tuple[GraphNode, ...], tuple[Computation, list[GraphNode]]] = {}

    def _training_step(self, fed: Sequence[GraphNode]) -> tuple[Computation, list[GraphNode]]:
        """What gives the figures, the new states and the gradients, and the variables that have one."""
        forward, leaves, _ = lower([*self.figures, *(update.value for update in self._updates)], fed, True)
        trained: list[GraphNode] = []

        def apply(step: Step, operands: list[Value]) -> Value:
            if self.ranks.rank and isinstance(step.op, DropoutMask):
                operands.append(np.asarray(self.ranks.rank))
            results = as_tuple(step.op.for_gradient()(*operands))
            return tuple(result.named(forward.names[slot]) for slot, result in zip(step.outputs, results, strict=False))

        def with_gradients(*inputs: Value) -> list[Value]:
            outputs = evaluate(forward, inputs, apply)
            variables = {leaf: x for leaf, x in zip(leaves, inputs[len(fed) :], strict=True) if leaf.kind == "variable"}
            found = backpropagate([(outputs[0], np.ones_like(outputs[0]))], list(variables.values()))
            gradients = {leaf: dx for leaf, dx in zip(variables, found, strict=True) if dx is not None}
            trained.extend(gradients)
            return [*outputs, *gradients.values()]

        function, captured = trace(with_gradients, [forward.specs[slot] for slot in forward.inputs], forward.names)
        if not trained:
            raise ValueError(
                f"fit: the loss {quoted(self.figures[0].name)} has no gradient for any variable, so there is nothing "
                "to train; make weights with graph.variable or sw.layers, or unfreeze some"
            )
        return Computation(function, [*stored_in(leaves), *captured], trains=True), trained
