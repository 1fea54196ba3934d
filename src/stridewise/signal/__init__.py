"""The convolutions and resampling of `scipy.signal`, with its signatures and results, and with gradients."""

from stridewise.signal._convolution import convolve, convolve2d, correlate, correlate2d, fftconvolve, oaconvolve
from stridewise.signal._resampling import resample_poly, upfirdn

__all__ = [
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "fftconvolve",
    "oaconvolve",
    "resample_poly",
    "upfirdn",
]
