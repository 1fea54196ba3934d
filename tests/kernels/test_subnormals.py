"""Arithmetic kernels take subnormal numbers for zero, unless they must be exact. Nothing else does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw

SHAPE = (2, 16, 64, 64)  # Enough for several threads.


def ones(x, *shape):
    return np.ones(shape, x.dtype)


# Each function, and what it multiplies a constant array by.
ARITHMETIC = {
    "conv": (lambda x: sw.conv(x, ones(x, 16, 16, 3, 3) * 2**20), 144 * 2**20),
    "conv weights": (lambda x: sw.conv(ones(x, *SHAPE) * 2**20, x[:, :, :3, :3]), 144 * 2**20),
    "conv_transpose": (lambda x: sw.conv_transpose(x, ones(x, 16, 16, 2, 2), stride=2), 16),
    "conv_weight_grad": (lambda x: sw.conv_weight_grad(x, ones(x, *SHAPE), 1), 2 * 64 * 64),
    "matmul": (sw.jit(lambda x: x @ ones(x, 64, 64)), 64),
    "avg_pool": (lambda x: sw.avg_pool(x, 2), 1),
    "upsample": (lambda x: sw.upsample(x, 2, mode="linear"), 1),
    "formula": (sw.jit(lambda x: x * 2**20 + x), 2**20 + 1),
    "sum": (sw.jit(lambda x: x.sum(-1)), 64),
}


@pytest.fixture(params=[np.float32, np.float64])
def subnormals(request):
    return np.full(SHAPE, np.finfo(request.param).tiny / 4, request.param)


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_flushes_them_unless_it_is_exact(name, threads, subnormals):
    function, factor = ARITHMETIC[name]
    with sw.config(threads=threads):
        assert not function(subnormals).any()
        with sw.config(exact=True):
            assert_allclose(function(subnormals), subnormals.flat[0] * factor, rtol=1e-5)
    assert (subnormals / 2).all()  # The caller's own arithmetic keeps them.


def test_subnormal_results_are_flushed():
    x = np.tile(np.float32([0, -95]), (20_000, 1))
    for function in (sw.softmax, sw.jit(np.exp)):
        assert not function(x)[:, 1].any()
        with sw.config(exact=True):
            assert_allclose(function(x)[:, 1], np.exp(-95), rtol=1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sw.max_pool(x, 2),
        lambda x: sw.upsample(x, 2),
        lambda x: np.pad(x, 1, "reflect"),
        lambda x: np.concatenate([x, x], 1),
        lambda x: np.where(x > 0, x, 1),
    ],
)
def test_moving_and_picking_keep_them(function, subnormals):
    sw.avg_pool(subnormals, 2)
    assert_array_equal(sw.jit(function)(subnormals), subnormals.flat[0])


def test_a_caller_that_flushes_them_goes_on_doing_so():
    torch = pytest.importorskip("torch")
    x = np.full(SHAPE, 1e-40, np.float32)
    assert torch.set_flush_denormal(True)
    try:
        sw.avg_pool(x, 2)
        with sw.config(exact=True):
            kept = sw.avg_pool(x, 2)
        halves = x / 2
    finally:
        torch.set_flush_denormal(False)
    assert kept.all()
    assert not halves.any()
