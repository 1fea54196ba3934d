"""The poolings and `max_unpool`."""

import functools
import math

import numpy as np
from hypothesis import strategies as st

import stridewise as sw

import reference
from harness import Bad, Case, Floats, window_record
from strategies import LONGEST_AXIS, channel_counts, images, per_axis, slidings

X = Floats((2, 3, 6, 7))


@st.composite
def pool_cases(draw, batch, **choices):
    given, kernel, _, options = draw(slidings(batch, pool=True))
    chosen = {name: draw(st.sampled_from(values)) for name, values in choices.items()}
    return Case(given.floats(draw(channel_counts(len(kernel)))), kernel, **options, **chosen)


@st.composite
def adaptive_cases(draw, batch, **choices):
    given = draw(images(batch))
    rank = len(given.size)
    size = draw(st.integers(1, 3) | per_axis(rank, 1, LONGEST_AXIS[rank]))
    chosen = {name: draw(st.sampled_from(values)) for name, values in choices.items()}
    return Case(given.floats(draw(channel_counts(rank))), size, channels_last=given.channels_last, **chosen)


@st.composite
def unpool_cases(draw, batch):
    given = draw(images(batch))
    rank = len(given.size)
    x, size = given.floats(draw(channel_counts(rank))), draw(per_axis(rank, 1, LONGEST_AXIS[rank]))
    indices = np.random.default_rng(draw(st.integers(0, 99))).integers(-1, math.prod(size), x.shape)
    indices = indices.astype(draw(st.sampled_from(["int64", "int32", ">i2"])))
    return Case(x, indices, size, accumulate=draw(st.booleans()), channels_last=given.channels_last)


def bad_windows(name):
    return [
        Bad(Case(X, 0), f"{name}: kernel must be at least 1"),
        Bad(Case(X, (2, 2, 2)), f"{name}: kernel has 3 entries"),
        Bad(Case(X, 2.0), f"{name}: kernel takes whole numbers", TypeError),
        Bad(Case(X, 7), f"{name}: no window fits on spatial axis 0: the input has 6 cells"),
        Bad(Case(X, 2, dilation=0), f"{name}: dilation must be at least 1"),
        Bad(Case(X, 2, padding="same", ceil_mode=True), f"{name}: padding='same' .*ceil_mode"),
        Bad(Case(Floats((6, 7)), 2), f"{name}: x has shape"),
    ]


def bad_bins(name):
    return [
        Bad(Case(X, 0), f"{name}: size must be at least 1"),
        Bad(Case(X, (1, 2, 3)), f"{name}: size has 3 entries"),
        Bad(Case(Floats((2, 3, 0)), 2), "empty"),
    ]


BAD_UNPOOL = [
    Bad(Case(X, np.zeros(X.shape), 12), "max_unpool: indices must be integers", TypeError),
    Bad(Case(X, np.zeros((2, 3, 6, 6), int), 12), "max_unpool: x has shape .* must agree"),
    Bad(Case(X, np.full(X.shape, 144), 12), "max_unpool: .*144"),
    Bad(Case(X, np.full(X.shape, -2), 12), "max_unpool: .*-2"),
    Bad(Case(X, np.full(X.shape, 2**32), 12), "max_unpool: .*4294967296"),
]
BAD_P = [Bad(Case(X, 2, p=p), "lp_pool: p must be above 0") for p in (0, -1, math.nan)]

max_cases = functools.partial(pool_cases, return_indices=[False, True])
avg_cases = functools.partial(pool_cases, count_include_pad=[False, True])
lp_cases = functools.partial(pool_cases, p=[2, 1, 3, 2.5, math.inf])
adaptive_max_cases = functools.partial(adaptive_cases, return_indices=[False, True])

RECORDS = [
    window_record(sw.max_pool, reference.max_pool, max_cases, bad_windows("max_pool"), exact=True),
    window_record(sw.avg_pool, reference.avg_pool, avg_cases, bad_windows("avg_pool")),
    window_record(sw.lp_pool, reference.lp_pool, lp_cases, bad_windows("lp_pool") + BAD_P),
    window_record(
        sw.adaptive_max_pool, reference.adaptive_max_pool, adaptive_max_cases, bad_bins("adaptive_max_pool"), exact=True
    ),
    window_record(sw.adaptive_avg_pool, reference.adaptive_avg_pool, adaptive_cases, bad_bins("adaptive_avg_pool")),
    window_record(sw.max_unpool, reference.max_unpool, unpool_cases, BAD_UNPOOL, exact=True),
]
