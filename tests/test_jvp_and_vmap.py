"""`jvp`, `vmap`, `jacobian` and `hessian` on whole functions. test_ops_transformed.py has the op by op checks."""

import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_control_flow import PROGRAMS, XS, Python, W, X, assert_same, total

import stridewise as sw
from stridewise.transforms.trees import flatten

RNG = np.random.default_rng(1)
ROWS = RNG.standard_normal((4, 3))

transformed = pytest.mark.parametrize("transform", [lambda f: f, sw.jit], ids=["eager", "jit"])


def differences(f, primals, tangents, step=1e-6):
    ends = [flatten(f(*(x + h * dx for x, dx in zip(primals, tangents, strict=True))))[0] for h in (step, -step)]
    return [(np.asarray(a) - b) / (2 * step) for a, b in zip(*ends, strict=True)]


def by_loop(f, in_axes):
    def mapped(*args):
        size = next(len(x) for x, axis in zip(args, in_axes, strict=True) if axis is not None)
        examples = [[x if axis is None else x[i] for x, axis in zip(args, in_axes, strict=True)] for i in range(size)]
        return [np.stack(rows) for rows in zip(*(flatten(f(*example))[0] for example in examples), strict=True)]

    return mapped


@transformed
@pytest.mark.parametrize("program", PROGRAMS)
def test_jvp_of_branches_and_loops(program, transform):
    primals = X, W, XS
    for moved in ((0, 1, 2), (1,)):
        tangents = [RNG.standard_normal(x.shape) * (at in moved) for at, x in enumerate(primals)]
        pushed = transform(lambda *pair: sw.jvp(lambda *arrays: program(sw, *arrays), *pair))
        y, dy = pushed(primals, [dx if dx.any() else None for dx in tangents])
        assert_same(y, program(Python, *primals))
        expected = differences(lambda *arrays: program(Python, *arrays), primals, tangents)
        for a, b in zip(flatten(dy)[0], expected, strict=True):
            assert_allclose(a, b, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)], ids=str)
@pytest.mark.parametrize("program", PROGRAMS)
def test_vmap_of_branches_and_loops(program, in_axes):
    args = [x if axis is None else np.stack([x, -x / 3, x * 1.5]) for x, axis in zip((X, W, XS), in_axes, strict=True)]
    mapped, looped = sw.vmap(lambda *xs: program(sw, *xs), in_axes), by_loop(lambda *xs: program(Python, *xs), in_axes)
    assert_same(mapped(*args), looped(*args))
    if None not in in_axes[:2] or in_axes[2] == 0:
        assert_same(sw.jit(mapped)(*args), looped(*args))
        assert_same(*(sw.grad(lambda *xs, f=f: total(f(*xs)), (0, 1, 2))(*args) for f in (mapped, looped)))
        gradient, expected = (sw.grad(lambda *xs, at=at: total(program(at, *xs)), (0, 1, 2)) for at in (sw, Python))
        assert_same(sw.vmap(gradient, in_axes)(*args), by_loop(expected, in_axes)(*args))


def test_examples_that_do_not_take_part_cause_no_error_and_no_nan():
    def f(x, i):
        count = sw.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + sw.embedding(X, s[0])), (i, 0.0))[1]
        return sw.cond(x > 0, lambda: np.sqrt(x) + sw.embedding(X, i), lambda: x) + count

    x, i = np.array([0.0, 4.0, -1.0]), np.array([9, 1, 2])
    assert_allclose(sw.vmap(f)(x, i), [0, 2 + 2 * X[1] + X[2], X[2] - 1])
    assert_array_equal(sw.grad(lambda x: sw.vmap(f)(x, i).sum())(x), [1, 0.25, 1])
    assert_array_equal(sw.vmap(f)(x[:1], i[:1]), [0])
    assert sw.vmap(f)(x[:0], i[:0]).shape == (0,)


def vector_field(x):
    return sw.scan(lambda h, row: (np.tanh(h @ W + row) * x, None), x, XS[:2])[0]


# Each makes a function of a vector to a vector of another, and is given with a spelling that uses only `vjp`.
TRANSFORMS = {
    "jit": (sw.jit, lambda f: f),
    "checkpoint": (sw.checkpoint, lambda f: f),
    "grad": (lambda f: sw.grad(lambda x: f(x) @ X),) * 2,
    "jvp": (lambda f: lambda x: sw.jvp(f, (x,), (np.sin(x),))[1], lambda f: lambda x: rows_by_vjp(f, x) @ np.sin(x)),
    "vmap": (lambda f: lambda x: sw.vmap(f)(x * ROWS[:2]).sum(0), lambda f: lambda x: f(x * ROWS[0]) + f(x * ROWS[1])),
    "jacobian": (lambda f: lambda x: X @ sw.jacobian(f)(x), lambda f: lambda x: X @ rows_by_vjp(f, x)),
}


def rows_by_vjp(f, x):
    pullback = sw.vjp(f, x)[1]
    return np.stack([pullback(unit)[0] for unit in np.eye(3)])


@pytest.mark.parametrize(("outer", "inner"), [*itertools.product(TRANSFORMS, repeat=2)])
def test_they_compose_in_any_order(outer, inner):
    def unrolled(x):
        return np.tanh((np.tanh(x @ W + XS[0]) * x) @ W + XS[1]) * x

    actual, expected = (TRANSFORMS[outer][k](TRANSFORMS[inner][k](f)) for k, f in enumerate((vector_field, unrolled)))
    assert_same(actual(X), expected(X))


def test_nested_derivatives_do_not_confuse_their_tangents():
    def derivative(f, x):
        return sw.jvp(f, (x,), (1.0,))[1]

    assert derivative(lambda x: x * derivative(lambda y: x + y, 1.0), 1.0) == 1


def test_jvp_sees_values_and_changes_in_place():
    def f(state):
        x = state["x"]
        x *= x if x[0] > 0 else 5
        return {"x": x, "best": x.argmax(), "fixed": sw.stop_gradient(x)}

    x = np.float32([2, 3])
    y, dy = sw.jvp(f, ({"x": x},), ({"x": np.ones(2)},))
    assert_array_equal(dy["x"], 2 * x, strict=True)
    assert (x.tolist(), y["best"], dy["best"], dy["fixed"].tolist()) == ([2, 3], 1, 0, [0, 0])
    assert not any(np.shares_memory(result, x) for result in sw.jvp(lambda x: x, (x,), (x,)))


def test_jvp_of_large_arrays():
    x, dx = RNG.standard_normal((2, 200, 200))
    assert_allclose(sw.jvp(lambda x: np.tanh(x) * x, (x,), (dx,))[1], dx * (x / np.cosh(x) ** 2 + np.tanh(x)))


@transformed
def test_the_axes_of_vmap_follow_the_nests(transform):
    def f(params, pair, *, scale):
        return {"y": params["w"] @ pair[0] * scale + pair[1], "w": params["w"], "one": 1.0}

    mapped = transform(sw.vmap(f, (None, [-1, None]), {"y": 1, "w": None, "one": 0}))
    results = mapped({"w": W}, (ROWS.T, X), scale=np.arange(4.0))
    assert_same(results, {"y": W @ ROWS.T * np.arange(4) + X[:, None], "w": W, "one": np.ones(4)})
    assert results["one"].flags.writeable and not np.shares_memory(results["w"], W)
    assert_allclose(transform(sw.vmap(sw.vmap(np.dot, (None, 0)), (0, None)))(ROWS, XS), ROWS @ XS.T)


@transformed
def test_a_shared_argument_takes_a_mapped_index(transform):
    picked = transform(sw.vmap(lambda w, i: (w * 2)[:, i] + np.take(w, i, 0) + w.sum(), (None, 0)))(W, np.array([2, 0]))
    assert_allclose(picked, 2 * W.T[[2, 0]] + W[[2, 0]] + W.sum())
    assert type(picked) is np.ndarray


def test_dropout_has_a_mask_for_each_seed():
    x, seeds = np.ones((3, 40)), np.arange(3)
    assert_array_equal(sw.vmap(lambda x: sw.dropout(x, 0.5, 1))(x), [sw.dropout(x[0], 0.5, 1)] * 3)
    assert_array_equal(sw.vmap(sw.dropout, (0, None, 0))(x, 0.5, seeds), [sw.dropout(x[0], 0.5, n) for n in seeds])


def network(params, image, label):
    h = sw.max_pool(sw.relu(sw.conv(image[None], params["w"], params["b"], padding=1)), 2)
    return sw.softmax_cross_entropy(h.reshape(1, -1) @ params["head"], label[None])


def test_per_example_gradients_also_for_an_unknown_batch():
    params = {name: RNG.standard_normal(shape) for name, shape in (("w", (3, 2, 3)), ("b", 3), ("head", (6, 4)))}
    images, labels = RNG.standard_normal((5, 2, 4)), np.array([0, 3, 1, 1, 2])
    each, g = sw.vmap(sw.grad(network), (None, 0, 0)), sw.Graph()
    expected = by_loop(lambda *example: sw.grad(network)(params, *example), (0, 0))(images, labels)
    assert_same(each(params, images, labels), expected)
    assert_same(sw.jit(each)(params, images, labels), expected)
    g.outputs = each(params, g.placeholder("x", (None, 2, 4), "float64"), g.placeholder("y", (None,), "int64")).values()
    assert_same(g.run({"x": images, "y": labels}), expected)
    with pytest.raises(ValueError):
        g.run({"x": images, "y": labels[:1]})


@transformed
@pytest.mark.parametrize("rows", [1, 5], ids=["reverse", "forward"])
def test_jacobians_of_nests(transform, rows):
    def f(params, unused, scale):
        return {"y": XS[:rows] @ params[0] * params[1] * scale, "s": params[0].sum()}

    found = transform(sw.jacobian(f, (0, 2)))([X, np.float32(2)], "text", np.array(3.0))
    y = XS[:rows] @ X
    assert_allclose(found["y"][0][1], np.float32(3 * y), rtol=1e-6, strict=True)
    found["y"][0][1] = 3 * y
    assert_same(found, {"y": ([6 * XS[:rows], 3 * y], 2 * y), "s": ([np.ones(3), 0], 0)})


def quadratic(x, a):
    return x @ a @ x


def test_hessians_also_in_a_graph_and_after_pickling():
    (xx, xa), (ax, aa) = pickle.loads(pickle.dumps(sw.hessian(quadratic, (0, 1))))(X, W)
    mixed = np.eye(3)[:, :, None] * X + np.eye(3)[:, None] * X[:, None]
    assert_same([xx, xa, ax, aa], [W + W.T, mixed, mixed.transpose(1, 2, 0), np.zeros((3,) * 4)])
    x = sw.Graph().placeholder("x", (None,), "float64")
    assert_allclose(sw.hessian(lambda x: (x**3).sum())(x).eval({x: X}), np.diag(6 * X))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sw.jvp(np.sin, X, X), TypeError, r"as in \(x,\)"),
        (lambda: sw.jvp(np.sin, (X,), (W,)), ValueError, r"tangents\[0\] has shape \(3, 3\)"),
        (lambda: sw.jvp(np.add, (X, X), (X,)), ValueError, "tuple of 2"),
        (lambda: sw.jvp(np.sin, (np.arange(3),), (X,)), TypeError, r"primals\[0\] has dtype int64"),
        (lambda: sw.vmap(np.add)(X, XS), ValueError, "must have one size"),
        (lambda: sw.vmap(np.add, (0,))(X, X), ValueError, "in_axes must be a tuple of 2"),
        (lambda: sw.vmap(np.sin)([1.0, 2.0]), ValueError, "a list is a nest"),
        (lambda: sw.vmap(np.sin, None)(X), ValueError, "maps no array"),
        (lambda: sw.vmap(np.sin, 0.5), TypeError, "in_axes"),
        (lambda: sw.vmap(np.sin, 0, None)(X), ValueError, "differs between the examples"),
        (lambda: sw.vmap(np.sin, 0, 2)(W), ValueError, "result cannot be mapped along axis 2"),
        (lambda: sw.vmap(lambda x: x if x > 0 else -x)(X), TypeError, "one for each example"),
        (lambda: sw.vmap(lambda x: x + np.ones(2))(XS), ValueError, r"shapes \(3,\) and \(2,\)"),
        (lambda: sw.vmap(lambda x: x[x > 0].sum())(XS), TypeError, "cannot be stacked"),
        (lambda: sw.jacobian(np.argmax)(X), TypeError, "must be real floats"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
