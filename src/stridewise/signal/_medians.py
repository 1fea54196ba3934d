"""Median filters with zeros round the input."""

import warnings
from typing import Any

from numpy.typing import ArrayLike

from stridewise.core.messages import quoted
from stridewise.core.node import Value
from stridewise.ndimage import median_filter
from stridewise.ndimage._arguments import as_array, is_per_axis


def medfilt(volume: ArrayLike, kernel_size: Any = None) -> Value:
    """The median of an odd number of neighbours along each axis, by default 3."""
    x = _real_array("medfilt", "volume", volume)
    x = x if x.ndim else x.reshape(1)
    sizes = _parse_sizes("medfilt", kernel_size, x.ndim)
    if any(isinstance(cells, int) and size > cells for size, cells in zip(sizes, x.shape, strict=True)):
        warnings.warn("kernel_size exceeds volume extent: medfilt pads the volume with zeros", stacklevel=2)
    return median_filter(x, sizes, mode="constant")


def medfilt2d(input: ArrayLike, kernel_size: Any = 3) -> Value:
    """`medfilt` for a matrix."""
    x = _real_array("medfilt2d", "input", input)
    if x.ndim != 2:
        raise ValueError(f"medfilt2d: input must be a 2-D array, but has shape {x.shape}")
    return median_filter(x, _parse_sizes("medfilt2d", kernel_size, 2), mode="constant")


def _real_array(op: str, name: str, value: Any) -> Value:
    try:
        return as_array(op, name, value)
    except TypeError as error:  # SciPy's is a ValueError here.
        raise ValueError(f"{error}; dtype={getattr(value, 'dtype', 'object')} is not supported by {op}") from None


def _parse_sizes(op: str, kernel_size: Any, ndim: int) -> list[int]:
    sizes = list(kernel_size) if is_per_axis(kernel_size) else [3 if kernel_size is None else kernel_size] * ndim
    if len(sizes) != ndim or any(size < 1 or size % 2 != 1 for size in sizes):
        raise ValueError(f"{op}: kernel_size should be odd and positive on each of {ndim} axes: {quoted(kernel_size)}")
    return [int(size) for size in sizes]
