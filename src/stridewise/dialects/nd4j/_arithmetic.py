"""Broadcasting arithmetic, and matrix algebra."""

from collections.abc import Callable

import numpy as np

from stridewise.core.dims import differ, shapes_differ
from stridewise.core.dtypes import is_float, native_order
from stridewise.core.node import Value
from stridewise.dialects.nd4j._request import Request, named, pull_back
from stridewise.ops.array.casts import cast
from stridewise.ops.general import broadcast_shapes
from stridewise.ops.math.linalg import Det
from stridewise.ops.math.matmul import matmul


def _floordiv(x: Value, y: Value) -> Value:
    # On floats NumPy's own differs from floor(x / y): it gives 9 for 1 and 0.1.
    return np.floor(x / y) if is_float(np.result_type(x.dtype, y.dtype)) else np.floor_divide(x, y)


BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "reversesubtract": lambda x, y: np.subtract(y, x),
    "reversedivide": lambda x, y: np.divide(y, x),
    "floordiv": _floordiv,
    "floormod": lambda x, y: x - y * _floordiv(x, y),
}


@named(*BINARY)
def _binary(request: Request) -> Value:
    x, y = request.take("x", "y")
    broadcast_shapes(request.name, x.shape, y.shape)
    return BINARY[request.name.removesuffix("_bp")](x, y)


@named(*(f"{name}_bp" for name in BINARY))
def _binary_bp(request: Request) -> tuple[Value, ...]:
    return pull_back(request, _binary, 2, request.take("x", "y", "g")[2])


@named("matmul", "mmul", "gemm", "gemv", "dot")
def _matmul(request: Request) -> Value:
    x, y = request.take("x", "y")
    a, b = _swapped(x, request.integer(0, "tX", 0)), _swapped(y, request.integer(1, "tY", 0))
    ranks_fit = min(a.ndim, b.ndim) > 0 and (a.ndim == b.ndim or max(a.ndim, b.ndim) == 2)
    if not ranks_fit or shapes_differ(a.shape[:-2], b.shape[:-2]) or differ(a.shape[-1], b.shape[-min(b.ndim, 2)]):
        raise ValueError(
            f"{request.name}: cannot multiply shapes {a.shape} and {b.shape}, which are x and y after their "
            "transposes; the inner sizes must agree, and batch axes do not broadcast"
        )
    result = _swapped(matmul(a, b), request.integer(2, "tZ", 0))
    alpha, beta = request.real(0, "alpha", 1.0), request.real(1, "beta", 0.0)
    if alpha != 1:
        result = alpha * result
    # An output of the wrong shape is refused when it is filled.
    if beta != 0 and request.out is not None and request.out.shape == result.shape:
        result = result + beta * request.out.astype(result.dtype)
    return result


@named("matmul_bp")
def _matmul_bp(request: Request) -> tuple[Value, ...]:
    return pull_back(request, _matmul, 2, request.take("x", "y", "g")[2])


@named("trace")
def _trace(request: Request) -> Value:
    (x,) = request.take("x")
    if x.ndim < 2:
        raise ValueError(f"trace: x has shape {x.shape}, but needs at least 2 axes")
    return cast(np.linalg.trace(x), native_order(x.dtype))


@named("matrix_determinant")
def _determinant(request: Request) -> Value:
    return Det()(*request.take("x"))


@named("diag")
def _diag(request: Request) -> Value:
    (x,) = request.take("x")
    if x.ndim > 3:
        raise ValueError(f"diag: x has shape {x.shape}, but may have at most 3 axes")
    return np.reshape(np.diag(np.reshape(x, (x.size,))), x.shape * 2)


def _swapped(x: Value, swap: int) -> Value:
    return np.swapaxes(x, -1, -2) if swap and x.ndim > 1 else x
