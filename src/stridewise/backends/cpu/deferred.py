"""Calls that wait for sizes."""

from collections.abc import Callable
from typing import Any


class Deferred:
    """`function(*arguments)`, once the unknown sizes and the other calls among the arguments have values.

    The function must be pure, since equal calls are made once. A plan's `ShapeFunction` makes them for each size.
    """

    __slots__ = ("arguments", "function")

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def resolve(self) -> Any:
        """The result now, where every size is known."""
        return self.function(*[value.resolve() if type(value) is Deferred else value for value in self.arguments])
