"""The fast algorithms' error on the data that is hardest for them, with the largest tiles that the chooser allows."""

import numpy as np
import pytest

import stridewise as sw
from stridewise.core.settings import override

LAYERS = [
    ((1, 256, 24, 24), (16, 256, 3, 3), 1),
    ((1, 256, 4, 62), (16, 256, 3, 3), 1),
    ((1, 256, 600), (16, 256, 7), 1),
    ((1, 256, 600), (16, 256, 4), 2),
    ((1, 64, 32, 32), (16, 64, 4, 4), 2),
    ((1, 64, 20, 30), (16, 64, 3, 3), 2),
    ((1, 64, 16, 16), (16, 64, 5, 5), 1),
    ((1, 128, 10, 10, 10), (16, 128, 3, 3, 3), 1),
    ((1, 1, 200, 200), (1, 1, 31, 31), 1),
    ((1, 1, 40_000), (1, 1, 1001), 1),
]


def constant(rng, shape):
    return np.full(shape, 0.1)


def alike_across_channels(rng, shape):
    """Rounding errors then add up instead of cancelling."""
    return rng.choice([-1.0, 1.0], (shape[0], 1, *shape[2:])) * rng.uniform(1, 1.1, shape)


def one_tap(rng, shape):
    weights = np.zeros(shape)
    weights[(..., *rng.integers(shape[2:]))] = rng.uniform(1, 2, shape[:2])
    return weights


def spikes(rng, shape):
    return rng.uniform(1, 2, shape) * 1e6 ** (rng.random(shape) < 1e-4)


@pytest.mark.parametrize(("dtype", "budget"), [(np.float32, 2e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize(("x_shape", "w_shape", "stride"), LAYERS)
def test_hard_data_stays_within_the_budget(x_shape, w_shape, stride, dtype, budget):
    rng = np.random.default_rng(0)
    for make_x, make_w in [
        (constant, constant),
        (alike_across_channels, alike_across_channels),
        (alike_across_channels, one_tap),
        (spikes, one_tap),
    ]:
        x, w = make_x(rng, x_shape).astype(dtype), make_w(rng, w_shape).astype(dtype)
        with override(algorithm="fft" if w_shape[1] == 1 else "winograd-8"):
            got = sw.conv(x, w, stride=stride)
        with sw.config(exact=True):
            want, scale = (sw.conv(f(x.astype(np.float64)), f(w), stride=stride) for f in (np.positive, np.abs))
        assert np.abs(got - want).max() <= budget * scale.max(), (make_x.__name__, make_w.__name__)


def test_a_huge_cell_that_no_window_holds_costs_no_precision():
    x, w = np.ones((1, 16, 20, 20), np.float32), np.ones((16, 16, 5, 5), np.float32)
    x[..., -1] = x[..., -1, :] = 1e30
    with override(algorithm="winograd-8"):
        np.testing.assert_allclose(sw.conv(x, w, stride=2), 400, rtol=2e-5)


def test_a_huge_cell_that_a_transposed_convolution_crops_costs_no_precision():
    x, w = np.ones((1, 1, 300), np.float32), np.ones((1, 1, 9), np.float32)
    x[..., 0] = x[..., -1] = 1e30
    with override(algorithm="fft"):
        np.testing.assert_allclose(sw.conv_transpose(x, w, padding=9), 9, rtol=2e-5)


def test_transforms_that_overflow_give_way_to_direct_summation():
    x, w = np.full((1, 16, 12, 12), 3e38, np.float32), np.full((16, 16, 3, 3), 2.0**-10, np.float32)
    with override(algorithm="winograd-8"):
        np.testing.assert_allclose(sw.conv(x, w), 3e38 * 144 / 1024, rtol=2e-5)


def test_exact_turns_winograd_off_where_it_would_be_chosen():
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-9, 9, shape).astype(np.float32) for shape in [(4, 64, 28, 28), (64, 64, 3, 3)])
    with sw.config(exact=True):
        exact = sw.conv(x, w)
    assert np.array_equal(exact, np.round(exact))
    assert 0 < np.abs(sw.conv(x, w) - exact).max() < 0.1


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("groups", [1, 16])
def test_long_weight_gradients_do_not_drift(groups, channels_last):
    x = np.full((2, 500, 500, 16) if channels_last else (2, 16, 500, 500), 0.1, np.float32)
    with sw.config(exact=True):
        dw = sw.conv_weight_grad(x, x, 1, groups=groups, channels_last=channels_last)
    np.testing.assert_allclose(dw, 5000, rtol=1e-5)
