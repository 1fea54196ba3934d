"""From the data that `fit`, `predict` and their kin are given to batches of feeds."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.builder.mode import ancestors
from stridewise.builder.nodes import GraphNode, cast_feeds
from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import Dim
from stridewise.core.messages import listing
from stridewise.core.values import as_array
from stridewise.ir.sizes import bind_sizes

DEFAULT_BATCH_SIZE = 32

Feeds: TypeAlias = Mapping[Any, Any]
Data: TypeAlias = Feeds | Iterable[Feeds | Sequence[Any]] | Callable[[int], Iterable[Feeds | Sequence[Any]]]
Inputs: TypeAlias = Sequence[GraphNode | str | None] | None


class Batch(NamedTuple):
    """Some examples. Choosing them reads nothing, so a memory map is read only where `feeds` needs it."""

    examples: dict[GraphNode, Array]  # These have one row per example,
    shared: dict[GraphNode, Array]  # and these go whole into every batch.
    rows: range | Array

    @classmethod
    def of(cls, graph: GraphBuilder, feeds: Feeds, op: str) -> "Batch":
        arrays = graph.match_feeds(feeds, op, _unread)
        if misranked := {node: array.shape for node, array in arrays.items() if array.ndim != node.ndim}:
            bind_sizes(misranked)  # It raises the error that `run` would.
        with_axes = [node for node in arrays if node.ndim]
        unknown = [node for node in with_axes if isinstance(node.shape[0], Dim)]
        examples = {node: arrays[node] for node in unknown or with_axes}
        lengths = {node.name: array.shape[0] for node, array in examples.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"{op}: each feed needs one row per example, but their lengths differ: {lengths}")
        shared = {node: array for node, array in arrays.items() if node not in examples}
        return cls(examples, shared, range(max(lengths.values(), default=1)))

    @property
    def size(self) -> int:
        return len(self.rows)

    def part(self, rows: slice) -> "Batch":
        return self._replace(rows=self.rows[rows])

    def feeds(self) -> dict[GraphNode, Array]:
        shared = {node: np.asarray(array) if _is_on_disk(array) else array for node, array in self.shared.items()}
        return cast_feeds({node: self._rows_of(array) for node, array in self.examples.items()} | shared)

    def _rows_of(self, array: Array) -> Array:
        rows = slice(self.rows.start, self.rows.stop) if isinstance(self.rows, range) else self.rows
        if not _is_on_disk(array):
            return array[rows]
        if isinstance(rows, slice):
            return np.asarray(array[rows])
        rising, places = np.unique(rows, return_inverse=True)  # HDF5 takes rows only in order, and once each.
        return np.asarray(array[rising])[places]


class Batches(ABC):
    count: int | None = None  # In one epoch, where that is known.
    layout: list[int] | None = None  # The numbers that decide which examples make which batch.

    @abstractmethod
    def epoch(self, number: int, seed: int | None, skip: int = 0) -> Iterator[Batch]:
        """The batches after the first `skip`. Arrays are shuffled by `seed` and `number`, if there is a seed."""


class ArrayBatches(Batches):
    def __init__(self, reader: "Reader", name: str, data: Feeds) -> None:
        op, batch_size, drop_last = reader.op, reader.batch_size, reader.drop_last
        self.whole = Batch.of(reader.graph, data, op)
        total = self.whole.size
        fixed = next((node for node in self.whole.examples if not isinstance(node.shape[0], Dim)), None)
        self.size = batch_size or (DEFAULT_BATCH_SIZE if fixed is None else int(fixed.shape[0]))
        # Validation leaves examples out only where the graph cannot take them.
        drop_last = drop_last and (name != "validation" or fixed is not None)
        self.count = total // self.size if drop_last else -(-total // self.size)
        self.layout = [total, self.size, self.count]
        if not self.count:
            raise ValueError(f"{op}: {name} has {total} examples, which is too few for a batch of {self.size}")
        if fixed is not None and (self.size != fixed.shape[0] or (total % self.size and not drop_last)):
            raise ValueError(
                f"{op}: {fixed!r} takes batches of exactly {fixed.shape[0]}, but {name} has {total} examples in "
                f"batches of {self.size}; declare its first axis as None, or match it"
                + (" and pass drop_last=True" if op == "fit" else "")
            )

    def epoch(self, number: int, seed: int | None, skip: int = 0) -> Iterator[Batch]:
        whole = self.whole
        if seed is not None:
            whole = whole._replace(rows=np.random.default_rng([seed, number]).permutation(whole.size))
        return (whole.part(slice(i * self.size, (i + 1) * self.size)) for i in range(skip, self.count or 0))


class GivenBatches(Batches):
    def __init__(self, reader: "Reader", name: str, data: Any, epochs: int) -> None:
        if hasattr(data, "dtype") or isinstance(data, str) or not (isinstance(data, Iterable) or callable(data)):
            raise TypeError(
                f"{reader.op}: {name} must be a dict from placeholder names to arrays, or an iterable of such dicts, "
                f"but is a {type(data).__name__}"
            )
        if isinstance(data, Iterator) and epochs > 1:
            raise ValueError(
                f"{reader.op}: {name} is an iterator, which the first of {epochs} epochs would use up; "
                "pass a list, or a function from the epoch's number to that epoch's batches"
            )
        self.reader, self.name, self.data = reader, name, data
        self.count = len(data) if isinstance(data, Sized) else None

    def epoch(self, number: int, seed: int | None, skip: int = 0) -> Iterator[Batch]:
        given = self.data if isinstance(self.data, Iterable) else self.data(number)
        if isinstance(given, Mapping) or not isinstance(given, Iterable):
            raise TypeError(
                f"{self.reader.op}: the function given as {self.name} must return an epoch's batches, such as "
                f"a list of dicts, but returned a {type(given).__name__}"
            )
        batches = (Batch.of(self.reader.graph, self.reader.by_name(batch), self.reader.op) for batch in given)
        return itertools.islice((batch for batch in batches if batch.size), skip, None)


class Reader:
    """How one call cuts its data into batches."""

    def __init__(
        self,
        op: str,
        graph: GraphBuilder,
        inputs: Inputs,
        batch_size: int | None,
        drop_last: bool = False,
        needed_by: Sequence[GraphNode] = (),
    ) -> None:
        self.op, self.graph, self.drop_last = op, graph, drop_last
        self.batch_size = None if batch_size is None else arguments.integer(op, "batch_size", batch_size)
        # What a tuple may hold: all placeholders, or only those that are needed, as when labels are not.
        self._orders: list[list[Any]] = [list(graph.placeholders)]
        if inputs is not None:
            self._orders = [list(inputs) if isinstance(inputs, list | tuple) else [inputs]]
        elif calls := set(ancestors(needed_by, training=False)):
            self._orders.append([name for name, node in graph.placeholders.items() if node.call in calls])

    def batches(self, name: str, data: Data, epochs: int = 1) -> Batches:
        if self._is_only_input(data):
            data = self.by_name([data])
        return ArrayBatches(self, name, data) if isinstance(data, Mapping) else GivenBatches(self, name, data, epochs)

    def by_name(self, batch: Any) -> Feeds:
        """A batch as a dict. A tuple or a list, as a `DataLoader` gives, holds an array for each input in turn."""
        if not isinstance(batch, tuple | list):
            # An array with an axis too few is an example, and the error about its shape says so.
            return self.by_name([batch]) if self._is_only_input(batch) else batch
        if (order := next((keys for keys in self._orders if len(keys) == len(batch)), None)) is None:
            raise ValueError(
                f"{self.op}: a batch holds {len(batch)} arrays, but the inputs are {listing(self._orders[0])}; pass "
                "inputs= with a placeholder's name for each array, or None for one that is not needed"
            )
        return {key: array for key, array in zip(order, batch, strict=True) if key is not None}

    def _is_only_input(self, data: Any) -> bool:
        return hasattr(data, "dtype") and len(self._orders[-1]) == 1


def _is_on_disk(array: Any) -> bool:
    """Whether it is an array of Zarr, HDF5 or Dask, which reads what it is indexed for."""
    return hasattr(array, "chunks") and not isinstance(array, np.ndarray) and isinstance(array.dtype, np.dtype)


def _unread(op: str, name: str, value: Any) -> Array:
    if not _is_on_disk(value):
        return as_array(op, name, value)
    as_array(op, name, np.empty(0, value.dtype))  # It refuses text and the like.
    return value
