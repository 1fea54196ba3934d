"""The kernels' paths that small random cases do not reach: tiles, long grids, high ranks and extreme values."""

import functools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stridewise as sw
from stridewise.backends.cuda import CudaBackend, depthwise, launch, pooling, tiling, windows
from stridewise.core import op
from stridewise.core.window import Window
from stridewise.dialects import chainer, torch
from stridewise.ops.window.avg_pool import AvgPool
from stridewise.ops.window.conv import Conv
from stridewise.ops.window.max_pool import MaxPool

import reference
from harness import assert_close


@pytest.fixture
def retune(monkeypatch):
    """Set one of the back end's constants, and plan afresh."""

    def set_constant(module, name, value):
        monkeypatch.setattr(module, name, value)
        monkeypatch.setattr(op, "_kernels", {})

    return set_constant


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_like_the_cpu(cupy, function, *arrays):
    """In the result and in every gradient."""
    y, pullback = sw.vjp(function, *arrays)
    device_y, device_pullback = sw.vjp(function, *map(cupy.asarray, arrays))
    dy = normal(*y.shape, dtype=y.dtype)
    for result, wanted in zip((device_y, *device_pullback(cupy.asarray(dy))), (y, *pullback(dy)), strict=True):
        assert result.dtype == wanted.dtype
        assert_close(result.get(), wanted)


def convolve_like_the_cpu(cupy, x, w, channels_last, **window):
    x = np.moveaxis(x, 1, -1) if channels_last else x
    bias = normal(len(w), dtype=w.dtype)
    assert_like_the_cpu(cupy, lambda *arrays: sw.conv(*arrays, **window, channels_last=channels_last), x, w, bias)


@pytest.mark.parametrize("number", range(len(tiling.TILES)))
def test_cuda_convolution_is_the_same_in_every_tile(cupy, retune, on_gpu, number):
    """Each range is longer than a tile and no multiple of it, and the depth is split."""
    tile = tiling.TILES[number]
    retune(tiling, "choose", lambda *_: (tile, 2))
    x, w = normal(2, 18, 12, 13, dtype=np.float32), normal(2 * (tile.rows + 1), 9, 3, 5, dtype=np.float32)
    for channels_last in (False, True) if on_gpu else (number % 2 == 1,):
        convolve_like_the_cpu(cupy, x, w, channels_last, padding=((2, 1), (0, 4)), groups=2)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("stride", "dilation"), [(2, 1), ((3, 2), (2, 4)), (5, 1)])
def test_cuda_parts_may_outnumber_the_terms_of_a_phase(cupy, retune, stride, dilation, channels_last):
    retune(tiling, "choose", lambda *_: (tiling.TILES[0], 3))
    x, w = normal(3, 4, 11, 12), normal(6, 4, 3, 3)
    convolve_like_the_cpu(cupy, x, w, channels_last, stride=stride, dilation=dilation, padding=((6, 1), (0, 4)))


def test_cuda_long_products_are_split_within_bounded_memory():
    few, many = 1000, 20_000_000
    for results in (few, many):
        _, parts = tiling.choose(tiling.Shape(1, 10, results // 10, 10**6), results, 4, 16, 100)
        assert 4 * results * parts <= tiling.MAX_PART_BYTES
        assert results == many or parts * tiling.MAX_PART_DEPTH >= 10**6


FIXED_WINDOWS = {
    "3x3": ((9, 11), (3, 3), {"padding": 1}),
    "strided": ((13, 10), (5, 3), {"stride": (2, 3), "padding": ((3, 1), (1, 2))}),
    "dilated": ((21,), (3,), {"dilation": 4, "padding": 2}),
    "gaps": ((7, 6, 9), (2, 1, 2), {"stride": (3, 2, 2)}),
    "long": ((43,), (17,), {"stride": 2, "padding": 5}),
}


@pytest.mark.parametrize(("size", "kernel", "window"), FIXED_WINDOWS.values(), ids=FIXED_WINDOWS)
def test_cuda_kernels_compiled_for_their_window_match_the_cpu(cupy, retune, size, kernel, window):
    retune(windows, "FIXED_FROM", 0)
    retune(depthwise, "LEAST_TILES", 1)
    first = normal(3, 5, *size)
    for channels_last in (False, True):
        x, options = np.moveaxis(first, 1, -1) if channels_last else first, {**window, "channels_last": channels_last}
        convolve_like_the_cpu(cupy, first, normal(10, 1, *kernel), channels_last, groups=5, **window)
        for pool in (sw.avg_pool, functools.partial(sw.lp_pool, p=3)):
            assert_like_the_cpu(cupy, lambda x: pool(x, kernel, **options), x)  # noqa: B023
        tied = np.select([x > 2, x < -1], [np.nan, -np.inf], np.round(x))
        assert_like_the_cpu(cupy, lambda x: sw.max_pool(x, kernel, **options), tied)  # noqa: B023
        assert_close(sw.max_pool(cupy.asarray(tied), kernel, **options).get(), sw.max_pool(tied, kernel, **options))


WINDOW_OPS = {
    "max": lambda x, w: sw.max_pool(x, 2, stride=1),
    "avg": lambda x, w: sw.avg_pool(x, 2, stride=1),
    "lp": lambda x, w: sw.lp_pool(x, 2, p=3, stride=1),
    "depthwise": lambda x, w: sw.conv(x, w[:, :1], groups=2),
    "dense": lambda x, w: sw.conv(x, w),
}


@pytest.mark.parametrize("function", WINDOW_OPS.values(), ids=WINDOW_OPS)
def test_cuda_threads_take_several_elements_when_the_grid_is_full(cupy, retune, function):
    retune(windows, "MAX_BLOCKS", 2)
    assert_like_the_cpu(cupy, function, normal(3, 2, 21, 19), normal(4, 2, 3, 3))


@pytest.mark.parametrize("function", WINDOW_OPS.values(), ids=WINDOW_OPS)
def test_cuda_five_spatial_axes_run_on_the_highest_rank(cupy, function):
    assert_like_the_cpu(cupy, function, normal(1, 2, 3, 2, 2, 4, 3), normal(2, 2, 2, 1, 2, 3, 2))


@pytest.mark.parametrize("name", ["max", "depthwise", "dense"])
def test_cuda_large_problems_have_64_bit_indices(cupy, retune, name):
    retune(windows, "FIXED_FROM", 0)
    retune(launch, "NARROW_LIMIT", 0)
    assert_like_the_cpu(cupy, WINDOW_OPS[name], normal(3, 2, 9, 8), normal(4, 2, 3, 3))


@pytest.mark.parametrize("fixed_from", [0, math.inf])
@pytest.mark.parametrize("function", WINDOW_OPS.values(), ids=WINDOW_OPS)
def test_cuda_offsets_pass_32_bits(cupy, retune, function, fixed_from):
    retune(windows, "FIXED_FROM", fixed_from)
    # On the host, pages that are never touched take no memory.
    x, w = normal(1, 2, 3, 4, dtype=np.float32), normal(2, 2, 2, 2, dtype=np.float32)
    try:
        spread = cupy.zeros((3, 2**30 + 8), np.float32)[:, :8].reshape(3, 1, 2, 4).transpose(1, 2, 0, 3)
    except MemoryError:
        pytest.skip("there is no room for 12 GiB")
    spread[...] = cupy.asarray(x)
    assert 2 * spread.strides[2] // spread.itemsize > 2**31
    assert_close(function(spread, cupy.asarray(w)).get(), function(x, w))


def test_cuda_windows_of_the_dialects_match_the_cpu(cupy):
    """Padding may be negative, windows may start past the input, and stride and dilation may share a factor."""
    steps, pads = st.integers(1, 6), st.integers(-2, 7)

    @settings(max_examples=60)
    @given(st.integers(1, 4), steps, steps, pads, pads, st.sampled_from(["floor", "ceil", "cover"]), st.booleans())
    def check(kernel, stride, dilation, before, after, rounding, last):
        window = Window((kernel,), (stride,), (dilation,), ((before, after),), rounding)
        x = normal(2, 25, 3) if last else normal(2, 3, 25)
        for divisor in ("real", "padded", "kernel", 2.5):
            assert_like_the_cpu(cupy, AvgPool(window, last, divisor), x)
        assert_like_the_cpu(cupy, MaxPool(window, last, padding_ties=True), np.where(x < 0.5, -np.inf, x))
        assert_like_the_cpu(cupy, Conv(window, 3, last), x, normal(6, 1, kernel))
        assert_like_the_cpu(cupy, Conv(window, 1, last), x, normal(2, 3, kernel))

    check()


def test_cuda_arrays_pass_through_the_dialects(cupy):
    x, w = normal(2, 3, 7, 7), normal(4, 3, 3, 3)
    assert_like_the_cpu(cupy, lambda x, w: torch.max_pool2d(torch.conv2d(x, w, padding=1), 3, 2, ceil_mode=True), x, w)
    assert_like_the_cpu(cupy, lambda x: chainer.max_pooling_2d(x, 3, 2, 1), x)
    taps = [chainer.max_pooling_2d(array, 3, 2, 1, return_indices=True)[1] for array in (cupy.asarray(x), x)]
    np.testing.assert_array_equal(taps[0].get(), taps[1])


@pytest.mark.parametrize("divisor", ["real", "padded", "kernel", 2.5])
def test_cuda_large_windows_are_averaged_an_axis_at_a_time(cupy, divisor):
    pool = AvgPool(Window((40, 30), (7, 9), (1, 2), ((3, 45), (5, 0)), "ceil"), False, divisor)
    assert pooling.LARGE_WINDOW < 40 * 30
    assert_like_the_cpu(cupy, pool, normal(1, 2, 50, 70))
    assert_like_the_cpu(cupy, lambda x: sw.adaptive_avg_pool(x, (1, 2)), normal(1, 2, 50, 71, dtype=np.float16))


@pytest.mark.parametrize("size", [(2**22,), (2048, 2048)])
def test_cuda_long_sums_do_not_drift(cupy, size):
    x = cupy.broadcast_to(cupy.asarray(np.float32(0.1)), (1, 1, *size))
    assert sw.adaptive_avg_pool(x, 1).item() == pytest.approx(0.1, rel=2e-6)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.int16])
def test_cuda_max_pool_is_exact_at_the_ends_of_an_integer_type(cupy, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = cupy.asarray(np.array([[[low, high - 1, high, low + 1, low, low]]], dtype))
    y, indices = sw.max_pool(x, 2, padding=((3, 1),), return_indices=True)
    assert y.dtype == dtype and y.tolist() == [[[low, low, high, low + 1, low]]]
    assert indices.tolist() == [[[-1, 0, 2, 3, 5]]]


@pytest.mark.parametrize("p", [0.5, 1, 2, 7, 200, 1e300, math.inf])
@pytest.mark.parametrize("scale", [0, 1e-30, 1e30])
def test_cuda_lp_pool_stays_in_range(cupy, p, scale):
    x = (normal(1, 2, 8) * scale).astype(np.float32)
    y, pullback = sw.vjp(lambda x: sw.lp_pool(x, 4, p=p), cupy.asarray(x))
    np.testing.assert_allclose(y.get(), sw.lp_pool(x.astype(np.float64), 4, p=p), rtol=1e-5)
    wanted = sw.grad(lambda x: sw.lp_pool(x, 4, p=p).sum())(x.astype(np.float64))
    np.testing.assert_allclose(pullback(np.ones_like(y))[0].get(), wanted, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge", "wrap"])
def test_cuda_borders_may_be_longer_than_their_axis(cupy, mode):
    assert_like_the_cpu(cupy, lambda x: np.pad(x, ((1, 8), (0, 0), (11, 2)), mode), normal(3, 2, 4))


@pytest.mark.parametrize("shape", [(2, 0, 5), (2, 3, 0)], ids=["no channels", "no cells"])
def test_cuda_convolution_of_nothing_is_its_bias(cupy, shape):
    x, w, bias = normal(*shape), normal(4, shape[1], 2), normal(4)
    assert_like_the_cpu(cupy, lambda *arrays: sw.conv(*arrays, padding=2), x, w, bias)


@pytest.mark.parametrize("function", [np.floor_divide, np.remainder, np.fmod])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8, np.int64, np.uint64])
def test_cuda_division_rounds_as_in_numpy(cupy, function, dtype):
    if np.dtype(dtype).kind == "f":
        values = np.array([0, 0.1, 0.3, 1, 5, 6e4, np.inf, np.nan], dtype)
    else:
        values = np.array([0, 1, 3, 10, np.iinfo(dtype).max - 2, np.iinfo(dtype).max], dtype)
    values = np.concatenate([values, -values])
    with np.errstate(all="ignore"):
        wanted = function(values[:, None], values)
    found = sw.jit(lambda a: function(a[:, None], a))(cupy.asarray(values)).get()
    np.testing.assert_array_equal(found, wanted, strict=True)
    np.testing.assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * -0.0,
        lambda x: np.where(x > 1, x, -0.0),
        lambda x: np.pad(x, 1, constant_values=-0.0),
        lambda x: np.full_like(x, -0.0) * x,
    ],
)
def test_cuda_a_negative_zero_keeps_its_sign(cupy, function):
    x = np.array([1.0, 2.0])
    for found in (sw.jit(function)(cupy.asarray(x)), sw.vjp(function, cupy.asarray(x))[0]):
        assert found.get().tobytes() == function(x).tobytes()


def test_cuda_results_repeat_bit_for_bit(cupy):
    x, w = (cupy.asarray(normal(*shape, dtype=np.float32)) for shape in ((4, 6, 20, 20), (6, 1, 3, 3)))
    rows = cupy.asarray(np.arange(200) % 3)

    def loss(x, w):
        return np.square(sw.embedding(sw.max_pool(sw.conv(x, w, groups=6), 3, stride=1), rows)).sum()

    first, second = ([dx.get().tobytes() for dx in sw.grad(loss, (0, 1))(x, w)] for _ in range(2))
    assert first == second


def test_cuda_kernels_run_on_the_current_stream(cupy, on_gpu):
    if not on_gpu:
        pytest.skip("the host has no streams")
    x, w = normal(8, 4, 64, 64), normal(4, 4, 3, 3)
    with cupy.cuda.Stream(non_blocking=True):
        y = sw.max_pool(sw.conv(cupy.asarray(x), cupy.asarray(w)), 2).get()
    assert_close(y, reference.max_pool(sw.conv(x, w), 2))


def test_cuda_sizes_past_cublas_are_refused(cupy):
    row = cupy.broadcast_to(cupy.zeros((), np.float32), (1, 2**31))
    with pytest.raises(TypeError, match=r"matmul: has no GPU path \(cuBLAS takes sizes up to"):
        sw.vjp(lambda row: row @ row.T, row)


def test_cuda_an_old_cupy_is_refused(cupy, monkeypatch):
    monkeypatch.setattr(cupy, "__version__", "13.6.0")
    with pytest.raises(ImportError, match=r"needs CuPy 14 or later, but found 13\.6\.0"):
        CudaBackend(cupy, 0)
