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
from stridewise.core.dims import symbol
from stridewise.core.dtypes import FLOAT64, is_float
from stridewise.core.messages import quoted
from stridewise.core.node import Value
from stridewise.core.op import as_tuple
from stridewise.core.spec import Spec
from stridewise.core.values import to_host
from stridewise.ir.function import Step, evaluate
from stridewise.ir.sizes import Substitution, symbol_name
from stridewise.ir.tracing import trace
from stridewise.ops.array.casts import cast
from stridewise.ops.backprop import backpropagate
from stridewise.ops.nn.dropout import DropoutMask
from stridewise.ops.nn.normalization import BatchNorm
from stridewise.train.batches import Batch
from stridewise.train.ranks import Ranks
from stridewise.train.shared_statistics import statistics_counts, whole_batch_norm
from stridewise.train.totals import batch_totals


class Outcome(NamedTuple):
    figures: Array  # The loss, then each metric, in float64 on the batch's device.
    gradients: dict[GraphNode, Array]
    states: dict[GraphNode, Array]  # What the graph's updates would assign.


class Objective:
    """Gradients are traced apart from the graph, so that training adds nothing to it."""

    def __init__(
        self, graph: GraphBuilder, loss: GraphNode, metrics: Sequence[GraphNode], ranks: Ranks, sync_batch_norm: bool
    ) -> None:
        if not is_float(loss.dtype):
            raise TypeError(f"fit: the loss {loss!r} is not a float, so it has no gradient")
        self.graph, self.figures, self.ranks = graph, [loss, *metrics], ranks
        # Whether the loss sums over the batch or averages. It is None until known, and only matters between ranks.
        self._is_sum: bool | None = None if ranks.size > 1 else False
        self._syncs = sync_batch_norm and ranks.size > 1
        self._reset()

    def on_training_batch(self, batch: Batch) -> Outcome:
        self._follow_graph()
        if self._is_sum is None:
            self._check_same_examples(batch)
            self._is_sum = self.ranks.from_first(lambda: self._find_whether_sum(batch))
        part, share = self._own_part(batch)
        figures, own_gradients, states = self._run(part, batch, share if self._syncs else None)
        gradients = self.ranks.summed(list(own_gradients.values()), 1 if self._syncs else self._loss_weight(share))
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

    def _run(
        self, part: Batch, whole: Batch, share: float | None = None
    ) -> tuple[list[Array], dict[GraphNode, Array], dict[GraphNode, Array]]:
        """The figures, the gradients and the new states in training mode. Nothing is assigned.

        With a `share`, batch norm spans the ranks. Their gradients then mix on the way, so each is weighted first.
        """
        feeds = self._feeds(part, whole, True)
        if (key := (tuple(feeds), share is not None)) not in self._steps:
            self._steps[key] = self._training_step(*key)
        computation, trained = self._steps[key]
        arrays = list(feeds.values())
        if share is not None:
            # One element for each example of the whole batch, so that the step knows that size.
            shares = np.full((2, whole.size), [[share], [self._loss_weight(share)]])
            arrays.insert(0, np.asarray(shares, like=arrays[0]))
        results = iter(self._runner(computation, arrays))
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
        self._steps: dict[tuple[tuple[GraphNode, ...], bool], tuple[Computation, list[GraphNode]]] = {}

    def _training_step(self, fed: Sequence[GraphNode], syncs: bool) -> tuple[Computation, list[GraphNode]]:
        """What gives the figures, the new states and the gradients, and the variables that have one."""
        wanted = [*self.figures, *(update.value for update in self._updates)]
        forward, leaves, _ = lower(wanted, fed, training=True, for_gradient=True)
        trained: list[GraphNode] = []
        specs, whole = [forward.specs[slot] for slot in forward.inputs], symbol("the whole batch")
        shares: list[Value] = []  # This rank's fraction of the examples, and the weight of its loss.
        counts = statistics_counts(forward, forward.outputs[len(self.figures) :]) if syncs else ()
        of_whole = Substitution({name: whole for node in fed if node.ndim and (name := symbol_name(node.shape[0]))})

        def apply(step: Step, operands: list[Value]) -> Value:
            if self.ranks.rank and isinstance(step.op, DropoutMask):
                operands.append(np.asarray(self.ranks.rank))
            if syncs and isinstance(step.op, BatchNorm):
                results = whole_batch_norm(step.op, self.ranks, shares[0], *operands)
            else:
                results = as_tuple(
                    (of_whole(step.op) if syncs and step in counts else step.op).for_gradient()(*operands)
                )
            return tuple(result.named(forward.names[slot]) for slot, result in zip(step.outputs, results, strict=False))

        def with_gradients(*inputs: Value) -> list[Value]:
            if syncs:
                shares.extend(inputs[0][:, 0])
                inputs = inputs[1:]
            outputs = evaluate(forward, inputs, apply)
            seed = np.ones_like(outputs[0])
            seed = seed * cast(shares[1], seed.dtype) if syncs else seed
            variables = {leaf: x for leaf, x in zip(leaves, inputs[len(fed) :], strict=True) if leaf.kind == "variable"}
            found = backpropagate([(outputs[0], seed)], list(variables.values()))
            gradients = {leaf: dx for leaf, dx in zip(variables, found, strict=True) if dx is not None}
            trained.extend(gradients)
            return [*outputs, *gradients.values()]

        extra = [Spec((2, whole), FLOAT64)] * syncs
        function, captured = trace(with_gradients, extra + specs, ("shares",) * syncs + forward.names)
        if not trained:
            raise ValueError(
                f"fit: the loss {quoted(self.figures[0].name)} has no gradient for any variable, so there is nothing "
                "to train; make weights with graph.variable or sw.layers, or unfreeze some"
            )
        return Computation(function, [*stored_in(leaves), *captured], trains=True), trained
