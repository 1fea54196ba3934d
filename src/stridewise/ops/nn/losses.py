"""Losses, and the four ways to reduce them under weights."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import maximum, product, shapes_differ
from stridewise.core.dtypes import INT64, DType, accumulator, float_result, is_float
from stridewise.core.facts import WholeAxis
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.core.values import as_value
from stridewise.ops.array.casts import cast, widened
from stridewise.ops.array.creation import as_operand, converted, positions
from stridewise.ops.array.gather import first_outside
from stridewise.ops.array.reshape import broadcast_to, expand_dims, reshape
from stridewise.ops.general import GeneralOp, OutOfRangeError, can_broadcast, check_axes, common_dtype, lifted, replaced
from stridewise.ops.math.elementwise import clip, elementwise, where
from stridewise.ops.math.log_space import LogProbabilities, SigmoidCrossEntropy, weighted
from stridewise.ops.math.reduce import count_nonzero, mean, sum_
from stridewise.ops.nn.activations import Softmax

Reduction: TypeAlias = Literal["none", "sum", "mean_by_weight", "mean_by_nonzero_weight_count"]


@register("cross_entropy")
class CrossEntropy(GeneralOp):
    """(logits, labels) -> minus the log-softmax along `axis` at each integer label"""

    axis: WholeAxis

    flops_per_element = 5

    def infer(self, logits: Spec, labels: Spec) -> Spec:
        check_axes(self.name, (self.axis,), logits)
        if labels.dtype.kind not in "iu":
            raise TypeError(
                f"softmax_cross_entropy: labels has dtype {labels.dtype}, but must hold integer classes, or "
                f"probabilities in the logits' shape {logits.shape}; convert classes with labels.astype(int)"
            )
        if shapes_differ(labels.shape, shape := replaced(logits.shape, self.axis)):
            other = logits.shape[:-1] if self.axis == 1 else replaced(logits.shape, 1)
            hint = f". Did you mean channels_last={self.axis == 1}?" if labels.shape == other else ""
            if labels.ndim == logits.ndim and not shapes_differ(labels.shape, logits.shape):
                hint = "; convert one-hot labels to floats"
            raise ValueError(
                f"softmax_cross_entropy: labels has shape {labels.shape}, but logits of shape {logits.shape} with "
                f"the classes on axis {self.axis} need one label for each of {shape}{hint}"
            )
        return Spec(shape, float_result(logits.dtype))

    def compute(self, xp: ModuleType, logits: Array, labels: Array) -> Array:
        classes = logits.shape[self.axis]
        # On a GPU an error would have to wait for the device, so the loss is NaN instead.
        if (xp is np or not classes) and (bad := first_outside(labels, 0, classes)) is not None:
            raise OutOfRangeError(
                f"softmax_cross_entropy: labels holds {bad}, but logits of shape {logits.shape} have {classes} "
                f"classes, 0 to {classes - 1}; to leave a sample out, give it a valid label and a weight of 0"
            )
        logs = LogProbabilities(self.axis)(logits)
        chosen = xp.take_along_axis(logs, xp.expand_dims(labels.astype(INT64), self.axis), self.axis)
        losses = 0 - chosen.squeeze(self.axis)
        return losses if xp is np else xp.where((labels >= 0) & (labels < classes), losses, math.nan)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, logits: Value, labels: Value) -> list[Value | None]:
        size = logits.shape[self.axis]
        classes = reshape(positions(size, dy), (size,) + (1,) * (logits.ndim - 1 - self.axis))
        chosen = expand_dims(labels, self.axis) == classes
        wide = widened(logits)
        limit = float(np.finfo(wide.dtype).max)  # The softmax of a row whose largest is infinite would be NaN.
        return [expand_dims(dy, self.axis) * (Softmax(self.axis)(clip(wide, -limit, limit)) - chosen), None]


@register("ctc_states")
class CtcStates(GeneralOp):
    """(logits, labels, logit_lengths, label_lengths) -> the checked labels, with a blank before and after each"""

    blank: int

    reads_shape_only = True

    def infer(self, logits: Spec, labels: Spec, frames: Spec, counts: Spec) -> Spec:
        given = labels, frames, counts
        if any(x.dtype.kind not in "iu" for x in given):
            types = ", ".join(str(x.dtype) for x in given)
            raise TypeError(f"ctc_loss: labels and the lengths must hold integers, but have dtypes {types}")
        ranks = [x.ndim for x in (logits, *given)]
        if ranks != [3, 2, 1, 1] or any(shapes_differ(x.shape[:1], logits.shape[:1]) for x in given):
            raise ValueError(
                "ctc_loss: logits must have shape (N, T, C), labels (N, S) and the lengths (N,), but they have "
                f"{logits.shape}, {labels.shape}, {frames.shape} and {counts.shape}"
            )
        if isinstance(classes := logits.shape[2], int) and not -classes <= self.blank < classes:
            raise ValueError(f"ctc_loss: blank is {self.blank}, but the logits have {classes} classes")
        return Spec((logits.shape[0], 2 * labels.shape[1] + 1), INT64)

    def compute(self, xp: ModuleType, logits: Array, labels: Array, frames: Array, counts: Array) -> Array:
        if xp is not np:  # Its checks would wait for the device.
            raise TypeError("ctc_loss: runs only on the CPU; move the arrays there with array.get()")
        (count, length, classes), longest = logits.shape, labels.shape[1]
        is_read, blank = xp.arange(longest) < counts[:, None], self.blank % classes
        limits = ("logit_lengths", frames, length), ("label_lengths", counts, longest)
        for name, array, most in (*limits, ("labels", labels[is_read], classes - 1)):
            if (bad := first_outside(array, 0, most + 1)) is not None:
                raise OutOfRangeError(f"ctc_loss: {name} holds {bad}, but must hold numbers from 0 to {most}")
        if (labels[is_read] == blank).any():
            raise OutOfRangeError(f"ctc_loss: labels holds the blank, {blank}, within a sample's length")
        states = xp.full((count, 2 * longest + 1), blank, INT64)
        states[:, 1::2] = xp.where(is_read, labels.astype(INT64), blank)
        return states


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    reduction: Reduction = "mean_by_nonzero_weight_count",
    channels_last: bool = False,
    ignore_label: int | None = None,
    label_smoothing: float = 0.0,
) -> Value:
    """Cross-entropy of `logits`, (N, C, *space), for integer `labels`, (N, *space). By default, its mean.

    Float `labels` in the shape of the logits are each class's probability. A sample whose label is `ignore_label` has
    a weight of 0. `label_smoothing` is the share of each sample's probability that is spread over all classes.
    """
    name = "softmax_cross_entropy"
    scores, truth = as_value(name, "logits", logits), as_value(name, "labels", labels)
    if scores.ndim == 0:
        raise ValueError(f"{name}: logits must have an axis of classes, but has no axes")
    axis = scores.ndim - 1 if arguments.flag(name, "channels_last", channels_last) else min(1, scores.ndim - 1)
    if not 0 <= (smoothing := arguments.real(name, "label_smoothing", label_smoothing)) <= 1:
        raise ValueError(f"{name}: label_smoothing must be from 0 to 1, but is {label_smoothing}")
    counted = None
    if is_float(truth.dtype) and truth.ndim == scores.ndim:
        if ignore_label is not None:
            raise ValueError(f"{name}: ignore_label needs integer labels; with probabilities, pass weights of 0")
        scores, truth, dtype = _paired(name, "logits", scores, truth)
        losses = -sum_(weighted(LogProbabilities(axis)(scores), truth), axis)
    else:
        scores, dtype = widened(scores), float_result(scores.dtype)
        if ignore_label is not None and truth.dtype.kind in "iu":
            ignored = arguments.integer(name, "ignore_label", ignore_label, least=-(2**63), most=2**63 - 1)
            counted = cast(truth, INT64) != ignored
            truth = where(counted, truth, 0)
        losses = CrossEntropy(axis)(scores, truth)
    if smoothing:
        uniform = -mean(LogProbabilities(axis)(scores), axis)
        losses = uniform if smoothing == 1 else (1 - smoothing) * losses + smoothing * uniform
    return reduced_loss(name, losses, weights, reduction, dtype, counted)


def sigmoid_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    reduction: Reduction = "mean_by_nonzero_weight_count",
) -> Value:
    """Compute the binary cross-entropy of each logit. `labels` has the same shape, with values from 0 to 1.

    `weights` multiplies each loss before the `reduction`. By default the result is the mean over the losses whose
    weight is not 0.
    """
    name = "sigmoid_cross_entropy"
    scores, truth, dtype = _paired(name, "logits", logits, labels)
    losses = SigmoidCrossEntropy()(scores, truth)
    return reduced_loss(name, losses, weights, reduction, dtype)


def squared_error(
    predictions: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    reduction: Reduction = "mean_by_nonzero_weight_count",
) -> Value:
    """Compute `(predictions - labels) ** 2` for two arrays of the same shape.

    `weights` multiplies each loss before the `reduction`. By default the result is the mean over the losses whose
    weight is not 0.
    """
    guess, truth, dtype = _paired("squared_error", "predictions", predictions, labels)
    losses = elementwise("square", elementwise("subtract", guess, truth))
    return reduced_loss("squared_error", losses, weights, reduction, dtype)


def _paired(op: str, name: str, outputs: Any, labels: Any) -> tuple[Value, Value, DType]:
    """Outputs and labels of one shape in the type that is computed in, and the loss's type."""
    guess, truth = as_value(op, name, outputs), as_value(op, "labels", labels)
    if shapes_differ(guess.shape, truth.shape):
        raise ValueError(
            f"{op}: {name} has shape {guess.shape} and labels {truth.shape}, but they must agree; "
            "broadcasting them would compare the wrong pairs"
        )
    for axis, size in enumerate(guess.shape):
        if size != truth.shape[axis]:
            # One of the two is unknown. Unless they agree, this fails when the graph runs.
            truth = reshape(lifted(truth, guess), replaced(truth.shape, axis, size))
    dtype = float_result(common_dtype(guess, truth))
    return cast(guess, accumulator(dtype)), cast(truth, accumulator(dtype)), dtype


def reduced_loss(op: str, losses: Value, weights: Any, reduction: str, dtype: DType, counted: Value = None) -> Value:
    """Weight and reduce `losses`, which are in a wide type, to a result of `dtype` or the weights' type."""
    arguments.choice(op, "reduction", reduction, get_args(Reduction))
    if weights is None and counted is not None:
        weights = 1
    if weights is not None:
        given = as_operand(op, "weights", weights)
        if hasattr(given, "dtype") and is_float(given.dtype):
            dtype = common_dtype(Spec((), dtype), given)
        weights = converted(op, given, accumulator(dtype), losses)
        if not can_broadcast(weights.shape, losses.shape):
            raise ValueError(f"{op}: weights of shape {weights.shape} do not broadcast to the losses' {losses.shape}")
        weights = broadcast_to(lifted(weights, losses), losses.shape)
        weights = weights if counted is None else where(counted, weights, 0)
        # A cross-entropy is infinite for a label that the logits rule out, which a weight of 0 must still leave out.
        losses = elementwise("multiply", losses, weights) if op == "squared_error" else weighted(losses, weights)
    if reduction == "none":
        return cast(losses, dtype)
    total = sum_(losses)
    if reduction == "sum":
        return cast(total, dtype)
    if weights is None:
        return cast(elementwise("divide", total, maximum(product(losses.shape), 1)), dtype)
    divisor = sum_(weights) if reduction == "mean_by_weight" else cast(count_nonzero(weights), total.dtype)
    zero = divisor == 0
    return cast(where(zero, 0, elementwise("divide", total, where(zero, 1, divisor))), dtype)
