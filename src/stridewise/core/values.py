"""From whatever a user passes to an array or a node."""

from typing import Any

import numpy as np

from stridewise.core.backend import BACKENDS, Array, array_package, on_device
from stridewise.core.dtypes import complex_dtype, is_supported, native_order, part_dtype
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value, unwrapped
from stridewise.core.spec import Spec

FOR_COMPLEX = "of complex numbers, take np.real, np.imag or np.abs first"

_COMMON_DTYPES = frozenset(map(np.dtype, "fd"))


def as_value(op: str, name: str, value: Any) -> Value:
    """Return `value` as a node or an array of real numbers, without a copy. Errors cite `op` and `name`."""
    if type(value) is np.ndarray and value.dtype in _COMMON_DTYPES:
        return value
    if (value := as_numeric(op, name, value)).dtype.kind == "c":
        raise TypeError(f"{op}: {name} has dtype {value.dtype}, but must hold real numbers; {FOR_COMPLEX}")
    return value


def as_numeric(op: str, name: str, value: Any) -> Value:
    """As `as_value`, for an argument that may be complex."""
    if (type(value) is np.ndarray and value.dtype in _COMMON_DTYPES) or isinstance(value, Node):
        return value
    if is_sparse(value):
        raise TypeError(
            f"{op}: {name} is a sparse {type(value).__name__}, but must be dense; convert it with toarray()"
        )
    if value is None or isinstance(value, dict | set | str):
        raise TypeError(f"{op}: {name} must be an array, but is {quoted(value)}")
    package = array_package(value)
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError(f"{op}: {name} is a masked array, whose mask would be ignored; pass {name}.filled(value)")
    if package == "numpy" or package not in BACKENDS:
        only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        try:
            value = np.from_dlpack(value) if only_dlpack else np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{op}: {name} is not an array: {error}") from None
    if not is_supported(value.dtype):
        raise TypeError(
            f"{op}: {name} has dtype {value.dtype}, but must hold numbers: "
            "float16, bfloat16, float32, float64, complex64, complex128, integers or bools"
        )
    return value


def is_sparse(value: Any) -> bool:
    return hasattr(value, "toarray") and hasattr(value, "nnz")


def on_device_of(value: Value, like: Value) -> Value:
    """`value` on the GPU of `like`, if it is on the host. This is for numbers, indices and seeds only."""
    if isinstance(value, Node) or isinstance(array := unwrapped(like), Node | np.ndarray | np.generic):
        return value
    if array_package(value) != "numpy" or array_package(array) not in BACKENDS:
        return value
    return on_device(BACKENDS[array_package(array)]().xp, value)


def spec_of(value: Value) -> Spec:
    return value.spec if isinstance(value, Node) else Spec(value.shape, native_order(value.dtype))


def as_array(op: str, name: str, value: Any) -> Array:
    if isinstance(value, Node):
        raise TypeError(f"{op}: {name} must be an array, but is the node {value!r}; evaluate it first")
    return as_numeric(op, name, value)


def as_pairs(z: Array) -> Array:
    """A complex array as floats, with the two parts along a new last axis. It is a view where it can be."""
    dense = z.astype(native_order(z.dtype), order="C", copy=False)
    return dense.reshape(-1).view(part_dtype(z.dtype)).reshape(*z.shape, 2)


def from_pairs(pairs: Array) -> Array:
    dense = pairs.astype(pairs.dtype, order="C", copy=False)
    return dense.reshape(-1).view(complex_dtype(pairs.dtype)).reshape(pairs.shape[:-1])


def to_host(array: Array) -> Array:
    return np.asarray(array) if isinstance(array, np.ndarray | np.generic) else array.get()
