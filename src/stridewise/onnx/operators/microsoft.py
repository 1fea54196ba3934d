"""The fused float operators that ONNX Runtime's optimiser writes, taken apart into the standard ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.core.dtypes import INT32
from stridewise.core.node import Value
from stridewise.onnx.operators.registry import Site, applied, as_read, operator
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import positions
from stridewise.ops.array.gather import embedding
from stridewise.ops.math.matmul import MatMul, matmul
from stridewise.ops.nn.activations import gelu

# The attributes of each activation that a product can hold, in the order of FusedConv's list.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "HardSwish", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _parameters_of(activation: str) -> tuple[str, ...]:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"its activation is {activation!r}, but must be one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[activation]


def _sum(first: Value, *others: Value) -> Value:
    return sum((term for term in others if term is not None), first)


@operator("com.microsoft.FusedConv", w="weight", bias="weight")
def _fused_conv(
    site: Site,
    x: Value,
    w: Value,
    bias: Value = None,
    z: Value = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    y = _sum(applied(site, "Conv", x, w, bias, **window), z)
    if not activation:
        return y
    if len(activation_params) < len(names := _parameters_of(activation)):
        raise ValueError(f"activation_params is {activation_params}, but {activation} needs {' and '.join(names)}")
    options: dict[str, Any] = dict(zip(names, activation_params, strict=False))
    return applied(site, activation, y, **options)


@operator("com.microsoft.FusedGemm", a="weight", b="weight", c="weight")
def _fused_gemm(site: Site, a: Value, b: Value, c: Value = None, *, activation: str = "", **options: Any) -> Value:
    own = {key.removeprefix("activation_"): options.pop(key) for key in [*options] if key.startswith("activation_")}
    y = applied(site, "Gemm", a, b, c, **options)
    if not activation:
        return y
    return applied(site, activation, y, **{name: own[name] for name in _parameters_of(activation) if name in own})


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul", a="weight", b="weight")
def _fused_matmul(
    site: Site,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    a, b = (np.moveaxis(x, 0, -2) if moves and x.ndim > 2 else x for x, moves in ((a, transBatchA), (b, transBatchB)))
    if min(a.ndim, b.ndim) > 1:
        y = MatMul(bool(transA), bool(transB))(a, b)
    else:
        y = matmul(a.mT if transA and a.ndim > 1 else a, b.mT if transB and b.ndim > 1 else b)
    return y if alpha == 1 else y * alpha


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu", bias="weight")
@as_read
def _gelu(site: Site, x: Value, bias: Value = None) -> Value:
    return gelu(_sum(x, bias), approximate=site.operator.endswith("FastGelu"))


@operator("com.microsoft.QuickGelu")
@as_read
def _quick_gelu(site: Site, x: Value, *, alpha: float = 1.702) -> Value:
    return applied(site, "Swish", x, alpha=alpha)


@operator("SimplifiedLayerNormalization", scale="weight")
def _simplified_layer_norm(
    site: Site, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    y = applied(site, "RMSNormalization", x, scale, axis=axis, epsilon=epsilon)
    if site.outputs == 1:
        return y
    return y, 1 / np.sqrt(np.square(x).mean(tuple(range(axis % x.ndim, x.ndim)), keepdims=True) + epsilon)


@operator("com.microsoft.SkipLayerNormalization", scale="weight", shift="weight", bias="weight")
def _skip_layer_norm(
    site: Site, x: Value, skip: Value, scale: Value, shift: Value = None, bias: Value = None, *, epsilon: float = 1e-12
) -> Value:
    total = _sum(x, bias, skip)
    results = applied(site, "LayerNormalization", total, scale, shift, epsilon=epsilon)
    return results if site.outputs == 1 else (*results, total)


@operator("com.microsoft.SkipSimplifiedLayerNormalization", scale="weight", bias="weight")
def _skip_simplified_layer_norm(
    site: Site, x: Value, skip: Value, scale: Value, bias: Value = None, *, epsilon: float = 1e-12
) -> Value:
    total = _sum(x, bias, skip)
    if site.outputs == 1:
        return _simplified_layer_norm(site, total, scale, epsilon=epsilon)
    y, inverse = _simplified_layer_norm(site, total, scale, epsilon=epsilon)
    return y, np.zeros_like(inverse), inverse, total


@operator(
    "com.microsoft.EmbedLayerNormalization",
    **dict.fromkeys(("tokens", "segments", "mask", "places"), "flat"),  # type: ignore[arg-type]
    **dict.fromkeys(("by_token", "by_place", "by_segment", "scale", "bias"), "weight"),  # type: ignore[arg-type]
)
def _embed_layer_norm(
    site: Site,
    tokens: Value,
    segments: Value,
    by_token: Value,
    by_place: Value,
    by_segment: Value,
    scale: Value,
    bias: Value,
    mask: Value = None,
    places: Value = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Value:
    places = positions(tokens.shape[1], tokens) if places is None else places
    lookups = (by_token, tokens), (by_place, places), (by_segment, segments)
    total = _sum(*(embedding(table, indices) for table, indices in lookups if indices is not None))
    y = applied(site._replace(outputs=1), "LayerNormalization", total, scale, bias, epsilon=epsilon)
    lengths = np.zeros_like(tokens, INT32, shape=tokens.shape[:1]) if mask is None else cast((mask == 1).sum(1), INT32)
    return y, lengths, total
