"""Fourier transforms. ONNX holds the parts of complex numbers along a last axis."""

from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.dims import differ
from stridewise.core.node import Value
from stridewise.onnx.operators.registry import Site, operator, single
from stridewise.onnx.tensors import dtype_of
from stridewise.ops.array.complex_parts import Complex, parts
from stridewise.ops.array.reshape import squeeze
from stridewise.ops.array.slicing import stack
from stridewise.ops.general import parse_axis
from stridewise.ops.math.fourier import stft, transform

_MOST_BINS = 2**20


def _joined(x: Value) -> Value:
    if x.shape[-1:] not in ((1,), (2,)):
        raise ValueError(f"the last axis must be known to hold one part or two, but the shape is {x.shape}")
    return squeeze(x, -1) if x.shape[-1] == 1 else Complex()(x[..., 0], x[..., 1])


@operator("DFT", length="size", axis="fixed")
def _dft(site: Site, x: Value, length: Any = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0) -> Value:
    position = parse_axis("DFT", (-2 if site.opset >= 20 else 1) if axis is None else single(axis), x.ndim)
    function = f"{'i' * bool(inverse)}{'r' * bool(onesided)}fft"
    return stack(parts(transform(function, _joined(x), single(length), position)), -1)


@operator("STFT", hop="fixed", window="setting", length="size")
def _stft(site: Site, x: Value, hop: Any, window: Value = None, length: Any = None, *, onesided: int = 1) -> Value:
    signal = x if x.ndim == 2 else _joined(x)  # PyTorch leaves out the last axis.
    if window is None:
        window = signal.shape[1] if length is None else single(length)
    elif length is not None and differ(window.shape[0], single(length)):
        raise ValueError(f"frame_length is {single(length)}, but the window has shape {window.shape}")
    return stack(parts(stft(signal, window, single(hop), onesided=bool(onesided))), -1)


@operator("MelWeightMatrix", bands="fixed", length="fixed", rate="fixed", lowest="fixed", highest="fixed")
def _mel_weights(
    site: Site, bands: Any, length: Any, rate: Any, lowest: Any, highest: Any, *, output_datatype: int = 1
) -> Value:
    """Triangles whose corners lie on whole bins."""
    bands = arguments.integer("MelWeightMatrix", "num_mel_bins", single(bands), most=_MOST_BINS)
    length = arguments.integer("MelWeightMatrix", "dft_length", single(length), most=_MOST_BINS)
    low, high = (2595 * np.log10(1 + single(hertz) / 700) for hertz in (lowest, highest))
    mels = low + np.arange(bands + 2) * ((high - low) / (bands + 2))
    corners = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // single(rate)
    if not 0 <= corners[0] <= corners[-1] <= length // 2 + 1:
        raise ValueError(f"the band from {single(lowest)} to {single(highest)} Hz must lie below half the sample rate")
    left, peak, right, bins = corners[:-2], corners[1:-1], corners[2:], np.arange(length // 2 + 1)[:, None]
    slopes = np.where(
        bins < peak, (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    )
    return np.where(bins == peak, 1, np.maximum(slopes, 0)).astype(dtype_of(output_datatype))
