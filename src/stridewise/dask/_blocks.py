"""The Dask graph of tiles: a task for each block, which is given its own chunks and the rims of their neighbours."""

import bisect
import functools
import itertools
import math
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from stridewise.core.backend import Array
from stridewise.core.dtypes import DType, native_order
from stridewise.dask._copies import TILES, Copies, is_made_anew, large_bytes
from stridewise.dask._rules import Box, Chunks, Extent, shape_of
from stridewise.dask._tiles import Tiles, cells


class _Run(NamedTuple):
    """Along one axis, the cells that a window takes from one chunk, and where it puts them."""

    chunk: int
    taken: Extent
    put: Extent


class _Window(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    moves: list[tuple[Box, Box]]  # For each array that the task is given: which part, and where it goes.


def boxes_of(lengths: Sequence[int]) -> list[Extent]:
    return list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))


def typical_box(chunks: Chunks) -> Box:
    """That of a largest block, away from the ends if it can be."""
    rotated = [boxes[len(boxes) // 2 :] + boxes[: len(boxes) // 2] for boxes in map(boxes_of, chunks)]
    return tuple(max(boxes, key=lambda extent: extent[1] - extent[0]) for boxes in rotated)


def lazy_array(tiles: Tiles, sources: Sequence[da.Array], chunks: Chunks, dtype: DType, label: str) -> da.Array:
    token = uuid.uuid4().hex
    name, program = f"{TILES}-{label}-{token}", f"program-{token}"
    tasks: dict[Any, Any] = {program: tiles}
    typical = tiles.plan(typical_box(chunks)).boxes if all(map(sum, chunks)) else {}
    readers = [
        _Reader(source, f"rim-{slot}-{token}", tasks, _group_shape(chunks, source, typical.get(slot, ())))
        for slot, source in zip(tiles.sources, sources, strict=True)
    ]
    for block in itertools.product(*(enumerate(boxes_of(lengths)) for lengths in chunks)):
        index, box = tuple(number for number, _ in block), tuple(extent for _, extent in block)
        if 0 in shape_of(box):
            tasks[name, *index] = (functools.partial(np.empty, shape_of(box), dtype),)
            continue
        boxes, keys = tiles.plan(box).boxes, list[Any]()
        windows = [reader.window(index, boxes[slot], keys) for reader, slot in zip(readers, tiles.sources, strict=True)]
        tasks[name, *index] = (functools.partial(_block, box, windows), program, *keys)
    graph = HighLevelGraph.from_collections(name, tasks, dependencies=sources)
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


class _Reader:
    """A chunk waits in memory for the last task that reads it, so a rim is cut off by a task of its own.

    Rims wait too, in an order that Dask chooses. So only the blocks of one group share the reading of a large source.
    """

    def __init__(self, source: da.Array, name: str, tasks: dict[Any, Any], group_shape: Sequence[int]) -> None:
        self._source, self._name, self._tasks, self._group_shape = source, name, tasks, group_shape
        self._copies = Copies(source, tasks)
        self._starts = [list(itertools.accumulate(lengths, initial=0)) for lengths in source.chunks]

    def window(self, block: Sequence[int], box: Box, keys: list[Any]) -> _Window:
        """How `block` fills `box`, from the arrays whose keys this adds to `keys`."""
        group = [number // count for number, count in zip(block, self._group_shape, strict=True)]
        moves = []
        for runs in itertools.product(*map(_runs, self._starts, box)):
            index, taken = tuple(run.chunk for run in runs), tuple(run.taken for run in runs)
            whole = math.prod(lengths[number] for lengths, number in zip(self._source.chunks, index, strict=True))
            if 2 * cells(taken) > whole:
                keys.append(self._copies.chunk(index, group))
            else:
                keys.append((self._name, *group, *index, *itertools.chain(*taken)))
                self._tasks[keys[-1]] = (functools.partial(_rim, taken), self._copies.chunk(index, group, 1))
                taken = tuple((0, size) for size in shape_of(taken))
            moves.append((taken, tuple(run.put for run in runs)))
        return _Window(shape_of(box), native_order(self._source.dtype), moves)


def _group_shape(chunks: Chunks, source: da.Array, window: Box) -> list[int]:
    """The blocks of a group along each axis: as many as keep the sum of their halos from being large."""
    halo_bytes = (cells(window) - math.prod(source.chunksize)) * source.dtype.itemsize
    counts = list(map(len, chunks))
    while is_made_anew(source) and math.prod(counts) > 1 and math.prod(counts) * halo_bytes > large_bytes():
        counts[counts.index(max(counts))] = (max(counts) + 1) // 2
    return counts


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
