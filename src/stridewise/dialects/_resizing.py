"""The frameworks' conventions for resizing."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stridewise.core import arguments
from stridewise.core.dims import Shape, maximum
from stridewise.core.dtypes import FLOAT32, FLOAT64, INT64, DType, is_float
from stridewise.core.node import Value
from stridewise.core.values import on_device_of
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import positions
from stridewise.ops.window.resample import Resample
from stridewise.ops.window.resize import resize

# The methods of TensorFlow, in the order of ND4J's codes for them, and the core's modes.
METHODS = {
    "bilinear": "linear",
    "nearest": "nearest",
    "bicubic": "cubic",
    "area": "area",
    "gaussian": "gaussian",
    "lanczos3": "lanczos3",
    "lanczos5": "lanczos5",
    "mitchellcubic": "mitchell",
}

# For "nearest": how far an output lies into its own cell, and what is added before rounding down.
_SHIFTS = {"asymmetric": (0, 0), "half_pixel_unshifted": (0.5, 0), "align_corners": (0, 0.5)}


def nearest(
    x: Value,
    axes: Sequence[int],
    size: Shape,
    coordinates: str,
    scales: Sequence[float] | None = None,
    precision: DType = FLOAT32,
) -> Value:
    """Copy cells of any type. Frameworks multiply by a step rounded to `precision`, and so may miss a cell's edge."""
    rounding = "half_up" if coordinates == "align_corners" else "floor"
    whole = Resample(tuple(axes), size, "nearest", coordinates, rounding, None if scales is None else tuple(scales))
    lines = [
        replace(whole, axes=(0,), size=(outputs,), scale=None if scales is None else (scales[position],))
        for position, outputs in enumerate(size)
    ]
    strays = [
        _stray_cells(line, x.shape[axis], precision) if all(isinstance(n, int) for n in (x.shape[axis], m)) else None
        for axis, line, m in zip(axes, lines, size, strict=True)
    ]
    if is_float(x.dtype) and all(cells is None for cells in strays):
        return whole(x)
    for axis, line, cells in zip(axes, lines, strays, strict=True):
        read = cast(line(cast(positions(x.shape[axis], x), FLOAT64)), INT64) if cells is None else cells
        x = np.take(x, on_device_of(read, x), axis)
    return x


@functools.lru_cache(arguments.MAX_REMEMBERED)
def _stray_cells(line: Resample, cells: int, precision: DType) -> NDArray[np.int64] | None:
    """The cells that a framework reads, if they are not those of `line`."""
    exact, outputs, real = line(np.arange(cells, dtype=FLOAT64)), int(line.size[0]), precision.type
    ends = int(line.coordinates == "align_corners" and outputs > 1)
    scales: Any = line.scale
    step = real(1 / scales[0]) if scales else real(cells - ends) / real(outputs - ends)
    inside, before_floor = _SHIFTS[line.coordinates]
    places = (np.arange(outputs, dtype=precision) + real(inside)) * step
    read = np.minimum(np.floor(places.astype(FLOAT64) + before_floor), cells - 1).astype(INT64)
    return None if np.array_equal(read, exact) else read


def resize_image(
    op: str, image: Value, size: Shape, method: str, coordinates: str = "half_pixel", antialias: bool = False
) -> Value:
    """(..., H, W, C) as TensorFlow and ND4J resize it. `coordinates` may also be "asymmetric" or "align_corners"."""
    if image.ndim not in (3, 4) or 0 in image.shape[-3:-1]:
        raise ValueError(f"{op}: the image has shape {image.shape}, but must be (H, W, C) or (N, H, W, C), with cells")
    axes, is_centred = (image.ndim - 3, image.ndim - 2), coordinates == "half_pixel"
    if method == "nearest":
        return nearest(image, axes, size, "half_pixel_unshifted" if is_centred else coordinates)
    x = image if is_float(image.dtype) else cast(image, FLOAT32)
    if method == "area":
        scales = _aligned_scales(x.shape[-3:-1], size) if coordinates == "align_corners" else None
        return Resample(axes, size, "area", scale=scales)(x)
    return resize(
        x,
        size,
        axes=axes,
        mode=METHODS[method],
        coordinates=coordinates,
        antialias=antialias,
        cubic_coefficient=-0.5 if is_centred else -0.75,
        exclude_outside=is_centred,
    )


def _aligned_scales(space: Shape, size: Shape) -> tuple[Any, ...]:
    """The ratios of the distances between the end cells. A single output keeps the ratio of the sizes."""
    return tuple((1, n) if m == 1 else (maximum(m - 1, 1), maximum(n - 1, 1)) for n, m in zip(space, size, strict=True))
