"""The native order filters, each method forced, against sorted NumPy windows on seeded random problems."""

import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import stridewise as sw
from stridewise import ndimage
from stridewise.backends.cpu import cpu_backend
from stridewise.core.settings import override
from stridewise.core.spec import Spec
from stridewise.ops.filters.order import RankFilter

import reference
from harness import any_layout

DTYPES = [np.dtype(name) for name in (*"?bBhHiIqQefd", bfloat16)]
MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}
RANK_METHODS = ["rank-network", "rank-columns", "rank-sliding"]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def draw_values(rng, shape, dtype):
    """Values over the type's whole range or with many ties, and for floats some that are not finite."""
    if dtype.kind == "b":
        return rng.random(shape) < rng.choice([0.03, 0.5, 0.97])
    if dtype.kind in "iu":
        least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if rng.random() < 0.7 else (0, 5)
        return rng.integers(least, most, shape, dtype, endpoint=True)
    values = rng.standard_normal(shape) * rng.choice([1, 1e-6]) + rng.choice([0, 1])
    special = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0], shape)
    return np.where(rng.random(shape) < rng.choice([0, 0.002, 0.1]), special, values).astype(dtype)


def comparable(array):
    return array.astype(np.float64) if array.dtype.kind in "fV" else array


def windows(x, footprint, mode="reflect", cval=0, origin=0):
    """The cells of each window, along a last axis."""
    before = np.array(footprint.shape) // 2 + origin
    margins = [(int(b), int(size - 1 - b)) for b, size in zip(before, footprint.shape, strict=True)]
    padded = np.pad(comparable(x), margins, MODES[mode], **({"constant_values": cval} if mode == "constant" else {}))
    return sliding_window_view(padded, footprint.shape)[..., footprint]


def draw_problem(rng, dtype, is_box):
    ndim = rng.choice([1, 2, 2, 3, 3, 4])
    shape = rng.integers(1, [900, 70, 14, 7][ndim - 1], ndim)
    shape[-1] = rng.choice([shape[-1], shape[-1], 3, 150])
    size = rng.integers(1, [90, 12, 6, 4][ndim - 1], ndim)
    size[rng.random(ndim) < 0.2] = 1
    footprint = rng.random(size) < (1 if is_box else rng.choice([0.3, 0.9]))
    footprint.flat[rng.integers(footprint.size)] = True
    options = {"mode": pick(rng, list(MODES)), "cval": 1, "origin": rng.integers(-(size // 2), (size + 1) // 2)}
    return draw_values(rng, shape, dtype), footprint, options


def run(rng, function, x, *args, **options):
    """The result, with the input and at times the output in some layout."""
    output = any_layout(np.zeros_like(x), rng)
    output = output if output.flags.writeable and 0 not in output.strides and rng.random() < 0.5 else None
    result = function(any_layout(x, rng), *args, output=output, **options)
    assert result is output or result.dtype == x.dtype
    return comparable(result)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_minima_and_maxima(dtype):
    rng = np.random.default_rng(dtype.num)
    for case in range(24):
        x, footprint, options = draw_problem(rng, dtype, is_box=case % 2)
        function, reduce = pick(rng, [(ndimage.minimum_filter, np.min), (ndimage.maximum_filter, np.max)])
        expected = reduce(windows(x, footprint, **options), axis=-1)
        assert_array_equal(run(rng, function, x, footprint=footprint, **options), expected)


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((200, 900), (7, 7)),
        ((300, 500), (101, 67)),
        ((40, 50, 70), (21, 9, 30)),
        ((70000,), (2501,)),
        ((900, 40, 3), (130, 33, 1)),
        ((3, 2), (40, 17)),
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_boxes_over_many_tiles(shape, size, dtype):
    rng = np.random.default_rng(0)
    x = expected = (rng.random(shape) ** 1000 * 255).astype(dtype)  # Few cells are large, so that maxima differ.
    modes = [pick(rng, list(MODES)) for _ in shape]
    for axis, (length, mode) in enumerate(zip(size, modes, strict=True)):
        margins = [(length // 2, (length - 1) // 2) if a == axis else (0, 0) for a in range(x.ndim)]
        expected = sliding_window_view(np.pad(expected, margins, MODES[mode]), length, axis).max(axis=-1)
    for threads in (1, 3):
        with sw.config(threads=threads):
            assert_array_equal(ndimage.maximum_filter(x, size, mode=modes), expected)


@pytest.mark.parametrize("method", RANK_METHODS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ranks(method, dtype):
    rng = np.random.default_rng(dtype.num)
    done = 0
    while done < 6:
        x, footprint, options = draw_problem(rng, dtype, is_box=method == "rank-columns" or done % 2)
        if footprint.sum() < 3 or (method == "rank-columns" and sum(size > 1 for size in footprint.shape) != 2):
            continue
        rank, done = rng.integers(1, footprint.sum() - 1), done + 1
        with override(algorithm=method):
            result = run(rng, ndimage.rank_filter, x, rank, footprint=footprint, **options)
        assert_array_equal(result, np.sort(windows(x, footprint, **options))[..., rank])


@pytest.mark.parametrize("method", RANK_METHODS)
def test_a_rank_method_can_be_forced(method):
    with override(algorithm=method):
        op = RankFilter((7, 7), (3, 3), ("edge", "edge"), "", 0, 24)
        assert cpu_backend().kernel(op, Spec((30, 30), np.dtype(np.float32))).algorithm == method


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((131, 301), (3, 3)),
        ((67, 150), (5, 5)),
        ((30, 70, 3), (5, 5, 1)),
        ((9, 11, 300), (3, 3, 1)),
        ((9, 22, 70), (3, 3, 3)),
        ((50, 140), (9, 9)),
        ((70, 80), (21, 17)),
        ((12, 13, 14), (7, 7, 7)),
        ((3000,), (101,)),
    ],
)
@pytest.mark.parametrize("dtype", [np.dtype(name) for name in "Bhfd"], ids=str)
def test_medians_by_the_chosen_method(shape, size, dtype):
    x = draw_values(np.random.default_rng(1), shape, dtype)
    expected = np.sort(windows(x, np.ones(size, bool)))[..., np.prod(size) // 2]
    assert_array_equal(ndimage.median_filter(x, size), expected)


@pytest.mark.parametrize("dtype", [np.dtype(name) for name in "bBhHiIqQefd"], ids=str)
def test_structures_of_heights(dtype):
    rng = np.random.default_rng(dtype.num)
    for case in range(8):
        x, footprint, options = draw_problem(rng, dtype, is_box=case % 2)
        if dtype.kind != "f":
            x, options["cval"] = rng.integers(10, 100, x.shape).astype(dtype), 50
        heights = rng.integers(-9, 10, footprint.shape)
        expected = (windows(x, footprint, **options) - heights[footprint]).min(axis=-1).astype(dtype)
        result = run(rng, ndimage.grey_erosion, x, footprint=footprint, structure=heights, **options)
        assert_array_equal(result, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_gradient_goes_to_the_first_cell_that_holds_the_result(dtype):
    rng = np.random.default_rng(0)
    for case in range(30):
        x, footprint, options = draw_problem(rng, np.dtype(dtype), is_box=case % 2)
        rank, dy = pick(rng, [-1, footprint.sum() // 2]), rng.integers(1, 9, x.shape).astype(dtype)
        y, pullback = sw.vjp(lambda x: ndimage.rank_filter(x, rank, footprint=footprint, **options), x)  # noqa: B023
        values, y = windows(x, footprint, **options), y[..., None]
        first = np.argmax((values == y) | (np.isnan(values) & np.isnan(y)), axis=-1)
        cells = windows(np.arange(x.size).reshape(x.shape), footprint, **{**options, "cval": x.size})
        winners = np.take_along_axis(cells, first[..., None], -1)
        assert_array_equal(pullback(dy)[0].ravel(), np.bincount(winners.ravel(), dy.ravel(), x.size + 1)[:-1])


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [np.dtype(name) for name in "?bBhHiI"], ids=str)
def test_max_pool_of_integers(dtype, channels_last):
    rng = np.random.default_rng(dtype.num)
    for _ in range(5):
        space, channels = rng.integers(9, [20, 90]), rng.choice([1, 3, 6, 140 if channels_last else 2])
        x = draw_values(rng, (2, *space, channels) if channels_last else (2, channels, *space), dtype)
        kernel, stride, dilation, padding = (rng.integers(1, most, 2).tolist() for most in (5, 4, 3, 3))
        options = {"stride": stride, "dilation": dilation, "padding": padding, "channels_last": channels_last}
        y, indices = reference.max_pool(x.astype(np.float64), kernel, return_indices=True, **options)
        lowest = 0 if dtype.kind == "b" else np.iinfo(dtype).min
        assert_array_equal(sw.max_pool(any_layout(x, rng), kernel, **options), np.maximum(y, lowest))
        assert_array_equal(sw.max_pool(any_layout(x, rng), kernel, return_indices=True, **options)[1], indices)


@pytest.mark.parametrize("channels_last", [False, True])
def test_grey_dilation_by_one_flat_footprint_for_all_channels(channels_last):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 20, 50, 3) if channels_last else (2, 3, 20, 50))
    structure = np.broadcast_to(np.where(rng.random((4, 6)) < 0.7, 0, -np.inf), (3, 4, 6))
    options = {"stride": (1, 2), "dilation": (2, 3), "padding": 2, "channels_last": channels_last}
    assert_array_equal(sw.grey_dilation(x, structure, **options), reference.grey_dilation(x, structure, **options))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, out: sw.max_pool(x[None, None], 3, stride=1, padding=1, out=out[None, None]),
        lambda x, out: ndimage.grey_erosion(x.T, 9, output=out),
        lambda x, out: ndimage.median_filter(x, 3, output=out.T),
    ],
)
def test_bytes_are_filtered_where_they_lie(call, monkeypatch):
    monkeypatch.setattr("stridewise.backends.cpu.buffers.RECYCLED_BYTES", 2**40)  # So that every array is traced.
    x, out = np.ones((2, 601, 601), np.uint8)
    tracemalloc.start()
    try:
        call(x, out)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 4
    finally:
        tracemalloc.stop()
