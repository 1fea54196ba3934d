"""The loop of `Graph.fit`."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.builder.nodes import GraphNode
from stridewise.core.backend import HOST, Array, device_of
from stridewise.core.messages import quoted
from stridewise.core.values import to_host
from stridewise.storage.files import FilePath
from stridewise.train.batches import ArrayBatches, Batch, Batches
from stridewise.train.checkpoints import Position, check_resumable, read_checkpoint, stored_nodes, write_checkpoint
from stridewise.train.history import VALIDATION_PREFIX, History
from stridewise.train.objective import Objective
from stridewise.train.optimizer import Optimizer
from stridewise.train.plan import show_trained, warn_of_tables
from stridewise.train.ranks import Ranks

_TAME = "Lower the learning rate, set clip_norm on the optimiser, or look for NaN in the data"
_FREEZE = "It holds an infinity, which weight decay turns into NaN; if it is a mask, freeze() it"


class Callback:
    """The base class of callbacks for `Graph.fit`. Override the methods that you need.

    Each method receives the `Training` in progress. With MPI, it is called on every rank.
    """

    def on_start(self, training: "Training") -> None:
        """Before the first step, and after any checkpoint has been restored."""

    def on_step(self, training: "Training") -> None:
        """After the variables have changed."""

    def on_epoch(self, training: "Training") -> None:
        """After an epoch and its validation have entered the history."""

    def on_end(self, training: "Training") -> None:
        """After the last epoch or a `stop`, but not after an error."""


class Training:
    """A `fit` in progress, as callbacks see it.

    They may read `graph`, `optimizer`, `history`, `epoch`, `step`, `loss` and `rank`, and call `stop` and
    `save`. Arrays that they put in the dict `kept` go into checkpoints, and are there again on resuming.
    """

    def __init__(
        self,
        graph: GraphBuilder,
        figures: Mapping[str, GraphNode],
        optimizer: Optimizer,
        ranks: Ranks,
        start: Position,
        sync_batch_norm: bool = False,
    ) -> None:
        loss, *metrics = figures.values()
        self.graph, self.optimizer, self.rank = graph, optimizer, ranks.rank
        self.history = History()
        self.kept: dict[str, Array] = {}
        self.loss = math.nan  # Of the latest batch.
        self.position = start
        self._names, self._ranks = list(figures), ranks
        self._objective = Objective(graph, loss, metrics, ranks, sync_batch_norm)
        self._stopping, self._has_begun, self._announces = False, False, False

    @property
    def epoch(self) -> int:
        """The number of epochs that have ended."""
        return self.position.epoch

    @property
    def step(self) -> int:
        """The number of batches trained on."""
        return self.position.step

    def stop(self) -> None:
        """End training before the next step."""
        self._stopping = True

    def save(self, path: FilePath) -> None:
        """Write a checkpoint, which `fit(resume=path)` goes on from and `sw.load` reads. Only rank 0 writes."""
        if self.rank == 0:
            write_checkpoint(path, self.graph, self.optimizer, self.position, self.history, self.kept)

    def resume(self, path: FilePath) -> None:
        snapshot = self._ranks.from_first(lambda: read_checkpoint(path))
        check_resumable(snapshot, self.graph, self.optimizer, self.position.layout)
        self._assign(snapshot.values)
        self.optimizer.state, self.history, self.kept = snapshot.state, snapshot.history, snapshot.kept
        self.position = replace(snapshot.position, layout=self.position.layout)

    def run(
        self, data: Batches, validation: Batches | None, epochs: int, callbacks: Sequence[Callback], progress: bool
    ) -> None:
        from tqdm.auto import tqdm

        def notify(event: str) -> None:
            for callback in callbacks:
                getattr(callback, event)(self)

        for batches, mode in ((data, True), (validation, False)):
            if isinstance(batches, ArrayBatches):
                self._objective.check_feeds(next(batches.epoch(0, None)), mode)
        self._follow_first_rank(stored_nodes(self.graph))
        notify("on_start")
        self._announces = progress
        at = self.position
        total = None if data.count is None else at.step + max((epochs - at.epoch) * data.count - at.batch, 0)
        # A log file needs fewer redraws than a terminal.
        pause = 0.1 if sys.stderr and sys.stderr.isatty() else 2.0
        with tqdm(
            total=total, initial=at.step, unit="batch", mininterval=pause, disable=not progress or self.rank > 0
        ) as bar:
            while at.epoch < epochs and not self._agree_to_stop():
                bar.set_description_str(f"epoch {at.epoch + 1}/{epochs}", refresh=False)
                for batch in self._in_step(data.epoch(at.epoch, at.seed, at.batch), stoppable=True):
                    self._train_on(batch)
                    bar.set_postfix_str(self._status(), refresh=False)
                    bar.update()
                    notify("on_step")
                if self._stopping:
                    break
                self._end_epoch(validation)
                bar.set_postfix_str(self._status(), refresh=False)
                notify("on_epoch")
        self._follow_first_rank(update.state.name for update in self.graph.updates)
        self._fill_gaps(self.history)
        notify("on_end")
        self._ranks.gathered(None)  # No rank returns before rank 0 has written its files.

    def _train_on(self, batch: Batch) -> None:
        outcome, gradients, states = self._objective.on_training_batch(batch)
        if not self._has_begun and self.rank == 0:
            self._has_begun = True
            warn_of_tables(self.graph, list(gradients))
            if self._announces:
                show_trained(self._objective.figures[0], list(gradients))
        # Parameters follow their gradients to the device that the batch is on.
        params = {node.name: np.asarray(node.value, like=gradient) for node, gradient in gradients.items()}
        with np.errstate(all="ignore"):
            params, state = self.optimizer.propose(params, {node.name: dx for node, dx in gradients.items()})
        changes = dict(zip(gradients, params.values(), strict=True)) | states
        # A GPU is waited for only here, once the whole step is queued, and sends back a few numbers.
        report = np.concatenate([outcome, np.stack([*map(_is_spoilt, changes, changes.values())])]).tolist()
        figures = report[: len(outcome)]
        if not math.isfinite(figures[0]):
            raise self._diverged(f"the loss became {_spelled(figures[0])}", _TAME)
        for node, is_spoilt in zip(changes, report[len(outcome) :], strict=True):
            if is_spoilt:
                fix = _FREEZE if node.kind == "variable" and np.isinf(node.value).any() else _TAME
                raise self._diverged(
                    f"the loss is finite, but {quoted(node.name)} would have become NaN or infinite", fix
                )

        def commit() -> None:
            for node, value in changes.items():
                node.take_over(value)
            self.optimizer.state = state

        _uninterrupted(commit)
        at, self.loss = self.position, figures[0]
        at.step, at.batch, at.examples = at.step + 1, at.batch + 1, at.examples + batch.size
        for name, figure in zip(self._names, figures, strict=True):
            at.totals[name] = at.totals.get(name, 0.0) + figure * batch.size

    def _end_epoch(self, validation: Batches | None) -> None:
        at = self.position
        if not at.examples:
            raise ValueError(f"fit: the data gave no examples in epoch {at.epoch + 1}; it must be able to start again")
        figures = {name: total / at.examples for name, total in at.totals.items()}
        self._follow_first_rank(update.state.name for update in self.graph.updates)
        if validation is not None:
            totals, examples = np.zeros(len(self._names)), 0
            for batch in self._in_step(validation.epoch(at.epoch, None), stoppable=False):
                totals += np.multiply(self._objective.on_validation_batch(batch), batch.size)
                examples += batch.size
            if not examples:
                raise ValueError(f"fit: validation gave no examples in epoch {at.epoch + 1}")
            figures |= {VALIDATION_PREFIX + n: float(t / examples) for n, t in zip(self._names, totals, strict=True)}
        self._fill_gaps([*self.history, *figures])
        for name, figure in figures.items():
            self.history[name].append(figure)
        at.epoch, at.batch, at.examples, at.totals = at.epoch + 1, 0, 0, {}

    def _fill_gaps(self, names: Iterable[str]) -> None:
        """Keep each figure to its epochs. A resumed run may track others than the first did, and callbacks add some."""
        for name in names:
            values = self.history.setdefault(name, [])
            values += [math.nan] * (self.epoch - len(values))

    def _in_step(self, batches: Iterator[Batch], stoppable: bool) -> Iterator[Batch]:
        """The batches, for as long as all ranks have one of the same size and none wants to stop."""
        while not (stoppable and self._agree_to_stop()):
            batch = next(batches, None)
            if len(set(sizes := self._ranks.gathered(0 if batch is None else batch.size))) > 1:
                raise ValueError(f"fit: the ranks' next batches have {sizes} examples; give every rank the same data")
            if batch is None:
                return
            yield batch

    def _agree_to_stop(self) -> bool:
        self._stopping = any(self._ranks.gathered(self._stopping))
        return self._stopping

    def _follow_first_rank(self, names: Iterable[str]) -> None:
        if self._ranks.size > 1:
            self._assign(self._ranks.from_first(lambda: {name: to_host(self.graph[name].value) for name in names}))

    def _assign(self, values: Mapping[str, Array]) -> None:
        def assign() -> None:
            for name, value in values.items():
                self.graph[name].value = np.asarray(value, like=self.graph[name].value)

        _uninterrupted(assign)

    def _status(self) -> str:
        at = self.position
        running = {name: total / at.examples for name, total in at.totals.items()}
        latest = {name: values[-1] for name, values in self.history.items() if values}
        return ", ".join(f"{name}={value:.4g}" for name, value in (latest | running).items())

    def _diverged(self, what: str, fix: str) -> FloatingPointError:
        return FloatingPointError(
            f"fit: {what} in epoch {self.epoch + 1}, batch {self.position.batch + 1}; the variables are as they were "
            f"before that batch. {fix}"
        )


def _is_spoilt(node: GraphNode, value: Array) -> Array:
    """Whether `value` would change an element of `node` to NaN or an infinity. A mask's may stay infinite."""
    finite = np.isfinite(value)
    if device_of(value) == HOST and finite.all():
        return np.False_
    old = np.asarray(node.value, like=value)
    return ((value != old) > (finite | np.isnan(old))).any()


def _uninterrupted(action: Callable[[], Any]) -> None:
    """Finish `action`, which must be safe to repeat, even if Ctrl-C arrives in the middle."""
    try:
        action()
    except KeyboardInterrupt:
        action()
        raise


def _spelled(number: float) -> str:
    return "NaN" if math.isnan(number) else "infinite"
