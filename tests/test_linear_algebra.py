"""Linear algebra on nodes, where matrices are singular, degenerate, empty or of unknown size."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.testing import check_gradients

RNG = np.random.default_rng(0)
FUNCTIONS = {
    "solve": lambda a: [np.linalg.solve(a.mT @ a, a[0])],
    "inv": lambda a: [np.linalg.inv(a.mT @ a)],
    "cholesky": lambda a: [np.linalg.cholesky(a.mT @ a)],
    "slogdet": lambda a: np.linalg.slogdet(a.mT @ a),
    "eigh": lambda a: np.linalg.eigh(a.mT @ a),
    "svd": np.linalg.svd,
    "thin svd": lambda a: np.linalg.svd(a, full_matrices=False),
    "lstsq": lambda a: np.linalg.lstsq(a, a[:, 0] ** 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", ["float64", "int16"])
def test_unknown_sizes_and_integers(name, dtype):
    graph, f = sw.Graph(), FUNCTIONS[name]
    x = graph.placeholder("x", (None, None), dtype)
    nodes = f(x)
    gradient = graph.gradients(sum((y * y * y).sum() for y in nodes), [x])[0] if dtype == "float64" else None
    for shape in [(5, 3), (3, 3)] + [(2, 4)] * ("svd" in name or name == "lstsq"):
        a = (RNG.standard_normal(shape) * 5).astype(dtype)
        for node, expected in zip(nodes, f(a), strict=True):
            assert_allclose(node.eval({"x": a}), expected, atol=1e-9, strict=True)
        if gradient is not None:
            expected = sw.grad(lambda a: sum((y * y * y).sum() for y in f(a)))(a)
            assert_allclose(gradient.eval({"x": a}), expected, rtol=1e-7, atol=1e-7)


def test_results_have_numpy_s_field_names():
    a = RNG.standard_normal((3, 3))
    for f in (np.linalg.svd, np.linalg.eigh, np.linalg.slogdet):
        assert sw.jit(f)(a)._fields == f(a)._fields


@pytest.mark.parametrize("f", [np.linalg.inv, np.linalg.cholesky, lambda a: np.linalg.solve(a, np.ones(2))])
def test_a_singular_matrix_raises_as_in_numpy(f):
    with pytest.raises(np.linalg.LinAlgError):
        sw.jit(f)(np.ones((2, 2)))


def test_repeated_values_have_gradients_but_their_vectors_do_not():
    eye = np.eye(3)
    assert_allclose(sw.grad(lambda a: (np.linalg.eigvalsh(a) ** 2).sum())(eye), 2 * eye)
    assert_allclose(sw.grad(lambda a: np.linalg.svd(a).S.sum())(eye), eye)
    assert np.isnan(sw.grad(lambda a: np.linalg.eigh(a).eigenvectors.sum())(eye)).any()
    check_gradients(lambda a: np.linalg.lstsq(a, np.arange(3.0))[0], eye, order=2)


def test_least_squares_of_low_rank():
    left, right, b = RNG.standard_normal((6, 2)), RNG.standard_normal((2, 4)), RNG.standard_normal(6)
    x, residuals, rank, _ = sw.jit(np.linalg.lstsq)(left @ right, b)
    assert_allclose(x, np.linalg.lstsq(left @ right, b)[0])
    assert_allclose(residuals, [((left @ right @ x - b) ** 2).sum()])
    assert rank == 2
    check_gradients(lambda left, right: np.linalg.lstsq(left @ right, b, 1e-9)[0], left, right, order=2)


def test_the_gradient_of_a_null_vector():
    check_gradients(lambda a: np.linalg.svd(a).Vh[-1] ** 2, RNG.standard_normal((3, 4)), order=2)


def test_only_the_triangle_that_is_read_has_a_gradient():
    a = np.eye(3) * [3, 4, 5] + RNG.uniform(-0.5, 0.5, (3, 3))
    for f in (np.linalg.cholesky, np.linalg.eigvalsh):
        assert_array_equal(np.triu(sw.grad(lambda a, f=f: (f(a) ** 3).sum())(a), 1), 0)


def test_empty_matrices():
    assert sw.jit(np.linalg.solve)(np.ones((0, 0)), np.ones((2, 0, 3))).shape == (2, 0, 3)
    assert sw.grad(lambda a: np.linalg.slogdet(a)[1].sum())(np.ones((0, 2, 2))).shape == (0, 2, 2)
