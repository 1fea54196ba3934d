"""Medians, quantiles and percentiles. Gradients go to the elements that they are taken from."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.dtypes import FLOAT64, INT64, float_result, is_float
from stridewise.core.messages import quoted
from stridewise.core.node import Value
from stridewise.ops.array.casts import cast
from stridewise.ops.array.gather import take_along_axis
from stridewise.ops.array.reshape import moveaxis, ravel, reshape
from stridewise.ops.array.selection import argsort
from stridewise.ops.composed.inputs import as_input, present_value
from stridewise.ops.composed.interpolation import blend
from stridewise.ops.general import Axes, common_dtype, implements_each, is_weak, parse_axes
from stridewise.ops.math.elementwise import elementwise, where
from stridewise.ops.math.reduce import count, count_nonzero, kept_shape

Place = Callable[[Value, Value], Value]


def _plotting_position(alpha: float, beta: float) -> Place:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


# (the number of elements, q) -> the quantile's place among them, counted from 0. These take one element as it is.
_PICKING: dict[str, Place] = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q) - 1,
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
}
_METHODS: dict[str, Place] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": lambda n, q: (np.floor(n * q) + np.ceil(n * q) - 1) / 2,
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(1 / 2, 1 / 2),
    "weibull": _plotting_position(0, 0),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
    **_PICKING,
}


def _quantile(
    op: str,
    a: Any,
    q: Any,
    axis: Axes = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Value:
    x, given = as_input(op, "a", a, real=True), as_input(op, "q", q, real=True)
    whole, axes = 100 if op.endswith("percentile") else 1, parse_axes(op, axis, x.ndim)
    place_of = _METHODS[arguments.choice(op, "method", method, tuple(_METHODS))]
    if (numbers := present_value(given)) is not None and not ((numbers >= 0) & (numbers <= whole)).all():
        raise ValueError(f"{op}: q must be from 0 to {whole}, but is {quoted(numbers)}")
    if (size := count(x, axes)) == 0:
        raise ValueError(f"{op}: shape {x.shape} has no elements along axes {axes}")
    others = [n for position, n in enumerate(x.shape) if position not in axes]
    rows = reshape(moveaxis(x, axes, range(-len(axes), 0)), (*others, size))
    order, present = argsort(rows), count_nonzero(~np.isnan(rows), -1, keepdims=True)

    shares = ravel(cast(given, FLOAT64)) / whole
    is_valid, last = (shares >= 0) & (shares <= 1), np.maximum(present - 1, 0)
    place = place_of(present, where(is_valid, shares, 0))
    place = where(place < 0, 0, where(place > last, last, place))
    low = cast(place, INT64)

    def ranked(rank: Value) -> Value:
        # A bad q that only a run can see is an index out of range.
        return take_along_axis(rows, take_along_axis(order, where(is_valid, rank, np.iinfo(INT64).max)))

    if method in _PICKING:
        y = ranked(low)
    else:
        y = blend(cast(ranked(low), FLOAT64), cast(ranked(np.minimum(low + 1, last)), FLOAT64), place - low)
        y = cast(y, float_result(x.dtype if is_weak(q) else common_dtype(x, given)))
    if is_float(x.dtype) and not op.startswith("nan"):
        y = where(elementwise("equal", present, size), y, np.nan)
    shape = kept_shape(x.shape, axes) if arguments.flag(op, "keepdims", keepdims) else others
    return reshape(moveaxis(y, -1, 0), (*given.shape, *shape))


def _median(op: str, a: Any, axis: Axes = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Value:
    return _quantile(op, a, 0.5, axis, keepdims=keepdims)


implements_each(_quantile, "quantile", "percentile", "nanquantile", "nanpercentile")
implements_each(_median, "median", "nanmedian")
