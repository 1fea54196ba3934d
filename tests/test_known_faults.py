"""Faults that users of other libraries have reported. Each runs in both layouts, both types and with vector tails."""

import itertools
import math

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.testing import layouts

import reference


class Signals:
    """Copies a signal into every channel, and checks that every channel gives the same answer."""

    def __init__(self, channels, channels_last, dtype):
        self.channels, self.channels_last, self.dtype = channels, channels_last, dtype

    def __call__(self, values):
        x = np.tile(np.asarray(values, self.dtype), (1, self.channels, *[1] * np.ndim(values)))
        return np.ascontiguousarray(np.moveaxis(x, 1, -1)) if self.channels_last else x

    def filters(self, values):
        return np.tile(np.asarray(values, self.dtype), (self.channels, 1, 1))

    def vjp(self, op, x, *args, **options):
        return sw.vjp(lambda x: op(x, *args, channels_last=self.channels_last, **options), self(x))

    def check(self, actual, values):
        assert_allclose(actual, self(values).astype(actual.dtype), rtol=1e-6, strict=True)


@pytest.fixture(
    params=itertools.product([1, 3, 16, 17], [False, True], ["float32", "float64"]),
    ids=lambda param: f"{param[0]}-{'last' if param[1] else 'first'}-{param[2]}",
)
def signals(request):
    return Signals(*request.param)


def test_ceil_mode_drops_a_window_that_starts_in_the_padding(signals):
    y, _ = signals.vjp(sw.max_pool, [4, -1, 6, 2, 9, 3, -5], 2, stride=2, padding=1, ceil_mode=True)
    signals.check(y, [4, 6, 9, 3])


def test_output_sizes_agree_with_counting_windows():
    for n, k, s, before, after, d, ceil in itertools.product(
        range(1, 8), range(1, 5), range(1, 5), range(4), range(4), (1, 2), (False, True)
    ):
        window = {"stride": s, "padding": ((before, after),), "dilation": d, "ceil_mode": ceil}
        if (counted := reference.output_size((n,), k, **window)) == (0,):
            with pytest.raises(ValueError, match="output_size: no window fits"):
                sw.output_size((n,), k, **window)
        else:
            assert sw.output_size((n,), k, **window) == counted, (n, k, window)


def test_an_average_counts_padding_but_not_the_overhang(signals):
    window = {"stride": 2, "padding": 1, "ceil_mode": True, "count_include_pad": True}
    y, pullback = signals.vjp(sw.avg_pool, [3, 6, 9, 12, 15, 21], 3, **window)
    signals.check(y, [3, 9, 16, 10.5])
    signals.check(*pullback(signals([6, 6, 6, 6])), [2, 4, 2, 4, 2, 5])


def test_same_padding_allows_for_dilation(signals):
    x, window = [1, 2, 4, 8, 16], {"stride": 1, "dilation": 2, "padding": "same"}
    y, _ = signals.vjp(sw.conv, x, signals.filters([1, 1, 1]), groups=signals.channels, **window)
    signals.check(y, [5, 10, 21, 10, 20])
    signals.check(signals.vjp(sw.max_pool, x, 3, **window)[0], [4, 8, 16, 8, 16])


def test_nan_wins_a_maximum_in_every_lane(signals):
    y, pullback = signals.vjp(sw.max_pool, [2, nan, 5, 1], 2, stride=1)
    signals.check(y, [nan, nan, 5])
    signals.check(*pullback(signals([1, 10, 100])), [0, 11, 100, 0])
    signals.check(sw.max_pool(signals([2, nan, 5, 1]), 2, stride=1, channels_last=signals.channels_last), [nan, nan, 5])


@pytest.mark.parametrize(("kernel", "stride"), [(2, 1), (2, 2), (3, 2), (37, 1)])
def test_nan_wins_wherever_it_lies_in_a_row(signals, kernel, stride):
    for position in range(37):
        x = signals(np.where(np.arange(37) == position, nan, np.arange(37) % 5))
        options = {"stride": stride, "channels_last": signals.channels_last}
        y, indices = reference.max_pool(x, kernel, return_indices=True, **options)
        assert_array_equal(sw.max_pool(x, kernel, **options), y)
        assert_array_equal(sw.max_pool(x, kernel, return_indices=True, **options), (y, indices))


def test_a_window_of_minus_infinity_has_an_index_and_a_gradient(signals):
    (y, indices), pullback = signals.vjp(sw.max_pool, [3, 1, -inf, -inf], 2, return_indices=True)
    signals.check(y, [3, -inf])
    signals.check(indices, [0, 2])
    signals.check(*pullback((signals([5, 7]), None)), [5, 0, 7, 0])


def test_padding_does_not_win_against_minus_infinity(signals):
    _, pullback = signals.vjp(sw.max_pool, [-inf, -inf], 2, stride=1, padding=1)
    signals.check(*pullback(signals([1, 10, 100])), [11, 100])


def test_a_norm_of_zeros_passes_no_gradient(signals):
    y, pullback = signals.vjp(sw.lp_pool, [0, 0, -3, 4], 2, p=2)
    signals.check(y, [0, 5])
    signals.check(*pullback(signals([1, 1])), [0, 0, -0.6, 0.8])


@pytest.mark.parametrize("p", [0.5, 1, 1.5, 3, math.inf])
def test_every_norm_takes_absolute_values_and_survives_zeros(signals, p):
    y, pullback = signals.vjp(sw.lp_pool, [0, 0, -3, 0], 2, p=p)
    signals.check(y, [0, 3])
    signals.check(*pullback(signals([1, 1])), [0, 0, -1, 0])


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("op", "argument"), [(sw.avg_pool, 260), (sw.adaptive_avg_pool, 1)])
def test_a_float16_average_outlasts_float16s_range(op, argument, channels_last):
    halves = Signals(1, channels_last, np.float16)
    y, pullback = halves.vjp(op, np.full((260, 260), 3), argument)
    halves.check(y, [[3]])
    halves.check(*pullback(halves([[1024]])), np.full((260, 260), 0.015144))


def test_max_pooling_of_reversed_strided_views():
    x = np.array([9.0, 0, 2, 0, 7, 0, 1, 0, 4])[None, None, ::-2]
    y, pullback = sw.vjp(lambda x: sw.max_pool(x, 3, stride=1), x)
    assert y.tolist() == [[[7, 7, 9]]]
    assert pullback(np.array([100.0, -1, 10, -1, 1])[None, None, ::-2])[0].tolist() == [[[0, 0, 11, 0, 100]]]


def test_the_max_pooling_gradient_in_every_pair_of_layouts():
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, 3, 5, 6)), rng.standard_normal((2, 3, 4, 5))
    indices = reference.max_pool(x, 2, stride=1, return_indices=True)[1]
    expected = reference.max_unpool(dy, indices, (5, 6), accumulate=True)
    for view, x_layout in layouts(x):
        _, pullback = sw.vjp(lambda x: sw.max_pool(x, 2, stride=1), view)
        for cotangent, dy_layout in layouts(dy):
            assert_allclose(pullback(cotangent)[0], expected, atol=1e-14, err_msg=f"{x_layout}; {dy_layout}")


def test_an_empty_batch_has_zero_weight_gradients():
    y, pullback = sw.vjp(sw.conv, np.ones((0, 2, 6)), np.ones((3, 2, 4)), np.ones(3))
    assert y.shape == (0, 3, 3)
    dx, dw, db = pullback(y)
    assert dx.shape == (0, 2, 6)
    assert_array_equal(dw, np.zeros((3, 2, 4)), strict=True)
    assert_array_equal(db, np.zeros(3), strict=True)


def test_a_cell_that_no_window_reaches_has_no_gradient(signals):
    options = {"stride": 3, "padding": 1, "groups": signals.channels, "channels_last": signals.channels_last}
    x, w = signals(range(1, 9)), signals.filters([1, 10, 100, 1000, 10000])
    y, pullback = sw.vjp(lambda x, w: sw.conv(x, w, **options), x, w)
    dx, dw = pullback(signals([1, 2]))
    signals.check(y, [43210, 76543])
    signals.check(dx, [10, 100, 1002, 10020, 200, 2000, 20000, 0])
    assert_array_equal(dw, signals.filters([6, 9, 12, 15, 18]))
