"""Native gathers, extremes, ranks and casts, against NumPy."""

import numpy as np
import pytest

import stridewise as sw
from stridewise.backends.cpu import cpu_backend
from stridewise.backends.cpu.lowerings.movement import cast
from stridewise.core.values import spec_of
from stridewise.ops.array.casts import Cast
from stridewise.ops.array.gather import Gather
from stridewise.ops.array.selection import TopIndices
from stridewise.ops.math.reduce import ArgReduce, Reduce
from stridewise.ops.nn.suppression import NonMaxSuppression


def natively(algorithm, op, *arrays):
    kernel = op.kernel_for(cpu_backend(), [spec_of(array) for array in arrays])
    assert kernel.algorithm == algorithm
    return kernel(*arrays)


def with_ties(shape, dtype, nan_share=0.002):
    rng = np.random.default_rng(shape)
    x = rng.choice([-np.inf, *range(-40, 40), np.inf], shape).astype(dtype)
    return np.where(rng.random(shape) < nan_share, np.nan, x).astype(dtype)


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.float32, np.int64])
@pytest.mark.parametrize(
    ("axis", "shapes"),
    [
        (0, [(3, 700)]),
        (1, [()]),
        (2, [(5000,)]),
        (0, [(9, 1), (1300,)]),
        (1, [(4, 1, 3), (5, 1)]),
        (0, [(), (2, 1), ()]),
    ],
    ids=str,
)
def test_gather(axis, shapes, dtype):
    rng = np.random.default_rng(0)
    x = rng.integers(-999, 999, (7, 30, 11)).astype(dtype)
    indices = [rng.integers(-size, size, shape) for size, shape in zip(x.shape[axis:], shapes, strict=False)]
    expected = x[*[slice(None)] * axis, *indices]
    np.testing.assert_array_equal(natively("gather", Gather(axis), x, *indices), expected, strict=True)


@pytest.mark.parametrize("bad", [5, -6, 2**62])
def test_a_bad_index_is_refused_in_a_plan_and_the_plan_still_works(bad):
    g = sw.Graph()
    y = np.take(-g.placeholder("x", (5, 40)), g.placeholder("i", (9000,), "int64"), 0) * 2
    feeds = {"x": np.ones((5, 40), np.float32), "i": np.zeros(9000, np.int64)}
    with pytest.raises(IndexError, match=f"index {bad} is out of range for an axis of size 5"):
        g.run(feeds | {"i": np.where(np.arange(9000) == 8000, bad, 0)}, [y])
    assert (g.run(feeds, [y])[y.name] == -2).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(3, 70, 37), (40, 5, 3), (2, 1, 9000), (1, 300, 16)], ids=str)
def test_extremes_and_their_first_places(shape, dtype):
    x = with_ties(shape, dtype)
    for name in ("max", "min"):
        for axes in [(0,), (1,), (2,), (0, 2), (0, 1, 2)]:
            found = natively("group-extreme", Reduce(name, axes), x)
            np.testing.assert_array_equal(found, getattr(x, name)(axes), strict=True)
        for axis in range(3):
            found = natively("group-extreme", ArgReduce(f"arg{name}", axis), x)
            np.testing.assert_array_equal(found, getattr(x, f"arg{name}")(axis), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize(("shape", "k"), [((3, 900, 2), 5), ((40, 70, 1), 70), ((1, 5000, 1), 300)], ids=str)
@pytest.mark.parametrize("largest", [False, True])
def test_top_k_is_stable(shape, k, largest, dtype):
    x = np.random.default_rng(0).integers(-9, 9, shape, dtype) if dtype == np.int32 else with_ties(shape, dtype)
    keys = np.nan_to_num(x.astype(float), nan=2000, posinf=1000, neginf=-1000)
    expected = np.argsort(-keys if largest else keys, 1, kind="stable")[:, :k]
    np.testing.assert_array_equal(natively("top-k", TopIndices(k, 1, largest), x), expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("most", "floor"), [(1000, ()), (7, (0,)), (0, ())])
def test_suppression_keeps_what_the_plain_loop_keeps(most, floor, dtype):
    boxes, scores = np.random.default_rng(0).integers(0, 30, (2, 200, 4)).astype(dtype), with_ties((2, 3, 200), dtype)
    boxes[0, :4][np.eye(4, dtype=bool)] = np.nan
    inputs = boxes, scores, np.array(most), *(np.array(number, dtype) for number in (0.25, *floor))
    with np.errstate(invalid="ignore"):
        expected = NonMaxSuppression().compute(np, *inputs)
    np.testing.assert_array_equal(natively("suppression", NonMaxSuppression(), *inputs), expected, strict=True)


@pytest.mark.parametrize("pair", ["ef", "fe", "df", "fd", "Bf", "if", "fi", "lf", "fl", "il", "li"])
def test_casts(pair):
    x = np.random.default_rng(0).uniform(-250 * (pair[0] != "B"), 250, 40_003).astype(pair[0])
    np.testing.assert_array_equal(cast(Cast(np.dtype(pair[1])), spec_of(x))(x), x.astype(pair[1]), strict=True)
