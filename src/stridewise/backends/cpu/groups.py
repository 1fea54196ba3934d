"""Kernels that sum over some axes of an array: sums and means, the softmax, and normalisation."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from stridewise.backends.cpu.buffers import NativeKernel, element
from stridewise.backends.cpu.fused import epilogue
from stridewise.backends.cpu.native import native, options
from stridewise.core.backend import Normalization
from stridewise.core.dims import known
from stridewise.core.dtypes import DType, accumulator, is_float
from stridewise.core.formula import Formula
from stridewise.core.spec import Spec


def total(x: Spec, axes: Sequence[int], mean: bool, result: Spec) -> NativeKernel | None:
    # Integers go to float64 unrounded only up to a point, and their sums keep their type.
    if not is_float(x.dtype) or (sizes := _group_sizes(x, axes)) is None:
        return None
    dtype = accumulator(x.dtype)
    return NativeKernel(native.plan_sum(_grouping(dtype, sizes), mean, options()), [dtype], [result], [dtype])


def softmax(result: Spec, axis: int, log: bool) -> NativeKernel | None:
    if (sizes := _group_sizes(result, (axis,))) is None:
        return None
    dtype = accumulator(result.dtype)
    return NativeKernel(native.plan_softmax(_grouping(dtype, sizes), log, options()), [dtype], [result], [dtype])


def normalize(
    kind: Normalization,
    axes: Sequence[int],
    eps: float,
    results: Sequence[Spec],
    formula: Formula | None = None,
    operands: Sequence[Spec] = (),
) -> NativeKernel | None:
    """`formula` is an epilogue: of the first result, and then `operands`."""
    if (sizes := _group_sizes(results[0], axes)) is None:
        return None
    dtype = accumulator(results[0].dtype)
    finish = epilogue(formula, [results[0], *operands]) if formula else None
    if formula and not finish:
        return None
    plan = native.plan_normalization(_grouping(dtype, sizes), native.Normalization[kind], eps, finish, options())
    dtypes = [dtype] * (len(plan.input_bytes) - len(operands)) + [operand.dtype for operand in operands]
    return NativeKernel(plan, dtypes, results, [dtype] * len(results))


def _group_sizes(x: Spec, axes: Sequence[int]) -> list[int] | None:
    """`x` as [outer][rows][kept][run], where `axes` make up the rows and the run, if it can be seen so."""
    if 0 in x.shape:
        return None
    summed = [(axis in axes, size) for axis, size in enumerate(known(x.shape)) if size != 1]
    sizes = [math.prod(size for _, size in run) for _, run in itertools.groupby(summed, lambda pair: pair[0])]
    if not (summed and summed[-1][0]):
        sizes.append(1)
    return [1] * (4 - len(sizes)) + sizes if len(sizes) <= 4 else None


def _grouping(dtype: DType, sizes: Sequence[int]) -> Any:
    return native.Grouping(element(dtype), *sizes)
