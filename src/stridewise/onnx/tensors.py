"""ONNX's element types and tensors as NumPy's. External data is found from the model's path, its `source`."""

import functools
import math
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx

from stridewise.core.backend import Array
from stridewise.core.dtypes import DType, is_complex, is_supported
from stridewise.core.messages import quoted

NOT_NUMERIC = (
    "strings and encoded images are not supported; tokenise or decode them in Python, and load the model's "
    "numeric part with inputs= and outputs="
)
_NARROW: dict[int, tuple[str, int]] = {
    onnx.TensorProto.INT4: ("int8", 4),
    onnx.TensorProto.UINT4: ("uint8", 4),
    onnx.TensorProto.INT2: ("int8", 2),
    onnx.TensorProto.UINT2: ("uint8", 2),
}


@functools.cache
def dtype_of(code: int) -> DType:
    """NumPy's type for one of ONNX's."""
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise ValueError(f"ONNX has no element type number {code}")
    if code == onnx.TensorProto.STRING:
        raise ValueError(f"its element type is STRING: {NOT_NUMERIC}")
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    if not is_supported(dtype) or is_complex(dtype):
        raise ValueError(f"the element type {onnx.TensorProto.DataType.Name(code)} is not supported")
    return dtype


def code_dtype_of(code: int) -> DType:
    """As `dtype_of`, but integers of 2 or 4 bits are held in a byte each. `bits_of` tells them apart."""
    if code not in _NARROW:
        return dtype_of(code)
    kind, bits = _NARROW[code]
    return np.dtype(kind, metadata={"bits": bits})


def bits_of(dtype: DType) -> int:
    return int(dtype.metadata["bits"]) if dtype.metadata and "bits" in dtype.metadata else 8 * dtype.itemsize


def value_info(name: str, dtype: DType, shape: Iterable[object]) -> onnx.ValueInfoProto:
    """The declaration of a tensor. A size that is neither a number nor a name is left open."""
    sizes = [size if isinstance(size, int | str) else None for size in shape]
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), sizes)


def array_of(tensor: onnx.TensorProto, source: Path | None) -> Array:
    try:
        dtype = code_dtype_of(tensor.data_type)
    except ValueError as error:
        raise ValueError(f"the tensor {tensor.name!r}: {error}") from None
    if not onnx.external_data_helper.uses_external_data(tensor):
        try:
            array = onnx.numpy_helper.to_array(tensor)
            return array.astype(dtype) if tensor.data_type in _NARROW else array
        except ValueError as error:
            raise ValueError(f"the tensor {tensor.name!r} is damaged: {error}") from None
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    where = f"the tensor {quoted(tensor.name)} lies in the external data file {quoted(location)}"
    if source is None:
        raise ValueError(f"{where}; pass the model's path, or read it with onnx.load")
    try:
        return _read(_data_file(source, location), tensor, int(entries.get("offset", 0)), entries.get("length"))
    except FileNotFoundError:
        raise FileNotFoundError(f"{where}, which is missing from {source.parent}; put it beside the model") from None
    except (ValueError, TypeError, OSError) as error:
        raise ValueError(f"{where}, which is damaged, a Git LFS pointer, or not safe to read: {error}") from None


def _data_file(source: Path, location: str) -> Path:
    """The Hugging Face cache links a model and its data into one other folder. No link may lead anywhere else."""
    folders = [Path(os.path.realpath(source.parent)), Path(os.path.realpath(source)).parent]
    if os.path.isabs(location):
        raise ValueError("its location is absolute, and not within the model's folder")
    for folder in folders:
        path = Path(os.path.realpath(folder / location))
        if not any(map(path.is_relative_to, folders)):
            raise ValueError("it leads outside the model's folder")
        if path.is_file():
            return path
        if path.exists():
            raise ValueError("it is not a regular file")
    raise FileNotFoundError(location)


def _read(path: Path, tensor: onnx.TensorProto, offset: int, length: str | None) -> Array:
    dtype, count = code_dtype_of(tensor.data_type), math.prod(tensor.dims)
    needed, size = -(-count * bits_of(dtype) // 8), path.stat().st_size
    if min(offset, *tensor.dims, 0) < 0 or offset + needed > size or int(length or 0) not in (0, needed):
        raise ValueError(f"shape {tuple(tensor.dims)} needs {needed} bytes from {offset} on, in a file of {size}")
    if tensor.data_type in _NARROW:
        packed = np.fromfile(path, np.uint8, needed, offset=offset).tobytes()
        return array_of(onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=packed), None)
    return np.fromfile(path, dtype, count, offset=offset).reshape(tuple(tensor.dims))


def dense_array_of(tensor: onnx.SparseTensorProto, source: Path | None) -> Array:
    values, indices = array_of(tensor.values, source), array_of(tensor.indices, source)
    array = np.zeros(tuple(tensor.dims), values.dtype)
    try:
        array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, array.shape)] = values
    except IndexError as error:
        raise ValueError(f"the sparse tensor {tensor.values.name!r} is damaged: {error}") from None
    return array
