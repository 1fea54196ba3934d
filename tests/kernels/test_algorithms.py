"""Every native algorithm, forced, against the reference on seeded random problems."""

import os

import numpy as np
import pytest

import stridewise as sw
from stridewise.core.settings import override

import reference

DIRECT = ["direct-channels", "direct-groups", "direct-boxes", "direct-rows", "direct-clipped"]
DIRECT += ["direct-flat", "depthwise", "depthwise-ring", "direct-blocks"]
WINOGRAD = ["winograd-4", "winograd-6", "winograd-8"]
POOLING = ["walked", "tiled-groups", "tiled-boxes", "rows", "flat", "box"]
CASES = max(4, round(60 * float(os.environ.get("STRIDEWISE_EXAMPLES", "1"))))


def draw_window(rng, longest):
    """A spatial size and a window that fits it, long enough at times to be cut into several boxes."""
    rank = int(rng.choice([1, 2, 2, 2, 3, 4]))
    kernel = rng.integers(1, [longest, 8, 5, 4][rank - 1], rank)
    stride = rng.choice([1, 1, 1, 2, 2, 3, 8], rank)
    dilation = rng.choice([1, 1, 1, 1, 2, 3, 7 if rank < 3 else 1], rank)
    padding = rng.integers(0, 4 if rank < 4 else 2, (rank, 2)) * rng.integers(2)
    least = np.maximum(1, (kernel - 1) * dilation + 1 - padding.sum(axis=1))
    size = least + rng.integers(0, [300, 30, 9, 4][rank - 1], rank) * (rng.random() > 0.15)
    window = {"stride": stride.tolist(), "dilation": dilation.tolist(), "padding": padding.tolist()}
    return size.tolist(), kernel.tolist(), window | {"channels_last": bool(rng.integers(2))}


def image_shape(batch, channels, size, window):
    return (batch, *size, channels) if window["channels_last"] else (batch, channels, *size)


def draw_conv(rng):
    while True:
        size, kernel, window = draw_window(rng, 20)
        groups = int(rng.choice([1, 1, 1, 2, 3, 8, 17, 32]))
        inputs, outputs = rng.choice([1, 2, 3, 8, 13, 16, 24, 37, 72] if groups < 4 else [1, 1, 1, 2, 2, 3, 8], 2)
        if rng.random() < 0.2:
            groups, inputs, outputs = int(rng.choice([16, 19, 54, 530])), 1, 1
        x, w = image_shape(rng.integers(1, 4), groups * inputs, size, window), (groups * outputs, inputs, *kernel)
        if np.prod(x) * np.prod(kernel) * (outputs + 8) < 1e7:
            return x, w, size, window | {"groups": groups}


def three_passes(module, x, w, dy, biases, size, window):
    return [
        module.conv(x, w, biases[0], **window),
        module.conv_transpose(dy, w, biases[1], output_size=size, **window),
        module.conv_weight_grad(x, dy, w.shape[2:], **window),
    ]


def conv_problem(rng, values):
    x_shape, w_shape, size, window = draw_conv(rng)
    dtype = rng.choice([np.float32, np.float64])
    x, w = values(x_shape).astype(dtype), values(w_shape).astype(dtype)
    out = reference.output_size(size, w_shape[2:], **{key: window[key] for key in ("stride", "padding", "dilation")})
    dy = values(image_shape(len(x), len(w), out, window)).astype(dtype)
    biases = values(len(w)).astype(dtype), values(w.shape[1] * window["groups"]).astype(dtype)
    return x, w, dy, biases, size, window


def describe(problem):
    return f"x {problem[0].dtype}{problem[0].shape}, w {problem[1].shape}, {problem[-1]}"


def test_direct_convolutions_are_exact_on_integers():
    rng = np.random.default_rng(1)
    for _ in range(2 * CASES):
        problem = conv_problem(rng, lambda shape: rng.integers(-4, 5, shape))
        expected = three_passes(reference, *problem)
        for algorithm in DIRECT:
            with override(algorithm=algorithm, threads=int(rng.integers(1, 6))):
                for position, (got, want) in enumerate(zip(three_passes(sw, *problem), expected, strict=True)):
                    assert np.array_equal(got, want), f"{algorithm}, pass {position}: {describe(problem)}"


@pytest.mark.parametrize("algorithm", DIRECT)
def test_an_adjoint_shorter_than_its_stride_uses_only_some_taps(algorithm):
    rng = np.random.default_rng(10)
    for size, stride in (((4, 1), (1, 2)), ((1, 4), (2, 1)), ((2, 2), (3, 3))):
        window = {"stride": stride, "padding": 1, "groups": 33, "channels_last": True, "output_size": size}
        shapes = (1, *reference.output_size(size, (3, 3), stride=stride, padding=1), 33), (33, 1, 3, 3)
        dy, w = (rng.integers(-4, 5, shape).astype(np.float32) for shape in shapes)
        with override(algorithm=algorithm):
            assert np.array_equal(sw.conv_transpose(dy, w, **window), reference.conv_transpose(dy, w, **window))


def test_the_depthwise_ring_is_exact_at_every_width():
    rng = np.random.default_rng(9)
    for width in range(1, 72):
        kernel, channels = (int(rng.integers(1, 10)), int(rng.choice([5, 7]))), int(rng.integers(16, 90))
        padding = rng.integers(0, 9, (2, 2))
        size = np.maximum((rng.choice([1, 5, 14, 40]), width), kernel - padding.sum(axis=1)).tolist()
        stride = rng.choice([1, 1, 2], 2).tolist()
        out = reference.output_size(size, kernel, stride=stride, padding=padding.tolist())
        window = {"stride": stride, "padding": padding.tolist(), "groups": channels, "channels_last": True}
        shapes = (1, *size, channels), (channels, 1, *kernel), (1, *out, channels), channels
        x, w, dy, bias = (rng.integers(-4, 5, shape).astype("fd"[width % 3 == 0]) for shape in shapes)
        with override(algorithm="depthwise-ring", threads=int(rng.integers(1, 6))):
            for name, image, extra in (("conv", x, {}), ("conv_transpose", dy, {"output_size": size})):
                got, want = (getattr(module, name)(image, w, bias, **window, **extra) for module in (sw, reference))
                assert np.array_equal(got, want), f"{name}: x {x.shape}, w {w.shape}, {window}"


def flat_problem(rng):
    """Channels-first images of every narrow width, at times tall or deep enough for several boxes."""
    size = [[int(rng.choice([1, 3, 9, 150])), int(rng.integers(1, 70))], rng.integers(1, 26, 3).tolist()][
        rng.integers(2)
    ]
    kernel = rng.integers(1, 5, len(size))
    padding = rng.integers(0, kernel, (2, len(size))).T
    size = np.maximum(size, kernel).tolist()
    stride = [*rng.integers(1, 4, len(size) - 1).tolist(), int(rng.integers(1, 3))]
    return size, kernel.tolist(), {"stride": stride, "padding": padding.tolist()}, rng.choice([np.float32, np.float64])


def test_flat_convolutions_are_exact_at_every_width():
    rng = np.random.default_rng(11)
    for _ in range(CASES):
        size, kernel, window, dtype = problem = flat_problem(rng)
        inputs, outputs = rng.integers(1, 8, 2)
        out = reference.output_size(size, kernel, **window)
        shapes = (1, 2 * inputs, *size), (2 * outputs, inputs, *kernel), (1, 2 * outputs, *out)
        x, w, dy = (rng.integers(-4, 5, shape).astype(dtype) for shape in shapes)
        with override(algorithm="direct-flat", threads=int(rng.integers(1, 6))):
            for name, image, extra in (("conv", x, {}), ("conv_transpose", dy, {"output_size": size})):
                got, want = (getattr(module, name)(image, w, groups=2, **window, **extra) for module in (sw, reference))
                assert np.array_equal(got, want), f"{name}: {problem}"


def test_flat_pools_match_at_every_width():
    rng = np.random.default_rng(12)
    for _ in range(CASES):
        size, kernel, window, dtype = problem = flat_problem(rng)
        x = rng.integers(-3, 3, (1, 3, *size)).astype(dtype)
        extreme = np.where(rng.random(x.shape) < rng.choice([0.01, 0.9]), rng.choice([np.nan, -np.inf]), x).astype(
            dtype
        )
        dy = rng.standard_normal((1, 3, *reference.output_size(size, kernel, **window))).astype(dtype)
        with override(algorithm="flat", threads=int(rng.integers(1, 6))):
            maxima = sw.max_pool(extreme, kernel, return_indices=True, **window)
            averages, norms = (pooled_and_gradient(pool, x, dy, kernel, window) for pool in (sw.avg_pool, sw.lp_pool))
        for got, want in zip(maxima, reference.max_pool(extreme, kernel, return_indices=True, **window), strict=True):
            assert np.array_equal(got, want, equal_nan=True), problem
        expected = reference.avg_pool(x, kernel, **window), reference.avg_pool_grad(dy, size, kernel, **window)
        assert_close(averages, expected, str(problem))
        expected = reference.lp_pool(x, kernel, **window), reference.lp_pool_grad(dy, x, kernel, **window)
        assert_close(norms, expected, str(problem))


def test_winograd_stays_within_its_error_budget():
    rng = np.random.default_rng(2)
    for _ in range(2 * CASES):
        problem = conv_problem(rng, rng.standard_normal)
        expected = three_passes(reference, *problem)
        budget = 5e-5 if problem[0].dtype == np.float32 else 1e-12
        for algorithm in WINOGRAD:
            with override(algorithm=algorithm, threads=int(rng.integers(1, 6))):
                for position, (got, want) in enumerate(zip(three_passes(sw, *problem), expected, strict=True)):
                    error = np.abs(got - want).max()
                    assert error <= budget * np.abs(want).max(), f"{algorithm}, pass {position}: {describe(problem)}"


@pytest.mark.parametrize("algorithm", [*DIRECT, *WINOGRAD, "fft"])
def test_a_nan_or_inf_reaches_only_its_own_windows(algorithm):
    rng, draw = np.random.default_rng(3), fft_problem if algorithm == "fft" else conv_problem
    for _ in range(CASES // 4):
        x, w, dy, _, size, window = problem = draw(rng, lambda shape: rng.integers(1, 5, shape))
        marks = [np.zeros_like(x), np.zeros_like(dy)]
        for array, mark in zip((x, dy), marks, strict=True):
            position = rng.integers(array.size)
            array.flat[position], mark.flat[position] = rng.choice([np.nan, np.inf]), 1
        finite_dy = np.ones_like(dy)
        expected = [
            reference.conv(marks[0], w, **window),
            reference.conv_transpose(marks[1], w, output_size=size, **window),
            reference.conv_weight_grad(marks[0], finite_dy, w.shape[2:], **window),
        ]
        with override(algorithm=algorithm):
            results = [
                sw.conv(x, w, **window),
                sw.conv_transpose(dy, w, output_size=size, **window),
                sw.conv_weight_grad(x, finite_dy, w.shape[2:], **window),
            ]
        for got, reached in zip(results, expected, strict=True):
            assert np.array_equal(np.isfinite(got), reached == 0), describe(problem)


@pytest.mark.parametrize("algorithm", ["", *DIRECT, "winograd-8"])
def test_convolutions_give_the_same_bits_on_any_threads(algorithm):
    rng = np.random.default_rng(4)
    for _ in range(CASES // 3):
        problem = conv_problem(rng, rng.standard_normal)
        results = []
        for threads in (1, 2, 7, 64):
            with override(algorithm=algorithm, threads=threads):
                results.append([result.tobytes() for result in three_passes(sw, *problem)])
        assert all(result == results[0] for result in results), describe(problem)


def fft_problem(rng, values):
    """Filters on single channels at a stride of 1, which is where the FFT applies."""
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 3, 11]))
    kernel = rng.integers(2, [70, 10, 5][rank - 1], rank)
    size = (kernel + rng.integers(0, [1500, 50, 10][rank - 1], rank)).tolist()
    window = {"padding": rng.integers(0, 6, (rank, 2)).tolist(), "channels_last": bool(rng.integers(2))}
    out = reference.output_size(size, kernel.tolist(), padding=window["padding"])
    batch, dtype = int(rng.integers(1, 3)), rng.choice([np.float32, np.float64])
    shapes = image_shape(batch, groups, size, window), (groups, 1, *kernel), image_shape(batch, groups, out, window)
    x, w, dy, *biases = (values(shape).astype(dtype) for shape in (*shapes, groups, groups))
    return x, w, dy, biases, size, window | {"groups": groups}


def test_the_fft_stays_within_its_error_budget_on_any_threads():
    rng = np.random.default_rng(8)
    for _ in range(CASES // 2):
        problem = fft_problem(rng, rng.standard_normal)
        budget = 5e-6 if problem[0].dtype == np.float32 else 1e-13
        with override(algorithm="fft", threads=1):
            alone = three_passes(sw, *problem)
        with override(algorithm="fft", threads=int(rng.choice([2, 7, 64]))):
            shared = three_passes(sw, *problem)
        for got, again, want in zip(alone, shared, three_passes(reference, *problem), strict=True):
            assert np.abs(got - want).max() <= budget * np.abs(want).max(), describe(problem)
            assert np.array_equal(got, again), describe(problem)


def test_a_large_filter_is_transformed_unless_it_must_be_exact():
    rng = np.random.default_rng(9)
    x, w = (rng.integers(-4, 5, shape).astype(np.float32) for shape in [(1, 1, 30_000), (1, 1, 501)])
    expected = np.correlate(x[0, 0], w[0, 0])
    assert 0 < np.abs(sw.conv(x, w)[0, 0] - expected).max() < 1e-3
    with sw.config(exact=True):
        assert np.array_equal(sw.conv(x, w)[0, 0], expected)


def pool_problem(rng):
    while True:
        size, kernel, window = draw_window(rng, 90)
        shape = image_shape(rng.integers(1, 4), rng.choice([1, 2, 3, 8, 13, 16, 17, 35, 72]), size, window)
        if np.prod(shape) * np.prod(kernel) < 1e6:
            dtype = rng.choice([np.float32, np.float64])
            return shape, dtype, size, kernel, window | {"ceil_mode": bool(rng.integers(2))}


def forced_pooling(rng):
    for algorithm in POOLING:
        with override(algorithm=algorithm, threads=int(rng.integers(1, 6))):
            yield algorithm


def test_max_pools_match_with_ties_nan_and_infinities():
    rng = np.random.default_rng(5)
    for _ in range(2 * CASES):
        shape, dtype, size, kernel, window = problem = pool_problem(rng)
        x = rng.integers(-30, 3, shape).astype(dtype)
        x[rng.random(shape) < rng.choice([0, 0.01])] = np.nan
        x[rng.random(shape) < rng.choice([0, 0.9])] = -np.inf
        y, indices = reference.max_pool(x, kernel, return_indices=True, **window)
        dy = rng.integers(-9, 9, y.shape).astype(dtype)
        dx = reference.max_unpool(dy, indices, size, accumulate=True, channels_last=window["channels_last"])
        for algorithm in forced_pooling(rng):
            message = f"{algorithm}: {problem}"
            assert np.array_equal(sw.max_pool(x, kernel, **window), y, equal_nan=True), message
            found, positions = sw.max_pool(x, kernel, return_indices=True, **window)
            assert np.array_equal(found, y, equal_nan=True) and np.array_equal(positions, indices), message
            assert np.array_equal(pooled_and_gradient(sw.max_pool, x, dy, kernel, window)[1], dx), message


def pooled_and_gradient(pool, x, dy, kernel, window):
    y, pullback = sw.vjp(lambda x: pool(x, kernel, **window), x)
    return y, pullback(dy)[0]


def assert_close(results, expected, message):
    for got, want in zip(results, expected, strict=True):
        tolerance = 200 * np.finfo(got.dtype).eps
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max(), err_msg=message)


def test_average_pools_and_their_gradients_match():
    rng = np.random.default_rng(6)
    for _ in range(2 * CASES):
        shape, dtype, size, kernel, window = problem = pool_problem(rng)
        window["count_include_pad"] = bool(rng.integers(2))
        x = rng.standard_normal(shape).astype(dtype)
        y = reference.avg_pool(x, kernel, **window)
        dy = rng.standard_normal(y.shape).astype(dtype)
        expected = y, reference.avg_pool_grad(dy, size, kernel, **window)
        for algorithm in forced_pooling(rng):
            assert_close(pooled_and_gradient(sw.avg_pool, x, dy, kernel, window), expected, f"{algorithm}: {problem}")


def test_norms_and_their_gradients_match_at_any_scale():
    rng = np.random.default_rng(7)
    for _ in range(CASES):
        shape, dtype, _, kernel, window = problem = pool_problem(rng)
        window["p"] = float(rng.choice([1, 2, 2, 3, 2.5]))
        x = (rng.standard_normal(shape) * (rng.random(shape) < rng.choice([0.2, 1]))).astype(dtype)
        y = reference.lp_pool(x, kernel, **window)
        dy = rng.standard_normal(y.shape).astype(dtype)
        dx = reference.lp_pool_grad(dy, x, kernel, **window)
        # The powers of such numbers overflow or vanish, though their norms do not.
        scale = 2.0 ** (int(rng.choice([0, 0, -1, 1])) * (90 if dtype == np.float32 else 900))
        for algorithm in forced_pooling(rng):
            results = pooled_and_gradient(sw.lp_pool, x * scale, dy, kernel, window)
            assert_close(results, (y.astype(np.float64) * scale, dx), f"{algorithm}, scale {scale}: {problem}")
