"""ONNX's element types and tensors as NumPy's. External data comes from the model's `folder`."""

import functools
import os

import numpy as np
import onnx

from stridewise.core.backend import Array
from stridewise.core.dtypes import DType, is_supported


@functools.cache
def dtype_of(code: int) -> DType:
    """NumPy's type for one of ONNX's."""
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise ValueError(f"ONNX has no element type number {code}")
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    if not is_supported(dtype):
        raise ValueError(f"the element type {onnx.TensorProto.DataType.Name(code)} is not supported")
    return dtype


def array_of(tensor: onnx.TensorProto, folder: str | None) -> Array:
    try:
        dtype_of(tensor.data_type)
    except ValueError as error:
        raise ValueError(f"the tensor {tensor.name!r}: {error}") from None
    if not onnx.external_data_helper.uses_external_data(tensor):
        try:
            return onnx.numpy_helper.to_array(tensor)
        except ValueError as error:
            raise ValueError(f"the tensor {tensor.name!r} is damaged: {error}") from None
    location = onnx.external_data_helper.ExternalDataInfo(tensor).location
    where = f"the tensor {tensor.name!r} lies in the external data file {location!r}"
    if folder is None:
        raise ValueError(f"{where}; pass the model's path, or read it with onnx.load")
    try:
        return onnx.numpy_helper.to_array(tensor, folder)
    except (ValueError, OSError, onnx.checker.ValidationError) as error:
        if not os.path.lexists(os.path.join(folder, location)):
            raise FileNotFoundError(f"{where}, which is missing from {folder}; put it beside the model") from None
        raise ValueError(f"{where}, which is damaged, a Git LFS pointer, or not safe to read: {error}") from None


def dense_array_of(tensor: onnx.SparseTensorProto, folder: str | None) -> Array:
    values, indices = array_of(tensor.values, folder), array_of(tensor.indices, folder)
    array = np.zeros(tuple(tensor.dims), values.dtype)
    try:
        array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, array.shape)] = values
    except IndexError as error:
        raise ValueError(f"the sparse tensor {tensor.values.name!r} is damaged: {error}") from None
    return array
