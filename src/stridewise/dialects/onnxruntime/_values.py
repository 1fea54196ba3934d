"""Arrays as ONNX Runtime wraps and binds them."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from stridewise.core.backend import Array
from stridewise.core.messages import quoted
from stridewise.dialects.onnxruntime._errors import InvalidArgument


class OrtValue:
    """A NumPy array, whose memory it shares."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0) -> "OrtValue":
        _check_device(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    def numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def element_type(self) -> int:
        return onnx.helper.np_dtype_to_tensor_dtype(self._array.dtype)

    def data_type(self) -> str:
        return tensor_type(self.element_type())

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    def has_value(self) -> bool:
        return True

    def update_inplace(self, array: Array) -> None:
        if (array.shape, array.dtype) != (self._array.shape, self._array.dtype):
            given, own = (f"{x.dtype} {x.shape}" for x in (array, self._array))
            raise InvalidArgument(f"a value of {own} cannot take an array of {given}")
        self._array[...] = array


class IOBinding:
    """The inputs and outputs of `InferenceSession.run_with_iobinding`."""

    def __init__(self, session: Any = None) -> None:
        self._inputs: dict[str, OrtValue] = {}
        self._targets: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = OrtValue(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _check_device(device_type)
        self._inputs[name] = _at(buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        self._targets[name] = None if buffer_ptr is None else _at(buffer_ptr, element_type, shape)

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value.numpy().copy() for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """On a CPU there is nothing to wait for."""

    synchronize_outputs = synchronize_inputs

    def _receive(self, arrays: Sequence[Array]) -> None:
        self._results = []
        for target, array in zip(self._targets.values(), arrays, strict=True):
            if target:
                target.update_inplace(array)
            self._results.append(target or OrtValue(array))


def tensor_type(element_type: int) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(element_type).lower()})"


def _check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise InvalidArgument(f"the device must be 'cpu', but is {quoted(device_type)}")


def _dtype(element_type: Any) -> Any:
    is_number = isinstance(element_type, int)
    return onnx.helper.tensor_dtype_to_np_dtype(element_type) if is_number else np.dtype(element_type)


def _at(address: int, element_type: Any, shape: Sequence[int] | None) -> OrtValue:
    """The caller's own memory."""
    if element_type is None or shape is None or not (address or 0 in shape):
        raise InvalidArgument("a buffer needs its element_type, its shape and an address that is not 0")
    dtype = _dtype(element_type)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return OrtValue(np.ndarray(tuple(shape), dtype, memory))
