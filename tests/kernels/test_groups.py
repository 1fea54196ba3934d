"""Native sums, softmax and normalisation on shapes that span several tiles, against float64 formulas."""

import functools
import itertools

import numpy as np
import pytest
from scipy import special

import stridewise as sw
from stridewise.backends.cpu import cpu_backend
from stridewise.backends.cpu.ops import WithEpilogue
from stridewise.core.formula import Formula, Term
from stridewise.core.values import spec_of
from stridewise.ops.math.fused import Fused
from stridewise.ops.math.reduce import Reduce
from stridewise.ops.nn.normalization import BatchNorm, BatchNormGrad, LayerNormGrad

from harness import assert_close

SHAPES = [(3, 5, 7, 9), (2, 37, 100, 3), (700, 1, 2, 19), (2, 3, 1, 9001), (1, 1100, 1, 41), (130, 531)]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def at_any_thread_count(function):
    with sw.config(threads=1):
        alone = function()
    with sw.config(threads=3):
        np.testing.assert_equal(function(), alone)
    return alone


def standardised(x, axes, eps=1e-5):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


@each_float
@each_shape
def test_sums_and_means_over_any_axes(shape, dtype):
    x = normal(shape, dtype)
    for count in range(len(shape) + 1):
        for axes, function in itertools.product(itertools.combinations(range(x.ndim), count), ("sum", "mean")):
            actual = at_any_thread_count(lambda: Reduce(function, axes)(x))  # noqa: B023
            assert_close(actual, getattr(np, function)(x, axes, np.float64))


def test_global_average_pooling_is_a_mean():
    x = normal((1, 70, 50, 24), np.float32)
    for pooled in (sw.adaptive_avg_pool(x, 1, channels_last=True), sw.avg_pool(x, (70, 50), channels_last=True)):
        np.testing.assert_allclose(pooled, x.mean((1, 2), np.float64, keepdims=True), rtol=1e-7)


@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums_do_not_drift(axis):
    for dtype, tolerance in ((np.float32, 1e-7), (np.float64, 2e-14)):
        x = np.full((2, 1 << 21) if axis else (1 << 21, 2), 0.1, dtype)
        kernel = Reduce("mean", (axis,)).kernel_for(cpu_backend(), [spec_of(x)])
        assert kernel.algorithm == "group-sum"
        np.testing.assert_allclose(kernel(x), x[0, :2], rtol=tolerance)


@each_float
@each_shape
def test_softmax_along_any_axis(shape, dtype):
    x = normal(shape, dtype) * 30
    for axis in range(x.ndim):
        for ours, reference in ((sw.softmax, special.softmax), (sw.log_softmax, special.log_softmax)):
            assert_close(at_any_thread_count(lambda: ours(x, axis)), reference(x.astype(np.float64), axis))  # noqa: B023


@pytest.mark.parametrize("size", [3, 21, 70])
@pytest.mark.parametrize("axis", [0, 1])
def test_special_values_stay_in_their_own_softmax(axis, size):
    x = normal((3 * size + 2, size), np.float32)
    for block, value in enumerate((np.nan, np.inf, -np.inf)):
        np.fill_diagonal(x[block * size : (block + 1) * size], value)
    x[-1] = -np.inf
    x = x if axis else x.T
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(axis, keepdims=True))
    np.testing.assert_allclose(sw.softmax(x, axis), powers / powers.sum(axis, keepdims=True), rtol=1e-5)


@each_float
@each_shape
def test_layer_norm_over_any_axes(shape, dtype):
    x = normal(shape, dtype)
    for axes in (axes for count in (1, 2) for axes in itertools.combinations(range(x.ndim), count)):
        assert_close(at_any_thread_count(lambda: sw.layer_norm(x, axis=axes)), standardised(x, axes))  # noqa: B023


@each_float
@each_shape
def test_layer_norms_gradient_over_any_axes(shape, dtype):
    x, dy = normal(shape, dtype) + 100, normal(shape, dtype, seed=1)
    for axes in (axes for count in (1, 2) for axes in itertools.combinations(range(x.ndim), count)):
        wide, y = dy.astype(np.float64), standardised(x, axes, 0.1)
        centred = wide - wide.mean(axes, keepdims=True) - y * (wide * y).mean(axes, keepdims=True)
        expected = centred / np.sqrt(x.var(axes, np.float64, keepdims=True) + 0.1)
        assert_close(at_any_thread_count(functools.partial(LayerNormGrad(axes, 0.1), dy, x)), expected)


@each_float
@each_shape
@pytest.mark.parametrize("last", [False, True])
def test_batch_norm_and_its_gradient(shape, dtype, last):
    x, dy = normal(shape, dtype) * 3 + 2, normal(shape, dtype, 1)
    channel = x.ndim - 1 if last else 1
    axes = tuple(axis for axis in range(x.ndim) if axis != channel)
    scale, bias = normal((2, shape[channel]), dtype, 2)
    wide, z, gain = x.astype(np.float64), standardised(x, axes), np.expand_dims(scale, axes)

    y, mean, variance = at_any_thread_count(
        lambda: sw.batch_norm(x, scale, bias, return_statistics=True, channels_last=last)
    )
    assert_close(y, z * gain + np.expand_dims(bias, axes))
    assert_close(mean, wide.mean(axes))
    assert_close(variance, wide.var(axes))
    assert_close(sw.batch_norm(x, scale, bias, mean, variance, channels_last=last), y)

    dx, dscale, dbias = at_any_thread_count(lambda: BatchNormGrad(1e-5, last)(dy, x, scale, mean, variance))
    dy = dy.astype(np.float64)
    centred = dy - dy.mean(axes, keepdims=True) - z * (dy * z).mean(axes, keepdims=True)
    assert_close(dx, centred * gain / np.sqrt(wide.var(axes, keepdims=True) + 1e-5))
    assert_close(dscale, (dy * z).sum(axes))
    assert_close(dbias, dy.sum(axes))


@pytest.mark.parametrize("shape", [*SHAPES, (0, 3, 4)], ids=str)
@pytest.mark.parametrize("last", [False, True])
def test_batch_norm_takes_an_epilogue(shape, last):
    x, residual = normal((2, *shape), np.float32)
    scale, bias = normal((2, shape[-1 if last else 1]), np.float32, 1)
    norm = BatchNorm(1e-5, last)
    formula = Formula((Term("add", (0, 1)), Term("relu", (2,))), (3,))
    finished = WithEpilogue(norm, 3, epilogue=Fused(formula, x.dtype))
    y, *statistics = norm(x, scale, bias)
    np.testing.assert_equal(finished(x, scale, bias, residual), (np.maximum(y + residual, 0), *statistics))


@pytest.mark.parametrize("reader", ["none", "between", "after", "epilogue"])
def test_a_graph_may_read_the_statistics_of_a_fused_batch_norm(reader):
    def network(x, scale):
        y, mean, variance = sw.batch_norm(x, scale, scale, return_statistics=True, channels_last=True)
        early = np.sum(mean) if reader == "between" else scale
        y = sw.relu(y + early + (variance if reader == "epilogue" else 1))
        return y * np.sum(y * mean) if reader == "after" else y

    x, scale = normal((6, 5), np.float64), normal(5, np.float64, 1)
    assert_close(sw.jit(network)(x, scale), network(x, scale))


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e5), (np.float64, 1e9)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_mean_costs_no_digits(axis, dtype, offset):
    x = normal((300, 300), dtype) + dtype(offset)
    assert_close(sw.layer_norm(x, axis=axis), standardised(x - dtype(offset), axis))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("position", [0, 5])
def test_special_values_stay_in_their_own_channel(position, last):
    x, ones = normal((4, 3, 20), np.float32), np.ones(3, np.float32)
    x[0, :2, position] = np.inf, np.nan
    y, mean, variance = sw.batch_norm(x.mT if last else x, ones, ones, return_statistics=True, channels_last=last)
    y = y.mT if last else y
    np.testing.assert_array_equal([mean[:2], variance[:2]], [[np.inf, np.nan], [np.nan, np.nan]])
    assert np.isnan(y[:, :2]).all()
    assert_close(y[:, 2], standardised(x[:, 2], None) + 1)
