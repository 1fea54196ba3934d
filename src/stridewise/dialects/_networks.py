"""What the dialects' layers share: statistics over any axes, running averages, and stacks of recurrent layers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.dims import product
from stridewise.core.node import Node, Value
from stridewise.dialects._shared import check_shape
from stridewise.ops.array.casts import narrowed, stop_gradient, widened
from stridewise.ops.array.creation import converted
from stridewise.ops.array.reshape import moveaxis, reshape
from stridewise.ops.array.slicing import concatenate, stack
from stridewise.ops.nn.activations import softplus
from stridewise.ops.nn.normalization import BatchNormGrad


def as_channels(x: Value, kept: Sequence[int]) -> tuple[Value, Callable[[Value], Value]]:
    """`x` with its rising `kept` axes merged into axis 1, and the way back."""
    first = kept[0] if kept else 0
    run = list(range(first, first + len(kept)))
    is_run = list(kept) == run
    shape = x.shape if is_run else (x := moveaxis(x, kept, run)).shape
    before, merged, after = shape[:first], shape[first : first + len(kept)], shape[first + len(kept) :]

    def restored(y: Value) -> Value:
        return reshape(y, shape) if is_run else moveaxis(reshape(y, shape), run, kept).copy()

    return reshape(x, (product(before), product(merged), *([product(after)] if after else []))), restored


def batch_gradients(dy: Value, x: Value, scale: Value, mean: Value, variance: Value, eps: float) -> list[Value]:
    """dx, dscale and dbias of training, from the stated statistics of axis 1, which need not be quite the batch's."""
    dx, dscale, dbias = BatchNormGrad(eps)(dy, x, scale, mean, variance)
    axes, count = (0, *range(2, x.ndim)), converted("batch_norm", product((x.shape[0], *x.shape[2:])), dbias.dtype, dx)
    stray = scale * dscale * (np.mean(widened(x), axes) - mean) / (variance + eps) / count
    return [narrowed(value, x) for value in (dx + reshape(stray, (-1, *[1] * (x.ndim - 2))), dscale, dbias)]


def update_averages(op: str, averages: dict[str, Any], latest: Sequence[Value], decay: float) -> None:
    """Move the caller's arrays in place towards a batch's statistics."""
    values = [stop_gradient(value) for value in latest]
    for (name, average), value in zip(averages.items(), values, strict=True):
        if isinstance(average, Node) or isinstance(value, Node):
            raise TypeError(
                f"{op}: {name} cannot be updated in place under jit or in a graph; "
                "take the statistics from sw.batch_norm(..., return_statistics=True), or use sw.layers.batch_norm"
            )
        if not hasattr(average, "strides") or average.dtype.kind in "biu":
            raise TypeError(f"{op}: {name} is updated in place, so it must be an array of floats")
        check_shape(op, name, average.shape, value.shape)
    for average, value in zip(averages.values(), values, strict=True):
        average[...] = decay * average + (1 - decay) * value


def sharp_softplus(op: str, x: Value, beta: Any) -> Value:
    """log(1 + exp(beta * x)) / beta"""
    if (factor := arguments.real(op, "beta", beta)) == 0:
        raise ValueError(f"{op}: beta must not be 0")
    return softplus(x) if factor == 1 else narrowed(softplus(widened(x) * factor) / factor, x)


def refuse_dropout(op: str, name: str, rate: Any) -> None:
    if arguments.real(op, name, rate) != 0:
        raise ValueError(f"{op}: {name} is {rate}, but only 0 is offered, since there is no seed; see sw.dropout")


def run_layers(
    op: str,
    layer: Callable[..., tuple[Value, ...]],
    x: Value,
    states: dict[str, Value],
    weights: Sequence[Sequence[Value]],
    directions: int,
    **options: Any,
) -> list[Value]:
    """y and the last states. `weights`, and the first axis of each state, go through the directions of each layer."""
    for name, state in states.items():
        check_shape(op, f"the initial {name}", state.shape, (len(weights), *state.shape[-2:]))
    finals = []
    for first in range(0, len(weights), directions):
        if directions == 1:
            x, *last = layer(x, *weights[first], **{name: state[first] for name, state in states.items()}, **options)
            last = [np.expand_dims(state, 0) for state in last]
        else:
            pairs = (stack(pair) for pair in zip(*weights[first : first + 2], strict=True))
            initial = {name: state[first : first + 2] for name, state in states.items()}
            x, *last = layer(x, *pairs, direction="both", **initial, **options)
        finals.append(last)
    return [x, *map(concatenate, zip(*finals, strict=True))]
