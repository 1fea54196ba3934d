"""Which element types are accepted, and which type a result has."""

from typing import Any, TypeAlias

import numpy as np

from stridewise.core.messages import shortened

DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)


def is_float(dtype: DType) -> bool:
    """Whether it is a real floating-point type: one that has an order and infinities, and that kernels take."""
    # bfloat16 is recognised by name, so that ml_dtypes need not be installed.
    return dtype.char in "efd" or (dtype.kind == "V" and dtype.name == "bfloat16")


def is_complex(dtype: DType) -> bool:
    return dtype.char in "FD"


def is_inexact(dtype: DType) -> bool:
    """Whether its arithmetic rounds, as that of integers and bools does not."""
    return is_float(dtype) or is_complex(dtype)


def is_differentiable(dtype: DType) -> bool:
    """Whether a value of this type can have a gradient."""
    return is_inexact(dtype)


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def is_supported(dtype: DType) -> bool:
    return dtype.kind in "biu" or is_inexact(dtype)


def native_order(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def parse_dtype(op: str, dtype: Any) -> DType:
    """A supported type in native byte order, from any of NumPy's spellings."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        import ml_dtypes

        dtype = ml_dtypes.bfloat16
    try:
        parsed = np.dtype(dtype)
    except (TypeError, ValueError) as error:  # NumPy quotes it in full.
        raise type(error)(f"{op}: {shortened(str(error))}") from None
    if not is_supported(parsed):
        raise TypeError(f"{op}: dtype must be a float, complex, integer or bool type, but is {shortened(str(parsed))}")
    return native_order(parsed)


def float_result(*dtypes: DType) -> DType:
    """NumPy's common type, or float64 where all are integers."""
    common = np.result_type(*dtypes)
    return common if is_inexact(common) else FLOAT64


def accumulator(dtype: DType) -> DType:
    """The type in which a float result is computed: the half-width types use float32."""
    return native_order(dtype) if dtype.char in "dFD" else FLOAT32


def widest(dtype: DType) -> DType:
    """float64, or for a complex type complex128."""
    return COMPLEX128 if is_complex(dtype) else FLOAT64


def complex_dtype(dtype: DType) -> DType:
    """The complex type that holds a float or complex type."""
    return COMPLEX128 if dtype.char in "dD" else COMPLEX64


def part_dtype(dtype: DType) -> DType:
    """The type of the real part."""
    return np.dtype(dtype.char.lower()) if is_complex(dtype) else dtype
