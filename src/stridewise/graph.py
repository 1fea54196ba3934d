"""The public graph, which adds training and storage to building and running."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import stridewise.ops.control.checks
import stridewise.transforms.control  # noqa: F401 - A file may hold the ops of both.
from stridewise.builder.graph_builder import GraphBuilder, NodeOrName, Nodes
from stridewise.builder.nodes import GraphNode
from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.messages import quoted
from stridewise.storage.files import FilePath
from stridewise.storage.graphs import describe, load_graph, rebuild, save_graph
from stridewise.train import prediction
from stridewise.train.batches import Data, Inputs, Reader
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
        inputs: Inputs = None,
        sync_batch_norm: bool = False,
    ) -> History:
        """Train the variables that `loss` depends on, and return the `History` of the loss and metrics by epoch.

        `data` and `validation` are dicts from placeholders' names to arrays with one row per example, which are cut
        into batches of `batch_size` (32 by default). Zarr and HDF5 arrays are read a batch at a time. They may also
        be iterables of ready batches, or functions from the epoch's number to such iterables. A batch is a dict or,
        as from a PyTorch `DataLoader`, a tuple with an array for each of `inputs`, which defaults to all
        placeholders in order.

        `metrics` are nodes whose means the history tracks. `resume` is the path of a checkpoint to continue from;
        `epochs` then includes the epochs already done.

        `comm` is an mpi4py communicator. Every rank passes the same data and computes its part of each batch. With
        `sync_batch_norm`, batch norm then uses the statistics of the whole batch.
        """
        ranks = ranks_of(comm)
        with ranks.working():
            if not isinstance(optimizer, Optimizer):
                raise TypeError(f"fit: optimizer must be one such as sw.optim.Adam(1e-3), but got {quoted(optimizer)}")
            epochs = arguments.integer("fit", "epochs", epochs, least=0)
            reader = Reader("fit", self, inputs, batch_size, drop_last)
            batches = reader.batches("data", data, epochs)
            held_out = None if validation is None else reader.batches("validation", validation, epochs)
            order = ranks.from_first(
                lambda: int.from_bytes(os.urandom(6)) if seed is None else seed_number("fit", seed)
            )
            start = Position(order if arguments.flag("fit", "shuffle", shuffle) else None, batches.layout)
            optimizer.check_groups(self.variables | self.constants)
            syncs = arguments.flag("fit", "sync_batch_norm", sync_batch_norm)
            training = Training(self, self._figures("fit", loss, metrics), optimizer, ranks, start, syncs)
            listeners = as_callbacks(callbacks)
            if resume is not None:
                training.resume(resume)
            training.run(batches, held_out, epochs, listeners, progress)
        return training.history

    def predict(
        self,
        data: Data,
        outputs: Nodes | None = None,
        *,
        batch_size: int | None = None,
        inputs: Inputs = None,
        progress: bool = True,
    ) -> dict[str, Array]:
        """Compute `outputs` for every example of `data`, in batches and in inference mode.

        `data` is as for `fit`. The result is a dict from names to arrays with one row for each example.
        """
        nodes = self.default_outputs() if outputs is None else self.find(outputs, "predict")
        batches = Reader("predict", self, inputs, batch_size, needed_by=nodes).batches("data", data)
        return prediction.predict(self, nodes, batches, progress)

    def evaluate(
        self,
        loss: NodeOrName,
        data: Data,
        *,
        metrics: Nodes | Mapping[str, NodeOrName] | None = (),
        batch_size: int | None = None,
        inputs: Inputs = None,
        progress: bool = True,
    ) -> dict[str, float]:
        """The loss and each metric over `data` in inference mode, as `fit` computes them for its validation."""
        figures = self._figures("evaluate", loss, metrics)
        batches = Reader("evaluate", self, inputs, batch_size).batches("data", data)
        return prediction.evaluate(self, figures, batches, progress)

    def _figures(
        self, op: str, loss: NodeOrName, metrics: Nodes | Mapping[str, NodeOrName] | None
    ) -> dict[str, GraphNode]:
        """What the history tracks, by key."""
        losses, metrics = self.find(loss, op), () if metrics is None else metrics
        if len(losses) != 1:
            raise ValueError(f"{op}: got {len(losses)} losses, but takes one; add them into one node")
        nodes = self.find(metrics.values() if isinstance(metrics, Mapping) else metrics, op)
        keys = list(metrics) if isinstance(metrics, Mapping) else [node.name for node in nodes]
        for key in keys:
            if not isinstance(key, str) or key == "loss" or key.startswith(VALIDATION_PREFIX):
                raise ValueError(
                    f"{op}: the history cannot track a metric as {quoted(key)}; pass metrics={{'name': node}}"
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
