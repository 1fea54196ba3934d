"""Building, running and differentiating graphs."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.compiler.runner import MAX_PLANS

X = np.float32([[1, 2, 3], [4, 5, 6]])
W = np.float32([1, 10, 100])


@pytest.fixture
def g():
    graph = sw.Graph()
    (graph.placeholder("x", (None, 3)) * graph.variable("w", W)).sum(axis=1).named("y")
    return graph


def test_a_run_takes_names_or_nodes_and_casts_feeds(g):
    assert_array_equal(g.run({"x": X.astype(">i2")}, ["y"])["y"], np.float32([321, 654]), strict=True)
    assert list(g.run({g["x"]: X.tolist()}, [g["y"], "w"])) == ["y", "w"]
    assert g["y"].eval({"x": np.zeros((0, 3))}).shape == (0,)


def test_default_outputs(g):
    assert list(g.run({"x": X})) == ["y"]
    g.outputs = ["multiply", "w"]
    assert list(g.run({"x": X})) == ["multiply", "w"]


def test_only_ancestors_run(g):
    np.take(g["w"], g.constant("outside", [7]))
    g.placeholder("unfed", ()) + g["y"]
    assert_array_equal(g["y"].eval({"x": X}), [321, 654])


def test_names_are_unique_and_scopes_nest(g):
    with g.scope("block"), g.scope("inner"):
        nodes = [g.variable("w", W), np.exp(g["y"]), np.exp(g["y"]), (-g["y"]).named("y")]
    assert [node.name for node in nodes] == [f"block/inner/{name}" for name in ("w", "exp", "exp_1", "y")]
    assert list(g.variables) == ["w", "block/inner/w"]
    pooled = sw.max_pool(g.placeholder("image", (1, 1, 4)), 2, return_indices=True)
    assert [node.name for node in pooled] == ["max_pool", "max_pool:1"]


def test_renaming_frees_the_old_name_and_automatic_names_give_way(g):
    product, y = g["multiply"], g["y"]
    assert y.named("multiply") is g["multiply"]
    assert "y" not in g and g[product.name] is product and product.name != "multiply"


def test_unknown_sizes_reach_ops_and_numbers():
    g = sw.Graph()
    x, w = g.placeholder("x", (None, 1, -1, None), "float64"), np.arange(6.0).reshape(1, 1, 2, 3)

    def f(x):
        y = sw.conv_transpose(
            sw.conv(x, w, stride=2, padding="same"), w, stride=2, padding="same", output_size=x.shape[2:]
        )
        return sw.adaptive_avg_pool(y, (x.shape[2] // 2, 2)).reshape(x.shape[0], -1) / x.shape[3]

    y = f(x)
    (dx,) = g.gradients((y**2).mean(), [x])
    for shape in [(1, 1, 5, 8), (3, 1, 6, 7)]:
        array = np.random.default_rng(0).standard_normal(shape)
        assert_allclose(y.eval({"x": array}), f(array))
        assert_allclose(dx.eval({"x": array}), sw.grad(lambda x: (f(x) ** 2).mean())(array))


def test_a_placeholder_may_be_needed_only_for_its_shape(g):
    ones = np.ones_like(g["x"]).named("ones")
    assert ones.eval({"x": X}).shape == (2, 3)
    with pytest.raises(ValueError, match=r"depends on the size.*placeholders: 'x'"):
        ones.eval()


def test_named_sizes_are_shared_and_derived_ones_checked():
    g = sw.Graph()
    a, b = g.placeholder("a", ("n",)), g.placeholder("b", ("n",))
    g.placeholder("both", (2 * a.shape[0],))
    assert (a + b).shape == a.shape
    with pytest.raises(ValueError, match=r"'b'.*must be 3, not 2, to agree with the feed for 'a'"):
        g.run({"a": W, "b": W[:2]})
    with pytest.raises(ValueError, match=r"'both'.*must be 6, not 3"):
        g.run({"both": W, "a": W, "b": W})


def test_a_size_that_turns_out_to_be_one_broadcasts_in_gradients_too():
    g = sw.Graph()
    a, b = g.placeholder("a", (None, 3), "float64"), g.placeholder("b", (None, 3), "float64")
    da, db = g.gradients((a * b).mean(), [a, b])
    assert_allclose(da.eval({"a": X[:1], "b": X}), X.sum(axis=0, keepdims=True) / 6, rtol=1e-6)
    assert_allclose(db.eval({"a": X[:1], "b": X}), X[[0, 0]] / 6, rtol=1e-6)


def test_results_and_stored_arrays_are_independent(g):
    given = X.copy()
    outputs = [g["x"], g["w"], g.constant("c", given), g["x"].T, g["y"], g["y"][None]]
    first = g.run({"x": given}, outputs)
    expected = {name: value.copy() for name, value in first.items()}
    for number, value in enumerate(first.values()):
        value[...] = number
    assert [value.max() for value in first.values()] == list(range(6))
    assert_array_equal(given, X)
    given[...] = -1
    for name, value in g.run({"x": X}, outputs).items():
        assert_array_equal(value, expected[name])


@pytest.mark.parametrize("frozen", [False, True])
def test_an_assignment_is_seen_and_an_edit_refused(g, frozen):
    w = g["w"].freeze() if frozen else g["w"]
    g["y"].eval({"x": X})
    w.value = new = np.ones(3, np.float32)
    new[0] = 50
    assert_array_equal(g["y"].eval({"x": X}), [6, 15])
    with pytest.raises(ValueError, match="read-only"):
        w.value[0] = 2
    with pytest.raises(ValueError, match="WRITEABLE"):
        w.value.flags.writeable = True


def test_freezing_and_unfreezing(g):
    assert g["w"].freeze().kind == "constant" and not g.variables and "w" in g.constants
    g["y"].eval({"x": X})
    g["w"].unfreeze().value = [1, 1, 1]
    assert list(g.variables) == ["w"]
    assert_array_equal(g["y"].eval({"x": X}), [6, 15])


def test_gradients_for_every_kind_of_node_and_to_any_order(g):
    loss = (g["y"] ** 3).sum()
    y = X @ W
    dx, dw, dy, unused = g.gradients(loss, ["x", "w", "y", g.variable("unused", W)])
    assert_allclose(dy.eval({"x": X}), 3 * y**2)
    assert_allclose(dx.eval({"x": X}), np.outer(3 * y**2, W), rtol=1e-6)
    assert_allclose(dw.eval({"x": X}), 3 * y**2 @ X, rtol=1e-6)
    assert_array_equal(unused.eval(), np.zeros(3))
    (third,) = g.gradients(g.gradients(dy, "y"), "y")
    assert_array_equal(third.eval({"x": X}), [6, 6])


def test_upstream_gradients_and_stop_gradient(g):
    (fed,) = g.gradients("y", "w", g.placeholder("dy", g["y"].shape))
    assert_array_equal(fed.eval({"x": X, "dy": [1, -1]}), [-3, -3, -3])
    (both,) = g.gradients(["y", g["w"] * sw.stop_gradient(g["w"])], "w", [np.float32([1, 0]), None])
    assert_array_equal(both.eval({"x": X}), X[0] + W)


def test_each_gradient_is_its_own_node():
    g = sw.Graph()
    a, b, dy = (g.placeholder(name, (3,)) for name in ("a", "b", "dy"))
    da, db = g.gradients(a + b, [a, b], dy)
    da.named("da"), db.named("db")
    assert list(g.run({"dy": W}, ["da", "db"])) == ["da", "db"]


def test_an_op_that_changes_nothing_still_makes_a_node(g):
    x = g["x"]
    for same in (x.astype("float32"), x.reshape(x.shape), +x, x[...], x[:], x.transpose(0, 1), x.squeeze(())):
        assert same is not x


def test_updates_follow_training_runs_that_compute_their_trigger(g):
    total = g.state("total", np.float32(0))
    g.update(total, total + g["y"].sum(), after="y")
    g.run({"x": X}, ["y"])
    g.run({"x": X}, ["multiply"], training=True)
    assert total.value == 0
    g.training = True
    assert g.run({"x": X}, ["y", total])["total"] == 0
    assert total.value == 975


def test_intermediates_are_freed():
    g = sw.Graph()
    y = g.placeholder("x", (None,))
    for _ in range(40):
        y = np.sin(y)[::-1]
    x = np.ones(1 << 18, np.float32)
    tracemalloc.start()
    y.eval({"x": x})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * x.nbytes


def test_threads_share_a_graph_and_its_plans_stay_bounded(g):
    def work(rows):
        return g["y"].eval({"x": np.full((rows, 3), rows)}).tolist()

    sizes = list(range(1, 3 * MAX_PLANS)) * 3
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, sizes)) == [[111 * rows] * rows for rows in sizes]
    assert g.runner.compiled._cache.entries.cache_info().currsize <= MAX_PLANS


def test_summary_counts_parameters_and_flops():
    g = sw.Graph()
    sw.conv(g.placeholder("x", (None, 2, None)), g.variable("w", np.ones((400, 2, 3), np.float32))).named("y")
    assert "2,400 trainable" in g.summary() and "unknown until" in g.summary()
    (row,) = [line for line in g.summary({"x": (5, 2, 12)}).splitlines() if line.startswith("y")]
    assert row.split() == ["y", "conv", "(5,", "400,", "10)", "float32", "240,000", "x,", "w"]


def test_names_stay_text_in_a_notebook_and_a_terminal(g):
    g.placeholder("<script>\x1b[2J\n", ("<b>",))
    assert "<script>" not in g._repr_html_() and "<b>" not in g._repr_html_() and "&lt;script&gt;" in g._repr_html_()
    assert r"<script>\x1b[2J\n" in g.summary()


def stranger():
    return sw.Graph().placeholder("stranger", (3,))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: g.run({}, "y"), ValueError, "no feed for placeholder 'x'.*add it"),
        (lambda g: g.run({"x": X, "xx": X}, "y"), ValueError, "no placeholder named 'xx'; did you mean 'x'"),
        (lambda g: g.run({"x": X, "w": W}, "y"), ValueError, "'w'.*not a placeholder.*assign"),
        (lambda g: g.run({"x": X.T}, "y"), ValueError, r"'x' has shape \(3, 2\).*axis 1 must be 3, not 2"),
        (lambda g: g.run({"x": W}, "y"), ValueError, "'x'.*add the batch axis"),
        (lambda g: g.run({"x": X, g["x"]: X}), ValueError, "'x' is fed twice"),
        (lambda g: g.run({"x": g["y"]}), TypeError, "'x' must be an array"),
        (lambda g: g.run(X), TypeError, "feeds must be a dict.*'x'"),
        (lambda g: g.placeholder("n", (1,), int).eval({"n": [1.5]}), ValueError, "'n' holds 1.5"),
        (lambda g: g.placeholder("n", (1,), "uint8").eval({"n": [-1]}), ValueError, "'n' holds -1"),
        (lambda g: (g["y"] + W).named("z").eval({"x": X}), ValueError, "node 'z' cannot be computed.*broadcast"),
        (lambda g: g["multipy"], KeyError, "no node named 'multipy'; did you mean 'multiply'"),
        (lambda g: g["w"] + stranger(), ValueError, "'stranger' belongs to another graph"),
        (lambda g: g.run({}, stranger()), ValueError, "'stranger' belongs to another graph"),
        (lambda g: g.run({stranger(): W}, "w"), ValueError, "'stranger' belongs to another graph"),
        (lambda g: g.gradients("y", stranger()), ValueError, "'stranger' belongs to another graph"),
        (lambda g: g.variable("x", W), ValueError, "'x' already belongs.*choose another"),
        (lambda g: g["y"].named("w"), ValueError, "'w' already belongs"),
        (lambda g: bool(g["y"]), TypeError, r"'y' has no value.*np\.where"),
        (lambda g: g["x"] + np.ones(4), ValueError, "broadcast"),
        (lambda g: g.variable("n", [1, 2]), TypeError, "'n' has dtype int64.*constant"),
        (lambda g: g.variable(W, "v"), TypeError, "name must be a string"),
        (lambda g: g.placeholder("p", (-2,)), ValueError, "'p'.*at least -1"),
        (lambda g: g.placeholder("p", 3), TypeError, "'p'.*sequence"),
        (lambda g: g.placeholder("p", (3,), object), TypeError, "'p'.*dtype"),
        (lambda g: setattr(g["w"], "value", X), ValueError, r"'w' has shape \(3,\).*\(2, 3\)"),
        (lambda g: g["y"].value, AttributeError, "'y'.*eval"),
        (lambda g: g["x"].freeze(), TypeError, "'x'.*neither"),
        (lambda g: g.constant("n", 1).unfreeze(), TypeError, "'n'.*only floats"),
        (lambda g: g.gradients("y", g.constant("n", 1)), TypeError, "'n'.*not a float"),
        (lambda g: g.gradients("w", "w", X), ValueError, r"upstream has shape \(2, 3\).*'w'"),
        (lambda g: g.update("w", "w", after="y"), TypeError, "'w'.*not state"),
    ],
)
def test_errors_name_the_node_and_the_fix(g, call, error, message):
    with pytest.raises(error, match=message):
        call(g)
    assert_array_equal(g["y"].eval({"x": X}), [321, 654])
