"""Assignment to nodes gives what it gives in NumPy, and copies no more than it must."""

import tracemalloc

import numpy as np
import pytest
from numpy import s_
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.core.values import spec_of
from stridewise.ir.tracing import trace
from stridewise.ops.array.updates import UpdateSlices

RNG = np.random.default_rng(0)
X, DIRECTION = RNG.standard_normal((2, 3, 4, 5))

INDICES = [
    *(s_[1], s_[-1, 2, 0], s_[...], s_[()], s_[1:-1, ::-2], s_[:, None, ..., 1:], s_[2:2], s_[[2, 0, 2]]),
    *(s_[:, [1, 1, 3]], s_[[0, 2], :, [4, 4]], s_[1, ..., [[0], [3]]], s_[1:, [0, 1], [2, 2]], s_[[]]),
    *(X > 0, X[..., 0] > 0, s_[:, X[0, :, 0] > 0, 1:]),
]
WAYS = {
    "jit": lambda f, x: sw.jit(f)(x),
    "vjp": lambda f, x: sw.vjp(f, x)[0],
    "jvp": lambda f, x: sw.jvp(f, (x,), (x,))[0],
    "vmap": lambda f, x: sw.vmap(f)(np.stack([-x, x]))[1],
    "jit of vjp": lambda f, x: sw.jit(lambda x: sw.vjp(f, x)[0])(x),
}


def assert_as_numpy(f, ways=WAYS):
    """In its value, and in its slope, by the complex step."""
    expected = f(X.copy())
    for way in ways:
        assert_allclose(WAYS[way](f, X.copy()), expected, 1e-12, 1e-12, err_msg=way, strict=True)
    weights = np.random.default_rng(1).standard_normal(expected.shape)
    slope = (f(X + 1e-30j * DIRECTION).imag * 1e30 * weights).sum()
    gradient = sw.grad(lambda x: (f(x) * weights).sum())
    for found in (gradient(X.copy()), sw.jit(gradient)(X.copy())):
        assert_allclose((found * DIRECTION).sum(), slope, 1e-10, 1e-10)


@pytest.mark.parametrize("index", INDICES, ids=range(len(INDICES)))
def test_any_index(index):
    def f(x):
        u, v, w, sums, products = (x * scale for scale in range(1, 6))
        u[index] = np.sin(np.flip(x)[index])
        v[index] = x.mean()
        w[index] -= x[index] ** 2
        np.add.at(sums, index, x[index] ** 2)
        np.multiply.at(products, index, x.mean())
        return np.stack([u, v, w, sums, products])

    assert_as_numpy(f)


def stencil(x):
    u, old = x.copy(), np.zeros_like(x)
    inner = u[1:-1]
    for _ in range(3):
        old[...] = u
        inner += 0.1 * (old[2:] - old[:-2])
        u[0], u[-1, 1:] = u[1], 0
        u[:, 0][1:] = u[:, 1][:-1]
        u.T[1:] = u.T[:-1]
    return u * inner


def recurrence(x):
    steps = np.zeros((6, 4, 5), x.dtype, like=x)
    steps[0] = 1
    for t in range(5):
        steps[t + 1] = np.tanh(steps[t] * x[t % 3])
    return steps


def swap(x):
    u = x * 1
    u[0], u[1] = u[1], u[0]  # As in NumPy, both get the second row.
    u[2, 0, 0], u[2, 0, 1] = u[2, 0, 1], u[2, 0, 0]
    return u


def changed_afterwards(x):
    u, row, plain = x * 1, x[0] * 2, np.ones((4, 5))
    u[0], u[1] = row, plain
    row *= 3
    plain *= 3
    u[0][1] += 1
    return u + row


def functions(x):
    u = np.ones_like(x)
    np.multiply(x[0], x[1], out=u[0])
    np.copyto(u[1], x[2, 0], where=X[0] > 0)
    np.fill_diagonal(u[2], x[0, 0, :2])
    np.put(u, [7, -1, 7], x[1, 1, :2])
    np.put_along_axis(u, np.argmax(X, 1, keepdims=True), x[:, :1], 1)
    np.subtract.at(u, ([0, 0], [1, 1]), x[0, 0])
    u[2, 3].fill(x.sum())
    u[1, 1, :2] = [x[0, 0, 0], 2.0]
    return u


def on_a_reshape(x):
    flat = (x * 1).reshape(-1)
    flat[::7] = 0
    flat[1:3] += flat[7:9]
    return flat.reshape(6, 10)


@pytest.mark.parametrize("f", [stencil, recurrence, swap, changed_afterwards, functions, on_a_reshape])
def test_programs(f):
    assert_as_numpy(f)


def test_indices_that_come_from_the_values():
    def f(x):
        u, real = x * 1, np.real(x)
        u[real > 1] = 1
        u[real < 0] *= x[real < 0]
        u[np.argmax(real[:, 0, 0])] += x[0]
        u[:, np.argmin(real[0], 0), 0] = x[:, 0]
        return u

    assert_as_numpy(f, WAYS.keys() - {"vmap"})


def test_a_value_is_cast_as_numpy_casts_it():
    def f(x):
        counts, flags = np.zeros_like(x, np.int16), x > 0
        counts[0], flags[1] = x[None, 0] * 10, x[0]
        np.maximum.at(counts, (np.argmax(x, 0), 0, 0), 7)
        return counts, flags

    for found, expected in zip(sw.jit(f)(X), f(X), strict=True):
        assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_numbers(dtype):
    def f(x):
        z = np.zeros_like(x, dtype)
        z[1:] = x[:-1] * 1j
        z[[0, 2], 1] = x[:2, 0]
        np.add.at(z, [1, 1], 2j)
        return z

    assert_allclose(sw.jit(f)(X), f(X), 1e-6, strict=True)
    slope = sw.grad(lambda x: np.sum(np.abs(f(x)) ** 2))(X)
    assert_allclose(
        (slope * DIRECTION).sum(), np.sum(abs(f(X + DIRECTION)) ** 2 - abs(f(X - DIRECTION)) ** 2) / 2, 1e-4
    )


def test_jit_assigns_to_its_arguments():
    def f(u, v):
        u[0] = 5
        u[1:, 1] += v[0, 0]
        v[[0, 0], 1] = u[1, 1]
        v[2, 3, 4] = 9

    expected, found = [X.copy(), X.copy()], [X.copy(), X.copy()]
    f(*expected)
    sw.jit(f)(*found)
    assert_array_equal(found, expected)


def test_in_a_loop_and_read_from_a_branch():
    def step(u, _):
        u = u.copy()
        u[1:] = np.tanh(u[:-1])
        u[0, 0] = 1
        return u, None

    def f(x):
        u = x * 1
        u[0] = 2
        return sw.cond(x.sum() > 0, lambda: u * 2, lambda: u * 2) + sw.scan(step, u, length=3)[0]

    u = X.copy()
    u[0] = 2
    assert_allclose(sw.jit(f)(X), 2 * u + step(step(step(u, 0)[0], 0)[0], 0)[0])


def test_a_graph_gives_new_values(tmp_path):
    graph = sw.Graph()
    x, rows = graph.placeholder("x", (None, 4, 5), "float64"), graph.placeholder("rows", (None,), "int64")
    y = x.at[1:, ::2].set(x[:-1, 1::2]).at[rows].add(1).at[x > 1].multiply(2).at[-1].max(0).at[:, rows].min(x[0, 0])
    expected, chosen = X.copy(), [0, 2, 0]
    expected[1:, ::2] = X[:-1, 1::2]
    np.add.at(expected, chosen, 1)
    expected[X > 1] *= 2
    expected[-1] = np.maximum(expected[-1], 0)
    expected[:, chosen] = np.minimum(expected[:, chosen], X[0, 0])
    graph.outputs = y.named("y")
    graph.save(tmp_path / "graph.safetensors")
    assert_array_equal(sw.load(tmp_path / "graph.safetensors").run({"x": X, "rows": chosen})["y"], expected)
    with pytest.raises(TypeError, match=r"x\.at\[index\]\.set"):
        x[0] = 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda u: u.__setitem__(0, np.ones(3)), ValueError, r"\(3,\) cannot be broadcast to the selected \(4, 5\)"),
        (lambda u: u.__setitem__(3, 0), IndexError, "3 is out of range"),
        (lambda u: u.__setitem__([0, 3], 0), IndexError, "3 is out of range"),
        (lambda u: u.__setitem__(np.ones(4, bool), 0), IndexError, "does not fit"),
        (lambda u: u.sum().__setitem__(..., 0), TypeError, "stands for a number"),
        (lambda u: np.add.at(np.zeros(3), [0], u[0, 0, 0]), TypeError, "like=node"),
        (lambda u: np.power.at(u, [0], 2), TypeError, "power.at is not supported"),
        (lambda u: np.add(u, u, out=np.zeros(u.shape)), TypeError, "cannot be written into an array"),
        (lambda u: u.reshape(-1).fill(0), TypeError, "changed in place"),
    ],
)
@pytest.mark.parametrize("way", ["jit", "vjp"])
def test_a_bad_assignment_is_refused(way, change, error, message):
    def f(x):
        change(u := x * 1)
        return u

    with pytest.raises(error, match=message):
        WAYS[way](f, X)


def test_a_new_array_under_grad_still_serves_as_a_plain_one():
    def f(x):
        ones, total = np.ones_like(x), np.zeros(x.shape)
        total += ones * 2
        assert float(ones.sum()) == np.asarray(ones).size
        ones[0] = x[0]
        with pytest.raises(TypeError, match="gradient would be lost"):
            np.asarray(ones)
        return (total * x).sum()

    assert_array_equal(sw.grad(f)(X), np.full_like(X, 2))


def test_filling_an_array_row_by_row_is_one_step():
    def f(x):
        rows = np.zeros((50, 4, 5), like=x)
        rows[0] = x[0]
        for t in range(49):
            rows[t + 1] = rows[t + 1] + rows[t] * x[1]
        return [rows]

    assert sum(isinstance(step.op, UpdateSlices) for step in trace(f, [spec_of(X)]).function.steps) == 1


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
@pytest.mark.parametrize("index", [s_[3, 1:], s_[[3, 1], :], s_[:, [3, 1]]], ids=["slice", "rows", "columns"])
def test_jit_writes_over_a_dead_value(index, dtype):
    def f(x):
        u = x + x
        for _ in range(6):
            u[index] += u[:2].max()
        return u

    def with_the_old_one(x):
        u = x + x
        old, row = u.copy(), u[3].copy()
        u[index] = 0
        return u, old, row

    x, jitted = np.ones((256, 64), dtype), sw.jit(f)
    assert_array_equal(jitted(x), f(x))
    tracemalloc.start()
    jitted(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert dtype == np.int8 or peak < 1.5 * x.nbytes  # Small arrays come from NumPy, which tracemalloc sees.
    for found, expected in zip(sw.jit(with_the_old_one)(x), with_the_old_one(x), strict=True):
        assert_array_equal(found, expected)
    assert (x == 1).all()
