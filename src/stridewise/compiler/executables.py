"""The interfaces of a compiled program and of its executables, and the cache of executables."""

import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol

from stridewise.core.backend import Array, Backend
from stridewise.core.caching import TABLES
from stridewise.core.dims import Shape, Size
from stridewise.ops.control.bodies import Progress, Turns

MAX_PLANS = 32


class Executable(Protocol):
    """A program made ready for feeds of certain shapes. Threads may share it, and a kernel may call it."""

    table_bytes: int
    fallbacks: Sequence[str]  # Why each faster kind of plan could not be used.

    def __call__(self, feeds: Sequence[Array]) -> list[Array]:
        """The program's outputs, which belong to the caller."""


class OptimizedProgram(Protocol):
    """A program after the passes that hold for every size."""

    backend: Backend

    def executable(self, shapes: Sequence[Shape], given: Mapping[str, Size] = {}) -> Executable:
        """For feeds of these shapes, and sizes that they may not show."""

    def repeat(self, executable: Executable, turns: Turns) -> Progress:
        """Run one of its executables as a loop's body."""


class _Entry:
    """A place in the cache, which the budget for tables may empty."""

    executable: Executable | None = None


def _empty(reference: "weakref.ref[_Entry]") -> None:
    if entry := reference():
        entry.executable = None


class ExecutableCache:
    def __init__(self) -> None:
        self.entries = functools.lru_cache(MAX_PLANS)(lambda *key: _Entry())

    def get(self, key: tuple[Hashable, ...], make: Callable[[], Executable]) -> Executable:
        if (executable := (entry := self.entries(*key)).executable) is None:
            executable = entry.executable = make()
            TABLES.admit(key, executable.table_bytes, functools.partial(_empty, weakref.ref(entry)))
        return executable
