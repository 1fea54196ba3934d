"""The tests that every op in records/ goes through. STRIDEWISE_EXAMPLES=10 runs ten times as many cases."""

import functools
import os

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import stridewise as sw
from stridewise.core.dtypes import is_float
from stridewise.testing import check_gradients, layouts, validate

from harness import all_records, any_layout, as_list, assert_close

RECORDS = all_records()
WINDOW_RECORDS = [record for record in RECORDS if record.batched_cases]
DIFFERENTIABLE = [record for record in RECORDS if record.order]
FLOAT_TYPES = (np.float32, np.float64, np.float16, bfloat16)
INTEGER_TYPES = (np.int8, np.uint8, np.int16, np.int64, np.bool_)
MAX_POOLS = ("max_pool", "adaptive_max_pool")


def for_each_case(records, dtypes=(np.float64,), share=1.0, batch=None):
    """Run `test(record, case, dtype, rng)` for each record, on a `share` of its number of examples."""

    def decorate(test):
        @pytest.mark.parametrize("record", records, ids=lambda record: record.name)
        def run(record):
            cases = record.cases if batch is None else record.batched_cases(batch)
            examples = record.examples * share * float(os.environ.get("STRIDEWISE_EXAMPLES", "1"))

            @settings(max_examples=max(3, round(examples)))
            @given(cases, st.sampled_from(dtypes), st.integers(0, 2**32))
            def one(case, dtype, seed):
                test(record, case, dtype, np.random.default_rng(seed))

            one()

        return run

    return decorate


def expected(record, case, arrays):
    with np.errstate(all="ignore"):
        return as_list(case.bind(record.reference)(*(array.astype(np.float64) for array in arrays)))


def traced(record, case, arrays):
    """The results and their pullback. On nodes, even a NumPy function runs our op."""
    return sw.vjp(lambda *nodes: as_list(case.bind(record.function)(*nodes)), *arrays)


def assert_all_close(results, references, dtype=None, exact=False):
    for result, reference in zip(results, references, strict=True):
        assert_close(result, reference, dtype if is_float(result.dtype) else None, exact)


@for_each_case(RECORDS, FLOAT_TYPES, share=2)
def test_matches_the_reference_in_any_layout(record, case, dtype, rng):
    arrays = case.draw(rng, dtype)
    views = [any_layout(array, rng) for array in arrays]
    results, _ = traced(record, case, views)
    assert_all_close(results, expected(record, case, arrays), dtype)
    if record.batched_cases:
        assert results[0].dtype == dtype
    for view, array in zip(views, arrays, strict=True):
        np.testing.assert_array_equal(view, array, "an input was changed")


@for_each_case([record for record in RECORDS if record.exact], (np.float32, np.float64))
def test_is_exact_on_whole_numbers(record, case, dtype, rng):
    arrays = case.draw(rng, dtype, whole=True)
    with sw.config(exact=True):
        results, _ = traced(record, case, arrays)
    assert_all_close(results, expected(record, case, arrays), exact=True)


@for_each_case(DIFFERENTIABLE, share=0.6)
def test_gradients_match_finite_differences(record, case, dtype, rng):
    arrays = [any_layout(array, rng) for array in case.draw(rng)]
    assume(any(array.size for array in arrays) and np.isfinite(expected(record, case, arrays)[0]).any())
    check_gradients(case.bind(record.function), *arrays, order=record.order)


@for_each_case(DIFFERENTIABLE, (np.float32, np.float16, bfloat16), share=0.6)
def test_narrow_gradients_keep_their_type_and_match_float64(record, case, dtype, rng):
    # Whole numbers tie alike in every type, so the same cells win.
    arrays = case.draw(rng, dtype, whole=bool(record.batched_cases))
    results, pullback = traced(record, case, [any_layout(array, rng) for array in arrays])
    cotangents = [np.asarray(rng.integers(-3, 4, result.shape)).astype(result.dtype) for result in results]
    gradients = pullback([any_layout(dy, rng) for dy in cotangents])
    _, wide_pullback = traced(record, case, [array.astype(np.float64) for array in arrays])
    assert [gradient.dtype for gradient in gradients] == [dtype] * len(arrays)
    assert_all_close(gradients, wide_pullback([dy.astype(np.float64) for dy in cotangents]))


@for_each_case(RECORDS, (np.float32, np.float64), share=0.4)
def test_validates_in_a_graph(record, case, dtype, rng):
    graph, arrays = sw.Graph(), case.draw(rng, dtype)
    shapes = [array.shape for array in arrays]
    if record.batched_cases and record.name != "col2im":
        # The batch and the spatial sizes are unknown until the graph is fed.
        channel_axis = len(shapes[0]) - 1 if case.kwargs["channels_last"] else 1
        shapes[0] = [size if axis == channel_axis else None for axis, size in enumerate(shapes[0])]
    nodes = [graph.placeholder(f"x{i}", shape, dtype) for i, shape in enumerate(shapes)]
    results, references = as_list(case.bind(record.function)(*nodes)), expected(record, case, arrays)
    checks = {
        result: functools.partial(assert_close, expected=reference, dtype=dtype if is_float(result.dtype) else None)
        for result, reference in zip(results, references, strict=True)
    }
    differentiable = record.order > 0 and np.isfinite(references[0]).any()
    validate(graph, dict(zip(nodes, arrays, strict=True)), checks, bool(differentiable))


@pytest.mark.parametrize(
    ("record", "bad"),
    [pytest.param(record, bad, id=f"{record.name}-{i}") for record in RECORDS for i, bad in enumerate(record.bad)],
)
def test_a_bad_call_is_refused_with_its_cause(record, bad):
    with pytest.raises(bad.error, match=bad.match):
        traced(record, bad.case, bad.case.draw(np.random.default_rng(0)))


@for_each_case(WINDOW_RECORDS, (np.float32, np.float64, np.float16), share=0.12)
def test_every_layout_gives_a_fresh_contiguous_result(record, case, dtype, rng):
    arrays = case.draw(rng, dtype)
    references = expected(record, case, arrays)
    for position, array in enumerate(arrays):
        for view, description in layouts(array):
            views = [*arrays[:position], view, *arrays[position + 1 :]]
            results = as_list(case.bind(record.function)(*views))
            assert_all_close(results, references)
            for result in results:
                assert type(result) is np.ndarray, description
                assert result.flags.c_contiguous and result.flags.writeable and result.dtype.isnative, description
                assert not any(np.may_share_memory(result, view) for view in views), description


@for_each_case(WINDOW_RECORDS, FLOAT_TYPES, share=0.6)
def test_out_is_filled_and_returned_in_any_layout(record, case, dtype, rng):
    arrays = case.draw(rng, dtype)
    plain = as_list(case.bind(record.function)(*arrays))
    outs = [view for view, _ in layouts(np.full_like(plain[0], 77)) if view.flags.writeable]
    for out in (outs[0], outs[rng.integers(1, len(outs))]):
        results = as_list(case.bind(record.function, out=out)(*arrays))
        assert results[0] is out
        assert_all_close(results, plain, dtype)


@for_each_case(WINDOW_RECORDS, (np.float32,), share=0.12)
def test_an_unfit_out_is_refused_and_left_alone(record, case, dtype, rng):
    arrays = case.draw(rng, dtype)
    shape = expected(record, case, arrays)[0].shape
    frozen = np.zeros(shape, dtype)
    frozen.flags.writeable = False
    unfit = [(np.zeros((*shape, 2), dtype), ValueError), (np.zeros(shape), TypeError), (frozen, ValueError)]
    for out, error in [*unfit, (np.zeros(shape).tolist(), TypeError)]:
        with pytest.raises(error, match="out "):
            case.bind(record.function, out=out)(*arrays)
        assert not np.any(out)
    with pytest.raises(TypeError, match="out= cannot be used"):
        sw.vjp(case.bind(record.function, out=np.zeros(shape, dtype)), *arrays)


@for_each_case(WINDOW_RECORDS, (np.float32, np.float64), share=0.4)
def test_out_may_overlap_an_input(record, case, dtype, rng):
    arrays = case.draw(rng, dtype)
    references, position = expected(record, case, arrays), rng.integers(len(arrays))
    shared = np.zeros(max(arrays[position].size, references[0].size) + 1, dtype)
    inside = shared[: arrays[position].size].reshape(arrays[position].shape)
    inside[...], arrays[position] = arrays[position], inside
    out = shared[rng.integers(min(2, inside.size)) :][: references[0].size].reshape(references[0].shape)
    assert_all_close(as_list(case.bind(record.function, out=out)(*arrays)), references)


@for_each_case(WINDOW_RECORDS, (np.float32, np.float64, np.float16), share=0.3, batch=0)
def test_an_empty_batch_gives_an_empty_result_and_zero_gradients(record, case, dtype, rng):
    arrays = case.draw(rng, dtype)
    results, pullback = traced(record, case, arrays)
    assert_all_close(results, expected(record, case, arrays))
    for gradient, array in zip(pullback([np.ones_like(result) for result in results]), arrays, strict=True):
        np.testing.assert_array_equal(gradient, np.zeros_like(array), strict=True)


@for_each_case(WINDOW_RECORDS, INTEGER_TYPES, share=0.6)
def test_integers_give_float64_but_keep_their_type_in_max_pooling(record, case, dtype, rng):
    arrays = [array.astype(dtype) for array in case.draw(rng, np.int64, whole=True)]
    results = as_list(case.bind(record.function)(*(any_layout(array, rng) for array in arrays)))
    references = expected(record, case, arrays)
    if record.name in MAX_POOLS:
        references[0] = np.maximum(references[0], 0 if dtype is np.bool_ else np.iinfo(dtype).min)
    assert results[0].dtype == (dtype if record.name in MAX_POOLS else np.float64)
    assert_all_close(results, references)


@for_each_case(WINDOW_RECORDS, share=0.3)
def test_mixed_types_follow_numpy(record, case, dtype, rng):
    types = (np.float16, np.float32, np.float64, np.int8, np.int32)
    arrays = [
        array.astype(types[rng.integers(3 if i == 0 else 5)]) for i, array in enumerate(case.draw(rng, whole=True))
    ]
    results = as_list(case.bind(record.function)(*arrays))
    assert results[0].dtype == np.result_type(*arrays)
    assert_all_close(results, expected(record, case, arrays))


@for_each_case(WINDOW_RECORDS, (np.float32, np.float64))
def test_nan_and_inf_reach_only_the_windows_that_hold_them(record, case, dtype, rng):
    arrays = case.draw(rng, dtype)
    arrays[0].flat[rng.integers(arrays[0].size, size=2)] = rng.choice([np.nan, np.inf, -np.inf], 2)
    results, references = as_list(case.bind(record.function)(*arrays)), expected(record, case, arrays)
    assert_all_close(results, references)


@for_each_case(WINDOW_RECORDS, share=0.12)
def test_arrays_that_are_not_numbers_are_refused(record, case, dtype, rng):
    arrays = case.draw(rng)
    for position, array in enumerate(arrays):
        for wrong in (np.ma.masked_less(array, 0), array.astype(object), array.astype(str)):
            with pytest.raises(TypeError, match=f"{record.name}: "):
                case.bind(record.function)(*arrays[:position], wrong, *arrays[position + 1 :])
