"""Resizing, grids and pixel shuffles."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import MAX_ARGUMENT, SizeArgument
from stridewise.core.dims import Shape, Size, float_quotient, maximum, product
from stridewise.core.messages import quoted
from stridewise.core.node import Value
from stridewise.core.values import as_value
from stridewise.dialects._resizing import nearest
from stridewise.dialects._shared import check_shape, of_rank
from stridewise.ops.array.reshape import reshape
from stridewise.ops.sampling import grids
from stridewise.ops.window.avg_pool import adaptive_avg_pool
from stridewise.ops.window.blocks import depth_to_space, space_to_depth
from stridewise.ops.window.resample import Resample

# The modes that blend, with the core's name and the number of spatial axes.
_BLENDS = {"linear": ("linear", 1), "bilinear": ("linear", 2), "trilinear": ("linear", 3), "bicubic": ("cubic", 2)}
_PICKS = {"nearest": "asymmetric", "nearest-exact": "half_pixel_unshifted"}


def interpolate(
    input: ArrayLike,
    size: SizeArgument | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    """Resize one to three spatial axes, to a `size` or by a `scale_factor`."""
    name = "interpolate"
    x, smooths = as_value(name, "input", input), arguments.flag(name, "antialias", antialias)
    space, axes = x.shape[2:], tuple(range(2, x.ndim))
    blend, rank = _BLENDS.get(arguments.choice(name, "mode", mode, [*_PICKS, *_BLENDS, "area"]), (None, len(space)))
    if not 1 <= len(space) <= 3 or rank != len(space) or 0 in space:
        axes_taken = rank + 2 if blend else "3 to 5"
        raise ValueError(f"{name}: input has shape {x.shape}, but mode={mode!r} takes {axes_taken} axes, with cells")
    if align_corners is not None and not blend:
        raise ValueError(f"{name}: align_corners can only be set in the modes {', '.join(map(repr, _BLENDS))}")
    if smooths and not (blend and rank == 2):
        raise ValueError(f"{name}: antialias can only be set in the modes 'bilinear' and 'bicubic'")
    out, scales = _sizes_and_scales(name, space, size, scale_factor, recompute_scale_factor)
    if not blend:
        return adaptive_avg_pool(x, out) if mode == "area" else nearest(x, axes, out, _PICKS[mode], scales)
    is_aligned = align_corners is not None and arguments.flag(name, "align_corners", align_corners)
    if smooths:
        # Here aligned corners change only the scale, and an axis that keeps its size is left alone.
        scales = tuple(map(_aligned_scale, space, out)) if is_aligned else _unless_kept(scales, space, out)
        return Resample(axes, out, blend, scale=scales, cubic_coefficient=-0.5, exclude_outside=True, antialias=True)(x)
    if is_aligned:
        return Resample(axes, out, blend, "align_corners")(x)
    return Resample(axes, out, blend, scale=_unless_kept(scales, space, out) if blend == "linear" else scales)(x)


def grid_sample(
    input: ArrayLike,
    grid: ArrayLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Value:
    """The values of an image or volume at the points of `grid`, whose coordinates go from -1 to 1, x first."""
    name = "grid_sample"
    x, is_aligned = as_value(name, "input", input), _is_aligned(name, align_corners)
    arguments.choice(name, "mode", mode, ("bilinear", "nearest", "bicubic"))
    if x.ndim not in (4, 5) or (mode, x.ndim) == ("bicubic", 5):
        raise ValueError(f"{name}: input has shape {x.shape}, but must have 4 axes, or 5 unless mode is 'bicubic'")
    return grids.grid_sample(
        x,
        of_rank(name, "grid", grid, x.ndim),
        mode=mode.removeprefix("bi"),
        padding_mode=grids.padding_mode_named(name, padding_mode, is_aligned),
        align_corners=is_aligned,
    )


def affine_grid(theta: ArrayLike, size: Sequence[Size], align_corners: bool | None = None) -> Value:
    """The grid that applies the matrices `theta` to an image or volume whose whole shape is `size`."""
    name = "affine_grid"
    if not arguments.is_sequence(size) or len(size) not in (4, 5):
        raise ValueError(f"{name}: size must be (N, C, H, W) or (N, C, D, H, W), but is {quoted(size)}")
    matrices, (batch, _, *space) = as_value(name, "theta", theta), arguments.sizes(name, "size", size, len(size))
    check_shape(name, "theta", matrices.shape, (batch, len(space), len(space) + 1))
    return grids.affine_grid(matrices, space, align_corners=_is_aligned(name, align_corners))


def pixel_shuffle(input: ArrayLike, upscale_factor: int) -> Value:
    """(..., C * r * r, H, W) -> (..., C, H * r, W * r)"""
    return _shuffled("pixel_shuffle", depth_to_space, input, "upscale_factor", upscale_factor)


def pixel_unshuffle(input: ArrayLike, downscale_factor: int) -> Value:
    """The inverse of `pixel_shuffle`."""
    return _shuffled("pixel_unshuffle", space_to_depth, input, "downscale_factor", downscale_factor)


def _shuffled(op: str, move: Callable[..., Value], input: Any, name: str, factor: Any) -> Value:
    x = as_value(op, "input", input)
    if x.ndim < 3:
        raise ValueError(f"{op}: input has shape {x.shape}, but must have at least 3 axes")
    y = move(reshape(x, (product(x.shape[:-3]), *x.shape[-3:])), arguments.integer(op, name, factor), mode="CRD")
    return reshape(y, (*x.shape[:-3], *y.shape[1:]))


def _is_aligned(op: str, align_corners: Any) -> bool:
    return align_corners is not None and arguments.flag(op, "align_corners", align_corners)


def _sizes_and_scales(op: str, space: Shape, size: Any, scale_factor: Any, recompute: Any) -> tuple[Shape, Any]:
    """The scales are None where they are just the ratios of the sizes."""
    if (size is None) == (scale_factor is None):
        raise ValueError(f"{op}: takes either size or scale_factor, but got {quoted(size)} and {quoted(scale_factor)}")
    if size is not None:
        if recompute:
            raise ValueError(f"{op}: recompute_scale_factor has no meaning with a size")
        return arguments.sizes(op, "size", size, len(space)), None
    given = arguments.entries(op, "scale_factor", scale_factor, len(space))
    scales = tuple(arguments.real(op, "scale_factor", factor) for factor in given)
    if not all(0 < factor <= MAX_ARGUMENT for factor in scales) or 0 in (out := tuple(map(_scaled, space, scales))):
        raise ValueError(f"{op}: scale_factor {scales} must be finite, and leave a cell of each axis of {space}")
    return out, None if recompute or not any(factor % 1 for factor in scales) else scales


def _scaled(cells: Size, factor: float) -> Size:
    if isinstance(cells, int):
        return math.floor(cells * factor)
    top, bottom = factor.as_integer_ratio()
    return cells * top if bottom == 1 else float_quotient(cells * top, bottom, 53)


def _unless_kept(scales: Any, space: Shape, out: Shape) -> Any:
    return scales and tuple(1.0 if n == m else factor for factor, n, m in zip(scales, space, out, strict=True))


def _aligned_scale(cells: Size, outputs: Size) -> Any:
    """Of a single output, PyTorch takes the step for 0."""
    return float(MAX_ARGUMENT) if outputs == 1 else (maximum(outputs - 1, 1), maximum(cells - 1, 1))
