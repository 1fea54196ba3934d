"""The callbacks that come with `fit`. They work from the history, so a resumed run decides as an unbroken one does."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from stridewise.core import arguments
from stridewise.core.messages import listing, quoted
from stridewise.storage.files import FilePath
from stridewise.storage.graphs import check_graph_path
from stridewise.train.checkpoints import stored_nodes
from stridewise.train.checks import bounded
from stridewise.train.history import History
from stridewise.train.training import Callback, Training

_BEST = "best/"


class EarlyStopping(Callback):
    """Stop once `patience` epochs have passed without `monitor` improving by more than `min_delta`.

    `monitor` is a key of the history: by default "val_loss" or, without validation, "loss". It should
    fall, or with `maximize` rise. `restore_best` ends training with the values of the best epoch.
    """

    def __init__(
        self,
        monitor: str | None = None,
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        maximize: bool = False,
        restore_best: bool = False,
    ) -> None:
        self.monitor = monitor
        self.patience = arguments.integer("EarlyStopping", "patience", patience, least=0)
        self.min_delta = bounded("EarlyStopping", "min_delta", min_delta)
        self.maximize = arguments.flag("EarlyStopping", "maximize", maximize)
        self.restore_best = arguments.flag("EarlyStopping", "restore_best", restore_best)

    def on_start(self, training: Training) -> None:
        # The checkpoint may have been written before this callback saw its epoch.
        if training.epoch and not training.position.batch:
            self.on_epoch(training)

    def on_epoch(self, training: Training) -> None:
        waited = _epochs_since_best("EarlyStopping", training.history, self.monitor, self.maximize, self.min_delta)
        if waited >= max(self.patience, 1):
            training.stop()
        elif waited == 0 and self.restore_best:
            training.kept |= {_BEST + name: node.value for name, node in stored_nodes(training.graph).items()}

    def on_end(self, training: Training) -> None:
        for key, value in training.kept.items():
            if self.restore_best and key.startswith(_BEST):
                training.graph[key.removeprefix(_BEST)].value = value


class Checkpoint(Callback):
    """Write a checkpoint to `path` after each epoch and, with `every_steps`, that often within them.

    With `best`, a key of the history, write one only after the epochs at which that figure is the
    lowest so far, or with `maximize` the highest.
    """

    def __init__(
        self, path: FilePath, *, every_steps: int | None = None, best: str | None = None, maximize: bool = False
    ) -> None:
        if best is not None and every_steps is not None:
            raise ValueError("Checkpoint: every_steps would overwrite the best epoch; use two, with two paths")
        self.path, self.best = path, best
        self.every_steps = None if every_steps is None else arguments.integer("Checkpoint", "every_steps", every_steps)
        self.maximize = arguments.flag("Checkpoint", "maximize", maximize)

    def on_start(self, training: Training) -> None:
        if training.rank == 0:
            check_graph_path(self.path)  # Fail now, and not after an epoch.

    def on_step(self, training: Training) -> None:
        if self.every_steps and training.step % self.every_steps == 0:
            training.save(self.path)

    def on_epoch(self, training: Training) -> None:
        if self.best is None or _epochs_since_best("Checkpoint", training.history, self.best, self.maximize) == 0:
            training.save(self.path)


class _AfterEachEpoch(Callback):
    def __init__(self, function: Callable[[Training], Any]) -> None:
        self.function = function

    def on_epoch(self, training: Training) -> None:
        self.function(training)


def as_callbacks(given: Any) -> list[Callback]:
    """A plain function is called after each epoch."""
    listed = list(given) if isinstance(given, Iterable) else [] if given is None else [given]
    for callback in listed:
        if isinstance(callback, type) or not (isinstance(callback, Callback) or callable(callback)):
            raise TypeError(
                f"fit: a callback is a function or an instance of sw.callbacks.Callback, not {quoted(callback)}"
            )
    return [callback if isinstance(callback, Callback) else _AfterEachEpoch(callback) for callback in listed]


def _epochs_since_best(op: str, history: History, monitor: str | None, maximize: bool, min_delta: float = 0) -> int:
    key = monitor or ("val_loss" if "val_loss" in history else "loss")
    if key not in history:
        raise ValueError(
            f"{op}: the history has no {quoted(key)}, only {listing(history)}; pass validation= or metrics= to fit"
        )
    best, waited = math.inf, 0
    for value in history[key]:
        score = -value if maximize else value
        best, waited = (score, 0) if score < best - min_delta else (best, waited + 1)
    return waited
