"""Activations, top-k, and moves between depth and space."""

from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.dtypes import INT32, INT64, parse_dtype
from stridewise.core.node import Value
from stridewise.dialects._shared import of_rank
from stridewise.ops.array import selection
from stridewise.ops.array.casts import cast
from stridewise.ops.nn import activations
from stridewise.ops.window import blocks


def depth_to_space(input: ArrayLike, block_size: int, data_format: str = "NHWC", name: str | None = None) -> Value:
    """Spread the channels, which are (block_size, block_size, C), over blocks of cells."""
    return _moved("depth_to_space", blocks.depth_to_space, input, block_size, data_format)


def space_to_depth(input: ArrayLike, block_size: int, data_format: str = "NHWC", name: str | None = None) -> Value:
    """The inverse of `depth_to_space`."""
    return _moved("space_to_depth", blocks.space_to_depth, input, block_size, data_format)


def leaky_relu(features: ArrayLike, alpha: float = 0.2, name: str | None = None) -> Value:
    """x where it is positive, and otherwise x * alpha"""
    return activations.leaky_relu(features, alpha)


def elu(features: ArrayLike, name: str | None = None) -> Value:
    """x where it is positive, and otherwise exp(x) - 1"""
    return activations.elu(features)


def softplus(features: ArrayLike, name: str | None = None) -> Value:
    """log(1 + exp(x))"""
    return activations.softplus(features)


def top_k(
    input: ArrayLike, k: int = 1, sorted: bool = True, index_type: Any = "int32", name: str | None = None
) -> tuple[Value, Value]:
    """The `k` largest values along the last axis, always in order, and their indices."""
    if (dtype := parse_dtype("top_k", index_type)) not in (INT32, INT64):
        raise TypeError(f"top_k: index_type must be int32 or int64, but is {dtype}")
    values, indices = selection.top_k(input, k)
    return values, cast(indices, dtype)


def _moved(op: str, move: Callable[..., Value], input: Any, block_size: Any, data_format: Any) -> Value:
    last = arguments.choice(op, "data_format", data_format, ("NHWC", "NCHW")) == "NHWC"
    return move(of_rank(op, "input", input, 4), arguments.integer(op, "block_size", block_size, 2), channels_last=last)
