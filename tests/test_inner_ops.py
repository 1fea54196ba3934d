"""Ops that the records reach only as steps towards another result, each checked on its own."""

import numpy as np
import pytest
from scipy import special

import stridewise as sw
from stridewise.ops.array.casts import BitCast
from stridewise.ops.array.random import RandomBits
from stridewise.ops.array.selection import NonZero
from stridewise.ops.general import AsSizes
from stridewise.ops.math.log_space import LogProbabilities, ShiftedExp
from stridewise.ops.nn.losses import CtcStates
from stridewise.ops.nn.suppression import NonMaxSuppression
from stridewise.testing import validate

X = np.array([[0.5, -1.0, 2.0], [0.0, 3.0, -0.25]])
BOXES = np.array([[[0.0, 0, 1, 1], [0, 0, 1, 2], [3, 3, 4, 4]]])

CASES = [
    (BitCast(np.dtype(np.int64)), [X], X.view(np.int64)),
    (LogProbabilities(1), [X], special.log_softmax(X, 1)),
    (ShiftedExp(), [X, X[::-1]], np.exp(X - X[::-1])),
    (NonZero(), [X > 0], np.array(np.nonzero(X > 0))),
    (lambda n: AsSizes("a size", False, ("n",))(n)[0], [np.array(3)], np.empty((0, 3), bool)),
    (NonMaxSuppression(), [BOXES, X[None, :1], np.array(3), np.array(0.25)], np.array([[0, 0, 2], [0, 0, 0]])),
    (CtcStates(0), [X[None], np.array([[2, 7]]), np.array([2]), np.array([1])], np.array([[0, 2, 0, 0, 0]])),
    # This seed gives the key 0, from which these are SplitMix64's published first outputs.
    (
        RandomBits((2,)),
        [np.array(2**64 - 0x9E3779B97F4A7C15, np.uint64)],
        np.array([0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4], np.uint64),
    ),
]


def fed(arrays):
    graph = sw.Graph()
    return graph, {graph.placeholder(f"x{i}", x.shape, x.dtype): x for i, x in enumerate(arrays)}


@pytest.mark.parametrize(("op", "arrays", "expected"), CASES)
def test_the_result(op, arrays, expected):
    graph, feeds = fed(arrays)
    validate(graph, feeds, {op(*feeds): expected}, False)


@pytest.mark.parametrize("flag", [False, True])
def test_a_branch_and_its_gradient(flag):
    graph, feeds = fed([np.array(flag), X])
    predicate, x = feeds
    validate(graph, feeds, {sw.cond(predicate, np.sin, np.square, x): np.sin(X) if flag else X**2})
