"""Quoting what a user gave in an error message, at a bounded length whatever its size."""

import itertools
import reprlib
from collections.abc import Collection
from typing import Any

MAX_LISTED = 8
MAX_QUOTED = 300

_CUT = "..."


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxtuple, self.maxlist = 3, 20, 20
        self.maxstring = self.maxother = MAX_QUOTED

    repr_bytes = repr_bytearray = reprlib.Repr.repr_str  # It slices before it spells out.


_BRIEF = _Brief()


def quoted(value: Any) -> str:
    """`repr(value)`, without its middle if it is long."""
    if type(value) is str and len(value) < MAX_QUOTED:  # Names are quoted on every run, in case it fails.
        return repr(value)
    return shortened(_BRIEF.repr(value))


def shortened(text: str, width: int = MAX_QUOTED) -> str:
    """`text` without its middle if it is too long. Names of nodes tend to differ at either end."""
    if len(text) <= width:
        return text
    head = (width - len(_CUT)) // 2
    return text[:head] + _CUT + text[len(text) - (width - len(_CUT) - head) :]


def listing(names: Collection[str]) -> str:
    """A few names for an error message."""
    shown = ", ".join(map(quoted, itertools.islice(names, MAX_LISTED))) or "none"
    return shown if len(names) <= MAX_LISTED else f"{shown} and {len(names) - MAX_LISTED} more"
