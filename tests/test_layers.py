import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise import layers

RNG = np.random.default_rng(0)


def test_layers_make_their_variables_under_their_names():
    g = sw.Graph()
    x = g.placeholder("x", (None, 9, 9, 4), "float64")
    with g.scope("stem"):
        h = layers.conv(x, 6, 3, groups=2, stride=2, channels_last=True).named("renamed")
        h = layers.conv(h, 2, (1, 2), bias=False, channels_last=True)
    h = layers.conv_transpose(h, 4, 2, stride=2, groups=2, channels_last=True, name="up")
    y = layers.dense(layers.layer_norm(h), 5)
    assert {name: node.shape for name, node in g.variables.items()} == {
        "stem/conv/weight": (6, 2, 3, 3),
        "stem/conv/bias": (6,),
        "stem/conv_1/weight": (2, 6, 1, 2),
        "up/weight": (2, 2, 2, 2),
        "up/bias": (4,),
        "layer_norm/scale": (4,),
        "layer_norm/bias": (4,),
        "dense/weight": (4, 5),
        "dense/bias": (5,),
    }
    assert g["dense"] is y and g["up"] is h
    g["dense/bias"].value = np.arange(5)
    got = g.run({"x": RNG.standard_normal((2, 9, 9, 4))}, ["layer_norm", y])
    assert got["dense"].shape == (2, 8, 6, 5)
    assert_allclose(got["dense"], got["layer_norm"] @ g["dense/weight"].value + np.arange(5))


@pytest.mark.parametrize(
    ("init", "variance"), [("he", 2 / 180), ("xavier", 2 / 540), ("uniform", 1 / 540), ("zeros", 0)]
)
def test_initialisers_have_their_variance(init, variance):
    g = sw.Graph()
    layers.conv(g.placeholder("x", (1, 20, 5, 5)), 40, 3, init=init)
    assert_allclose(np.mean(g["conv/weight"].value ** 2), variance, rtol=0.06)


def test_weights_follow_from_seed_and_name():
    def weights(seed):
        g = sw.Graph()
        layers.dense(layers.dense(g.placeholder("x", (1, 3)), 3, seed=seed), 3, seed=seed)
        return g["dense/weight"].value, g["dense_1/weight"].value

    assert_array_equal(weights(1), weights(1))
    assert (weights(1)[0] != weights(1)[1]).all() and (weights(1)[0] != weights(2)[0]).all()


def test_embedding_looks_rows_up():
    g = sw.Graph()
    y = layers.embedding(
        g.placeholder("i", (None,), "int64"), 3, 2, init=lambda shape, rng: np.arange(6).reshape(shape)
    )
    assert_array_equal(y.eval({"i": [2, 0]}), np.float32([[4, 5], [0, 1]]), strict=True)


@pytest.mark.parametrize(
    ("shape", "last"), [((5, 3), False), ((4, 3, 2, 6), False), ((4, 2, 3), True), ((1, 3), False)]
)
def test_batch_norm_in_both_modes(shape, last):
    g = sw.Graph()
    declared = [size if axis == (len(shape) - 1 if last else 1) else None for axis, size in enumerate(shape)]
    y = layers.batch_norm(g.placeholder("x", declared, "float64"), momentum=0.25, channels_last=last)
    x = RNG.standard_normal(shape) * 3 + 1

    def rows(array):
        return (array if last else np.moveaxis(array, 1, -1)).reshape(-1, 3)

    expected = (rows(x) - rows(x).mean(axis=0)) / np.sqrt(rows(x).var(axis=0) + 1e-5)
    assert_allclose(rows(y.eval({"x": x}, training=True)), expected, atol=1e-12)
    mean, variance = 0.25 * rows(x).mean(axis=0), 0.75 + 0.25 * rows(x).var(axis=0, ddof=int(len(rows(x)) > 1))
    for _ in range(2):
        assert_allclose(rows(y.eval({"x": x})), (rows(x) - mean) / np.sqrt(variance + 1e-5))
    assert list(g.variables) == ["batch_norm/scale", "batch_norm/bias"]


def test_one_gradient_node_serves_both_modes():
    g = sw.Graph()
    x = g.placeholder("x", (None, 3), "float64")
    (dx,) = g.gradients(np.sin(layers.batch_norm(x, momentum=0)), [x])
    array, ones, zeros = RNG.standard_normal((4, 3)), np.ones(3), np.zeros(3)
    for training, statistics in [(True, ()), (False, (zeros, ones))]:
        expected = sw.grad(lambda x, given: np.sin(sw.batch_norm(x, ones, zeros, *given)).sum())(array, statistics)
        assert_allclose(dx.eval({"x": array}, training=training), expected)


def test_dropout_draws_a_new_mask_at_each_training_run():
    g = sw.Graph()
    x = g.placeholder("x", (None,))
    outputs = [layers.dropout(x, 0.25), layers.dropout(x, 0.25)]
    feeds = {"x": np.full(4000, 3)}
    masks = [value for _ in range(2) for value in g.run(feeds, outputs, training=True).values()]
    assert len({mask.tobytes() for mask in masks}) == 4
    assert set(np.unique(masks)) == {0, 4} and abs(np.mean(masks) - 3) < 0.06
    assert_array_equal(outputs[0].eval(feeds), feeds["x"])


def test_a_failed_layer_leaves_nothing_behind():
    g = sw.Graph()
    x = g.placeholder("x", (None, 2, 4, None))
    with pytest.raises(ValueError, match="no window fits"):
        layers.conv(x, 3, 5, name="first")
    with pytest.raises(ValueError, match=r"'x'.*no known number"):
        layers.dense(x, 3)
    with pytest.raises(ValueError, match="groups=2 must divide"):
        layers.conv(x, 3, 1, groups=2)
    with pytest.raises(TypeError, match="must be a node"):
        layers.dense(np.ones((2, 2)), 3)
    assert list(g) == ["x"]
    assert layers.conv(x, 3, 3, name="first").name == "first"


@pytest.mark.parametrize(("name", "gates"), [("lstm", 4), ("gru", 3), ("rnn", 1)])
def test_a_recurrent_layer_is_its_op_on_its_own_variables(name, gates):
    g, x = sw.Graph(), RNG.standard_normal((2, 4, 5))
    options = {"direction": "both", "lengths": [4, 2]}
    results = getattr(layers, name)(g.placeholder("x", (2, None, 5), "float64"), 3, **options)
    assert [node.name for node in results] == [name, f"{name}/h", f"{name}/c"][: 2 + (name == "lstm")]
    arrays = [node.value for node in g.variables.values()]
    assert [array.shape for array in arrays[:3]] == [(2, 3 * gates, 5), (2, 3 * gates, 3), (2, 3 * gates)]
    assert arrays[2].tolist() == [[name == "lstm" and 3 <= row < 6 for row in range(3 * gates)]] * 2
    for node, expected in zip(results, getattr(sw, name)(x, *arrays, **options), strict=True):
        assert_allclose(node.eval({"x": x}), expected)
