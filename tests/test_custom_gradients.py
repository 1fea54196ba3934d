"""`checkpoint` and `custom_vjp`."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import stridewise as sw
from stridewise.testing import check_gradients
from stridewise.transforms import control

from records.control import python_scan

RNG = np.random.default_rng(0)
X, XS = RNG.standard_normal(3), RNG.standard_normal((11, 3))
A = RNG.standard_normal((3, 3)) + 4 * np.eye(3)

transformed = pytest.mark.parametrize("transform", [lambda f: f, sw.jit], ids=["eager", "jit"])


def peak_bytes(f, *args):
    tracemalloc.start()
    try:
        f(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@transformed
def test_a_checkpoint_changes_no_result(transform):
    def loss(wrap, x, a):
        layer = wrap(lambda state, scale, *, power: {"h": np.tanh(state["h"] @ a) ** power * scale})
        return layer(layer({"h": x}, 2.0, power=2), 0.5, power=1)["h"].sum()

    actual = transform(sw.value_and_grad(lambda x, a: loss(sw.checkpoint, x, a), (0, 1)))(X / 9, A)
    expected = sw.value_and_grad(lambda x, a: loss(lambda f: f, x, a), (0, 1))(X / 9, A)
    for a, b in zip((actual[0], *actual[1]), (expected[0], *expected[1]), strict=True):
        assert_allclose(a, b, rtol=1e-12)


def test_a_checkpoint_keeps_only_its_arguments():
    def block(x):
        for _ in range(10):
            x = np.sin(x)
        return x

    def gradient(block):
        return sw.grad(lambda x: block(block(block(block(block(block(x)))))).sum())

    x = np.ones(10_000)  # Larger arrays come from native memory, which is not traced.
    gradient(sw.checkpoint(block))(x)
    assert peak_bytes(gradient(sw.checkpoint(block)), x) < peak_bytes(gradient(block), x) / 3


@transformed
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_groups_the_steps_of_a_checkpoint(transform, reverse, monkeypatch):
    monkeypatch.setattr(control, "_KEPT_BYTES", 0)

    def loss(scan, x, xs, a):
        last, ys = scan(sw.checkpoint(lambda h, row: (np.sin(h @ a / 4 + row), h * row)), x, xs, reverse=reverse)
        return last.sum() + (ys * XS).sum()

    actual = transform(sw.grad(lambda *arrays: loss(sw.scan, *arrays), (0, 1, 2)))(X, XS, A)
    for a, b in zip(actual, sw.grad(lambda *arrays: loss(python_scan, *arrays), (0, 1, 2))(X, XS, A), strict=True):
        assert_allclose(a, b, rtol=1e-10)


def test_a_long_scan_with_a_checkpoint_keeps_few_carries():
    g = sw.Graph()
    u = g.placeholder("u", (256, 256))
    g.gradients(sw.scan(sw.checkpoint(lambda u, _: (np.sin(u), None)), u, length=10_000)[0].sum(), u)
    assert max(node.size for node in g.nodes.values()) == 100 * u.size


@sw.custom_vjp
def clipped_gradient(x, limit):
    return x


clipped_gradient.defvjp(lambda x, limit: (x, limit), lambda limit, dy: (np.clip(dy, -limit, limit), None))


def solver(keeps_object):
    solve = sw.custom_vjp(lambda a, b: np.linalg.solve(np.asarray(a), np.asarray(b)))

    def forward(a, b):
        if not keeps_object:
            return (x := solve(a, b)), (a, x)
        inverse = np.linalg.inv(np.asarray(a))
        return inverse @ np.asarray(b), (inverse.T.dot, inverse @ np.asarray(b))

    def backward(residuals, dx):
        db = residuals[0](np.asarray(dx)) if keeps_object else solve(residuals[0].T, dx)
        return -np.outer(db, residuals[1]), db

    solve.defvjp(forward, backward)
    return solve


@transformed
def test_the_rule_gives_the_gradient_everywhere(transform):
    def direct(x):
        return (clipped_gradient(x, limit=1.5) * X * 9).sum()

    def in_a_loop(x):
        return (sw.scan(lambda h, _: (clipped_gradient(h, 1.5), None), x, length=2)[0] * X * 9).sum()

    def in_a_branch(x):
        return sw.cond(x[0] > 0, sw.checkpoint(direct), np.sum, x)

    for f in (direct, in_a_loop, in_a_branch):
        value, gradient = transform(sw.value_and_grad(f))(np.ones(3))
        assert_allclose([value, transform(f)(np.ones(3))], 9 * X.sum())
        assert_allclose(gradient, np.clip(9 * X, -1.5, 1.5))
    assert pickle.loads(pickle.dumps(clipped_gradient)) is clipped_gradient


@transformed
@pytest.mark.parametrize("keeps_object", [False, True])
@pytest.mark.parametrize("scan", [python_scan, sw.scan])
def test_it_wraps_code_that_takes_only_arrays(transform, keeps_object, scan):
    def loss(solve, a, b):
        return (scan(lambda b, row: (solve(a * 2, np.sin(b) + row), b), b, XS[:2])[0] ** 2).sum()

    def cramer(a, b):
        u, v = a[[1, 2, 0]], a[[2, 0, 1]]
        adjugate = u[:, [1, 2, 0]] * v[:, [2, 0, 1]] - u[:, [2, 0, 1]] * v[:, [1, 2, 0]]
        return b @ adjugate / (a[0] @ adjugate[0])

    actual = transform(sw.grad(lambda a, b: loss(solver(keeps_object), a, b), (0, 1)))
    for a in (A, A.T):
        for found, expected in zip(actual(a, X), sw.grad(lambda *ab: loss(cramer, *ab), (0, 1))(a, X), strict=True):
            assert_allclose(found, expected, rtol=1e-10)


@transformed
def test_it_composes_with_jvp_vmap_and_hessian(transform):
    solve, inverse = solver(keeps_object=False), np.linalg.inv(A)
    assert_allclose(transform(lambda a, dx: sw.jvp(solve, (a, X), (None, dx))[1])(A, XS[0]), inverse @ XS[0])
    assert_allclose(transform(sw.hessian(lambda b: (solve(A, b) ** 2).sum() / 2))(X), inverse.T @ inverse)
    for solve in (solver(keeps_object=False), solver(keeps_object=True)):
        mapped = sw.vmap(solve, (None, 0))
        assert_allclose(transform(sw.jacobian(solve, 1))(A, X), inverse)
        assert_allclose(transform(mapped)(A, XS), XS @ inverse.T)
        each = transform(sw.vmap(sw.grad(lambda a, b, solve=solve: solve(a, b).sum()), (None, 0)))(A, XS)
        assert_allclose(each, -inverse.sum(0)[:, None] * (XS @ inverse.T)[:, None])
        assert_allclose(transform(sw.grad(lambda a, mapped=mapped: mapped(a, XS).sum()))(A), each.sum(0))
    assert_allclose(transform(sw.jacobian(lambda x: 3 * clipped_gradient(x, 2.0)))(X), 2 * np.eye(3))
    with pytest.raises(TypeError, match="takes only plain arrays"):
        sw.jvp(solve, (A, X), (A, X))


def test_rules_that_call_the_function_give_second_gradients():
    check_gradients(solver(keeps_object=False), A, X, order=2)


@transformed
def test_a_sparse_matrix_is_an_argument_without_a_gradient(transform):
    matrix = pytest.importorskip("scipy.sparse").csr_array(A[:2])
    product = sw.custom_vjp(lambda m, x: m @ x, nondiff_argnums=[0])
    product.defvjp(lambda m, x: (m @ x, None), lambda m, _, dy: (m.T @ dy,))
    assert_allclose(transform(sw.grad(lambda x: (product(matrix, x) ** 2).sum()))(X), 2 * A[:2].T @ A[:2] @ X)


def test_foreign_code_is_tried_on_the_values_of_the_traced_call():
    def root(x):
        assert (np.asarray(x) > 10).all()
        return np.sqrt(np.asarray(x))

    assert sw.jit(lambda x: sw.custom_vjp(root)(sw.custom_vjp(root)(x * 100) + 5))(np.array(4.0)) == 5


def test_a_graph_differentiates_it_but_cannot_save_it(tmp_path):
    g = sw.Graph()
    b = g.placeholder("b", (3,), "float64")
    (db,) = g.gradients(solver(keeps_object=True)(g.variable("a", A), b), b)
    assert_allclose(db.eval({b: X}), np.linalg.inv(A).sum(0))
    with pytest.raises(TypeError, match="holds Python code"):
        g.save(tmp_path / "g.safetensors")


def with_rules(f, forward, backward):
    f = sw.custom_vjp(f)
    f.defvjp(forward, backward)
    return f


@transformed
@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (sw.custom_vjp(np.sin), TypeError, "defvjp"),
        (with_rules(np.sin, np.sin, np.cos), TypeError, "must return a pair"),
        (with_rules(np.sin, lambda x: (x, x), lambda x, dy: dy), TypeError, "a tuple of 1"),
        (with_rules(np.sin, lambda x: (x, x), lambda x, dy: (dy[1:],)), ValueError, r"has shape \(2,\)"),
        (lambda x: with_rules(x.dot, lambda y: (x @ y, y), lambda y, dy: (y,))(x), TypeError, "closes over"),
    ],
)
def test_a_mistake_is_named(transform, f, error, message):
    with pytest.raises(error, match=message):
        transform(sw.grad(lambda x: f(x).sum()))(X)


def test_foreign_code_must_keep_its_shapes():
    positive = sw.jit(sw.custom_vjp(lambda x: np.array([v for v in np.asarray(x) if v > 0])))
    assert positive(np.array([1.0, -1.0])).tolist() == [1]
    with pytest.raises(ValueError, match="must follow from the shapes"):
        positive(np.ones(2))
