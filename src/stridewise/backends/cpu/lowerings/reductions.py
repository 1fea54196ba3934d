"""Kernels that sum over some axes of an array: sums and means, the softmax, and normalisation."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from stridewise.backends.cpu.buffers import NativeKernel, element
from stridewise.backends.cpu.lowerings.fused import epilogue
from stridewise.backends.cpu.native import native, options
from stridewise.core.backend import Normalization
from stridewise.core.deferred import Deferred
from stridewise.core.dims import Shape
from stridewise.core.dtypes import accumulator, is_float
from stridewise.core.formula import Formula
from stridewise.core.spec import Spec


def total(x: Spec, axes: Sequence[int], mean: bool, result: Spec) -> NativeKernel | None:
    # Integers go to float64 unrounded only up to a point, and their sums keep their type.
    if not is_float(x.dtype) or (grouping := _grouping(x, axes)) is None:
        return None
    dtype = accumulator(x.dtype)
    return NativeKernel(native.plan_sum(grouping, mean, options()), [dtype], [result], [dtype])


def later_total(x: Spec, axes: Sequence[int], mean: bool) -> Deferred | None:
    """The plan of `total` for float32 or float64, whose sizes may be unknown."""
    if (runs := _runs(x, axes)) is None:
        return None
    grouping = Deferred(native.Grouping, element(x.dtype), *[Deferred(math.prod, run) for run in runs])
    return Deferred(native.plan_sum, grouping, mean, Deferred(options))


def softmax(result: Spec, axis: int, log: bool) -> NativeKernel | None:
    if (grouping := _grouping(result, (axis,))) is None:
        return None
    dtype = accumulator(result.dtype)
    return NativeKernel(native.plan_softmax(grouping, log, options()), [dtype], [result], [dtype])


def normalize(
    kind: Normalization,
    axes: Sequence[int],
    eps: float,
    results: Sequence[Spec],
    formula: Formula | None = None,
    operands: Sequence[Spec] = (),
) -> NativeKernel | None:
    """`formula` is an epilogue: of the first result, and then `operands`."""
    if (grouping := _grouping(results[0], axes)) is None:
        return None
    dtype = accumulator(results[0].dtype)
    finish = epilogue(formula, [results[0], *operands]) if formula else None
    if formula and not finish:
        return None
    plan = native.plan_normalization(grouping, native.Normalization[kind], eps, finish, options())
    dtypes = [dtype] * (len(plan.input_bytes) - len(operands)) + [operand.dtype for operand in operands]
    return NativeKernel(plan, dtypes, results, [dtype] * len(results))


def _grouping(x: Spec, axes: Sequence[int]) -> Any | None:
    runs = _runs(x, axes)
    return runs and native.Grouping(element(accumulator(x.dtype)), *map(math.prod, runs))


def _runs(x: Spec, axes: Sequence[int]) -> list[Shape] | None:
    """The sizes of `x` as [outer][rows][kept][run], where `axes` make up the rows and the run, if it can be seen so."""
    if 0 in x.shape:
        return None
    summed = [(axis in axes, size) for axis, size in enumerate(x.shape) if size != 1]
    runs = [tuple([size for _, size in run]) for _, run in itertools.groupby(summed, lambda pair: pair[0])]
    if not (summed and summed[-1][0]):
        runs.append(())
    return [()] * (4 - len(runs)) + runs if len(runs) <= 4 else None
