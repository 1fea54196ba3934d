"""One block of memory for a run's intermediate values, each placed by its lifetime."""

import bisect

import numpy as np

from stridewise.core.backend import Array

ALIGNMENT = 64


class Placement:
    """Hands out offsets in the order in which values are born and die, reusing the smallest gap that fits."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # (start, end), sorted, and never touching.
        self._ends: dict[int, int] = {}

    def take(self, size: int) -> int:
        size = max(-(-size // ALIGNMENT), 1) * ALIGNMENT
        fitting = [(end - start, number) for number, (start, end) in enumerate(self._gaps) if end - start >= size]
        if fitting:
            start, end = self._gaps[number := min(fitting)[1]]
            self._gaps[number : number + 1] = [(start + size, end)] if start + size < end else []
        else:
            start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
            self.size = start + size
        self._ends[start] = start + size
        return start

    def release(self, start: int) -> None:
        end, gaps = self._ends.pop(start), self._gaps
        number = bisect.bisect(gaps, (start, end))
        if number < len(gaps) and gaps[number][0] == end:
            end = gaps.pop(number)[1]
        if number and gaps[number - 1][1] == start:
            gaps[number - 1] = gaps[number - 1][0], end
        else:
            gaps.insert(number, (start, end))


class Arenas:
    """Idle arenas. Every size of input uses the same ones, and there are as many as runs have overlapped."""

    def __init__(self) -> None:
        self._idle: list[Array] = []

    def take(self, size: int) -> Array:
        try:
            arena = self._idle.pop()
        except IndexError:
            arena = None
        if arena is None or arena.size < size:
            del arena
            # Pages cost nothing until they are touched, and the slack saves touching new ones as inputs grow.
            memory = np.empty(size + size // 2 + ALIGNMENT, np.uint8)
            arena = memory[-memory.ctypes.data % ALIGNMENT :]
        return arena

    def give_back(self, arena: Array) -> None:
        self._idle.append(arena)
