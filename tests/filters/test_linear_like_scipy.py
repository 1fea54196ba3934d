"""The linear filters as users call them, beside SciPy's where that is installed."""

import functools
import inspect
import itertools
import subprocess
import sys

import numpy as np
import pytest

import stridewise as sw
from stridewise import ndimage
from stridewise.ops.filters.borders import FoldBorders
from stridewise.ops.filters.linear import Correlate, LinearFilter
from stridewise.testing import check_gradients

import filter_reference as reference

RNG = np.random.default_rng(0)
X, W = RNG.random((6, 9, 30)), RNG.standard_normal((2, 3, 4))
MODES = [*reference.PAD_MODES, "grid-mirror", "grid-wrap", "grid-constant"]

# The name, the arguments after the input, and the options. Those in the first list have whole weights.
WHOLE_CALLS = [
    ("correlate", [np.rint(3 * W)], {"origin": (-1, 1, 1)}),
    ("convolve", [np.rint(3 * W)], {"origin": (0, -1, -2)}),
    ("convolve", [np.rint(3 * W[0])], {"origin": (1, 0), "axes": (2, 0)}),
    ("correlate1d", [[1, -2, 0, 3], 0], {"origin": -2}),
    ("convolve1d", [range(20), 1], {"origin": 9}),
    ("sobel", [], {}),
    ("prewitt", [1], {}),
    ("laplace", [], {}),
    ("laplace", [], {"axes": (2, 0)}),
]
SMOOTHING_CALLS = [
    ("gaussian_filter", [1.3], {}),
    ("gaussian_filter", [(2, 0.8)], {"axes": (2, 0), "radius": (None, 7)}),
    ("gaussian_filter", [0], {}),
    ("gaussian_filter1d", [2.5, 1], {"truncate": 2}),
    ("uniform_filter", [(3, 1, 12)], {"origin": (1, 0, -6)}),
    ("uniform_filter1d", [20, 0], {"origin": 3}),
]
DERIVATIVE_CALLS = [
    ("gaussian_filter", [(1, 0, 2), (1, 2, 3)], {}),
    ("gaussian_filter1d", [1.5, -1, 4], {}),
    ("gaussian_laplace", [(1, 0, 2)], {}),
    ("gaussian_laplace", [(1, 2)], {"axes": (2, 1), "truncate": 3}),
    ("gaussian_gradient_magnitude", [1.2], {"radius": 2}),
    ("gaussian_gradient_magnitude", [(1, 2, 3)], {"axes": (1,)}),
]
CALLS = [*WHOLE_CALLS, *SMOOTHING_CALLS, *DERIVATIVE_CALLS]
each_call = pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("scipy.ndimage")


def run(module, call, x, **more):
    name, arguments, options = call
    return getattr(module, name)(x, *arguments, **options, **more)


def test_the_signatures_are_scipys(peer):
    def described(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    for name in {call[0] for call in CALLS} | {"generic_laplace", "generic_gradient_magnitude"}:
        assert described(getattr(ndimage, name)) == described(getattr(peer, name)), name


@each_call
def test_floats_and_complex_numbers_match_scipy(peer, call):
    for mode, (x, cval) in itertools.product(MODES, [(X, 0.5), (X.astype("f"), 0), (X + 1j * X[::-1], 1 - 2j)]):
        y, expected = (run(module, call, x, mode=mode, cval=cval) for module in (ndimage, peer))
        tolerance = 50 * np.finfo(x.dtype).eps * max(1, abs(expected).max())
        np.testing.assert_allclose(y, expected, rtol=0, atol=tolerance, strict=True, err_msg=mode)


@pytest.mark.parametrize("name", ["correlate", "convolve", "correlate1d", "convolve1d"])
def test_complex_weights_match_scipy(peer, name):
    w = W + 2j * W[::-1]
    call = name, [w[0, 0] if "1d" in name else w], {"mode": "constant", "cval": 2}
    for x in X, X + 1j * X[::-1], (9 * X).astype(np.uint8):
        np.testing.assert_allclose(run(ndimage, call, x), run(peer, call, x), atol=5e-5 / x.itemsize**8, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int32, np.int64])
def test_integers_match_scipy(peer, dtype):
    x = (X * min(np.iinfo(dtype).max, 10**5)).astype(dtype)
    for options in {}, {"mode": "constant", "cval": 7}, {"mode": "constant", "cval": 2.5}:
        for call in WHOLE_CALLS:
            np.testing.assert_array_equal(run(ndimage, call, x, **options), run(peer, call, x, **options), strict=True)
        for call in SMOOTHING_CALLS + DERIVATIVE_CALLS[:4] * (x.dtype.kind == "i"):
            y, expected = run(ndimage, call, x, **options), run(peer, call, x, **options)
            assert y.dtype == dtype and abs(y - expected.astype(float)).max() <= x.ndim, call


def test_floats_are_truncated_to_an_integer_output_after_each_pass(peer):
    for call in WHOLE_CALLS:
        np.testing.assert_array_equal(run(ndimage, call, 9 * X, output="i2"), run(peer, call, 9 * X, output="i2"))


@pytest.mark.parametrize("name", ["sobel", "laplace", "gaussian_filter", "gaussian_laplace", "uniform_filter"])
def test_each_axis_takes_its_own_mode(peer, name):
    call = name, [2] * ("_" in name), {"mode": ["wrap", "constant", "mirror"], "cval": 4}
    np.testing.assert_allclose(run(ndimage, call, X), run(peer, call, X), atol=1e-13)


@pytest.mark.parametrize("name", ["generic_laplace", "generic_gradient_magnitude"])
def test_a_generic_filter_takes_any_derivative(peer, name):
    def derivative(module, x, axis, output, mode, cval, weights, *, origin):
        return module.correlate1d(x, weights, axis, output, mode, cval, origin)

    def filtered(x, w, module=ndimage):
        return getattr(module, name)(x, functools.partial(derivative, module), None, "wrap", 0, (w,), {"origin": 1})

    np.testing.assert_allclose(filtered(X, W[0, 0]), filtered(X, W[0, 0], peer), atol=1e-13)
    check_gradients(filtered, X[0, :4, :5], W[0, 0])


@each_call
def test_the_output_may_be_the_input_a_file_or_a_type(call, tmp_path):
    expected = run(ndimage, call, X)
    X.astype(">f8").tofile(tmp_path / "x")
    source = np.memmap(tmp_path / "x", ">f8", "r", shape=X.shape)
    target = np.memmap(tmp_path / "y", "f8", "w+", shape=X.shape, order="F")
    same = X.copy()
    for x, output in (source, target), (same, same):
        assert run(ndimage, call, x, output=output) is output
        np.testing.assert_array_equal(output, expected)
    for dtype in np.float32, "float16", np.dtype(">f4"):
        y = run(ndimage, call, X, output=dtype)
        assert y.dtype == dtype and y.flags.c_contiguous
        np.testing.assert_allclose(y, expected, atol=2 * np.finfo(y.dtype).eps * abs(expected).max())


@each_call
def test_an_empty_array_gives_an_empty_one(call):
    x = X[:, :0]
    y, pullback = sw.vjp(lambda x: run(ndimage, call, x), x)
    assert y.shape == run(ndimage, call, x).shape == pullback(y)[0].shape == x.shape


@each_call
def test_jit_and_a_saved_graph_of_unknown_sizes_give_the_eager_result(call, tmp_path):
    graph = sw.Graph()
    y = run(ndimage, call, graph.placeholder("x", (None, None, None), np.float64), mode="mirror")
    (dx,) = graph.gradients((y * y).sum(), ["x"])
    graph.save(tmp_path / "filter.swg")
    expected, pullback = sw.vjp(lambda x: run(ndimage, call, x, mode="mirror"), X)
    found = sw.load(tmp_path / "filter.swg").run({"x": X}, [y.name, dx.name])
    np.testing.assert_array_equal(found[y.name], expected)
    np.testing.assert_allclose(found[dx.name], pullback(2 * expected)[0], atol=1e-9)
    np.testing.assert_array_equal(sw.jit(lambda x: run(ndimage, call, x, mode="mirror"))(X), expected)


@each_call
def test_the_plain_form_for_other_devices_matches_the_kernel(call, monkeypatch):
    expected = [run(ndimage, call, x, mode="constant", cval=2) for x in (X, (99 * X).astype(np.int16))]
    monkeypatch.setattr(LinearFilter, "__call__", lambda op, *x, out: op.compute(np, *x).astype(op.dtype))
    np.testing.assert_allclose(run(ndimage, call, X, mode="constant", cval=2), expected[0], atol=1e-12)
    np.testing.assert_allclose(
        run(ndimage, call, (99 * X).astype(np.int16), mode="constant", cval=2), expected[1], atol=1
    )


@pytest.mark.parametrize("pads", [(0, 0), (3, 3), (0, 3)])
@pytest.mark.parametrize("border", reference.PAD_MODES.values())
def test_pads_may_shrink_or_grow_the_array(pads, border):
    op = Correlate((0, 1), (pads, pads), (border, border), 0.0, X.dtype)
    x, w = X[0, :5, :7], RNG.standard_normal((4, 4))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, pads, border), w.shape)
    np.testing.assert_allclose(op(x, w), (windows * w).sum((2, 3)), atol=1e-13)
    check_gradients(op, x, w)


def test_a_flat_image_has_a_gradient_magnitude_whose_gradient_is_zero():
    for magnitude in (
        lambda x: ndimage.gaussian_gradient_magnitude(x, 1),
        lambda x: ndimage.generic_gradient_magnitude(x, ndimage.sobel),
    ):
        assert not sw.grad(lambda x, f=magnitude: f(x).sum())(np.zeros((5, 6))).any()


def test_an_array_of_no_axes_is_copied_or_scaled():
    assert ndimage.gaussian_filter(np.float32(3), 2) == ndimage.uniform_filter(3) == ndimage.laplace(3.0) == 3
    assert ndimage.correlate(np.array(3), 2.5) == 7


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"output": np.empty((2, 2))}, RuntimeError, "output has shape"),
        ({"output": np.broadcast_to(0.0, X.shape)}, ValueError, "read-only"),
        ({"output": "U3"}, RuntimeError, "numeric dtype"),
        ({"axes": (0, -3)}, ValueError, "must be unique"),
        ({"axes": (3,)}, ValueError, "out of range"),
        ({"cval": 1j, "mode": "constant"}, TypeError, "cval is complex"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        ndimage.gaussian_filter(X, 1, **options)


def test_a_node_cannot_be_written_to_an_array():
    with pytest.raises(TypeError, match="output cannot be an array"):
        sw.vjp(lambda x: ndimage.sobel(x, output=np.empty_like(X)), X)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory in Linux's unit")
def test_filters_need_neither_scipy_nor_a_copy_of_the_array():
    code = """
import resource, sys
sys.modules["scipy"] = None
import numpy as np
import stridewise as sw
from stridewise import ndimage
x, y = np.ones((2000, 8000), ">u2")[:, ::-1], np.ones((2000, 8000), "u1")
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
with sw.config(threads=2):
    ndimage.gaussian_filter(x, 2, output=y), ndimage.uniform_filter(x, 51, y), ndimage.correlate(x, np.eye(5), y)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / y.nbytes)
"""
    assert float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout) < 0.5


@pytest.mark.parametrize("border", ["edge", "reflect", "symmetric", "wrap"])
def test_folding_adds_each_border_cell_to_the_cell_that_it_copies(border):
    for size, before, after in itertools.product((1, 2, 3, 6), (0, 1, 2, 7), (0, 3, 14)):
        pads = (before, after), (after, 1)
        cells = np.pad(np.arange(4 * size).reshape(size, 4), pads, border)
        x = np.random.default_rng(0).integers(100, size=cells.shape).astype(float)
        expected = np.bincount(cells.ravel(), x.ravel()).reshape(size, 4)
        np.testing.assert_array_equal(FoldBorders(pads, (border, border))(x), expected)
