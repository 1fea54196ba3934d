"""The convolutions, resampling and medians of `scipy.signal`, with its signatures and results, and with gradients."""

from stridewise.signal._convolution import convolve, convolve2d, correlate, correlate2d, fftconvolve, oaconvolve
from stridewise.signal._medians import medfilt, medfilt2d
from stridewise.signal._resampling import resample_poly, upfirdn

__all__ = [
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "fftconvolve",
    "medfilt",
    "medfilt2d",
    "oaconvolve",
    "resample_poly",
    "upfirdn",
]
