"""Sizes that are built from each other, layer after layer, cost work in proportion to the graph."""

import copy
import cProfile
import pickle
import pstats

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.core import dims

W = np.array([[[0.25, -0.5, 0.25]]])


def cropped_residual(x, padding=0):
    y = sw.conv(x, W, padding=padding)
    return y + x[:, :, -y.shape[2] :]


def centred_residual(x):
    y = sw.conv(x, W)
    margin = (x.shape[2] - y.shape[2]) // 2
    return y + x[:, :, margin : margin + y.shape[2]]


LAYERS = {
    "cropped residual": cropped_residual,
    "padded residual": lambda x: cropped_residual(x, 1),
    "centred residual": centred_residual,
    "crop": lambda x: x[:, :, 1:-1],
    "down and up": lambda x: x + sw.upsample(sw.avg_pool(x, 2, ceil_mode=True), 2)[:, :, : x.shape[2]] / 64,
    "growing sum": lambda x: np.concatenate([x, x[:, :, : x.shape[2] // 300]], 2),
    "roll": lambda x: np.roll(x[:, :, 1:], 3, 2),
}


def network(x, layer, depth):
    for _ in range(depth):
        x = layer(x)
    return x


def life_of_a_network(layer, depth, path):
    g = sw.Graph()
    y = network(g.placeholder("x", (None, 1, None), "float64"), layer, depth)
    g.outputs = [y, *g.gradients(y, "x")]
    assert len(repr(y)) < 10_000 and "flops" in g.summary()
    g.save(path)
    x = np.random.default_rng(0).random((2, 1, 2 * depth + 301))
    value, pullback = sw.vjp(lambda x: network(x, layer, depth), x)
    loaded = sw.load(path)
    assert loaded[y.name].shape == y.shape
    for result, expected in zip(loaded.run({"x": x}).values(), (value, *pullback(np.ones_like(value))), strict=True):
        assert_allclose(result, expected, rtol=1e-9, atol=1e-9 * abs(expected).max(), strict=True)


def calls(function, *arguments):
    with cProfile.Profile() as profile:
        function(*arguments)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("name", LAYERS)
def test_work_and_files_grow_linearly(name, tmp_path):
    short, long = (calls(life_of_a_network, LAYERS[name], depth, tmp_path / f"{depth}") for depth in (20, 60))
    growth = 9 if name == "growing sum" else 4.5  # A sum is only closed at 64 terms.
    assert long < growth * short
    assert (tmp_path / "60").stat().st_size < growth * (tmp_path / "20").stat().st_size


def nested(size, depth):
    for layer in range(depth):
        size = dims.maximum(size * 2 // 3, 5) + size // (4 + layer % 2) if layer % 2 else dims.maximum(size // 2, 3) * 3
    return size


def test_a_size_nested_deeper_than_the_stack(tmp_path):
    g = sw.Graph()
    x = g.placeholder("x", ("n",))
    size = nested(x.shape[0], 1200)
    assert pickle.loads(pickle.dumps(size)) == copy.deepcopy(size) == nested(dims.symbol("n"), 1200) != size + 1
    g.outputs = [(x + size % 1000).named("y")]
    g.save(tmp_path / "graph")
    feeds, expected = {"x": np.zeros(7, np.float32)}, [nested(7, 1200) % 1000] * 7
    assert "flops" in g.summary({"x": (7,)})
    for optimize in (False, True):
        with sw.config(optimize=optimize):
            assert_array_equal(sw.load(tmp_path / "graph").run(feeds)["y"], expected)


def test_a_long_chain_of_values_that_follow_from_a_size():
    x = sw.Graph().placeholder("x", (None,), "int64")
    steps = network(np.arange(x.shape[0], like=x), lambda steps: steps[::-1] + 1, 400)
    assert_array_equal((x + steps).eval({x: [0, 10, 20]}), [400, 411, 422])


@pytest.mark.parametrize("name", ["cropped residual", "crop"])
def test_deep_sizes_pass_through_onnx(name, tmp_path):
    pytest.importorskip("onnx")
    g = sw.Graph()
    g.outputs = [network(g.placeholder("x", (1, 1, None), "float64"), LAYERS[name], 60).named("y")]
    sw.onnx.save(g, tmp_path / "model.onnx")
    x = np.random.default_rng(0).random((1, 1, 150))
    assert_allclose(sw.onnx.load(tmp_path / "model.onnx").run({"x": x})["y"], network(x, LAYERS[name], 60))


STEPS = [
    lambda a, b, k: a + b + k,
    lambda a, b, k: a - b,
    lambda a, b, k: a * b % 1009,
    lambda a, b, k: (a + k) // (abs(k) + 2),
    lambda a, b, k: dims.maximum(a + k, b),
    lambda a, b, k: dims.minimum(a, b - k, 40),
]


@given(st.integers(0, 2**32))
def test_algebra_keeps_the_value_of_a_size(seed):
    rng = np.random.default_rng(seed)
    values = {name: int(rng.integers(30)) for name in "abc"}
    sizes, numbers = [*map(dims.symbol, values)], [*values.values()]
    for _ in range(40):
        step, k, (i, j) = STEPS[rng.integers(len(STEPS))], int(rng.integers(-3, 4)), rng.integers(-3, 0, 2)
        sizes.append(step(sizes[i], sizes[j], k))
        numbers.append(step(numbers[i], numbers[j], k))
        assert numbers[-1] >= 0 or not dims.never_negative(sizes[-1])
    partly = dims.substitute(sizes[-1], {"a": values["a"]})
    assert dims.substitute(sizes[-1], values) == dims.substitute(partly, values) == numbers[-1]


def test_unnamed_layers_take_linear_work():
    def build(depth):
        network(sw.Graph().placeholder("x", (None, 2)), lambda x: sw.layers.dropout(sw.layers.dense(x, 2)), depth)

    build(1)
    assert calls(build, 400) < 4.1 * calls(build, 100)


def test_an_unnamed_layer_takes_the_first_free_name():
    g = sw.Graph()
    x = g.placeholder("x", (None, 2))
    first, second, third = (g.constant(name, 0) for name in ("dense", "dense_1", "dense_3"))
    assert [sw.layers.dense(x, 2).name for _ in range(2)] == ["dense_2", "dense_4"]
    second.named("other")
    with pytest.raises(ValueError, match="features"):
        sw.layers.dense(x, 0)
    assert [sw.layers.dense(x, 2).name for _ in range(2)] == ["dense_1", "dense_5"]
    assert (first.name, third.name) == ("dense", "dense_3")
