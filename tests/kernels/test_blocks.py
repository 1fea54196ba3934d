"""Float32 products in the matrix unit's blocks, or in its plain twin, against float64."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stridewise as sw
from stridewise.backends.cpu.buffers import element
from stridewise.backends.cpu.native import INSTRUCTION_SET, native, options
from stridewise.core.settings import override

import reference

RNG = np.random.default_rng
PRODUCTS = [sw.jit(f) for f in (lambda a, b: a @ b, lambda a, b: a.T @ b, lambda a, b: a @ b.T)]


@pytest.fixture(autouse=True)
def in_blocks():
    with override(algorithm="direct-blocks"):
        plan = native.plan_matmul(element(np.dtype(np.float32)), 1, 4, 4, 4, False, False, options())
        if plan.algorithm != "matmul-blocks":
            assert INSTRUCTION_SET == "avx512"
            pytest.skip("this build has no twin of the matrix unit")
        yield


def products(a, b):
    """a @ b with either factor stored transposed, and as a dense layer."""
    operands = (a, b), (a.T.copy(), b), (a, b.T.copy())
    return [product(*pair) for product, pair in zip(PRODUCTS, operands, strict=True)] + [sw.jit(lambda x: x @ b)(a)]


@pytest.mark.parametrize("sizes", [(1, 40, 1), (37, 83, 50), (300, 33, 17), (17, 1100, 100), (64, 64, 400)])
def test_products_are_as_accurate_as_float32_on_any_threads(sizes):
    rows, depth, columns = sizes
    a, b = RNG(0).standard_normal((rows, depth), np.float32), RNG(1).standard_normal((depth, columns), np.float32)
    exact, scale = a.astype(np.float64) @ b, np.abs(a) @ np.abs(b)
    with override(threads=1):
        alone = products(a, b)
    with override(threads=5):
        assert_array_equal(products(a, b), alone)
    assert_array_equal(alone[:3], [alone[0]] * 3)
    assert (np.abs(alone - exact) / scale).max() < 3e-7


def test_every_bit_of_a_factor_counts():
    a = (RNG(2).standard_normal((40, 48)) * 10.0 ** RNG(3).integers(-25, 25, (40, 48))).astype(np.float32)
    assert_array_equal(products(a, np.eye(48, dtype=np.float32)), [a] * 4)
    assert_array_equal(products(np.eye(40, dtype=np.float32), a), [a] * 4)


def test_infinities_and_the_largest_numbers_come_out_as_in_numpy():
    a, b = RNG(4).uniform(0.5, 1, (35, 70)).astype(np.float32), RNG(5).uniform(0.5, 1, (70, 40)).astype(np.float32)
    plain = products(a, b)
    a[3, 5], a[20, 69], a[21, :2], a[34, 0], b[7, 33] = np.inf, np.nan, (np.inf, -np.inf), np.finfo("f").max, -np.inf
    with np.errstate(invalid="ignore"):
        exact = (a[:, :, None].astype(np.float64) * b).sum(axis=1)
    untouched = np.isfinite(exact) & (np.abs(exact) < 100)
    for got, before in zip(products(a, b), plain, strict=True):
        np.testing.assert_allclose(got, exact, rtol=1e-6)
        assert_array_equal(got[untouched], before[untouched])


def test_a_long_sum_does_not_drift():
    a, b = np.full((2, 100_000), 0.1, np.float32), np.full((100_000, 2), 0.3, np.float32)
    np.testing.assert_allclose(products(a, b), [a.astype(np.float64) @ b] * 4, rtol=5e-6)


@pytest.mark.parametrize("outputs", [8, 16, 40, 72])
@pytest.mark.parametrize("inputs", [24, 600])
def test_a_bias_a_residual_and_a_clamp_are_fused(inputs, outputs):
    shapes = (1, 5, 7, inputs), (outputs, inputs, 1, 1), outputs, (1, 5, 7, outputs)
    x, w, bias, residual = (RNG(6).integers(-4, 5, shape).astype(np.float32) for shape in shapes)
    got = sw.jit(lambda x, r: sw.relu(sw.conv(x, w, bias, channels_last=True) + r))(x, residual)
    assert_array_equal(got, np.maximum(reference.conv(x, w, bias, channels_last=True) + residual, 0))
