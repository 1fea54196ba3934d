"""Gaussian smoothing, and the derivatives of the smoothed array."""

import functools
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.values import on_device_of
from stridewise.ndimage._arguments import (
    as_array,
    on_all_axes,
    parse_axes,
    parse_axis,
    parse_mode,
    parse_modes,
    parse_output,
    per_axis,
)
from stridewise.ndimage._derivatives import over_axes
from stridewise.ndimage._lazy import lazy_on_dask
from stridewise.ndimage._linear import Pass, is_complex, run
from stridewise.ops.filters.linear import SeparableFilter, check_taps

# An axis with no larger a sigma is left alone.
_NO_SMOOTHING = 1e-15
_LONGEST_REMEMBERED_RADIUS = 1024
_PLAIN = frozenset([int, float, str, type(None)])


class Bell(NamedTuple):
    """A Gaussian, cut off `radius` cells from its centre."""

    sigma: Any
    radius: int

    def along(self, axis: int, border: str) -> Pass:
        return Pass(axis, (self.radius, self.radius), border)

    def weights(self, order: int) -> Value:
        is_remembered = not isinstance(self.sigma, Node) and self.radius <= _LONGEST_REMEMBERED_RADIUS
        return (_remembered_weights if is_remembered else _weights)(self.sigma, self.radius, order)


@lazy_on_dask
def gaussian_filter1d(
    input: ArrayLike,
    sigma: Any,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Value:
    """Convolve one axis with a Gaussian, or its derivative of some `order`, out to `radius` or `truncate` sigmas."""
    op = "gaussian_filter1d"
    x, bell = as_array(op, "input", input, allow_complex=True), _parse_bell(op, sigma, truncate, radius)
    target = parse_output(op, output, x, is_complex=is_complex(x))
    window = bell.along(parse_axis(op, axis, x.ndim), parse_mode(op, mode))
    return run(SeparableFilter, [window], x, [bell.weights(_parse_order(op, order))], target, cval)


@lazy_on_dask
def gaussian_filter(
    input: ArrayLike,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Value:
    """`gaussian_filter1d` along each axis. With a `radius`, `sigma` may be a node and has a gradient."""
    op = "gaussian_filter"
    x = as_array(op, "input", input, allow_complex=True)
    target, axes = parse_output(op, output, x, is_complex=is_complex(x)), parse_axes(op, axes, x.ndim)
    given = sigma, order, mode, truncate, radius
    passes, bells = (_remembered_passes if _PLAIN.issuperset(map(type, given)) else _passes)(op, axes, *given)
    return run(SeparableFilter, passes, x, [bell.weights(n) for bell, n in bells], target, cval)


def _passes(
    op: str, axes: Sequence[int], sigma: Any, order: Any, mode: Any, truncate: float, radius: Any
) -> tuple[list[Pass], list[tuple[Bell, int]]]:
    """The passes, and each one's Gaussian and order."""
    orders, borders = per_axis(op, "order", order, len(axes)), parse_modes(op, mode, len(axes))
    bells = _parse_bells(op, per_axis(op, "sigma", sigma, len(axes)), truncate, radius).items()
    passes = [bell.along(axes[i], borders[i]) for i, bell in bells]
    return passes, [(bell, _parse_order(op, orders[i])) for i, bell in bells]


# Parsing takes as long as filtering a small image.
_remembered_passes = functools.lru_cache(256, typed=True)(_passes)


@lazy_on_dask
def gaussian_laplace(
    input: ArrayLike,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Value:
    """The sum of the second derivatives along the axes. It takes `truncate` and `radius` as `gaussian_filter` does."""
    op = "gaussian_laplace"
    x = as_array(op, "input", input, allow_complex=True)
    axes = parse_axes(op, axes, x.ndim)
    sigmas = per_axis(op, "sigma", sigma, len(axes))
    # SciPy pairs sigmas with `axes` only where those are fewer than all.
    sigmas = sigmas if len(axes) == x.ndim else on_all_axes(sigmas, axes, x.ndim, 0)
    return _derivatives(op, x, sigmas, 2, output, mode, cval, axes, **kwargs)


@lazy_on_dask
def gaussian_gradient_magnitude(
    input: ArrayLike,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Value:
    """The length of the first derivatives along `axes`. As in SciPy, every axis is smoothed, and has a `sigma`."""
    op = "gaussian_gradient_magnitude"
    x = as_array(op, "input", input, allow_complex=True)
    sigmas = per_axis(op, "sigma", sigma, x.ndim)
    return _derivatives(op, x, sigmas, 1, output, mode, cval, parse_axes(op, axes, x.ndim), **kwargs)


def _derivatives(
    op: str,
    x: Value,
    sigmas: Sequence[Any],
    order: int,
    output: Any,
    mode: Any,
    cval: Any,
    axes: Sequence[int],
    /,
    truncate: float = 4.0,
    radius: Any = None,
) -> Value:
    """The length of the first derivatives, or the sum of the second ones. Each takes its own axis's mode on all."""
    bells, borders = _parse_bells(op, sigmas, truncate, radius), set(parse_modes(op, mode, len(axes)))
    if bells and len(borders) == 1 and not is_complex(x) and (target := parse_output(op, output, x)).dtype.char in "fd":
        passes = [bell.along(axis, *borders) for axis, bell in bells.items()]
        weights = [bell.weights(order * (a == axis)) for axis in axes for a, bell in bells.items()]
        return run(SeparableFilter, passes, x, weights, target, cval, order == 1)

    def derivative(x: Value, axis: int, dtype: Any, mode: Any, cval: Any) -> Value:
        orders = on_all_axes([order], [axis], x.ndim, 0)
        return gaussian_filter(x, sigmas, orders, dtype, mode, cval, truncate, radius=radius)

    return over_axes(op, x, derivative, output, mode, cval, axes, norm=order == 1)


def _parse_order(op: str, order: Any) -> int:
    if operator.index(order) < 0:
        raise ValueError(f"{op}: order must be at least 0, but is {order}")
    return operator.index(order)


def _parse_bell(op: str, sigma: Any, truncate: float, radius: Any) -> Bell:
    if not isinstance(sigma, Node):
        sigma = float(sigma)
        radius = int(truncate * sigma + 0.5) if radius is None else radius
    elif radius is None or sigma.ndim:
        raise TypeError(f"{op}: a node as sigma needs a radius, which fixes the window, and one number for each axis")
    if not isinstance(radius, numbers.Integral) or int(radius) < 0:
        raise ValueError(f"{op}: radius must be a whole number of at least 0, but is {quoted(radius)}")
    check_taps(op, 2 * int(radius) + 1)
    return Bell(sigma, int(radius))


def _parse_bells(op: str, sigmas: Sequence[Any], truncate: float, radius: Any) -> dict[int, Bell]:
    """By their place among `sigmas`, those that smooth."""
    if any(map(np.iscomplexobj, sigmas)):
        raise TypeError(f"{op}: sigma must be real, but is complex")
    entries = enumerate(zip(sigmas, per_axis(op, "radius", radius, len(sigmas)), strict=True))
    return {
        i: _parse_bell(op, sigma, truncate, reach)
        for i, (sigma, reach) in entries
        if isinstance(sigma, Node) or sigma > _NO_SMOOTHING
    }


def _weights(sigma: Any, radius: int, order: int) -> Value:
    """For a correlation. A Gaussian's derivatives are itself times Hermite's polynomials, which a recurrence gives."""
    offsets, curvature = on_device_of(np.arange(-radius, radius + 1.0), sigma), 1 / (sigma * sigma)
    bell = np.exp(-0.5 * curvature * offsets**2)
    previous, current = 0, bell / bell.sum()
    for n in range(order):
        previous, current = current, curvature * (offsets * current - n * previous)
    return current


_remembered_weights = functools.lru_cache(256)(_weights)
