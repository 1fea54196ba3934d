"""What several dialects need: one function per rank, rank checks, and an op's own gradient rule."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from stridewise.core.dims import Shape, shapes_differ
from stridewise.core.dtypes import is_float, native_order
from stridewise.core.node import Value
from stridewise.core.op import Op, as_tuple
from stridewise.core.values import as_value, spec_of
from stridewise.core.window import Window
from stridewise.ops.array.casts import cast

Arguments = ParamSpec("Arguments")
Rank = TypeVar("Rank")
Function = TypeVar("Function", bound=Callable[..., Any])


def published(function: Function, name: str, like: Callable[..., Any], parameters: Sequence[Any]) -> Function:
    """`function` as a public name of the module of `like`, which shows these parameters."""
    vars(function)["__signature__"] = inspect.signature(function).replace(parameters=parameters)
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = like.__module__, function.__doc__ or like.__doc__
    return function


def at_ranks(
    function: Callable[Concatenate[str, Rank, Arguments], Value], ranks: Sequence[Rank], suffix: str = "{}d"
) -> list[Callable[Arguments, Value]]:
    """`function` with its first two arguments, the name and the rank, fixed. Of `_conv` it makes conv1d and so on."""

    def at(name: str, rank: Rank) -> Callable[Arguments, Value]:
        def fixed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
            return function(name, rank, *args, **kwargs)

        return published(fixed, name, function, list(inspect.signature(function).parameters.values())[2:])

    return [at(function.__name__.lstrip("_") + suffix.format(rank or "n"), rank) for rank in ranks]


def of_rank(op: str, name: str, value: Any, ndim: int) -> Value:
    """`value` as an array or node, which must have `ndim` axes."""
    array = as_value(op, name, value)
    if array.ndim != ndim:
        raise ValueError(f"{op}: {name} has shape {array.shape}, but must have {ndim} axes")
    return array


def optional(op: str, name: str, value: Any) -> tuple[Value, ...]:
    """An input that may be None, as a tuple to unpack into an op's call."""
    return () if value is None else (as_value(op, name, value),)


def check_shape(op: str, name: str, shape: Shape, expected: Shape) -> None:
    if shapes_differ(shape, expected):
        raise ValueError(f"{op}: {name} has shape {shape}, but the other arguments call for {expected}")


def transposed_size(op: str, window: Window, space: Shape, extra: Sequence[int] | None = None) -> Shape:
    """The size that `space` windows fill, with `extra` cells at the end of each axis."""
    size = tuple(map(operator.add, window.smallest_input(space), extra or (0,) * window.rank))
    if any(isinstance(n, int) and n < 1 for n in size):
        raise ValueError(f"{op}: an input of spatial shape {space} gives an output of {size}; use less padding")
    return size


def check_near(op: str, name: str, size: Shape, window: Window, space: Shape) -> None:
    """A transposed op's stated `size` must be less than one stride from the size that `space` windows fill."""
    filled = window.smallest_input(space)
    gaps = map(operator.sub, size, filled)
    if any(isinstance(gap, int) and abs(gap) >= step for gap, step in zip(gaps, window.stride, strict=True)):
        raise ValueError(f"{op}: {name} is {size}, but must be less than the stride {window.stride} away from {filled}")


@np.errstate(all="ignore")
def gradients(name: str, op: Op, dy: Value, *inputs: Value, y: Value | None = None) -> list[Value]:
    """Each input's gradient by the op's rule. Unlike `vjp` this runs no forward pass, so give `y` if that is read."""
    check_shape(name, "the gradient", dy.shape, as_tuple(op.infer(*map(spec_of, inputs)))[0].shape)
    for value in inputs:
        if not is_float(value.dtype):
            raise TypeError(f"{name}: an input of dtype {value.dtype} has no gradient; convert it to a float type")
    passed: Any = op.grad([True] * len(inputs), dy, y, *inputs)
    return [cast(gradient, native_order(value.dtype)) for gradient, value in zip(passed, inputs, strict=True)]
