"""Running a graph on the user's batches, to find the range of codes that suits each value."""

from collections.abc import Iterator, Sequence

import numpy as np

from stridewise.builder.nodes import GraphNode
from stridewise.core.backend import Array
from stridewise.core.messages import quoted
from stridewise.core.values import to_host
from stridewise.graph import Graph
from stridewise.train.batches import Data, Inputs, Reader
from stridewise.train.prediction import with_progress

# A bin holds the float32 values that share their top 16 bits, so one pass serves any range.
_BINS = (np.arange(1 << 16, dtype=np.uint32) << 16 | 1 << 15).view(np.float32)

# What share of the range to keep. Calibration data is few, so the tails that it shows are not cut by much.
_SHARES = np.linspace(1, 0.6, 17)


class Histogram:
    def __init__(self) -> None:
        self.low, self.high, self._counts = 0.0, 0.0, np.zeros(len(_BINS), np.int64)

    def add(self, values: Array) -> None:
        self.low, self.high = float(values.min(initial=self.low)), float(values.max(initial=self.high))
        self._counts += np.bincount(values.ravel().view(np.uint32) >> 16, minlength=len(_BINS))

    def grid(self) -> tuple[Array, Array]:
        """The scale and the uint8 zero with the least squared error. They hold 0 exactly."""
        seen = np.flatnonzero(self._counts)
        values, counts = np.clip(_BINS[seen].astype(np.float64), self.low, self.high), self._counts[seen]
        lows, highs = (bound * _SHARES[:, None] for bound in (self.low, self.high))
        steps = (highs - lows) / 255
        errors = np.minimum(values**2, steps**2 / 12) + (values - np.clip(values, lows, highs)) ** 2
        best = np.argmin(errors @ counts)
        scale = usable_scale(steps[best, 0])
        return scale, np.uint8(np.clip(np.rint(-lows[best, 0] / scale), 0, 255))


def usable_scale(step: Array) -> Array:
    """Values that are all zero, or nearly, still need a scale that can be divided by."""
    return np.maximum(step, 2.0**-50).astype(np.float32)


def feeds_of(
    op: str, graph: Graph, data: Data, inputs: Inputs, batch_size: int | None, progress: bool
) -> Iterator[dict[str, Array]]:
    """Each batch by its placeholders' names, under a progress bar. Data that is empty or not finite is refused."""
    batches = Reader(op, graph, inputs, batch_size, needed_by=graph.default_outputs()).batches("data", data)
    for number, batch in enumerate(with_progress(op, batches, progress), 1):
        feeds = {node.name: array for node, array in batch.feeds().items()}
        for name, array in feeds.items():
            if not np.isfinite(array).all():
                raise ValueError(f"{op}: batch {number} of {quoted(name)} holds NaN or an infinity; leave those out")
        yield feeds


def calibrate(graph: Graph, nodes: Sequence[GraphNode], batches: Iterator[dict[str, Array]]) -> list[Histogram]:
    histograms = [Histogram() for _ in nodes]
    for number, feeds in enumerate(batches, 1):
        results = graph.run(feeds, nodes, training=False)
        for node, histogram in zip(nodes, histograms, strict=True):
            histogram.add(to_host(results[node.name]))
            if not np.isfinite([histogram.low, histogram.high]).all():
                raise ValueError(
                    f"quantize: node {quoted(node.name)} holds NaN or an infinity on batch {number}, so it has no "
                    "range; check the data, or name the layer that reads it in keep_float"
                )
    return histograms
