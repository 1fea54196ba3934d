"""The composed functions against NumPy's and SciPy's own, and how nodes meet other types of array."""

import math
import operator
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import stridewise as sw
from stridewise.core.overrides import NUMPY_FUNCTIONS, SCIPY_UFUNCS
from stridewise.testing import check_gradients

pytestmark = pytest.mark.filterwarnings("error")

RNG, NAN, INF = np.random.default_rng(0), np.nan, np.inf
V, W, M, N, T = (RNG.standard_normal(shape) for shape in (7, 4, (3, 5), (3, 5), (3, 4, 3)))
RISING, KNOTS = np.cumsum(RNG.uniform(0.3, 1, 7)) - 2.5, np.array([-1, -0.2, 0.5, 1.1])
HOLES = np.array([[0, NAN, 0, 0, NAN], [0, 0, 0, 0, 0], [NAN, 0, NAN, NAN, NAN]])
SPECIAL, MASK = np.array([NAN, INF, -INF, 0, -1.5, 2]), np.array([True, False, True, True, False])
BYTES, Z = np.uint8([[200, 3, 90, 255, 0], [7, 7, 1, 130, 2]]), V + 1j * V[::-1] ** 2
METHODS = (
    "linear lower higher nearest midpoint inverted_cdf averaged_inverted_cdf closest_observation "
    "interpolated_inverted_cdf hazen weibull median_unbiased normal_unbiased"
)
NAN_REDUCTIONS = "sum prod mean var std max min median cumsum cumprod"
MODES = "full", "same", "valid"

# A function and its arrays. These also take unknown sizes.
SMOOTH = {
    "gradient": (lambda x: np.gradient(x, 0.5), T),
    "gradient by spacings": (lambda x, t, h: np.gradient(x, t, h, axis=(1, 0), edge_order=2), T, KNOTS, np.array(0.3)),
    "gradient by plain coordinates": (lambda x: np.gradient(x, RISING), V),
    "diff": (lambda x, a: np.diff(x, 2, 0, prepend=a, append=1.5), M, N),
    "diff of a plain array": (lambda a: np.diff(V, prepend=a), np.array(0.5)),
    "trapezoid": (lambda y, x: (np.trapezoid(y, x, axis=1), np.trapezoid(y, dx=0.1), np.trapezoid(y, y**2)), T, W),
    "interp": (lambda x, xp, fp: np.interp(x, xp, fp), M, KNOTS, W),
    "interp with ends": (lambda x, a: np.interp(x, KNOTS, W, a, 7), M, np.array(0.5)),
    "interp of values": (lambda fp: np.interp(M, KNOTS, fp), W),
    "interp in a circle": (lambda x, xp, fp: np.interp(3 * x, xp, fp, period=1.7), V, KNOTS, W),
    "polyval": (lambda x, a: (np.polyval([a, 2, a * a], x), np.polyval(np.poly1d(W), x)), M, np.array(0.5)),
    "sinc": (np.sinc, np.array([0, 1e-9, -0.01, 0.15, 0.17, 1, -7.3])),
    "convolve": (lambda x: [f(x, W, mode) for f in (np.convolve, np.correlate) for mode in MODES], V),
    "convolve the shorter": (lambda x: [f(x, V, mode) for f in (np.convolve, np.correlate) for mode in MODES], W),
    "median": (lambda x: (np.median(x), np.median(x, 1), np.median(x, (2, 0), keepdims=True)), T),
    "percentile": (lambda x, q: np.percentile(x, 100 * q, axis=1), M, np.array([0.1, 0.6])),
    "cov": (lambda x, y: (np.cov(x, y), np.cov(x, rowvar=False, bias=True), np.cov(x[0], ddof=2)), M, N),
    "weighted cov": (lambda x, w: np.cov(x, fweights=[1, 2, 1, 3, 0], aweights=w), M, abs(N[0])),
    "corrcoef": (lambda x: np.corrcoef(x)[0, 1:], M),
    "bincount": (lambda w: np.bincount([3, 0, 3, 1], w, minlength=6), W),
    **{
        f.__name__: (lambda x, f=f: (f(x + HOLES), f(x + HOLES, axis=0)), M)
        for f in (getattr(np, f"nan{name}") for name in NAN_REDUCTIONS.split())
    },
    "nanpercentile": (lambda x: np.nanpercentile(x + HOLES, [10, 70], axis=1, keepdims=True), M),
    "nan_to_num": (lambda x: np.nan_to_num(x + HOLES, nan=2), M),
    "fmax": (lambda x, y: (np.fmax(x + HOLES, y), np.fmin(y, x + HOLES), np.fmax(x + HOLES, 0.1)), M, N),
    "where": (lambda x: [f(x, 1, where=MASK) for f in (np.sum, np.prod, np.mean, np.var, np.std)], M),
    "where with ddof": (lambda x: x.var(ddof=1, where=x > -1, keepdims=True), M),
    "initial": (lambda x: [f(x, 0, where=MASK, initial=0.2) for f in (np.sum, np.prod, np.max, np.min)], M),
    "append": (lambda x, y: (np.append(x, y, 0), np.append(x, [y[0, 0], 1])), M, N),
    "stacks": (lambda x, y: (np.column_stack([x[:, 0], y]), np.dstack([x, y]), np.dstack([x[0], y[0]])), M, N),
    "block": (lambda x, y: (np.block([[x, y], [y[0], x[1]]]), np.block([[[x]], [[y]]]), np.block([1, x[0]])), M, N),
    "meshgrid": (lambda x, y: (*np.meshgrid(x, y, KNOTS), *np.meshgrid(x, y, indexing="ij", sparse=True)), V, W),
    "linspace": (lambda a, b: (np.linspace(a, b[0], 4, axis=1), *np.linspace(0, a, 3, False, True)), V, W),
    "turns": (lambda x: (np.flipud(x), np.fliplr(x), *(np.rot90(x, k, (2, 1)) for k in range(-1, 3))), T),
    "windows": (lambda x: (sliding_window_view(x, (2, 3)), sliding_window_view(x, (2, 3), (1, 1))), M),
    "select": (lambda x, y: np.select([x > 0.5, x > -0.5], [y, 2], x * x), M, N),
    "reduce": (lambda x: (np.add.reduce(x), np.maximum.reduce(x, None), np.logaddexp.reduce(x, 1, keepdims=True)), M),
    "outer": (lambda x, y: (np.subtract.outer(x, y), np.multiply.outer([1, 2], y), np.add.accumulate(x, 1)), M, W),
    "special": (lambda x: [f(x) for f in (special.erf, special.erfc, special.expit, special.ndtr)], M),
    "xlogy": (
        lambda x, y: (special.xlogy(x, y * y), special.xlogy(np.float32(0), y * y), special.xlogy(x, np.float32(2))),
        M,
        N,
    ),
}
OF_KNOWN_SIZES = {
    "polyval by coefficients": (np.polyval, W, M),
    "convolve two": (lambda x, w: (np.convolve(x, w), np.correlate(x, w), np.correlate(w, x, "same")), V, W),
    "accumulate": (lambda x: [f.accumulate(x, 1) for f in (np.maximum, np.logaddexp, np.subtract)], M),
    "any reduce": (lambda x: (np.hypot.reduce(x, None), np.subtract.reduce(x, 1), np.hypot.reduce(x[:0])), M),
}
# Other types, ties and numbers that are not finite.
VALUES = {
    "calculus of bytes": (lambda x: (*np.gradient(x), np.trapezoid(x), np.diff(x, append=x), np.sinc(x)), BYTES),
    "convolve integers": (lambda x: (np.convolve(x[0], x[1]), np.correlate(x[0] > 5, x[1, :2] > 5, "full")), BYTES),
    "convolve large integers": (lambda x: np.convolve(x, x), np.array([2**31 - 1, 3, -(2**30) - 7])),
    "complex calculus": (lambda z: (np.correlate(z, z[:3]), np.gradient(z), np.interp(W, RISING, z), np.sinc(z)), Z),
    "complex statistics": (lambda z: (np.cov(z, z * z), np.nanmean(z), np.var(z, where=V > 0), np.nan_to_num(z)), Z),
    "interp at the edges": (lambda x: np.interp(x, [-1.5, 0, 0, 2, 2], [1, 2, 3, INF, 5]), SPECIAL),
    "interp beside inf": (lambda x: np.interp(x, [0, 1, 2], [1, INF, 3]), np.array([0, 0.5, 1, 2])),
    "interp of one knot": (lambda x: np.interp(x, [0], [4]), SPECIAL[1:]),
    "searchsorted": (lambda x: [np.searchsorted(np.sort(x), x, side) for side in ("left", "right")], SPECIAL),
    "searchsorted with ties": (lambda x: np.searchsorted(x[1], x, "right", np.argsort(x[1])), BYTES),
    **{
        method: (lambda x, method=method: np.quantile(x, np.arange(17) / 16, 1, method=method), T)
        for method in METHODS.split()
    },
    "quantiles of bytes": (lambda x: (np.median(x, 0), np.percentile(x, 30, method="lower")), BYTES),
    "median of specials": (lambda x: (np.median(x), np.median(x[1:]), np.median(x[1::4]), np.nanmedian(x)), SPECIAL),
    "bincount of nodes": (lambda x: (np.bincount(x[1]), np.bincount(x[1], x[0]), np.bincount(x[0, :0])), BYTES),
    "all NaN": (lambda x: [f(x, 1) for f in (np.nanmax, np.nanmean, np.nanmedian, np.nanstd, np.nansum)], HOLES[:, 4:]),
    "nanargmax": (lambda x: (np.nanargmax(x), np.nanargmin(x, 1, keepdims=True)), M + HOLES),
    "nan reductions of bytes": (lambda x: (np.nanmax(x), np.nanmean(x), np.nansum(x), np.nan_to_num(x)), BYTES),
    "nan_to_num of specials": (lambda x: (np.nan_to_num(x), np.nan_to_num(x, posinf=1, neginf=-2)), SPECIAL),
    "fmax of specials": (lambda x: np.fmax.outer(x, x), SPECIAL),
    "masks": (lambda x: (x.any(1, where=MASK), x.all(1, where=MASK), x.max(where=x < 99, initial=3)), BYTES),
    "a mask over NaN": (lambda x: (x.sum(where=np.isfinite(x)), x.std(where=np.isfinite(x))), SPECIAL),
    "isclose": (lambda x: (np.isclose(x, x[:, None] * 1.000001), np.isclose(x, NAN, equal_nan=True)), SPECIAL),
    "allclose": (lambda x: (np.allclose(x, x + 1, atol=1), np.allclose(x, x), np.isclose(x, 3, atol=4)), BYTES),
    "linspace of few": (lambda a: [np.linspace(a, 3, n, dtype=t) for n in (0, 1, 5) for t in (None, int)], V),
    "methods of bytes": (lambda x: (np.bitwise_or.reduce(x), np.logical_xor.accumulate(x), np.add.reduce(x)), BYTES),
    "xlogy of specials": (lambda x: special.xlogy(x, x[:, None]), SPECIAL),
}


def listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def assert_as_numpy(function, arrays, unknown=False):
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        expected = listed(function(*arrays))
    graph = sw.Graph()
    feeds = {f"x{i}": array for i, array in enumerate(arrays)}
    nodes = [graph.placeholder(name, [None] * x.ndim if unknown else x.shape, x.dtype) for name, x in feeds.items()]
    for node, wanted in zip(listed(function(*nodes)), map(np.asarray, expected), strict=True):
        found = node.eval(feeds)
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        if found.dtype.kind in "biu":
            assert_array_equal(found, wanted)
        else:
            tolerance = 100 * np.finfo(np.result_type(*arrays, np.float32) if arrays[0].dtype == "f" else float).eps
            assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", [*SMOOTH, *OF_KNOWN_SIZES])
def test_values_types_and_gradients(name):
    function, *arrays = (SMOOTH | OF_KNOWN_SIZES)[name]
    assert_as_numpy(function, arrays, unknown=name in SMOOTH)
    assert_as_numpy(function, [array.astype(np.float32) for array in arrays])

    def joined(*inputs):
        return np.concatenate([np.ravel(result) for result in listed(function(*inputs))])

    assert_allclose(sw.vjp(joined, *arrays)[0], joined(*arrays), atol=1e-13)
    check_gradients(joined, *arrays, samples=4)


@pytest.mark.parametrize("name", VALUES)
def test_other_types_and_special_values(name):
    if name == "closest_observation" and np.__version__ == "2.0.0":
        pytest.skip("NumPy breaks this method's ties the wrong way until 2.0.1")
    function, *arrays = VALUES[name]
    assert_as_numpy(function, arrays)


@pytest.mark.parametrize("name", ["interp", "median", "convolve", "nanstd", "windows", "cov"])
def test_they_work_under_vmap_and_jit(name):
    function, first, *others = SMOOTH[name]
    batch = np.stack([first, first[::-1] * 2])
    found = sw.jit(sw.vmap(lambda x: listed(function(x, *others))))(batch)
    for position, x in enumerate(batch):
        for results, wanted in zip(found, listed(function(x, *others)), strict=True):
            assert_allclose(results[position], wanted, atol=1e-13)


@pytest.mark.parametrize(("dtype", "end"), [(np.float32, 9), (np.float64, 26)])
def test_erfc_keeps_its_digits_far_into_the_tail(dtype, end):
    x = np.append(np.linspace(-7, end, 3001), [NAN, INF, -INF, 40]).astype(dtype)
    expected = [math.erfc(value) for value in x.tolist()]
    assert_allclose(sw.jit(special.erfc)(x), expected, rtol=8 * np.finfo(dtype).eps)


def test_derivatives_where_the_plain_formula_has_none():
    for x in 0.0, 1e-9:
        assert sw.grad(sw.grad(np.sinc))(x) == pytest.approx(-(np.pi**2) / 3, rel=1e-14)
    assert sw.grad(special.xlogy, argnums=(0, 1))(0.0, 0.0) == (0, 0)
    assert_array_equal(sw.grad(lambda x: np.nanmean(x, 1)[1])(np.array([[NAN, NAN], [NAN, 3]])), [[0, 0], [0, 1]])


@pytest.mark.parametrize(
    "view", [np.flipud, np.fliplr, np.rot90, lambda x: sliding_window_view(x=x, window_shape=(2, 2))]
)
def test_a_view_does_not_miss_a_change_in_place(view):
    def function(x):
        y = x * 1
        seen = view(y)
        y *= 2
        return seen.sum()

    try:
        value = sw.vjp(function, M)[0]
    except TypeError as error:
        assert "share its memory" in str(error)
    else:
        assert value == pytest.approx(function(M))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: np.gradient(x[:2], edge_order=2), ValueError, "needs 3 elements"),
        (lambda x: np.gradient(x, KNOTS), ValueError, r"coordinates has shape \(4,\)"),
        (lambda x: np.gradient(x, 1, 2), TypeError, "2 spacings for 1 axes"),
        (lambda x: np.interp(x, KNOTS, V), ValueError, "fp has shape"),
        (lambda x: np.interp(x, [], []), ValueError, "xp is empty"),
        (lambda x: np.convolve(x, x, "circular"), ValueError, "mode must be one of"),
        (lambda x: np.convolve(x, M), ValueError, "v must have one axis"),
        (lambda x: np.percentile(x, 101), ValueError, "q must be from 0 to 100"),
        (lambda x: np.quantile(V, x), ValueError, "q must be from 0 to 1|out of range"),
        (lambda x: np.median(x * 1j), TypeError, "real numbers"),
        (lambda x: np.nanargmax(x * NAN), ValueError, "All-NaN|out of range"),
        (lambda x: np.bincount([0, -1], x[:2]), ValueError, "x must not be negative"),
        (lambda x: np.bincount(x), TypeError, "must hold integers"),
        (lambda x: np.cov(x, aweights=-abs(V)), ValueError, "must not be negative"),
        (lambda x: x.max(where=x > 0), ValueError, "needs an initial value"),
        (lambda x: x.sum(where=x), TypeError, "where must hold bools"),
        (lambda x: x.sum(where=np.ones((2, 7), bool)), ValueError, "cannot be broadcast"),
        (lambda x: np.nan_to_num(x, copy=False), TypeError, "copy=False"),
        (lambda x: np.block([x, [x]]), ValueError, "equally deep"),
        (lambda x: sliding_window_view(x, 8), ValueError, "does not fit"),
        (lambda x: np.select([x], [x]), TypeError, "must be bools"),
        (lambda x: np.subtract.reduce(x[:0]), ValueError, "no elements"),
        (lambda x: np.add.reduceat(x, [0]), TypeError, "numpy.add.reduceat is not supported"),
        (special.gammaln, TypeError, "scipy.special.gammaln is not supported"),
    ],
)
def test_bad_calls_are_refused_under_grad_and_jit(function, error, message):
    for transform in sw.grad, sw.jit:
        with pytest.raises(error, match=message):
            transform(lambda x: np.sum(function(x) * x[0]))(V)


class Foreign:
    """An array type of another library, which takes over any call that it is offered."""

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return "foreign"

    def __array_function__(self, function, types, args, kwargs):
        return "foreign"


class Column:
    """Like pandas's Series, it wraps the results of ufuncs, and otherwise just converts to an array."""

    def __array__(self, dtype=None, copy=None):
        return V

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return NotImplemented


def test_another_array_type_gets_its_turn():
    x = sw.Graph().constant("x", V)
    assert x + Foreign() == np.add(x, 1, out=Foreign()) == np.multiply.outer(x, Foreign()) == "foreign"
    assert np.concatenate([x, Foreign()]) == np.lexsort((x, Foreign())) == "foreign"
    assert_array_equal((x * Column()).eval(), V * V)
    assert_array_equal(np.append(x, V.view(np.recarray)).eval(), np.append(V, V))


def test_asarray_says_first_why_it_fails_and_what_to_do():
    with pytest.raises(TypeError, match=r"^a node cannot become a plain array, since its gradient would be lost; drop"):
        sw.grad(lambda x: np.asarray(x).sum())(V)
    for transform in sw.jit, sw.vmap:
        with pytest.raises(TypeError, match="cannot become a plain array"):
            transform(np.asarray)(V)


def test_scipy_is_not_imported_for_its_ufuncs():
    code = "import sys, numpy, stridewise as sw; sw.grad(numpy.sinc)(1.0); assert 'scipy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_table_in_the_docs_lists_exactly_the_functions_that_work():
    page = (Path(__file__).parent.parent / "docs" / "general-ops.md").read_text(encoding="utf-8")
    table = page.partition("| Family | Functions |")[2].partition("\n\n")[0]
    names = set(re.findall(r"`([a-z][\w.]*)`", table))
    from_scipy = {name for name in names if name.startswith("scipy.special.")}
    assert from_scipy == {f"scipy.special.{name}" for name in SCIPY_UFUNCS}
    names -= from_scipy | ({"unstack"} - set(dir(np)))
    documented = {operator.attrgetter(name)(np): name for name in names}
    assert [name for function, name in documented.items() if function not in NUMPY_FUNCTIONS] == []
    working = set(NUMPY_FUNCTIONS) - {operator.getitem, operator.setitem}
    assert sorted(function.__name__ for function in working - set(documented)) == []


def test_a_dask_array_is_converted_since_it_would_decline_a_node():
    lazy, x = pytest.importorskip("dask.array").from_array(V), sw.Graph().constant("x", V)
    assert_array_equal((x + lazy).eval(), 2 * V)
    assert_array_equal(np.concatenate([x, lazy]).eval(), np.concatenate([V, V]))
