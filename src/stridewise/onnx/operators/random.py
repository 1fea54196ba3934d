"""Random draws. ONNX prescribes their distributions, and no generator."""

from collections.abc import Callable

import numpy as np

from stridewise.core.dims import Shape
from stridewise.core.dtypes import FLOAT32, FLOAT64, DType
from stridewise.core.node import Value
from stridewise.ir.tracing import unstaged
from stridewise.onnx.operators.registry import Ints, Site, operator
from stridewise.onnx.symbolic import NotSymbolic
from stridewise.onnx.tensors import dtype_of
from stridewise.ops.array.casts import cast
from stridewise.ops.array.random import random_normal, random_uniform
from stridewise.ops.named import named_result
from stridewise.ops.nn.activations import softmax


def drawn(site: Site, seed: float | None, draw: Callable[[tuple[Value, ...]], Value]) -> Value:
    """`draw` of seeds that move on after each run in training mode."""
    if site.graph is None:
        raise NotSymbolic  # So the node is recorded, though its inputs are known.
    # The position tells apart nodes that have one seed.
    position, word = len(site.graph.calls), seed if isinstance(seed, int) else np.float64(seed or 0).view(np.int64)
    runs = site.graph.state(f"{site.operator.lower()}_{position}/counter", np.int64(0))
    result = draw((np.array([word, position]), runs, *site.counters))
    with unstaged():  # In a branch or a loop, the result is no node of the graph.
        site.graph.update(runs, runs + 1, after=result if result in site.graph else runs)
    return result


def _random(
    site: Site, function: Callable[..., Value], shape: Shape, dtype: DType, seed: float | None, a: float, b: float
) -> Value:
    y = drawn(site, seed, lambda seeds: function(shape, seeds, a, b, dtype=dtype))
    return named_result(y, function.__name__, [], a, b, *() if seed is None else (seed,))


def _layout(x: Value, shape: Ints | None, dtype: int) -> tuple[Shape, DType]:
    if x is None and shape is None:
        raise ValueError("it has no shape")
    return x.shape if shape is None else tuple(shape), dtype_of(dtype) if dtype else FLOAT32 if x is None else x.dtype


@operator("RandomUniform", "RandomUniformLike", x="shape")
def _uniform(
    site: Site,
    x: Value = None,
    *,
    shape: Ints | None = None,
    dtype: int = 0,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _random(site, random_uniform, *_layout(x, shape, dtype), seed, low, high)


@operator("RandomNormal", "RandomNormalLike", x="shape")
def _normal(
    site: Site,
    x: Value = None,
    *,
    shape: Ints | None = None,
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _random(site, random_normal, *_layout(x, shape, dtype), seed, mean, scale)


@operator("Bernoulli", p="flat")
def _bernoulli(site: Site, p: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    hits = _random(site, random_uniform, p.shape, p.dtype, seed, 0.0, 1.0) < p
    return cast(hits, dtype_of(dtype) if dtype else site.dtypes[0])


@operator("Multinomial", logits="flat")
def _multinomial(
    site: Site, logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    if logits.ndim != 2:
        raise ValueError(f"its input must have a batch axis and a class axis, but has shape {logits.shape}")
    totals = np.cumsum(softmax(cast(logits, FLOAT64)), 1)[:, None]
    shares = _random(site, random_uniform, (logits.shape[0], sample_size, 1), FLOAT64, seed, 0.0, 1.0)
    return cast(np.sum(totals[..., :-1] <= shares * totals[..., -1:], 2), dtype_of(dtype))
