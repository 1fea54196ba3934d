"""One block of memory for a run's intermediate values, laid out by their lifetimes."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from stridewise.backends.cpu.native import native
from stridewise.core.backend import Array

# A larger arena is kept only while two of the latest runs have needed most of it. Fresh pages would slow a long
# stream of large runs, but one large run must not hold its memory for good.
ALWAYS_KEPT_BYTES = 32 << 20
_LATEST_RUNS = 8


@dataclass(slots=True, eq=False)
class Arena:
    memory: Array
    touched: int = 0  # The most bytes that a run has used. The pages past them cost nothing.

    def __del__(self, large: int = ALWAYS_KEPT_BYTES, release: Any = native.release_idle_blocks) -> None:
        # The results of its runs were large too. The defaults outlive this module when the interpreter ends.
        if self.touched > large:
            release()


class Arenas:
    """Idle arenas. Every size of input uses the same ones, and there are as many as runs have overlapped."""

    def __init__(self) -> None:
        self._idle: dict[Arena, None] = {}  # A stack from which threads can also remove, without a lock.
        self._needs: deque[int] = deque(maxlen=_LATEST_RUNS)

    def take(self, size: int) -> Arena:
        self._needs.append(size)
        try:
            arena = self._idle.popitem()[0]
        except KeyError:
            arena = None
        if arena is None or arena.memory.size < size:
            del arena
            room = size + size // 2  # The slack saves touching new pages as inputs grow.
            arena = Arena(np.ndarray(room, np.uint8, native.Block(room, recycled=False)))
        if size > arena.touched:
            arena.touched = size
        return arena

    def give_back(self, arena: Arena) -> None:
        self._idle[arena] = None
        # All are looked at, since no later run may come to those of runs that overlapped.
        for idle in list(self._idle):
            if idle.touched > ALWAYS_KEPT_BYTES and sum([2 * need >= idle.touched for need in list(self._needs)]) < 2:
                self._idle.pop(idle, None)
