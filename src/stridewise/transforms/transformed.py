"""What the functions that `jit`, `grad` and the other transforms return have in common."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any


class Transformed:
    """A function made from `f`. It is named as `f` is, binds as a method, and is pickled as `f` and the options."""

    def __init__(self, f: Callable[..., Any], *options: Any) -> None:
        functools.update_wrapper(self, f, updated=())
        self.f, self._options = f, options
        self._name = getattr(f, "__qualname__", type(f).__qualname__)

        # Pickle finds a function by its name, which a decorator takes from `f`. This one it can still find.
        # Pickling the decorated name instead would fail in workers that cannot import it, as for `__main__`.
        def undecorated(*args: Any, **kwargs: Any) -> Any:
            return f(*args, **kwargs)

        undecorated.__module__, undecorated.__qualname__ = self.__module__, f"{self._name}._undecorated"
        self._undecorated = undecorated

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        named: Any = sys.modules.get(self.__module__)
        for part in self._name.split("."):
            named = getattr(named, part, None)
        return type(self), (self._undecorated if named is self else self.f, *self._options)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name}>"
