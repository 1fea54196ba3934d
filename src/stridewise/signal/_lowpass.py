"""The low-pass filter that `resample_poly` designs: a sinc under one of the windows that SciPy names."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.messages import quoted

# On each side of the centre.
_ZERO_CROSSINGS = 10
_MOST_REMEMBERED_RATE = 1000


def _cosines(*weights: float) -> Callable[[Array], Array]:
    return lambda t: sum(weight * np.cos(n * np.pi * t) for n, weight in enumerate(weights))


def _cells(t: Array) -> Array:
    return t * (t.size // 2)


def _parzen(t: Array) -> Array:
    t = _cells(t) / (t.size / 2)
    return np.where(t <= 0.5, 1 - 6 * t**2 * (1 - t), 2 * (1 - t) ** 3)


def _tukey(t: Array, alpha: float = 0.5) -> Array:
    return (1 - np.cos(np.pi * np.minimum((1 - t) / min(alpha, 1), 1))) / 2 if alpha > 0 else np.ones_like(t)


# Each is a function of the distance t from the centre, which is 1 at the ends, and of its parameters.
_WINDOWS: dict[str, Callable[..., Array]] = {
    "barthann": lambda t: 0.62 - 0.24 * t + 0.38 * np.cos(np.pi * t),
    "bartlett": lambda t: 1 - t,
    "blackman": _cosines(0.42, 0.5, 0.08),
    "blackmanharris": _cosines(0.35875, 0.48829, 0.14128, 0.01168),
    "bohman": lambda t: (1 - t) * np.cos(np.pi * t) + np.sin(np.pi * t) / np.pi,
    "boxcar": np.ones_like,
    "cosine": lambda t: np.cos(np.pi * _cells(t) / t.size),
    "flattop": _cosines(0.21557895, 0.41663158, 0.277263158, 0.083578947, 0.006947368),
    "gaussian": lambda t, std: np.exp(-0.5 * (_cells(t) / std) ** 2),
    "general_cosine": lambda t, weights: _cosines(*weights)(t),
    "general_gaussian": lambda t, power, std: np.exp(-0.5 * (_cells(t) / std) ** (2 * power)),
    "general_hamming": lambda t, alpha: _cosines(alpha, 1 - alpha)(t),
    "hamming": _cosines(0.54, 0.46),
    "hann": _cosines(0.5, 0.5),
    "kaiser": lambda t, beta: np.kaiser(t.size, beta),
    "lanczos": np.sinc,
    "nuttall": _cosines(0.3635819, 0.4891775, 0.1365995, 0.0106411),
    "parzen": _parzen,
    "triang": lambda t: 1 - _cells(t) / (t.size // 2 + 1),
    "tukey": _tukey,
}


def lowpass(op: str, rate: int, window: Any) -> Array:
    """Taps that sum to 1, and pass 1 / `rate` of the band. The caller must not change them."""
    if isinstance(window, numbers.Real):
        window = "kaiser", window
    name, *parameters = window if isinstance(window, tuple) and window else [window]
    if not isinstance(name, str) or name not in _WINDOWS:
        raise ValueError(
            f"{op}: window is {quoted(window)}, but must be an array of taps, or name one of {', '.join(_WINDOWS)}"
        )
    is_remembered = rate <= _MOST_REMEMBERED_RATE and all(isinstance(value, numbers.Real) for value in parameters)
    try:
        return (_remembered if is_remembered else _designed)(rate, name, *parameters)
    except TypeError:
        raise ValueError(f"{op}: the window {name!r} cannot take the parameters {quoted(parameters)}") from None


def _designed(rate: int, name: str, *parameters: Any) -> Array:
    t = np.abs(np.arange(-_ZERO_CROSSINGS * rate, _ZERO_CROSSINGS * rate + 1)) / (_ZERO_CROSSINGS * rate)
    taps = np.sinc(_ZERO_CROSSINGS * t) * _WINDOWS[name](t, *parameters)
    return taps / taps.sum()


_remembered = functools.lru_cache(32)(_designed)
