"""Diagonals, triangles and the determinant."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dims import differ, known, maximum, minimum
from stridewise.core.dtypes import FLOAT64, float_result
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.overrides import implements
from stridewise.core.spec import Spec
from stridewise.ops.array.creation import positions
from stridewise.ops.array.gather import Gather
from stridewise.ops.array.pad import pad
from stridewise.ops.array.reshape import expand_dims, moveaxis, reshape
from stridewise.ops.general import GeneralOp, implements_each, parse_axes, parse_size
from stridewise.ops.math.elementwise import elementwise, where
from stridewise.ops.math.reduce import sum_


@register("det")
class Det(GeneralOp):
    """x[..., n, n] -> the determinant of each matrix"""

    takes_stacks = True

    def infer(self, x: Spec) -> Spec:
        check_square(self.name, x)
        return Spec(x.shape[:-2], float_result(x.dtype))

    def compute(self, xp: ModuleType, x: Array) -> Array:
        return xp.linalg.det(x.astype(FLOAT64))

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [elementwise("multiply", expand_dims(dy, (-2, -1)), Cofactors()(x))]

    def flops(self, x: Spec) -> int:
        return 2 * math.prod(known(x.shape)) * int(x.shape[-1]) // 3


@register("cofactors")
class Cofactors(GeneralOp):
    """x[..., n, n] -> each matrix's cofactors, which are the determinant's gradient even where it is singular"""

    takes_stacks = True

    def infer(self, x: Spec) -> Spec:
        check_square(self.name, x)
        return Spec(x.shape, float_result(x.dtype))

    def compute(self, xp: ModuleType, x: Array) -> Array:
        x = x.astype(FLOAT64)
        finite = xp.isfinite(x).all(axis=(-2, -1), keepdims=True)
        u, values, vt = xp.linalg.svd(xp.where(finite, x, 0))
        others = xp.where(xp.eye(x.shape[-1], dtype=bool), 1, values[..., None, :]).prod(axis=-1)
        sign = xp.sign(xp.linalg.det(u) * xp.linalg.det(vt))
        return xp.where(finite, (u * (sign[..., None] * others)[..., None, :]) @ vt, xp.nan)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        # sum(dy * y) is the sum over i of det(x with row i taken from dy). Differentiate each of those.
        rows = positions(x.shape[-2], dy)
        swapped = reshape(rows, (-1, 1, 1)) == reshape(rows, (-1, 1))
        return [sum_(where(swapped, 0, self(where(swapped, expand_dims(dy, -3), expand_dims(x, -3)))), -3)]

    def flops(self, x: Spec) -> int:
        return 24 * math.prod(known(x.shape)) * int(x.shape[-1])


def check_square(op: str, x: Spec) -> None:
    if x.ndim < 2 or differ(x.shape[-2], x.shape[-1]):
        raise ValueError(f"{op}: the last two axes must be a square matrix, but the shape is {x.shape}")


@implements(np.linalg.det)
def _det(a: Value) -> Value:
    return Det()(a)


@implements(np.diagonal)
def diagonal(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    x = moveaxis(a, parse_axes("diagonal", (axis1, axis2), a.ndim), (-2, -1))
    shift = int(parse_size("diagonal", "offset", offset))
    down, right = max(-shift, 0), max(shift, 0)
    steps = positions(maximum(minimum(x.shape[-2] - down, x.shape[-1] - right), 0), x)
    return Gather(x.ndim - 2)(x, steps + down if down else steps, steps + right if right else steps)


@implements(np.trace)
def _trace(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Value:
    return sum_(diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.linalg.diagonal)
def _stacked_diagonal(x: Value, *, offset: int = 0) -> Value:
    return diagonal(x, offset, -2, -1)


@implements(np.linalg.trace)
def _stacked_trace(x: Value, *, offset: int = 0, dtype: Any = None) -> Value:
    return _trace(x, offset, -2, -1, dtype)


@implements(np.diag)
def diag(v: Value, k: int = 0) -> Value:
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ValueError(f"diag: needs a vector or a matrix, but got shape {v.shape}")
    shift, steps = int(parse_size("diag", "k", k)), positions(v.shape[0], v)
    square = where(expand_dims(steps, 1) == steps, v, np.zeros((), v.dtype))
    down, right = max(-shift, 0), max(shift, 0)
    return pad(square, ((down, right), (right, down))) if shift else square


def _triangle(op: str, m: Value, k: int = 0) -> Value:
    if m.ndim < 2:
        raise ValueError(f"{op}: needs at least two axes, but got shape {m.shape}")
    above, offset = positions(m.shape[-1], m) - expand_dims(positions(m.shape[-2], m), 1), parse_size(op, "k", k)
    return where(above <= offset if op == "tril" else above >= offset, m, np.zeros((), m.dtype))


implements_each(_triangle, "tril", "triu")
