from dataclasses import replace

import numpy as np
import pytest

import stridewise as sw
from stridewise.builder.mode import ByMode
from stridewise.core.op import OPS, Op, register
from stridewise.testing import Close, check_gradients, coverage, ledger, validate, validation

X = np.array([[1.0, -2.0, 3.0], [0.5, 0.0, -1.5]], np.float32)


@pytest.fixture
def double(monkeypatch):
    """The class of an op that doubles, with a fault on request. The ledger starts empty."""
    monkeypatch.setattr(ledger, "_passed", {"forward": set(), "gradient": set()})

    @register("double")
    class Double(Op):
        fault: str = ""

        def infer(self, x):
            return x

        def compute(self, xp, x):
            if self.fault == "in place":
                return xp.add(x, x, out=x)
            if self.fault == "views":
                return 2 * x.ravel("K").reshape(x.shape)
            return (2 * x).astype(np.float64 if self.fault == "dtype" else x.dtype)

        def grad(self, wanted, dy, y, x):
            return [dy * (2.01 if self.fault == "gradient" else 2)]

    yield Double
    del OPS["double"]


def graph_of(function):
    graph = sw.Graph()
    function(graph.placeholder("x", (None, 3))).named("y")
    return graph


def passed_checks():
    report = coverage()
    return "double" in report.forward, "double" in report.gradient


@pytest.mark.parametrize(
    "expectation",
    [
        2 * X,
        (2 * X).tolist(),
        2 * X + np.float32(5e-6),
        Close(2 * X + np.float32(0.01), atol=0.02),
        Close(2.02 * X, rtol=0.02),
        lambda y: y == 2 * X,
        lambda y: np.testing.assert_allclose(y, 2 * X),
    ],
)
def test_a_right_case_passes(double, expectation):
    validate(graph_of(double()), {"x": X}, {"y": expectation})
    assert passed_checks() == (True, True)


@pytest.mark.parametrize(
    ("expectation", "message"),
    [
        (2 * X + np.float32([0, 0, 1e-3]), r"element \(0, 2\) is 6.0, but 6.001 was expected; 2 of 6"),
        (np.full_like(X, np.nan), "but nan was expected"),
        (np.full_like(X, np.inf), "but inf was expected"),
        (2 * X[None], r"shape is \(2, 3\), but \(1, 2, 3\)"),
        (2 * X.astype(float), "dtype is float32, but float64"),
        (lambda y: y > 0, "predicate is false"),
        (lambda y: "too small", "too small"),
        (lambda y: np.testing.assert_allclose(y, X), "predicate failed"),
    ],
)
def test_a_wrong_value_names_its_node_and_earns_no_coverage(double, expectation, message):
    with pytest.raises(AssertionError, match=f"node 'y' is wrong: .*{message}"):
        validate(graph_of(double()), {"x": X}, {"y": expectation})
    assert passed_checks() == (False, False)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("in place", "node 'y': double changed its input 'x'"),
        ("views", "node 'y' is wrong"),
        ("dtype", "node 'y': double gave .*float64.*shape rule gives .*float32"),
        ("gradient", r"wrong gradient for 'x' at element \(0, 0\)"),
    ],
)
def test_a_faulty_op_is_caught_and_earns_no_coverage(double, fault, message):
    x = np.asfortranarray(X)
    with pytest.raises(AssertionError, match=message):
        validate(graph_of(double(fault)), {"x": x}, {"y": 2 * X})
    assert passed_checks() == (False, False)
    assert (x == X).all()


@pytest.mark.parametrize("damage", ["value", "kind", "name", "op"])
def test_a_file_that_loses_something_fails_even_without_expectations(double, monkeypatch, damage):
    def lossy_load(path):
        loaded = sw.load(path)
        if damage == "value":
            loaded["w"].value = [1, 2, 3.0001]
        elif damage == "kind":
            loaded["w"].freeze()
        elif damage == "name":
            loaded["w"].named("v")
        else:
            loaded["y"].call.op = replace(loaded["y"].call.op, fault="gradient")
        return loaded

    monkeypatch.setattr(validation, "load", lossy_load)
    graph = graph_of(lambda x: double()(x * x.graph.variable("w", np.float32([1, 2, 3]))))
    with pytest.raises(AssertionError, match="saving and loading changed the graph: node"):
        validate(graph, {"x": X})


def test_a_case_that_would_check_nothing_is_refused():
    for graph, gradients in ((graph_of(np.exp), False), (graph_of(lambda x: x > 0), True)):
        with pytest.raises(ValueError, match="would check nothing"):
            validate(graph, {"x": X}, {}, gradients)
    with pytest.raises(ValueError, match="would check nothing"):
        validate(graph_of(np.exp))
    with pytest.raises(ValueError, match="no node named 'z'"):
        validate(graph_of(np.exp), {"x": X}, {"z": X})


def test_only_the_checks_that_ran_are_credited(double):
    validate(graph_of(lambda x: np.exp(double()(x))), {"x": X}, {"y": np.exp(2 * X)}, gradients=False)
    validate(graph_of(lambda x: x + double()(x).argmax().astype("float32")), {"x": X}, loss="y")
    check_gradients(lambda a, b: double()(a) + b, X, X, masks=[False, None])
    with pytest.raises(AssertionError):
        check_gradients(double("gradient"), X)
    assert passed_checks() == (False, False)
    check_gradients(double(), X)
    assert passed_checks() == (False, True)


def test_the_report_lists_what_lacks_a_check_or_a_reason(double):
    assert coverage(package=__name__).missing == {"double": ("forward", "gradient")}
    validate(graph_of(double()), {"x": X}, {"y": 2 * X}, gradients=False)
    assert "double: no gradient check" in str(coverage())
    assert coverage(package=__name__, no_gradient={"double": "never trained"}).ok
    with pytest.raises(ValueError, match="no reason for double"):
        coverage(no_gradient={"double": ""})


def test_wrt_and_masks_choose_what_is_differentiated(double):
    graph = graph_of(lambda x: np.sin(double("gradient")(x[:, :1]).named("inner")) + x)
    validate(graph, {"x": X}, wrt="inner")
    validate(graph, {"x": X}, masks={"x": [False, True, True]})
    with pytest.raises(AssertionError, match="wrong gradient for 'x'"):
        validate(graph, {"x": X}, loss="y", wrt=["inner", "x"])


def test_a_wrong_gradient_is_found_at_an_intermediate_and_behind_an_argmax(double):
    graph = graph_of(lambda x: double("gradient")(np.sin(x).named("inner")).argmax())
    with pytest.raises(AssertionError, match="wrong gradient for 'inner'"):
        validate(graph, {"x": X}, wrt="inner")


def test_stopped_gradients_narrow_casts_and_unfed_branches_raise_no_false_alarm():
    graph = graph_of(lambda x: (x * sw.stop_gradient(x)).astype("float16"))
    np.exp(graph.placeholder("unfed", (2,)))
    validate(graph, {"x": X}, {"y": (X * X).astype(np.float16)})


def test_choosing_by_mode_passes_the_gradient_to_the_side_chosen():
    assert check_gradients(ByMode(), X, -X, order=2).kinks == 0


@pytest.mark.parametrize("training", [False, True])
def test_the_graph_is_checked_in_its_own_mode_and_left_as_it_was(training):
    graph = graph_of(lambda x: ByMode()(x * x.graph.state("count", np.float32(3)), -x))
    graph.update("count", graph["count"] + 1, after="y")
    graph.training, names = training, list(graph)
    validate(graph, {"x": X}, {"y": 3 * X if training else -X})
    assert (graph["count"].value, list(graph)) == (3, names)
