"""Infinities in log space give their limits, eagerly, under jit and in an exported model."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import stridewise as sw
from stridewise.testing import check_gradients

inf, nan, log = np.inf, np.nan, np.log


def chained(x):
    return functools.reduce(np.logaddexp, [x[i] for i in range(x.shape[0])])


def binary(labels, weights=None):
    return lambda x: sw.sigmoid_cross_entropy(x, np.asarray(labels, x.dtype), weights, reduction="sum")


def classes(labels, weights=None):
    return lambda x: sw.softmax_cross_entropy(x, labels, weights, reduction="sum")


SUMS = [
    ([-inf, -inf, 1.5], 1.5, [0, 0, 1]),
    ([0, -inf, -inf, 0], log(2), [0.5, 0, 0, 0.5]),
    ([-inf, -inf], -inf, [0, 0]),
    ([inf, 1e4, -inf], inf, [1, 0, 0]),
    ([inf, inf, 2], inf, [0.5, 0.5, 0]),
    ([nan, inf], nan, [nan, nan]),
]
CASES = [
    *((function, *case) for function in (chained, sw.logsumexp) for case in SUMS),
    (lambda x: sw.logsumexp(sw.logsumexp(x, 1)), [[-inf, -inf], [2, -inf]], 2, [[0, 0], [1, 0]]),
    (binary([1, 0]), [inf, -inf], 0, [0, 0]),
    (binary([0, 1, 0.5]), [inf, -inf, inf], inf, [1, -1, 0.5]),
    (binary([0, 1], [0, 1]), [inf, 0], log(2), [0, -0.5]),
    (binary([1]), [nan], nan, [nan]),
    *(
        (classes(spelled(labels), weights), *case)
        for spelled in (np.array, lambda labels: np.eye(3, dtype=np.float32)[labels])
        for labels, weights, *case in [
            ([0], None, [[inf, 1, -inf]], 0, [[0, 0, 0]]),
            ([1], None, [[inf, 1, -inf]], inf, [[1, -1, 0]]),
            ([0], None, [[inf, inf, 1]], log(2), [[-0.5, 0.5, 0]]),
            (
                [0, 2, 0],
                [0, 0, 1],
                [[-inf] * 3, [0, 0, -inf], [0, 0, -inf]],
                log(2),
                [[0] * 3, [0] * 3, [-0.5, 0.5, 0]],
            ),
        ]
    ),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("function", "x", "value", "gradient"), CASES)
def test_a_value_and_its_gradient_are_the_limits(function, x, value, gradient):
    both = sw.value_and_grad(function)
    for dtype in (np.float16, np.float32, np.float64):
        for run in (both, sw.jit(both)):
            y, dx = run(np.array(x, dtype))
            assert_allclose(y, value, atol=1e-3)
            assert_allclose(dx, gradient, atol=1e-3)


@pytest.mark.parametrize(("function", "x", "value", "gradient"), [case for case in CASES if not np.isnan(case[2])])
def test_an_exported_model_has_the_same_limits(function, x, value, gradient, tmp_path):
    runtime, graph = pytest.importorskip("onnxruntime"), sw.Graph()
    function(graph.placeholder("x", np.shape(x))).named("y")
    pytest.importorskip("stridewise.onnx").save(graph, tmp_path / "model.onnx")
    (y,) = runtime.InferenceSession(str(tmp_path / "model.onnx")).run(["y"], {"x": np.float32(x)})
    assert_allclose(y, value, atol=1e-6)


@pytest.mark.parametrize("function", [chained, sw.logsumexp])
def test_masked_terms_leave_the_second_derivative_alone(function):
    mask = np.array([-inf, -inf, 0, 0])
    check_gradients(lambda x: function(x + mask), np.array([1.0, 2, 0.5, -1]), order=2)


def test_a_confident_logit_keeps_the_digits_of_its_loss():
    losses = sw.sigmoid_cross_entropy(np.float32([30, -30]), np.float32([1, 0]), reduction="none")
    assert_allclose(losses, np.exp(-30), rtol=1e-5)
