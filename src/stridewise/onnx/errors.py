"""Messages about a file, whose names and lists may be of any length."""

from collections.abc import Iterator
from contextlib import contextmanager

from stridewise.core.messages import shortened

MAX_MESSAGE = 1000


class NeedsShapes(ValueError):
    """The model cannot be one graph for inputs of every size."""


def needs_shapes(error: BaseException | None) -> bool:
    while error and not isinstance(error, NeedsShapes):
        error = error.__context__
    return error is not None


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Put `action` before the message of a `ValueError`, and bound its length."""
    try:
        yield
    except ValueError as error:
        # A traceback prints the cause too.
        cause = error.__cause__ if len(str(error)) <= MAX_MESSAGE else None
        raise ValueError(shortened(f"{action}: {error}", MAX_MESSAGE)) from cause
