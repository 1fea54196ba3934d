"""What every call on a GPU checks: where its arrays are, and that the op could stay on the device."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from stridewise.core.backend import Array, Kernel, backend_for, on_device
from stridewise.core.op import as_tuple

# How CuPy and NumPy say that code has asked for NumPy's arrays, or for a function that CuPy lacks.
_NEEDS_NUMPY = ("Implicit conversion to a NumPy array", "no implementation found for", "Unsupported type <class 'numpy")


class GuardedKernel(Kernel):
    """Kernels are cached by type and shape, which do not tell one GPU from another."""

    def __init__(self, op: str, prepare: Callable[[], Kernel], xp: ModuleType) -> None:
        self._op, self._xp = op, xp
        self._kernel: Kernel = self._checked(prepare)
        self.algorithm = self._kernel.algorithm

    def __call__(self, *inputs: Array) -> Any:
        xp = self._xp
        current = xp.cuda.runtime.getDevice()
        for array in inputs:
            if type(array) is not xp.ndarray or array.data.device_id != current:
                backend_for(self._op, inputs)  # It refuses mixed devices, and any but the current one.
                inputs = tuple(on_device(xp, array) for array in inputs)
                break
        results = self._checked(self._kernel, *inputs)
        for result in as_tuple(results):
            if not isinstance(result, xp.ndarray):
                raise self._refusal("it made its result with NumPy")
        return results

    def _checked(self, function: Callable[..., Any], *arguments: Array) -> Any:
        try:
            return function(*arguments)
        except (NotImplementedError, AttributeError, TypeError) as error:
            is_missing = isinstance(error, AttributeError) and str(error).startswith("module 'cupy")
            if is_missing or isinstance(error, NotImplementedError) or any(sign in str(error) for sign in _NEEDS_NUMPY):
                raise self._refusal(str(error)) from error
            raise

    def _refusal(self, reason: str) -> TypeError:
        return TypeError(f"{self._op}: has no GPU path ({reason}); to run it on the CPU, pass array.get()")
