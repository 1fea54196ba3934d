"""The public graph, which adds training and storage to building and running."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stridewise.builder.graph_builder import GraphBuilder, NodeOrName, Nodes
from stridewise.builder.nodes import GraphNode
from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.messages import quoted
from stridewise.storage.files import FilePath
from stridewise.storage.graphs import describe, load_graph, rebuild, save_graph
from stridewise.train.batches import Data, batches_of
from stridewise.train.callbacks import as_callbacks
from stridewise.train.checkpoints import Position
from stridewise.train.checks import seed_number
from stridewise.train.history import VALIDATION_PREFIX, History
from stridewise.train.optimizer import Optimizer
from stridewise.train.ranks import ranks_of
from stridewise.train.training import Callback, Training


class Graph(GraphBuilder):
    """Named nodes that can be run, differentiated, trained and saved."""

    def fit(
        self,
        loss: NodeOrName,
        data: Data,
        *,
        optimizer: Optimizer,
        epochs: int = 1,
        batch_size: int | None = None,
        validation: Data | None = None,
        metrics: Nodes | Mapping[str, NodeOrName] | None = (),
        shuffle: bool = True,
        seed: int | None = 0,
        drop_last: bool = False,
        callbacks: Iterable[Callback | Callable[[Training], Any]] = (),
        resume: FilePath | None = None,
        comm: Any = None,
        progress: bool = True,
    ) -> History:
        """Train the variables that `loss` depends on, and return the figures of each epoch.

        `data` and `validation` are dicts of arrays with one row per example, which are cut into batches
        of `batch_size` (32 by default); or iterables of such dicts, each a batch; or functions from the
        epoch's number to such iterables. `metrics` are nodes whose means the history tracks.

        `resume` is a checkpoint to go on from, until `epochs` have ended in all. With `comm`, an mpi4py
        communicator, every rank passes the same data and computes its part of each batch.
        """
        ranks = ranks_of(comm)
        with ranks.working():
            if not isinstance(optimizer, Optimizer):
                raise TypeError(f"fit: optimizer must be one such as sw.optim.Adam(1e-3), but got {quoted(optimizer)}")
            epochs = arguments.integer("fit", "epochs", epochs, least=0)
            size = None if batch_size is None else arguments.integer("fit", "batch_size", batch_size)
            batches = batches_of(self, "data", data, epochs, size, drop_last)
            held_out = (
                None if validation is None else batches_of(self, "validation", validation, epochs, size, drop_last)
            )
            order = ranks.from_first(
                lambda: int.from_bytes(os.urandom(6)) if seed is None else seed_number("fit", seed)
            )
            start = Position(order if arguments.flag("fit", "shuffle", shuffle) else None, batches.layout)
            training = Training(self, self._figures(loss, () if metrics is None else metrics), optimizer, ranks, start)
            listeners = as_callbacks(callbacks)
            if resume is not None:
                training.resume(resume)
            training.run(batches, held_out, epochs, listeners, progress)
        return training.history

    def _figures(self, loss: NodeOrName, metrics: Nodes | Mapping[str, NodeOrName]) -> dict[str, GraphNode]:
        """What the history tracks, by key."""
        losses = self.find(loss, "fit")
        if len(losses) != 1:
            raise ValueError(f"fit: got {len(losses)} losses, but trains on one; add them into one node")
        nodes = self.find(metrics.values() if isinstance(metrics, Mapping) else metrics, "fit")
        keys = list(metrics) if isinstance(metrics, Mapping) else [node.name for node in nodes]
        for key in keys:
            if not isinstance(key, str) or key == "loss" or key.startswith(VALIDATION_PREFIX):
                raise ValueError(
                    f"fit: the history cannot track a metric as {quoted(key)}; pass metrics={{'name': node}}"
                )
        return {"loss": losses[0], **dict(zip(keys, nodes, strict=True))}

    def save(self, path: FilePath) -> None:
        """Write the structure and the arrays to one safetensors file. A failed write leaves the old file whole."""
        save_graph(self, path)

    def copy(self) -> "Graph":
        """An independent graph with the same names, structure and values."""
        return copy.copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # For `copy` and `multiprocessing`, which would otherwise recurse along every chain of nodes.
        tensors: dict[str, Array] = {}  # Stored arrays never change, so copies can share them.
        return _rebuilt, (describe(self, tensors), tensors)


def _rebuilt(structure: dict[str, Any], tensors: dict[str, Array]) -> Graph:
    graph = Graph()
    rebuild(graph, structure, tensors)
    return graph


def load(path: FilePath) -> Graph:
    """The graph in a file from `Graph.save` or in a checkpoint. Loading runs no code from the file."""
    graph = Graph()
    load_graph(graph, path)
    return graph
