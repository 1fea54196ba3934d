"""From what a user feeds or assigns to an array of a node's dtype."""

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dtypes import DType, is_float


def cast(what: str, array: Array, dtype: DType) -> Array:
    """`array` in `dtype`. A float may be rounded, but an integer type must hold every value exactly."""
    if array.dtype == dtype:
        return array
    if is_float(dtype) or np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype)
    if (lost := converted != array).any():
        raise ValueError(
            f"{what} holds {array[lost][0]}, which the declared dtype {dtype} cannot hold; "
            "convert the array yourself, or declare another dtype"
        )
    return converted


def private_copy(what: str, array: Array, dtype: DType) -> Array:
    converted = cast(what, array, dtype)
    return converted.copy(order="C") if converted is array or not converted.flags.c_contiguous else converted
