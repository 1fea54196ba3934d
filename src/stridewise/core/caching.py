"""Remembering results without a lock, which a forked child would inherit from a thread that it does not have."""

import contextlib
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


class lazy(Generic[Result]):
    """`functools.cached_property`, which holds a lock before Python 3.12. Threads may each compute, and one wins."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        result: Result = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return result


class Budget:
    """A bound on the bytes of entries in any number of caches. The oldest go first, and the newest always stays.

    The bound rises from `least` towards `most` when an entry that has just gone is wanted again, so that a loop over a
    few large ones does not make them anew in every round. It sinks again as other entries come.
    """

    SMALL = 16 << 10  # Entries below this size are left to their caches' bounds on number.

    def __init__(self, least: int, most: int) -> None:
        self._least, self._most, self._bound = least, most, least
        self._held: deque[tuple[int, int, Callable[[], object]]] = deque()
        self._gone: deque[int] = deque(maxlen=8)  # Hashes, which keep nothing alive.

    def admit(self, key: Hashable, size: int, forget: Callable[[], object]) -> None:
        if size < self.SMALL:
            return
        change = size if hash(key) in list(self._gone) else -size
        self._bound = min(max(self._bound + change, self._least), self._most)
        excess = size + sum([entry[1] for entry in list(self._held)]) - self._bound
        with contextlib.suppress(IndexError):
            while excess > 0:
                old_hash, old_size, forget_old = self._held.popleft()
                self._gone.append(old_hash)
                forget_old()
                excess -= old_size
        self._held.append((hash(key), size, forget))


# For the tables of eager kernels and of graphs' plans.
TABLES = Budget(64 << 20, 1 << 30)
