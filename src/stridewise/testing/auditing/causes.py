"""Naming the cause of a failure, by experiment: what makes it go away, and which mistake gives the same answers."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from stridewise.testing.auditing.cases import CONTIGUOUS
from stridewise.testing.auditing.draws import Array
from stridewise.testing.auditing.judge import Failure, largest_finite, relative_tolerance, wrong_cells
from stridewise.testing.auditing.rivals import argument_rivals, op_rivals

# Whether the function is right once these choices have these ranks.
Experiment: TypeAlias = Callable[[Mapping[str, int]], bool]

VALUE_CAUSES = {
    "negative": "wrong on all-negative input",
    "hugely negative": "wrong on all-negative input of great size, as if the maximum started from a finite number",
    "tiny": "wrong on tiny values, as if an epsilon were added",
    "large": "wrong on large values",
    "-inf": "wrong where the input holds -inf",
    "inf": "wrong where the input holds inf",
    **dict.fromkeys(("ties", "constant", "repeated"), "wrong on ties or zeros"),
    **dict.fromkeys(("one NaN", "several NaNs"), "wrong where the input holds NaN"),
}

# The largest relative error that computing in the next narrower type explains, and that type.
NARROWER = {"float64": (1e-5, "float32"), "float32": (2e-2, "half precision")}

VECTOR_WIDTHS = (64, 32, 16, 8, 4)


def causes(smallest: Failure, witnesses: Sequence[Failure], passes: Experiment) -> list[str]:
    """`witnesses` are other failures of the same kind."""
    found = list(_layout_causes(smallest, passes))
    if smallest.case.called_before and smallest.kind == "values" and passes({"an earlier call": 0}):
        return [*found, "something is remembered from an earlier call on the same buffers, which held other values"]
    scaled = list(_scaled(smallest, witnesses)) if smallest.kind == "values" else []
    if smallest.kind == "values" and not scaled and (lost := _lost_precision(smallest, witnesses)):
        return [*found, lost]
    if smallest.kind in ("values", "shape"):
        for rivals in (op_rivals, argument_rivals):
            found += _best_rival(smallest, witnesses, rivals(smallest.case))
    if smallest.kind == "values":
        found += [*scaled, *_tail([smallest, *witnesses])]
    return [*found, *_value_causes(smallest, passes), *_size_causes(smallest, passes)]


def _layout_causes(failure: Failure, passes: Experiment) -> Iterator[str]:
    for name, layout in failure.case.layouts.items():
        if layout != CONTIGUOUS and passes({f"layout of {name}": 0}):
            role = "cotangent" if name == "dy" else "output" if name in failure.case.outputs else "input"
            need = {"read-only": "writable", "unaligned": "aligned", "big-endian": "native-endian"}
            yield f"right only on {need.get(layout, 'contiguous')} {role}: it fails with {name} as {layout!r}"


def _value_causes(failure: Failure, passes: Experiment) -> Iterator[str]:
    draw = failure.case.draw
    if draw.kind in VALUE_CAUSES and draw.choices["values"] and passes({"values": 0}):
        yield _nan_cause(failure) or VALUE_CAUSES[draw.kind]
    if passes({"dtype": 1 - draw.choices["dtype"]}):
        yield f"this call is wrong only in {draw.dtype}"


def _nan_cause(failure: Failure) -> str | None:
    if failure.kind != "values":
        return None
    got, expected = (np.isnan(arrays[failure.position]) for arrays in (failure.got, failure.expected))
    if (expected & ~got).any():
        return "NaN is dropped: a window that holds one must give NaN"
    return "NaN appears in results whose windows hold none" if (got & ~expected).any() else None


def _size_causes(failure: Failure, passes: Experiment) -> Iterator[str]:
    for name, rank in failure.case.draw.choices.items():
        is_size = name.startswith(("size", "batch", "channels", "filters", "kernel"))
        if is_size and rank >= min(VECTOR_WIDTHS) and passes({name: rank - 1}):
            what = f"{name.split()[0]} on spatial axis {name.split()[1]}" if " " in name else name
            yield f"right on smaller arrays: the fault goes away with one less of the {what}"


def _lost_precision(smallest: Failure, witnesses: Sequence[Failure]) -> str | None:
    dtype = smallest.case.draw.dtype.name
    limit, narrower = NARROWER[dtype]
    failures = [failure for failure in (smallest, *witnesses) if failure.case.draw.dtype == dtype]
    errors = [_relative_error(failure) for failure in failures]
    # Rounding is small, and touches many elements.
    if max(errors) < limit and any(_wrong(failure).mean() > 0.1 for failure in failures):
        return f"lost precision: a relative error of {errors[0]:.0e} in {dtype}, as if it were computed in {narrower}"
    return None


def _wrong(failure: Failure) -> Array:
    return wrong_cells(failure.got[failure.position], failure.expected[failure.position], failure.tolerance)


def _relative_error(failure: Failure) -> float:
    got, expected = failure.got[failure.position], failure.expected[failure.position]
    scale = failure.tolerance / relative_tolerance(failure.case)
    errors = np.abs(got - expected)[_wrong(failure)]
    return float(errors.max() / scale) if scale and np.isfinite(errors).all() else np.inf


def _best_rival(smallest: Failure, witnesses: Sequence[Failure], rivals: Mapping[str, Callable[..., Any]]) -> list[str]:
    """The first of the mistakes that explain the smallest failure and the most of the others, if over half."""
    scores = {
        cause: sum(_explains(rival, failure) for failure in witnesses)
        for cause, rival in rivals.items()
        if _explains(rival, smallest)
    }
    best = max(scores, key=scores.__getitem__, default=None)
    return [best] if best and 2 * scores[best] > len(witnesses) else []


def _explains(rival: Callable[..., Any], failure: Failure) -> bool:
    # A mistake often makes the call invalid, and then it explains nothing.
    with contextlib.suppress(ValueError):
        got, answer = failure.got[failure.position], failure.case.reference(failure.stage, rival)[failure.position]
        tolerance = relative_tolerance(failure.case) * largest_finite(answer) if got.dtype.kind == "f" else 0
        return got.shape == answer.shape and not wrong_cells(got, answer, max(tolerance, failure.tolerance)).any()
    return False


def _scaled(smallest: Failure, witnesses: Sequence[Failure]) -> Iterator[str]:
    pairs = [
        (failure.got[failure.position], failure.expected[failure.position], failure.tolerance)
        for failure in (smallest, *witnesses)
    ]
    factor = float(np.vdot(pairs[0][0], pairs[0][1]) / np.vdot(pairs[0][1], pairs[0][1]))
    if np.isfinite(factor) and not any(
        wrong_cells(got, factor * right, abs(factor) * room).any() for got, right, room in pairs
    ):
        yield f"the wrong array is {factor:.6g} times the right one"


def _tail(failures: Sequence[Failure]) -> Iterator[str]:
    """Whether every wrong element lies past the last whole vector of some axis, or of the flat array."""
    masks = [_wrong(failure) for failure in failures]
    fits = {}
    for axis in [*range(-1, -min(mask.ndim for mask in masks) - 1, -1), None]:
        rows = [mask.ravel() if axis is None else np.moveaxis(mask, axis, 0) for mask in masks]
        firsts = [int(np.nonzero(row)[0][0]) for row in rows]
        for width in VECTOR_WIDTHS:
            tails = [len(row) - len(row) % width for row in rows]
            lengths = [
                len(row) - tail for row, first, tail in zip(rows, firsts, tails, strict=True) if first == tail > 0
            ]
            if all(map(operator.ge, firsts, tails)) and max(lengths, default=0) > 1:
                fits[width, axis] = len(lengths)
    # One failure may start at a tail by chance, and a tail of one cell is also just the last cell.
    if max(fits.values(), default=0) > 1:
        width, axis = max(fits, key=fits.__getitem__)
        place = "the flat array" if axis is None else f"axis {axis}"
        yield f"wrong only on the vector tail: past the last multiple of {width} along {place}"
