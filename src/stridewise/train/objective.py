"""A loss with its metrics and gradients, computed on batches that ranks may share."""

import math
import zlib
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.builder.lowering import lower
from stridewise.builder.mode import SELECTIONS, ancestors, live_inputs, triggered
from stridewise.builder.nodes import GraphNode
from stridewise.compiler.runner import Runner
from stridewise.core.backend import Array
from stridewise.core.dtypes import is_float
from stridewise.core.messages import quoted
from stridewise.core.op import as_tuple
from stridewise.core.values import to_host
from stridewise.ops.nn.dropout import DropoutMask
from stridewise.train.batches import Batch
from stridewise.train.ranks import Ranks
from stridewise.train.totals import batch_totals
from stridewise.transforms.backprop import backpropagate


class Outcome(NamedTuple):
    figures: Array  # The loss, then each metric, in float64 on the batch's device.
    gradients: dict[GraphNode, Array]
    states: dict[GraphNode, Array]  # What the graph's updates would assign.


class Objective:
    """Gradients are built in a private copy of the graph, so that training adds nothing to the user's."""

    def __init__(self, graph: GraphBuilder, loss: GraphNode, metrics: Sequence[GraphNode], ranks: Ranks) -> None:
        if not is_float(loss.dtype):
            raise TypeError(f"fit: the loss {loss!r} is not a float, so it has no gradient")
        self.graph, self.figures, self.ranks = graph, [loss, *metrics], ranks
        # Whether the loss sums over the batch or averages. It is None until known, and only matters between ranks.
        self._is_sum: bool | None = None if ranks.size > 1 else False
        self._built_for: Runner
        self._inference: tuple[GraphBuilder, dict[GraphNode, GraphNode]] | None  # Fed the totals.
        self._build()

    def on_training_batch(self, batch: Batch) -> Outcome:
        if self._built_for is not self.graph.runner:
            self._build()  # A callback has frozen a variable or assigned a constant.
        if self._is_sum is None:
            self._check_same_examples(batch)
            self._is_sum = self.ranks.from_first(lambda: self._find_whether_sum(batch))
        part, share = self._own_part(batch)
        figures, own_gradients, states = self._run(part, batch)
        gradients = self.ranks.summed(own_gradients, self._loss_weight(share))
        return Outcome(
            self._combined(figures, share),
            dict(zip(self._trained, gradients, strict=True)),
            dict(zip(self._states, states, strict=True)),
        )

    def on_validation_batch(self, batch: Batch) -> list[float]:
        part, share = self._own_part(batch)
        if self._built_for is not self.graph.runner:
            self._build()
        if not (totals := self._totals[False]):
            return self._combined(self.graph.runner(self.figures, part.feeds(), False), share).tolist()
        if self._inference is None:
            copy = GraphBuilder()
            self._inference = copy, _copy_in_mode(self.graph, self.figures, copy, self.ranks.rank, False, totals)
        copy, twins = self._inference
        feeds = {twins[node]: array for node, array in self._feeds(part, batch, False).items()}
        return self._combined(copy.runner([twins[node] for node in self.figures], feeds, False), share).tolist()

    def check_feeds(self, batch: Batch, training: bool) -> None:
        """Refuse bad feeds before any epoch has run, and in terms of the user's own nodes."""
        lower(self.figures, {node: array.shape for node, array in batch.feeds().items()}, training)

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
            once, twice = (sum(float(abs(dx).sum()) for dx in self._run(b, b)[1]) for b in batches)
            is_noisy = True
        if not once or not math.isfinite(growth := twice / once):
            return None  # This batch moves nothing, or stops training.
        if not is_noisy and min(abs(growth - 1), abs(growth - 2)) > 0.01:
            raise ValueError(
                f"fit: the loss {quoted(self.figures[0].name)} is neither a mean nor a sum over the batch, so ranks "
                "cannot share it; make it a mean, to which penalties on the variables may be added"
            )
        return growth > math.sqrt(2)

    def _run(self, part: Batch, whole: Batch) -> tuple[list[Array], list[Array], list[Array]]:
        """The figures, the gradients and the new states in training mode. Nothing is assigned."""
        feeds = {self._twins[node]: array for node, array in self._feeds(part, whole, True).items()}
        results = iter(self._copy.runner(self._outputs, feeds, True))
        return [next(results) for _ in self.figures], [next(results) for _ in self._trained], list(results)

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

    def _build(self) -> None:
        graph, copy = self.graph, GraphBuilder()
        updates = triggered(graph.updates, self.figures)
        wanted = [*self.figures, *(update.value for update in updates)]
        is_shared = self.ranks.size > 1
        self._totals = {mode: batch_totals(graph, self.figures, mode) if is_shared else {} for mode in (True, False)}
        self._inference = None
        twins = _copy_in_mode(graph, wanted, copy, self.ranks.rank, True, self._totals[True])
        loss, variables = twins[self.figures[0]], [node for node in twins if node.kind == "variable"]
        with copy.scope("gradients"):
            found = backpropagate([(loss, np.ones_like(loss))], [twins[node] for node in variables])
        gradients = {node: copy.lift(dx) for node, dx in zip(variables, found, strict=True) if dx is not None}
        if not gradients:
            raise ValueError(
                f"fit: the loss {quoted(self.figures[0].name)} has no gradient for any variable, so there is nothing "
                "to train; make weights with graph.variable or sw.layers, or unfreeze some"
            )
        self._built_for, self._copy, self._twins = graph.runner, copy, twins
        self._trained, self._states = list(gradients), [update.state for update in updates]
        self._outputs = [*map(twins.__getitem__, self.figures), *gradients.values(), *(twins[u.value] for u in updates)]


def _copy_in_mode(
    graph: GraphBuilder,
    outputs: Sequence[GraphNode],
    copy: GraphBuilder,
    rank: int,
    training: bool,
    fed: Container[GraphNode],
) -> dict[GraphNode, GraphNode]:
    """Record in `copy` what `outputs` need in one mode, on the same stored arrays. It gives each node's twin.

    The twins of the nodes in `fed` are placeholders.
    """
    twins = {node: copy.add_leaf(node.kind, node.name, node.spec) for node in graph.placeholders.values()}
    for call in ancestors(outputs, training):
        first, inputs = call.results[0], [twins[node] for node in live_inputs(call, training)]
        if first in fed:
            twins[first] = copy.add_leaf("placeholder", first.name, first.spec)
        elif isinstance(call.op, SELECTIONS):
            twins[first] = inputs[0]
        elif call.op is not None:
            if rank and isinstance(call.op, DropoutMask):
                inputs.append(copy.lift(np.asarray(rank)))
            made = as_tuple(copy.record(call.op.for_gradient() if training else call.op, inputs))
            twins.update((node, twin.named(node.name)) for node, twin in zip(call.results, made, strict=False))
        elif first.cell is not None:
            twins[first] = copy.add_leaf(first.kind, first.name, first.spec, first.cell)
    return twins
