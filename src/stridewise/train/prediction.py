"""Running a graph over a data set, a batch at a time."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.builder.nodes import GraphNode
from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.messages import quoted
from stridewise.train.batches import Batch, Batches


def predict(graph: GraphBuilder, nodes: Sequence[GraphNode], batches: Batches, progress: bool) -> dict[str, Array]:
    parts: dict[GraphNode, list[Array]] = {node: [] for node in nodes}
    for batch in with_progress("predict", batches, progress):
        for (node, earlier), value in zip(parts.items(), graph.runner(list(parts), batch.feeds(), False), strict=True):
            if value.shape[:1] != (batch.size,):
                raise ValueError(
                    f"predict: {quoted(node.name)} has shape {value.shape} for a batch of {batch.size}, but needs one "
                    "row per example; leave it out of outputs, average it with evaluate, or call run for each batch"
                )
            if earlier and value.shape[1:] != earlier[0].shape[1:]:
                raise ValueError(
                    f"predict: {quoted(node.name)} has shape {earlier[0].shape} in one batch and {value.shape} in "
                    "another, so they cannot be joined; pad the data to one size, or call run for each batch"
                )
            earlier.append(value)
    return {node.name: np.concatenate(values) for node, values in parts.items()}


def evaluate(
    graph: GraphBuilder, figures: Mapping[str, GraphNode], batches: Batches, progress: bool
) -> dict[str, float]:
    totals, examples = np.zeros(len(figures)), 0
    for batch in with_progress("evaluate", batches, progress):
        loss, *metrics = (x.astype(np.float64) for x in graph.runner(list(figures.values()), batch.feeds(), False))
        totals += np.multiply([float(loss.sum()), *(float(metric.mean()) for metric in metrics)], batch.size)
        examples += batch.size
    return dict(zip(figures, (totals / examples).tolist(), strict=True))


def with_progress(op: str, batches: Batches, progress: bool) -> Iterator[Batch]:
    """One pass over the batches in their order, under a progress bar."""
    from tqdm.auto import tqdm

    shows, is_empty = arguments.flag(op, "progress", progress), True
    for batch in tqdm(batches.epoch(0, None), op, batches.count, unit="batch", disable=not shows):
        is_empty = False
        yield batch
    if is_empty:
        raise ValueError(f"{op}: data holds no examples")
