"""The linear filters of SciPy, slow and plain, in float64. It shares no code with the package."""

import numpy as np

PAD_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}


def correlate(x, w, mode="reflect", cval=0.0, origin=0, *, skips_zeros=True):
    x, w = (np.asarray(a, complex if np.iscomplexobj(a) else float) for a in (x, np.conj(w)))
    befores = np.array(w.shape) // 2 + origin
    pads = [(before, taps - 1 - before) for before, taps in zip(befores, w.shape, strict=True)]
    padded = np.pad(x, pads, PAD_MODES[mode], **({"constant_values": cval} if mode == "constant" else {}))
    y = np.zeros(x.shape, np.result_type(x, w))
    for tap in np.ndindex(w.shape):
        if w[tap] != 0 or not skips_zeros:
            y += w[tap] * padded[tuple(slice(t, t + size) for t, size in zip(tap, x.shape, strict=True))]
    return y


def convolve(x, w, origin=0, **options):
    return correlate(x, np.flip(w).conj(), origin=np.array(w.shape) % 2 - 1 - origin, **options)


def correlate1d(x, w, axis=-1, origin=0, **options):
    is_axis = np.arange(x.ndim) == axis % x.ndim
    return correlate(x, np.reshape(w, np.where(is_axis, -1, 1)), origin=origin * is_axis, skips_zeros=False, **options)


def separable(x, vectors, mode="reflect", cval=0.0, origin=0, stored=lambda x: x):
    """`vectors` maps axes to weights, in the order of the passes. `stored` casts each pass's result."""
    modes, origins = np.broadcast_to(mode, x.ndim), np.broadcast_to(origin, x.ndim)
    for axis, w in vectors.items():
        x = stored(correlate1d(x, w, axis, origins[axis], mode=modes[axis], cval=cval))
    return x


def uniform_filter(x, size, mode="reflect", cval=0.0, origin=0, stored=lambda x: x):
    for axis, taps in enumerate(np.broadcast_to(size, x.ndim)):
        x = stored(separable(x, {axis: np.ones(taps)}, mode, cval, origin) / taps)
    return x


def bell(sigma, radius, order):
    offsets = np.arange(-radius, radius + 1) / sigma
    weights = np.exp(-(offsets**2) / 2)
    return weights / weights.sum() * np.polynomial.HermiteE.basis(order)(offsets) / sigma**order


def gaussian_filter(x, sigma, order=0, radius=None, **options):
    entries = enumerate(zip(np.broadcast_to(sigma, x.ndim), np.broadcast_to(order, x.ndim), strict=True))
    return separable(x, {a: bell(s, radius or int(4 * s + 0.5), n) for a, (s, n) in entries if s}, **options)


def gaussian_laplace(x, sigma, **options):
    return sum(gaussian_filter(x, sigma, 2 * order, **options) for order in np.eye(x.ndim, dtype=int))


def gaussian_gradient_magnitude(x, sigma, **options):
    return np.sqrt(sum(gaussian_filter(x, sigma, order, **options) ** 2 for order in np.eye(x.ndim, dtype=int)))


def sobel(x, axis=-1, **options):
    others = {a: [1, 2, 1] for a in range(x.ndim) if a != axis % x.ndim}
    return separable(x, {axis % x.ndim: [-1, 0, 1]} | others, **options)


def laplace(x, **options):
    return sum(separable(x, {axis: [1, -2, 1]}, **options) for axis in range(x.ndim))


def upfirdn(h, x, up, down, axis):
    def along(cells):
        spread = np.zeros((len(cells) - 1) * up + 1, np.result_type(cells, float))
        spread[::up] = cells
        return np.convolve(spread, h)[::down]

    return np.apply_along_axis(along, axis, x)
