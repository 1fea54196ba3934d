"""`resize`: the public face of `Resample`, in all of its conventions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import MAX_ARGUMENT, SizeArgument
from stridewise.core.dims import Shape, Size, float_quotient
from stridewise.core.messages import quoted
from stridewise.core.node import Value
from stridewise.core.spec import spatial_axes
from stridewise.core.values import as_value
from stridewise.ops.array.creation import full_like
from stridewise.ops.general import parse_axes
from stridewise.ops.math.elementwise import where
from stridewise.ops.window.interpolation import COORDINATES, MODES, ROUNDINGS
from stridewise.ops.window.resample import Resample

FITS = ("stretch", "not_larger", "not_smaller")


def resize(
    x: ArrayLike,
    size: SizeArgument | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    mode: str = "linear",
    coordinates: str = "half_pixel",
    rounding: str = "half_up",
    antialias: bool = False,
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    fit: str = "stretch",
    region: Sequence[Sequence[float]] | None = None,
    fill: float = 0.0,
    axes: int | Sequence[int] | None = None,
    channels_last: bool = False,
) -> Value:
    """Resize `x` to a `size` or by a `scale`. The spatial axes are resized, unless `axes` names others.

    `mode` is "nearest", "linear", "cubic", "lanczos3", "lanczos5", "mitchell", "gaussian" or "area". `antialias`
    widens the filter on an axis that shrinks. `coordinates` says where the outputs lie among the input's cells, and
    `rounding` which cell "nearest" takes. With `fit` set to "not_larger" or "not_smaller", the aspect ratio is kept
    and `size` is a bound. `region` crops each axis to a (start, end) pair from 0 to 1; outputs outside the image
    are `fill`.
    """
    name = "resize"
    image, last = as_value(name, "x", x), arguments.flag(name, "channels_last", channels_last)
    if axes is None:
        arguments.spatial_rank(name, "x", image.shape)
    chosen = spatial_axes(image.ndim, last) if axes is None else parse_axes(name, axes, image.ndim)
    lengths = tuple(image.shape[axis] for axis in chosen)
    if (size is None) == (scale is None):
        raise TypeError(f"{name}: takes either size or scale, but got size={quoted(size)} and scale={quoted(scale)}")
    if arguments.choice(name, "fit", fit, FITS) != "stretch" and size is None:
        raise ValueError(f"{name}: fit={fit!r} needs a size to fit")
    if 0 in lengths:
        raise ValueError(f"{name}: x has shape {image.shape}, so there are no cells to resize")
    if size is None:
        scales = [_factor(entry) for entry in arguments.entries(name, "scale", scale, len(chosen))]
        target = tuple(map(_scaled, lengths, scales))
    else:
        target, scales = fitted(name, lengths, arguments.sizes(name, "size", size, len(chosen)), fit)
    if 0 in target:
        raise ValueError(f"{name}: x has shape {image.shape}, so the result would have the sizes {target}")
    op = Resample(
        chosen,
        target,
        arguments.choice(name, "mode", mode, MODES),
        arguments.choice(name, "coordinates", coordinates, list(COORDINATES)),
        arguments.choice(name, "rounding", rounding, list(ROUNDINGS)),
        tuple(scales) if any(factor is not None and factor % 1 for factor in scales) else None,
        _finite("cubic_coefficient", cubic_coefficient),
        arguments.flag(name, "exclude_outside", exclude_outside),
        arguments.flag(name, "antialias", antialias),
        None if region is None else _region(region, len(chosen)),
    )
    if arguments.real(name, "fill", fill) == 0 or region is None:
        return op(image)
    return where(op(full_like(image, 1)) == 0, float(fill), op(image))


def fitted(op: str, lengths: Shape, sizes: Shape, fit: str) -> tuple[Shape, list[Any]]:
    """The result's sizes under one of `FITS`, and the scale of each axis if that sets one."""
    if fit == "stretch":
        return sizes, [None] * len(sizes)
    if not all(isinstance(size, int) for size in (*lengths, *sizes)):
        raise ValueError(f"{op}: keeping the aspect ratio needs known sizes, but got {lengths} and {sizes}")
    ratios = [int(goal) / int(length) for goal, length in zip(sizes, lengths, strict=True)]
    scale = min(ratios) if fit == "not_larger" else max(ratios)
    return tuple(int(scale * int(length) + 0.5) for length in lengths), [scale] * len(sizes)


def _scaled(length: Size, scale: float) -> Size:
    """The product is rounded to float32, as in ONNX. So 0.29 of 100 cells are 29, and not 28."""
    top, bottom = float(np.float32(scale)).as_integer_ratio()
    return length * top if bottom == 1 else float_quotient(length * top, bottom, 24)


def _factor(value: Any) -> float:
    if not 1 / MAX_ARGUMENT <= (factor := arguments.real("resize", "scale", value)) <= MAX_ARGUMENT:
        raise ValueError(f"resize: scale must be from 1/{MAX_ARGUMENT} to {MAX_ARGUMENT}, but is {factor}")
    return factor


def _finite(name: str, value: Any) -> float:
    if not math.isfinite(number := arguments.real("resize", name, value)):
        raise ValueError(f"resize: {name} must be finite, but is {number}")
    return number


def _region(pairs: Any, rank: int) -> tuple[tuple[float, float], ...]:
    if not arguments.is_sequence(pairs) or [arguments.is_sequence(pair) and len(pair) for pair in pairs] != [2] * rank:
        raise ValueError(f"resize: region needs a (first, last) pair for each of {rank} axes, but is {quoted(pairs)}")
    return tuple((_finite("region", first), _finite("region", last)) for first, last in pairs)
