"""Differences, integrals, polynomials and convolutions of sampled functions."""

import functools
import math
from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.dims import Dim, Size, maximum, minimum
from stridewise.core.dtypes import INT64, is_inexact
from stridewise.core.node import Value
from stridewise.core.overrides import implements
from stridewise.core.window import Window
from stridewise.ops.array.casts import cast, narrowed, widened
from stridewise.ops.array.complex_parts import by_parts, conjugate
from stridewise.ops.array.reshape import broadcast_to, ravel, reshape
from stridewise.ops.array.slicing import concatenate, flip, slice_axis
from stridewise.ops.composed.building import sliding_window_view
from stridewise.ops.composed.inputs import as_input, as_term, as_vector, of_length
from stridewise.ops.general import (
    Axes,
    common_dtype,
    implements_each,
    is_negative,
    lifted,
    parse_axes,
    parse_axis,
    replaced,
)
from stridewise.ops.math.elementwise import where
from stridewise.ops.math.reduce import sum_
from stridewise.ops.window.conv import Conv

# Of sin(t) / t in t * t, highest first. They reach the last place of float64 below the limit.
_SINC_SERIES, _SINC_SERIES_LIMIT = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7, -1, -1)], 0.5


def _neighbours(x: Value, axis: int, apart: int = 1) -> tuple[Value, Value]:
    """The elements that have another so far after them, and those others."""
    size = maximum(x.shape[axis] - apart, 0)
    return slice_axis(x, axis, 0, size), slice_axis(x, axis, apart, size)


def _ends(x: Value, axis: int) -> tuple[Value, Value]:
    return slice_axis(x, axis, 0, 1), slice_axis(x, axis, x.shape[axis] - 1, 1)


def _differences(x: Value, axis: int) -> Value:
    earlier, later = _neighbours(x, axis)
    return later != earlier if x.dtype == bool else later - earlier


def _along(vector: Value, axis: int, ndim: int) -> Value:
    return reshape(vector, replaced((1,) * ndim, axis, vector.shape[0]))


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Value:
    x, n = as_input("diff", "a", a), arguments.integer("diff", "n", n, least=0)
    axis = parse_axis("diff", axis, x.ndim)

    def end(name: str, given: Any) -> list[Value]:
        if given is None:
            return []
        value = as_input("diff", name, given)
        return [value if value.ndim else broadcast_to(lifted(value, x), replaced(x.shape, axis, 1))]

    if n and (prepend is not None or append is not None):
        x = concatenate([*end("prepend", prepend), x, *end("append", append)], axis)
    for _ in range(n):
        x = _differences(x, axis)
    return x


@implements(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Axes = None, edge_order: int = 1) -> Any:
    x, order = as_input("gradient", "f", f), arguments.integer("gradient", "edge_order", edge_order, most=2)
    axes, spacings = parse_axes("gradient", axis, x.ndim), [as_term("gradient", "a spacing", h) for h in varargs or [1]]
    if len(spacings) == 1 and not getattr(spacings[0], "ndim", 0):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient: got {len(spacings)} spacings for {len(axes)} axes; give one number, or one each")
    results = [narrowed(_derivative(widened(x), *pair, order), x) for pair in zip(axes, spacings, strict=True)]
    return results[0] if len(results) == 1 else tuple(results)


def _derivative(x: Value, axis: int, spacing: Any, edge_order: int) -> Value:
    size = x.shape[axis]
    if is_negative(size - 1 - edge_order):
        raise ValueError(f"gradient: needs {edge_order + 1} elements along axis {axis}, but the shape is {x.shape}")
    if getattr(spacing, "ndim", 0):
        places = widened(of_length("gradient", "an array of coordinates", spacing, size, x))
        steps = _along(_differences(places, 0), axis, x.ndim)
        slopes = _differences(x, axis) / steps
        (before, after), (step_before, step_after) = _neighbours(slopes, axis), _neighbours(steps, axis)
        inner, ends = (before * step_after + after * step_before) / (step_before + step_after), _ends(slopes, axis)
    else:
        before, after = _neighbours(x, axis, 2)
        inner = (after - before) / 2 / spacing
        ends = tuple(_differences(slice_axis(x, axis, start, 2), axis) / spacing for start in (0, size - 2))
    if edge_order == 2:  # A parabola's chord has the mean of the slopes at its ends.
        ends = tuple(2 * chord - slope for chord, slope in zip(ends, _ends(inner, axis), strict=True))
    return concatenate([ends[0], inner, ends[1]], axis)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Value:
    op = "trapezoid"
    values = as_input(op, "y", y)
    along = parse_axis(op, axis, values.ndim)
    if x is None:
        steps = as_term(op, "dx", dx)
    elif (places := as_input(op, "x", x)).ndim == 1:
        steps = _along(_differences(of_length(op, "x", places, values.shape[along], values), 0), along, values.ndim)
    else:
        steps = _differences(places, parse_axis(op, axis, places.ndim))
    earlier, later = _neighbours(values, along)
    return sum_((earlier + later) * steps / 2, axis)


def _horner(coefficients: Any, x: Value) -> Value:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients, np.zeros_like(x))


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Value:
    coefficients = as_input("polyval", "p", p.coeffs if isinstance(p, np.poly1d) else p)
    if not coefficients.ndim:
        raise ValueError("polyval: p must have an axis of coefficients, but is one number")
    return _horner(coefficients, as_input("polyval", "x", x))


@implements(np.sinc)
def _sinc(x: Value) -> Value:
    # Near 0, the derivatives of the quotient lose all their digits.
    angle = widened(x) * math.pi
    is_near = abs(angle) < _SINC_SERIES_LIMIT
    near, far = where(is_near, angle, 0), where(is_near, 1, angle)
    return narrowed(where(is_near, _horner(_SINC_SERIES, near * near), np.sin(far) / far), x)


def _slide(op: str, a: Any, v: Any, mode: str | None = None) -> Value:
    is_correlation = op == "correlate"
    mode = ("valid" if is_correlation else "full") if mode is None else mode
    first, second = as_vector(op, "a", a), as_vector(op, "v", v)
    if 0 in (first.shape[0], second.shape[0]):
        raise ValueError(f"{op}: a and v cannot be empty, but have shapes {first.shape} and {second.shape}")
    second = conjugate(flip(second)) if is_correlation else second
    (n,), (m,) = first.shape, second.shape
    shorter, longer = minimum(n, m), maximum(n, m)
    # Where v is the longer, NumPy correlates the other way round and reverses the result.
    centre = (shorter - 1 + is_correlation * minimum(longer - n, 1)) // 2
    cuts = {"full": (0, n + m - 1), "same": (centre, longer), "valid": (shorter - 1, longer - shorter + 1)}
    cut = cuts[arguments.choice(op, "mode", mode, tuple(cuts))]
    x, w = sorted((first, second), key=lambda vector: -math.inf if isinstance(vector.size, Dim) else -vector.size)
    if isinstance(w.size, Dim):
        raise ValueError(f"{op}: the length of a or of v must be known")
    return _convolution(op, x, w, *cut)


implements_each(_slide, "convolve", "correlate")


def _convolution(op: str, x: Value, w: Value, start: Size, size: Size) -> Value:
    """So many elements of the full convolution, from `start` on."""
    taps, dtype = w.size, common_dtype(x, w)
    if isinstance(x.size, Dim):
        pads = taps - 1, taps - 1
    else:
        pads, start = (taps - 1 - start, start + size - x.size), 0
    if is_inexact(dtype):
        window = Window.parse(op, 1, taps, padding=[pads])
        y = ravel(by_parts(Conv(window), *(reshape(cast(v, dtype), (1, 1, -1)) for v in (x, flip(w)))))
    else:  # Integers wrap round exactly, which `Conv` in floats would not.
        y = sum_(sliding_window_view(np.pad(cast(x, INT64), pads), taps) * cast(flip(w), INT64), -1)
    return cast(slice_axis(y, 0, start, size), dtype)
