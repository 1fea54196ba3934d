"""Reading the arguments of composed functions, of which any may be the node."""

from typing import Any

from stridewise.core.backend import Array
from stridewise.core.dims import Dim, Size, differ
from stridewise.core.node import Node, Value, current, unwrapped
from stridewise.core.values import as_numeric, as_value
from stridewise.ops.array.reshape import reshape, with_ndim
from stridewise.ops.array.slicing import stack
from stridewise.ops.general import is_weak, lifted


def as_input(op: str, name: str, value: Any, real: bool = False) -> Value:
    """An array or a node, also from nested lists that hold nodes."""
    if isinstance(value, list | tuple) and _holds_node(value):
        value = stack([as_input(op, name, entry) for entry in value])
    return (as_value if real else as_numeric)(op, name, value)


def as_term(op: str, name: str, value: Any) -> Any:
    """As `as_input`, but a Python number keeps its type open."""
    return value if is_weak(value) else as_input(op, name, value)


def _holds_node(value: Any) -> bool:
    return any(map(_holds_node, value)) if isinstance(value, list | tuple) else isinstance(value, Node)


def as_vector(op: str, name: str, value: Any, real: bool = False) -> Value:
    vector = with_ndim(as_input(op, name, value, real), 1)
    if vector.ndim != 1:
        raise ValueError(f"{op}: {name} must have one axis, but has shape {vector.shape}")
    return vector


def of_length(op: str, name: str, vector: Value, length: Size, like: Value) -> Value:
    """`vector`, which must be as long as an axis of `like`. Unknown sizes are compared when the graph runs."""
    if vector.ndim != 1 or differ(vector.shape[0], length):
        raise ValueError(f"{op}: {name} has shape {vector.shape}, but must have shape ({length},)")
    return reshape(lifted(vector, like) if isinstance(length, Dim) else vector, length)


def present_value(value: Value) -> Array | None:
    """The numbers in `value`, to check them, unless it has none until a graph runs."""
    inner = unwrapped(current(value))
    return None if isinstance(inner, Node) else inner
