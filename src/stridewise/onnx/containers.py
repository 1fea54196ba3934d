"""ONNX's sequences and optionals, as nests of tensors.

A sequence is a list or `Rows`. An optional is its content, None, or a `Maybe` where only a run can tell which.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from stridewise.core.backend import Array
from stridewise.core.node import Value


class Rows(NamedTuple):
    """A sequence whose length may be unknown. Its items are stacked, each padded to the largest."""

    rows: Value
    sizes: list[Value | None]  # For each axis of an item, a vector of all their sizes, or None if none is padded.
    ranks: Value | None = None  # Where those differ. An item of a lower one is held with leading axes of size 1.


class Maybe(NamedTuple):
    is_there: Value
    content: Any


def is_sequence(value: Any) -> bool:
    return type(value) in (list, Rows)


def is_container(value: Any) -> bool:
    return value is None or type(value) in (list, Rows, Maybe)


def named_tensors(name: str, value: Any) -> list[tuple[str, Any]]:
    """The tensors in `value`, each with what a graph calls it."""
    if type(value) is list:
        return [pair for at, item in enumerate(value) for pair in named_tensors(f"{name}[{at}]", item)]
    if type(value) is Rows:
        parts = named_tensors(f"{name}.sizes", value.sizes), named_tensors(f"{name}.ranks", value.ranks)
        return [(name, value.rows), *parts[0], *parts[1]]
    if type(value) is Maybe:
        return [(f"{name}.is_there", value.is_there), *named_tensors(name, value.content)]
    return [] if value is None else [(name, value)]


def tensors_in(value: Any) -> list[Any]:
    return [tensor for _, tensor in named_tensors("", value)]


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if not is_container(value):
        return function(value)
    parts = [mapped(function, part) for part in value or ()]
    return None if value is None else parts if type(value) is list else type(value)(*parts)


def filled(nest: Any, tensors: Iterable[Any]) -> Any:
    """`nest` with other tensors."""
    given = iter(tensors)
    return mapped(lambda _: next(given), nest)


def as_plain(value: Any) -> Array | list[Array] | None:
    """A nest of arrays as ONNX's back ends give it."""
    if type(value) is Maybe:
        return as_plain(value.content) if value.is_there else None
    if type(value) is not Rows:
        return value
    items = [
        value.rows[at, *[slice(None if sizes is None else sizes[at]) for sizes in value.sizes], ...]
        for at in range(len(value.rows))
    ]
    if value.ranks is None:
        return items
    return [x.reshape(x.shape[x.ndim - rank :]) for x, rank in zip(items, value.ranks, strict=True)]
