"""Making the chunks of a large array anew under other keys, so that Dask need not keep them for a later reader.

Dask's own `clone` copies a whole graph at once, and leaves the old keys inside some tasks, such as those of a rechunk.
"""

import functools
import uuid
from collections.abc import Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.core import get, get_dependencies, istask
from dask.highlevelgraph import HighLevelGraph
from dask.utils import parse_bytes

# How the names of our own lazy arrays begin.
TILES = "stridewise"

# So many of Dask's preferred chunks are as much as we hold unasked.
_LARGE_CHUNKS = 4


def large_bytes() -> int:
    return _LARGE_CHUNKS * parse_bytes(dask.config.get("array.chunk-size"))


def is_made_anew(array: da.Array) -> bool:
    """Our own results never are, since a chain of them would double the work at each link."""
    return array.nbytes > large_bytes() and not any(str(name).startswith(TILES) for name in array.dask.layers)


class Copies:
    """It adds to `tasks` what makes a chunk once more. Stored data, and an array that is not made anew, are shared."""

    def __init__(self, array: da.Array, tasks: dict[Any, Any]) -> None:
        self._array, self._tasks, self._name = array, tasks, f"again-{uuid.uuid4().hex}"
        self._graph = dict(array.dask) if is_made_anew(array) else {}
        self._numbers = {key: number for number, (key, task) in enumerate(self._graph.items()) if istask(task)}

    def chunk(self, index: Sequence[int], group: Sequence[int], copy: int = 0) -> Any:
        """The key of one chunk, in one of the copies that a group of readers has.

        A group's tasks all follow one empty task. Dask runs first what was freed last, and so ends one group at a time.
        """
        start = (f"start-{self._name}", *group)

        def renamed(key: Any) -> Any:
            return (self._name, *group, copy, self._numbers[key]) if key in self._numbers else key

        stack: list[Any] = [wanted := (self._array.name, *index)]
        while stack:
            if (key := stack.pop()) in self._numbers and renamed(key) not in self._tasks:
                stack += (read := list(get_dependencies(self._graph, key)))
                run = functools.partial(_run, key, self._graph[key], read)
                self._tasks[start], self._tasks[renamed(key)] = (int,), (run, start, *map(renamed, read))
        return renamed(wanted)


def read_again(array: da.Array) -> da.Array:
    if not is_made_anew(array):
        return array
    name, tasks = f"copy-{uuid.uuid4().hex}", dict[Any, Any]()
    copies = Copies(array, tasks)
    for index in np.ndindex(array.numblocks):
        tasks[name, *index] = copies.chunk(index, ())
    return da.Array(HighLevelGraph.from_collections(name, tasks, [array]), name, array.chunks, meta=array)


def _run(key: Any, task: Any, read: Sequence[Any], start: int, *values: Any) -> Any:
    given = {source: (lambda value=value: value,) for source, value in zip(read, values, strict=True)}
    return get(given | {key: task}, [key])[0]
