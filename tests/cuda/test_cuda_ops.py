"""The CPU's reference tests, on device arrays. STRIDEWISE_EXAMPLES=10 runs ten times as many cases."""

import os
import re
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import stridewise as sw
from stridewise.core.dtypes import is_float

from harness import Case, all_records, as_list, assert_close

RECORDS = [record for record in all_records() if not record.cpu_only]
WINDOW_RECORDS = [record for record in RECORDS if record.batched_cases]
FLOAT_TYPES = (np.float32, np.float64, np.float16, bfloat16)


def for_each_case(records, dtypes, share=1.0, batch=None):
    """Run `test(record, case, dtype, rng)`, which must never wait for the device, and compare what it yields."""

    def decorate(test):
        @pytest.mark.parametrize("record", records, ids=lambda record: record.name)
        def run(record, cupy, waits):
            examples = record.examples * share * float(os.environ.get("STRIDEWISE_EXAMPLES", "1"))
            cases = record.cases if batch is None else record.batched_cases(batch)

            @settings(max_examples=max(3, round(examples)))
            @given(cases, st.sampled_from(dtypes), st.integers(0, 2**32))
            def one(case, dtype, seed):
                with waits() as found:
                    comparisons = list(test(record, case, dtype, np.random.default_rng(seed)))
                assert record.waits or not found
                for results, references, options in comparisons:
                    assert_all_close(results, references, **options)

            one()

        return run

    return decorate


def assert_all_close(results, references, dtype=None, exact=False):
    for result, reference in zip(results, references, strict=True):
        assert type(result) is sys.modules["cupy"].ndarray
        assert_close(result.get(), reference, dtype if is_float(result.dtype) else None, exact)


def placed(array, rng):
    """`array` on the device in one of the layouts that CuPy can have, with NaN round and between its elements."""
    cupy = sys.modules["cupy"]
    order = rng.permutation(array.ndim) if rng.integers(2) else np.arange(array.ndim)
    steps = rng.choice([1, -1, 2, -2], array.ndim) if rng.integers(3) else np.ones(array.ndim, int)
    margin = int(rng.integers(2)) if array.ndim < 7 else 0
    shape = [n * abs(step) + 2 * margin for n, step in zip(array.shape, steps, strict=True)]
    filler = np.iinfo(array.dtype).max if array.dtype.kind in "iu" else np.nan
    parent = cupy.full([int(shape[axis]) for axis in order], filler, array.dtype.newbyteorder("="))
    view = parent.transpose(np.argsort(order).tolist())[..., *[slice(margin, -margin or None)] * array.ndim]
    view = view[..., *(slice(None, None, int(step)) for step in steps)]
    view[...] = cupy.asarray(array)
    return view


def moved(case, rng):
    """The case with its fixed arrays on the device."""

    def move(value):
        return placed(value, rng) if type(value) is np.ndarray and value.ndim else value

    return Case(*map(move, case.args), **{name: move(value) for name, value in case.kwargs.items()})


def expected(record, case, arrays):
    with np.errstate(all="ignore"):
        return as_list(case.bind(record.reference)(*(array.astype(np.float64) for array in arrays)))


def traced(record, case, arrays):
    return sw.vjp(lambda *nodes: as_list(case.bind(record.function)(*nodes)), *arrays)


def traced_on_device(record, case, arrays, rng):
    return traced(record, moved(case, rng), [placed(array, rng) for array in arrays])


def on_device(record, case, arrays, rng, **more):
    return as_list(moved(case, rng).bind(record.function, **more)(*(placed(array, rng) for array in arrays)))


def whole_like(arrays, rng):
    return [np.asarray(rng.integers(-3, 4, array.shape)).astype(array.dtype) for array in arrays]


@for_each_case(RECORDS, FLOAT_TYPES)
def test_cuda_matches_the_reference_in_any_layout(record, case, dtype, rng):
    arrays = case.draw(rng, dtype)
    views = [placed(array, rng) for array in arrays]
    results, _ = traced(record, moved(case, rng), views)
    if record.batched_cases:
        assert results[0].dtype == dtype and all(result.flags.c_contiguous for result in results)
    yield results, expected(record, case, arrays), {"dtype": dtype}
    yield views, arrays, {"exact": True}


@for_each_case([record for record in WINDOW_RECORDS if record.exact], (np.float32, np.float64), share=0.6)
def test_cuda_is_exact_on_whole_numbers(record, case, dtype, rng):
    arrays = case.draw(rng, dtype, whole=True)
    yield on_device(record, case, arrays, rng), expected(record, case, arrays), {"exact": True}


@for_each_case([record for record in RECORDS if record.order], FLOAT_TYPES, share=0.6)
def test_cuda_gradients_match_the_cpus_in_float64(record, case, dtype, rng):
    # test_ops.py checks those against finite differences. Whole numbers tie alike in every type.
    arrays = case.draw(rng, dtype, whole=bool(record.batched_cases))
    results, pullback = traced_on_device(record, case, arrays, rng)
    cotangents = whole_like(results, rng)
    gradients = pullback([placed(dy, rng) for dy in cotangents])
    assert [gradient.dtype for gradient in gradients] == [dtype] * len(arrays)
    _, wide_pullback = traced(record, case, [array.astype(np.float64) for array in arrays])
    yield gradients, wide_pullback([dy.astype(np.float64) for dy in cotangents]), {}


@for_each_case([record for record in RECORDS if record.order > 1], (np.float64,), share=0.2)
def test_cuda_second_gradients_match_the_cpus(record, case, dtype, rng):
    arrays = case.draw(rng)
    cotangents, directions = whole_like(traced(record, case, arrays)[0], rng), whole_like(arrays, rng)

    def second(case, arrays, cotangents, directions):
        _, pullback = sw.vjp(lambda xs, dys: list(traced(record, case, xs)[1](dys)), arrays, cotangents)
        of_arrays, of_cotangents = pullback(directions)
        return [*of_arrays, *of_cotangents]

    if all(is_float(dy.dtype) for dy in cotangents):
        given = [[placed(array, rng) for array in group] for group in (arrays, cotangents, directions)]
        yield second(moved(case, rng), *given), second(case, arrays, cotangents, directions), {}


@for_each_case(RECORDS, (np.float32, np.float64), share=0.2)
def test_cuda_feeds_take_a_graph_with_host_constants_to_the_device(record, case, dtype, rng):
    graph, arrays = sw.Graph(), case.draw(rng, dtype)
    nodes = [graph.placeholder(f"x{i}", array.shape, dtype) for i, array in enumerate(arrays)]
    results = as_list(case.bind(record.function)(*nodes))
    gradients = graph.gradients(results[0], nodes) if record.order else []

    def run(outputs, arrays):
        values = graph.run(dict(zip(nodes, arrays, strict=True)), outputs)
        return [values[node.name] for node in outputs]

    found = run([*results, *gradients], [placed(array, rng) for array in arrays])
    yield found, [*expected(record, case, arrays), *run(gradients, arrays)], {"dtype": dtype}


@pytest.mark.parametrize("record", [record for record in RECORDS if record.bad], ids=lambda record: record.name)
def test_cuda_bad_calls_are_refused_or_with_an_index_out_of_range_give_nan(record, cupy):
    rng = np.random.default_rng(0)
    for bad in record.bad:
        try:
            results, _ = traced_on_device(record, bad.case, bad.case.draw(rng), rng)
        except bad.error as error:
            assert re.search(bad.match, str(error))
        else:
            assert np.isnan(results[0].get()).any(), bad


@for_each_case([record for record in all_records() if record.cpu_only], (np.float32,), share=0.1)
def test_cuda_refuses_what_runs_only_on_the_cpu(record, case, dtype, rng):
    with pytest.raises(TypeError, match="only on the CPU"):
        traced_on_device(record, case, case.draw(rng, dtype), rng)
    return []


@for_each_case(WINDOW_RECORDS, FLOAT_TYPES, share=0.2)
def test_cuda_out_is_filled_and_returned_in_any_layout(record, case, dtype, rng):
    arrays = case.draw(rng, dtype)
    references = expected(record, case, arrays)
    out = placed(np.full(references[0].shape, 77, dtype), rng)
    results = on_device(record, case, arrays, rng, out=out)
    assert results[0] is out
    yield results, references, {"dtype": dtype}


@for_each_case(WINDOW_RECORDS, (np.float32, np.float16), share=0.15, batch=0)
def test_cuda_empty_batches_give_empty_results_and_zero_gradients(record, case, dtype, rng):
    arrays = case.draw(rng, dtype)
    results, pullback = traced_on_device(record, case, arrays, rng)
    yield results, expected(record, case, arrays), {}
    yield pullback([np.ones_like(result) for result in results]), map(np.zeros_like, arrays), {"exact": True}


def test_cuda_indexing_an_empty_batch_does_not_wait(cupy, waits):
    x, index = cupy.zeros((0, 3), np.float32), cupy.asarray(np.array([2, 2]))
    with waits() as found:
        y, pullback = sw.vjp(lambda x: np.pad(x[:, index], ((0, 0), (1, 1)), "reflect"), x)
        (dx,) = pullback(y)
    assert (y.shape, dx.shape, found) == ((0, 4), (0, 3), [])


@for_each_case(WINDOW_RECORDS, (np.int8, np.uint8, np.int32, np.int64, np.bool_), share=0.3)
def test_cuda_integers_give_float64_but_keep_their_type_in_max_pooling(record, case, dtype, rng):
    arrays = [array.astype(dtype) for array in case.draw(rng, np.int64, whole=True)]
    results, references = on_device(record, case, arrays, rng), expected(record, case, arrays)
    if keeps_type := record.name.endswith("max_pool"):
        references[0] = np.maximum(references[0], 0 if dtype is np.bool_ else np.iinfo(dtype).min)
    assert results[0].dtype == (dtype if keeps_type else np.float64)
    yield results, references, {}


@for_each_case(WINDOW_RECORDS, (np.float64,), share=0.2)
def test_cuda_mixed_types_follow_numpy(record, case, dtype, rng):
    types = (np.float16, np.float32, np.float64, np.int8, np.int32)
    arrays = [array.astype(types[rng.integers(5 if i else 3)]) for i, array in enumerate(case.draw(rng, whole=True))]
    results = on_device(record, case, arrays, rng)
    assert results[0].dtype == np.result_type(*arrays)
    yield results, expected(record, case, arrays), {}


@for_each_case(WINDOW_RECORDS, (np.float32, np.float64), share=0.5)
def test_cuda_nan_and_inf_reach_only_the_windows_that_hold_them(record, case, dtype, rng):
    arrays = case.draw(rng, dtype)
    arrays[0].flat[rng.integers(arrays[0].size, size=2)] = rng.choice([np.nan, np.inf, -np.inf], 2)
    yield on_device(record, case, arrays, rng), expected(record, case, arrays), {}
