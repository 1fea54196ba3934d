"""The Dask graph of tiles: a task for each block, which is given its own chunks and the rims of their neighbours."""

import bisect
import functools
import itertools
import math
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.core import get, get_dependencies, istask
from dask.highlevelgraph import HighLevelGraph
from dask.utils import parse_bytes

from stridewise.core.backend import Array
from stridewise.core.dtypes import DType, native_order
from stridewise.dask._rules import Box, Chunks, Extent, shape_of
from stridewise.dask._tiles import Tiles

_PREFIX = "stridewise"

# So many of Dask's preferred chunks are as much as we hold unasked.
_LARGE_CHUNKS = 4


class _Run(NamedTuple):
    """Along one axis, the cells that a window takes from one chunk, and where it puts them."""

    chunk: int
    taken: Extent
    put: Extent


class _Window(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    moves: list[tuple[Box, Box]]  # For each array that the task is given: which part, and where it goes.


def large_bytes() -> int:
    return _LARGE_CHUNKS * parse_bytes(dask.config.get("array.chunk-size"))


def read_again(array: da.Array) -> da.Array:
    """`array` under new keys if it is large, so that Dask makes its chunks anew and need not keep them until then.

    Tiles are never made anew, since a chain of them would double the work at each link.
    """
    has_tiles = any(str(name).startswith(_PREFIX) for name in array.dask.layers)
    if has_tiles or array.nbytes <= large_bytes():
        return array
    # Dask's own `clone` leaves the old keys inside some tasks, such as those of a rechunk.
    graph, name = dict(array.dask), f"again-{uuid.uuid4().hex}"
    renamed = {key: (f"part-{name}", number) for number, (key, task) in enumerate(graph.items()) if istask(task)}
    tasks: dict[Any, Any] = {}
    for key, new_key in renamed.items():
        read = list(get_dependencies(graph, key))
        tasks[new_key] = (functools.partial(_run_task, key, graph[key], read), *(renamed.get(k, k) for k in read))
    for index in np.ndindex(array.numblocks):
        tasks[name, *index] = renamed.get((array.name, *index), (array.name, *index))
    return da.Array(HighLevelGraph.from_collections(name, tasks, [array]), name, array.chunks, meta=array)


def _run_task(key: Any, task: Any, read: Sequence[Any], *values: Any) -> Any:
    given = {source: (lambda value=value: value,) for source, value in zip(read, values, strict=True)}
    return get(given | {key: task}, [key])[0]


def boxes_of(lengths: Sequence[int]) -> list[Extent]:
    return list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))


def lazy_array(tiles: Tiles, sources: Sequence[da.Array], chunks: Chunks, dtype: DType, label: str) -> da.Array:
    token = uuid.uuid4().hex
    name, program = f"{_PREFIX}-{label}-{token}", f"{_PREFIX}-program-{token}"
    tasks: dict[Any, Any] = {program: tiles}
    readers = [_Reader(source, f"rim-{number}-{token}", tasks) for number, source in enumerate(sources)]
    for block in itertools.product(*(enumerate(boxes_of(lengths)) for lengths in chunks)):
        index, box = tuple(number for number, _ in block), tuple(extent for _, extent in block)
        if 0 in shape_of(box):
            tasks[name, *index] = (functools.partial(np.empty, shape_of(box), dtype),)
            continue
        boxes, keys = tiles.plan(box).boxes, list[Any]()
        windows = [reader.window(boxes[slot], keys) for reader, slot in zip(readers, tiles.sources, strict=True)]
        tasks[name, *index] = (functools.partial(_block, box, windows), program, *keys)
    read = [array for reader in readers for array in (reader.source, reader.for_rims)]
    graph = HighLevelGraph.from_collections(name, tasks, dependencies=read)
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


class _Reader:
    """A chunk waits in memory for the last task that reads it, so a rim is cut off by a task of its own."""

    def __init__(self, source: da.Array, rim_name: str, tasks: dict[Any, Any]) -> None:
        self.source, self.for_rims = source, read_again(source)
        self._rim_name, self._tasks = rim_name, tasks
        self._starts = [list(itertools.accumulate(lengths, initial=0)) for lengths in source.chunks]

    def window(self, box: Box, keys: list[Any]) -> _Window:
        """How to fill `box` from the arrays whose keys this adds to `keys`."""
        moves = []
        for runs in itertools.product(*map(_runs, self._starts, box)):
            index, taken, put = (tuple(run[field] for run in runs) for field in range(3))
            key: Any = (self.source.name, *index)
            whole = math.prod(lengths[number] for lengths, number in zip(self.source.chunks, index, strict=True))
            if 2 * math.prod(shape_of(taken)) <= whole:  # type: ignore[arg-type]
                key = (self._rim_name, *index, *itertools.chain(*taken))  # type: ignore[arg-type]
                self._tasks[key] = (functools.partial(_rim, taken), (self.for_rims.name, *index))
                taken = tuple((0, size) for size in shape_of(taken))  # type: ignore[arg-type]
            keys.append(key)
            moves.append((taken, put))
        return _Window(shape_of(box), native_order(self.source.dtype), moves)  # type: ignore[arg-type]


def _runs(starts: Sequence[int], extent: Extent) -> list[_Run]:
    """Past an end, the axis starts again."""
    runs, (first, end), at = [], extent, extent[0]
    while at < end:
        cell = at % starts[-1]
        chunk = bisect.bisect_right(starts, cell) - 1
        count, offset = min(end - at, starts[chunk + 1] - cell), cell - starts[chunk]
        runs.append(_Run(chunk, (offset, offset + count), (at - first, at - first + count)))
        at += count
    return runs


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(*extent) for extent in box)


def _rim(box: Box, chunk: Array) -> Array:
    return np.array(chunk[_slices(box)])


def _block(box: Box, windows: Sequence[_Window], tiles: Tiles, *arrays: Array) -> Array:
    given, filled = iter(arrays), []
    for shape, dtype, moves in windows:
        filled.append(window := np.empty(shape, dtype))
        for taken, put in moves:
            window[_slices(put)] = np.asarray(next(given))[_slices(taken)]
    return tiles.compute(box, filled)
