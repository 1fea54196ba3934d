"""Checks of the plain arguments that many ops share. Every error names the op and the argument."""

import functools
import operator
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from stridewise.core.dims import Dim, Shape, known
from stridewise.core.messages import quoted

# Far above real use, and low enough that a product of two such numbers fits 64 bits.
MAX_ARGUMENT = 2**31 - 1
MAX_RANK = 16

MAX_REMEMBERED = 512

PerAxis: TypeAlias = int | Sequence[int]
SizeArgument: TypeAlias = int | Dim | Sequence[int | Dim]

_SEQUENCES = frozenset([list, tuple])

Parser = TypeVar("Parser", bound=Callable[..., Any])


def integer(op: str, name: str, value: Any, least: int = 1, most: int = MAX_ARGUMENT) -> int:
    if type(value) is not int and (isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value)):
        raise TypeError(f"{op}: {name} takes whole numbers, but got {quoted(value)}")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{op}: {name} must be at least {least}, but is {quoted(number)}")
    if number > most:
        raise ValueError(f"{op}: {name} must be at most {most}, but is {quoted(number)}")
    return number


def real(op: str, name: str, value: Any) -> float:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{op}: {name} must be a real number, but got {quoted(value)}")
    return float(value)


def flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer):
        raise TypeError(f"{op}: {name} must be True or False, but got {quoted(value)}")
    return bool(value)


def choice(op: str, name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{op}: {name} must be one of {', '.join(map(repr, choices))}, but got {quoted(value)}")
    return value


def is_sequence(value: Any) -> bool:
    if type(value) in (int, tuple, list):  # The general test costs a microsecond.
        return type(value) is not int
    return (isinstance(value, Sequence) and not isinstance(value, str | bytes)) or np.ndim(value) > 0


def entries(op: str, name: str, value: Any, rank: int) -> tuple[Any, ...]:
    """One entry for each spatial axis, from a sequence of that length or from a single value."""
    if not is_sequence(value):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(
            f"{op}: {name} has {len(value)} entries, {quoted(value)}, but there are {rank} spatial axes; "
            "give one int, or one entry per spatial axis"
        )
    return tuple(value)


def per_axis(op: str, name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    return known(integer(op, name, entry, least) for entry in entries(op, name, value, rank))


def sizes(op: str, name: str, value: Any, rank: int) -> Shape:
    """A spatial shape, in which sizes may still be unknown."""
    return tuple(
        entry if isinstance(entry, Dim) else integer(op, name, entry, most=2**48)
        for entry in entries(op, name, value, rank)
    )


def spatial_rank(op: str, name: str, shape: Shape) -> int:
    """The number of spatial axes of an array with batch and channel axes."""
    if len(shape) < 3:
        raise ValueError(
            f"{op}: {name} has shape {shape}, but needs a batch axis, a channel axis and at least one "
            f"spatial axis; for a single signal or image, pass {name}[None, None]"
        )
    if len(shape) - 2 > MAX_RANK:
        raise ValueError(f"{op}: {name} has {len(shape) - 2} spatial axes, but the limit is {MAX_RANK}")
    return len(shape) - 2


def parsed_once(parse: Parser) -> Parser:
    """Remember the op that `parse` makes of its positional arguments; parsing outweighs a tiny call.

    The arguments from the first one annotated `Any` are the user's own, as yet unchecked.
    """
    annotations = parse.__annotations__.values()
    first = next((position for position, kind in enumerate(annotations) if kind in (Any, "Any")), 0)
    latest: dict[tuple[Any, ...], tuple[tuple[Any, ...], Any]] = {}

    # (2.0, 2.0) equals (2, 2), but must not be let through by it, so the spelling is part of the key.
    @functools.lru_cache(maxsize=MAX_REMEMBERED)
    def remembered(spelling: str, *arguments: Any) -> Any:
        return parse(*arguments)

    def keep(key: tuple[Any, ...], given: tuple[Any, ...], op: Any) -> Any:
        if len(latest) >= MAX_REMEMBERED:
            latest.clear()
        latest[key] = given, op
        return op

    @functools.wraps(parse)
    def lookup(*arguments: Any) -> Any:
        given = arguments[first:]
        try:
            # A call in a loop passes the very same objects again, which need not be spelled out.
            if (entry := latest.get(arguments)) and all(map(operator.is_, given, entry[0])):
                return entry[1]
            return keep(arguments, given, remembered(repr(given), *arguments))
        except TypeError:
            pass  # Lists cannot be keys, so their text is. A real TypeError is raised again below.
        try:
            if (entry := latest.get(key := (repr(given), arguments[:first]))) and entry[0] == given:
                return entry[1]
            return keep(key, _copied(given), parse(*arguments))
        except TypeError:
            pass
        return parse(*arguments)

    return cast(Parser, lookup)


def _copied(value: Any) -> Any:
    """Nested lists that the caller cannot change. Any other part that could change is a TypeError."""
    if type(value) in _SEQUENCES:
        return type(value)(map(_copied, value))
    hash(value)
    return value
