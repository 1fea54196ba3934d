"""What a device offers to the ops: kernels prepared from resolved integers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from stridewise.core.dims import known
from stridewise.core.dtypes import DType, accumulator
from stridewise.core.formula import Formula
from stridewise.core.spec import Spec, join_shape
from stridewise.core.taps import channels_first, columns_first, columns_shape, real_taps
from stridewise.core.view import View
from stridewise.core.window import Axis

# An array on some device.
Array: TypeAlias = Any

HOST = "cpu"

# What an average divides by: a window's cells inside the input, those inside the input and its
# padding, all of its taps, or a fixed number.
Divisor: TypeAlias = Literal["real", "padded", "kernel"] | float

# Layer norm; then batch norm with the batch's statistics, with given ones, and the gradient of the former.
Normalization: TypeAlias = Literal["layer", "batch", "fixed", "batch_grad"]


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


class ConvProblem(NamedTuple):
    """A convolution from x to y. Its gradients are described by the same problem."""

    batch: int
    groups: int
    x_channels: int  # In one group, as is y_channels.
    y_channels: int
    axes: tuple[Axis, ...]
    channels_last: bool
    dtype: DType  # Of the result; inputs are converted.
    of_integers: bool = False  # Whether both factors are integers or bools. The sums must then be exact.

    @property
    def x_shape(self) -> tuple[int, ...]:
        return _shape(self, self.groups * self.x_channels, [axis.size for axis in self.axes])

    @property
    def y_shape(self) -> tuple[int, ...]:
        return _shape(self, self.groups * self.y_channels, [axis.out for axis in self.axes])

    @property
    def w_shape(self) -> tuple[int, ...]:
        return (self.groups * self.y_channels, self.x_channels, *(axis.kernel for axis in self.axes))


class PoolProblem(NamedTuple):
    """A pooling from x to y. Its gradient is described by the same problem."""

    batch: int
    channels: int
    axes: tuple[Axis, ...]
    channels_last: bool
    dtype: DType

    @property
    def x_shape(self) -> tuple[int, ...]:
        return _shape(self, self.channels, [axis.size for axis in self.axes])

    @property
    def y_shape(self) -> tuple[int, ...]:
        return _shape(self, self.channels, [axis.out for axis in self.axes])


def _shape(problem: ConvProblem | PoolProblem, channels: int, space: Sequence[int]) -> tuple[int, ...]:
    return known(join_shape(problem.batch, channels, tuple(space), problem.channels_last))


class Backend(ABC):
    """A device. Ops with no method here compute with `xp`, the device's NumPy-like module."""

    name: str
    xp: ModuleType
    device = HOST

    def guarded(self, op: str, prepare: Callable[[], Kernel]) -> Kernel:
        """The kernel that `prepare` gives, with whatever checks this device needs at every call."""
        return prepare()

    @abstractmethod
    def conv(self, problem: ConvProblem, biased: bool) -> Kernel:
        """(x, w, [bias]) -> y"""

    @abstractmethod
    def conv_input_grad(self, problem: ConvProblem, biased: bool) -> Kernel:
        """(dy, w, [bias]) -> dx"""

    @abstractmethod
    def conv_weight_grad(self, problem: ConvProblem) -> Kernel:
        """(x, dy) -> dw"""

    @abstractmethod
    def matmul(self, batch: int, rows: int, depth: int, columns: int, dtype: DType) -> Kernel:
        """(a[batch, rows, depth], b[batch, depth, columns]) -> c[batch, rows, columns], for a float dtype."""

    @abstractmethod
    def max_pool(self, problem: PoolProblem, index_dtype: DType | None) -> Kernel:
        """x -> y, or with an index type, x -> (y, indices)"""

    @abstractmethod
    def unpool(self, problem: PoolProblem, accumulate: bool, from_window: bool) -> Kernel:
        """(y, indices) -> x, skipping -1. `from_window` promises that each index lies in its own window.

        Without that promise, an index out of range is a ValueError or, on a GPU, makes its channel NaN.
        """

    @abstractmethod
    def avg_pool(self, problem: PoolProblem, divisor: Divisor) -> Kernel:
        """x -> y"""

    @abstractmethod
    def avg_pool_grad(self, problem: PoolProblem, divisor: Divisor) -> Kernel:
        """dy -> dx"""

    @abstractmethod
    def lp_pool(self, problem: PoolProblem, p: float) -> Kernel:
        """x -> y"""

    @abstractmethod
    def lp_pool_grad(self, problem: PoolProblem, p: float) -> Kernel:
        """(dy, y, x) -> dx"""

    def im2col(self, problem: PoolProblem, fill: float) -> Kernel:
        """x -> (N, C, *kernel, *out), or channels last (N, *out, *kernel, C), with `fill` for padding."""
        xp, (batch, channels, axes, last, dtype) = self.xp, problem
        kernel, out = tuple(axis.kernel for axis in axes), tuple(axis.out for axis in axes)

        def gather(x: Array) -> Array:
            result = xp.full(columns_shape(batch, channels, kernel, out, last), fill, dtype)
            columns, image = columns_first(xp, result, last), channels_first(xp, x, last)
            for tap in real_taps(axes) if result.size else ():
                columns[..., *tap.position, *tap.outputs] = image[..., *tap.cells]
            return result

        return FunctionKernel(gather)

    def col2im(self, problem: PoolProblem) -> Kernel:
        """columns -> x, summing where windows overlap."""
        xp, (batch, channels, axes, last, dtype) = self.xp, problem
        shape = join_shape(batch, channels, tuple(axis.size for axis in axes), last)

        def scatter(given: Array) -> Array:
            result = xp.zeros(shape, accumulator(dtype))
            columns, image = columns_first(xp, given, last), channels_first(xp, result, last)
            with np.errstate(all="ignore"):
                for tap in real_taps(axes) if result.size else ():
                    image[..., *tap.cells] += columns[..., *tap.position, *tap.outputs]
                return result.astype(dtype, copy=False)

        return FunctionKernel(scatter)

    # The kernels below are optional. Where a device gives None, the op computes with `xp`.

    def scatter_add(self, outer: int, count: int, size: int, inner: int, dtype: DType) -> Kernel | None:
        """(values[outer, count, inner], int64 positions[count]) -> sums[outer, size, inner], skipping -1, for floats"""
        return None

    def fused(self, formula: Formula, dtype: DType, operands: Sequence[Spec], results: Sequence[Spec]) -> Kernel | None:
        """(*operands) -> results, computed in `dtype`"""
        return None

    def total(self, x: Spec, axes: Sequence[int], mean: bool, result: Spec) -> Kernel | None:
        """x -> its sum or its mean over `axes`, which does not drift"""
        return None

    def softmax(self, result: Spec, axis: int, log: bool) -> Kernel | None:
        """x -> y"""
        return None

    def normalize(self, kind: Normalization, axes: Sequence[int], eps: float, results: Sequence[Spec]) -> Kernel | None:
        """The normalisation over `axes`, with the inputs and results of the op that `kind` stands for."""
        return None

    def resample(self, x: Spec, blends: Sequence[tuple[int, Array, Array]], result: Spec) -> Kernel | None:
        """x -> y, by one (axis, cells, weights) after another: output o sums weights[o] * x[cells[o]]."""
        return None

    def concatenate(self, parts: Sequence[Spec], axis: int, result: Spec) -> Kernel | None:
        """(*parts) -> y"""
        return None

    def copy(self, x: Spec, source: View, result: Spec, target: View) -> Kernel | None:
        """x -> y, whose `target` takes the `source` of x, and whose other elements are zero"""
        return None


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
