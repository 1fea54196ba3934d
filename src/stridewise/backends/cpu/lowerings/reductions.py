"""Kernels that sum over some axes of an array: sums and means, the softmax, and normalisation."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.backends.cpu.buffers import DeferredKernel, NativeKernel, element
from stridewise.backends.cpu.deferred import Deferred
from stridewise.backends.cpu.lowerings import lowers, lowers_any_size
from stridewise.backends.cpu.lowerings.fused import epilogue
from stridewise.backends.cpu.native import native, options
from stridewise.backends.cpu.ops import SumOfProducts, WithEpilogue
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dtypes import INT64, accumulator, is_float
from stridewise.core.op import as_tuple
from stridewise.core.spec import Spec
from stridewise.ops.math.log_space import LogProbabilities
from stridewise.ops.math.reduce import ArgReduce, Reduce, SumTo
from stridewise.ops.nn.activations import Softmax
from stridewise.ops.nn.normalization import BatchNorm, BatchNormFixed, BatchNormGrad, LayerNorm, LayerNormGrad

_NORMALIZATIONS = {
    LayerNorm: "layer",
    LayerNormGrad: "layer_grad",
    BatchNorm: "batch",
    BatchNormFixed: "fixed",
    BatchNormGrad: "batch_grad",
}


@lowers_any_size(Reduce)
def reduce(op: Reduce, inputs: Sequence[Spec], results: Sequence[Spec]) -> DeferredKernel | None:
    # Integers go to float64 unrounded only up to a point, and their sums keep their type.
    if op.function == "prod" or not is_float(inputs[0].dtype):
        return None
    if (grouping := _grouping(inputs[0], op.axes)) is None:
        return None
    dtype = accumulator(inputs[0].dtype)
    if op.function in ("sum", "mean"):
        plan = Deferred(native.plan_sum, grouping, op.function == "mean", Deferred(options))
    else:
        plan = Deferred(native.plan_extremes, grouping, op.function == "max", False, Deferred(options))
    return DeferredKernel(plan, [dtype], results, [dtype])


@lowers_any_size(SumOfProducts)
def sum_of_products(op: SumOfProducts, inputs: Sequence[Spec], results: Sequence[Spec]) -> DeferredKernel | None:
    if (grouping := _grouping(inputs[0], op.op.axes)) is None:
        return None
    plan = Deferred(native.plan_sum_of_products, grouping, op.op.function == "mean", Deferred(options))
    return DeferredKernel(plan, [x.dtype for x in inputs], results, [results[0].dtype])


@lowers(ArgReduce)
def arg_reduce(op: ArgReduce, x: Spec) -> NativeKernel | None:
    if not is_float(x.dtype) or int(x.shape[op.axis]) >= 2**31 or (grouping := _grouping(x, (op.axis,))) is None:
        return None
    plan = native.plan_extremes(grouping.resolve(), op.function == "argmax", True, options())
    return NativeKernel(plan, [accumulator(x.dtype)], [op.infer(x)], [INT64])


@lowers(SumTo)
def sum_to(op: SumTo, x: Spec) -> NativeKernel | None:
    axes = tuple(axis for axis, size in enumerate(op.shape) if size != x.shape[axis])
    kernel = reduce(Reduce("sum", axes), [x], [op.infer(x)]) if axes else None
    return kernel.resolve() if kernel else None


@lowers(Softmax)
def softmax(op: Softmax, x: Spec) -> NativeKernel | None:
    result = op.infer(x)
    if (grouping := _grouping(result, (op.axis,))) is None:
        return None
    dtype = accumulator(result.dtype)
    return NativeKernel(native.plan_softmax(grouping.resolve(), op.log, options()), [dtype], [result], [dtype])


@lowers(LogProbabilities)
def log_probabilities(op: LogProbabilities, x: Spec) -> Kernel | None:
    log_softmax, first_class = softmax(Softmax(op.axis, log=True), x), (slice(None),) * op.axis + (0,)
    if log_softmax is None:
        return None

    def run(logits: Array) -> Array:
        logs = log_softmax(logits)
        # A row whose largest is infinite comes out all NaN, so one class tells.
        return op.continued(logs, logits) if np.isnan(logs[first_class]).any() else logs

    return FunctionKernel(run, log_softmax.algorithm)


@lowers(*_NORMALIZATIONS, WithEpilogue)
def normalize(op: Any, *inputs: Spec) -> Kernel | None:
    whole = op if isinstance(op, WithEpilogue) else WithEpilogue(op, len(inputs))
    op, results, operands = whole.op, as_tuple(op.infer(*inputs)), inputs[whole.arity :]
    axes = op.axes if isinstance(op, LayerNorm | LayerNormGrad) else op.axes(inputs[0])
    grouping = _grouping(results[0], axes)
    finish = whole.epilogue and epilogue(whole.epilogue.formula, [results[0], *operands])
    if not grouping or (whole.epilogue and not finish):
        return None
    if isinstance(op, LayerNormGrad) and axes and max(axes) - min(axes) >= len(axes):
        return None  # Its kernel needs neighbouring axes.
    dtype = accumulator(results[0].dtype)
    kind = native.Normalization[_NORMALIZATIONS[type(op)]]
    plan = native.plan_normalization(grouping.resolve(), kind, op.eps, finish and finish.resolve(), options())
    dtypes = [dtype] * whole.arity + [operand.dtype for operand in operands]
    return NativeKernel(plan, dtypes, results, [dtype] * len(results))


def _grouping(x: Spec, axes: Sequence[int]) -> Deferred | None:
    """`x` as [outer][rows][kept][run], where `axes` make up the rows and the run, if it can be seen so."""
    summed = [(axis in axes, size) for axis, size in enumerate(x.shape) if size != 1]
    runs = [tuple([size for _, size in run]) for _, run in itertools.groupby(summed, lambda pair: pair[0])]
    if not (summed and summed[-1][0]):
        runs.append(())
    if 0 in x.shape or len(runs) > 4:
        return None
    sizes = [Deferred(math.prod, run) for run in [()] * (4 - len(runs)) + runs]
    return Deferred(native.Grouping, element(accumulator(x.dtype)), *sizes)
