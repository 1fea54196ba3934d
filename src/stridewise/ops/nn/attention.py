"""Scaled dot-product attention, and the rotary embedding of positions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.dims import Dim, Shape, Size, differ, known, product, shapes_differ
from stridewise.core.dtypes import FLOAT32, FLOAT64, accumulator, float_result, is_float
from stridewise.core.facts import AxisMap, Valid
from stridewise.core.messages import quoted
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.core.values import as_value, on_device_of
from stridewise.ops.array.casts import cast, narrowed, widened
from stridewise.ops.array.creation import converted, positions
from stridewise.ops.array.reshape import broadcast_to, reshape, swapaxes
from stridewise.ops.array.slicing import concatenate, flip, stack
from stridewise.ops.general import BOOL, can_broadcast, check_same_dtype, common_dtype, parse_size
from stridewise.ops.math.elementwise import elementwise, where
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.math.reduce import count_nonzero, sum_
from stridewise.ops.nn.activations import Softmax
from stridewise.ops.nn.pullback import Expandable, Pullback


@register("attention")
class Attention(Expandable):
    """(q, k, v, [mask]) -> y, all (batch, heads, positions, depth), or with `heads_last` with those two swapped

    They are all float32 or all float64. The mask is bool or like them, and broadcasts to (batch, heads, queries, keys).
    Query i sees the keys from i + `first` to i + `last`, where those are given, and gives `fill` if it sees none.
    """

    scale: float | None = None
    first: Size | None = None
    last: Size | None = None
    softcap: Annotated[float, Valid("be finite and at least 0", lambda cap, _: 0 <= cap < math.inf)] = 0.0
    heads_last: bool = False
    fill: float = 0.0
    saves: bool = False

    def heads_first(self, shape: Shape) -> Shape:
        return (shape[0], shape[2], shape[1], shape[3]) if self.heads_last else shape

    def infer(self, q: Spec, k: Spec, v: Spec, *mask: Spec) -> Spec | tuple[Spec, ...]:
        shapes = f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}"
        if {q.ndim, k.ndim, v.ndim} != {4} or len(mask) > 1:
            raise ValueError(f"attention: {shapes}, but need four axes, and one mask at most")
        batch, heads, queries, depth = self.heads_first(q.shape)
        key_batch, key_heads, keys, key_depth = self.heads_first(k.shape)
        if differ(batch, key_batch) or differ(depth, key_depth) or shapes_differ(k.shape[:3], v.shape[:3]):
            raise ValueError(f"attention: {shapes}; k must have q's batch and depth, and v all but the depth of k")
        if isinstance(heads, int) and isinstance(key_heads, int) and (heads % key_heads if key_heads else heads):
            raise ValueError(f"attention: {shapes}; the {key_heads} heads of k must divide the {heads} of q")
        scores = batch, heads, queries, keys
        if mask and not can_broadcast(mask[0].shape, scores):
            raise ValueError(f"attention: mask has shape {mask[0].shape}, but must broadcast to the scores' {scores}")
        dtype = check_same_dtype(self.name, q, k, v, *(spec for spec in mask if spec.dtype != BOOL))
        if dtype not in (FLOAT32, FLOAT64):
            raise TypeError(f"attention: takes float32 or float64, but got {dtype}")
        y = Spec((*q.shape[:3], v.shape[3]), dtype)
        return (y, Spec((batch, heads, queries, 2), dtype)) if self.saves else y

    def axis_map(self, *inputs: Spec) -> AxisMap:
        batched = (0, None, None, None)
        labels = tuple(batched[4 - spec.ndim :] for spec in inputs)
        return AxisMap(labels, (batched,) * (1 + self.saves))

    def expansion(self, q: Value, k: Value, v: Value, *mask: Value) -> tuple[Value, ...]:
        """Sizes may be unknown too."""
        weights = self.weights(self.masked(self.scores(q, k), *mask), bool(mask))
        return (self._swapped(_grouped_product(weights, self._swapped(v), False)),)

    def scores(self, q: Value, k: Value) -> Value:
        """(batch, heads, queries, keys), scaled and capped."""
        scale = self.scale
        if scale is None:
            scale = 1 / elementwise("sqrt", elementwise("maximum", converted(self.name, q.shape[3], q.dtype, q), 1))
        scores = elementwise("multiply", _grouped_product(self._swapped(q), self._swapped(k), True), scale)
        return self.softcap * elementwise("tanh", scores / self.softcap) if self.softcap else scores

    def masked(self, scores: Value, *masks: Value) -> Value:
        """The scores with the masks added, and -inf for what is hidden."""
        for mask in masks:
            if mask.dtype == BOOL:
                scores = where(mask, scores, -math.inf)
            else:
                scores = where(mask == -math.inf, -math.inf, elementwise("add", scores, mask))
        for bound, hides in ((self.first, "less"), (self.last, "greater")):
            if bound is not None:
                queries, keys = (positions(size, scores) for size in scores.shape[2:])
                ahead = elementwise("subtract", keys, queries[:, None])
                limit = converted(self.name, bound, ahead.dtype, scores)
                scores = where(elementwise(hides, ahead, limit), -math.inf, scores)
        return scores

    def weights(self, masked: Value, has_mask: bool) -> Value:
        if not has_mask and self.first is None and self.last is None:
            return Softmax(3)(masked)
        sees_any = count_nonzero(masked != -math.inf, 3, keepdims=True) != 0
        return where(sees_any, Softmax(3)(where(sees_any, masked, 0)), self.fill)

    def _swapped(self, x: Value) -> Value:
        return swapaxes(x, 1, 2) if self.heads_last else x

    def kept_for_gradient(self, results: tuple[Any, ...]) -> tuple[Any, ...]:
        return results

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, *inputs: Value) -> list[Value | None]:
        (dy,), results = self.saving_results(dy, y, inputs)
        q, k, v, *mask = inputs
        pullback = AttentionGrad(replace(self, saves=False), ((True, True, True, False)[: len(inputs)],))
        gradients = pullback(*inputs, dy, *results) if any(wanted[:3]) else [None] * 3
        if not any(wanted[3:]):
            return [*gradients, *[None] * len(mask)]
        # A mask's gradient is that of the scores, so these are written out.
        weights = self.weights(self.masked(self.scores(q, k), *mask), True)
        dweights = _grouped_product(self._swapped(dy), self._swapped(v), True)
        return [*gradients, weights * (dweights - sum_(weights * dweights, 3, keepdims=True))]

    def flops(self, q: Spec, k: Spec, v: Spec, *mask: Spec) -> int:
        return 2 * math.prod(known((*q.shape[:3], self.heads_first(k.shape)[2], q.shape[3] + v.shape[3])))


@register("attention_grad")
class AttentionGrad(Pullback):
    op: Attention
    wanted: tuple[tuple[bool, ...], ...]


def _grouped_product(a: Value, b: Value, transpose_b: bool) -> Value:
    """a @ b for each head of a, where neighbouring heads of a share one of b."""
    (batch, heads, rows, depth), shared = a.shape, b.shape[1]
    if heads == shared:
        return MatMul(transpose_b=transpose_b)(a, b)
    c = MatMul(transpose_b=transpose_b)(reshape(a, (batch, shared, heads // shared * rows, depth)), b)
    return reshape(c, (batch, heads, rows, c.shape[3]))


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    offset: Size = 0,
    softcap: float | None = None,
    heads_last: bool = False,
) -> Value:
    """Compute scaled dot-product attention: `softmax(q @ k.mT * scale + mask) @ v`.

    The arrays have the shape (..., heads, positions, depth), and `k` and `v` may have fewer heads than `q`. `scale`
    defaults to 1 / sqrt(depth). A bool `mask` is True where a query may attend to a key. Query i stands at position
    `offset` + i among the keys. With `causal` it attends to no later key, and `window` limits it to so many keys
    (before, after) its position.
    """
    name = "attention"
    inputs = [as_value(name, key, value) for key, value in (("q", q), ("k", k), ("v", v))]
    op = parse_attention(causal, scale, window, offset, softcap, heads_last)
    batch = inputs[0].shape[:-3]
    if any(x.ndim != max(inputs[0].ndim, 3) or shapes_differ(x.shape[:-3], batch) for x in inputs):
        axes = "positions, heads" if op.heads_last else "heads, positions"
        raise ValueError(
            f"{name}: q, k and v have shapes {', '.join(str(x.shape) for x in inputs)}, but must be "
            f"(..., {axes}, depth) with the same leading axes"
        )
    result_dtype = float_result(common_dtype(*inputs))
    inputs = [cast(x, accumulator(result_dtype)) for x in inputs]
    if mask is not None:
        inputs.append(_as_mask(mask, inputs[0]))
    if len(batch) == 1:
        return cast(op(*inputs), result_dtype)
    y = op(*(reshape(x, (product(x.shape[:-3]), *x.shape[-3:])) if x.ndim >= 3 else x for x in inputs))
    return cast(reshape(y, (*batch, *y.shape[1:])), result_dtype)


def _as_mask(mask: Any, q: Value) -> Value:
    """The mask in the type that is computed in, and with q's batch axes if it has any of its own."""
    value, batch = as_value("attention", "mask", mask), q.shape[:-3]
    if value.dtype != BOOL and not is_float(value.dtype):
        raise TypeError(
            f"attention: mask has dtype {value.dtype}, but must hold bools that say which keys are seen, "
            "or floats that are added to the scores"
        )
    if not can_broadcast(value.shape[:-3], batch):
        raise ValueError(f"attention: mask has shape {value.shape}, but q has the batch axes {batch}")
    if len(batch) > 1 and product(value.shape[:-3]) != 1:
        value = broadcast_to(value, (*batch, *value.shape[-3:]))
    return value if value.dtype == BOOL else cast(value, q.dtype)


@arguments.parsed_once
def parse_attention(causal: Any, scale: Any, window: Any, offset: Any, softcap: Any, heads_last: Any) -> Attention:
    name = "attention"
    if window is not None and not (arguments.is_sequence(window) and len(window) == 2):
        raise ValueError(f"{name}: window must be (before, after), with None for no bound, but is {quoted(window)}")
    sides = (None, None) if window is None else window
    before, after = (None if side is None else arguments.integer(name, "window", side, least=0) for side in sides)
    after = 0 if arguments.flag(name, "causal", causal) else after
    position = parse_size(name, "offset", offset)
    if isinstance(position, int):
        arguments.integer(name, "offset", position, least=-arguments.MAX_ARGUMENT)
    if softcap is not None and not 0 < arguments.real(name, "softcap", softcap) < math.inf:
        raise ValueError(f"{name}: softcap must be positive and finite, but is {softcap}")
    return Attention(
        None if scale is None else arguments.real(name, "scale", scale),
        None if before is None else position - before,
        None if after is None else position + after,
        float(softcap or 0),
        arguments.flag(name, "heads_last", heads_last),
    )


def rotary_embedding(
    x: ArrayLike,
    cos: ArrayLike | None = None,
    sin: ArrayLike | None = None,
    *,
    offset: Size = 0,
    base: float = 10000.0,
    interleaved: bool = False,
) -> Value:
    """Turn pairs of the features of x, (..., positions, features), by angles that grow with the position.

    Pair j of n is the features j and n + j, or if `interleaved`, 2j and 2j + 1. Its angle is (offset + position) *
    base ** (-j / n), unless `cos` and `sin` of shape (..., n) are given. Features beyond their pairs stay as they are.
    """
    name = "rotary_embedding"
    value = as_value(name, "x", x)
    if value.ndim < 2 or isinstance(value.shape[-1], Dim):
        raise ValueError(f"{name}: x has shape {value.shape}, but needs positions and a known number of features")
    if (cos is None) != (sin is None):
        raise ValueError(f"{name}: give both cos and sin, or neither")
    wide, axis = widened(value), -1 if arguments.flag(name, "interleaved", interleaved) else -2
    if cos is None:
        tables = _usual_tables(value, parse_size(name, "offset", offset), arguments.real(name, "base", base))
    elif offset != 0:
        raise ValueError(f"{name}: offset does not apply to a cos and sin that are given; index them by the positions")
    else:
        tables = [as_value(name, "cos", cos), as_value(name, "sin", sin)]
    cosines, sines = (cast(table, wide.dtype) for table in tables)
    *leading, features = value.shape
    pairs = cosines.shape[-1] if cosines.ndim else None
    fits = isinstance(pairs, int) and 2 * pairs <= features and can_broadcast(cosines.shape[:-1], tuple(leading))
    if pairs is None or not fits or shapes_differ(cosines.shape, sines.shape):
        raise ValueError(
            f"{name}: cos and sin have shapes {cosines.shape} and {sines.shape}, but must broadcast to "
            f"{tuple(leading)} and then have up to {features // 2} angles"
        )
    flat = (*leading, 2 * pairs)
    turned = wide if 2 * pairs == features else wide[..., : 2 * pairs]
    partners = reshape(flip(reshape(turned, (*leading, *((pairs, 2) if axis == -1 else (2, pairs)))), axis), flat)
    own, other = (reshape(stack(two, axis), (*sines.shape[:-1], 2 * pairs)) for two in ([cosines] * 2, [-sines, sines]))
    y = elementwise("multiply", turned, own) + elementwise("multiply", partners, other)
    return narrowed(y if 2 * pairs == features else concatenate([y, wide[..., 2 * pairs :]], -1), value)


def _usual_tables(x: Value, offset: Size, base: float) -> list[Value]:
    length, features = x.shape[-2:]
    if features % 2 or not 0 < base < math.inf:
        raise ValueError(f"rotary_embedding: needs an even number of features and a positive base: {features}, {base}")
    rates = on_device_of(base ** (-np.arange(0, features, 2) / features), x)
    # In float64, since a distant position's angle has many turns.
    places = elementwise("add", positions(length, x), converted("rotary_embedding", offset, FLOAT64, x))
    angles = elementwise("multiply", places[:, None], rates)
    return [elementwise("cos", angles), elementwise("sin", angles)]
