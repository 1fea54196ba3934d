"""On Dask arrays, filters and networks give what they give on the whole array, whatever the chunks."""

import inspect
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise import ndimage, signal
from stridewise.core.settings import current_settings

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

RNG = np.random.default_rng(0)
IMAGE = RNG.standard_normal((37, 45))
MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def all_is_large():
    """Nothing can then pass by reading the whole array."""
    with dask.config.set({"array.chunk-size": "1B"}):
        yield


def in_random_chunks(array, rng, most=6):
    cuts = [np.unique([0, size, *rng.integers(size + 1, size=most)]) for size in array.shape]
    return da.from_array(array, tuple(tuple(np.diff(cut).tolist()) for cut in cuts))


def assert_same(lazy, expected, tolerance=1e-10):
    assert isinstance(lazy, da.Array) and (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    assert_allclose(lazy.compute().astype(complex), expected.astype(complex), tolerance, tolerance)


ARGUMENTS = {
    "weights": np.array([[1.0, 2, 0, -1], [3, -2, 1, 1]]),
    "sigma": 1.2,
    "size": 4,
    "rank": 2,
    "percentile": 30,
    "derivative": ndimage.sobel,
    "derivative2": ndimage.prewitt,
    "origin": -1,
}
FILTERS = [name for name in ndimage.__all__ if hasattr(getattr(ndimage, name), "__wrapped__")]


def test_every_filter_is_lazy():
    others = "affine_transform map_coordinates rotate shift zoom spline_filter spline_filter1d"
    assert set(ndimage.__all__) - set(FILTERS) == {*others.split(), "generate_binary_structure", "iterate_structure"}


@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_keeps_the_chunks_and_has_no_seams(name):
    function, rng = getattr(ndimage, name), np.random.default_rng(FILTERS.index(name))
    parameters = inspect.signature(function).parameters
    options = {key: value for key, value in ARGUMENTS.items() if key in parameters}
    options |= {"weights": ARGUMENTS["weights"][0]} if "weights" in options and name.endswith("1d") else {}
    is_global = name in ("binary_propagation", "binary_fill_holes")
    for image in (IMAGE, (IMAGE * 4).astype(np.int16)):
        image = image > -0.5 if name.startswith("binary") else image
        options |= {"mode": rng.choice(MODES).item()} if "mode" in parameters else {}
        with dask.config.set({} if is_global else {"array.chunk-size": "1B"}):
            result = function(lazy := in_random_chunks(image, rng, 3), **options)
        assert is_global or result.chunks == lazy.chunks
        assert_same(result, function(image, **options))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [(2, 7), (40, 3), (90, 100)])
def test_a_window_may_be_longer_than_the_chunks_and_the_array(mode, size, all_is_large):
    lazy = da.from_array(IMAGE, (9, 11))
    for function in (ndimage.uniform_filter, ndimage.maximum_filter):
        options = {"mode": mode, "cval": 2, "origin": (-1, 1)}
        assert_same(function(lazy, size, **options), function(IMAGE, size, **options))


def test_a_mask_is_read_in_blocks_too(all_is_large):
    seeds, mask = IMAGE > 1.5, IMAGE > -0.5
    result = ndimage.binary_dilation(da.from_array(seeds, 7), iterations=3, mask=da.from_array(mask, 12))
    assert_same(result, ndimage.binary_dilation(seeds, iterations=3, mask=mask))


def test_nothing_is_computed_until_it_is_asked_for():
    def fail(block):
        raise AssertionError

    lazy = da.from_array(IMAGE, 10).map_blocks(fail, meta=IMAGE[:0, :0])
    assert ndimage.gaussian_filter(input=lazy, sigma=2, output=np.float32).dtype == np.float32
    assert sw.dask.apply(lambda x: x - x.mean(), lazy).shape == IMAGE.shape


def test_the_other_ops_still_give_numpy_arrays():
    lazy = da.from_array(IMAGE[None, None], 10)
    assert type(sw.max_pool(lazy, 2)) is type(ndimage.zoom(lazy[0, 0], 2)) is np.ndarray


def random_step(rng):
    """A function of an array of shape (1, 2, n)."""
    kernel, stride, dilation = (int(rng.integers(1, most)) for most in (6, 4, 3))
    w, pair = rng.standard_normal((2, 2, kernel)) / 2, tuple(rng.integers(kernel, size=2).tolist())
    padding = [(pair,), "same", "same_lower", "valid"][rng.integers(4)]
    border = rng.choice(["constant", "reflect", "symmetric", "edge", "wrap"]).item()
    steps = [
        lambda x: sw.conv(x, w, stride=stride, dilation=dilation, padding=padding),
        lambda x: sw.conv(x, w, padding=(pair,), padding_mode=border.replace("constant", "zeros")),
        lambda x: sw.conv_transpose(x, w, stride=stride, padding=(pair,)),
        lambda x: sw.max_pool(x, kernel, stride=stride, padding=kernel // 2, ceil_mode=dilation == 2),
        lambda x: sw.avg_pool(x, kernel, stride=stride, padding=padding),
        lambda x: sw.upsample(x, stride, mode=["nearest", "linear"][dilation - 1]),
        lambda x: np.pad(x, ((0, 0), (0, 0), pair), border),
        lambda x: x[..., pair[0] :: stride] if dilation == 1 else x[..., -1 - pair[0] :: -stride],
        lambda x: np.tanh(x[..., 1:]) * x[..., :-1],
        lambda x: x + ndimage.median_filter(x, (1, 1, kernel), mode=MODES[pair[0]]),
        lambda x: sw.softmax(x, 1) + np.sin(np.arange(x.shape[2])),
        lambda x: signal.upfirdn(w[0, 0], x, stride, dilation),
        lambda x: np.concatenate([x, -x], 1).reshape(1, 2, 2, -1).transpose(0, 1, 3, 2).reshape(1, 2, -1),
        lambda x: (x - x.mean(2, keepdims=True)) / np.abs(x).max(),
    ]
    return steps[rng.integers(len(steps))]


@pytest.mark.parametrize("seed", range(60))
def test_random_chains_of_ops_have_no_seams(seed, all_is_large):
    rng = np.random.default_rng(seed)
    steps, x = [random_step(rng) for _ in range(3)], rng.standard_normal((1, 2, int(rng.integers(300, 400))))

    def f(x):
        for step in steps:
            x = step(x)
        return x

    assert_same(sw.dask.apply(f, in_random_chunks(x, rng, 7).rechunk({1: -1})), f(x), 1e-9)


def u_net(x, weights):
    first, down, up, last = weights
    skip = sw.relu(sw.batch_norm(sw.conv(x, first, padding="same"), *[np.ones(3)] * 4))
    low = sw.gelu(sw.conv(sw.max_pool(skip, 2), down, padding=1))
    lowest = sw.upsample(sw.avg_pool(low, 2), 2, mode="linear")
    joined = np.concatenate([skip, sw.conv_transpose(low + lowest, up, stride=2)], 1)
    return sw.softmax(sw.conv(joined, last, padding=1), 1)


def u_net_graph(rank):
    shapes = (3, 1, *[3] * rank), (4, 3, *[3] * rank), (4, 3, *[2] * rank), (2, 6, *[3] * rank)
    graph = sw.Graph()
    weights = [graph.variable(f"w{n}", RNG.standard_normal(shape) / 3) for n, shape in enumerate(shapes)]
    graph.outputs = u_net(graph.placeholder("x", (None, 1, *[None] * rank), "float64"), weights).named("y")
    return graph


@pytest.mark.parametrize("chunks", [(1, 1, 16, 24), (2, 1, 13, 7), (1, 1, 48, 5)])
def test_a_u_net_has_no_seams_whatever_the_chunks(chunks, all_is_large):
    graph, x = u_net_graph(2), RNG.standard_normal((2, 1, 48, 56)).astype(np.float32)
    assert_same(sw.dask.apply(graph, da.from_array(x, chunks)), graph.run({"x": x})["y"])


def test_a_block_reads_only_its_neighbourhood():
    graph, read = u_net_graph(1), []
    source = da.zeros((1, 1, 4000), chunks=40).map_blocks(
        lambda block, block_id: read.append(block_id[2]) or block, meta=np.empty((0, 0, 0))
    )
    sw.dask.apply(graph, source).blocks[0, 0, 50].compute()
    assert sorted(read) == [49, 50, 51]


def test_weights_count_as_they_were():
    graph, x = u_net_graph(1), RNG.standard_normal((1, 1, 64))
    lazy, expected = sw.dask.apply(graph, da.from_array(x, 16)), graph.run({"x": x})["y"]
    graph["w0"].value = np.zeros((3, 1, 3))
    assert_same(lazy, expected)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (x - x.mean()) / x.std(),
        lambda x: ndimage.sobel(x).max(0),
        lambda x: np.sum(x > 0),
        lambda x: ndimage.laplace(x.T) * IMAGE.T + x.min(1),
        lambda x: np.zeros_like(x) + np.ones((2, 1, 1)),
        lambda x: x,
        lambda x: (x * 1j).mean(0) + x[::-1],
        lambda x: x[5, 3:3],
        sw.grad(lambda x: np.sum(ndimage.gaussian_filter(x, 1) ** 2)),
    ],
)
def test_reductions_broadcasts_and_gradients(f, all_is_large):
    assert_same(sw.dask.apply(f, da.from_array(IMAGE, (6, 7))), np.asarray(f(IMAGE)))


@pytest.mark.parametrize(
    ("name", "f"),
    [
        ("cumsum", lambda x: np.cumsum(x, 1)),
        ("softmax", lambda x: sw.softmax(x, 0)),
        ("layer_norm", lambda x: sw.instance_norm(x[None, None])),
        ("binary_filter", lambda x: ndimage.binary_fill_holes(x > 0)),
        ("concatenate", lambda x: np.roll(x, 1, 0)),
    ],
)
def test_a_step_on_whole_axes_is_done_right_if_small_and_otherwise_refused(name, f):
    lazy = da.from_array(IMAGE, 6)
    assert_same(sw.dask.apply(f, lazy), f(IMAGE))
    with dask.config.set({"array.chunk-size": "1B"}):
        with pytest.raises(ValueError, match=f"apply: {name} works on whole axes"):
            sw.dask.apply(f, lazy)
        assert_same(sw.dask.apply(f, lazy.rechunk(-1)), f(IMAGE))


def test_several_inputs_and_results():
    def f(a, b):
        return {"sum": ndimage.sobel(a) + b, "pair": (a > b, b.max())}

    a, b = da.from_array(IMAGE, 10), da.from_array(-IMAGE.astype(">f4"), 13)
    got, expected = dask.compute(sw.dask.apply(f, a, b))[0], f(IMAGE, b.compute())
    assert_allclose(got["sum"], expected["sum"])
    assert_array_equal(got["pair"][0], expected["pair"][0])
    assert got["pair"][1] == expected["pair"][1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: sw.dask.apply(3, x), TypeError, "f must be a function or a Graph"),
        (lambda x: sw.dask.apply(lambda a: a[a > 0], x), ValueError, "nonzero depends on the values"),
        (lambda x: sw.dask.apply(sw.relu, x[x > 0]), ValueError, "compute_chunk_sizes"),
        (lambda x: sw.dask.apply(sw.relu, da.ma.masked_less(x, 0)), TypeError, "masked array"),
        (lambda x: sw.dask.apply(u_net_graph(1), x), ValueError, "that is 3 axes, not 2"),
        (lambda x: sw.dask.apply(u_net_graph(1), x, x), ValueError, "got 2 arrays"),
        (lambda x: ndimage.sobel(x, output=IMAGE.copy()), TypeError, "sobel: output cannot be an array"),
        (lambda x: ndimage.median_filter(x, 3, mode="other"), RuntimeError, "median_filter: mode must be"),
        (lambda x: sw.grad(lambda s: ndimage.gaussian_filter(x, s, radius=2))(1.0), TypeError, "with a node"),
    ],
)
def test_a_bad_call_is_refused_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call(da.from_array(IMAGE, 10))


@pytest.mark.parametrize(("chunks", "threads"), [(10, 1), ((19, 45), 4), (-1, 8)])
def test_blocks_share_the_threads_and_keep_the_settings(chunks, threads, monkeypatch):
    from stridewise.compiler.runner import Runner

    seen, call = set(), Runner.__call__
    monkeypatch.setattr(Runner, "__call__", lambda *arguments: seen.add(current_settings()[:2]) or call(*arguments))
    with sw.config(threads=8, exact=True):
        lazy = ndimage.sobel(da.from_array(IMAGE, chunks))
    assert_allclose(lazy.compute(scheduler="threads"), ndimage.sobel(IMAGE))
    assert seen == {(threads, True)}


def test_chunks_do_not_wait_in_memory_for_their_neighbours():
    class Sink:
        def __setitem__(self, index, block):
            assert (block == 2).all()

    def peak(size):
        with dask.config.set({"array.chunk-size": size}):
            lazy = ndimage.maximum_filter(da.ones((192, 256, 256), chunks=64, dtype=np.float32) + np.float32(1), 3)
        tracemalloc.start()
        lazy.store(Sink())
        held = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return held

    (da.ones(1) + 1).store(Sink())  # The first one imports modules, which would be counted.
    assert peak("1MiB") < 8 << 20 < peak("1GiB")


def test_from_zarr_to_zarr_on_a_cluster(tmp_path):
    distributed, zarr = pytest.importorskip("distributed"), pytest.importorskip("zarr")
    graph, volume = u_net_graph(3), RNG.standard_normal((1, 1, 24, 32, 32))
    zarr.open_array(tmp_path / "in.zarr", mode="w", shape=volume.shape, chunks=(1, 1, 12, 16, 16), dtype="f8")[:] = (
        volume
    )
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        dask.config.set({"scheduler": None, "array.chunk-size": "32KiB", "temporary-directory": str(tmp_path)}),
        distributed.LocalCluster(**options) as cluster,
        distributed.Client(cluster),
    ):
        source = da.from_zarr(str(tmp_path / "in.zarr"))
        sw.dask.apply(graph, source).to_zarr(str(tmp_path / "out.zarr"))
        smooth = ndimage.gaussian_filter(source[0, 0].persist(), 1, mode="wrap").compute()
    assert_allclose(zarr.open_array(tmp_path / "out.zarr", mode="r")[:], graph.run({"x": volume})["y"], 1e-9, 1e-9)
    assert_allclose(smooth, ndimage.gaussian_filter(volume[0, 0], 1, mode="wrap"), 1e-9, 1e-9)
