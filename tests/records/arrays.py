"""NumPy's reductions, rearrangements and products, each judged by NumPy on plain arrays."""

import numpy as np
from hypothesis import strategies as st

from stridewise.ops.array.scatter import ScatterReduce
from stridewise.ops.array.updates import UpdateSlices

from harness import Bad, Case, Floats, Record, shapes

V, M, T = Floats((5,)), Floats((3, 4)), Floats((2, 3, 4))
COLUMN = Floats((3, 1))


@st.composite
def reductions(draw, one_axis=False, **choices):
    shape = draw(shapes(1))
    axis = st.integers(-len(shape), len(shape) - 1)
    several = st.lists(axis, unique_by=lambda entry: entry % len(shape)).map(tuple)
    options = {name: draw(st.sampled_from(values)) for name, values in choices.items()}
    axes = draw(st.none() | axis if one_axis else st.none() | axis | several)
    return Case(Floats(shape), axis=axes, keepdims=draw(st.booleans()), **options)


@st.composite
def pads(draw):
    shape = draw(shapes(1))
    pair = st.tuples(st.integers(0, 6), st.integers(0, 6))
    widths = draw(st.tuples(*[pair] * len(shape)) | pair | st.integers(0, 2))
    modes = [{"mode": mode} for mode in ("reflect", "symmetric", "edge", "wrap", "constant")]
    return Case(
        Floats(shape), widths, **draw(st.sampled_from([*modes, *({"constant_values": v} for v in (2, (1, 3)))]))
    )


@st.composite
def products(draw):
    rows, depth, columns = draw(shapes(3, 3))
    batch = draw(shapes(0, 2))

    def operand(*matrix):
        own = [draw(st.sampled_from([size, 1])) for size in batch[draw(st.integers(0, len(batch))) :]]
        return Floats(draw(st.sampled_from([(*own, *matrix), (*own, *matrix), (depth,)])))

    return Case(operand(rows, depth), operand(depth, columns))


def record(function, cases, *bad, name=None, **options):
    if isinstance(cases, list):
        cases, options["examples"] = st.sampled_from(cases), 2 * len(cases)
    return Record(name or function.__name__, function, function, cases, bad, **options)


def joined(function):
    return lambda *arrays, **options: function(arrays, **options)


def index_of(x, index):
    return x[index]


def update_record():
    def reference(x, first, second):
        y = x.copy()
        y[0, 3::-2], y[1:, 1:] = first, second
        return y

    op = UpdateSlices(((0, 3), (1, 1)), ((1, -2), (1, 1)))
    bad = [Bad(Case(M, Floats((2, 2)), Floats((2, 3))), "may overlap an earlier slice")]
    cases = st.just(Case(M, Floats((1, 2)), Floats((2, 3))))
    return Record("update_slices", op, reference, cases, bad, exact=True, examples=4)


def scatter_record(function):
    def reference(x, updates, *indices):
        y = x.copy()
        for place, update in zip(zip(*indices, strict=True), updates, strict=True):
            y[place] = update if function == "replace" else getattr(np, function)(y[place], update)
        return y

    rows = np.array([1, -2, 0, 1, 2])
    cases = [Case(M, V, rows, np.array([3, 3, 0, 1, 1])), Case(M, Floats((5, 4)), rows)]
    bad = [Bad(Case(M, Floats((5, 4)), rows + 1), "index 3 is out of range")]
    return Record(
        f"scatter_{function}", ScatterReduce(function), reference, st.sampled_from(cases), bad, exact=True, examples=4
    )


EINSUMS = [
    *(Case("ij,kj", M, M), Case("b i j, ij -> jb", T, M), Case("...j,...j->...", T, M), Case("i,j", V, V)),
    *(Case("iij->ji", Floats((2, 2, 3))), Case("ikj->j", T), Case("ij,ij->", M, COLUMN), Case(",Ba", Floats(()), M)),
    *(Case("bij,k,ij,k->b", T, V, M, V), Case(T, [0, ..., 2], M, [..., 2], [..., 0])),
]
BAD_AXES = [
    Bad(Case(M, axis=2), "axis 2 is out of bounds"),
    Bad(Case(M, axis=(0, -2)), "names an axis twice"),
    Bad(Case(M, axis=0.0), "axis takes whole numbers", TypeError),
    Bad(Case(M, out=np.zeros(())), "does not take these arguments on nodes.*out", TypeError),
]
EMPTY = Bad(Case(Floats((0, 3)), axis=0), r"shape \(0, 3\) has no elements")
INDICES = [
    *(np.s_[1], np.s_[-1, ::-2], np.s_[..., None, 1:3], np.s_[:, 5:], np.s_[::-1, -2:, 3:0:-2], np.s_[1, 2, 3]),
    *(np.s_[[1, 1, 0]], np.s_[:, [0, 2], [-1, 1]], np.s_[0, :, [3, 3]], np.s_[:, np.array([True, False, True])]),
]

RECORDS = [
    record(np.sum, reductions(), *BAD_AXES, exact=True),
    record(np.mean, reductions(), *BAD_AXES),
    record(np.prod, reductions(), order=3),
    record(np.max, reductions(), EMPTY, exact=True),
    record(np.min, reductions(), EMPTY, exact=True),
    record(np.ptp, reductions(), exact=True),
    record(np.argmax, reductions(one_axis=True), EMPTY, order=0, exact=True),
    record(np.argmin, reductions(one_axis=True), EMPTY, order=0, exact=True),
    *(record(function, reductions(), order=0, exact=True) for function in (np.any, np.all, np.count_nonzero)),
    record(np.var, reductions(ddof=[0, 0.5])),
    record(np.std, [Case(T), Case(T, ddof=1), Case(T, (0, 2), keepdims=True), Case(M, 1, correction=1)]),
    record(np.average, [Case(M), Case(M, 0, Floats((3,), 1, 2)), Case(T, (2, 0), Floats((4, 2), 1, 2))]),
    record(np.linalg.vector_norm, reductions(ord=[2, 1, 3, 0, np.inf, -np.inf])),
    record(
        np.linalg.norm,
        [Case(T), Case(M, "fro"), Case(M, 1), Case(T, np.inf, (2, 0), True), Case(M, 1.5, 0), Case(V, -1)],
        Bad(Case(M, "nuc"), "numpy.linalg.norm.*'nuc' is not supported", TypeError),
        Bad(Case(T, 2), "needs one axis or two"),
    ),
    record(np.cumsum, [Case(T), Case(T, 1), Case(M, -1)], exact=True),
    record(np.cumprod, [Case(M), Case(T, 1), Case(M, -1)], exact=True),
    record(np.diff, [Case(T), Case(T, 2, 1), Case(V, 0)], exact=True),
    record(
        np.reshape,
        [Case(T, -1), Case(T, (4, -1, 2)), Case(T, (6, 4), order="F"), Case(Floats(()), (1, 1))],
        *(Bad(Case(M, shape), "reshape: the 12 elements") for shape in (11, (5, -1), (-1, -1), (-3, -4), (0, -1))),
    ),
    record(np.transpose, [Case(T), Case(T, (1, -1, 0))], Bad(Case(T, (1, 0)), "each axis")),
    record(np.swapaxes, [Case(T, 0, -1), Case(T, 1, 1)]),
    record(np.moveaxis, [Case(T, 0, -1), Case(T, (0, 1), (2, 0))]),
    record(np.squeeze, [Case(COLUMN, 1), Case(Floats((1, 3, 1)), (0, -1))], Bad(Case(M, 0), "must have size 1")),
    record(np.expand_dims, [Case(M, 1), Case(M, (0, -1))]),
    record(np.broadcast_to, [Case(COLUMN, (2, 3, 4)), Case(V, 5)], Bad(Case(M, (3, 1)), "cannot be broadcast")),
    record(np.broadcast_arrays, [Case(COLUMN, V)]),
    record(np.tile, [Case(M, 2), Case(V, (2, 1, 3)), Case(T, (2, 1))]),
    record(np.repeat, [Case(M, 2), Case(T, 3, 1)]),
    record(np.flip, [Case(T), Case(T, 1), Case(T, (0, -1))]),
    record(np.roll, [Case(M, 5), Case(T, -1, 1), Case(T, (1, 6), (0, 2))]),
    record(
        np.pad,
        pads(),
        Bad(Case(M, -1), "at least 0"),
        Bad(Case(M, (1, 2, 3)), "pair for each of the 2 axes"),
        Bad(Case(M, 1, "median"), "mode must be one of"),
        Bad(Case(Floats((0, 2)), 1, "edge"), "empty axis"),
        examples=20,
    ),
    record(lambda x, value: np.pad(x, 1, constant_values=value), [Case(M, Floats(()))], name="pad_with_a_node"),
    record(
        joined(np.concatenate),
        [Case(M, M), Case(M, COLUMN, np.ones((3, 2), np.int8), axis=-1), Case(M, V, axis=None)],
        Bad(Case(M, COLUMN), r"shapes \(3, 4\) and \(3, 1\) must agree"),
        name="concatenate",
    ),
    record(joined(np.stack), [Case(M, M), Case(V, V, V, axis=-1)], Bad(Case(M, T), "one shape"), name="stack"),
    record(joined(np.hstack), [Case(M, COLUMN), Case(V, Floats(()))], name="hstack"),
    record(joined(np.vstack), [Case(M, Floats((4,)))], name="vstack"),
    record(np.split, [Case(T, 2, -1), Case(T, [1, -1], 1), Case(V, [2, 9])], Bad(Case(V, 2), "do not divide")),
    record(np.array_split, [Case(V, 3), Case(T, 4, 1)]),
    record(
        index_of,
        [Case(T, index) for index in INDICES],
        *(Bad(Case(M, index), "out of range", IndexError) for index in (3, -4, [0, 3], np.s_[:, [-5]])),
        Bad(Case(M, (0, 0, 0)), "indices for 3 axes", IndexError),
        Bad(Case(M, np.ones(4, bool)), "mask of shape", IndexError),
        Bad(Case(M, 1.0), "must be integers", TypeError),
    ),
    record(
        np.take,
        [Case(M, [[0, -1], [5, 5]]), Case(T, 2, 1), Case(V, [7, -9], mode="wrap"), Case(V, [7, -9], mode="clip")],
        Bad(Case(M, [3], 0), "index 3 is out of range"),
    ),
    record(
        np.take_along_axis,
        [Case(M, np.array([[0, 0], [3, -1], [1, 2]]), 1), Case(M, np.array([[2, 0, 0, 1]]), 0)],
        Bad(Case(M, np.array([0]), 0), "ranks must agree"),
    ),
    record(np.diag, [Case(V), Case(V, 2), Case(V, -1), Case(M), Case(M, -1)], Bad(Case(T), "a vector or a matrix")),
    record(np.diagonal, [Case(T), Case(T, 2, 2, 1), Case(M, 2)]),
    record(np.trace, [Case(M), Case(T, 1, 1, 2), Case(M, 7)]),
    record(np.tril, [Case(M), Case(T, -1)]),
    record(np.triu, [Case(M), Case(T, 1)]),
    record(
        np.linalg.det,
        [Case(Floats(shape)) for shape in ((1, 1), (3, 3), (2, 2, 2), (4, 4))],
        Bad(Case(M), "square matrix"),
        order=3,
    ),
    record(
        np.matmul,
        products(),
        Bad(Case(M, M), r"shapes \(3, 4\) and \(3, 4\) do not fit"),
        Bad(Case(T, Floats((3, 4, 2))), "batch axes"),
        Bad(Case(M, 2.0), "multiply by a number"),
        exact=True,
        order=3,
        examples=20,
    ),
    record(np.dot, [Case(V, V), Case(T, Floats((4, 2))), Case(M, Floats((2, 4, 3))), Case(M, Floats(()))]),
    record(np.tensordot, [Case(T, M), Case(T, T, ((0, 2), (0, 2))), Case(V, M, 0)], Bad(Case(M, M, 1), "equal sizes")),
    record(
        np.einsum,
        EINSUMS,
        Bad(Case("ij,jk", M), "2 terms, but there are 1 operands"),
        Bad(Case("ijk", M), "does not fit shape"),
        Bad(Case("ii", M), "differ in size"),
        Bad(Case("ij->k", M), "each letter of the result"),
        Bad(Case("ij,jk", M, M), "cannot be broadcast"),
        exact=True,
    ),
    *(scatter_record(function) for function in ("multiply", "maximum", "minimum", "add", "replace")),
    update_record(),
    record(np.outer, [Case(V, M)]),
    record(lambda x: np.full_like(x, 3) * x + np.ones(x.shape[-1], x.dtype, like=x), [Case(M)], name="creation"),
    record(lambda x: x / x.shape[0] + np.arange(1, x.shape[1] + 1, like=x), [Case(M)], name="sizes_as_numbers"),
]
