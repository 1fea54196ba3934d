"""Arrays made with `like=` from unknown sizes, and what is no array."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stridewise as sw


def test_an_unknown_size_shapes_a_new_array():
    x = sw.Graph().placeholder("x", ("n", 2))
    n, feeds = x.shape[0], {"x": np.ones((3, 2))}
    for _ in range(20):  # Python rewrites a call that it makes often.
        zeros = np.zeros((n, 4), like=x)
    assert_array_equal(zeros.eval(feeds), np.zeros((3, 4)), strict=True)
    assert_array_equal(np.zeros(2 * n, dtype=int, like=x).eval(feeds), np.zeros(6, int), strict=True)
    assert_array_equal(np.ones(x.shape, like=x).eval(feeds), np.ones((3, 2)), strict=True)
    assert_array_equal(np.full((n,), 7, like=x).eval(feeds), [7, 7, 7])
    assert np.empty(shape=[4, n], like=x).eval(feeds).shape == (4, 3)
    assert np.empty_like(x).eval(feeds).shape == (3, 2)


@pytest.mark.parametrize(
    "use",
    [
        lambda n, x: range(n),
        lambda n, x: [1, 2][:n],
        lambda n, x: np.zeros((n, 4)),
        lambda n, x: np.ones(6).reshape(n, 2),
        lambda n, x: np.zeros(len(range(n)), like=x),
        lambda n, x: range(np.zeros(n, like=x).shape[0]),
    ],
)
def test_an_unknown_size_is_no_number_anywhere_else(use):
    x = sw.Graph().placeholder("x", ("n", 2))
    with pytest.raises(TypeError, match="size n is unknown"):
        use(x.shape[0], x)


def test_a_sparse_array_is_called_one():
    sparse = pytest.importorskip("scipy.sparse")
    for matrix in (sparse.csr_array(np.eye(2)), sparse.coo_matrix(np.eye(2)), sparse.dok_array(np.eye(2))):
        for call in (sw.relu, sw.jit(sw.relu), sw.grad(np.sum), lambda a: sw.Graph().constant("a", a)):
            with pytest.raises(TypeError, match=r"is a sparse \w+, but must be dense.*toarray"):
                call(matrix)
