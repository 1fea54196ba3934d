"""Settings: the process's defaults, and changes that hold inside a `with` block for one thread or task."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from stridewise.core import arguments

MAX_THREADS = 1024

_NEEDS_A_BLOCK = "takes effect only in a `with` block; sw.set_config(...) changes the defaults"


class Settings(NamedTuple):
    threads: int | None = None  # None: as many as the machine and its limits allow.
    exact: bool = False
    optimize: bool = True
    algorithm: str = ""  # Tests and benchmarks name one to force it wherever it applies.


_defaults = Settings()
_current: ContextVar[Settings] = ContextVar("stridewise_settings")


def current_settings() -> Settings:
    return _current.get(_defaults)


@contextmanager
def override(**changes: Any) -> Iterator[None]:
    token = _current.set(current_settings()._replace(**changes))
    try:
        yield
    finally:
        _current.reset(token)


class _Block:
    """An override that warns if it is never used."""

    def __init__(self, changes: dict[str, Any]) -> None:
        self._changes, self._override, self._is_used = changes, override(**changes), False

    def __enter__(self) -> None:
        self._is_used = True
        self._override.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._override.__exit__(*error)

    def __call__(self, function: Any) -> Any:
        self._is_used = True
        return override(**self._changes)(function)

    def __del__(self) -> None:
        if not self._is_used:
            warnings.warn(f"sw.config(...) did nothing: it {_NEEDS_A_BLOCK}", RuntimeWarning, stacklevel=2)

    def __repr__(self) -> str:
        # A prompt or a notebook keeps the object alive, and shows this.
        return f"<sw.config(...), which {_NEEDS_A_BLOCK}>"


def config(
    *, threads: int | None = None, exact: bool | None = None, optimize: bool | None = None
) -> AbstractContextManager[None]:
    """Change settings inside a `with` block, for the calling thread. What is left out stays as it is.

    `threads` caps the threads of a call and never changes its result. `exact=True` sums
    convolutions directly and keeps subnormal numbers. `optimize=False` runs graphs as they were written.
    """
    return _Block(_changes("config", threads, exact, optimize, least_threads=1))


def set_config(*, threads: int | None = None, exact: bool | None = None, optimize: bool | None = None) -> None:
    """Change the default settings for all threads. The settings are those of `config`.

    `threads=0` removes the cap on the number of threads.
    """
    global _defaults
    _defaults = _defaults._replace(**_changes("set_config", threads, exact, optimize, least_threads=0))


def _changes(op: str, threads: Any, exact: Any, optimize: Any, least_threads: int) -> dict[str, Any]:
    flags = {"exact": exact, "optimize": optimize}
    changes: dict[str, Any] = {name: arguments.flag(op, name, on) for name, on in flags.items() if on is not None}
    if threads is not None:
        changes["threads"] = arguments.integer(op, "threads", threads, least=least_threads, most=MAX_THREADS) or None
    return changes
