"""What an object holds, at any depth, in a form that shows whether that has changed."""

import array
import enum
import functools
import gc
import logging
import random
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dtypes import is_supported
from stridewise.core.node import Node
from stridewise.core.recorder import Recorder
from stridewise.core.values import to_host
from stridewise.transforms.snapshots import SMALL_BYTES, Snapshots
from stridewise.transforms.transformed import Transformed

# These count by equality alone. What a function closes over is fixed by the trace, and a logger leads to every other.
_OPAQUE = (
    *(int, float, complex, str, bytes, type(None), range, enum.Enum, np.dtype, np.ufunc, type(np.sum)),
    *(FunctionType, BuiltinFunctionType, CodeType, FrameType, logging.Logger),
)

# Their modules and classes have many attributes, and none that a user sets.
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"numpy", "cupy", "scipy", "pandas", "torch", "stridewise"}

# What tells an object from others of its type, the objects that it holds, and its elements if it is an array.
Opened: TypeAlias = tuple[Any, list[Any], Array | None]


class Contents:
    """Nothing has changed while `key` is equal and `arrays`, the snapshots of the large ones, are the same objects."""

    def __init__(self, objects: Iterable[Any], snapshots: Snapshots) -> None:
        self.arrays: list[Array] = []
        key: list[Any] = []
        pending = list(objects)
        visited: dict[int, tuple[int, Any]] = {}  # Holding each object keeps its id from being used again.
        while pending:
            value = pending.pop()
            kind: Any = type(value)
            if (opener := _opener(kind)) is None:
                key += kind, spelling(value)
            elif id(value) in visited:
                key.append(visited[id(value)][0])
            else:
                visited[id(value)] = len(visited), value
                own, parts, elements = opener(value)
                key += kind, own, len(parts)
                pending += parts
                if elements is None:
                    continue
                key += elements.shape, elements.dtype
                if elements.dtype.hasobject:
                    pending.append(elements.tolist())
                elif elements.nbytes < SMALL_BYTES or not is_supported(elements.dtype):
                    key.append(to_host(elements).tobytes())
                else:
                    self.arrays.append(snapshots.of(elements))
        self.key: Hashable = tuple(key)

    def has_arrays_of(self, other: "Contents") -> bool:
        return list(map(id, self.arrays)) == list(map(id, other.arrays))


def is_opaque(value: Any) -> bool:
    kind: Any = type(value)
    return _opener(kind) is None


def spelling(value: Any) -> Any:
    """An opaque value in a form that tells -0.0 from 0.0, and finds NaN equal to itself."""
    return repr(value) if isinstance(value, (float, complex)) else value


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


@functools.lru_cache(1024)
def _opener(kind: type) -> Callable[[Any], Opened] | None:
    if issubclass(kind, _OPAQUE):
        return None
    if kind is dict:
        return lambda value: (None, [*value, *value.values()], None)
    if kind in (list, tuple):
        return lambda value: (None, list(value), None)
    if kind is np.ndarray or (_package(kind.__module__) == "cupy" and hasattr(kind, "strides")):
        return lambda value: (None, [], value)
    if issubclass(kind, type):
        return lambda value: (value, [part for base in value.__mro__[:-1] for part in _settings(base)], None)
    if issubclass(kind, ModuleType):
        return lambda value: (value, _settings(value), None)
    if issubclass(kind, Transformed):
        return lambda value: (value, [value.f], None)
    if issubclass(kind, Recorder):
        return lambda value: (value, list(value.leaves()), None)
    if issubclass(kind, Node):
        return lambda value: ((cell := getattr(value, "cell", None)) and (cell, cell.version), [], None)
    if issubclass(kind, np.random.BitGenerator):
        return lambda value: (value, [value.state], None)
    if kind is weakref.ref:
        return lambda value: (None, [value()], None)
    if kind is random.Random:
        return lambda value: (value.getstate(), [], None)
    if issubclass(kind, bytearray | memoryview | array.array) or hasattr(kind, "__array_interface__"):
        return lambda value: (None, [getattr(value, "__dict__", None)], np.asarray(value))
    return _open_tensor if hasattr(kind, "__dlpack__") else _open_object


def _open_object(value: Any) -> Opened:
    # The collector knows what any object holds, in slots or in C too, and its class. It leaves out string keys.
    names = [*getattr(value, "__dict__", ()), *(value if isinstance(value, dict) else ())]
    return value if is_hashable(value) else None, names + gc.get_referents(value), None


def _open_tensor(value: Any) -> Opened:
    with suppress(BufferError, RuntimeError):  # If NumPy cannot read it, no op has.
        return None, [], np.from_dlpack(value.detach() if hasattr(value, "detach") else value)
    return id(value), [], None


def _settings(holder: type | ModuleType) -> list[Any]:
    """The names and values in a user's class or module."""
    if _package(holder.__module__ if isinstance(holder, type) else holder.__name__) in _LIBRARIES:
        return []
    pairs = [pair for pair in vars(holder).items() if not pair[0].startswith(("__", "_abc_"))]
    return [part for pair in pairs if not isinstance(pair[1], ModuleType) for part in pair]


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]
