"""Recurrent layers, attention and the rotary embedding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stridewise.core.dims import Size, differ
from stridewise.core.dtypes import FLOAT64
from stridewise.core.node import Value
from stridewise.onnx.operators.registry import Site, as_read, operator
from stridewise.onnx.tensors import dtype_of
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import positions
from stridewise.ops.array.gather import embedding
from stridewise.ops.array.pad import pad
from stridewise.ops.array.reshape import reshape, swapaxes
from stridewise.ops.array.slicing import concatenate
from stridewise.ops.general import BOOL
from stridewise.ops.math.elementwise import where
from stridewise.ops.nn.attention import parse_attention, rotary_embedding
from stridewise.ops.nn.cells import GATE_FUNCTIONS
from stridewise.ops.nn.recurrent import gru, lstm, rnn

DIRECTIONS = {"forward": "forward", "reverse": "reverse", "bidirectional": "both"}
GATE_ORDERS = {"lstm": "iofc", "gru": "zrh", "rnn": "h"}

# ONNX writes these names in camel case, and runtimes read them in any.
_FUNCTIONS = {name.replace("_", ""): name for name in GATE_FUNCTIONS}

_RECURRENT_ROLES: dict[str, Any] = {"w": "weight", "r": "weight", "bias": "weight", "lengths": "flat"}


@operator("LSTM", peepholes="weight", **_RECURRENT_ROLES)
def _lstm(
    site: Site,
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    h: Value = None,
    c: Value = None,
    peepholes: Value = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> Value:
    options = {"gates": GATE_ORDERS["lstm"], "coupled": input_forget}
    return _recurrent(lstm, x, {"w": w, "r": r, "peepholes": peepholes}, bias, lengths, [h, c], options, **attributes)


@operator("GRU", **_RECURRENT_ROLES)
def _gru(
    site: Site,
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    h: Value = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> Value:
    options = {"gates": GATE_ORDERS["gru"], "linear_before_reset": linear_before_reset}
    return _recurrent(gru, x, {"w": w, "r": r}, bias, lengths, [h], options, **attributes)


@operator("RNN", **_RECURRENT_ROLES)
def _rnn(
    site: Site,
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    h: Value = None,
    **attributes: Any,
) -> Value:
    return _recurrent(rnn, x, {"w": w, "r": r}, bias, lengths, [h], {}, **attributes)


def _recurrent(
    layer: Callable[..., Any],
    x: Value,
    weights: dict[str, Value],
    bias: Value,
    lengths: Value,
    initial: Sequence[Value],
    options: dict[str, Any],
    /,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    output_sequence: int = 0,
) -> tuple[Value, ...]:
    if direction not in DIRECTIONS:
        raise ValueError(f"direction must be one of {', '.join(DIRECTIONS)}, but is {direction!r}")
    directions, units = 2 if direction == "bidirectional" else 1, weights["r"].shape[-1]
    if hidden_size is not None and differ(hidden_size, units):
        raise ValueError(f"hidden_size is {hidden_size}, but R has shape {weights['r'].shape}")
    arrays = weights | {
        name: swapaxes(state, 0, 1) if layout else state
        for name, state in zip("hc", initial, strict=False)
        if state is not None
    }
    if bias is not None:
        half = bias.shape[-1] // 2
        arrays |= {"bias": bias[..., :half], "recurrent_bias": bias[..., half:]}
    functions = _activations(activations, activation_alpha, activation_beta)
    y, *states = layer(
        x,
        **{name: a if directions == 2 else a.squeeze(0) for name, a in arrays.items() if a is not None},
        lengths=lengths,
        direction=DIRECTIONS[direction],
        time_major=not layout,
        activations=(functions[:directions] if layer is rnn else functions) or None,  # An RNN's default lists two.
        clip=clip,
        **options,
    )
    states = [state if directions == 2 else state[None] for state in states]
    if lengths is not None and not arrays.keys().isdisjoint("hc"):
        # The standard does not say how an empty sequence ends. This is ONNX Runtime's answer.
        states = [where(lengths[:, None] == 0, 0, state) for state in states]
    y = reshape(y, (*y.shape[:2], directions, units))
    return (y, *(swapaxes(state, 0, 1) for state in states)) if layout else (swapaxes(y, 1, 2), *states)


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[tuple[Any, ...]]:
    """Each function takes the next alpha and beta if it has a use for them."""
    functions, remaining = [], [iter(alphas), iter(betas)]
    for written in names:
        if (name := _FUNCTIONS.get(written.lower())) is None:
            raise ValueError(f"there is no activation {written!r}")
        functions.append((name, *map(next, remaining, GATE_FUNCTIONS[name].defaults)))
    return functions


@operator("Attention", key_counts="flat")
@as_read
def _attention(
    site: Site,
    q: Value,
    k: Value,
    v: Value,
    mask: Value = None,
    past_k: Value = None,
    past_v: Value = None,
    key_counts: Value = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Value:
    if (past_k is None) != (past_v is None) or (past_k is not None and key_counts is not None):
        raise ValueError("past_key and past_value go together, and not with nonpad_kv_seqlen")
    is_flat, result_dtype = q.ndim == 3, q.dtype
    heads_last = is_flat and past_k is None
    if is_flat:
        q, k, v = _split_heads(q, q_num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
        q, k, v = (x if heads_last else swapaxes(x, 1, 2) for x in (q, k, v))
    if past_k is not None:
        k, v = concatenate([past_k, k], 2), concatenate([past_v, v], 2)
    present = [swapaxes(x, 1, 2) if heads_last else x for x in (k, v) if site.outputs > 1]

    window = tuple(None if size == -1 else size for size in (left_window_size, right_window_size))
    offset = 0 if past_k is None else past_k.shape[2]
    op = parse_attention(is_causal, scale, window, offset, softcap if softcap > 0 else None, heads_last)
    # The softmax is never computed in less than float32.
    is_wide = v.dtype == FLOAT64 or (softmax_precision is not None and dtype_of(softmax_precision) == FLOAT64)
    q, k, v = (cast(x, FLOAT64 if is_wide else result_dtype) for x in (q, k, v))
    queries, keys = (op.heads_first(x.shape)[2] for x in (q, k))
    if mask is not None:
        mask = _padded(mask if mask.dtype == BOOL else cast(mask, q.dtype), keys, site.opset)
    if key_counts is not None:
        seen = _counted_keys(key_counts, queries, keys, op.first, op.last)
        mask = seen if mask is None else where(seen, mask, False if mask.dtype == BOOL else -math.inf)
        op = replace(op, first=None, last=None)

    masks = [] if mask is None else [mask]
    y = cast(op(q, k, v, *masks), result_dtype)
    if is_flat:
        y = y if heads_last else swapaxes(y, 1, 2)
        y = reshape(y, (*y.shape[:2], y.shape[2] * y.shape[3]))
    if site.outputs < 4:
        return y, *present
    if qk_matmul_output_mode not in range(4):
        raise ValueError(f"qk_matmul_output_mode must be from 0 to 3, but is {qk_matmul_output_mode}")
    scores = (op if qk_matmul_output_mode else replace(op, softcap=0.0)).scores(q, k)
    scores = op.masked(scores, *masks) if qk_matmul_output_mode >= 2 else scores
    scores = op.weights(scores, bool(masks)) if qk_matmul_output_mode == 3 else scores
    return y, *present, cast(scores, result_dtype)


def _split_heads(x: Value, heads: int | None) -> Value:
    if not heads or x.ndim != 3:
        raise ValueError(f"an input of shape {x.shape} needs three axes and a number of heads, or else four axes")
    return reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def _padded(mask: Value, keys: Size, opset: int) -> Value:
    """A mask that stops short hides the remaining keys. Before opset 24, one column was broadcast instead."""
    if mask.ndim == 0 or mask.shape[-1] == keys or (opset < 24 and not differ(mask.shape[-1], 1)):
        return mask
    widths = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
    return pad(mask, widths, constant_values=False if mask.dtype == BOOL else -math.inf)


def _counted_keys(counts: Value, queries: Size, keys: Size, first: Size | None, last: Size | None) -> Value:
    """Which keys each query sees, when each item has so many real ones and its queries stand at the last of them."""
    ends, places = reshape(counts, (-1, 1, 1, 1)), positions(keys, counts)
    seen = places < ends
    if first is None and last is None:
        return seen
    ahead = places - (positions(queries, counts)[:, None] + (ends - queries))
    seen = seen if first is None else seen & (ahead >= first)
    return seen if last is None else seen & (ahead <= last)


@operator("RotaryEmbedding", cos="setting", sin="setting", places="flat")
@as_read
def _rotary_embedding(
    site: Site,
    x: Value,
    cos: Value,
    sin: Value,
    places: Value = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = x if x.ndim == 4 else _split_heads(x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    if differ(cos.shape[-1], pairs):
        raise ValueError(f"cos_cache has shape {cos.shape}, but there are {pairs} pairs to turn")
    tables = (table if places is None else embedding(table, places) for table in (cos, sin))
    spread = (np.expand_dims(table, 1 if x.ndim == 4 else 2) for table in tables)
    return reshape(rotary_embedding(heads, *spread, interleaved=bool(interleaved)), x.shape)
