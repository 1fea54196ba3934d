"""The table of what NumPy's and SciPy's functions do when they are given a node."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from stridewise.core.backend import BACKENDS

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

# NumPy's ufuncs and functions, and `operator.getitem`, with what each does on nodes. The ops fill it.
NUMPY_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}

# The same for the ufuncs of `scipy.special`, by name.
SCIPY_UFUNCS: dict[str, Callable[..., Any]] = {}


def implements(*numpy_functions: Callable[..., Any]) -> Callable[[Implementation], Implementation]:
    """Make the decorated function what `numpy_functions` do when they are given a node."""

    def enrol(function: Implementation) -> Implementation:
        NUMPY_FUNCTIONS.update(dict.fromkeys(numpy_functions, function))
        return function

    return enrol


def is_foreign(kind: type, protocol: str) -> bool:
    """Whether it is another library's type of array, to which NEP 13 and 18 give the next turn."""
    if getattr(kind, protocol, plain := getattr(np.ndarray, protocol)) is plain:
        return False
    # Dask would decline a node, as would a container such as pandas's Series. These are converted to arrays.
    is_container = hasattr(kind, "__array__") and not hasattr(kind, "__array_function__")
    return not is_container and kind.__module__.partition(".")[0] not in (*BACKENDS, "dask")


def call_override(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call what stands in for NumPy's or SciPy's `function` on nodes."""
    implementation = NUMPY_FUNCTIONS.get(function)
    if implementation is None and _is_from_scipy(function):
        implementation = SCIPY_UFUNCS.get(function.__name__)
    if implementation is None:
        raise TypeError(f"{_full_name(function)} is not supported on nodes")
    if kwargs:
        kwargs = {name: value for name, value in kwargs.items() if value is not None or name not in ("out", "device")}
    try:
        return implementation(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(implementation).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise TypeError(f"{_full_name(function)} does not take these arguments on nodes: {mismatch}") from None
        raise


def _is_from_scipy(function: Callable[..., Any]) -> bool:
    return getattr(sys.modules.get("scipy.special"), function.__name__, None) is function


def _full_name(function: Callable[..., Any]) -> str:
    module = "scipy.special" if _is_from_scipy(function) else getattr(function, "__module__", "numpy")
    return f"{module}.{function.__name__}"
