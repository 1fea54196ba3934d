"""Attention, and the functions behind `nn.LSTM`, `nn.GRU` and `nn.RNN`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.node import Value
from stridewise.core.values import as_value
from stridewise.dialects._networks import refuse_dropout, run_layers
from stridewise.dialects._shared import of_rank, published
from stridewise.ops.array.reshape import broadcast_to, reshape
from stridewise.ops.general import broadcast_shapes
from stridewise.ops.nn import recurrent
from stridewise.ops.nn.attention import attention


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
