"""Grey morphology: erosion and dilation, and what is made of them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core.dtypes import DType, native_order
from stridewise.core.node import Node, Value
from stridewise.ndimage._arguments import Output, as_array, parse_axes, parse_output, per_axis
from stridewise.ndimage._lazy import lazy_on_dask
from stridewise.ndimage._order import Modes, Sizes, as_footprint, extreme, warn_of_ignored_size


class _Probe(NamedTuple):
    """The arguments that say how a function erodes and dilates."""

    name: str
    size: Any
    footprint: Any
    structure: Any
    mode: Any
    cval: Any
    origin: Any
    axes: Any

    def image(self, input: Any) -> Value:
        if self.size is None and self.footprint is None and self.structure is None:
            raise ValueError(f"{self.name}: size, footprint, or structure must be specified")
        return as_array(self.name, "input", input)

    def erode(self, x: Value, output: Any = None) -> Value:
        name, size, footprint, structure, mode, cval, origin, axes = self
        return extreme(name, True, x, size, footprint, structure, output, mode, cval, origin, axes)

    def dilate(self, x: Value, output: Any = None) -> Value:
        """The maximum over the window turned round its origin."""
        name, size, footprint, structure, mode, cval, origin, axes = self
        count = len(parse_axes(name, axes, x.ndim))
        if structure is not None:
            structure = np.flip(as_array(name, "structure", structure))
            size = structure.shape
        if footprint is not None:
            footprint = np.flip(as_footprint(name, "footprint", footprint))
            size = footprint.shape
        origin = turned_origins(name, origin, per_axis(name, "the window's shape", size, count))
        return extreme(name, False, x, size, footprint, structure, output, mode, cval, origin, axes)

    def open(self, x: Value, output: Any) -> Value:
        return self.dilate(self.erode(x, self._halfway(x)), native_order(x.dtype) if output is None else output)

    def close(self, x: Value, output: Any) -> Value:
        return self.erode(self.dilate(x, self._halfway(x)), native_order(x.dtype) if output is None else output)

    def _halfway(self, x: Value) -> DType | None:
        """SciPy adds a structure to bools as bytes, and keeps those for the second step."""
        return np.dtype(np.uint8) if x.dtype == bool and self.structure is not None else None


def turned_origins(name: str, origin: Any, shape: Any) -> list[int]:
    """The origins that keep the same cell at the centre of a flipped window."""
    origins = per_axis(name, "origin", origin, len(shape))
    return [-shift - (size % 2 == 0) for shift, size in zip(origins, shape, strict=True)]


@lazy_on_dask
def grey_erosion(
    input: ArrayLike,
    size: Sizes | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
) -> Value:
    """The minimum of `input` minus `structure` over each window."""
    warn_of_ignored_size("grey_erosion", size, footprint)
    probe = _Probe("grey_erosion", size, footprint, structure, mode, cval, origin, axes)
    return probe.erode(probe.image(input), output)


@lazy_on_dask
def grey_dilation(
    input: ArrayLike,
    size: Sizes | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
) -> Value:
    """The maximum of `input` plus `structure` over each window, which is flipped."""
    warn_of_ignored_size("grey_dilation", size, footprint)
    probe = _Probe("grey_dilation", size, footprint, structure, mode, cval, origin, axes)
    return probe.dilate(probe.image(input), output)


@lazy_on_dask
def grey_opening(
    input: ArrayLike,
    size: Sizes | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
) -> Value:
    """An erosion and then a dilation, which removes bright details smaller than the window."""
    warn_of_ignored_size("grey_opening", size, footprint)
    probe = _Probe("grey_opening", size, footprint, structure, mode, cval, origin, axes)
    return probe.open(probe.image(input), output)


@lazy_on_dask
def grey_closing(
    input: ArrayLike,
    size: Sizes | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
) -> Value:
    """A dilation and then an erosion, which fills dark details smaller than the window."""
    warn_of_ignored_size("grey_closing", size, footprint)
    probe = _Probe("grey_closing", size, footprint, structure, mode, cval, origin, axes)
    return probe.close(probe.image(input), output)


@lazy_on_dask
def white_tophat(
    input: ArrayLike,
    size: Sizes | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
) -> Value:
    """`input` minus its opening: the bright details."""
    warn_of_ignored_size("white_tophat", size, footprint)
    probe = _Probe("white_tophat", size, footprint, structure, mode, cval, origin, axes)
    x = probe.image(input)
    target = parse_output(probe.name, output, x)
    opened = probe.open(x, target.dtype)
    return _difference(x, opened, opened, target)


@lazy_on_dask
def black_tophat(
    input: ArrayLike,
    size: Sizes | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
) -> Value:
    """The closing minus `input`: the dark details."""
    warn_of_ignored_size("black_tophat", size, footprint)
    probe = _Probe("black_tophat", size, footprint, structure, mode, cval, origin, axes)
    x = probe.image(input)
    target = parse_output(probe.name, output, x)
    closed = probe.close(x, target.dtype)
    return _difference(closed, x, closed, target)


@lazy_on_dask
def morphological_gradient(
    input: ArrayLike,
    size: Sizes | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
) -> Value:
    """The dilation minus the erosion. As in SciPy, only an array counts as `output`."""
    warn_of_ignored_size("morphological_gradient", size, footprint)
    probe = _Probe("morphological_gradient", size, footprint, structure, mode, cval, origin, axes)
    x = probe.image(input)
    target = parse_output(probe.name, output if isinstance(output, np.ndarray) else None, x)
    eroded = probe.erode(x, target.dtype)
    return _difference(probe.dilate(x), eroded, eroded, target)


@lazy_on_dask
def morphological_laplace(
    input: ArrayLike,
    size: Sizes | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Sizes = 0,
    *,
    axes: Sizes | None = None,
) -> Value:
    """The dilation plus the erosion, minus twice `input`. As in SciPy, only an array counts as `output`."""
    warn_of_ignored_size("morphological_laplace", size, footprint)
    probe = _Probe("morphological_laplace", size, footprint, structure, mode, cval, origin, axes)
    x = probe.image(input)
    target = parse_output(probe.name, output if isinstance(output, np.ndarray) else None, x)
    if target.dtype == bool:
        raise TypeError(f"{probe.name}: bools cannot hold the result; pass integers, or an output array of them")
    total = probe.erode(x, target.dtype)
    total += probe.dilate(x)
    total -= x
    return _difference(total, x, total, target)


def _difference(a: Value, b: Value, spare: Value, target: Output) -> Value:
    """a - b. `spare` is whichever of them has the target's type and may be overwritten."""
    subtract = np.not_equal if a.dtype == b.dtype == bool else np.subtract
    if isinstance(spare, Node):
        return target.deliver(subtract(a, b))
    return subtract(a, b, out=spare if target.array is None else target.array)
