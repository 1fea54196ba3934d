"""The native linear filters, on arrays large enough for several tiles, against the plain reference."""

import itertools
import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

import stridewise as sw
from stridewise import ndimage
from stridewise.ops.filters.linear import SeparableFilter
from stridewise.testing import layouts

import filter_reference as reference
from harness import any_layout

MODES = list(reference.PAD_MODES)
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
# Long and short rows, channels last, several strips, and middle axes that are cut into tiles.
SHAPES = [(1,), (9001,), (3, 2), (37, 53), (1, 70), (300, 5), (19, 4500), (23, 31, 3), (9, 70, 530), (5, 6, 7, 29)]


def problems(seed, rounds, widest=12):
    """A shape, a window, and options for it."""
    rng = np.random.default_rng(seed)
    for shape in SHAPES * rounds:
        taps = [int(rng.integers(2, widest + 1)) if rng.random() < 0.7 else 1 for _ in shape]
        origin = [int(rng.integers(-(k // 2), (k + 1) // 2)) for k in taps]
        yield (
            rng,
            shape,
            taps,
            {"mode": list(rng.choice(MODES, len(shape))), "cval": rng.choice([0, 3]), "origin": origin},
        )


def separable(x, vectors, mode, cval, origin, dtype=None):
    pads = [(len(w) // 2 + origin[axis], (len(w) - 1) // 2 - origin[axis]) for axis, w in vectors.items()]
    borders = tuple(reference.PAD_MODES[mode[axis]] for axis in vectors)
    dtype = np.dtype(dtype or x.dtype).newbyteorder("=")
    return SeparableFilter(tuple(vectors), tuple(pads), borders, float(cval), dtype)(x, *vectors.values())


def whole(rng, shape, dtype):
    return any_layout(rng.integers(0, 4, shape).astype(dtype), rng)


def wrapped(dtype):
    return lambda x: np.trunc(x).astype(np.int64).astype(dtype)


def test_separable_sums_of_whole_numbers_are_exact_in_any_order_of_passes():
    for rng, shape, taps, options in problems(0, 5):
        x = whole(rng, shape, rng.choice([np.float32, np.float64]))
        axes = [int(axis) for axis in rng.permutation(len(shape)) if taps[axis] > 1] or [0]
        vectors = {axis: rng.integers(-2, 3, taps[axis]).astype(float) for axis in axes}
        expected = reference.separable(x, vectors, **options)
        np.testing.assert_array_equal(separable(x, vectors, **options), expected, str((shape, taps, options)))


def test_dense_sums_of_whole_numbers_are_exact():
    for rng, shape, taps, options in problems(1, 4, widest=6):
        x, options["mode"] = whole(rng, shape, rng.choice([np.float32, np.float64])), options["mode"][0]
        w = rng.integers(-1, 6, taps) * (rng.random(taps) < rng.choice([0.3, 1]))
        expected = reference.correlate(x, w, **options)
        np.testing.assert_array_equal(ndimage.correlate(x, w, **options), expected, str((shape, taps, options)))


def test_boxes_match():
    for rng, shape, taps, options in problems(2, 4, widest=40):
        x = any_layout(rng.random(shape).astype(rng.choice([np.float32, np.float64])), rng)
        y, expected = ndimage.uniform_filter(x, taps, **options), reference.uniform_filter(x, taps, **options)
        np.testing.assert_allclose(y, expected, rtol=30 * np.finfo(y.dtype).eps, err_msg=str((shape, taps, options)))


@pytest.mark.parametrize("size", [7, 8, 31, 32, 127, 128, 511, 512, 777, 4801])
@pytest.mark.parametrize("shape", [(6000,), (6000, 3), (6000, 40)])
def test_a_long_box_matches_differences_of_exact_running_sums(shape, size):
    x = np.random.default_rng(3).integers(0, 1000, shape)
    sums = np.pad(x, [(size // 2 + 1, (size - 1) // 2)] + [(0, 0)] * (x.ndim - 1), "symmetric").cumsum(axis=0)
    y = ndimage.uniform_filter1d(x.astype(np.float32), size, axis=0)
    np.testing.assert_allclose(y, (sums[size:] - sums[:-size]) / size, rtol=2e-7)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_whole_weights_wrap_round_and_others_are_truncated_after_each_pass(dtype):
    for rng, shape, taps, options in itertools.islice(problems(4, 1, widest=4), 8):
        x = any_layout(rng.integers(0, 128, shape).astype(dtype), rng)
        # Quarters are summed without rounding. Unsigned 64-bit results would wrap to more digits than a float has.
        for unit in (1, 0.25):
            least = 0 if dtype in (np.uint32, np.uint64) else -2
            vectors = {axis: rng.integers(least, 7, taps[axis]) * unit for axis in reversed(range(len(shape)))}
            vectors[0][0] = 5 * unit
            expected = reference.separable(x, vectors, **options, stored=wrapped(dtype))
            np.testing.assert_array_equal(separable(x, vectors, **options), expected, strict=True)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_means_of_integers_are_exact_and_gaussians_are_within_one_for_each_axis(dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(5)
    x = rng.integers(max(info.min, -(2**40)), min(info.max, 2**40), (40, 150), endpoint=True).astype(dtype)
    expected = reference.uniform_filter(x, (7, 21), stored=wrapped(dtype))
    np.testing.assert_array_equal(ndimage.uniform_filter(x, (7, 21)), expected, strict=True)
    difference = ndimage.gaussian_filter(x, 2) - reference.gaussian_filter(x, 2, stored=np.trunc)
    assert abs(difference).max() <= 2 and abs(difference.mean()) < 0.2
    for level, sigma in itertools.product((1, 100, min(info.max, 2**40)), (0.5, 1, 2.7, 9)):
        assert (ndimage.gaussian_filter(np.full((9, 40), level, dtype), sigma) == level).all()


def test_means_of_bytes_are_rounded_down_exactly_at_every_size():
    # Down the ramp, the sums take every remainder round each of the largest means.
    for size in range(2, 132):
        ramp = np.repeat(np.uint8([255, 254, 253, 1, 0]), size)
        sums = np.convolve(np.pad(ramp, (size // 2, (size - 1) // 2), "edge"), np.ones(size, int), "valid")
        np.testing.assert_array_equal(ndimage.uniform_filter1d(ramp, size, mode="nearest"), sums // size)
        columns = ndimage.uniform_filter1d(np.tile(ramp[:, None], 70), size, 0, mode="nearest")
        np.testing.assert_array_equal(columns[:, -1], sums // size)


def test_every_type_is_read_and_written_in_every_layout():
    types, rng = [*INTEGERS, np.bool_, np.float16, bfloat16, np.float32, np.float64], np.random.default_rng(6)
    w = np.array([[1, 0, 2], [0, 3, 1]])
    for source, target in itertools.product(types, types):
        x = whole(rng, (5, 67), source)
        outputs = [view for view, _ in layouts(np.zeros(x.shape, target)) if view.flags.writeable]
        output = outputs[rng.integers(len(outputs))]
        assert ndimage.correlate(x, w, output) is output
        np.testing.assert_array_equal(output.astype(float), reference.correlate(x, w).astype(target).astype(float))


FILTERS = {
    "gaussian": (lambda x: ndimage.gaussian_filter(x, 3), 12),
    "box": (lambda x: ndimage.uniform_filter(x, 41), 20),
    "dense": (lambda x: ndimage.correlate(x, np.full((13,) * x.ndim, 13.0**-x.ndim)), 6),
    "length": (lambda x: ndimage.gaussian_gradient_magnitude(x, 1), 4),
}


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("star", [1e9, np.inf, np.nan])
@pytest.mark.parametrize("shape", [(3000,), (90, 200)])
def test_a_bright_cell_changes_no_bit_outside_its_windows(shape, star, name):
    (function, radius), sky = FILTERS[name], np.random.default_rng(7).random(shape, np.float32)
    sky[..., 120:] = 0
    x, near = sky.copy(), np.zeros(shape, bool)
    x[(45,) * x.ndim], near[(slice(45 - radius, 46 + radius),) * x.ndim] = star, True
    y = function(x)
    np.testing.assert_array_equal(y[~near], function(sky)[~near])
    assert not (y < 0).any() and not y[..., 120 + radius :].any()
    assert np.isfinite(star) or not np.isfinite(y[near]).any()


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("shape", [(70000,), (301, 333), (3, 1500), (45, 30, 40)])
def test_threads_and_layouts_change_no_bit(shape, name):
    rng = np.random.default_rng(8)
    function, x = FILTERS[name][0], rng.standard_normal(shape, np.float32)
    with sw.config(threads=1):
        expected = function(x)
    for threads in (2, 7):
        with sw.config(threads=threads):
            np.testing.assert_array_equal(function(any_layout(x, rng)), expected)


def test_long_sums_do_not_drift():
    x = np.full((8, 48), 0.1, np.float32)
    for shape in (301, 301), (1, 40001), (40001, 1):
        np.testing.assert_allclose(ndimage.correlate(x, np.full(shape, 1 / math.prod(shape))), x, rtol=1e-5)
        np.testing.assert_allclose(ndimage.uniform_filter(x, shape), x, rtol=5e-6)


def test_the_range_of_float32_does_not_limit_the_sums():
    x = np.full((9, 40), -3e38, np.float32)
    np.testing.assert_allclose(ndimage.uniform_filter(x, 9), x, rtol=1e-6)
    np.testing.assert_allclose(ndimage.correlate1d(x, [1e-50, 2e-50]), -9e-12, rtol=1e-6)


def test_the_mean_of_a_flat_mask_is_exactly_one():
    for size in range(2, 120):
        assert (ndimage.uniform_filter(np.ones((3, 30), np.float32), size) == 1).all()


def test_a_dense_weight_of_zero_does_not_read_its_cell():
    x = np.zeros((7, 40))
    x[3, 20] = np.nan
    assert np.isnan(ndimage.correlate(x, np.eye(5))).sum() == 5
    assert np.isnan(ndimage.correlate(x, [[1, 0, 0, 1]])).sum() == 2
    assert np.isnan(ndimage.correlate1d(x, [1, 0, 0, 1])).sum() == 4


def test_exact_sums_are_made_in_float64():
    x = np.random.default_rng(9).standard_normal((30, 50), np.float32)
    with sw.config(exact=True):
        np.testing.assert_array_equal(ndimage.gaussian_filter(x, 2), reference.gaussian_filter(x, 2).astype(np.float32))
