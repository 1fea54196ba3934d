"""Running the audited function on one case, and comparing what it gives with the right answer."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from stridewise.core.dtypes import native_order
from stridewise.testing.auditing.cases import Case, Stage
from stridewise.testing.auditing.draws import Array

Kind: TypeAlias = Literal["crash", "modified input", "shared result", "count", "shape", "dtype", "values"]

# Relative to the largest result on absolute values. That leaves room for Winograd and the FFT.
TOLERANCES = {"float32": 2e-5, "float64": 1e-12}
SHORT_SUM, MOST_DRIFT = 4000, 50

# Few libraries take these layouts, so refusing them is no fault. A wrong answer on them is one.
REFUSABLE_LAYOUTS = ("big-endian", "a field of packed records")


class Audited(NamedTuple):
    function: Callable[..., Any]
    vjp: Callable[..., Any] | None
    declines: tuple[type[BaseException], ...]


class Declined(Exception):
    """The audited function refused a call that it may refuse."""


@dataclass(frozen=True)
class Failure:
    """`position` says which result or gradient is wrong, and `got` holds them all where there are any."""

    case: Case
    stage: Stage
    kind: Kind
    message: str
    position: int = 0
    got: Sequence[Array] = ()
    expected: Sequence[Array] = ()
    tolerance: float = 0.0


def judge(audited: Audited, case: Case) -> Failure | None:
    for stage in case.stages:
        if failure := _judge_stage(audited, case, stage):
            return failure
    return None


def wrong_cells(got: Array, expected: Array, tolerance: float) -> Array:
    return np.asarray(~np.isclose(got, expected, rtol=0, atol=tolerance, equal_nan=True))


def relative_tolerance(case: Case) -> float:
    """Plain sums drift as they grow long, in the frameworks too. Lost precision shows on small calls anyway."""
    largest = max(array.size for array in case.arrays.values())
    return TOLERANCES[case.draw.dtype.name] * min(max(largest / SHORT_SUM, 1), MOST_DRIFT)


def largest_finite(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def result_name(case: Case, stage: Stage, position: int) -> str:
    if stage == "gradient":
        return f"the gradient for {case.floats[position]}"
    if len(case.results) == 1:
        return "the result"
    is_indices = case.results[position].dtype.kind == "i" and case.results[position].ndim
    return "the array of indices" if is_indices else f"result {position}"


def _judge_stage(audited: Audited, case: Case, stage: Stage) -> Failure | None:
    arrays = case.laid_out()
    try:
        earlier = _call_with_other_values(audited, case, stage, arrays) if case.called_before else []
        kept = [result.copy() for result in earlier]
        got = _call(audited, case, stage, arrays)
    except audited.declines:
        raise Declined from None
    except (Exception, SystemExit) as error:
        if any(layout.startswith(REFUSABLE_LAYOUTS) for layout in case.layouts.values()):
            raise Declined from None
        return Failure(case, stage, "crash", f"{'the vjp' if stage == 'gradient' else 'the call'} {_raised(error)}")

    for name, array in case.arrays.items():
        if name not in case.outputs and not _same(arrays[name], array):
            return Failure(case, stage, "modified input", f"the call modified its input {name}")
    # A result may be a view of an input, and then it changes with that input.
    for result, copy in zip(earlier, kept, strict=True):
        if not _same(result, copy) and not any(np.may_share_memory(result, array) for array in arrays.values()):
            return Failure(case, stage, "shared result", "the call overwrote the result of an earlier call")
    return _compare(case, stage, got)


def _call(audited: Audited, case: Case, stage: Stage, arrays: dict[str, Array]) -> list[Array]:
    args, kwargs = case.arguments(stage, arrays)
    if stage == "gradient" and audited.vjp:
        returned = audited.vjp(arrays["dy"], *args, **kwargs)
    else:
        returned = audited.function(*args, **kwargs)
    results = list(kwargs.get("outputs", returned if isinstance(returned, tuple | list) else [returned]))
    if stage == "gradient":
        # There may be an entry for an absent bias, or for an array of indices.
        while results and results[-1] is None:
            results.pop()
        if len(results) == len(case.inputs):
            results = [result for name, result in zip(case.inputs, results, strict=True) if name in case.floats]
    return [np.asarray(result) for result in results]


def _call_with_other_values(audited: Audited, case: Case, stage: Stage, arrays: dict[str, Array]) -> list[Array]:
    """Call on the same buffers with doubled values, which a function that caches by address or shape remembers."""
    changed = [arrays[name] for name in case.floats if arrays[name].flags.writeable]
    for array in changed:
        array *= 2
    results = _call(audited, case, stage, arrays)
    for array in changed:
        array /= 2
    return results


def _compare(case: Case, stage: Stage, got: list[Array]) -> Failure | None:
    expected = case.results if stage == "forward" else case.reference(stage)
    if len(got) != len(expected):
        what = "results" if stage == "forward" else f"gradients, for {', '.join(case.floats)}"
        return Failure(case, stage, "count", f"expected {len(expected)} {what}, but got {len(got)}")
    for position, (actual, right) in enumerate(zip(got, expected, strict=True)):
        if right.dtype.kind == "i" and not case.call.indices:
            continue
        name, tolerance = result_name(case, stage, position), _tolerance(case, right)
        kind: Kind
        if actual.shape != right.shape:
            kind, message = "shape", f"{name} has shape {actual.shape}, but should have {right.shape}"
        elif native_order(actual.dtype) != case.dtype_of(right) and not _is_size(actual, right):
            kind, message = "dtype", f"{name} has dtype {actual.dtype}, but should have {case.dtype_of(right)}"
        elif not wrong_cells(actual, right, tolerance).any():
            continue
        else:
            # Where terms cancel, rounding errors are relative to the terms and not to their sum.
            tolerance = max(tolerance, _tolerance(case, case.reference(stage, absolute=True)[position]))
            if not (wrong := wrong_cells(actual, right, tolerance)).any():
                continue
            kind, message = "values", _first_difference(name, actual, right, wrong)
        return Failure(case, stage, kind, message, position, got, expected, tolerance)
    return None


def _tolerance(case: Case, right: Array) -> float:
    if right.dtype.kind != "f":
        return 0.0
    return relative_tolerance(case) * max(largest_finite(right), case.call.least_scale)


def _is_size(actual: Array, right: Array) -> bool:
    """SystemDS returns sizes beside its matrices, and any kind of number will do for those."""
    return right.ndim == 0 and right.dtype.kind == "i" and actual.dtype.kind in "iuf"


def _same(a: Array, b: Array) -> bool:
    return np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f")


def _first_difference(name: str, actual: Array, right: Array, wrong: Array) -> str:
    index = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"{name} is wrong in {wrong.sum()} of {wrong.size} elements; at {list(index)} it is {actual[index]!s}, "
        f"but should be {right.astype(actual.dtype)[index]!s}"
    )


def _raised(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if frame.filename == __file__ else f" at {Path(frame.filename).name}:{frame.lineno}"
    return f"raised {type(error).__name__}{place}: {' '.join(str(error).split())[:400]}"
