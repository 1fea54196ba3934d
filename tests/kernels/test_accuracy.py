"""What rounding may not do: pass between samples, blur integers, pile up in long sums or follow the threads."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.core.settings import override

import reference

# The algorithm, the shapes of x and w, and the groups.
FAST_LAYERS = [
    ("fft", (5, 2, 700), (2, 1, 129), 2),
    ("fft", (20, 2, 130), (2, 1, 129), 2),
    ("fft", (3, 3, 40, 37), (3, 1, 11, 12), 3),
    ("winograd-8", (5, 10, 9, 11), (6, 5, 3, 3), 2),
    ("winograd-6", (3, 32, 30), (32, 16, 5), 2),
]


def three_passes(x, w, dy, groups, last=False):
    """With channels first in the arguments and in the results."""
    x, dy = (np.moveaxis(image, 1, -1) if last else image for image in (x, dy))
    window = {"groups": groups, "channels_last": last}
    images = sw.conv(x, w, **window), sw.conv_transpose(dy, w, **window)
    return *(np.moveaxis(y, -1, 1) if last else y for y in images), sw.conv_weight_grad(x, dy, w.shape[2:], **window)


def shapes_of(x_shape, w_shape):
    return x_shape, w_shape, (x_shape[0], w_shape[0], *np.subtract(x_shape[2:], w_shape[2:]) + 1)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("factor", [1e8, np.inf, np.nan])
@pytest.mark.parametrize(("algorithm", "x_shape", "w_shape", "groups"), FAST_LAYERS)
def test_one_group_of_one_sample_changes_no_bit_of_the_others(algorithm, x_shape, w_shape, groups, factor, last):
    rng = np.random.default_rng(0)
    x, w, dy = (rng.standard_normal(shape, np.float32) for shape in shapes_of(x_shape, w_shape))
    with override(algorithm=algorithm):
        before = three_passes(x, w, dy, groups, last)
        for image in (x, dy):
            image[1, 0].flat[:3] *= factor
        *images, dw = three_passes(x, w, dy, groups, last)
    with sw.config(exact=True):
        direct = three_passes(x, w, dy, groups, last)
    for got, old, want in zip(images, before, direct, strict=False):
        changed = np.s_[1, : got.shape[1] // groups]
        size = np.abs(want[changed][np.isfinite(want[changed])]).max(initial=0)
        assert_allclose(got[changed], want[changed], atol=1e-4 * size, rtol=0)
        old[changed] = got[changed]
        assert_array_equal(got, old)
    assert_array_equal(dw[len(dw) // groups :], before[2][len(dw) // groups :])
    assert_array_equal(np.isfinite(dw), np.isfinite(direct[2]))


def test_a_weight_gradient_multiplies_no_sample_by_another():
    rng = np.random.default_rng(1)
    x, dy = rng.standard_normal((32, 1, 200), np.float32), rng.standard_normal((32, 1, 72), np.float32)
    scales = np.float32(1e4) ** rng.choice([-1, 1], (32, 1, 1)).astype(np.float32)
    want = sum(np.correlate(a[0].astype(float), b[0]) for a, b in zip(x, dy, strict=True))
    with override(algorithm="fft"):
        assert_allclose(sw.conv_weight_grad(x * scales, dy / scales, 129)[0, 0], want, atol=1e-3)


@pytest.mark.parametrize("largest", [3, 2**21])
@pytest.mark.parametrize(("algorithm", "x_shape", "w_shape", "groups"), FAST_LAYERS)
def test_integers_give_exact_sums(algorithm, x_shape, w_shape, groups, largest):
    rng = np.random.default_rng(2)
    x, w, dy = (rng.integers(-largest, largest, shape) for shape in shapes_of(x_shape, w_shape))
    with override(algorithm=algorithm):
        y, dx, dw = three_passes(x, w, dy, groups)
    assert_array_equal(y, reference.conv(x, w, groups=groups))
    assert_array_equal(dx, reference.conv_transpose(dy, w, groups=groups))
    assert_array_equal(dw, reference.conv_weight_grad(x, dy, w.shape[2:], groups=groups))


@pytest.mark.parametrize("wrap", [lambda f: f, sw.jit])
def test_counting_the_neighbours_of_one_pixel(wrap):
    x, w = np.zeros((1, 1, 512, 512), bool), np.ones((1, 1, 15, 15), np.uint8)
    x[0, 0, 100, 200] = True
    want = np.zeros(x.shape)
    want[..., 93:108, 193:208] = 1
    assert wrap(lambda x: sw.conv(x, w, padding=7))(x).tobytes() == want.tobytes()
    assert_array_equal(wrap(lambda x: sw.separable_conv(x, w, [[[[3]]]], [1], padding=7))(x), 3 * want + 1)
    biased = wrap(lambda x: sw.conv(x, w, np.float32([0.5]), padding=7))(x)
    assert_array_equal(biased, (want + 0.5).astype(np.float32), strict=True)


@pytest.mark.parametrize("algorithm", ["", "direct-rows", "direct-boxes", "direct-groups", "direct-channels"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((1, 1, 410, 410), (1, 1, 401, 401)),
        ((1, 1, 300_010), (2, 1, 300_001)),
        ((1, 3000, 12, 12), (1, 3000, 3, 3)),
        ((1, 400_000, 2), (11, 400_000, 1)),
    ],
)
def test_long_direct_sums_do_not_drift(x_shape, w_shape, algorithm):
    x, w = np.full(x_shape, 100, np.float32), np.full(w_shape, 1 / np.prod(w_shape[1:]), np.float32)
    with override(algorithm=algorithm, exact=bool(algorithm)):
        assert_allclose(sw.conv(x, w, np.ones(len(w), np.float32)), 101, rtol=1e-5)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("algorithm", ["direct-rows", "direct-boxes", "direct-channels"])
@pytest.mark.parametrize("w_shape", [(1, 20, 29, 31), (2, 1, 19, 23), (19, 2500, 3, 3)])
def test_long_sums_lose_no_term(w_shape, algorithm, last):
    rng = np.random.default_rng(3)
    x_shape = (1, w_shape[1], w_shape[2] + 5, w_shape[3] + 10)
    x, w, bias = (rng.integers(-3, 4, shape).astype(np.float32) for shape in (x_shape, w_shape, w_shape[0]))
    want = np.maximum(
        np.einsum("nchwij,ocij->nohw", np.lib.stride_tricks.sliding_window_view(x, w_shape[2:], (2, 3)), w)
        + bias[:, None, None],
        0,
    )
    x, want = (np.moveaxis(image, 1, -1) if last else image for image in (x, want))
    with override(algorithm=algorithm):
        assert_array_equal(sw.jit(lambda x: np.maximum(sw.conv(x, w, bias, channels_last=last), 0))(x), want)


@pytest.mark.parametrize("algorithm", ["direct-channels", "direct-boxes", "winograd-6", "fft"])
def test_long_weight_gradients_do_not_drift(algorithm):
    x = np.full((1, 1, 6_000_000), 0.1, np.float32)
    with override(algorithm=algorithm):
        assert_allclose(sw.conv_weight_grad(x, x, 3, padding=(1,)), 60_000, rtol=1e-5)


def test_a_long_matrix_product_does_not_drift():
    a = np.full((2, 2_000_000), 0.1, np.float32)
    assert_allclose(sw.jit(np.matmul)(a, a.T), 20_000, rtol=1e-5)


@pytest.mark.parametrize("algorithm", ["", "tiled-groups", "tiled-boxes", "flat"])
@pytest.mark.parametrize("pool", [sw.avg_pool, sw.lp_pool, lambda *given, **window: sw.lp_pool(*given, p=3, **window)])
def test_threads_change_no_bit_of_a_pool_or_its_gradient(pool, algorithm):
    rng = np.random.default_rng(4)
    for _ in range(25):
        x = rng.standard_normal((rng.integers(1, 4), rng.choice([1, 3, 8, 20]), *rng.integers(6, 60, 2)), np.float32)
        results = set()
        for threads in (1, 2, 7):
            with override(algorithm=algorithm, threads=threads):
                y, pullback = sw.vjp(lambda x: pool(x, 6, stride=3, padding=3), x)
                results.add(y.tobytes() + pullback(np.sin(y))[0].tobytes())
        assert len(results) == 1, x.shape
