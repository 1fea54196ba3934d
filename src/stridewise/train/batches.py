"""From the data that `fit` is given to batches of feeds."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.builder.nodes import GraphNode, cast_feeds
from stridewise.core.backend import Array
from stridewise.core.dims import Dim
from stridewise.ir.sizes import bind_sizes

DEFAULT_BATCH_SIZE = 32

Feeds: TypeAlias = Mapping[Any, Any]
Data: TypeAlias = Feeds | Iterable[Feeds] | Callable[[int], Iterable[Feeds]]


class Batch(NamedTuple):
    """Some examples. Choosing them reads nothing, so a memory map is read only where `feeds` needs it."""

    examples: dict[GraphNode, Array]  # These have one row per example,
    shared: dict[GraphNode, Array]  # and these go whole into every batch.
    rows: range | Array

    @classmethod
    def of(cls, graph: GraphBuilder, feeds: Feeds) -> "Batch":
        arrays = graph.match_feeds(feeds, "fit")
        if misranked := {node: array.shape for node, array in arrays.items() if array.ndim != node.ndim}:
            bind_sizes(misranked)  # It raises the error that `run` would.
        with_axes = [node for node in arrays if node.ndim]
        unknown = [node for node in with_axes if isinstance(node.shape[0], Dim)]
        examples = {node: arrays[node] for node in unknown or with_axes}
        lengths = {node.name: len(array) for node, array in examples.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"fit: each feed needs one row per example, but their lengths differ: {lengths}")
        shared = {node: array for node, array in arrays.items() if node not in examples}
        return cls(examples, shared, range(max(lengths.values(), default=1)))

    @property
    def size(self) -> int:
        return len(self.rows)

    def part(self, rows: slice) -> "Batch":
        return self._replace(rows=self.rows[rows])

    def feeds(self) -> dict[GraphNode, Array]:
        rows = slice(self.rows.start, self.rows.stop) if isinstance(self.rows, range) else self.rows
        return cast_feeds({node: array[rows] for node, array in self.examples.items()} | self.shared)


class Batches(ABC):
    count: int | None = None  # In one epoch, where that is known.
    layout: list[int] | None = None  # The numbers that decide which examples make which batch.

    @abstractmethod
    def epoch(self, number: int, seed: int | None, skip: int = 0) -> Iterator[Batch]:
        """The batches after the first `skip`. Arrays are shuffled by `seed` and `number`, if there is a seed."""


class ArrayBatches(Batches):
    def __init__(self, graph: GraphBuilder, name: str, data: Feeds, batch_size: int | None, drop_last: bool) -> None:
        self.whole = Batch.of(graph, data)
        total = self.whole.size
        fixed = next((node for node in self.whole.examples if not isinstance(node.shape[0], Dim)), None)
        self.size = batch_size or (DEFAULT_BATCH_SIZE if fixed is None else int(fixed.shape[0]))
        # Validation leaves examples out only where the graph cannot take them.
        drop_last = drop_last and (name != "validation" or fixed is not None)
        self.count = total // self.size if drop_last else -(-total // self.size)
        self.layout = [total, self.size, self.count]
        if not self.count:
            raise ValueError(f"fit: {name} has {total} examples, which is too few for a batch of {self.size}")
        if fixed is not None and (self.size != fixed.shape[0] or (total % self.size and not drop_last)):
            raise ValueError(
                f"fit: {fixed!r} takes batches of exactly {fixed.shape[0]}, but {name} has {total} examples in "
                f"batches of {self.size}; declare its first axis as None, or match it and pass drop_last=True"
            )

    def epoch(self, number: int, seed: int | None, skip: int = 0) -> Iterator[Batch]:
        whole = self.whole
        if seed is not None:
            whole = whole._replace(rows=np.random.default_rng([seed, number]).permutation(whole.size))
        return (whole.part(slice(i * self.size, (i + 1) * self.size)) for i in range(skip, self.count or 0))


class GivenBatches(Batches):
    def __init__(self, graph: GraphBuilder, name: str, data: Any, epochs: int) -> None:
        if hasattr(data, "dtype") or isinstance(data, str) or not (isinstance(data, Iterable) or callable(data)):
            raise TypeError(
                f"fit: {name} must be a dict from placeholder names to arrays, or an iterable of such dicts, "
                f"but is a {type(data).__name__}"
            )
        if isinstance(data, Iterator) and epochs > 1:
            raise ValueError(
                f"fit: {name} is an iterator, which the first of {epochs} epochs would use up; "
                "pass a list, or a function from the epoch's number to that epoch's batches"
            )
        self.graph, self.name, self.data = graph, name, data
        self.count = len(data) if isinstance(data, Sized) else None

    def epoch(self, number: int, seed: int | None, skip: int = 0) -> Iterator[Batch]:
        given = self.data if isinstance(self.data, Iterable) else self.data(number)
        if isinstance(given, Mapping) or not isinstance(given, Iterable):
            raise TypeError(
                f"fit: the function given as {self.name} must return an epoch's batches, such as a list of dicts, "
                f"but returned a {type(given).__name__}"
            )
        batches = (Batch.of(self.graph, feeds) for feeds in given)
        return itertools.islice((batch for batch in batches if batch.size), skip, None)


def batches_of(
    graph: GraphBuilder, name: str, data: Data, epochs: int, batch_size: int | None, drop_last: bool
) -> Batches:
    if isinstance(data, Mapping):
        return ArrayBatches(graph, name, data, batch_size, drop_last)
    return GivenBatches(graph, name, data, epochs)
