"""Remembering results without a lock, which a forked child would inherit from a thread that it does not have."""

from collections.abc import Callable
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
