"""The kernels' paths that small random cases do not reach: tiles, long grids, high ranks and extreme values."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stridewise as sw
from stridewise.backends.cuda import CudaBackend, depthwise, launch, pooling, products
from stridewise.core import op
from stridewise.core.backend import ConvProblem
from stridewise.core.window import Window
from stridewise.dialects import chainer, torch
from stridewise.ops.avg_pool import AvgPool
from stridewise.ops.conv import Conv
from stridewise.ops.max_pool import MaxPool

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


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("tile_bytes", [1, 600, 3000, 30000])  # A window, part of a row, some rows, some images.
def test_cuda_convolution_is_the_same_in_tiles_of_any_size(cupy, retune, tile_bytes, groups, channels_last):
    retune(products, "TILE_BYTES", tile_bytes)
    x, w, bias = normal(3, 4, 7, 8), normal(6, 4 // groups, 3, 2), normal(6)
    x = np.moveaxis(x, 1, -1) if channels_last else x
    window = {"stride": (2, 1), "padding": ((6, 1), (0, 4)), "dilation": (1, 2), "groups": groups}
    assert_like_the_cpu(cupy, lambda *arrays: sw.conv(*arrays, **window, channels_last=channels_last), x, w, bias)


@pytest.mark.parametrize("size", [(224, 224), (1, 10**7), (600, 600, 600)])
def test_cuda_tiles_are_bounded_and_hold_each_window_once(size):
    axes = Window.parse("conv", len(size), 3, padding=1).resolve(size)
    tiles = list(products.tiles(ConvProblem(5, 1, 16, 8, axes, False, np.dtype(np.float32))))
    elements = [math.prod(tile.problem.y_shape) * 3 ** len(size) for tile in tiles]
    assert sum(elements) == 5 * 16 * math.prod(size) * 3 ** len(size)
    assert products.TILE_BYTES / 2 < 4 * max(elements) <= products.TILE_BYTES
    assert len({repr(tile.windows) for tile in tiles}) == len(tiles)


WINDOW_OPS = {
    "max": lambda x, w: sw.max_pool(x, 2, stride=1),
    "avg": lambda x, w: sw.avg_pool(x, 2, stride=1),
    "lp": lambda x, w: sw.lp_pool(x, 2, p=3, stride=1),
    "depthwise": lambda x, w: sw.conv(x, w[:, :1], groups=2),
    "dense": lambda x, w: sw.conv(x, w),
}


@pytest.mark.parametrize("function", WINDOW_OPS.values(), ids=WINDOW_OPS)
def test_cuda_threads_take_several_elements_when_the_grid_is_full(cupy, retune, function):
    retune(launch, "MAX_BLOCKS", 2)
    retune(depthwise, "_WANTED_THREADS", 700)
    assert_like_the_cpu(cupy, function, normal(3, 2, 21, 19), normal(4, 2, 3, 3))


@pytest.mark.parametrize("function", WINDOW_OPS.values(), ids=WINDOW_OPS)
def test_cuda_five_spatial_axes_run_on_the_highest_rank(cupy, function):
    assert_like_the_cpu(cupy, function, normal(1, 2, 3, 2, 2, 4, 3), normal(2, 2, 2, 1, 2, 3, 2))


@pytest.mark.parametrize("function", WINDOW_OPS.values(), ids=WINDOW_OPS)
def test_cuda_offsets_pass_32_bits(cupy, function):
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
