"""The filters of `scipy.ndimage`, with its signatures, results and errors, and with gradients."""

from stridewise.ndimage._derivatives import generic_gradient_magnitude, generic_laplace, laplace, prewitt, sobel
from stridewise.ndimage._gaussian import (
    gaussian_filter,
    gaussian_filter1d,
    gaussian_gradient_magnitude,
    gaussian_laplace,
)
from stridewise.ndimage._interpolation import affine_transform, map_coordinates, rotate, shift, zoom
from stridewise.ndimage._linear import convolve, convolve1d, correlate, correlate1d, uniform_filter, uniform_filter1d
from stridewise.ndimage._splines import spline_filter, spline_filter1d

__all__ = [
    "affine_transform",
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "generic_gradient_magnitude",
    "generic_laplace",
    "laplace",
    "map_coordinates",
    "prewitt",
    "rotate",
    "shift",
    "sobel",
    "spline_filter",
    "spline_filter1d",
    "uniform_filter",
    "uniform_filter1d",
    "zoom",
]
