"""One block of memory for a run's intermediate values, which `native.place` lays out by their lifetimes."""

import numpy as np

from stridewise.core.backend import Array

ALIGNMENT = 64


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
