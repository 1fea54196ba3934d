"""The attention operators that ONNX Runtime's optimiser for transformers writes, in terms of the standard ones."""

import itertools
from typing import Any

import numpy as np

from stridewise.core.dims import Size
from stridewise.core.node import Value
from stridewise.core.op import as_tuple
from stridewise.onnx.operators.registry import Ints, Site, applied, as_read, operator
from stridewise.ops.array.creation import positions
from stridewise.ops.array.reshape import broadcast_to, reshape, swapaxes
from stridewise.ops.array.slicing import slice_axis, stack
from stridewise.ops.math.elementwise import where
from stridewise.ops.math.matmul import matmul


@operator("com.microsoft.Attention", w="weight", bias="weight", mask="flat", shared="flat")
@as_read
def _attention(
    site: Site,
    x: Value,
    w: Value,
    bias: Value = None,
    mask: Value = None,
    past: Value = None,
    score_bias: Value = None,
    shared: Value = None,
    **options: Any,
) -> Value:
    projected = matmul(x, w) if bias is None else matmul(x, w) + bias
    return attend(site, projected, mask, past, score_bias, **options)


def attend(
    site: Site,
    projected: Value,
    mask: Value,
    past: Value,
    score_bias: Value = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **options: Any,
) -> Value:
    if past_present_share_buffer or do_rotary:
        raise ValueError("past_present_share_buffer and do_rotary are for a GPU, and are not supported")
    q, k, v = _parts(projected, qkv_hidden_sizes or [projected.shape[-1] // 3] * 3)
    pasts = (None, None) if past is None else (past[0], past[1])
    inner = site._replace(outputs=1 if site.outputs == 1 else 3)
    inputs = q, k, v, None, mask, score_bias, *pasts
    y, *present = as_tuple(applied(inner, "com.microsoft.MultiHeadAttention", *inputs, num_heads=num_heads, **options))
    return (y, stack(present)) if present else y


@operator("com.microsoft.MultiHeadAttention", bias="weight", mask="flat", shared="flat")
@as_read
def _multi_head(
    site: Site,
    q: Value,
    k: Value = None,
    v: Value = None,
    bias: Value = None,
    mask: Value = None,
    score_bias: Value = None,
    past_k: Value = None,
    past_v: Value = None,
    *shared: Value,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> Value:
    if v is None or site.outputs > 3 or any(value is not None for value in shared):
        raise ValueError("packed inputs, a shared buffer for the past and the output qk are not supported")
    if k.ndim == 4:  # Cached for cross attention, with their bias.
        k, v = (reshape(swapaxes(x, 1, 2), (x.shape[0], x.shape[2], num_heads * x.shape[3])) for x in (k, v))
        q = q if bias is None else q + bias[: q.shape[2]]
    elif bias is not None:
        q, k, v = (x + part for x, part in zip((q, k, v), _parts(bias, [x.shape[2] for x in (q, k, v)]), strict=True))
    keys = k.shape[1] + (0 if past_k is None else past_k.shape[2])
    if mask is not None:
        hidden = where(_seen(mask, q.shape[0], keys), 0, np.asarray(mask_filter_value, q.dtype))
        score_bias = hidden if score_bias is None else hidden + score_bias
    heads: dict[str, Any] = {"q_num_heads": num_heads, "kv_num_heads": num_heads, "is_causal": unidirectional}
    return applied(site, "Attention", q, k, v, score_bias, past_k, past_v, scale=scale or None, **heads)


def _parts(x: Value, sizes: Any) -> list[Value]:
    if len(sizes) != 3 or sum(sizes) != x.shape[-1]:
        raise ValueError(f"{x.shape[-1]} features cannot be split into queries, keys and values of {sizes}")
    starts = itertools.accumulate(sizes, initial=0)
    return [slice_axis(x, x.ndim - 1, start, size) for start, size in zip(starts, sizes, strict=False)]


def _seen(mask: Value, batch: Size, keys: Size) -> Value:
    """Bools on four axes, from flags for the keys, or each sample's number of keys, or its ends and then its starts."""
    if mask.ndim == 1:
        places, rows = positions(keys, mask), 2 if mask.shape[0] == 2 * batch else 1
        bounds = reshape(mask, (rows, batch, 1, 1, 1))
        return (places < bounds[0]) & (places >= bounds[1]) if rows == 2 else places < bounds[0]
    if mask.ndim > 3:
        raise ValueError(f"a mask of shape {mask.shape} is for a GPU, and is not supported")
    seen = mask[:, None] > 0 if mask.ndim == 3 else mask[:, None, None] > 0
    return broadcast_to(seen, (*seen.shape[:3], keys))


@operator("com.microsoft.RotaryEmbedding", places="flat", cos="setting", sin="setting")
@as_read
def _rotary_embedding(
    site: Site,
    x: Value,
    places: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    if scale != 1:
        raise ValueError(f"scale must be 1, but is {scale}")
    if places.ndim < 2:  # The first position.
        places = reshape(places, (1, 1)) + positions(x.shape[-2], x)
    heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    options: dict[str, Any] = {"interleaved": interleaved, "rotary_embedding_dim": rotary_embedding_dim}
    return applied(site, "RotaryEmbedding", x, cos, sin, places, num_heads=heads, **options)
