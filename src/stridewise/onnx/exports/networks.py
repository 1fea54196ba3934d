"""Normalisation, softmax, the cross entropy and resampling."""

from dataclasses import replace
from typing import Any

import numpy as np

from stridewise.core.dims import Size, product
from stridewise.core.dtypes import FLOAT32, FLOAT64, is_float
from stridewise.core.node import Value
from stridewise.core.spec import Spec
from stridewise.onnx.exports.windows import writes_channels_first
from stridewise.onnx.exports.writer import Inexpressible, Writer, writes
from stridewise.onnx.operators.resize import COORDINATES, ONNX_MODES, ROUNDINGS, scaled
from stridewise.ops.array.casts import widened
from stridewise.ops.array.reshape import expand_dims, moveaxis, reshape
from stridewise.ops.array.slicing import concatenate, slice_axis
from stridewise.ops.math.elementwise import elementwise
from stridewise.ops.math.log_space import Composite, LogProbabilities, ShiftedExp, SigmoidCrossEntropy
from stridewise.ops.nn.activations import Softmax
from stridewise.ops.nn.losses import CrossEntropy
from stridewise.ops.nn.normalization import BatchNorm, BatchNormFixed, LayerNorm, LayerNormGrad
from stridewise.ops.nn.response_norm import LocalResponseNorm, NeighbourSum
from stridewise.ops.window.resample import Resample

_COORDINATES = {ours: theirs for theirs, ours in reversed(COORDINATES.items())}
_ROUNDINGS = {ours: theirs for theirs, ours in ROUNDINGS.items()}


@writes(Softmax)
def _softmax(w: Writer, op: Softmax, result: Spec, x: Value) -> Value:
    return w.emit("LogSoftmax" if op.log else "Softmax", w.cast(x, result.dtype), axis=op.axis)


@writes(LogProbabilities)
def _log_probabilities(w: Writer, op: LogProbabilities, result: Spec, logits: Value) -> Value:
    return op.continued(Softmax(op.axis, log=True)(logits), logits)


@writes(ShiftedExp, SigmoidCrossEntropy)
def _composite(w: Writer, op: Composite, result: Spec, a: Value, b: Value) -> Value:
    return op.expression(elementwise, a, b)


@writes(CrossEntropy)
def _cross_entropy(w: Writer, op: CrossEntropy, result: Spec, logits: Value, labels: Value) -> Value:
    places = expand_dims(labels.astype(np.int64), op.axis)
    spec = Spec(places.shape, result.dtype)
    return -w.emit("GatherElements", LogProbabilities(op.axis)(logits), places, gives=spec, axis=op.axis).squeeze(
        op.axis
    )


@writes_channels_first(BatchNormFixed)
def _batch_norm_fixed(w: Writer, op: BatchNormFixed, result: Spec, *inputs: Value) -> Value:
    return w.emit("BatchNormalization", *(w.cast(value, result.dtype) for value in inputs), epsilon=float(op.eps))


@writes(BatchNorm)
def _batch_norm(w: Writer, op: BatchNorm, result: Spec, x: Value, scale: Value, bias: Value) -> Value:
    x = widened(w.cast(x, result.dtype))
    center = x.mean(axis=op.axes(x))
    centred = x - op.spread(center, x)
    variance = np.square(centred).mean(axis=op.axes(x))
    return centred * op.spread(scale / np.sqrt(variance + op.eps), x) + op.spread(bias, x), center, variance


@writes(LayerNorm)
def _layer_norm(w: Writer, op: LayerNorm, result: Spec, x: Value) -> Value:
    x, first = w.cast(x, result.dtype), x.ndim - len(op.axes)
    if op.axes and op.axes[0] == first and isinstance(product(x.shape[first:]), int) and w.has("LayerNormalization"):
        ones = np.ones(x.shape[first:], x.dtype, like=x)
        return w.emit("LayerNormalization", x, ones, axis=first, epsilon=float(op.eps))
    centred = widened(x) - widened(x).mean(axis=op.axes, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(axis=op.axes, keepdims=True) + op.eps)


@writes(LayerNormGrad)
def _layer_norm_grad(w: Writer, op: LayerNormGrad, result: Spec, dy: Value, x: Value) -> Value:
    return op.expansion(dy, x)


@writes(NeighbourSum)
def _neighbour_sum(w: Writer, op: NeighbourSum, result: Spec, x: Value) -> Value:
    axis = op.axis % x.ndim
    wide = np.pad(w.cast(x, result.dtype), [(op.before, op.after) if a == axis else (0, 0) for a in range(x.ndim)])
    first, *others = (slice_axis(wide, axis, shift, x.shape[axis]) for shift in range(op.before + op.after + 1))
    return sum(others, first)


@writes(LocalResponseNorm)
def _local_response_norm(w: Writer, op: LocalResponseNorm, result: Spec, x: Value) -> Value:
    x, width = w.cast(x, result.dtype), op.before + op.after + 1
    # ONNX Runtime takes only these.
    if x.ndim == 4 and op.axis == 1 and op.before == op.after and op.alpha > 0 and op.beta > 0:
        return w.emit("LRN", x, size=width, alpha=float(op.alpha * width), beta=float(op.beta), bias=float(op.bias))
    return x * op.divisor_base(x) ** -op.beta


@writes(Resample)
def _resample(w: Writer, op: Resample, result: Spec, x: Value) -> Value:
    if op.coordinates == "half_pixel_unshifted":
        raise Inexpressible("ONNX dropped the coordinate mode tf_half_pixel_for_nn in opset 13")
    if op.mode not in ONNX_MODES:
        raise Inexpressible(f"ONNX's Resize has no mode {op.mode!r}")
    # ONNX Runtime resizes no doubles, and float32 holds the integers of an image.
    is_image = not is_float(x.dtype) and x.dtype.itemsize <= 2
    x, rank = w.cast(x, FLOAT32 if is_image else result.dtype), max(len(op.axes), 2)
    if not _gives_size(op, x):
        raise Inexpressible("ONNX cannot resize to sizes that its scales do not give")
    if _is_misjudged(op, x):
        if len(op.axes) == 1:
            return replace(op, scale=None)(x)
        return _on_axes(op, slice(1))(_on_axes(op, slice(1, None))(x))
    if op.mode != "nearest" and rank > 2 and (op.mode, x.ndim, op.axes) != ("linear", 5, (2, 3, 4)):
        return _on_axes(op, slice(-2))(_on_axes(op, slice(-2, None))(x))
    if op.mode != "nearest" and (x.ndim != rank + 2 or min(op.axes) < 2):
        # ONNX Runtime blends only the last axes of an image or a volume.
        moved = moveaxis(x, op.axes, range(-len(op.axes), 0))
        outer, inner = moved.shape[: -len(op.axes)], moved.shape[-len(op.axes) :]
        image = reshape(moved, (product(outer), *(1,) * (rank + 1 - len(inner)), *inner))
        y = replace(op, axes=tuple(range(image.ndim - len(inner), image.ndim)))(image)
        return moveaxis(reshape(y, (*outer, *op.size)), range(-len(op.axes), 0), op.axes)

    def on_all_axes(values: tuple[Any, ...], default: float) -> list[Any]:
        return [values[op.axes.index(axis)] if axis in op.axes else default for axis in range(x.ndim)]

    roi = None
    if op.region is not None:
        firsts, lasts = zip(*op.region, strict=True)
        roi = np.array(on_all_axes(firsts, 0) + on_all_axes(lasts, 1), FLOAT32)
    scale = op.scale or _whole_factors(op, x)
    target = [None, w.sizes(result.shape)] if scale is None else [_scales(w, on_all_axes(scale, 1))]
    return w.emit(
        "Resize",
        x,
        roi,
        *target,
        mode=op.mode,
        coordinate_transformation_mode=_COORDINATES[op.coordinates] if roi is None else "tf_crop_and_resize",
        nearest_mode=_ROUNDINGS[op.rounding],
        cubic_coeff_a=float(op.cubic_coefficient),
        exclude_outside=int(op.exclude_outside),
        antialias=int(op.antialias),
    )


def _on_axes(op: Resample, part: slice) -> Resample:
    """The part of the op that resamples some of its axes."""
    scale, region = op.scale and op.scale[part], op.region and op.region[part]
    return replace(op, axes=op.axes[part], size=op.size[part], scale=scale, region=region)


def _whole_factors(op: Resample, x: Value) -> tuple[float, ...] | None:
    lengths = [x.shape[axis] for axis in op.axes]
    factors = [size // length if length != 0 else 0 for size, length in zip(op.size, lengths, strict=True)]
    axes = zip(factors, lengths, op.size, strict=True)
    is_whole = all(isinstance(factor, int) and factor > 0 and factor * length == size for factor, length, size in axes)
    return tuple(map(int, factors)) if is_whole else None


def _scales(w: Writer, scales: list[Any]) -> Value:
    if not any(isinstance(scale, tuple) for scale in scales):
        return np.array(scales, FLOAT32)
    pairs = [scale if isinstance(scale, tuple) else scale.as_integer_ratio() for scale in scales]
    return w.cast(concatenate([w.size(top, FLOAT64) / w.size(bottom, FLOAT64) for top, bottom in pairs]), FLOAT32)


def _known_axes(op: Resample, x: Value) -> list[tuple[int, float, Size]]:
    """The length, the scale and the new size of each axis for which the first two are known."""
    axes = zip((x.shape[axis] for axis in op.axes), op.scale or (), op.size, strict=False)
    return [(n, float(scale), size) for n, scale, size in axes if isinstance(n, int) and not isinstance(scale, tuple)]


def _gives_size(op: Resample, x: Value) -> bool:
    return all(scaled(length, scale) == size for length, scale, size in _known_axes(op, x))


def _is_misjudged(op: Resample, x: Value) -> bool:
    """Whether ONNX's checker would infer another size. It takes 40 times a float32 of 0.7 for 27; runtimes give 28."""
    return any(int(length * float(np.float32(scale))) != size for length, scale, size in _known_axes(op, x))
