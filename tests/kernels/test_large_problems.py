"""Problems large enough to be cut into many boxes, blocks, chunks and tasks.

The reference would need too much memory here, so each result is checked at sampled places against its definition.
"""

import numpy as np
import pytest

import stridewise as sw
from stridewise.core.settings import override

CONVOLUTIONS = [
    ((3, 70, 41, 37), (150, 70, 3, 3), {"padding": 1}),
    ((1, 300, 9, 9), (270, 300, 3, 3), {"padding": 1}),
    ((1, 200, 14, 13), (170, 200, 3, 3), {"padding": 1}),
    ((1, 65, 8, 9), (65, 65, 1, 1), {}),
    ((1, 529, 7, 7), (529, 529, 1, 1), {}),
    ((4, 56, 29, 29), (72, 56, 3, 3), {"stride": 2, "padding": 1}),
    ((2, 3, 150, 170), (3, 1, 21, 21), {"groups": 3, "padding": 10}),
    ((70, 520, 1, 1), (264, 520, 1, 1), {}),
    ((2, 3, 150, 131), (24, 3, 7, 7), {"stride": 2, "padding": 3}),
    ((1, 40, 45, 45), (40, 40, 3, 3), {"dilation": 14, "padding": 14}),
    ((2, 96, 33, 33), (96, 4, 3, 3), {"groups": 24, "padding": 1}),
    ((2, 54, 90, 70), (54, 1, 5, 5), {"groups": 54, "padding": 2, "stride": 2}),
    ((1, 20, 9000), (20, 1, 3), {"groups": 20, "padding": 200, "dilation": 200}),
    ((1, 1, 400, 333), (1, 1, 11, 11), {"padding": 5}),
    ((1, 13, 5000), (24, 13, 31), {"padding": 15}),
    ((1, 10, 19, 23, 27), (13, 10, 3, 3, 3), {"padding": 1}),
]


def in_layout(array, channels_last):
    return np.ascontiguousarray(np.moveaxis(array, 1, -1)) if channels_last else array


def windows_of(x, kernel, stride=1, padding=0, dilation=1, fill=0):
    """A view of every window, as (N, C, *out, *kernel)."""
    axes = tuple(range(2, x.ndim))
    padded = np.pad(x, [(0, 0), (0, 0)] + [(padding, padding)] * len(axes), constant_values=fill)
    spans = np.lib.stride_tricks.sliding_window_view(padded, [(k - 1) * dilation + 1 for k in kernel], axes)
    return spans[(..., *[slice(None, None, stride)] * len(axes), *[slice(None, None, dilation)] * len(axes))]


def on_any_threads(algorithm, compute):
    results = []
    for threads in (1, 3, 64):
        with override(algorithm=algorithm, threads=threads):
            results.append(compute())
    assert all(np.array_equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True))
    return results[0]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("x_shape", "w_shape", "window"), CONVOLUTIONS)
def test_convolutions(x_shape, w_shape, window, channels_last):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, shape).astype(np.float32) for shape in (x_shape, w_shape))
    windows = windows_of(x, w.shape[2:], **{key: value for key, value in window.items() if key != "groups"})
    dy = rng.integers(-3, 4, (len(x), len(w), *windows.shape[2 : x.ndim])).astype(np.float32)

    def compute():
        y, pullback = sw.vjp(
            lambda *a: sw.conv(*a, channels_last=channels_last, **window), in_layout(x, channels_last), w
        )
        return y, *pullback(in_layout(dy, channels_last))

    exact = y, dx, dw = on_any_threads("direct-channels", compute)
    y, dx = (np.moveaxis(array, -1, 1) if channels_last else array for array in (y, dx))
    for place in rng.integers(y.shape, size=(100, y.ndim)):
        image, channel, *cell = place
        first = channel // (len(w) // window.get("groups", 1)) * w.shape[1]
        assert y[*place] == np.sum(windows[image, first : first + w.shape[1], *cell] * w[channel])
    # The gradients are the adjoints, and on integers these sums are exact.
    assert len({np.sum(a * b, dtype=np.float64) for a, b in [(y, dy), (x, dx), (w, dw)]}) == 1
    for algorithm in ["", "direct-groups", "direct-boxes", "direct-rows", "direct-flat"] if w.size < 30_000 else [""]:
        for got, want in zip(on_any_threads(algorithm, compute), exact, strict=True):
            np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * np.abs(want).max(), err_msg=algorithm)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "padding"),
    [((2, 35, 90, 101), 3, 2, 1), ((1, 1, 300, 300), 9, 1, 4), ((1, 20, 9001), 5, 1, 2), ((1, 9, 30, 31, 33), 2, 2, 0)],
)
def test_pools(shape, kernel, stride, padding, channels_last):
    rng = np.random.default_rng(0)
    x = rng.integers(-99, 99, shape).astype(np.float32)
    taps, window = tuple(range(2 - x.ndim, 0)), {"stride": stride, "padding": padding}
    maxima = windows_of(x, [kernel] * len(taps), fill=-np.inf, **window).max(axis=taps)
    means = windows_of(x, [kernel] * len(taps), **window).mean(axis=taps)
    norms = np.sqrt(windows_of(x * x, [kernel] * len(taps), **window).sum(axis=taps))
    x, maxima, means, norms = (in_layout(array, channels_last) for array in (x, maxima, means, norms))
    dy = rng.integers(1, 4, means.shape).astype(np.float32)
    window["channels_last"] = channels_last

    def compute():
        y, pull_max = sw.vjp(lambda x: sw.max_pool(x, kernel, **window), x)
        mean, pull_mean = sw.vjp(lambda x: sw.avg_pool(x, kernel, count_include_pad=True, **window), x)
        norm, pull_norm = sw.vjp(lambda x: sw.lp_pool(x, kernel, **window), x)
        return y, sw.max_pool(x, kernel, **window), mean, norm, *pull_max(dy), *pull_mean(dy), *pull_norm(dy)

    for algorithm in ("walked", "tiled-groups", "tiled-boxes", "rows", "flat", "box"):
        traced, plain, mean, norm, max_dx, mean_dx, norm_dx = on_any_threads(algorithm, compute)
        assert np.array_equal(traced, maxima) and np.array_equal(plain, maxima), algorithm
        np.testing.assert_allclose(mean, means, rtol=1e-6, atol=1e-5, err_msg=algorithm)
        assert np.sum(max_dx * x, dtype=np.float64) == np.sum(maxima * dy, dtype=np.float64), algorithm
        assert np.sum(mean_dx * x, dtype=np.float64) == pytest.approx(np.sum(means * dy, dtype=np.float64), abs=0.1)
        np.testing.assert_allclose(norm, norms, rtol=1e-6, err_msg=algorithm)
        assert np.sum(norm_dx * x, dtype=np.float64) == pytest.approx(np.sum(norms * dy, dtype=np.float64), rel=1e-6)


@pytest.mark.parametrize("pool", [sw.max_pool, sw.avg_pool])
def test_a_gradient_that_is_stored_past_the_caches(pool):
    x = np.random.default_rng(0).integers(-99, 99, (2, 32, 192, 192)).astype(np.float32)
    dy = 4 * x[..., ::2, ::2]
    first, last = (
        sw.vjp(lambda x, last=last: pool(x, 2, channels_last=last), in_layout(x, last))[1](in_layout(dy, last))[0]
        for last in (False, True)
    )
    assert np.array_equal(last, in_layout(first, True))
    assert last.sum(dtype=np.float64) == dy.sum(dtype=np.float64)
