"""Each dialect's order of weight axes, as views to and from the core's."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.dims import Size, differ, product
from stridewise.core.node import Node, Value
from stridewise.core.values import as_value

# Where each order keeps the kernel axes. The core's is (a, b, *kernel), where (a, b) is (out, in) for a
# convolution and (in, out) for a transposed one; "first" is (*kernel, b, a) and "middle" is (a, *kernel, b).
KERNEL_AXES = {
    "stridewise": "last",
    "torch": "last",
    "chainer": "last",
    "onnx": "last",
    "tensorflow": "first",
    "systemds": "flat",
    "nd4j": "first",
    "nd4j_wf0": "first",
    "nd4j_wf1": "last",
    "nd4j_wf2": "middle",
}

# These spell a depthwise convolution as a grouped one, with weights (C * M, 1, *kernel).
GROUPED_DEPTHWISE = ("stridewise", "torch", "chainer", "onnx")


def convert_weights(
    weights: ArrayLike,
    source: str,
    target: str,
    *,
    depthwise: bool = False,
    multiplier: int = 1,
    kernel: Sequence[int] | None = None,
) -> Value:
    """A copy of a convolution's or transposed convolution's weights, reordered from one dialect's order to another's.

    The orders are "stridewise", "torch", "chainer", "onnx", "tensorflow", "systemds", and "nd4j", which is
    "nd4j_wf0" as against "nd4j_wf1" and "nd4j_wf2". Two sources hide something that must then be given: a
    "systemds" matrix its `kernel` shape, and `depthwise` weights of shape (C * M, 1, *kernel) their `multiplier`.
    """
    name = "convert_weights"
    w = as_value(name, "weights", weights)
    source = arguments.choice(name, "source", source, tuple(KERNEL_AXES))
    target = arguments.choice(name, "target", target, tuple(KERNEL_AXES))
    multiplier = arguments.integer(name, "multiplier", multiplier)
    if source == "systemds":
        w = _unflatten(w, kernel)
    elif w.ndim < 3:
        raise ValueError(f"{name}: weights have shape {w.shape}, but need two channel axes and a kernel axis")
    else:
        w = to_core(w, source)

    if not arguments.flag(name, "depthwise", depthwise):
        w = from_core(w, target)
    elif source in GROUPED_DEPTHWISE:
        if differ(w.shape[1], 1) or differ(w.shape[0] % multiplier, 0):
            raise ValueError(f"{name}: depthwise weights must be (C * {multiplier}, 1, *kernel), but are {w.shape}")
        w = depthwise_from_core(w, target, multiplier)
    else:
        w = w if source == "systemds" else np.swapaxes(w, 0, 1)
        w = depthwise_from_core(_as_groups(w), target, w.shape[1])
    return w if isinstance(w, Node) else w.copy(order="C")


def to_core(w: Value, order: str) -> Value:
    axes = axes_to_core(order, w.ndim)
    return w.transpose(axes) if axes else w


@functools.cache
def axes_to_core(order: str, ndim: int) -> tuple[int, ...] | None:
    if KERNEL_AXES[order] == "first":
        return ndim - 1, ndim - 2, *range(ndim - 2)
    return (0, ndim - 1, *range(1, ndim - 1)) if KERNEL_AXES[order] == "middle" else None


def from_core(w: Value, order: str) -> Value:
    if KERNEL_AXES[order] == "flat":
        return w.reshape(w.shape[0], product(w.shape[1:]))
    if KERNEL_AXES[order] == "first":
        return np.transpose(w, (*range(2, w.ndim), 1, 0))
    return np.transpose(w, (0, *range(2, w.ndim), 1)) if KERNEL_AXES[order] == "middle" else w


def depthwise_to_core(w: Value, order: str) -> Value:
    """Weights that have the multiplier where a convolution's have the outputs, as (C * M, 1, *kernel)."""
    return _as_groups(np.swapaxes(to_core(w, order), 0, 1))


def depthwise_from_core(w: Value, order: str, multiplier: Size) -> Value:
    if order in GROUPED_DEPTHWISE:
        return w
    by_channel = w.reshape(w.shape[0] // multiplier, multiplier, *w.shape[2:])
    return from_core(by_channel if order == "systemds" else np.swapaxes(by_channel, 0, 1), order)


def _as_groups(by_channel: Value) -> Value:
    channels, multiplier, *kernel = by_channel.shape
    return by_channel.reshape(channels * multiplier, 1, *kernel)


def _unflatten(matrix: Value, kernel: Sequence[int] | None) -> Value:
    name = "convert_weights"
    if kernel is None:
        raise ValueError(f"{name}: a SystemDS matrix does not show its kernel's shape; pass kernel=(Hf, Wf)")
    taps = arguments.per_axis(name, "kernel", kernel, 2)
    if matrix.ndim != 2 or differ(matrix.shape[1] % product(taps), 0):
        raise ValueError(f"{name}: weights of shape {matrix.shape} are not a matrix whose rows hold kernels of {taps}")
    return matrix.reshape(matrix.shape[0], matrix.shape[1] // product(taps), *taps)
