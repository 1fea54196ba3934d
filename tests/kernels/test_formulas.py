"""The native machine for elementwise formulas, against NumPy and SciPy."""

import itertools
import math

import numpy as np
import pytest
from scipy import special

import stridewise as sw
from stridewise.backends.cpu import cpu_backend
from stridewise.backends.cpu.ops import LayoutConv
from stridewise.core.formula import Formula, Term, constant
from stridewise.core.op import as_tuple
from stridewise.core.values import spec_of
from stridewise.core.window import Axis, Window
from stridewise.ops.math.fused import Fused, can_fuse
from stridewise.ops.math.scalar_functions import FUNCTIONS, FUSIBLE
from stridewise.ops.window.conv import Conv
from stridewise.ops.window.problems import ConvProblem

FLOATS = [np.dtype(np.float32), np.dtype(np.float64)]
ROUNDED = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf), "sigmoid": special.expit}
ROUNDED |= {"expm1": np.expm1, "log1p": np.log1p, "sin": np.sin, "cos": np.cos}
LOGIC = sorted(name for name in FUSIBLE if name.startswith("logical"))
ON_FLOATS = sorted(FUSIBLE - ROUNDED.keys() - {*LOGIC, "where", "logaddexp"})
# x * clip(x + 3, 0, 6) / 6 * 0.75 + 2, of value 0 alone.
HARD_SWISH = Formula(
    (
        *map(constant, (3, 0, 6, 0.75, 2)),
        *(Term("add", (0, 1)), Term("maximum", (6, 2)), Term("minimum", (7, 3)), Term("multiply", (0, 8))),
        *(Term("divide", (9, 3)), Term("multiply", (4, 10)), Term("add", (11, 5))),
    ),
    (12,),
)


def run(formula, dtype, *operands):
    kernel = Fused(formula, dtype).kernel_for(cpu_backend(), [spec_of(x) for x in operands])
    assert kernel.algorithm == "fused"
    return as_tuple(kernel(*operands))


def expand(formula, dtype, *operands):
    with np.errstate(all="ignore"):
        return as_tuple(Fused(formula, dtype).compute(np, *operands))


def special_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny / 3, info.tiny, info.eps, 0.5, 1, 1.5, 2.5, 88.7, 103, 709.7, 745]
    sizes += [0.5 / info.eps + 0.5, 1 / info.eps + 1, info.max, np.inf, np.nan]
    return np.array([*sizes, *np.negative(sizes)], dtype)


def random_formula(rng, dtypes, length):
    """Of correctly rounded functions, so that any difference from NumPy is a fault."""
    is_bool, terms = [dtype.kind == "b" for dtype in dtypes], []

    def pick(boolean):
        fitting = [value for value, kind in enumerate(is_bool) if kind == boolean]
        return fitting[-1] if rng.random() < 0.4 else int(rng.choice(fitting))

    for _ in range(length):
        name = str(rng.choice([*ON_FLOATS, *["constant"] * 4, *([*LOGIC, "cast", *["where"] * 4] * any(is_bool))]))
        if name == "constant":
            terms.append(constant(rng.choice([0, 1, -2, 0.3, np.inf, np.nan], p=[0.24] * 4 + [0.02] * 2)))
        elif name in ("where", "cast"):
            terms.append(Term(name, (pick(True), pick(False), pick(False))[: 3 if name == "where" else 1]))
        else:
            terms.append(Term(name, tuple(pick(name in LOGIC) for _ in FUNCTIONS[name].rules)))
        is_bool.append(name in FUNCTIONS and FUNCTIONS[name].domain in ("compare", "bool"))
    return Formula(tuple(terms), (len(is_bool) - 1, *map(int, rng.integers(len(is_bool), size=rng.integers(4)))))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ROUNDED)
def test_functions_are_within_four_places(name, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp - 0.01, 20000))
    x = np.concatenate([sizes, -sizes, *(rng.uniform(-top, top, 40000) for top in (1, 7, 110, 750))])
    x = np.concatenate([x.astype(dtype), special_values(dtype)])
    with sw.config(exact=True):  # For the subnormals.
        (actual,) = run(Formula((Term(name, (0,)),), (1,)), dtype, x)
    with np.errstate(all="ignore"):
        expected = ROUNDED[name](x.astype(np.float64)).astype(dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    # The sigmoid is 0 once exp(-x) overflows, as its plain formula is.
    allowed = 4 * np.spacing(np.abs(expected[finite])) + (info.tiny if name == "sigmoid" else 0)
    assert np.all(np.abs(actual[finite] - expected[finite]) <= allowed)
    np.testing.assert_array_equal(np.signbit(actual[finite]), np.signbit(expected[finite]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_logaddexp(dtype):
    x = np.concatenate([special_values(dtype), np.random.default_rng(0).uniform(-30, 30, 100).astype(dtype)])
    formula, info = Formula((Term("logaddexp", (0, 1)),), (2,)), np.finfo(dtype)
    (actual,), (expected,) = run(formula, dtype, x[:, None], x), expand(formula, dtype, x[:, None], x)
    np.testing.assert_allclose(actual, expected, rtol=4 * info.eps, atol=info.eps)
    # A softplus keeps its digits however small it is.
    np.testing.assert_allclose(actual[0], expected[0], rtol=4 * info.eps, atol=info.tiny)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ON_FLOATS)
def test_special_values_come_out_as_in_numpy(name, dtype):
    x, count = special_values(dtype), len(FUNCTIONS[name].rules)
    cases = [(Formula((Term(name, (0, 1)[:count]),), (2,)), x[:, None], x)]
    if count == 2:
        for value in (0.0, 1.5, np.inf, np.nan):
            cases += [(Formula((constant(value), Term(name, order)), (2,)), x) for order in ((0, 1), (1, 0))]
            cases.append((cases[0][0], x, np.array(value, dtype)))
    for formula, *operands in cases:
        with sw.config(exact=True):  # For the subnormals.
            (actual,), (expected,) = run(formula, dtype, *operands), expand(formula, dtype, *operands)
        np.testing.assert_array_equal(actual, expected, strict=True)
        if name not in ("maximum", "minimum", "relu"):  # NumPy's own choice between 0 and -0 varies.
            np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("seed", range(150))
def test_random_formulas_match_their_expansion(seed):
    rng, dtype = np.random.default_rng(seed), FLOATS[seed % 2]
    shape = tuple(rng.permutation([rng.choice([1, 3, 16, 67, 1100]), *rng.integers(1, 6, rng.integers(4))]))
    operands = []
    for position in range(rng.integers(1, 6)):
        sizes = [size if rng.random() < 0.65 else 1 for size in shape][rng.integers(2) :]
        values = np.asarray(rng.integers(-8, 9, sizes) / 2, dtype)
        operands.append(np.asarray(values > 0) if position and rng.random() < 0.25 else values)
    formula = random_formula(rng, [x.dtype for x in operands], rng.integers(1, 25))
    with sw.config(exact=True):
        results = run(formula, dtype, *operands)
    for actual, expected in zip(results, expand(formula, dtype, *operands), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("seed", range(60))
def test_contracted_sums_of_products_are_exact_on_whole_numbers(seed):
    rng, dtype = np.random.default_rng(seed), FLOATS[1]
    operands = [rng.integers(-2, 3, shape).astype(dtype) for shape in ((5, 37), (37,), (), (5, 1))]
    terms = [constant(2)]
    for count in range(5, 11):
        sources = count - 1 - rng.integers(rng.choice([2, count]), size=2)
        terms.append(Term(str(rng.choice(["add", "multiply"])), tuple(map(int, sources))))
    formula = Formula(tuple(terms), (10,))
    np.testing.assert_array_equal(run(formula, dtype, *operands), expand(formula, dtype, *operands))


@pytest.mark.parametrize("shape", [(3, 9, 701), (3, 701, 24), (2, 41, 200), (2, 5, 2600), (5, 2100, 3)], ids=str)
def test_every_broadcast_of_a_long_array(shape):
    rng, formula = np.random.default_rng(0), Formula((Term("subtract", (0, 1)), Term("where", (2, 3, 1))), (4,))
    x = rng.standard_normal(shape, np.float32)
    for kept in itertools.product((False, True), repeat=3):
        other = rng.standard_normal(np.where(kept, shape, 1), np.float32)
        np.testing.assert_array_equal(
            run(formula, x.dtype, x, other, other > 0)[0], np.where(other > 0, x - other, other)
        )


def test_thread_count_changes_no_bit():
    x = np.random.default_rng(0).standard_normal(300_007, np.float32)
    results = []
    for threads in (1, 2, 5):
        with sw.config(threads=threads):
            results.append(run(HARD_SWISH, x.dtype, x)[0])
    np.testing.assert_array_equal(results[1:], [results[0]] * 2)
    np.testing.assert_allclose(results[0], x * np.clip(x + 3, 0, 6) / 8 + 2, rtol=1e-6)


def test_division_by_a_constant_stays_exact():
    whole = np.arange(5000, dtype=np.float32)
    (quotient,) = run(Formula((constant(41), Term("divide", (0, 1))), (2,)), whole.dtype, whole * 41)
    np.testing.assert_array_equal(quotient, whole)


@pytest.mark.parametrize("count", [3, 47, 60])
def test_any_number_of_operands_and_live_values(count):
    operands = [np.full((2, 700) if i % 2 else (700,), i, np.float32) for i in range(count)]
    sums = [Term("add", (count + i + 1, 2 * count + i - 1 if i else count)) for i in range(count - 1)]
    chain = [Term("add", (i + 1, count + i - 1 if i else 0)) for i in range(count - 1)]
    squares = [Term("square", (i,)) for i in range(count)]
    for terms, power in ((chain, 1), (squares + sums, 2)):
        total = Fused(Formula(tuple(terms), (count + len(terms) - 1,)), FLOATS[0])(*operands)
        np.testing.assert_array_equal(total, np.full((2, 700), sum(i**power for i in range(count))))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("groups", "inputs", "outputs", "size"), [(1, 5, 7, 9), (24, 1, 1, 13), (1, 32, 200, 20)])
def test_epilogues(groups, inputs, outputs, size, last, dtype):
    rng = np.random.default_rng(0)
    problem = ConvProblem(2, groups, inputs, outputs, (Axis(size, size, 3, 1, 1, 1, 1),) * 2, last, dtype)
    x, w, residual = (rng.normal(size=s).astype(dtype) for s in (problem.x_shape, problem.w_shape, problem.y_shape))
    scale = rng.normal(size=(groups * outputs, *(() if last else (1, 1)))).astype(dtype)
    y = sw.conv(x, w, padding=1, groups=groups, channels_last=last)
    block = Formula((Term("multiply", (0, 1)), Term("add", (3, 2)), Term("relu", (4,))), (5,))
    for formula, others, expected in (
        (block, (scale, residual), np.maximum(y * scale + residual, 0)),
        (HARD_SWISH, (), y * np.clip(y + 3, 0, 6) / 8 + 2),
    ):
        conv = Conv(Window.parse("conv", 2, 3, 1, 1), groups)
        op = LayoutConv(conv, epilogue=Fused(formula, x.dtype), nhwc=(last, last))
        assert cpu_backend().kernel(op, *map(spec_of, (x, w, *others))).algorithm != "numpy"
        actual = op(x, w, *others)
        np.testing.assert_allclose(actual, expected, atol=4 * np.finfo(dtype).eps * np.abs(expected).max(), rtol=0)


def test_the_op_records_and_refuses_bad_formulas():
    x = np.linspace(-4, 4, 9)
    graph = sw.Graph()
    y = Fused(HARD_SWISH, x.dtype)(graph.constant("x", x))
    np.testing.assert_allclose(y.eval(), x * np.clip(x + 3, 0, 6) / 8 + 2, rtol=1e-6)
    assert Fused(HARD_SWISH, x.dtype)(x[:0]).shape == (0,)
    assert not can_fuse("arcsin", x.dtype)
    assert not can_fuse("add", np.dtype(np.int32))
    with pytest.raises(ValueError, match="cannot hold arcsin"):
        Fused(Formula((Term("arcsin", (0,)),), (1,)), x.dtype)(x)
    with pytest.raises(ValueError, match="only 1 precede"):
        Fused(Formula((Term("add", (0, 1)),), (1,)), x.dtype)(x)
    with pytest.raises(TypeError, match="cannot compute in float32 on float64"):
        Fused(HARD_SWISH, FLOATS[0])(x)
