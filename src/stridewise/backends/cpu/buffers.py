"""Arrays in the form that native kernels take: contiguous, aligned, and of a native type."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.backends.cpu.deferred import Deferred
from stridewise.backends.cpu.native import native, threads
from stridewise.core.backend import Array, Kernel
from stridewise.core.dims import known
from stridewise.core.dtypes import FLOAT32, DType, is_float
from stridewise.core.spec import Spec

# From this size on, a result comes from recycled memory, which needs no page faults.
RECYCLED_BYTES = 1 << 17

# Below this many elements NumPy's copy is over before the native one has started.
_NATIVE_COPY_SIZE = 8192


@functools.cache
def element(dtype: DType) -> Any:
    return native.Element[dtype.name]


def allocator(shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
    size = math.prod(shape) * dtype.itemsize
    if size < RECYCLED_BYTES:
        return functools.partial(np.empty, shape, dtype)
    return lambda: np.ndarray(shape, dtype, native.Block(size))


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    return allocator(shape, dtype)()


def copy_into(target: Array, source: Array) -> Array:
    """Copy between arrays of one shape that do not overlap, casting as NumPy does."""
    types = {source.dtype, target.dtype}
    convertible = len(types) == 1 or (FLOAT32 in types and source.itemsize + target.itemsize == 6)
    if source.size >= _NATIVE_COPY_SIZE and convertible and all(is_float(t) and t.isnative for t in types):
        native.convert(_bits(source), element(source.dtype), _bits(target), element(target.dtype), threads())
    else:
        with np.errstate(over="ignore"):
            np.copyto(target, source, casting="unsafe")
    return target


def contiguous(array: Array, dtype: DType) -> Array:
    """`array` itself if a native kernel can read it as `dtype`, and otherwise a copy that it can."""
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    return copy_into(empty(array.shape, dtype), array)


class NativeKernel(Kernel):
    """A native plan, with the conversions that its inputs and results need.

    The plan reads `input_dtypes` and writes `computed` dtypes, which are then cast to those of `results`.
    """

    def __init__(
        self, plan: Any, input_dtypes: Sequence[DType], results: Sequence[Spec], computed: Sequence[DType]
    ) -> None:
        self.plan, self.algorithm, self.table_bytes = plan, plan.algorithm, plan.table_bytes
        self.input_dtypes, self.results, self.computed = tuple(input_dtypes), tuple(results), tuple(computed)
        self._allocators = [allocator(known(spec.shape), dtype) for spec, dtype in zip(results, computed, strict=True)]
        self._is_plain = len(results) == 1 and results[0].dtype == computed[0]

    def __call__(self, *inputs: Array) -> Any:
        if self._is_plain:
            result = self._allocators[0]()
            self._fill(inputs, result)
            return result
        outputs = [allocate() for allocate in self._allocators]
        self._fill(inputs, *outputs)
        results = [contiguous(output, spec.dtype) for output, spec in zip(outputs, self.results, strict=True)]
        return tuple(results) if len(results) > 1 else results[0]

    def into(self, out: Array, *inputs: Array) -> Any:
        if len(self.results) > 1:
            return super().into(out, *inputs)
        ready = out.dtype == self.computed[0] and out.flags.c_contiguous and out.flags.aligned
        if ready and not any(np.may_share_memory(out, array) for array in inputs):
            self._fill(inputs, out)
            return out
        result = self._allocators[0]()
        self._fill(inputs, result)
        return copy_into(out, result)

    def _fill(self, inputs: Sequence[Array], *outputs: Array) -> None:
        for array, dtype in zip(inputs, self.input_dtypes):  # noqa: B905 - strict= is slow, and the plan counts them.
            if array.dtype is not dtype:
                break
        else:
            if self.plan.try_run(*inputs, *outputs):
                return
        self.plan.run(*map(contiguous, inputs, self.input_dtypes), *outputs)


class DeferredKernel(NamedTuple):
    """A `NativeKernel` whose plan waits for sizes."""

    plan: Deferred
    input_dtypes: Sequence[DType]
    results: Sequence[Spec]
    computed: Sequence[DType]
    operands: Sequence[Spec] = ()  # The last inputs, if they must broadcast to the first result.
    checks_shapes: bool = False  # Whether `infer` must look at each new size, even where those do.
    packer: Deferred | None = None  # The plan then takes what this makes of the second input, ahead of `operands`.

    def resolve(self) -> NativeKernel:
        return NativeKernel(self.plan.resolve(), self.input_dtypes, self.results, self.computed)


def _bits(array: Array) -> Array:
    # The buffer protocol has no code for bfloat16.
    return array.view(np.uint16) if array.itemsize == 2 else array
