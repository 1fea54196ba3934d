"""One planner serves feeds of every size, and what it cannot serve is planned alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from optimisation.networks import Network, assert_optimising_changes_nothing

import stridewise as sw
from stridewise.backends.cpu.deferred import Deferred
from stridewise.backends.cpu.native import native
from stridewise.backends.cpu.plans.planner import Planner
from stridewise.backends.cpu.plans.shape_function import ShapeFunction
from stridewise.cli.profile import profile
from stridewise.core.dims import maximum, substitute, symbol
from stridewise.core.spec import Spec
from stridewise.ops.array.pad import Pad


@pytest.fixture
def planners(monkeypatch):
    """Grows by one for each planner that is made."""
    made, make = [], Planner.__init__
    monkeypatch.setattr(Planner, "__init__", lambda *arguments: made.append(make(*arguments)))
    return made


def image(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def labels(y, feeds):
    """Of the steps that ran, once their results have been checked."""
    assert_optimising_changes_nothing(y.graph, feeds, [y], 2e-5)
    return [step.label for step in profile([y], feeds, runs=1).steps]


def test_a_shape_function_gives_what_substitution_gives():
    n, m, function = symbol("n"), symbol("m"), ShapeFunction()
    sizes = [n, 3 * n * m - 2, (n - 7) // 2, maximum(n, m // 3, 4) % 3, n // m + m * m, 5]
    indices = [function.add(size) for size in sizes]
    spec, pad = function.add(Spec((n, 2), np.dtype("f"))), function.add(Pad(((n, 0),), value=-0.0))
    numbers = function.add((1, True, 1.0, 0.0, -0.0, m))
    for given in [{"n": 1, "m": 9}, {"n": 30, "m": 9}, {"n": 30, "m": 2}, {"n": 1, "m": 9}]:
        values = function(given)
        assert [values[index] for index in indices] == [substitute(size, given) for size in sizes]
        assert values[spec].shape == (given["n"], 2)
        assert repr(values[pad]) == repr(Pad(((given["n"], 0),), value=-0.0))
        assert repr(values[numbers]) == f"(1, True, 1.0, 0.0, -0.0, {given['m']})"


def test_a_shape_function_calls_only_what_has_changed_and_survives_an_error():
    calls, function = [], ShapeFunction()

    def inverse(size):
        calls.append(size)
        return 1 / size

    indices = [function.add(Deferred(inverse, size)) for size in (8, symbol("n"), symbol("m"), symbol("n") + 0)]
    function({"n": 1, "m": 2})
    with pytest.raises(ZeroDivisionError):
        function({"n": 4, "m": 0})
    values = function({"n": 4, "m": 2})
    assert [values[index] for index in indices] == [1 / 8, 1 / 4, 1 / 2, 1 / 4]
    assert calls == [8, 1, 2, 4, 0, 4]


@pytest.mark.parametrize("seed", range(400, 416))
def test_a_size_gives_the_same_bits_whatever_ran_before(seed):
    fresh, used = Network(seed, "float32"), Network(seed, "float32")
    feeds = [used.feeds(growth) for growth in (3, 0, 1)]
    *_, found = (used.graph.run(each, used.outputs) for each in feeds)
    np.testing.assert_equal(found, fresh.graph.run(feeds[-1], fresh.outputs))
    profile(used.outputs, {used.images[0]: feeds[0]["x"]}, runs=1)  # It refuses a run that was not optimised.


def test_one_planner_serves_every_size_and_thread(planners):
    g = sw.Graph()
    x, w = g.placeholder("x", (None, 8, None, None)), g.variable("w", image(8, 8, 3, 3) / 8)
    y = sw.hard_swish(sw.conv(x, w, stride=2, padding="same"))
    y = sw.max_pool(y * sw.sigmoid(sw.adaptive_avg_pool(y, 1)), 2)
    y = sw.softmax(sw.conv_transpose(y, w).reshape(x.shape[0], 8, -1).swapaxes(1, 2) @ g.variable("v", image(8, 5)))
    feeds = [{x: image(1 + n % 2, 8, 9, 4 + n)} for n in range(40)]
    labels(y, feeds[0])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(y.eval, feeds))
    assert len(planners) == 1
    with sw.config(optimize=False):
        for each, got in zip(feeds, found, strict=True):
            np.testing.assert_allclose(got, y.eval(each), atol=2e-5)
    with pytest.raises(ValueError, match=r"node 'max_pool.*no window fits"):
        y.eval({x: image(1, 8, 9, 1)})


def test_sizes_that_meet_are_taken_to_be_equal_until_they_are_not(planners):
    g = sw.Graph()
    x, other = (g.placeholder(name, (None, 8, None)) for name in ("x", "other"))
    y = sw.relu(sw.conv(x, g.variable("w", image(8, 8, 1))) + other)
    for width in (5, 6):
        assert labels(y, {x: image(2, 8, width), other: image(2, 8, width)}) == ["conv+add+relu"]
    assert len(planners) == 1
    assert labels(y, {x: image(1, 8, 5), other: image(2, 8, 5)}) == ["conv", "add+relu"]


@pytest.mark.parametrize("batches", [(3, 3), (1, 3), (3, 1)])
def test_matrices_of_unknown_batches(batches):
    g = sw.Graph()
    a, b = g.placeholder("a", (None, 4, None)), g.placeholder("b", (None, None, 6))
    assert labels(a @ b, {a: image(batches[0], 4, 5), b: image(batches[1], 5, 6)}) == ["matmul"]
    with pytest.raises(ValueError, match="5 columns and the second 7 rows"):
        (a @ b).eval({a: image(batches[0], 4, 5), b: image(batches[1], 7, 6)})


def test_what_follows_from_the_sizes_is_computed_once_unless_it_is_large(planners):
    g = sw.Graph()
    x = g.placeholder("x", (1, 1, None))
    y = x / np.cumsum(sw.relu(sw.conv(np.ones_like(x), np.ones((1, 1, 3), np.float32), padding=1)), 2)
    for width in (5, 700):
        assert labels(y, {x: image(1, 1, width)}) == ["divide"]
    assert len(planners) == 1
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
        algorithms |= {step.algorithm for step in profile([y], {x: feed}, runs=1).steps if "conv" in step.label}
    assert len({name.replace("blocks", "channels") for name in algorithms}) == 1  # These two read one packed form.


@pytest.mark.parametrize(
    ("build", "shapes", "reason"),
    [
        (lambda x, y: sw.conv(x, image(8, 8, 1)) + y, [(2, 8, 5), (2, 8, 5)], None),
        (lambda x, y: sw.conv(x, image(8, 8, 1)) + y, [(1, 8, 5), (2, 8, 5)], "taken to be equal"),
        (lambda x, y: sw.conv(x, image(8, 8, 1)) + y, [(0, 8, 5), (0, 8, 5)], "is empty"),
        (lambda x, y: x * np.cumsum(np.ones_like(y), 2), [(1, 8, 5000), (1, 8, 5000)], "too large to keep"),
        (lambda x, y: np.pad(x, [(0, 0), (0, 0), (0, y.shape[2])]), [(1, 8, 5), (1, 8, 2)], None),
    ],
)
def test_profile_gives_the_reason_for_a_fall_back(build, shapes, reason):
    g = sw.Graph()
    feeds = {g.placeholder(name, (None, 8, None)): image(*shape) for name, shape in zip("xy", shapes, strict=True)}
    labels(result := build(*feeds), feeds)
    assert [reason in found for found in profile([result], feeds, runs=1).fallbacks] == [True] * bool(reason)


@pytest.mark.parametrize("width", [None, 5])
@pytest.mark.parametrize("place", ["plan_conv", "plan_max_pool", "plan_elementwise", "assign_offsets"])
def test_a_fault_in_planning_is_raised(place, width, monkeypatch):
    def faulty(*_):
        raise ValueError("planted")

    g = sw.Graph()
    y = sw.sigmoid(sw.max_pool(sw.conv(g.placeholder("x", (1, 8, width)), image(8, 8, 1)), 2)) * 3
    with sw.config(optimize=False):
        y.eval({"x": image(1, 8, 5)})
    monkeypatch.setattr(native, place, faulty)
    with pytest.raises(ValueError, match="planted") as raised:
        y.eval({"x": image(1, 8, 5)})
    assert "planner.py" in [entry.path.name for entry in raised.traceback]


def test_operands_that_do_not_broadcast_are_reported_by_their_node():
    g = sw.Graph()
    x, other = (g.placeholder(name, (2, 8, None)) for name in ("x", "other"))
    for y in (sw.relu(x + other), sw.relu(sw.conv(x, image(8, 8, 1)) + other)):
        with pytest.raises(ValueError, match="node 'add"):
            y.eval({x: image(2, 8, 5), other: image(2, 8, 3)})
