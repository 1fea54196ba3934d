"""Filters on Dask arrays."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from stridewise.core.backend import array_package
from stridewise.core.node import Value

Parameters = ParamSpec("Parameters")


def lazy_on_dask(function: Callable[Parameters, Value]) -> Callable[Parameters, Value]:
    """Make a filter give a lazy array when its `input` is a Dask array. A `mask` is then read in blocks too."""

    @functools.wraps(function)
    def filter_(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Value:
        image = args[0] if args else kwargs.get("input")
        if type(image) is np.ndarray or array_package(image) != "dask":
            return function(*args, **kwargs)
        return _lazily(function, inspect.signature(function).bind(*args, **kwargs).arguments)

    return filter_


def _lazily(function: Callable[..., Value], arguments: dict[str, Any]) -> Value:
    from stridewise.dask import apply_function

    name = function.__name__
    if hasattr(arguments.get("output"), "__array__") and not isinstance(arguments["output"], type):
        raise TypeError(f"{name}: output cannot be an array when input is a Dask array; use the result's store()")
    lazy = [key for key in ("input", "mask") if arguments.get(key) is not None]

    def on_nodes(*nodes: Value) -> Value:
        return function(**arguments | dict(zip(lazy, nodes, strict=True)))

    return apply_function(name, on_nodes, [arguments[key] for key in lazy])
