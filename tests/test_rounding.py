"""A half-width node that later steps, and gradients, read unrounded."""

import numpy as np

import stridewise as sw
from stridewise.core.dtypes import FLOAT64
from stridewise.ops.array.casts import Rounded, Unrounded, unrounded
from stridewise.testing import check_gradients, validate


def test_the_next_step_reads_what_the_node_was_rounded_from():
    graph = sw.Graph()
    x = graph.placeholder("x", (2,))
    half = Rounded(np.dtype(np.float16))(x * x)
    feeds, expected = {"x": np.float32([3, 300])}, {half: np.float16([9, np.inf]), unrounded(half): [9, 90000]}
    assert half.eval(feeds).tolist() == [9, np.inf]
    validate(graph, feeds, expected, gradients=False)
    at_x, at_half = graph.gradients(np.sqrt(unrounded(half)), [x, half])
    np.testing.assert_allclose(at_x.eval(feeds), [1, 1], rtol=1e-6)
    np.testing.assert_allclose(at_half.eval(feeds), [1 / 6, 1 / 600], rtol=1e-3)


def test_gradients_pass_through_both():
    check_gradients(lambda x: np.sin(Unrounded()(Rounded(FLOAT64)(x), x)), np.linspace(-1, 1, 5), order=2)
