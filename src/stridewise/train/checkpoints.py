"""A graph's file with what `fit` needs to go on from the same step."""

import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.builder.nodes import GraphNode
from stridewise.core.backend import Array
from stridewise.core.messages import listing, quoted
from stridewise.core.values import as_array, spec_of
from stridewise.storage.files import FilePath
from stridewise.storage.graphs import Attachment, checking, load_graph, save_graph
from stridewise.train.history import History
from stridewise.train.optimizer import Memory, Optimizer, State


@dataclass
class Position:
    """How far a `fit` has come. This is also the shuffle's state: an order follows from the seed and the epoch."""

    seed: int | None  # None if the data is not shuffled.
    layout: list[int] | None
    epoch: int = 0  # Epochs ended.
    step: int = 0  # Batches trained on, in all,
    batch: int = 0  # and in this epoch.
    examples: int = 0  # Examples trained on in this epoch,
    totals: dict[str, float] = field(default_factory=dict)  # and the figures summed over them.


class Snapshot(NamedTuple):
    """The contents of a checkpoint, without the graph's structure."""

    values: dict[str, Array]
    optimizer: str
    state: State
    position: Position
    history: History
    kept: dict[str, Array]


def stored_nodes(graph: GraphBuilder) -> dict[str, GraphNode]:
    """The nodes whose arrays make up the model. Numbers written in expressions are part of the structure."""
    nodes = graph.nodes.items()
    return {name: node for name, node in nodes if node.cell is not None and (node.is_named or node.kind != "constant")}


def write_checkpoint(
    path: FilePath,
    graph: GraphBuilder,
    optimizer: Optimizer,
    position: Position,
    history: History,
    kept: dict[str, Array],
) -> None:
    memories = optimizer.state.memories
    arrays = {f"kept/{name}": as_array("checkpoint", f"kept[{quoted(name)}]", array) for name, array in kept.items()}
    for param, memory in memories.items():
        arrays |= {f"optimizer/{param}/{slot}": array for slot, array in memory.slots.items()}
    facts = {
        "optimizer": optimizer.name,
        "optimizer_steps": optimizer.state.steps,
        "parameters": {param: {"steps": steps, "slots": list(slots)} for param, (steps, slots) in memories.items()},
        # As text, since a figure may be NaN, which JSON lacks.
        "position": vars(position) | {"totals": {name: repr(total) for name, total in position.totals.items()}},
        "history": {name: [repr(float(value)) for value in values] for name, values in history.items()},
    }
    save_graph(graph, path, Attachment(facts, arrays))


def read_checkpoint(path: FilePath) -> Snapshot:
    saved = GraphBuilder()
    if (attachment := load_graph(saved, path)) is None:
        raise ValueError(
            f"fit: {os.fspath(path)} holds a graph but no optimiser state, so training cannot resume from it; "
            "write checkpoints with sw.callbacks.Checkpoint, or load this file with sw.load and fit anew"
        )
    facts, arrays = attachment
    with checking(path):
        memories = {
            param: Memory(
                _count(entry["steps"]), {slot: arrays[f"optimizer/{param}/{slot}"] for slot in entry["slots"]}
            )
            for param, entry in facts["parameters"].items()
        }
        at = facts["position"]
        counts = {name: _count(at[name]) for name in ("epoch", "step", "batch", "examples")}
        totals = {name: float(total) for name, total in at["totals"].items()}
        return Snapshot(
            {name: node.value for name, node in stored_nodes(saved).items()},
            facts["optimizer"],
            State(_count(facts["optimizer_steps"]), memories),
            Position(None if at["seed"] is None else _count(at["seed"]), at["layout"], **counts, totals=totals),
            History({name: list(map(float, values)) for name, values in facts["history"].items()}),
            {name.removeprefix("kept/"): array for name, array in arrays.items() if name.startswith("kept/")},
        )


def check_resumable(snapshot: Snapshot, graph: GraphBuilder, optimizer: Optimizer, layout: list[int] | None) -> None:
    nodes = stored_nodes(graph)
    fix = "build the same model, or take the graph from the checkpoint with sw.load"
    if missing := [name for name, node in nodes.items() if node.kind != "constant" and name not in snapshot.values]:
        raise ValueError(f"fit: the checkpoint has no value for {listing(missing)}; {fix}")
    if extra := [name for name in snapshot.values if name not in nodes]:
        raise ValueError(f"fit: the checkpoint has values for {listing(extra)}, which the graph lacks; {fix}")
    for name, value in snapshot.values.items():
        if spec_of(value) != nodes[name].spec:
            raise ValueError(f"fit: the checkpoint holds {value.dtype} {value.shape} for {nodes[name]!r}; {fix}")
    if snapshot.optimizer != optimizer.name:
        raise ValueError(
            f"fit: the checkpoint holds the state of {snapshot.optimizer}, but the optimiser is {optimizer.name}; "
            "pass the same kind, or load the file with sw.load and fit anew"
        )
    if snapshot.position.batch and snapshot.position.layout != layout:
        raise ValueError(
            f"fit: the checkpoint is from the middle of an epoch whose [examples, batch size, batches] were "
            f"{snapshot.position.layout}, but now they are {layout}; pass the same data and batch_size"
        )


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{quoted(value)} is not a count")
    return value
