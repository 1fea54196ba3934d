"""The order filters and morphology of `ndimage` give SciPy's results and errors on seeded random calls."""

import inspect

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
from numpy.testing import assert_array_equal

import stridewise as sw
from stridewise import ndimage, signal

RANKED = ["median_filter", "rank_filter", "percentile_filter"]
EXTREMES = ["minimum_filter", "maximum_filter"]
LINES = ["minimum_filter1d", "maximum_filter1d"]
GREY = [f"grey_{name}" for name in ("erosion", "dilation", "opening", "closing")]
GREY += ["white_tophat", "black_tophat", "morphological_gradient", "morphological_laplace"]
ITERATED = [f"binary_{name}" for name in ("erosion", "dilation", "opening", "closing")]
BINARY = [*ITERATED, "binary_propagation", "binary_fill_holes", "binary_hit_or_miss"]
HELPERS = ["generate_binary_structure", "iterate_structure"]
MODES = ["reflect", "mirror", "nearest", "wrap", "constant"]
X = np.random.default_rng(0).standard_normal((6, 7))


def assert_like_scipy(name, *args, **options):
    ours, theirs = (getattr(package, name)(*args, **options) for package in (ndimage, scipy.ndimage))
    if theirs.dtype == bool:
        theirs = theirs.view(np.uint8) != 0
    assert_array_equal(ours, theirs, f"{name} with {options}", strict=True)


def draw_call(rng, name):
    """The shape of an input, the shape of a window, and the options that place it."""
    ndim = rng.integers(1, 4)
    axes = rng.permutation(ndim)[: rng.integers(1, ndim + 1)].tolist() if rng.random() < 0.5 else None
    if axes and name not in (*RANKED, *EXTREMES, "grey_erosion", "binary_erosion"):
        axes.sort()  # Otherwise SciPy's dilations turn one axis's origin by another's size, and may crash.
    size = rng.integers(1, 6, len(axes or range(ndim)))
    origin = rng.integers(-((size.min() - 1) // 2), (size.min() + 1) // 2, len(size)).tolist()
    return rng.integers(5, 12, ndim), tuple(size.tolist()), {"axes": axes, "origin": origin}


def draw_footprint(rng, size):
    footprint = rng.random(size) < 0.7
    footprint.flat[rng.integers(footprint.size)] = True
    return footprint


@pytest.mark.parametrize("name", RANKED + EXTREMES + LINES + GREY + BINARY + HELPERS)
def test_signatures(name):
    ours, theirs = (inspect.signature(getattr(package, name)).parameters for package in (ndimage, scipy.ndimage))
    assert [p.replace(annotation=p.empty) for p in ours.values()] == list(theirs.values())


@pytest.mark.parametrize("name", RANKED + EXTREMES + GREY)
def test_grey_results(name):
    rng = np.random.default_rng(0)
    for _ in range(120):
        shape, size, options = draw_call(rng, name)
        dtypes = "bBhHifd" + "?" * (not name.startswith("morphological"))
        x = (rng.standard_normal(shape) * 60).astype(int).astype(rng.choice(list(dtypes)))
        x = x / x.dtype.type(7) if x.dtype.kind == "f" else x
        options |= {"mode": rng.choice(MODES), "cval": 1 if x.dtype == bool else rng.choice([0, 2.5, 100])}
        kind = rng.choice(["size", "footprint", "structure" if name in GREY else "size"])
        if kind == "structure":
            options["structure"] = rng.integers(-8, 9, size) / rng.choice([1, 3])
        if kind == "size" or (name in RANKED and x.ndim == 1):  # SciPy takes a 1-D footprint for a box.
            options["size"] = size
        elif kind == "footprint" or rng.random() < 0.5:
            options["footprint"] = draw_footprint(rng, size)
        if name in RANKED and x.ndim == 1:
            options["origin"] = options["origin"][0]
        if x.dtype == bool and kind == "structure" and "tophat" in name:
            continue  # SciPy's answer is then made of bytes that are neither 0 nor 1.
        cells = np.sum(options.get("footprint", np.prod(size)))
        first = {"rank_filter": [rng.integers(-cells, cells)], "percentile_filter": [rng.uniform(-100, 100)]}
        assert_like_scipy(name, x, *first.get(name, []), **options)


@pytest.mark.parametrize("name", LINES)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("cval", "output"), [(3, None), (2.5, np.float32), (-1, np.int16)])
def test_lines(name, mode, cval, output):
    x = np.random.default_rng(0).integers(0, 9, (9, 11), np.uint8)
    for axis, size, origin in [(0, 1, 0), (0, 4, -2), (-1, 5, 1), (1, 40, 7)]:
        assert_like_scipy(name, x, size, axis, output, mode, cval, origin)


@pytest.mark.parametrize("name", BINARY)
def test_binary_results(name):
    rng = np.random.default_rng(0)
    for _ in range(100):
        shape, size, options = draw_call(rng, name)
        x = (rng.random(shape) < rng.choice([0.1, 0.9])).astype(rng.choice(list("?Bf")))
        structure = rng.random(size) < 0.6
        if name == "binary_hit_or_miss":
            assert_like_scipy(name, x, structure, axes=options["axes"], origin1=options["origin"])
            continue
        if name != "binary_fill_holes":
            options |= {"border_value": rng.integers(2), "mask": rng.random(shape) < 0.8 if rng.integers(2) else None}
        if name in ITERATED:
            options |= {"iterations": rng.choice([1, 1, 2, 3, 20]), "brute_force": True}
        else:  # It ends only if the structure holds its centre.
            structure, options["origin"] = rng.random([3] * len(size)) < 0.6, 0
            structure.flat[structure.size // 2] = True
        assert_like_scipy(name, x, structure, **options)


@pytest.mark.parametrize("iterations", [30, 0])
@pytest.mark.parametrize("name", ["binary_erosion", "binary_dilation"])
def test_a_front_is_followed_through_a_maze(name, iterations):
    rng = np.random.default_rng(0)
    seeds, mask = rng.random((150, 170)) < 0.0005, rng.random((150, 170)) < 0.8
    x, border = (~seeds, 1) if name == "binary_erosion" else (seeds, 0)
    for structure in (None, [[1, 0, 0, 1], [0, 0, 1, 0], [0, 1, 1, 0]]):
        assert_like_scipy(name, x, structure, iterations, mask, border_value=border, brute_force=True)


def test_an_image_that_never_settles_is_refused():
    with pytest.raises(ValueError, match="never stops changing"):
        ndimage.binary_dilation([0, 1, 0, 0], [1, 0, 1], iterations=0)


def test_structures():
    for rank, connectivity in np.ndindex(4, 5):
        assert_like_scipy("generate_binary_structure", rank, connectivity)
    for shape, iterations in [((3, 3), 1), ((3, 3), 3), ((2, 5), 2), ((4,), 4)]:
        assert_like_scipy("iterate_structure", draw_footprint(np.random.default_rng(0), shape), iterations)
    assert ndimage.iterate_structure(np.ones((3, 3)), 2, -1)[1] == [-2, -2]


@pytest.mark.parametrize("name", ["median_filter", *EXTREMES, *GREY])
def test_the_output_may_be_the_input(name):
    x = X.copy()
    assert getattr(ndimage, name)(x, 3, output=x) is x
    assert_array_equal(x, getattr(scipy.ndimage, name)(X, 3))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1, 1)])
def test_arrays_with_no_cells_or_one(shape):
    for name in ("maximum_filter", "median_filter", "grey_opening"):
        assert_array_equal(getattr(ndimage, name)(np.ones(shape), 3), np.ones(shape), strict=True)
    assert_array_equal(ndimage.binary_dilation(np.ones(shape), iterations=0), np.ones(shape, bool), strict=True)


@pytest.mark.parametrize("name", ["medfilt", "medfilt2d"])
def test_the_medians_of_signal(name):
    ours, theirs = getattr(signal, name), getattr(scipy.signal, name)
    for x, size in [(X, 3), (X.astype(np.float32), (5, 1)), ((X * 50).astype(np.int16), [3, 5])]:
        assert_array_equal(ours(x, size), theirs(x, size), strict=True)
    for x, size, message in [(X, 4, "should be odd"), (X, (3, 3, 3), "each of 2 axes"), (X + 1j, 3, "not supported")]:
        with pytest.raises(ValueError, match=message):
            ours(x, size)


def test_a_huge_box_over_a_small_image():
    assert_array_equal(ndimage.maximum_filter(X, 2**31 - 1), np.full_like(X, X.max()))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("minimum_filter", {}),
        ("minimum_filter", {"footprint": np.zeros((2, 2))}),
        ("minimum_filter", {"footprint": [1, 0, 1]}),
        ("minimum_filter", {"footprint": np.eye(3), "mode": ["wrap", "wrap"]}),
        ("minimum_filter", {"size": 3, "origin": 2}),
        ("minimum_filter", {"size": (3, 3, 3)}),
        ("maximum_filter1d", {"size": 0}),
        ("maximum_filter1d", {"size": 3, "axis": 2}),
        ("median_filter", {}),
        ("median_filter", {"size": 0}),
        ("median_filter", {"size": 3, "mode": "edge"}),
        ("median_filter", {"size": 3, "output": np.zeros(3)}),
        ("rank_filter", {"rank": 9, "size": 3}),
        ("rank_filter", {"rank": 1.0, "size": 3}),
        ("percentile_filter", {"percentile": 101, "size": 3}),
        ("grey_dilation", {}),
        ("grey_erosion", {"structure": np.ones(3)}),
        ("binary_erosion", {"iterations": 1.5}),
        ("binary_erosion", {"mask": np.ones(3)}),
        ("binary_erosion", {"structure": np.ones((0, 3))}),
        ("binary_erosion", {"origin": 2}),
    ],
)
def test_errors_have_scipys_class_and_name_the_function(name, arguments):
    with pytest.raises((ValueError, RuntimeError, TypeError, IndexError)) as theirs:
        getattr(scipy.ndimage, name)(X, **arguments)
    with pytest.raises(theirs.type, match=name):
        getattr(ndimage, name)(X, **arguments)


@pytest.mark.parametrize("name", ["median_filter", *EXTREMES, *GREY, *BINARY])
def test_under_jit_and_in_a_saved_graph_of_unknown_size(name, tmp_path):
    def function(x, package=ndimage):
        return getattr(package, name)(x > 0) if name in BINARY else getattr(package, name)(x, footprint=np.tri(3))

    graph = sw.Graph()
    graph.outputs = [function(graph.placeholder("x", (None, None), np.float64))]
    graph.save(tmp_path / "graph")
    (loaded,) = sw.load(tmp_path / "graph").run({"x": X}).values()
    assert_array_equal(loaded, function(X, scipy.ndimage))
    assert_array_equal(sw.jit(function)(X), function(X, scipy.ndimage))
