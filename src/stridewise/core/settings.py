"""Settings that hold inside a `with config(...)` block, separately for each thread and task."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from stridewise.core import arguments

MAX_THREADS = 1024


class Settings(NamedTuple):
    threads: int | None = None  # None: as many as the machine and its limits allow.
    exact: bool = False
    optimize: bool = True
    algorithm: str = ""  # Tests and benchmarks name one to force it wherever it applies.


_DEFAULTS = Settings()
_current = ContextVar("stridewise_settings", default=_DEFAULTS)
current_settings = _current.get


@contextmanager
def override(**changes: Any) -> Iterator[None]:
    token = _current.set(current_settings()._replace(**changes))
    try:
        yield
    finally:
        _current.reset(token)


def config(
    *, threads: int | None = None, exact: bool | None = None, optimize: bool | None = None
) -> AbstractContextManager[None]:
    """Change settings inside a `with` block, for the calling thread. What is left out stays as it is.

    `threads` caps the threads of a call and never changes its result. `exact=True` sums
    convolutions directly and keeps subnormal numbers. `optimize=False` runs graphs as they were written.
    """
    flags = {"exact": exact, "optimize": optimize}
    changes: dict[str, Any] = {
        name: arguments.flag("config", name, value) for name, value in flags.items() if value is not None
    }
    if threads is not None:
        changes["threads"] = arguments.integer("config", "threads", threads, most=MAX_THREADS)
    return override(**changes)
