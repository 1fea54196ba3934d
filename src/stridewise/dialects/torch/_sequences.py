"""Attention, the STFT, and the functions behind `nn.LSTM`, `nn.GRU` and `nn.RNN`."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.dtypes import float_result
from stridewise.core.node import Value
from stridewise.core.values import as_numeric, as_value
from stridewise.dialects._networks import refuse_dropout, run_layers
from stridewise.dialects._shared import check_shape, of_rank, published
from stridewise.ops.array.reshape import broadcast_to, reshape
from stridewise.ops.general import broadcast_shapes
from stridewise.ops.math import fourier
from stridewise.ops.nn import recurrent
from stridewise.ops.nn.attention import attention

_PAD_MODES: dict[str, Any] = {"reflect": "reflect", "constant": "constant", "replicate": "edge", "circular": "wrap"}


def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """softmax(query @ key.mT * scale + attn_mask) @ value, on arrays (..., positions, depth) that broadcast."""
    name = "scaled_dot_product_attention"
    refuse_dropout(name, "dropout_p", dropout_p)
    inputs = [as_value(name, *pair) for pair in (("query", query), ("key", key), ("value", value))]
    own = 3 if arguments.flag(name, "enable_gqa", enable_gqa) else 2
    if min(x.ndim for x in inputs) < own:
        shapes = ", ".join(str(x.shape) for x in inputs)
        raise ValueError(f"{name}: query, key and value have shapes {shapes}, but each needs at least {own} axes")
    leading = broadcast_shapes(name, *(x.shape[:-own] for x in inputs))
    heads = (1,) if own == 2 and not leading else ()
    q, k, v = (x if x.shape[:-own] == (*leading, *heads) else _spread(x, (*leading, *heads), own) for x in inputs)
    y = attention(q, k, v, attn_mask, causal=is_causal, scale=scale)
    return reshape(y, y.shape[1:]) if heads else y


def _spread(x: Value, leading: Sequence[Any], own: int) -> Value:
    return broadcast_to(x, (*leading, *x.shape[-own:]))


def _stack(
    name: str,
    layer: Callable[..., tuple[Value, ...]],
    input: ArrayLike,
    hx: Any,
    params: Sequence[ArrayLike],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Value, ...]:
    """(output, h_n), and for an LSTM also c_n. `params` are in the order of the module's `parameters()`."""
    layers = arguments.integer(name, "num_layers", num_layers)
    directions = 1 + arguments.flag(name, "bidirectional", bidirectional)
    if arguments.flag(name, "train", train) and layers > 1:
        refuse_dropout(name, "dropout", dropout)
    each = 4 if arguments.flag(name, "has_biases", has_biases) else 2
    if len(params) != each * layers * directions:
        raise ValueError(
            f"{name}: params has {len(params)} arrays, but {layers} layers in {directions} directions take {each} "
            "each; projections are not offered"
        )
    if name == "lstm" and not (isinstance(hx, list | tuple) and len(hx) == 2):
        raise TypeError(f"{name}: hx must be the pair (h_0, c_0)")
    given = zip("hc", hx if name == "lstm" else [hx], strict=False)
    states = {key: of_rank(name, f"{key}_0", state, 3) for key, state in given}
    arrays = [as_value(name, "params", array) for array in params]
    weights = [arrays[first : first + each] for first in range(0, len(arrays), each)]
    x, time_major = of_rank(name, "input", input, 3), not arguments.flag(name, "batch_first", batch_first)
    return tuple(run_layers(name, layer, x, states, weights, directions, time_major=time_major))


def _named(name: str, layer: Callable[..., tuple[Value, ...]]) -> Callable[..., tuple[Value, ...]]:
    def stack(*args: Any, **kwargs: Any) -> tuple[Value, ...]:
        return _stack(name, layer, *args, **kwargs)

    return published(stack, name, _stack, list(inspect.signature(_stack).parameters.values())[2:])


lstm, gru, rnn_tanh = _named("lstm", recurrent.lstm), _named("gru", recurrent.gru), _named("rnn_tanh", recurrent.rnn)
rnn_relu = _named("rnn_relu", functools.partial(recurrent.rnn, activations="relu"))


def stft(
    input: ArrayLike,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: ArrayLike | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Value:
    """The spectra, ([N,] bins, frames), of a signal's frames. Unless `return_complex`, a last axis holds the parts."""
    name = "stft"
    x, length = as_numeric(name, "input", input), arguments.integer(name, "n_fft", n_fft)
    if x.ndim not in (1, 2):
        raise ValueError(f"{name}: input has shape {x.shape}, but must have 1 or 2 axes")
    width = length if win_length is None else arguments.integer(name, "win_length", win_length, most=length)
    weights = np.ones(width, float_result(x.real.dtype)) if window is None else as_numeric(name, "window", window)
    check_shape(name, "window", weights.shape, (width,))
    if return_complex is None and "c" not in (x.dtype.kind, weights.dtype.kind):
        raise ValueError(f"{name}: real input needs return_complex")
    if arguments.flag(name, "center", center):
        mode = _PAD_MODES[arguments.choice(name, "pad_mode", pad_mode, list(_PAD_MODES))]
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(length // 2,) * 2], mode)
    weights = weights / math.sqrt(length) if arguments.flag(name, "normalized", normalized) else weights
    weights = np.pad(weights, ((length - width) // 2, (length - width + 1) // 2))
    y = fourier.stft(x, weights, length // 4 if hop_length is None else hop_length, onesided=onesided).mT
    return y if return_complex is None or return_complex else np.stack([y.real, y.imag], -1)
