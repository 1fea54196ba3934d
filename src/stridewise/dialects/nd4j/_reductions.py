"""Reductions, clipping by a norm, and the squared-error loss."""

from collections.abc import Callable

import numpy as np

from stridewise.core.dtypes import FLOAT64, float_result
from stridewise.core.node import Value
from stridewise.dialects.nd4j._request import NULLABLE, Request, named, pull_back
from stridewise.ops.array.casts import cast, narrowed, widened
from stridewise.ops.general import parse_axes
from stridewise.ops.math.statistics import clip_by_norm, logsumexp, vector_norm
from stridewise.ops.nn.losses import Reduction, squared_error

# By ND4J's code.
REDUCTIONS: tuple[Reduction, ...] = ("none", "sum", "mean_by_weight", "mean_by_nonzero_weight_count")

AlongAxes = Callable[[Request, Value, tuple[int, ...]], Value]


def _along_axes(name: str, backward: bool = True) -> Callable[[AlongAxes], AlongAxes]:
    """Enrol `function(request, x, axes)` and its `_bp`. Only a reduction takes its axes from an input."""

    def enrol(function: AlongAxes) -> AlongAxes:
        @named(name)
        def forward(request: Request) -> Value:
            (x,) = request.take("x")
            from_input = len(request.inputs) > 1 and name.startswith("reduce")
            listed = request.listed(1, "axes") if from_input else request.integers()
            return function(request, x, parse_axes(request.name, listed or None, x.ndim))

        def gradient(request: Request) -> tuple[Value, ...]:
            _, g = request.take("x", "g")
            return pull_back(request.without_input(1), forward, 1, g)

        if backward:
            named(f"{name}_bp")(gradient)
        return function

    return enrol


@_along_axes("reduce_norm1")
@_along_axes("reduce_norm2")
def _norm(request: Request, x: Value, axes: tuple[int, ...]) -> Value:
    return vector_norm(x, axis=axes, keepdims=request.switch(0, "keepDims"), ord=1 if "norm1" in request.name else 2)


@_along_axes("reduce_stdev")
def _stdev(request: Request, x: Value, axes: tuple[int, ...]) -> Value:
    corrected = request.switch(1, "biasCorrected")
    return narrowed(np.std(widened(x), axes, ddof=int(corrected), keepdims=request.switch(0, "keepDims")), x)


@_along_axes("reduce_logsumexp", backward=False)
def _logsumexp(request: Request, x: Value, axes: tuple[int, ...]) -> Value:
    return logsumexp(x, axes, keepdims=request.real(0, "keepDims", 0) != 0)


@_along_axes("clipbynorm")
@_along_axes("clipbyavgnorm")
def _clip_by_norm(request: Request, x: Value, axes: tuple[int, ...]) -> Value:
    return clip_by_norm(x, request.real(0, "the largest norm"), axes, average="avg" in request.name)


@named("zero_fraction")
def _zero_fraction(request: Request) -> Value:
    (x,) = request.take("x")
    return narrowed(np.sum(cast(np.equal(x, 0), FLOAT64)) / x.size, x)


NULLABLE.update(mean_sqerr_loss=1, mean_sqerr_loss_grad=1)


def _loss_inputs(request: Request) -> list[Value]:
    """Null weights stand for a weight of 1."""
    predictions, weights, labels = request.take("predictions", "weights", "labels")
    return [predictions, np.ones((), float_result(predictions.dtype)) if weights is None else weights, labels]


@named("mean_sqerr_loss")
def _squared_error(request: Request) -> Value:
    predictions, weights, labels = _loss_inputs(request)
    code = request.integer(0, "the reduction")
    if code not in range(len(REDUCTIONS)):
        raise ValueError(f"{request.name}: iargs[0], the reduction, must be 0, 1, 2 or 3, but is {code}")
    if weights.size == 1:
        weights = np.reshape(weights, ())
    elif weights.ndim != labels.ndim:
        raise ValueError(
            f"{request.name}: weights have shape {weights.shape}, but must be a scalar or have the rank of the "
            f"labels, {labels.shape}; the inputs are predictions, weights, labels"
        )
    return squared_error(predictions, labels, weights, reduction=REDUCTIONS[code])


@named("mean_sqerr_loss_grad")
def _squared_error_grad(request: Request) -> tuple[Value, ...]:
    inputs = _loss_inputs(request)
    one = np.ones((), float_result(*(value.dtype for value in inputs)))
    summed = request._replace(inputs=inputs, iargs=(request.integer(0, "the reduction") or REDUCTIONS.index("sum"),))
    return pull_back(summed, _squared_error, 3, one)
