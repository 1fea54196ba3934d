"""Fourier transforms, and the functions that take complex numbers apart.

Each is wrapped to take and give parts, so that the tests of real functions reach it.
"""

import numpy as np
from hypothesis import strategies as st

import stridewise as sw

from harness import Bad, Case, Floats, Record, shapes

V, M, T = Floats((12,)), Floats((3, 4)), Floats((2, 3, 5))
NORMS = st.sampled_from([None, "backward", "ortho", "forward"])


def widened(x):
    """The half-width floats are no parts of complex numbers."""
    return x if x.dtype.itemsize > 2 else x.astype(np.float32)


def on_parts(function, takes_real=False):
    def wrapped(x, *args, **options):
        z = widened(x) if takes_real else widened(x) + 1j * widened(args[0])
        y = function(z, *args[not takes_real :], **options)
        return (y.real, y.imag) if np.iscomplexobj(y) else y

    return wrapped


@st.composite
def along_one(draw, parts):
    shape = tuple(size + 1 for size in draw(shapes(1)))
    axis, n = draw(st.integers(-len(shape), len(shape) - 1)), draw(st.none() | st.integers(1, 7))
    return Case(*[Floats(shape)] * parts, n, axis, draw(NORMS))


def along_several(parts):
    options = [{}, {"axes": (2, 0)}, {"s": (4, 3), "axes": (0, -1), "norm": "ortho"}, {"s": (-1, 6), "axes": (0, 1)}]
    return st.sampled_from([Case(*[T] * parts, **entry) for entry in options])


def record(function, cases, *bad, takes_real=False, reference=None):
    cases = st.sampled_from(cases) if isinstance(cases, list) else cases
    wrapped = (on_parts(f, takes_real) for f in (function, reference or function))
    return Record(function.__name__, *wrapped, cases, bad, examples=6)


def transform(name, cases):
    is_real = name.startswith(("r", "ih"))
    given = [M] * (2 - is_real)
    empty = {"n": 0} if name.endswith("fft") else {"s": (0, 2), "axes": (0, 1)}
    bad = Bad(Case(*given, norm="unit"), "norm must be one of"), Bad(Case(*given, **empty), "at least one point")
    return record(getattr(np.fft, name), cases(len(given)), *bad, takes_real=is_real)


def stft(x, window, hop, onesided=None):
    window = np.ones(window) if isinstance(window, int) else window
    starts = range(0, x.shape[-1] - len(window) + 1, hop)
    frames = np.stack([x[..., start : start + len(window)] * window for start in starts], -2)
    is_half = np.isrealobj(frames) if onesided is None else onesided
    bins = np.arange(len(window) // 2 + 1 if is_half else len(window))
    return frames @ np.exp(-2j * np.pi * np.outer(np.arange(len(window)), bins) / len(window))


RECORDS = [
    *(transform(name, along_one) for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")),
    *(transform(name + axes, along_several) for name in ("fft", "ifft", "rfft", "irfft") for axes in "2n"),
    *(record(f, [Case(T), Case(T, 1), Case(M, (0, -1))], takes_real=True) for f in (np.fft.fftshift, np.fft.ifftshift)),
    *(record(function, [Case(M, M), Case(M, Floats((4,)))]) for function in (np.real, np.imag, np.conjugate, np.angle)),
    record(
        sw.stft,
        [Case(V, Floats((5,)), 2), Case(T, 4, 1, onesided=False), Case(V, 3, 4), Case(Floats((2, 21)), 18, 1)],
        Bad(Case(V, 13, 1), "a frame has 13 samples"),
        Bad(Case(V, M, 1), "window exactly one"),
        Bad(Case(V, 4, 0), "hop must be at least 1"),
        Bad(Case(V, np.ones(4) * 1j, 1, onesided=True), "cannot be onesided", TypeError),
        takes_real=True,
        reference=stft,
    ),
]
