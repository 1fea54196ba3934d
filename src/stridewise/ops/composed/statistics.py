"""Covariances and counts."""

from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.dims import maximum
from stridewise.core.dtypes import FLOAT64, INT64, is_complex, parse_dtype
from stridewise.core.node import Value
from stridewise.core.overrides import implements
from stridewise.ops.array.casts import cast
from stridewise.ops.array.complex_parts import conjugate, real
from stridewise.ops.array.creation import converted
from stridewise.ops.array.gather import ScatterAdd
from stridewise.ops.array.reshape import reshape, transpose, with_ndim
from stridewise.ops.array.slicing import concatenate
from stridewise.ops.composed.inputs import as_input, as_vector, of_length, present_value
from stridewise.ops.general import as_sizes, common_dtype, is_negative, parse_size
from stridewise.ops.math.elementwise import elementwise, where
from stridewise.ops.math.reduce import extreme, mean, sum_


def _variables(name: str, value: Any, rowvar: bool) -> Value:
    """A row for each."""
    x = as_input("cov", name, value)
    if x.ndim > 2:
        raise ValueError(f"cov: {name} must have at most two axes, but has shape {x.shape}")
    return transpose(x) if x.ndim == 2 and not rowvar else with_ndim(x, 2)


def _weights(name: str, value: Any, x: Value) -> Value:
    weights = cast(of_length("cov", name, as_input("cov", name, value, real=True), x.shape[1], x), FLOAT64)
    if (numbers := present_value(weights)) is not None:
        if (numbers < 0).any():
            raise ValueError(f"cov: {name} must not be negative")
        if name == "fweights" and (numbers % 1).any():
            raise TypeError("cov: fweights must be whole numbers")
    return weights


@implements(np.cov)
def _cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Value:
    x = concatenate([_variables("m", m, rowvar), *([] if y is None else [_variables("y", y, rowvar)])])
    x = cast(x, common_dtype(x, np.float64(0)) if dtype is None else parse_dtype("cov", dtype))
    lost = int(not bias) if ddof is None else arguments.integer("cov", "ddof", ddof, least=-arguments.MAX_ARGUMENT)
    if fweights is None and aweights is None:
        weighted = centred = x - mean(x, 1, keepdims=True)
        freedom = converted("cov", x.shape[1] - lost, FLOAT64, x)
    else:
        reliability = 1 if aweights is None else _weights("aweights", aweights, x)
        weights = reliability if fweights is None else reliability * _weights("fweights", fweights, x)
        centred = x - sum_(x * weights, 1, keepdims=True) / (total := sum_(weights))
        weighted, freedom = centred * weights, total - lost * sum_(weights * reliability) / total
    matrix = elementwise("divide", centred @ conjugate(transpose(weighted)), elementwise("maximum", freedom, 0))
    return cast(reshape(matrix, ()) if matrix.shape == (1, 1) else matrix, x.dtype)


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Value:
    matrix = _cov(x, y, rowvar, dtype=dtype)
    if not matrix.ndim:
        return matrix / matrix
    spreads = np.sqrt(real(np.diagonal(matrix)))
    matrix = matrix / spreads[:, None] / spreads
    return matrix if is_complex(matrix.dtype) else np.clip(matrix, -1, 1)


@implements(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Value:
    op = "bincount"
    bins, least = as_vector(op, "x", x), parse_size(op, "minlength", minlength)
    if bins.dtype.kind not in "biu":
        raise TypeError(f"bincount: x must hold integers, but has dtype {bins.dtype}")
    if is_negative(least):
        raise ValueError(f"bincount: minlength must not be negative, but is {least}")
    bins = cast(bins, INT64)
    if weights is None:
        amounts = np.ones_like(bins)
    else:
        amounts = cast(of_length(op, "weights", as_input(op, "weights", weights, real=True), bins.size, bins), FLOAT64)
    highest = np.maximum(extreme("max", bins, [0], keepdims=False), -1)
    (needed,) = as_sizes(where(np.any(bins < 0), -1, highest + 1), "bincount: x")
    return ScatterAdd(0, (maximum(needed, least),))(amounts, bins)
