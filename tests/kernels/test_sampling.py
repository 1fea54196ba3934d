"""The sampling kernels against the same ops in NumPy, on sizes that reach every path."""

import typing

import numpy as np
import pytest
import sampling_reference as reference
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.ops.sampling.filters import Filter
from stridewise.ops.sampling.points import Sample, SampleGrad
from stridewise.ops.sampling.stencils import Beyond

from harness import assert_close

# (lead, space, trail, out): vectors across points, across channels, and across channels after a transposition.
SHAPES = [
    ((), (37,), (), (1100,)),
    ((3,), (21, 19), (), (3, 150)),
    ((9,), (6, 7), (), (5, 9)),
    ((2,), (9, 1), (70,), (11,)),
    ((), (8, 7, 9), (3,), (2, 5, 4)),
    ((), (7, 2, 8, 9), (), (40,)),
]


def points_for(rng, points, space, out):
    rank, sizes = len(space), np.array(space)
    if points == "affine":
        return np.concatenate([rng.uniform(-1, 1, (2, rank, len(out))) * 3 / out, rng.uniform(0, 5, (2, rank, 1))], 2)
    shares = rng.uniform(-1, 1, (2, *out, rank)) * rng.choice([0.6, 1.2, 9], (2, *out, 1), p=[0.7, 0.2, 0.1])
    # Quarters of a cell make ties, and points on the ends.
    return np.moveaxis(np.round((shares + 1) * 2 * sizes) / 4, -1, 1) if points == "cells" else shares


@pytest.mark.parametrize("beyond", typing.get_args(Beyond))
@pytest.mark.parametrize("name", typing.get_args(Filter))
def test_the_kernels_match_the_expansion(name, beyond):
    rng = np.random.default_rng(list(map(ord, name + beyond)))
    for lead, space, trail, out in SHAPES:
        points, dtype = str(rng.choice(["cells", "cells", "edges", "centres", "affine"])), rng.choice(list("fd"))
        derivative = tuple(rng.choice([0, 0, 0, 1, 2], len(space)).tolist())
        attributes = 1 + len(lead), derivative, name, beyond, points, out if points == "affine" else None
        x = rng.standard_normal((2, *lead, *space, *trail)).astype(dtype)
        at = points_for(rng, points, space, out).astype(rng.choice([dtype, "d"]))
        forward, backward = Sample(*attributes, fill=float(rng.integers(2))), SampleGrad(space, *attributes)
        y = forward(x, at)
        assert_close(y, forward.expanded(x, at))
        dy = rng.standard_normal(y.shape).astype(dtype)
        assert_close(backward(dy, at), backward.expanded(dy, at))


@pytest.mark.parametrize("channels_last", [False, True])
def test_any_thread_count_gives_the_same_bits(channels_last):
    rng = np.random.default_rng(0)
    x, grid = rng.standard_normal((1, 40, 40, 40), np.float32), rng.uniform(-1.1, 1.1, (1, 50, 50, 2)).astype("f")
    rois = np.hstack([np.zeros((60, 1)), np.sort(rng.uniform(0, 40, (60, 2, 2)), axis=1).reshape(60, 4)])
    calls = [
        lambda x: sw.grid_sample(x, grid, mode="cubic", channels_last=channels_last),
        lambda x: sw.roi_align(x, rois, 5, channels_last=channels_last),
    ]
    for call in calls:
        runs = []
        for threads in 1, 3:
            with sw.config(threads=threads):
                y, pullback = sw.vjp(call, x)
                runs.append([y, *pullback(y)])
        for single, threaded in zip(*runs, strict=True):
            assert_array_equal(single, threaded)


@pytest.mark.parametrize("channels", [1, 20])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_nan_cell_reaches_only_the_points_that_read_it(channels, mode):
    rng = np.random.default_rng(0)
    x, grid = rng.standard_normal((1, channels, 9, 20)), rng.uniform(-1.5, 1.5, (1, 80, 2))
    x[0, 0, 0, 0] = x[0, 0, 4, 9] = np.nan
    assert_close(sw.grid_sample(x, grid, mode=mode), reference.grid_sample(x, grid, mode=mode))


@pytest.mark.parametrize(
    ("padding_mode", "expected"),
    [("zeros", [np.nan, 0, 0, 0]), ("edge", [np.nan, 1, 3, 3]), ("wrap", [np.nan, np.nan, np.nan])],
)
def test_points_that_are_not_finite(padding_mode, expected):
    grid = np.array([np.nan, -np.inf, np.inf, 1e30], np.float32)[: len(expected)].reshape(1, -1, 1)
    y = sw.grid_sample(np.array([[[1, 2, 3]]], np.float32), grid, padding_mode=padding_mode)
    assert_array_equal(y.ravel(), expected)


@pytest.mark.parametrize("pool", ["roi_align", "roi_pool"])
@pytest.mark.parametrize("space", [(9,), (5, 4, 6)])
def test_regions_at_other_ranks(pool, space):
    rng, bins = np.random.default_rng(0), (2,) * len(space)
    x = rng.standard_normal((2, 70, *space))
    rois = np.hstack([[[1], [0]], np.sort(rng.uniform(-2, 8, (2, 2, len(space))), axis=1).reshape(2, -1)])
    assert_allclose(getattr(sw, pool)(x, rois, bins), getattr(reference, pool)(x, rois, bins), atol=1e-12)


@pytest.mark.parametrize("pool", [sw.roi_align, sw.roi_pool])
def test_boxes_that_are_huge_or_not_finite(pool):
    rois = np.array([[0, -1e12, -1e12, 1e12, 1e12], [0, 0, 0, np.nan, 1], [0, 0, 0, np.inf, 1], [0, 1e30, 0, 2e30, 1]])
    whole = 1 if pool is sw.roi_pool else 25 / 4e24  # The samples from -1 to 4 on each axis.
    assert_allclose(pool(np.ones((1, 1, 4, 4)), rois, 1).ravel(), [whole, np.nan, np.nan, 0])


@pytest.mark.parametrize("pool", [sw.roi_align, sw.roi_pool])
def test_the_number_of_regions_may_be_unknown_or_zero(pool):
    graph, image = sw.Graph(), np.random.default_rng(0).standard_normal((2, 9, 6, 7))
    x, rois = graph.placeholder("x", (None, 9, None, None), "float64"), graph.placeholder("rois", (None, 5))
    y = pool(x, rois, 2)
    (dx,) = graph.gradients(y.sum(), [x])
    for count in 3, 0, 1:
        feeds = {"x": image, "rois": np.tile(np.float32([1, 0.5, 1, 5, 4]), (count, 1))}
        assert_allclose(y.eval(feeds), getattr(reference, pool.__name__)(image, feeds["rois"], (2, 2)))
        assert_allclose(dx.eval(feeds).sum(axis=(1, 2, 3)), [0, 36 * count])
