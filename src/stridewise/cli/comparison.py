"""What each framework makes of a window's arguments, and how it would get the same windows.

No size is computed here. A spelling is recorded through its dialect in a graph, and the op's window is read back.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.cli.spellings import Operand, Pairs, Request, Spelling
from stridewise.core.window import Axis

Writer = Callable[[Request], Spelling]


class Outcome(NamedTuple):
    """A call with the windows that it slides, or with no windows, the reason why there is no such call."""

    call: str = ""
    axes: tuple[Axis, ...] = ()
    refusal: str = ""
    counts_padding: bool = False  # In an average's divisor.
    pad_first: Pairs = ()

    def matches(self, axes: tuple[Axis, ...]) -> bool:
        """Padding at the end only decides how many windows there are."""
        return [axis._replace(after=0) for axis in self.axes] == [axis._replace(after=0) for axis in axes]


def attempt(write: Writer, request: Request) -> Outcome:
    """What the framework does when it is handed these arguments as they are."""
    graph = GraphBuilder()

    def operand(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(operand, value))
        return graph.placeholder(value.name, value.shape) if isinstance(value, Operand) else value

    try:
        spelling = write(request)
        result = spelling.function(*map(operand, spelling.args), **spelling.kwargs)
    except (ValueError, TypeError) as error:
        # The library's messages start with the name of an op, which here is the one asked about.
        return Outcome(refusal=re.sub(r"^(.*: )?[\w.]+: ", "", str(error)))
    y = result[0] if isinstance(result, list | tuple) else result
    sliding: Any = next(call.op for call in y.graph.calls if hasattr(call.op, "window"))
    lifted = sliding.window.rank - request.rank
    axes = sliding.window.resolve((1,) * lifted + request.size)[lifted:]
    return Outcome(str(spelling), axes, counts_padding=getattr(sliding, "divisor", "real") != "real")


def equivalent(write: Writer, request: Request, axes: tuple[Axis, ...]) -> Outcome:
    """The framework's plainest call that slides these windows, after padding the input if there is no other way."""
    for variant in _variants(request, axes):
        if (outcome := attempt(write, variant)).matches(axes):
            return outcome
    pads = tuple((axis.before, cells_past_end(axis)) for axis in axes)
    size = tuple(n + before + after for n, (before, after) in zip(request.size, pads, strict=True))
    outcome = attempt(write, replace(request, size=size, padding=((0, 0),) * request.rank, ceil_mode=False))
    return outcome if outcome.refusal else outcome._replace(axes=axes, counts_padding=True, pad_first=pads)


def cells_past_end(axis: Axis) -> int:
    """How far the last window reaches past the input."""
    return max(tap_position(axis, axis.out - 1, axis.kernel - 1) + 1 - axis.size, 0)


def tap_position(axis: Axis, window: int, tap: int) -> int:
    return window * axis.stride - axis.before + tap * axis.dilation


def _variants(request: Request, axes: tuple[Axis, ...]) -> Iterator[Request]:
    paddings: list[Pairs | str] = [
        request.padding,
        tuple((axis.before, axis.before) for axis in axes),
        *("same", "causal"),
        tuple((axis.before, cells_past_end(axis)) for axis in axes),
    ]
    roundings = (True, False) if request.ceil_mode else (False, True)
    for ceil_mode, padding in itertools.product(roundings, paddings):
        yield replace(request, padding=padding, ceil_mode=ceil_mode)
