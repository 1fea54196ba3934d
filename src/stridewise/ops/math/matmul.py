"""Matrix products. Those of floats run on the back end's own kernel."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dims import Size, differ, known, product, shapes_differ
from stridewise.core.dtypes import is_complex, is_float
from stridewise.core.facts import AxisMap
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.overrides import implements
from stridewise.core.spec import Spec
from stridewise.core.values import as_numeric
from stridewise.ops.array.casts import cast
from stridewise.ops.array.complex_parts import by_parts
from stridewise.ops.array.reshape import expand_dims, moveaxis, reshape, squeeze, transpose
from stridewise.ops.array.slicing import stack
from stridewise.ops.general import GeneralOp, broadcast_shapes, check_same_dtype, common_dtype, parse_axes
from stridewise.ops.math.elementwise import elementwise


@register("matmul")
class MatMul(GeneralOp):
    """(a, b) of one dtype and at least two axes -> a @ b, with the batch axes broadcast"""

    transpose_a: bool = False
    transpose_b: bool = False

    linear_in = ((0,), (1,))
    takes_stacks = True

    def infer(self, a: Spec, b: Spec) -> Spec:
        if a.ndim < 2 or b.ndim < 2:
            raise ValueError(f"matmul: needs matrices, but got shapes {a.shape} and {b.shape}")
        (rows, depth), (b_depth, columns) = _matrix(a, self.transpose_a), _matrix(b, self.transpose_b)
        if differ(depth, b_depth):
            raise ValueError(
                f"matmul: shapes {a.shape} and {b.shape} do not fit, since the first has {depth} columns and the "
                f"second {b_depth} rows; transpose or reshape one of them"
            )
        batch = broadcast_shapes("matmul, on the batch axes", a.shape[:-2], b.shape[:-2])
        return Spec((*batch, rows, columns), check_same_dtype(self.name, a, b))

    def axis_map(self, a: Spec, b: Spec) -> AxisMap:
        rows = (None, -2) if self.transpose_a else (-2, None)
        columns = (-1, None) if self.transpose_b else (None, -1)
        return self.broadcasting(a, b)._replace(inputs=((*range(-a.ndim, -2), *rows), (*range(-b.ndim, -2), *columns)))

    def as_stack(self, xp: ModuleType, a: Spec, b: Spec, multiplier: Callable[..., Kernel]) -> Kernel | None:
        """For floats, a kernel round `multiplier(count, rows, depth, columns, dtype)`, which multiplies two stacks."""
        result = self.infer(a, b)
        *batch, rows, columns = shape = known(result.shape)
        depth = int(_matrix(a, self.transpose_a)[1])
        if not is_float(result.dtype):
            return None
        if 0 in (*shape, depth):
            return FunctionKernel(lambda a, b: xp.zeros(shape, result.dtype))
        # With one matrix b, the batch is only more rows.
        folded = product(b.shape[:-2]) == 1
        count, rows = (1, math.prod(batch) * rows) if folded else (math.prod(batch), rows)
        kernel = multiplier(count, rows, depth, columns, result.dtype)

        def run(a: Array, b: Array) -> Array:
            a, b = self._transposed(a, b)
            if not folded:
                a, b = xp.broadcast_to(a, (*batch, rows, depth)), xp.broadcast_to(b, (*batch, depth, columns))
            return kernel(a.reshape(count, rows, depth), b.reshape(count, depth, columns)).reshape(shape)

        return FunctionKernel(run, kernel.algorithm)

    def compute(self, xp: ModuleType, a: Array, b: Array) -> Array:
        return xp.matmul(*self._transposed(a, b))

    def _transposed(self, a: Array, b: Array) -> tuple[Array, Array]:
        return a.swapaxes(-1, -2) if self.transpose_a else a, b.swapaxes(-1, -2) if self.transpose_b else b

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, a: Value, b: Value) -> list[Value | None]:
        flip_a, flip_b = self.transpose_a, self.transpose_b
        da = db = None
        if wanted[0]:
            da = MatMul(flip_b, True)(b, dy) if flip_a else MatMul(False, not flip_b)(dy, b)
        if wanted[1]:
            if b.ndim == 2 and not flip_a:
                # One product sums over the batch too.
                a, dy = (reshape(x, (product(x.shape[:-1]), x.shape[-1])) for x in (a, dy))
            db = MatMul(True, flip_a)(dy, a) if flip_b else MatMul(not flip_a, False)(a, dy)
        return [da, db]

    def flops(self, a: Spec, b: Spec) -> int:
        return 2 * math.prod(known((*self.infer(a, b).shape, _matrix(a, self.transpose_a)[1])))


def _matrix(x: Spec, transposed: bool) -> tuple[Size, Size]:
    return (x.shape[-1], x.shape[-2]) if transposed else (x.shape[-2], x.shape[-1])


@implements(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any) -> Value:
    a, b = as_numeric("matmul", "the first operand", x1), as_numeric("matmul", "the second operand", x2)
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"matmul: got shapes {a.shape} and {b.shape}; multiply by a number with *")
    dtype = common_dtype(a, b)
    left, right = expand_dims(a, 0) if a.ndim == 1 else a, expand_dims(b, 1) if b.ndim == 1 else b
    added = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    result = by_parts(MatMul(), *(x if is_complex(dtype) else cast(x, dtype) for x in (left, right)))
    return squeeze(result, added) if added else result


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Value:
    a, b = as_numeric("tensordot", "a", a), as_numeric("tensordot", "b", b)
    if not arguments.is_sequence(axes):
        number = arguments.integer("tensordot", "axes", axes, least=0)
        axes = range(-number, 0), range(number)
    a_summed, b_summed = parse_axes("tensordot", axes[0], a.ndim), parse_axes("tensordot", axes[1], b.ndim)
    a_kept = [axis for axis in range(a.ndim) if axis not in a_summed]
    b_kept = [axis for axis in range(b.ndim) if axis not in b_summed]
    left, right = transpose(a, (*a_kept, *a_summed)), transpose(b, (*b_summed, *b_kept))
    rows, depth, columns = left.shape[: len(a_kept)], left.shape[len(a_kept) :], right.shape[len(b_summed) :]
    if shapes_differ(depth, right.shape[: len(b_summed)]):
        raise ValueError(f"tensordot: axes {a_summed} of {a.shape} and {b_summed} of {b.shape} must have equal sizes")
    left = reshape(left, (product(rows), product(depth)))
    right = reshape(right, (product(right.shape[: len(b_summed)]), product(columns)))
    return reshape(matmul(left, right), rows + columns)


@implements(np.dot)
def _dot(a: Any, b: Any) -> Value:
    a, b = as_numeric("dot", "a", a), as_numeric("dot", "b", b)
    if a.ndim == 0 or b.ndim == 0:
        return elementwise("multiply", a, b)
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements(np.outer)
def _outer(a: Any, b: Any) -> Value:
    return elementwise(
        "multiply", reshape(as_numeric("outer", "a", a), (-1, 1)), reshape(as_numeric("outer", "b", b), -1)
    )


@implements(np.inner)
def _inner(a: Any, b: Any) -> Value:
    a, b = as_numeric("inner", "a", a), as_numeric("inner", "b", b)
    return elementwise("multiply", a, b) if a.ndim == 0 or b.ndim == 0 else tensordot(a, b, (-1, -1))


@implements(np.vdot)
def _vdot(a: Any, b: Any) -> Value:
    a, b = as_numeric("vdot", "a", a), as_numeric("vdot", "b", b)
    if differ(a.size, b.size):
        raise ValueError(f"vdot: shapes {a.shape} and {b.shape} must have as many elements")
    return matmul(reshape(np.conj(a) if is_complex(a.dtype) else a, (a.size,)), reshape(b, (b.size,)))


@implements(np.kron)
def _kron(a: Any, b: Any) -> Value:
    a, b = as_numeric("kron", "a", a), as_numeric("kron", "b", b)
    ndim = max(a.ndim, b.ndim)
    pairs = list(zip(*((1,) * (ndim - x.ndim) + x.shape for x in (a, b)), strict=True))
    outer = reshape(a, [size for n, _ in pairs for size in (n, 1)])
    inner = reshape(b, [size for _, n in pairs for size in (1, n)])
    return reshape(elementwise("multiply", outer, inner), [m * n for m, n in pairs])


@implements(np.cross)
def _cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Value:
    given = as_numeric("cross", "a", a), as_numeric("cross", "b", b)
    axes = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = (moveaxis(x, at, -1) for x, at in zip(given, axes, strict=False))
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ValueError(f"cross: takes vectors of 3 elements, but these have {a.shape[-1]} and {b.shape[-1]}")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return stack(parts, axes[2])


@implements(np.linalg.cross)
def _linalg_cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Value:
    return _cross(x1, x2, axis=axis)
