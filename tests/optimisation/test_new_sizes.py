"""One template serves feeds of every size, and what it cannot serve is planned alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from optimisation.networks import Network, assert_optimising_changes_nothing

import stridewise as sw
from stridewise.backends.cpu.plans.profiling import profile
from stridewise.backends.cpu.plans.recipe import Recipe
from stridewise.backends.cpu.plans.template import Template
from stridewise.core.deferred import Deferred
from stridewise.core.dims import maximum, substitute, symbol
from stridewise.core.spec import Spec
from stridewise.ops.array.pad import Pad


@pytest.fixture
def templates(monkeypatch):
    """Grows by one for each template that is made."""
    made, make = [], Template.__init__
    monkeypatch.setattr(Template, "__init__", lambda *arguments: made.append(make(*arguments)))
    return made


def image(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def labels(y, feeds):
    """Of the steps that ran, once their results have been checked."""
    assert_optimising_changes_nothing(y.graph, feeds, [y], 2e-5)
    return [step.label for step in profile([y], feeds, runs=1)]


def test_a_recipe_gives_what_substitution_gives():
    n, m, recipe = symbol("n"), symbol("m"), Recipe()
    sizes = [n, 3 * n * m - 2, (n - 7) // 2, maximum(n, m // 3, 4) % 3, n // m + m * m, 5]
    places = [recipe.add(size) for size in sizes]
    spec, pad = recipe.add(Spec((n, 2), np.dtype("f"))), recipe.add(Pad(((n, 0),), value=-0.0))
    numbers = recipe.add((1, True, 1.0, 0.0, -0.0, m))
    for given in [{"n": 1, "m": 9}, {"n": 30, "m": 9}, {"n": 30, "m": 2}, {"n": 1, "m": 9}]:
        values = recipe(given)
        assert [values[place] for place in places] == [substitute(size, given) for size in sizes]
        assert values[spec].shape == (given["n"], 2)
        assert repr(values[pad]) == repr(Pad(((given["n"], 0),), value=-0.0))
        assert repr(values[numbers]) == f"(1, True, 1.0, 0.0, -0.0, {given['m']})"


def test_a_recipe_calls_only_what_has_changed_and_survives_an_error():
    calls, recipe = [], Recipe()

    def inverse(size):
        calls.append(size)
        return 1 / size

    places = [recipe.add(Deferred(inverse, size)) for size in (8, symbol("n"), symbol("m"), symbol("n") + 0)]
    recipe({"n": 1, "m": 2})
    with pytest.raises(ZeroDivisionError):
        recipe({"n": 4, "m": 0})
    values = recipe({"n": 4, "m": 2})
    assert [values[place] for place in places] == [1 / 8, 1 / 4, 1 / 2, 1 / 4]
    assert calls == [8, 1, 2, 4, 0, 4]


@pytest.mark.parametrize("seed", range(400, 416))
def test_a_size_gives_the_same_bits_whatever_ran_before(seed):
    fresh, used = Network(seed, "float32"), Network(seed, "float32")
    feeds = [used.feeds(growth) for growth in (3, 0, 1)]
    *_, found = (used.graph.run(each, used.outputs) for each in feeds)
    np.testing.assert_equal(found, fresh.graph.run(feeds[-1], fresh.outputs))
    profile(used.outputs, {used.images[0]: feeds[0]["x"]}, runs=1)  # It refuses a run that was not optimised.


def test_one_template_serves_every_size_and_thread(templates):
    g = sw.Graph()
    x, w = g.placeholder("x", (None, 8, None, None)), g.variable("w", image(8, 8, 3, 3) / 8)
    y = sw.hard_swish(sw.conv(x, w, stride=2, padding="same"))
    y = sw.max_pool(y * sw.sigmoid(sw.adaptive_avg_pool(y, 1)), 2)
    y = sw.softmax(sw.conv_transpose(y, w).reshape(x.shape[0], 8, -1).swapaxes(1, 2) @ g.variable("v", image(8, 5)))
    feeds = [{x: image(1 + n % 2, 8, 9, 4 + n)} for n in range(40)]
    labels(y, feeds[0])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(y.eval, feeds))
    assert len(templates) == 1
    with sw.config(optimize=False):
        for each, got in zip(feeds, found, strict=True):
            np.testing.assert_allclose(got, y.eval(each), atol=2e-5)
    with pytest.raises(ValueError, match=r"node 'max_pool.*no window fits"):
        y.eval({x: image(1, 8, 9, 1)})


def test_sizes_that_meet_are_taken_to_be_equal_until_they_are_not(templates):
    g = sw.Graph()
    x, other = (g.placeholder(name, (None, 8, None)) for name in ("x", "other"))
    y = sw.relu(sw.conv(x, g.variable("w", image(8, 8, 1))) + other)
    for width in (5, 6):
        assert labels(y, {x: image(2, 8, width), other: image(2, 8, width)}) == ["conv+add+relu"]
    assert len(templates) == 1
    assert labels(y, {x: image(1, 8, 5), other: image(2, 8, 5)}) == ["conv", "add+relu"]


@pytest.mark.parametrize("batches", [(3, 3), (1, 3), (3, 1)])
def test_matrices_of_unknown_batches(batches):
    g = sw.Graph()
    a, b = g.placeholder("a", (None, 4, None)), g.placeholder("b", (None, None, 6))
    assert labels(a @ b, {a: image(batches[0], 4, 5), b: image(batches[1], 5, 6)}) == ["matmul"]
    with pytest.raises(ValueError, match="5 columns and the second 7 rows"):
        (a @ b).eval({a: image(batches[0], 4, 5), b: image(batches[1], 7, 6)})


def test_what_follows_from_the_sizes_is_computed_once_unless_it_is_large(templates):
    g = sw.Graph()
    x = g.placeholder("x", (1, 1, None))
    y = x / np.cumsum(sw.relu(sw.conv(np.ones_like(x), np.ones((1, 1, 3), np.float32), padding=1)), 2)
    for width in (5, 700):
        assert labels(y, {x: image(1, 1, width)}) == ["divide"]
    assert len(templates) == 1
    assert any("conv" in label for label in labels(y, {x: image(1, 1, 40000)}))


@pytest.mark.parametrize("stride", [1, 2])
def test_images_of_similar_size_share_the_algorithm_of_heavy_weights(stride):
    g = sw.Graph()
    x = g.placeholder("x", (1, 384, None, None))
    y = sw.conv(x, image(384, 384, 3, 3), padding=1, stride=stride)
    algorithms = set()
    for height, width in [(14, 14), (14, 6), (9, 23), (2, 77)]:
        feed = image(1, 384, height * stride, width * stride)
        assert_optimising_changes_nothing(g, {"x": feed}, [y], 5e-5)
        algorithms |= {step.algorithm for step in profile([y], {x: feed}, runs=1) if "conv" in step.label}
    assert len(algorithms) == 1
