"""`signal`'s convolutions and resampling as users call them, beside SciPy's where that is installed."""

import inspect
import itertools

import numpy as np
import pytest

import stridewise as sw
from stridewise import ndimage, signal
from stridewise.ops.filters.polyphase import Polyphase
from stridewise.signal._lowpass import _WINDOWS
from stridewise.testing import check_gradients

from harness import any_layout

MODES = ["full", "same", "valid"]
EXTENSIONS = ["constant", "edge", "reflect", "symmetric", "wrap", "antireflect", "antisymmetric", "line", "smooth"]
PAIRS = [("f8", "f8"), ("f4", "f4"), ("c16", "c16"), ("c8", "f4"), ("f8", "c16"), ("i2", "f4"), ("i8", "i8")]
# Either may be the larger. Some are summed, and some are transformed.
SHAPES = [
    ((50,), (4,)),
    ((5,), (12,)),
    ((3000,), (700,)),
    ((9, 8), (2, 3)),
    ((30, 20), (64, 70)),
    ((7, 6, 9), (4, 5, 6)),
]


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("scipy.signal")


def draw(shape, dtype, seed=0):
    rng = np.random.default_rng([seed, *shape])
    values = 9 * rng.standard_normal(shape) + (9j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else 0)
    return values.astype(dtype)


def assert_same(peer, name, *arguments, **options):
    y, expected = (getattr(module, name)(*arguments, **options) for module in (signal, peer))
    is_single = any(getattr(array, "dtype", None) in ("f4", "c8") for array in arguments)
    tolerance = 0 if y.dtype.kind in "biu" else (1e-5 if is_single else 1e-12) * abs(expected).max()
    message = f"{name} of {[getattr(array, 'shape', array) for array in arguments]} with {options}"
    np.testing.assert_allclose(y, expected, rtol=0, atol=tolerance, strict=True, err_msg=message)


def test_the_signatures_are_scipys(peer):
    def described(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    for name in signal.__all__:
        assert described(getattr(signal, name)) == described(getattr(peer, name)), name


@pytest.mark.parametrize("name", ["convolve", "correlate", "fftconvolve", "oaconvolve"])
def test_convolutions_match_scipy(peer, name):
    for shapes, types, mode in itertools.product(SHAPES, PAIRS, MODES):
        assert_same(peer, name, *map(draw, shapes, types), mode)


@pytest.mark.parametrize("name", ["convolve2d", "correlate2d"])
@pytest.mark.parametrize("boundary", [("fill", 0), ("fill", 3), ("wrap",), ("symm",)], ids=str)
def test_convolutions_of_matrices_match_scipy(peer, name, boundary):
    for shapes, types, mode in itertools.product([((9, 40), (4, 3)), ((4, 5), (7, 12))], PAIRS, MODES):
        assert_same(peer, name, *map(draw, shapes, types), mode, *boundary)


@pytest.mark.parametrize("types", PAIRS[:4], ids=str)
def test_other_axes_broadcast_as_batches_and_banks_of_filters(peer, types):
    for shapes, mode in itertools.product([((3, 400, 2, 1), (1, 90, 2, 5)), ((1, 7, 3), (4, 30, 3))], MODES):
        assert_same(peer, "fftconvolve", *map(draw, shapes, types), mode, axes=1)


@pytest.mark.parametrize("method", ["auto", "direct", "fft"])
@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int32, np.int64, np.uint64])
def test_integers_are_exact_and_wrap_round(method, dtype):
    rng, most = np.random.default_rng(1), 1 if dtype == np.bool_ else np.iinfo(dtype).max
    x, w = (rng.integers(0, most, size, dtype, endpoint=True) for size in (900, 300))
    np.testing.assert_array_equal(signal.convolve(x, w, method=method), np.convolve(x, w), strict=True)


def test_direct_summation_keeps_a_dark_sky_exact():
    x = np.zeros(5000)
    x[10] = 1e9
    assert not signal.convolve(x, np.ones(900), method="direct")[910:].any()


def test_a_nan_stays_within_its_windows():
    x, w = draw((200, 300), "f4"), draw((41, 41), "f4")
    x[100, 100] = np.nan
    assert np.isnan(signal.fftconvolve(x, w)).sum() == w.size


@pytest.mark.parametrize("rates", [(1, 1), (3, 1), (1, 4), (6, 4), (160, 147), (2, 51)], ids=str)
def test_resampling_matches_scipy(peer, rates):
    for (shape, axis), types in itertools.product([((2000,), 0), ((70, 3), 0), ((5, 33, 70), 1)], PAIRS):
        x, h = draw(shape, types[0]), draw((37,), types[1])
        assert_same(peer, "upfirdn", h, x, *rates, axis)
        assert_same(peer, "resample_poly", x, *rates, axis)


@pytest.mark.parametrize("mode", [*EXTENSIONS, "maximum", "mean", "median", "minimum"])
def test_each_way_to_extend_a_signal_matches_scipy(peer, mode):
    x = draw((25, 2), "f8")
    assert_same(peer, "resample_poly", x, 3, 2, padtype=mode, cval=4 if mode == "constant" else None)
    if mode in EXTENSIONS:
        assert_same(peer, "upfirdn", draw((21,), "f8"), x, 2, 3, 0, mode, 4)


def test_each_window_matches_scipy(peer):
    parameters = {"gaussian": [9], "general_gaussian": [1.5, 9]}
    parameters |= {"general_hamming": [0.6], "kaiser": [8], "tukey": [0.3]}
    names = [name for name in _WINDOWS if name != "general_cosine"]  # SciPy 1.17 fails on that one.
    for window in [*((name, *parameters.get(name, [])) for name in names), "tukey", 7.0, draw((12,), "f8")]:
        assert_same(peer, "resample_poly", draw((40,), "f8"), 2, 3, window=window)


def test_the_polyphase_kernel_matches_its_plain_form_on_any_threads():
    rng = np.random.default_rng(2)
    for _ in range(150):
        shape = (int(rng.integers(1, 4)), int(rng.choice([1, 5, 90, 3000])), int(rng.choice([1, 1, 2, 19])))
        x, h = (rng.integers(-4, 5, size).astype("fd"[shape[0] % 2]) for size in (shape, rng.choice([1, 8, 61, 700])))
        up, down, offset = (int(number) for number in (*rng.integers(1, 12, 2), rng.integers(-30, 90)))
        op = Polyphase(1, up, down, offset, int(rng.integers(1, shape[1] * up // down + 40)))
        with sw.config(threads=int(rng.integers(1, 6))):
            np.testing.assert_array_equal(op(any_layout(x, rng), h), op.compute(np, x, h), f"{op}, {shape}, {h.size}")


TRACED = {
    "convolve": lambda x, w: signal.convolve(x, w, "same"),
    "correlate": lambda x, w: signal.correlate(w, x),
    "fftconvolve": lambda x, w: signal.fftconvolve(x[:, None], w[None], "valid", axes=2),
    "convolve2d": lambda x, w: signal.convolve2d(x, w, "full", "symm"),
    "correlate2d": lambda x, w: signal.correlate2d(x, w, "same", fillvalue=2),
    "upfirdn": lambda x, w: signal.upfirdn(w[0], x, 3, 2, mode="reflect"),
    "resample_poly": lambda x, w: signal.resample_poly(x, 2, 3, 1, w[1], "mean"),
}


@pytest.mark.parametrize("name", TRACED)
def test_gradients_jit_and_a_saved_graph_of_unknown_sizes(name, tmp_path):
    function, x, w = TRACED[name], draw((4, 9), "f8"), draw((3, 4), "f8")
    check_gradients(function, x, w, order=2)
    np.testing.assert_allclose(sw.jit(function)(x, w), function(x, w), atol=1e-10)
    graph = sw.Graph()
    function(graph.placeholder("x", (None, None), x.dtype), w).named("y")
    graph.save(tmp_path / "signal.swg")
    np.testing.assert_allclose(sw.load(tmp_path / "signal.swg").run({"x": x})["y"], function(x, w), atol=1e-10)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: signal.convolve(x, x[0]), ValueError, "same dimensionality"),
        (lambda x: signal.convolve(x, x, "middle"), ValueError, "acceptable mode flags"),
        (lambda x: signal.convolve(x, x, method="fast"), ValueError, "acceptable method flags"),
        (lambda x: signal.correlate(x, x[:0]), ValueError, "cannot be empty"),
        (lambda x: signal.fftconvolve(x, x.T, "valid"), ValueError, "at least as large"),
        (lambda x: signal.fftconvolve(x, x.T, axes=0), ValueError, "incompatible shapes"),
        (lambda x: signal.convolve2d(x, x, boundary="mirror"), ValueError, "boundary must be one of"),
        (lambda x: signal.upfirdn(x, x), ValueError, "must be 1-D"),
        (lambda x: signal.resample_poly(x, 0, 2), ValueError, "up must be an integer"),
        (lambda x: signal.resample_poly(x, 2**30, 3), ValueError, "lowest terms"),
        (lambda x: signal.resample_poly(x, 2, 3, window="kaiser"), ValueError, "cannot take the parameters"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((3, 4)))


@pytest.mark.parametrize(
    "function",
    [
        lambda z, w: signal.fftconvolve(z, np.tile(w, (4, 3)), "same"),
        lambda z, w: signal.correlate2d(z.real, w, boundary="symm") + signal.correlate(z, w.imag),
        lambda z, w: signal.upfirdn(w[0], z, 2, 3, mode="line"),
        lambda z, w: ndimage.correlate(z, w, mode="constant", cval=1 + 2j) + ndimage.convolve1d(z.real, w[0]),
        lambda z, w: ndimage.gaussian_laplace(z, abs(w[0, 0]), radius=3) + ndimage.shift(z, 0.3),
    ],
)
def test_complex_nodes_give_the_values_of_arrays_and_have_gradients(function):
    rng = np.random.default_rng(0)
    z, w = (rng.standard_normal(shape) + 1j * rng.standard_normal(shape) for shape in ((9, 11), (2, 3)))
    np.testing.assert_allclose(sw.jit(function)(z, w), function(z, w), atol=1e-12)
    check_gradients(function, z, w, samples=3)
