"""From what a user feeds or assigns to an array of a node's dtype."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dtypes import DType, is_float
from stridewise.core.messages import quoted
from stridewise.core.node import Node
from stridewise.core.values import as_value

if TYPE_CHECKING:
    from stridewise.builder.nodes import GraphNode


def as_array(op: str, name: str, value: Any) -> Array:
    if isinstance(value, Node):
        raise TypeError(f"{op}: {name} must be an array, but is the node {value!r}; evaluate it first")
    return as_value(op, name, value)


def cast(what: str, array: Array, dtype: DType) -> Array:
    """`array` in `dtype`. A float may be rounded, but an integer type must hold every value exactly."""
    if array.dtype == dtype:
        return array
    if is_float(dtype) or np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype)
    if (lost := converted != array).any():
        raise ValueError(
            f"{what} holds {array[lost][0]}, which the declared dtype {dtype} cannot hold; "
            "convert the array yourself, or declare another dtype"
        )
    return converted


def cast_feeds(feeds: Mapping["GraphNode", Array]) -> dict["GraphNode", Array]:
    return {node: cast(f"the feed for {quoted(node.name)}", array, node.dtype) for node, array in feeds.items()}


def private_copy(what: str, array: Array, dtype: DType) -> Array:
    converted = cast(what, array, dtype)
    return converted.copy(order="C") if converted is array or not converted.flags.c_contiguous else converted


def to_host(array: Array) -> Array:
    return np.asarray(array) if isinstance(array, np.ndarray | np.generic) else array.get()
