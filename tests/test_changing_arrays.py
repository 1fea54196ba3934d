"""Arrays that change while a function is traced: plain operands that are refilled, and updates in place."""

import copy
import gc
import itertools
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw

X = np.array([1.0, 2.0, 3.0, 4.0])

GRADIENTS = {"grad": sw.grad, "jit of grad": lambda f: sw.jit(sw.grad(f))}
VALUES = {
    "jit": lambda f, *args: sw.jit(f)(*args),
    "vjp": lambda f, *args: sw.vjp(f, *args)[0],
    "jit of vjp": lambda f, *args: sw.jit(lambda *args: sw.vjp(f, *args)[0])(*args),
}
each_gradient = pytest.mark.parametrize("gradient", GRADIENTS.values(), ids=GRADIENTS)
each_value = pytest.mark.parametrize("run", VALUES.values(), ids=VALUES)


@each_gradient
@pytest.mark.parametrize("repeats", [1, 5000])
@pytest.mark.parametrize("view", [np.asarray, lambda row: np.broadcast_to(row, (1, *row.shape))])
def test_a_refilled_operand_counts_as_it_was(gradient, repeats, view):
    def f(w):
        row, total = np.empty((repeats, 2)), 0
        for values in ([1, 2], [30, 40], [30, 40]):
            row[:] = values
            total = total + np.sum(w * view(row))
        return total

    assert_array_equal(gradient(f)(np.ones(2)), [61 * repeats, 82 * repeats])


@each_gradient
@pytest.mark.parametrize(
    ("use", "operand"),
    [
        (lambda x, index: x[index], np.array([3, 3, 1])),
        (lambda x, mask: np.where(mask, x, 0), np.array([True, False, True, False])),
        (lambda x, w: sw.conv(x[None, None], w), np.array([[[2.0, 5.0]]])),
        (lambda x, labels: sw.softmax_cross_entropy(x[None], labels), np.array([2])),
        (lambda x, seed: sw.dropout(x, 0.5, seed), np.array(7)),
        (np.power, np.array(3.0)),
    ],
)
def test_any_operand_may_be_overwritten(gradient, use, operand):
    def f(x):
        y = use(x, scratch := operand.copy()).sum()
        scratch[...] = 0
        return y

    assert_allclose(gradient(f)(X), sw.grad(lambda x: use(x, operand).sum())(X))


def test_plain_results_may_be_overwritten():
    def f(x):
        y, indices = sw.max_pool(x[None, None] ** 2, 2, return_indices=True)
        indices[...] = 0
        sw.stop_gradient(x)[...] = 0
        return y.sum()

    assert_array_equal(sw.grad(f)(X.copy()), [0, 4, 0, 8])


def test_an_outer_value_that_changes_counts_as_it_was():
    def outer(row):
        row = row * 1

        def inner(w):
            nonlocal row
            total = (w * row).sum()
            row *= 10
            return total + (w * row).sum()

        return sw.grad(inner)(X)

    assert_array_equal(sw.jit(outer)(X), 11 * X)
    assert_array_equal(sw.vjp(outer, X)[0], 11 * X)


@pytest.mark.parametrize(("writeable", "copies"), [(True, 1), (False, 0)])
def test_a_loop_over_one_matrix_keeps_at_most_one_copy(writeable, copies):
    matrix = np.eye(400)
    matrix.flags.writeable = writeable

    def f(v):
        for _ in range(20):
            v = v @ matrix.T
        return v

    sw.vjp(f, np.ones(400))
    tracemalloc.start()
    kept = sw.vjp(f, np.ones(400))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < (copies + 0.5) * matrix.nbytes
    assert_array_equal(kept[1](np.ones(400))[0], 1)


def another_name(x):
    kept = [u := x * 1]
    u *= 3
    return kept[0]


def in_a_helper(x):
    def centre(a):
        a -= a.mean()

    centre(u := x * 1)
    return u


def separate_parts(x):
    first, second = np.split(u := x * 1, 2)
    first *= 3
    return first + second + u[2:] + u[3] + u[[2, 3]]


def row_by_row(x):
    rows = []
    for row in (x * 1).reshape(2, 2):
        row += len(rows)
        rows.append(row)
    return np.stack(rows)


def copies(x):
    u = x * 1
    for other in (
        u.flatten(),
        u.astype(u.dtype),
        u[[0, 1]],
        +u,
        u[0],
        sw.stop_gradient(u),
        copy.copy(u),
        sw.dialects.nd4j.execute("permute", [u])[0],
        np.clip(a=u, a_min=0, a_max=9),
    ):
        other *= 3
    return u


def numbers(x):
    before = total = x.sum()
    total += x
    first = place = np.argmax(x)
    place += 1
    return before * total + first


def no_axes(x):
    before = total = (x[:1] * 1).reshape(())
    total += 1
    return before


def narrow(x):
    u = x.astype(np.float32)
    u += x
    return u


def gradients(x):
    da, db = sw.grad(lambda a, b: ((a + b) ** 2).sum(), (0, 1))(x, x)
    da *= 2
    return da + db


@each_value
@pytest.mark.parametrize(
    "f", [another_name, in_a_helper, separate_parts, row_by_row, copies, numbers, no_axes, narrow, gradients]
)
def test_an_update_in_place_means_what_it_does_in_numpy(run, f):
    assert_array_equal(run(f, X), f(X), strict=True)


def across_a_view(view, changes_view):
    def f(x):
        u = np.stack([x, x], 1)
        changed, read = (view(u), u) if changes_view else (u, view(u))
        changed *= 3
        return read

    return f


@each_value
@pytest.mark.parametrize("changes_view", [True, False])
@pytest.mark.parametrize(
    "view",
    [
        lambda u: u[1:-1],
        lambda u: u[0, ...],
        lambda u: u[np.argmax(u[:, 0])],
        lambda u: np.flip(m=u),
        lambda u: np.moveaxis(u, 0, 1),
        lambda u: np.split(u, 2)[1],
        np.squeeze,
    ],
)
def test_a_change_goes_through_a_sure_view(run, view, changes_view):
    f = across_a_view(view, changes_view)
    assert_array_equal(run(f, X), f(X))


@each_value
@pytest.mark.parametrize("changes_view", [True, False])
@pytest.mark.parametrize(
    "view", [lambda u: u.reshape(-1)[::3], np.diagonal, lambda u: np.broadcast_arrays(u, np.ones((1, 4, 2)))[0]]
)
def test_reading_what_changed_through_another_view_is_refused(run, view, changes_view):
    with pytest.raises(TypeError, match=r"changed in place.*write a = a \* b"):
        run(across_a_view(view, changes_view), X)


@each_value
def test_an_update_that_does_not_fit_makes_a_new_array(run):
    def f(x):
        wider = x
        wider += np.ones((2, 4))
        wider @= np.ones((4, 1))
        return wider * x

    assert_array_equal(run(f, X), [14 * X, 14 * X])


def test_an_update_of_another_kind_makes_a_new_array():
    def f(pixels, x):
        mask = x > 2
        mask *= x
        pixels /= 2
        return pixels + mask

    pixels = np.uint8([1, 2, 3, 4])
    assert_array_equal(sw.jit(f)(pixels, X), [0.5, 1, 4.5, 6])
    assert_array_equal(pixels, X)


@pytest.mark.parametrize("index", [slice(2), [0, 1]])
@pytest.mark.parametrize(("step", "error"), [(0.5, TypeError), (np.ones((1, 2), int), ValueError)])
def test_an_update_of_elements_that_does_not_fit_is_refused(index, step, error):
    def f(counts):
        counts[index] += step
        return counts

    with pytest.raises(error, match="does not fit in place"):
        sw.jit(f)(np.arange(4))


def test_jit_changes_its_arguments_as_the_function_does():
    def step(params, x, rate):
        params["w"] -= rate * x
        tail = x[2:]
        tail *= 2
        rate += 1

    params, x, jitted = {"w": np.zeros(4)}, X.copy(), sw.jit(step)
    for _ in range(2):
        jitted(params, x, np.float64(1))
    assert_array_equal([params["w"], x], [[-2, -4, -9, -12], [1, 2, 12, 16]])


def test_arguments_that_share_memory():
    def f(a, b):
        a *= 2
        return (a * b).sum()

    jitted, x = sw.jit(f), X.copy()
    assert [jitted(X.copy(), X), jitted(x, x[:])] == [60, 120]
    with pytest.raises(TypeError, match="shares memory with another"):
        sw.grad(f)(x, x[::-1])
    assert_array_equal(sw.grad(f)(x, X), 2 * X)
    assert_array_equal(x, 2 * X)


def test_views_of_unknown_size_are_followed():
    def f(x, axis):
        first, second = np.split(x * 1, 2, axis)
        first *= 3
        return (first + second).sum()

    x = sw.Graph().placeholder("x", (None, 2))
    assert_array_equal(sw.grad(f)(x, 1).eval({"x": np.ones((2, 2))}), [[3, 1], [3, 1]])
    assert_array_equal(sw.grad(f)(x, 0).eval({"x": np.ones((2, 2))}), [[3, 3], [1, 1]])


def test_a_graphs_nodes_rebind():
    x = kept = sw.Graph().placeholder("x", (4,), "float64")
    x *= 3
    assert_array_equal([kept.eval({"x": X}), x.eval({"x": X})], [X, 3 * X])


def test_an_update_leaves_nothing_for_the_collector():
    def f(x):
        y = np.exp(x)
        y *= y
        return y

    gc.disable()
    try:
        watched = weakref.ref(sw.vjp(f, X)[0])
        assert watched() is None
    finally:
        gc.enable()


VIEWS = [lambda a: a, lambda a: a.T, lambda a: a[:, :2], lambda a: a[..., ::2], lambda a: a[::-1], lambda a: a[:1].mT]
RESHAPES = [np.ravel, lambda a: a.reshape(-1), lambda a: a.reshape(len(a), -1), lambda a: a.reshape(-1, 1, a.shape[-1])]


@each_value
@pytest.mark.parametrize("is_computed", [False, True])
def test_a_reshape_may_be_changed_alone_exactly_where_numpy_copies(run, is_computed):
    x, copies = np.arange(24.0).reshape(2, 3, 4), 0
    for view, reshape in itertools.product(VIEWS, RESHAPES):

        def f(a, view=view, reshape=reshape):
            a = np.sin(a) + 1 if is_computed else a
            b = reshape(view(a))
            b *= 2
            return a.sum() + b

        if np.shares_memory(x, reshape(view(x))):
            with pytest.raises(TypeError, match="changed in place"):
                run(f, x.copy())
        else:
            copies += 1
            assert_allclose(run(f, x.copy()), f(x.copy()))
    assert copies > 8


def test_a_trace_that_relies_on_a_copy_does_not_serve_another_layout():
    def f(a):
        b = a.T.reshape(-1)
        b *= 2
        return a + 0

    jitted, x = sw.jit(f), np.arange(6.0).reshape(2, 3)
    assert_array_equal(jitted(x.copy()), x)
    assert_array_equal(jitted(np.asfortranarray(x)), 2 * x)
    with pytest.raises(TypeError, match="changed in place"):
        sw.vjp(f, np.asfortranarray(x))


@each_value
def test_storing_a_traced_number_in_a_plain_array_says_what_to_write(run):
    def f(x):
        plain = np.zeros(3)
        plain[0] = x[0]

    with pytest.raises(TypeError, match=r"np.zeros\(shape, like=node\)"):
        run(f, X)


@each_value
def test_a_deep_copy_is_a_separate_array(run):
    def f(x):
        twin = copy.deepcopy({"x": x})["x"]
        twin *= 2
        return twin + x

    assert_array_equal(run(f, X.copy()), 3 * X)
