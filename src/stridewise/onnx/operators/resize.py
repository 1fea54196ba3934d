"""Resize, and the Upsample that it replaced."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.dims import Shape, Size, product
from stridewise.core.dtypes import FLOAT32, INT64
from stridewise.core.node import Value
from stridewise.onnx.operators.registry import Ints, Site, Sizes, operator
from stridewise.onnx.symbolic import TRUE, Ratio
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import positions
from stridewise.ops.array.gather import take
from stridewise.ops.array.reshape import ravel, reshape
from stridewise.ops.general import parse_axes
from stridewise.ops.window.resample import Resample
from stridewise.ops.window.resize import FITS, fitted

# ONNX's names for the conventions of `Resample`. Saving reads these tables backwards.
COORDINATES = {
    "half_pixel": "half_pixel",
    "half_pixel_symmetric": "half_pixel_symmetric",
    "pytorch_half_pixel": "half_pixel_or_first",
    "tf_half_pixel_for_nn": "half_pixel_unshifted",
    "align_corners": "align_corners",
    "tf_crop_and_resize": "align_corners",
    "asymmetric": "asymmetric",
}
ONNX_MODES = ("nearest", "linear", "cubic")
ROUNDINGS = {"round_prefer_floor": "half_down", "round_prefer_ceil": "half_up", "floor": "floor", "ceil": "ceil"}

# Weights do not add up to exactly 1, least of all in the float32 of a saved model.
_BLENDING_ERROR = 1e-4

# Any useful float32 scale is a whole number of these parts.
_UNIT = Ratio(2**48)


@operator("Resize", since=11, roi="fixed", scales="size", sizes="size")
def _resize(
    site: Site,
    x: Value,
    roi: Sequence[float] | None = None,
    scales: Sequence[Any] | None = None,
    sizes: Sizes | None = None,
    *,
    axes: Ints | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    antialias: int = 0,
    extrapolation_value: float = 0.0,
) -> Value:
    chosen = parse_axes("Resize", axes, x.ndim)
    lengths = tuple(x.shape[axis] for axis in chosen)
    if bool(scales) == bool(sizes) or len(scales or sizes or ()) != len(chosen):
        raise ValueError(f"needs either scales or sizes for {len(chosen)} axes, but got {scales} and {sizes}")
    if scales:
        size, factors = tuple(map(scaled, lengths, scales)), list(scales)
    else:
        size, factors = _fitted(lengths, tuple(sizes or ()), keep_aspect_ratio_policy)
    convention = arguments.choice("Resize", "the coordinate mode", coordinate_transformation_mode, list(COORDINATES))
    regions = [(0.0, 1.0)] * len(chosen)
    if cropping := convention == "tf_crop_and_resize":
        if roi is None or len(roi) != 2 * len(chosen):
            raise ValueError(f"tf_crop_and_resize needs a roi with two entries per axis, but got {roi}")
        regions = list(zip(roi, roi[len(chosen) :], strict=False))

    def changes(i: int) -> bool:
        return size[i] != lengths[i] or factors[i] not in (1, None) or regions[i] != (0, 1)

    changed = sorted(filter(changes, range(len(chosen))), key=chosen.__getitem__)
    if not changed:
        return x
    # A scale places the outputs differently from the sizes only where it does not give a whole size.
    scale = [factors[i] for i in changed]
    is_placed = any(isinstance(factor, Ratio) or (factor is not None and factor % 1) for factor in scale)
    y = Resample(
        tuple(chosen[i] for i in changed),
        tuple(size[i] for i in changed),
        arguments.choice("Resize", "mode", mode, ONNX_MODES),
        COORDINATES[convention],
        ROUNDINGS[arguments.choice("Resize", "nearest_mode", nearest_mode, list(ROUNDINGS))],
        tuple(((s * _UNIT).floor().top, _UNIT.top) if isinstance(s, Ratio) else s for s in scale)
        if is_placed
        else None,
        cubic_coeff_a,
        bool(exclude_outside),
        bool(antialias),
        tuple(regions[i] for i in changed) if cropping else None,
    )
    if mode == "nearest" and x.dtype.kind in "iu" and x.dtype.itemsize == 8 and not cropping:
        # Resampling is in float64, which would round a large integer, so it moves only the positions.
        return take(ravel(x), cast(y(reshape(positions(product(x.shape), x), x.shape)), INT64), 0)
    result = y(x)
    if cropping and extrapolation_value != 0:
        result = np.where(y(np.ones_like(x)) == 0, extrapolation_value, result)
    if x.dtype.kind in "iu" and mode != "nearest":
        whole = np.rint(result)
        # ONNX Runtime rounds a plain linear blend towards zero, and the others to the nearest.
        if mode == "linear" and not antialias:
            whole = np.where(abs(result - whole) < _BLENDING_ERROR, whole, result)
        result = np.clip(whole, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return cast(result, x.dtype)


@operator("Resize", "Upsample", scales="size")
def _upsample(site: Site, x: Value, scales: Sequence[Any], *, mode: str = "nearest") -> Value:
    options: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    # These opsets leave the rounding open. ONNX Runtime rounds up on the axes that shrink, which only Resize allows.
    if mode == "nearest" and site.opset >= 10:
        shrunk = [Ratio.of(scale).minimum(TRUE).plain() for scale in scales]
        x = _resize(site, x, None, shrunk, nearest_mode="ceil", **options)
        scales = [Ratio.of(scale).maximum(TRUE).plain() for scale in scales]
    return _resize(site, x, None, scales, nearest_mode="floor", **options)


def scaled(length: Size, scale: float | Ratio) -> Size:
    """The length times the scale in float32, rounded down."""
    if isinstance(scale, float) and not 0 < scale < math.inf:
        raise ValueError(f"each scale must be above 0, but one is {scale}")
    factor = Ratio.of(scale).rounded(FLOAT32) if isinstance(scale, float) else scale
    # Whole multiples are exact at any length, known or not.
    return length * factor.top if factor.bottom == 1 else Ratio(length).times(factor, FLOAT32).floor().top


def _fitted(lengths: Shape, sizes: Shape, policy: str) -> tuple[Shape, list[Any]]:
    """The output's sizes under an aspect ratio policy, and the scale of each axis if that sets one."""
    is_known = all(isinstance(size, int) for size in (*lengths, *sizes))
    if arguments.choice("Resize", "keep_aspect_ratio_policy", policy, FITS) == "stretch" or is_known:
        return fitted("Resize", lengths, sizes, policy)
    ratios = [Ratio(goal, length) for goal, length in zip(sizes, lengths, strict=True)]
    scale = functools.reduce(Ratio.minimum if policy == "not_larger" else Ratio.maximum, ratios)
    return tuple((scale * Ratio(length) + Ratio(1, 2)).floor().top for length in lengths), [scale] * len(sizes)
