"""Convolutions of concatenations and of enlarged images, against the program as it was written."""

import numpy as np
import pytest
from optimisation.networks import assert_optimising_changes_nothing

import stridewise as sw
from stridewise.cli.profile import profile
from stridewise.ops.window.resample import Resample


def labels(y, feeds):
    assert_optimising_changes_nothing(y.graph, feeds, [y])
    return {step.label.partition("+")[0] for step in profile([y], feeds, runs=1).steps}


def weights(g, *shape):
    return g.variable(f"w{len(g.nodes)}", np.random.default_rng(shape).standard_normal(shape), "float64")


@pytest.mark.parametrize("seed", range(30))
def test_any_window_on_repeated_cells(seed):
    rng, g, rank, last = np.random.default_rng(seed), sw.Graph(), seed % 3 + 1, seed % 2 == 1
    kernel, factors = (tuple(rng.integers(1, 4, rank).tolist()) for _ in range(2))
    kernel, factors, axis = kernel if seed % 5 else (1,) * rank, (factors[0] + 1, *factors[1:]), -1 if last else 1
    padding = rng.integers(0, 4, (rank, 2)).tolist() if seed % 4 and seed % 5 else "same"
    x = g.placeholder("x", (None, *[None] * rank, 8) if last else (None, 8, *[None] * rank), "float64")
    large = sw.upsample(x, factors, channels_last=last)
    skip = g.placeholder("skip", large.shape, "float64")
    parts = [[large], [large, skip], [skip, -skip, large, skip]][seed // 3 % 3]
    w, bias = weights(g, 12, 8 * len(parts), *kernel), weights(g, 12)
    y = sw.relu(sw.conv(np.concatenate(parts, axis), w, bias, padding=padding, channels_last=last))
    array = rng.standard_normal([8 if size == 8 else 3 for size in x.shape])
    feeds = {x: array, skip: np.cos(sw.upsample(array, factors, channels_last=last))}
    assert ("conv_transpose" if seed % 5 else "resample") in labels(y, feeds if parts[1:] else {x: array})
    w.value = 2 * w.value
    assert_optimising_changes_nothing(g, feeds, [y])


def decoder(**attributes):
    g = sw.Graph()
    x = g.placeholder("x", (1, 8, None, None), "float64")
    small = sw.max_pool(x, 2, ceil_mode=True)
    joined = np.concatenate([Resample((2, 3), x.shape[2:], **attributes)(small), x], 1)
    return x, sw.conv(joined, weights(g, 8, 16, 3, 3), padding=1)


def test_sizes_that_are_not_doubled_after_all_get_the_plain_steps():
    x, y = decoder()
    for size in (6, 7, 10):
        found = labels(y, {x: np.random.default_rng(size).standard_normal((1, 8, size, 4))})
        assert found & {"conv_transpose", "concatenate"} == {"concatenate" if size % 2 else "conv_transpose"}


@pytest.mark.parametrize("attributes", [{"mode": "linear"}, {"rounding": "floor"}, {"scale": (2.0, 2.5)}], ids=str)
def test_a_resize_that_does_not_repeat_stays(attributes):
    x, y = decoder(**attributes)
    assert "conv_transpose" not in labels(y, {x: np.random.default_rng(0).standard_normal((1, 8, 6, 8))})


def test_two_convolutions_share_a_concatenation_that_is_never_written():
    x, y = decoder()
    joined = y.call.inputs[0]
    found = labels(y * sw.conv(joined, weights(y.graph, 8, 16, 1, 1)), {x: np.arange(192.0).reshape(1, 8, 6, 4)})
    assert "conv_transpose" in found
    assert "concatenate" not in found


def test_an_enlarged_output_changes_layout_while_it_is_small():
    g = sw.Graph()
    x = g.placeholder("x", (1, 8, None, None), "float64")
    y = sw.upsample(sw.conv(x, weights(g, 8, 8, 1, 1)), 4, mode="linear")
    assert_optimising_changes_nothing(g, feeds := {x: np.arange(96.0).reshape(1, 8, 3, 4)}, [y])
    assert profile([y], feeds, runs=1).steps[-1].label == "resample"


def test_wide_parts_are_not_joined_and_must_still_have_one_size():
    g = sw.Graph()
    a, b = (g.placeholder(name, (1, 16, None), "float64") for name in "ab")
    y = sw.conv(np.concatenate([a, b], 1), weights(g, 8, 32, 1))
    assert labels(y, {a: np.ones((1, 16, 5)), b: np.arange(80.0).reshape(1, 16, 5)}) == {"conv"}
    with pytest.raises(ValueError, match="must agree"):
        g.run({a: np.ones((1, 16, 5)), b: np.ones((1, 16, 1))}, [y])
