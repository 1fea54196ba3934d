"""`np.fft` by the array library's own transforms, and the short-time transform."""

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import Size, ceil_div, differ, known, maximum, minimum
from stridewise.core.dtypes import accumulator, complex_dtype, float_result, is_complex, part_dtype
from stridewise.core.facts import ALL_INPUTS, WholeAxis
from stridewise.core.messages import quoted
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.overrides import implements
from stridewise.core.spec import Spec
from stridewise.core.values import as_numeric, on_device_of
from stridewise.ops.array.casts import cast
from stridewise.ops.array.complex_parts import conjugate
from stridewise.ops.array.creation import positions, positions_along
from stridewise.ops.array.gather import Gather
from stridewise.ops.array.pad import pad
from stridewise.ops.array.reshape import expand_dims, reshape
from stridewise.ops.array.slicing import concatenate, slice_axis
from stridewise.ops.general import GeneralOp, check_axes, is_negative, parse_axes, parse_axis, parse_size, replaced
from stridewise.ops.math.elementwise import elementwise, where

# The norm under which the opposite transform scales by the same factor.
_OPPOSITE: dict[str, Any] = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
_INVERSES: dict[str, Any] = {"fft": "ifft", "ifft": "fft", "rfft": "irfft", "irfft": "rfft"}

# Up to this overlap, frames are joined from slices. Those copy faster than indices, and so does their gradient.
_MOST_SLICES = 16


@register("fft")
class Fft(GeneralOp):
    """x -> NumPy's `function` of it along `axis`, for a signal of `size` samples. Nothing is padded or cut."""

    function: Literal["fft", "ifft", "rfft", "irfft"]
    axis: WholeAxis
    size: Size
    norm: Literal["backward", "ortho", "forward"] = "backward"

    linear_in = (ALL_INPUTS,)

    @property
    def label(self) -> str:
        return self.function

    @property
    def takes_complex(self) -> bool:  # type: ignore[override]
        return self.function != "rfft"

    @property
    def lengths(self) -> tuple[Size, Size]:
        """Those of the input and of the result."""
        half = self.size // 2 + 1
        return half if self.function == "irfft" else self.size, half if self.function == "rfft" else self.size

    def infer(self, x: Spec) -> Spec:
        check_axes(self.function, (self.axis,), x)
        if is_negative(self.size - 1) or differ(x.shape[self.axis], self.lengths[0]):
            raise ValueError(
                f"{self.function}: cannot transform {self.size} points along axis {self.axis} of {x.shape}"
            )
        dtype = complex_dtype(float_result(x.dtype))
        shape = replaced(x.shape, self.axis, self.lengths[1])
        return Spec(shape, part_dtype(dtype) if self.function == "irfft" else dtype)

    def compute(self, xp: ModuleType, x: Array) -> Array:
        x = x.astype(accumulator(float_result(x.dtype)), copy=False)
        return getattr(xp.fft, self.function)(x, self.size, self.axis, self.norm)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        adjoint = Fft(_INVERSES[self.function], self.axis, self.size, _OPPOSITE[self.norm])
        if self.function in ("fft", "ifft"):
            return [adjoint(dy)]
        # Half a spectrum holds once each bin that the whole holds twice.
        bins = positions_along(self.size // 2 + 1, self.axis, dy.ndim, dy)
        counts = cast(where((bins == 0) | elementwise("equal", 2 * bins, self.size), 1, 2), part_dtype(dy.dtype))
        return [adjoint(dy / counts) if self.function == "rfft" else adjoint(dy) * counts]

    def flops(self, x: Spec) -> int:
        size = int(self.size)
        return round(5 * math.prod(known(replaced(x.shape, self.axis, size))) * math.log2(size))


def transform(function: Any, a: Value, n: Any = None, axis: int = -1, norm: str | None = None) -> Value:
    """NumPy's `function` along one axis, which is cut or padded to fit `n` samples."""
    axis, scaling = (
        parse_axis(function, axis, a.ndim),
        arguments.choice(function, "norm", norm or "backward", [*_OPPOSITE]),
    )
    if function == "hfft":
        return transform("irfft", conjugate(a), n, axis, _OPPOSITE[scaling])
    if function == "ihfft":
        return conjugate(transform("rfft", a, n, axis, _OPPOSITE[scaling]))
    whole = 2 * (a.shape[axis] - 1) if function == "irfft" else a.shape[axis]
    if is_negative((size := whole if n is None else parse_size(function, "n", n)) - 1):
        raise ValueError(f"{function}: needs at least one point, but got {size} along axis {axis} of shape {a.shape}")
    op = Fft(function, axis, size, scaling)  # type: ignore[arg-type]
    return op(_fitted(a, axis, op.lengths[0]))


def _fitted(x: Value, axis: int, size: Size) -> Value:
    """Cut, or padded with zeros, at the end."""
    if (kept := minimum(x.shape[axis], size)) != x.shape[axis]:
        x = slice_axis(x, axis, 0, kept)
    return x if kept == size else pad(x, replaced(((0, 0),) * x.ndim, axis, (0, size - kept)))


def _several(function: str, a: Value, s: Any = None, axes: Any = None, norm: str | None = None) -> Value:
    if s is not None and axes is None:
        axes = range(-len(s), 0)
    axes = [parse_axis(f"{function}n", axis, a.ndim) for axis in (range(a.ndim) if axes is None else axes)]
    if s is not None and len(s) != len(axes):
        raise ValueError(f"{function}n: s is {quoted(s)}, but needs an entry for each of the axes {axes}")
    sizes = [None] * len(axes) if s is None else [a.shape[at] if n == -1 else n for n, at in zip(s, axes, strict=True)]
    # Only the last axis is halved: first on the way there, and last on the way back.
    names = [function.replace("r", "")] * (len(axes) - 1) + [function]
    steps = list(zip(names, sizes, axes, strict=False))
    for name, size, axis in steps if function == "irfft" else reversed(steps):
        a = transform(name, a, size, axis, norm)
    return a


def _two(function: str, a: Value, s: Any = None, axes: Any = (-2, -1), norm: str | None = None) -> Value:
    return _several(function, a, s, axes, norm)


for _name in (*_INVERSES, "hfft", "ihfft"):
    implements(getattr(np.fft, _name))(functools.partial(transform, _name))
for _name in _INVERSES:
    implements(getattr(np.fft, f"{_name}n"))(functools.partial(_several, _name))
    implements(getattr(np.fft, f"{_name}2"))(functools.partial(_two, _name))


def _shift(function: str, x: Value, axes: Any = None) -> Value:
    for axis in parse_axes(function, axes, x.ndim):
        size = x.shape[axis]
        cut = size // 2 if function == "ifftshift" else size - size // 2
        x = concatenate([slice_axis(x, axis, cut, size - cut), slice_axis(x, axis, 0, cut)], axis)
    return x


for _name in ("fftshift", "ifftshift"):
    implements(getattr(np.fft, _name))(functools.partial(_shift, _name))


def stft(x: ArrayLike, window: ArrayLike | int, hop: int, *, onesided: bool | None = None) -> Value:
    """The spectra, (..., frames, bins), of the frames of `x` that start `hop` samples apart along its last axis.

    `window` multiplies each frame, or is just a frame's length. Nothing is padded. `onesided` keeps the bins up to half
    the sampling rate, and is the default for real numbers.
    """
    signal, weights = as_numeric("stft", "x", x), as_numeric("stft", "window", window) if np.ndim(window) else None
    if signal.ndim == 0 or (weights is not None and weights.ndim != 1):
        raise ValueError(
            f"stft: x needs an axis and window exactly one, but they are {signal.shape} and {np.shape(window)}"
        )
    length = parse_size("stft", "window", window) if weights is None else weights.shape[0]
    if is_negative(length - 1) or is_negative(signal.shape[-1] - length):
        raise ValueError(f"stft: a frame has {length} samples, but must have from 1 to the {signal.shape[-1]} of x")
    frames = _frames(signal, length, arguments.integer("stft", "hop", hop))
    if weights is not None:
        frames = elementwise("multiply", frames, on_device_of(weights, frames))
    is_half = not is_complex(frames.dtype) if onesided is None else arguments.flag("stft", "onesided", onesided)
    if is_half and is_complex(frames.dtype):
        raise TypeError("stft: the spectrum of complex numbers has no symmetry, so it cannot be onesided")
    return transform("rfft" if is_half else "fft", frames)


def _frames(x: Value, length: Size, hop: int) -> Value:
    axis, count = x.ndim - 1, maximum((x.shape[-1] - length) // hop + 1, 0)
    overlap = ceil_div(length, hop)
    if not isinstance(overlap, int) or not 1 < overlap <= _MOST_SLICES:
        starts = expand_dims(positions(count, x), 1) * hop
        return Gather(axis)(x, elementwise("add", starts, positions(length, x)))
    rows = count + overlap - 1
    blocks = reshape(_fitted(x, axis, rows * hop), (*x.shape[:-1], rows, hop))
    pieces = [slice_axis(blocks, axis, first, count) for first in range(overlap)]
    pieces[-1] = _fitted(pieces[-1], axis + 1, length - (overlap - 1) * hop)
    return concatenate(pieces, -1)
