"""ND4J's layers and image ops, against plain formulas and answers worked out by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.dialects.nd4j import execute

RNG = np.random.default_rng(0)
X, G = RNG.standard_normal((2, 2, 3, 4, 5))
ROW = np.array([0.0, 8, 4, 12]).reshape(1, 1, 4, 1)


def one(*args, **kwargs):
    (result,) = execute(*args, **kwargs)
    return result


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def assert_is_gradient(gradients, function, inputs, g):
    for position, gradient in enumerate(gradients):
        step = 1e-6 * RNG.standard_normal(inputs[position].shape)
        ends = [
            function(*(x + sign * step if at == position else x for at, x in enumerate(inputs))) for sign in (1, -1)
        ]
        assert gradient.shape == step.shape
        assert_allclose((gradient * step).sum(), ((ends[0] - ends[1]) * g).sum() / 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "others", "options", "formula"),
    [
        ("relu", [], {"targs": [0]}, lambda x: np.maximum(x, 0)),
        ("lrelu", [], {}, lambda x: np.maximum(x, 0.01 * x)),
        ("elu", [], {"targs": [2]}, lambda x: np.where(x > 0, x, 2 * np.expm1(x))),
        ("softplus", [], {}, lambda x: np.log1p(np.exp(x))),
        ("softmax", [], {"iargs": [1]}, lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
        ("prelu", [(3, 5)], {"iargs": [2]}, lambda x, a: np.where(x > 0, x, x * a[:, None])),
        ("biasadd", [5], {}, np.add),
        ("biasadd", [3], {"bargs": [True]}, lambda x, b: x + b[:, None, None]),
        ("concat", [(2, 3, 1, 5)], {"iargs": [-2]}, lambda *arrays: np.concatenate(arrays, 2)),
    ],
)
def test_a_layer_and_its_gradient(name, others, options, formula):
    inputs = [X, *map(RNG.standard_normal, others)]
    y = one(name, inputs, **options)
    assert_allclose(y, formula(*inputs))
    gradients = execute(f"{name}_bp", [*inputs, g := RNG.standard_normal(y.shape)], **options)
    assert len(gradients) == len(inputs)
    assert_is_gradient(gradients, formula, inputs, g)


def test_the_cutoff_of_relu_is_a_floor_that_its_gradient_ignores():
    assert_array_equal(one("relu", [X], targs=[0.5]), np.maximum(X, 0.5))
    assert_array_equal(one("relu_bp", [X, G], targs=[0.5]), G * (X > 0))


@pytest.mark.parametrize("axes", [(), (1,), (1, 3)])
@pytest.mark.parametrize(("scaled", "shifted"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_batchnorm_and_its_gradient_in_training(axes, scaled, shifted):
    pooled, iargs = tuple({0, 1, 2, 3} - set(axes or [3])), [scaled, shifted, *axes]
    kept = {"axis": pooled, "keepdims": len(axes) > 1}
    statistics, spread = [X.mean(**kept), X.var(**kept)], X.mean(pooled, keepdims=True).shape
    extras = list(RNG.standard_normal((scaled + shifted, *statistics[0].shape)))

    def formula(x, *extras):
        y = (x - x.mean(pooled, keepdims=True)) / np.sqrt(x.var(pooled, keepdims=True) + 0.01)
        return y * (extras[0].reshape(spread) if scaled else 1) + (extras[-1].reshape(spread) if shifted else 0)

    assert_allclose(one("batchnorm", [X, *statistics, *extras], iargs, [0.01]), formula(X, *extras))
    dx, dmean, dvariance, *others = execute("batchnorm_bp", [X, *statistics, *extras, G], iargs, [0.01])
    assert_array_equal([dmean, dvariance], np.zeros_like(statistics), strict=True)
    assert len(others) == len(extras)
    assert_is_gradient([dx, *others], formula, [X, *extras], G)


def test_batchnorm_bp_with_statistics_that_are_not_the_batch_s():
    x, g, inverse = X[0, 0], G[0, 0], 0.5
    centred = x - 1
    expected = inverse * (g - g.mean(0)) - inverse**3 * (g * centred).mean(0) * (centred - centred.mean(0))
    assert_allclose(execute("batchnorm_bp", [x, np.ones(5), np.full(5, 3.0), g], [0, 0], [1.0])[0], expected)


def test_reshape_and_concat():
    assert_array_equal(one("reshape", [X], [-1, 10]), X.reshape(-1, 10))
    assert_array_equal(one("reshape", [X], [-102, 10, -1]), X.reshape(10, -1, order="F"))
    assert_array_equal(one("reshape", [X, np.array([8, 15])], [-99]), X.reshape(8, 15))
    assert one("concat", [np.array(1.0), np.array([2.0, 3]), np.array(0)], bargs=[True]).tolist() == [1, 2, 3]
    with pytest.raises(TypeError, match="one dtype"):
        execute("concat", [X, X.astype("f4")], [0])


@pytest.mark.parametrize("mode", range(4))
def test_null_weights_are_ones(mode):
    for name in ("mean_sqerr_loss", "mean_sqerr_loss_grad"):
        for pair in zip(execute(name, [X, None, G], [mode]), execute(name, [X, np.ones(()), G], [mode]), strict=True):
            assert_array_equal(*pair, strict=True)
    with pytest.raises(TypeError, match="input 0"):
        execute("mean_sqerr_loss", [None, X, G], [mode])


@pytest.mark.parametrize(
    ("name", "size", "options", "expected"),
    [
        ("resize_bilinear", None, {"iargs": [1, 8]}, [0, 4, 8, 6, 4, 8, 12, 12]),
        ("resize_bilinear", 7, {"bargs": [True]}, [0, 4, 8, 6, 4, 8, 12]),
        ("resize_bilinear", 2, {"bargs": [False, True]}, [4, 8]),
        ("resize_nearest_neighbor", 3, {}, [0, 8, 4]),
        ("resize_nearest_neighbor", 3, {"bargs": [True]}, [0, 4, 12]),
        ("resize_nearest_neighbor", 2, {"bargs": [False, True]}, [8, 12]),
        ("resize_bicubic", 8, {}, [0, 4.375, 8, 6, 4, 7.625, 12, 12.75]),
        ("resize_area", 3, {}, [2, 6, 10]),
        ("resize_area", 3, {"bargs": [True]}, [8 / 3, 16 / 3, 12]),
        ("resize_images", None, {"iargs": [1, 2, 3]}, [4, 8]),
        ("resize_images", 2, {"iargs": [1], "bargs": [False, True]}, [0, 8, 4, 12]),
        ("image_resize", 8, {}, [0, 2, 6, 7, 5, 6, 10, 12]),
        ("image_resize", 2, {"iargs": [1]}, [8, 12]),
        ("extract_image_patches", None, {"iargs": [1, 2, 1, 1, 1, 2, 1]}, [0, 8, 0, 4, 8, 12, 4, 0]),
    ],
)
def test_images(name, size, options, expected):
    assert_allclose(one(name, [ROW] if size is None else [ROW, [1, size]], **options).ravel(), expected, rtol=1e-6)


def test_blocks_boxes_and_top_k():
    deep = np.arange(8.0).reshape(1, 1, 1, 8)
    wide = one("depth_to_space", [deep], [2, 1])
    assert wide[0, :, :, 0].tolist() == [[0, 2], [4, 6]]
    assert_array_equal(one("space_to_depth", [wide.transpose(0, 3, 1, 2)], [2, 0]), deep.reshape(1, 8, 1, 1))
    assert one("crop_and_resize", [ROW, [[0, 0.5, 0, 1.5]], [0], [1, 3]], targs=[-1]).ravel().tolist() == [6, 12, -1]
    boxes, scores = np.array([[0, 0, 1, 2.0], [0, 0, 1, 1.5], [5, 5, 6, 6]]), np.array([3, 4, 1.0])
    assert one("non_max_suppression", [boxes, scores], [3]).tolist() == [1, 2]
    assert one("non_max_suppression_v3", [boxes, scores, 3, 0.8, 2.0]).tolist() == [1, 0]
    assert [y.tolist() for y in execute("top_k", [ROW.ravel()], [2])] == [[12, 8], [3, 1]]
    assert [y.tolist() for y in execute("top_k", [ROW.ravel(), 2], bargs=[False])] == [[8, 12], [1, 3]]


def plain_lstm(x, steps, w, r, b, h, c, peep):
    """One sequence, over the given steps, with the gates' activation a sigmoid and the others 2 * tanh(x / 2)."""
    y, (to_input, to_forget, to_output) = np.zeros((len(x), len(h))), np.split(peep, 3)
    for t in steps:
        i, f, candidate, o = np.split(x[t] @ w + h @ r + b, 4)
        c = sigmoid(f + to_forget * c) * c + sigmoid(i + to_input * c) * 2 * np.tanh(candidate / 2)
        y[t] = h = sigmoid(o + to_output * c) * np.tanh(c)
    return y, h * bool(steps), c * bool(steps)


@pytest.mark.parametrize(("layout", "mode"), [(0, 0), (1, 1), (2, 1), (2, 2), (1, 3), (3, 4)])
def test_lstm_layer(layout, mode):
    x, lengths, directions = X[0], [4, 2, 0], 1 + (mode > 1)
    w, r, b, h, c, peep = (
        RNG.standard_normal((directions, *shape)) for shape in [(5, 8), (2, 8), (8,), (3, 2), (3, 2), (6,)]
    )

    def steps(direction, n):
        return range(3, 3 - n, -1) if mode == 1 else range(n)[:: 1 - 2 * direction]

    runs = [
        [plain_lstm(x[e], steps(d, n), w[d], r[d], b[d], h[d, e], c[d, e], peep[d]) for e, n in enumerate(lengths)]
        for d in range(directions)
    ]
    ys, *states = (np.array([[run[part] for run in row] for row in runs]) for part in range(3))
    order = {1: (0, 1, 2), 2: (0, 2, 1)}.get(layout, (1, 0, 2))
    y = ys.transpose(2, 0, 1, 3) if mode == 4 else (np.concatenate(ys, 2) if mode == 3 else ys.sum(0)).transpose(order)
    w, r, b, h, c, peep, *states = (array if mode > 1 else array[0] for array in (w, r, b, h, c, peep, *states))
    inputs = [x.transpose(order), w, r, b, np.array(lengths), h, c, peep]
    results = execute("lstmLayer", inputs, [layout, mode, 2, 6, 0], [0, 2, 0.5], [True] * 8)
    for result, expected in zip(results, [y, *states], strict=True):
        assert_allclose(result, expected, atol=1e-12, strict=True)
    with pytest.raises(ValueError, match="clipping"):
        execute("lstmLayer", inputs, [layout, mode, 2, 0, 0], [1], [True] * 8)


def test_gru():
    def formula(x, h, w, r, b):
        outputs = []
        for row in x:
            own, carried = np.split(row @ w + b, 3, 1), np.split(h @ r, 3, 1)
            reset, update = sigmoid(own[0] + carried[0]), sigmoid(own[1] + carried[1])
            outputs.append(h := update * h + (1 - update) * np.tanh(own[2] + reset * carried[2]))
        return np.stack(outputs)

    inputs, g = [X[0], *map(RNG.standard_normal, [(4, 2), (5, 6), (2, 6), 6])], G[0, :, :, :2]
    assert_allclose(one("gru", inputs), formula(*inputs))
    assert_is_gradient(execute("gru_bp", [*inputs, g]), formula, inputs, g)


@pytest.mark.parametrize("heads", [(), (3,)])
def test_attention_has_the_steps_last(heads):
    q, k, v = (RNG.standard_normal((2, *heads, *shape)) for shape in [(4, 3), (4, 5), (6, 5)])
    mask = np.array([[1.0, 1, 0, 1, 0], [0, 1, 1, 1, 1]])

    def weights(q, k):
        terms = np.exp(k.swapaxes(-1, -2) @ q / 2) * mask.reshape(2, *[1] * len(heads), 5, 1)
        return terms / terms.sum(-2, keepdims=True)

    y, shares = execute("dot_product_attention", [q, k, v, mask], [1, 1])
    assert_allclose(shares, weights(q, k))
    assert_allclose([y, one("dot_product_attention", [q, k, v, mask], [1, 0])], [v @ shares] * 2)
    gradients = execute("dot_product_attention_bp", [q, k, v, y, mask], [1])
    assert_is_gradient(gradients, lambda q, k, v: v @ weights(q, k), [q, k, v], y)


def test_a_network_of_named_ops_in_a_graph():
    mean, variance, bias = RNG.uniform(1, 2, (3, 5))

    def network(x):
        y = one("batchnorm", [one("biasadd", [x, bias]), mean, variance], [0, 0], [1e-5])
        y = one("concat", [y, one("relu", [y], targs=[0.1])], [3])
        return one("softmax", [one("reshape", [one("resize_bilinear", [y], [2, 3])], [-1, 60])])

    assert_allclose(network(sw.Graph().placeholder("x", (None, 3, 4, 5), "float64")).eval({"x": X}), network(X))
