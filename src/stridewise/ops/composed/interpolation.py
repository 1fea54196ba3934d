"""Finding places in a sorted table, and interpolating there."""

from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.dims import Dim, maximum
from stridewise.core.dtypes import FLOAT64, INT64, widest
from stridewise.core.node import Node, Value
from stridewise.core.op import MAX_RESULT_BYTES
from stridewise.core.overrides import implements
from stridewise.ops.array.casts import cast, stop_gradient
from stridewise.ops.array.gather import take
from stridewise.ops.array.selection import argsort
from stridewise.ops.array.slicing import concatenate
from stridewise.ops.composed.inputs import as_input, as_vector, of_length
from stridewise.ops.general import lifted
from stridewise.ops.math.elementwise import elementwise, where


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Value:
    op = "searchsorted"
    table, keys = stop_gradient(as_vector(op, "a", a, real=True)), stop_gradient(as_input(op, "v", v, real=True))
    is_right = arguments.choice(op, "side", side, ("left", "right")) == "right"
    table = table if sorter is None else take(table, sorter)
    if not isinstance(table, Node) and not isinstance(keys, Node):
        return np.searchsorted(table, keys, "right" if is_right else "left")
    # A binary search for the number of entries that come before each key. NaN comes last.
    size, is_nan = table.shape[0], np.isnan(keys)
    table, found = concatenate([np.zeros(1, table.dtype), table]), np.zeros_like(keys, INT64)
    for bit in reversed(range((MAX_RESULT_BYTES if isinstance(size, Dim) else size).bit_length())):
        probe = elementwise("minimum", lifted(found + (1 << bit), table), size)
        entry = take(table, probe)
        found = where((entry <= keys) | is_nan if is_right else ~(entry >= keys) & ~np.isnan(entry), probe, found)
    return found


def blend(low: Value, high: Value, share: Value) -> Value:
    """`low + share * (high - low)`, exact at both ends, even beside an infinity."""
    is_finite = np.isfinite(low) & np.isfinite(high)
    gap = where(is_finite, elementwise("subtract", high, low), 0)
    between = where(share < 0.5, low + gap * share, high - gap * (1 - share))
    return where(~is_finite & (share > 0) & (share < 1), elementwise("add", low, high), between)


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Value:
    op = "interp"
    points, knots = cast(as_input(op, "x", x, real=True), FLOAT64), cast(as_vector(op, "xp", xp, real=True), FLOAT64)
    values = of_length(op, "fp", as_vector(op, "fp", fp), knots.shape[0], knots)
    values = cast(values, widest(values.dtype))
    if knots.shape == (0,):
        raise ValueError("interp: xp is empty")
    if period is not None:
        if (span := abs(arguments.real(op, "period", period))) == 0:
            raise ValueError("interp: period must not be 0")
        points, knots, left, right = points % span, knots % span, None, None
        knots, values = take(knots, order := argsort(knots)), take(values, order)
        knots = concatenate([knots[-1:] - span, knots, knots[:1] + span])
        values = concatenate([values[-1:], values, values[:1]])

    size, is_below, is_above = knots.shape[0], points < knots[0], points > knots[-1]
    low = elementwise("minimum", np.maximum(searchsorted(knots, points, "right") - 1, 0), maximum(size - 2, 0))
    high = elementwise("minimum", low + 1, size - 1)
    start, end = take(knots, low), take(knots, high)
    share = (where(is_below | is_above, start, points) - start) / where(start == end, 1, end - start) + (start == end)
    inside = blend(take(values, low), take(values, high), share)
    before = values[0] if left is None else as_input(op, "left", left)
    after = values[-1] if right is None else as_input(op, "right", right)
    return where(is_below, before, where(is_above, after, inside))
