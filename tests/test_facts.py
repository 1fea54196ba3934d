"""What each op declares about itself is true of every call that the records and their gradients make."""

import functools
import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings

import stridewise as sw
from stridewise.core.facts import ALL_INPUTS, AxisOrder, Facts, Reach, sole_input
from stridewise.core.op import OPS, Op, as_tuple
from stridewise.core.values import spec_of
from stridewise.core.window import Window
from stridewise.ops.array.casts import BitCast, Cast, Rounded, StopGradient, Unrounded
from stridewise.ops.array.pad import MODES, Pad
from stridewise.ops.array.reshape import BroadcastTo, Reshape
from stridewise.ops.array.slicing import Concatenate, Slice, SliceGrad
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.math.reduce import Cumsum, SumTo
from stridewise.ops.named import NamedResult
from stridewise.ops.nn.normalization import BatchNormFixed
from stridewise.ops.quantized.codes import StraightThrough
from stridewise.ops.window import interpolation
from stridewise.ops.window.avg_pool import AvgPool
from stridewise.ops.window.max_indices import PaddedIndices, TapIndices
from stridewise.ops.window.max_pool import MaxPool
from stridewise.ops.window.resample import Resample

from harness import all_records, as_list

RECORDS = {record.name: record for record in all_records()}
X = np.random.default_rng(0).standard_normal((2, 3, 24))


def calls_of(record):
    """Each op that the record's function and its gradient call on arrays, with those arrays."""
    calls, door = {}, Op.__call__

    def noting(op, *inputs, **options):
        if all(isinstance(value, np.ndarray | np.generic) for value in inputs):
            calls.setdefault((op, *map(spec_of, inputs)), (op, [np.array(value) for value in inputs]))
        return door(op, *inputs, **options)

    @settings(max_examples=6 if record.batched_cases else 4)
    @given(record.cases)
    def call(case):
        arrays, function = case.draw(np.random.default_rng(0)), case.bind(record.function)
        with mock.patch.object(Op, "__call__", noting), np.errstate(all="ignore"):
            results, pullback = sw.vjp(lambda *nodes: as_list(function(*nodes)), *arrays)
            pullback([np.ones_like(result) for result in results])
            if record.batched_cases:
                function(*arrays)  # A tape may run another op in its place.

    call()
    # A branch is an op only inside a loop's body.
    bodies = [function for op, _ in calls.values() for function in getattr(op, "functions", ())]
    inner = [(step, body.specs) for body in bodies for step in body.steps if step.op.name == "cond"]
    return [*calls.values(), *((op, [np.ones(*specs[slot]) for slot in inputs]) for (op, inputs, _), specs in inner)]


def rare_calls():
    """Ops and attributes that the records seldom reach, and axes long enough to have an inside."""
    window, one = Window.parse("test", 1, 3, 2, 1), np.array(1.0)
    y, indices = MaxPool(window, indices="int64")(X)
    resamplings = itertools.product(interpolation.MODES, interpolation.COORDINATES, (6, 16, 24, 36, 48))
    unary = [
        *(Cast(X.dtype), Rounded(np.dtype(np.float16)), StopGradient(), Concatenate(1)),
        *(kind(X.shape) for kind in (Reshape, BroadcastTo, SumTo)),
        *(SumTo((2, 1, 24)), Reshape((6, 1, 24)), Slice((0, 1, 2), (2, 2, 7), (1, 1, 3))),
        *(SliceGrad((0, 1, 2), (2, 4, 60), (1, 1, 2)), Pad(((0, 0),) * 3), AvgPool(window), MaxPool(window)),
        *(Pad(((0, 0), (1, 0), (2, 3)), mode) for mode in MODES),
        *(Resample((2,), (48,), rounding=rounding, scale=(2.0,)) for rounding in interpolation.ROUNDINGS),
        *(Resample((2,), (size,), mode, antialias=True) for mode in interpolation.MODES for size in (8, 48)),
        *(Resample((2,), (size,), mode, coordinates) for mode, coordinates, size in resamplings),
    ]
    return [
        *((op, [X]) for op in unary),
        *((Elementwise(name), pair) for name in ("multiply", "divide") for pair in ([X, one], [one, X])),
        *((kind(window, (24,)), [indices, y]) for kind in (PaddedIndices, TapIndices)),
        (BatchNormFixed(), [X, *np.abs(X[0, :, :4].T)]),
        (NamedResult("softplus", ()), [np.logaddexp(X, 0), X]),
        (BitCast(np.dtype(np.int64)), [X]),
        (Unrounded(), [X.astype(np.float16), X]),
        (StraightThrough(), [X, np.rint(X)]),
    ]


@functools.cache
def calls_named(name):
    return calls_of(RECORDS[name]) if name in RECORDS else rare_calls()


def run(op, arrays):
    with sw.config(exact=True), np.errstate(all="ignore"):
        return [np.asarray(result) for result in as_tuple(op(*arrays))]


def agree(a, b):
    tolerance = 1e-8 if a.real.itemsize == 8 else 2e-2
    return np.isclose(a.astype(complex), b.astype(complex), rtol=tolerance, atol=tolerance, equal_nan=True)


def redrawn(array, rng):
    if array.dtype.kind == "c":
        return np.asarray(redrawn(array.real, rng) + 1j * redrawn(array.imag, rng))
    return np.asarray(rng.standard_normal(array.shape), array.dtype) if array.dtype.kind == "f" else array


def check_linearity(op, arrays, rng):
    for group in op.linear_in:
        varied = [position for position in range(len(arrays)) if position in group]
        if any(arrays[position].dtype.char not in "dD" for position in varied):
            continue
        first, second = ([redrawn(x, rng) if i in varied else x for i, x in enumerate(arrays)] for _ in range(2))
        mixed = [np.asarray(0.5 * first[i] - 2 * second[i]) if i in varied else x for i, x in enumerate(arrays)]
        for y, a, b in zip(run(op, mixed), run(op, first), run(op, second), strict=True):
            finite = np.isfinite(a) & np.isfinite(b)
            assert agree(y[finite], 0.5 * a[finite] - 2 * b[finite]).all(), f"{op} is not linear in {varied}"


def check_reach(op, arrays, rng):
    """Changing one cell changes no result that is out of its reach."""
    axes, results = op.axis_map(*map(spec_of, arrays)), run(op, arrays)
    for position, (x, labels) in enumerate(zip(arrays, axes.inputs, strict=True)):
        assert len(labels) == x.ndim
        # With no label there is no claim, and a factorisation would refuse the NaN.
        if x.dtype.kind not in "fc" or not x.size or (op.takes_stacks and set(labels) == {None}):
            continue
        ends = [(0,) * x.ndim, tuple(size - 1 for size in x.shape)]
        cells = [*ends, *(tuple(rng.integers(x.shape)) for _ in range(12 if axes.reach else 2))]
        for cell, value in zip(cells, itertools.cycle((np.nan, 50.0, np.nan))):
            changed = x.copy()
            changed[cell] = value
            after = run(op, [*arrays[:position], changed, *arrays[position + 1 :]])
            for old, new, own in zip(results, after, axes.results, strict=True):
                assert len(own) == old.ndim
                for label in set(labels) & set(own) - {None}:
                    axis, reach = labels.index(label), axes.reach.get(label, Reach())
                    hit = np.nonzero(~agree(old, new))[own.index(label)]
                    distance = cell[axis] * reach.factor - hit * reach.stride
                    is_near = np.all((-reach.before <= distance) & (distance <= reach.after))
                    is_broadcast = x.shape[axis] == 1 and label not in axes.reach
                    assert is_near or is_broadcast, f"{op} reads further along axis {axis} of input {position}"


def check_shifts(op, arrays, rng):
    """Away from the ends, a shifted input gives a shifted result."""
    axes, results = op.axis_map(*map(spec_of, arrays)), run(op, arrays)
    for label in set(itertools.chain(*axes.inputs)) - {None}:
        before, after, stride, factor = axes.reach.get(label, Reach())
        along = [labels.index(label) if label in labels else None for labels in axes.inputs]
        size = max(x.shape[axis] for x, axis in zip(arrays, along, strict=True) if axis is not None)
        shifted = [x if axis is None else np.roll(x, stride, axis) for x, axis in zip(arrays, along, strict=True)]
        for old, new, own in zip(results, run(op, shifted), axes.results, strict=True):
            if label in own:
                axis = own.index(label)
                cells = np.arange(old.shape[axis] - factor)
                first, last = -((before - cells * stride) // factor), (cells * stride + after) // factor
                inside = cells[(first >= 0) & (last + stride < size)]
                assert agree(old.take(inside, axis), new.take(inside + factor, axis)).all(), f"{op} varies along {axis}"


def arranged(samples, sources):
    """The first of the samples with its axes in this order. An added axis holds them all."""
    if None not in sources:
        return samples[0].transpose(sources)
    return np.stack(samples).transpose([0 if axis is None else axis + 1 for axis in sources])


def check_new_axes(op, arrays, rng):
    if op.is_elementwise:
        arrays = [x.reshape((1,) * (max(x.ndim for x in arrays) - x.ndim) + x.shape) for x in arrays]
    axes, plain = op.axis_map(*map(spec_of, arrays)), list(range(arrays[0].ndim))
    samples = [arrays, [redrawn(x, rng) for x in arrays]]
    results = functools.cache(lambda: [run(op, sample) for sample in samples])  # Not every op takes any values.
    channels_moved = [(0, *plain[2:], 1), (0, plain[-1], *plain[1:-1])] if len(plain) > 2 else []
    shuffled = [tuple(rng.permutation(np.array(sources, object))) for sources in (plain, [None, *plain])]
    for order in (AxisOrder(sources, 2) for sources in (*channels_moved, *shuffled)):
        if moved := op.for_axes(order):
            given, expected = (
                [arranged(pair, order.of_operand(own, axes.inputs[0])) for own, *pair in zip(*side, strict=True)]
                for side in ((axes.inputs, *samples), (axes.results, *results()))
            )
            for y, reference in zip(run(moved, given), expected, strict=True):
                assert y.shape == reference.shape and agree(y, reference).all(), f"{moved} is not {op} for {order}"


def check_unchanged_input(op, arrays, rng):
    kept = op.unchanged_input(*(x.item() if x.size == 1 else None for x in arrays))
    if kept is not None and spec_of(y := run(op, arrays)[0]) == spec_of(arrays[kept]):
        assert agree(y, arrays[kept]).all(), f"{op} changes input {kept}"


def check_shape_only(op, arrays, rng):
    if op.reads_shape_only:
        for y, other in zip(run(op, arrays), run(op, [redrawn(arrays[0], rng), *arrays[1:]]), strict=True):
            assert agree(y, other).all(), f"{op} reads the values"


def check_facts(op, arrays):
    for check in (check_linearity, check_reach, check_shifts, check_new_axes, check_unchanged_input, check_shape_only):
        check(op, arrays, np.random.default_rng(1))  # Seed 0 would draw the same arrays again.


@pytest.mark.parametrize("name", [*RECORDS, "rare calls"])
def test_declared_facts_are_true(name):
    for op, arrays in calls_named(name):
        check_facts(op, arrays)


def test_every_op_that_declares_a_fact_is_checked():
    def declares(kind):
        facts = ("is_elementwise", "reads_shape_only", "linear_in", "unchanged_input", "axis_map", "for_axes")
        notes = any(hasattr(field.type, "__metadata__") for field in kind.__dataclass_fields__.values())
        return notes or any(getattr(kind, fact) is not getattr(Facts, fact) for fact in facts)

    ours = [kind for kind in OPS.values() if kind.__module__.startswith("stridewise.") and kind.is_saved]
    checked = {type(op) for name in [*RECORDS, "rare calls"] for op, _ in calls_named(name)}
    # That loop declares only the valid range of a field, which loading checks.
    assert {kind.name for kind in set(filter(declares, ours)) - checked} == {"resizing_loop"}


def narrower(op, x):
    axes = op.sliding(x)
    return axes._replace(reach={2: axes.reach[2]._replace(after=0)})


POOL = Window.parse("test", 1, 3, 1, 1)


@pytest.mark.parametrize(
    ("op", "fact", "claim", "message"),
    [
        (MaxPool(POOL), "linear_in", (ALL_INPUTS,), "is not linear"),
        (AvgPool(POOL), "axis_map", narrower, "reads further"),
        (MaxPool(POOL, indices="int64"), "axis_map", MaxPool.sliding, "varies along"),
        (Cumsum(2), "for_axes", lambda op, order: op, "is not Cumsum"),
        (Cumsum(2), "unchanged_input", sole_input, "changes input"),
        (Cumsum(2), "reads_shape_only", True, "reads the values"),
    ],
)
def test_a_false_claim_is_noticed(op, fact, claim, message, monkeypatch):
    check_facts(op, [X])
    monkeypatch.setattr(type(op), fact, claim)
    with pytest.raises(AssertionError, match=message):
        check_facts(op, [X])


def test_the_reach_of_a_network_on_unknown_sizes_is_in_plain_numbers():
    x = sw.Graph().placeholder("x", (1, 2, None))
    w = np.ones((2, 2, 3))
    nodes = sw.conv(x, w, padding="same"), sw.max_pool(x, 2), sw.conv_transpose(x, w, stride=2), sw.upsample(x, 2)
    found = [y.call.op.axis_map(*(node.spec for node in y.call.inputs)).reach for y in nodes]
    assert found == [{2: Reach(1, 1)}, {2: Reach(0, 1, 2)}, {2: Reach(2, 0, 1, 2)}, {2: Reach(2, 1, 1, 2)}]


def test_a_u_net_shows_which_cells_each_result_reads():
    rng, graph = np.random.default_rng(0), sw.Graph()
    x = graph.placeholder("x", (1, 2, None), np.float64)
    w, vectors = rng.standard_normal((2, 2, 3)), [np.ones(2)] * 4
    skip = np.tanh(sw.batch_norm(sw.conv(x, w, padding=1, padding_mode="reflect"), *vectors))
    low = sw.conv(sw.avg_pool(skip, 2), w, padding="same", dilation=2)
    ups = sw.upsample(low, 2, mode="linear"), sw.conv_transpose(low, w[..., :2], stride=2)
    y = sw.softmax(np.concatenate([*ups, skip[..., : 2 * low.shape[2]]], 1), 1).named("y")

    def read(node, axis, first, last):
        """The cells of x that these cells of the node may depend on."""
        if node.call.op is None:
            return set(range(first, last + 1)) if node is x else set()
        axes = node.call.op.axis_map(*(source.spec for source in node.call.inputs))
        label = axes.results[0][axis]
        assert label is not None, f"{node} reads a whole axis"
        before, after, stride, factor = axes.reach.get(label, Reach())
        cells = -((before - first * stride) // factor), (last * stride + after) // factor
        sources = zip(node.call.inputs, axes.inputs, strict=True)
        return set().union(*(read(source, own.index(label), *cells) for source, own in sources if label in own))

    image = rng.standard_normal((1, 2, 64))
    gradient = graph.run({x: image}, graph.gradients(y[0, 0, 31] + y[0, 4, 31], x))
    actual, declared = set(np.flatnonzero(next(iter(gradient.values()))[0, 0])), read(y, 2, 31, 31)
    assert actual <= declared and len(declared) <= len(actual) + 4
    with pytest.raises(AssertionError, match="reads a whole axis"):
        read(sw.layer_norm(y), 2, 31, 31)
