"""`ndimage`'s geometric transforms and spline filters against SciPy's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise import ndimage
from stridewise.ops.sampling.saturation import Saturate
from stridewise.ops.sampling.splines import SplineFilter

from harness import any_layout, assert_close

theirs = pytest.importorskip("scipy.ndimage")
pytestmark = pytest.mark.filterwarnings("ignore:It is recommended")

MODES = ["constant", "grid-constant", "nearest", "reflect", "mirror", "wrap", "grid-wrap"]
X = np.random.default_rng(0).standard_normal((6, 7))


def comparable(shapes, mirrors_edge):
    """Before 1.18, SciPy's spline misses the cells of a short line that is mirrored about its edge."""
    if mirrors_edge and np.lib.NumpyVersion(pytest.importorskip("scipy").__version__) < "1.18.0":
        return [tuple(size + 18 * (size > 1) for size in shape) for shape in shapes]
    return shapes


def calls(rng, shape):
    """Each function with arguments for an array of `shape`. Halves make ties, and points on the ends."""
    rank = len(shape)
    points = rng.uniform(-1.5, 2.5, (rank, 3, 11)) * np.reshape(shape, (-1, 1, 1))
    points[:, 0] = np.round(points[:, 0] * 2) / 2
    yield "map_coordinates", (points,), {}
    yield "shift", (rng.choice([0, 1, -0.5, 1.3, -7.7], rank),), {}
    yield "zoom", (rng.choice([1, 2, 0.6, 1.5, 2.3], rank),), {"grid_mode": bool(rng.integers(2))}
    yield "affine_transform", (rng.uniform(-1.5, 1.5, rank), rng.uniform(-1, 4, rank)), {}
    yield "affine_transform", (rng.uniform(-1, 1, (rank, rank + 1)), 0.0, tuple(rng.integers(1, 9, rank))), {}
    if rank > 1:
        angle, axes = rng.choice([90, -180, 630, 17.5, -101]), rng.permutation(rank)[:2].tolist()
        yield "rotate", (angle, axes, bool(rng.integers(2))), {}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", range(6))
def test_floats(order, mode):
    rng = np.random.default_rng([order, MODES.index(mode)])
    for shape in comparable([(9,), (1, 2), (5, 30), (4, 3, 6)], order > 1 and mode == "reflect"):
        for name, args, options in calls(rng, shape):
            x = any_layout(rng.standard_normal(shape).astype(rng.choice(list("fdd"))), rng)
            options |= {"order": order, "mode": mode, "cval": rng.choice([0, 1.5]), "prefilter": rng.random() < 0.8}
            y, expected = (getattr(module, name)(x, *args, **options) for module in (ndimage, theirs))
            assert y.dtype == expected.dtype
            assert y.flags.c_contiguous
            assert not np.shares_memory(x, y)
            assert_close(y, expected)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", ">i2", "int32", "uint64"])
def test_other_types(dtype):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (9, 12)) * 127
    for name, args, options in calls(rng, x.shape):
        for order in 0, 3:
            y, expected = (getattr(m, name)(x.astype(dtype), *args, order=order, **options) for m in (ndimage, theirs))
            assert y.dtype == expected.dtype
            # Only a tie can round the other way.
            assert_allclose(y + 0.0, expected + 0.0, rtol=0, atol=int(order > 0))
            assert np.mean(y != expected) < 0.2


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_parts_go_separately(dtype):
    for name, args, options in calls(np.random.default_rng(0), X.shape):
        y = getattr(ndimage, name)((X + 1j * X**2).astype(dtype), *args, cval=1 - 2j, **options)
        assert y.dtype == dtype
        assert_close(y.real, getattr(theirs, name)(X, *args, cval=1, **options))
        assert_close(y.imag, getattr(theirs, name)(X**2, *args, cval=-2, **options))


def test_a_mask_keeps_its_inside():
    mask = np.pad(np.ones((5, 5), bool), 3)
    assert_array_equal(ndimage.shift(mask, (1, -2)), np.roll(mask, (1, -2), (0, 1)))
    assert_array_equal(ndimage.zoom(mask, 2.2, order=0), theirs.zoom(mask, 2.2, order=0))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", range(2, 6))
def test_spline_filter(order, mode):
    for shape in comparable([(1, 2), (3, 150), (70, 9, 5)], mode in ("reflect", "nearest")):
        x = np.random.default_rng(0).standard_normal(shape)
        assert_close(ndimage.spline_filter(x, order, mode=mode), theirs.spline_filter(x, order, mode=mode))
        y = ndimage.spline_filter1d(x.astype("f"), order, 0, np.float32, mode)
        assert_close(y, theirs.spline_filter1d(x, order, 0, mode=mode))


@pytest.mark.parametrize("mode", ["reflect", "mirror", "grid-wrap"])
@pytest.mark.parametrize("order", range(2, 6))
def test_a_spline_passes_through_the_cells_of_a_short_line(order, mode):
    x = np.random.default_rng(0).standard_normal((2, 3, 5))
    assert_close(ndimage.map_coordinates(x, np.indices(x.shape), order=order, mode=mode), x)


@pytest.mark.parametrize("border", ["reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("is_adjoint", [False, True])
def test_the_recursion_without_its_kernel(border, is_adjoint):
    x = np.random.default_rng(0).standard_normal((3, 5, 70))
    for axis in range(3):
        op = SplineFilter(axis, 5, border, is_adjoint)
        assert_close(op(x), op.compute(np, x))


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "uint64"])
def test_integers_are_rounded_and_clipped(source, dtype):
    x, limits = np.array([0.49999997, 0.5, 2.5, -1.5, np.nan, np.inf, -np.inf, 1e30], source), np.iinfo(dtype)
    expected = [0, 1, 3, max(-2, limits.min), 0, limits.max, limits.min, limits.max]
    assert Saturate(np.dtype(dtype))(np.tile(x, 5)).tolist() == expected * 5


@pytest.mark.parametrize("cval", [-0.1, np.nan, np.inf])
def test_the_constant_is_exact(cval):
    y = ndimage.shift(X, (1.3, -1.3), cval=cval)
    assert_array_equal(y[:2], cval)
    assert_array_equal(y[:, -2:], cval)
    assert np.isfinite(y[2:, :-2]).all()


def test_the_output_may_be_the_input_or_a_strided_array():
    x, strided = X.copy(), np.empty((7, 6), ">f4").T
    assert ndimage.rotate(x, 30, reshape=False, output=x) is x
    assert ndimage.rotate(X, 30, reshape=False, output=strided) is strided
    assert_close(x, theirs.rotate(X, 30, reshape=False))
    assert_close(strided, x)


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("mode", ["constant", "nearest", "reflect", "grid-wrap"])
@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (ndimage.map_coordinates, np.array([[0.3, 4.6, -1.2], [5.1, 2.2, 7.7]])),
        (ndimage.affine_transform, np.array([[0.913, 0.2071, 0.317], [-0.1213, 1.1057, 0.419]])),
        (ndimage.shift, np.array([0.3, -1.6])),
        (lambda x, angle, **options: ndimage.rotate(x, angle, reshape=False, **options), np.array(101.0)),
    ],
)
def test_gradients(function, argument, mode, order):
    def transform(x, argument):
        return function(x, argument, order=order, mode=mode, cval=0.5)

    sw.testing.check_gradients(transform, X, argument)
    assert_close(sw.jit(transform)(X, argument), transform(X, argument))


def test_a_saved_graph_of_unknown_sizes(tmp_path):
    def transform(module, x):
        x = module.zoom(module.zoom(x, 2), (1, 3), mode="nearest", grid_mode=True)
        return module.rotate(module.shift(x, 0.4, cval=2), 20, reshape=False, output=np.int16)

    graph = sw.Graph()
    transform(ndimage, graph.placeholder("x", (None, None), "float64")).named("y")
    graph.save(tmp_path / "g.safetensors")
    for x in 50 * X, 50 * X[:4]:
        assert_array_equal(sw.load(tmp_path / "g.safetensors").run({"x": x})["y"], transform(theirs, x), strict=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ndimage.zoom(X, 2, order=6), RuntimeError, "order not supported"),
        (lambda: ndimage.zoom(X, -1), ValueError, "not negative"),
        (lambda: ndimage.zoom(X, (1, 2, 3)), RuntimeError, "3 entries for 2"),
        (lambda: ndimage.shift(X, 1, mode="edge"), RuntimeError, "mode must be one of"),
        (lambda: ndimage.shift(X, 1, cval=1j), TypeError, "the input is real"),
        (lambda: ndimage.shift(1.0, 1), RuntimeError, "rank must be > 0"),
        (lambda: ndimage.map_coordinates(X, [[0]]), RuntimeError, r"must be \(2, \*shape\)"),
        (lambda: ndimage.affine_transform(X, np.ones((3, 3))), ValueError, "bottom row"),
        (lambda: ndimage.affine_transform(X, np.ones((3, 2))), RuntimeError, "a row for each"),
        (lambda: ndimage.rotate(X, 3, (1, -1)), ValueError, "one axis twice"),
        (lambda: ndimage.rotate(X, np.nan), ValueError, "angle must be finite"),
        (lambda: sw.grad(lambda angle: ndimage.rotate(X, angle).sum())(3.0), TypeError, "reshape=False"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
