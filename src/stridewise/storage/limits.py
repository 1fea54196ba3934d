"""The values that an op read from a file may have. Shape rules trust theirs, as the public functions check them."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from stridewise.core.arguments import MAX_ARGUMENT, MAX_RANK
from stridewise.core.dims import Dim
from stridewise.core.messages import quoted
from stridewise.core.window import Bins, Window
from stridewise.ops.nn.dropout import DropoutMask
from stridewise.ops.nn.normalization import ChannelOp, LayerNorm
from stridewise.ops.nn.response_norm import LocalResponseNorm, NeighbourSum
from stridewise.ops.window.avg_pool import AvgPool, AvgPoolGrad
from stridewise.ops.window.conv import ConvOp
from stridewise.ops.window.lp_pool import LpPool, LpPoolGrad
from stridewise.ops.window.max_pool import MaxPool
from stridewise.ops.window.resample import Resample
from stridewise.ops.window.unpool import Unpool

MAX_SIZE = 2**63 - 1


def check_record(record: Any) -> None:
    """Refuse an op or a window whose fields have the right types, but values that no function would give it."""
    for name, is_valid, expected in _conditions(record):
        if not is_valid:
            raise ValueError(
                f"{type(record).__name__} has {name}={quoted(getattr(record, name))}, but it must {expected}"
            )


def _conditions(record: Any) -> Iterator[tuple[str, bool, str]]:
    if isinstance(record, Window):
        yield from _window_conditions(record)
    elif isinstance(record, Bins):
        yield "count", 0 < record.rank <= MAX_RANK and _within(record.count, 1, MAX_SIZE), "hold sizes from 1 up"
    elif isinstance(record, ConvOp):
        yield "groups", 1 <= record.groups <= MAX_ARGUMENT, f"be from 1 to {MAX_ARGUMENT}"
    elif isinstance(record, MaxPool):
        yield "indices", record.indices in (None, "int64", "compact"), "be None, 'int64' or 'compact'"
    elif isinstance(record, AvgPool | AvgPoolGrad):
        yield "divisor", isinstance(record.divisor, str) or 0 < abs(record.divisor) < math.inf, "be finite and not 0"
    elif isinstance(record, LpPool | LpPoolGrad):
        yield "p", record.p > 0, "be positive"
    elif isinstance(record, Unpool):
        yield "repeats", record.repeats in ("add", "last", "last_shared"), "be 'add', 'last' or 'last_shared'"
    elif isinstance(record, DropoutMask):
        yield "rate", 0 <= record.rate <= 1, "be from 0 to 1"
    elif isinstance(record, ChannelOp | LayerNorm):
        yield "eps", 0 <= record.eps < math.inf, "be finite and at least 0"
    elif isinstance(record, LocalResponseNorm | NeighbourSum):
        for name in ("before", "after"):
            yield name, 0 <= getattr(record, name) <= MAX_ARGUMENT, f"be from 0 to {MAX_ARGUMENT}"
    elif isinstance(record, Resample):
        yield from _resample_conditions(record)
    if isinstance(window := getattr(record, "window", None), Window | Bins) and hasattr(record, "size"):
        yield "size", len(record.size) == window.rank, "have one entry for each axis of the window"


def _window_conditions(window: Window) -> Iterator[tuple[str, bool, str]]:
    yield "kernel", 0 < window.rank <= MAX_RANK, f"have from 1 to {MAX_RANK} axes"
    for name in ("kernel", "stride", "dilation"):
        values = getattr(window, name)
        yield name, len(values) == window.rank, "have one entry for each axis of the kernel"
        yield name, _within(values, 1, MAX_ARGUMENT), f"have no entry below 1 or above {MAX_ARGUMENT}"
    yield "span", max(window.span) - 1 <= MAX_ARGUMENT, f"be at most {MAX_ARGUMENT} cells"
    if not isinstance(window.padding, str):
        yield "padding", len(window.padding) == window.rank, "have one pair for each axis of the kernel"
        most = 4 * MAX_ARGUMENT  # A fitted window adds up to a stride and a span to the padding that was given.
        yield "padding", all(_within(pair, -most, most) for pair in window.padding), f"be at most {most} cells"


def _resample_conditions(op: Resample) -> Iterator[tuple[str, bool, str]]:
    yield "cubic_coefficient", math.isfinite(op.cubic_coefficient), "be finite"
    if op.scale is not None:
        is_valid = len(op.scale) == len(op.axes) and all(
            isinstance(s[0], Dim) if isinstance(s, tuple) else 1 / MAX_ARGUMENT <= s <= MAX_ARGUMENT for s in op.scale
        )
        yield "scale", is_valid, f"have one factor from 1/{MAX_ARGUMENT} to {MAX_ARGUMENT} for each axis"
    if op.region is not None:
        is_valid = len(op.region) == len(op.axes) and all(math.isfinite(end) for pair in op.region for end in pair)
        yield "region", is_valid, "have one finite pair for each axis"


def is_possible_shape(shape: Iterable[Any]) -> bool:
    return _within(shape, 0, MAX_SIZE)


def _within(sizes: Iterable[Any], least: int, most: int) -> bool:
    """Unknown sizes pass, and are checked once they are known."""
    return all(least <= size <= most for size in sizes if isinstance(size, int))
