"""`jvp` and `vmap` of each op, on every call that the records and their gradients make."""

import functools
import itertools

import numpy as np
import pytest
from test_facts import RECORDS, agree, calls_named

import stridewise as sw
from stridewise.core.dtypes import is_differentiable
from stridewise.core.op import as_tuple
from stridewise.core.values import spec_of
from stridewise.ir.tracing import trace
from stridewise.ops.array.selection import NonZero
from stridewise.ops.general import AsSizes
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.math.scalar_functions import FUNCTIONS
from stridewise.ops.nn.suppression import NonMaxSuppression
from stridewise.ops.quantized.codes import StraightThrough

NAMES = [*RECORDS, "rare calls", "no floats", "only in graphs"]


@functools.cache
def calls(name):
    """Some of each op that the record calls."""
    if name == "no floats":  # These leave a tape, and so the records never call them.
        kinds = {
            "bits": np.array([1, 2, 5]),
            "bool": np.array([True, False, False]),
            "compare": np.array([1, np.inf, 0]),
        }
        flat = {name: f for name, f in FUNCTIONS.items() if f.domain in kinds}
        return [
            (Elementwise(name), [np.roll(kinds[f.domain], n) for n in range(len(f.rules))]) for name, f in flat.items()
        ]
    if name == "only in graphs":
        x, boxes = np.array([0.3, -1.2, 70.0]), np.array([[[0.0, 0, 1, 1], [0, 0, 1, 2], [3, 3, 4, 4]]])
        return [
            (NonZero(), [x > 0]),
            (AsSizes("a size", False, ("n",)), [np.array(3)]),
            (NonMaxSuppression(), [boxes, x[None, None], np.array(2), np.array(0.25)]),
            (StraightThrough(8), [x, np.rint(x), np.array(0.5), np.array(1, np.int8)]),
        ]
    by_op = {}
    for op, arrays in calls_named(name):
        by_op.setdefault(op.label, []).append((op, arrays))
    return [call for same in by_op.values() for call in same[-4:]]


def subsets(positions, rng):
    """All of them, the first, and some others."""
    some = [s for size in range(1, len(positions)) for s in itertools.combinations(positions[:6], size)]
    return {tuple(positions), tuple(positions[:1]), *(some[i] for i in rng.permutation(len(some))[:2])} - {()}


def of_some(op, arrays, positions):
    def f(*given):
        chosen = dict(zip(positions, given, strict=True))
        return list(as_tuple(op(*(chosen.get(position, x) for position, x in enumerate(arrays)))))

    return f


def like(array, rng):
    parts = rng.standard_normal((2, *array.shape))
    return np.asarray(parts[0] + 1j * parts[1] if array.dtype.kind == "c" else parts[0], array.dtype)


def inner_product(a, b):
    return sum(np.vdot(x.astype(complex), y.astype(complex)).real for x, y in zip(a, b, strict=True))


def check_jvp(op, arrays, rng):
    """It is the adjoint of the gradient, which test_ops.py compares with finite differences."""
    for positions in subsets([at for at, x in enumerate(arrays) if is_differentiable(x.dtype)], rng):
        f, primals = of_some(op, arrays, positions), [arrays[at] for at in positions]
        tangents = [like(x, rng) for x in primals]
        if op.name == "roi_pool" and op.kind == "max_term" and 1 in positions:
            with pytest.raises(TypeError, match="no gradient by the boxes"):
                sw.jvp(f, primals, tangents)
            continue
        (results, pushed), (expected, pullback) = sw.jvp(f, primals, tangents), sw.vjp(f, *primals)
        for y, dy, reference in zip(results, pushed, expected, strict=True):
            assert spec_of(y) == spec_of(dy) == spec_of(reference) and agree(y, reference).all()
        cotangents = [like(y, rng) for y in results]
        backward = inner_product(pullback(cotangents), tangents)
        if np.isfinite(backward) and all(np.isfinite(y).all() for y in results):
            is_wide = all(x.real.itemsize == 8 for x in (*primals, *results) if is_differentiable(x.dtype))
            assert np.isclose(inner_product(pushed, cotangents), backward, *[1e-8 if is_wide else 3e-2] * 2), op


def other_example(x):
    """Values that suit whatever `x` suits."""
    return np.asarray(
        (x[::-1] if x.ndim else x) * (x.dtype.type(0.875) if is_differentiable(x.dtype) else True), x.dtype
    )


def check_vmap(op, arrays, rng):
    if op.new_sizes and op.name != "cond":
        with pytest.raises(TypeError, match="decide a size"):
            sw.vmap(op)(*[x[None] for x in arrays])
        return
    for positions in subsets(range(len(arrays)), rng) if op.name != "unrounded" else [(0, 1)]:  # Both are one value.
        f, first = of_some(op, arrays, positions), [arrays[at] for at in positions]
        others = [2 * x for x in first] if op.name == "cholesky" else [*map(other_example, first)]  # Still definite.
        examples = [first, others, first]
        axes = [int(rng.integers(x.ndim + 1)) for x in first]
        results = sw.vmap(f, axes)(*map(np.stack, zip(*examples, strict=True), axes))
        for y, rows in zip(results, zip(*(f(*example) for example in examples), strict=True), strict=True):
            assert spec_of(y) == spec_of(np.stack(rows)) and agree(y, np.stack(rows)).all(), (op, positions)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("check", [check_jvp, check_vmap])
def test_every_call(check, name):
    rng = np.random.default_rng(1)
    with np.errstate(all="ignore"), sw.config(exact=True):
        for op, arrays in calls(name):
            check(op, arrays, rng)


@pytest.mark.parametrize("name", [name for name, record in RECORDS.items() if record.batched_cases])
def test_vmap_of_a_window_op_is_one_call(name):
    rng = np.random.default_rng(1)
    for op, arrays in calls(name):
        for positions in subsets(range(len(arrays)), rng) if ".ops.window." in type(op).__module__ else ():
            specs = [spec_of(np.stack([arrays[at]] * 2)) for at in positions]
            steps = trace(sw.vmap(of_some(op, arrays, positions)), specs).function.steps
            assert sum(type(step.op) is type(op) for step in steps) == 1, (op, positions)


def test_a_wrong_rule_is_noticed(monkeypatch):
    op, arrays = next(
        call for call in calls("cumsum") if call[0].name == "cumsum" and call[1][0].shape[call[0].axis] > 1
    )
    monkeypatch.setattr(type(op), "is_elementwise", True)
    with pytest.raises(AssertionError):
        check_vmap(op, arrays, np.random.default_rng(1))
