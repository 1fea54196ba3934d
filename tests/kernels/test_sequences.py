"""The kernels of recurrent layers and attention, on sizes that need several tiles, blocks and threads."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stridewise as sw

from harness import Case, Floats, as_list, assert_close
from records import sequences

LAYERS = {"h": sw.rnn, "rzh": sw.gru, "ifco": sw.lstm}
FUNCTIONS = [*sequences.FUNCTIONS, ("leaky_relu", 0.2), ("hard_sigmoid", 0.4, 0.3), ("elu", 0.5)]
BOUNDED = ["sigmoid", "tanh", "softsign", "hard_sigmoid", ("scaled_tanh", 0.9, 1.5)]


def results_and_gradients(function, arrays):
    results, pullback = sw.vjp(lambda *nodes: as_list(function(*nodes)), *arrays)
    cotangents = [np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype) for y in results]
    return results, cotangents, pullback(cotangents)


def check(function, reference, case, dtype, seed):
    """Against the reference and its slope in one direction, and for the same bits at any thread count."""
    rng = np.random.default_rng(seed)
    arrays, function, reference = case.draw(rng, dtype), case.bind(function), case.bind(reference)
    with sw.config(threads=1):
        results, cotangents, gradients = results_and_gradients(function, arrays)
    with sw.config(threads=3):
        threaded, _, threaded_gradients = results_and_gradients(function, arrays)
        compiled = as_list(sw.jit(lambda x: function(x, *arrays[1:]))(arrays[0]))
    for got, want in zip((*threaded, *threaded_gradients), (*results, *gradients), strict=True):
        np.testing.assert_array_equal(got, want)
    wide = [array.astype(np.float64) for array in arrays]
    for eager, planned, want in zip(results, compiled, as_list(reference(*wide)), strict=True):
        assert_close(eager, want)
        assert_close(planned, want)
    if dtype is np.float32:
        for got, want in zip(gradients, results_and_gradients(function, wide)[2], strict=True):
            assert_close(got, want)
        return
    moves = [1e-7 * rng.standard_normal(array.shape) for array in arrays]
    ahead, behind = (
        as_list(reference(*(x + sign * dx for x, dx in zip(wide, moves, strict=True)))) for sign in (1, -1)
    )
    change = sum(np.vdot(dy, a - b) for dy, a, b in zip(cotangents, ahead, behind, strict=True)) / 2
    assert sum(map(np.vdot, gradients, moves)) == pytest.approx(change, rel=1e-4, abs=1e-12)


def check_layer(roles, case, dtype, seed):
    def reference(*arrays, **options):
        return sequences.recurrent(roles, *arrays, **options)

    check(sequences.by_position(LAYERS[roles]), reference, case, dtype, seed)


@pytest.mark.parametrize("roles", LAYERS)
@pytest.mark.parametrize(
    ("sizes", "functions", "dtypes"),
    [((3, 3, 4, 5), FUNCTIONS, [np.float64]), ((9, 7, 40, 150), BOUNDED, [np.float32, np.float64])],
    ids=["every function", "wide"],
)
def test_recurrent_layers(roles, sizes, functions, dtypes):
    @settings(max_examples=10)
    @given(sequences.recurrent_cases(roles, sizes, functions, (None, 0.8)), st.sampled_from(dtypes), st.integers(0, 99))
    def one(case, dtype, seed):
        check_layer(roles, case, dtype, seed)

    one()


@pytest.mark.parametrize(("roles", "options"), [("ifco", {}), ("rzh", {}), ("rzh", {"linear_before_reset": False})])
@pytest.mark.parametrize(("batch", "steps", "units"), [(1, 160, 24), (100, 2, 17), (2, 4, 400)])
def test_long_chains_many_chains_and_shared_units(roles, options, batch, steps, units):
    weights = (Floats((len(roles) * units, depth), -(units**-0.5), units**-0.5) for depth in (5, units))
    lengths = steps - np.arange(batch) % steps
    check_layer(roles, Case(Floats((batch, steps, 5)), *weights, lengths=lengths, **options), np.float64, 0)


@pytest.mark.parametrize("roles", LAYERS)
def test_what_lies_past_a_length_reaches_nothing(roles):
    rng, rows = np.random.default_rng(0), 3 * len(roles)
    x, *weights = (rng.standard_normal(shape) for shape in ((2, 4, 5), (2, rows, 5), (2, rows, 3)))
    spoilt = x.copy()
    spoilt[0, 1:] = np.nan

    def layer(*arrays):
        return LAYERS[roles](*arrays, lengths=[1, 4], direction="both")

    clean, got = (results_and_gradients(layer, [inputs, *weights]) for inputs in (x, spoilt))
    for a, b in zip((*clean[0], *clean[2]), (*got[0], *got[2]), strict=True):
        assert np.array_equal(a, b)


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 5)])
def test_an_empty_batch_or_no_steps(shape):
    h = np.ones((shape[0], 3))
    arrays = [np.ones(shape), np.ones((9, 5)), np.ones((9, 3)), h]
    (y, last), cotangents, gradients = results_and_gradients(lambda x, w, r, h: sw.gru(x, w, r, h=h), arrays)
    assert y.shape == (*shape[:2], 3) and np.array_equal(last, h)
    assert not gradients[1].any() and np.array_equal(gradients[3], cotangents[1])


@settings(max_examples=25)
@given(
    sequences.attention_cases((2, 3, 110, 300, 40, 70), [(1,), (2,)]),
    st.sampled_from([np.float32, np.float64]),
    st.integers(0, 99),
)
def test_attention(case, dtype, seed):
    check(sw.attention, sequences.attention, case, dtype, seed)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (150, 20), "softcap": 2.0}])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_attention_over_several_tiles_and_blocks(options, dtype):
    case = Case(Floats((1, 2, 290, 20)), Floats((1, 1, 301, 20)), Floats((1, 1, 301, 33)), **options)
    check(sw.attention, sequences.attention, case, dtype, 0)


def test_attention_survives_scores_that_would_overflow():
    rng = np.random.default_rng(0)
    q, v = np.ones((1, 20, 1), np.float32), rng.standard_normal((1, 300, 4), np.float32)
    k = np.linspace(-3e4, 3e4, 300, dtype=np.float32).reshape(1, 300, 1)
    assert_close(sw.attention(q, k, v), np.broadcast_to(v[:, -1:], (1, 20, 4)))


def test_attention_never_holds_its_scores():
    q = np.random.default_rng(0).standard_normal((1, 1, 3000, 4), np.float32)
    gradient = sw.grad(lambda q: sw.attention(q, q, q, causal=True).sum())
    gradient(q[:, :, :2])
    tracemalloc.start()
    try:
        gradient(q)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3000**2
