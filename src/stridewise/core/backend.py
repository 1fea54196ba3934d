"""What a device offers to the ops: a table of lowerings, each of which turns an op into a kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import numpy as np

from stridewise.core.spec import Spec

# An array on some device.
Array: TypeAlias = Any

HOST = "cpu"

Lowering = TypeVar("Lowering", bound=Callable[..., Any])


class Kernel(ABC):
    """An op prepared for fixed shapes and types. It holds no array, and threads may share it."""

    algorithm = "numpy"
    table_bytes = 0  # Roughly what it holds itself, where that grows with the problem. Caches are bounded by it.

    @abstractmethod
    def __call__(self, *inputs: Array) -> Any:
        """The result, or a tuple of results, for inputs in any memory layout."""

    def into(self, out: Array, *inputs: Array) -> Any:
        """The same with `out` as the first result. It may have any strides, and may overlap an input."""
        results = self(*inputs)
        several = isinstance(results, tuple)
        out[...] = results[0] if several else results
        return (out, *results[1:]) if several else out


class FunctionKernel(Kernel):
    def __init__(self, function: Callable[..., Any], algorithm: str = "numpy", table_bytes: int = 0) -> None:
        self.function, self.algorithm, self.table_bytes = function, algorithm, table_bytes

    def __call__(self, *inputs: Array) -> Any:
        return self.function(*inputs)


class Lowerings:
    """One device's lowerings, by the class of the op. A subclass takes that of its nearest base."""

    def __init__(self) -> None:
        self._table: dict[type, Callable[..., Any]] = {}

    def __call__(self, *kinds: type) -> Callable[[Lowering], Lowering]:
        def enter(lowering: Lowering) -> Lowering:
            if taken := self._table.keys() & kinds:
                raise ValueError(f"there are two lowerings of {taken.pop().__name__}")
            self._table.update(dict.fromkeys(kinds, lowering))
            return lowering

        return enter

    def find(self, op: object) -> Callable[..., Any]:
        """The op's lowering, or one that declines."""
        for kind in type(op).__mro__:
            if kind in self._table:
                return self._table[kind]
        return lambda *_: None


class Backend(ABC):
    """A device."""

    xp: ModuleType  # Its NumPy-like module.
    device = HOST

    @abstractmethod
    def kernel(self, op: Any, *inputs: Spec) -> Kernel:
        """What the op's lowering gives, or `op.plain_kernel` if it declines. `infer` has accepted these known sizes."""

    def compilation(self) -> Any:
        """The device's subclass of `compiler.compilation.Compilation`, if it has passes and executables of its own."""
        return None

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.xp.empty(shape, dtype)

    def copy(self, array: Array) -> Array:
        return array.copy()


# Filled by stridewise.backends, keyed by the top-level package that defines a device's array type.
BACKENDS: dict[str, Callable[[], Backend]] = {}


def array_package(array: Any) -> str:
    # Arithmetic on arrays with no axes gives scalars, and bfloat16's are defined outside NumPy.
    is_numpy = type(array) is np.ndarray or isinstance(array, np.generic)
    return "numpy" if is_numpy else type(array).__module__.partition(".")[0]


def device_of(array: Array) -> str:
    """`HOST`, or a name such as "cuda:0"."""
    return HOST if array_package(array) == "numpy" else f"cuda:{array.device.id}"


def on_device(xp: ModuleType, array: Array) -> Array:
    """`array` as one of `xp`'s. CuPy's own `asarray` drops the sign of a zero that has no axes."""
    if type(array) is xp.ndarray:
        return array
    return xp.asarray(array) if xp is np or np.ndim(array) else xp.asarray(np.reshape(array, 1)).reshape(())


def devices_of(arrays: Iterable[Array]) -> set[str]:
    """Where `arrays` are. One on the host with no axes is a number, which goes wherever the others are."""
    return {device for array in arrays if (device := device_of(array)) != HOST or array.ndim}


def common_device(op: str, devices: Collection[str]) -> str:
    if len(devices) > 1:
        raise TypeError(
            f"{op}: got arrays on {' and '.join(sorted(devices))}; move them to one device first, "
            "with cupy.asarray(array) or array.get()"
        )
    return min(devices, default=HOST)


def backend_on(op: str, device: str) -> Backend:
    backend = BACKENDS["numpy" if device == HOST else "cupy"]()
    if backend.device != device:
        raise ValueError(
            f"{op}: got arrays on {device}, but the current device is {backend.device}; "
            "make the call inside `with array.device:`"
        )
    return backend


def backend_for(op: str, arrays: Iterable[Array]) -> Backend:
    """The back end of the device that holds `arrays`."""
    return backend_on(op, common_device(op, devices_of(arrays)))
