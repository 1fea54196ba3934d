"""The one door: calling an op computes on arrays and records on nodes."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ClassVar, TypeVar, dataclass_transform

import numpy as np

from stridewise.core.backend import (
    BACKENDS,
    Array,
    Backend,
    FunctionKernel,
    Kernel,
    array_package,
    backend_for,
    common_device,
    devices_of,
)
from stridewise.core.caching import TABLES
from stridewise.core.dims import Dim, known
from stridewise.core.dtypes import native_order
from stridewise.core.facts import ALL_INPUTS, Facts
from stridewise.core.node import Node, Value, current
from stridewise.core.recorder import STAGING
from stridewise.core.settings import current_settings
from stridewise.core.spec import Spec
from stridewise.core.values import FOR_COMPLEX, spec_of

MAX_RESULT_BYTES = 2**42
MAX_CACHED_KERNELS = 1024

# Every op class by its name, which is also what saved files call it.
OPS: dict[str, type[Op]] = {}

OpClass = TypeVar("OpClass", bound="type[Op]")

_level = operator.attrgetter("level")
_kernels: dict[tuple[Any, ...], Kernel] = {}


class Op(Facts):
    """An operation with its attributes fixed. Subclasses are declared with `register`.

    An op gives `infer`, `compute` and `grad`. A device may lower it to a kernel in place of `compute`.
    Its inputs are arrays or nodes; the public function round it has already converted what the user passed.
    """

    name: ClassVar[str]

    _identity: ClassVar[Callable[[Op], Any]]  # Gives the name and the attributes.
    _hash: ClassVar[int] = 0

    # Whether a graph's file may hold it. Those that only the optimiser makes trust their attributes.
    is_saved: ClassVar[bool] = True

    flops_per_element: ClassVar[int | None] = None  # Of the first input.

    @property
    def label(self) -> str:
        """What automatic names and summaries call it. One class may stand for several functions."""
        return self.name

    def infer(self, *inputs: Any) -> Spec | tuple[Spec, ...]:
        """The result's spec from the inputs' specs; a plain tuple if there are several. Sizes may be unknown."""
        raise NotImplementedError

    def plain_kernel(self, xp: ModuleType, *inputs: Spec) -> Kernel:
        """`compute` as a kernel, for a device whose lowering declines or that has none."""
        return FunctionKernel(functools.partial(self.compute, xp))

    def compute(self, xp: ModuleType, *inputs: Any) -> Any:
        """The result, computed with the device's NumPy-like module."""
        raise NotImplementedError

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, /, *inputs: Any) -> Sequence[Value | None]:
        """One gradient per input, written in ops so that it can itself be differentiated.

        Only the `wanted` ones are read, and None means zero. A gradient may be left broadcast, or in
        a wider type; the caller reduces it. With several results, `y` and `dy` are tuples, and `dy`
        holds None where no gradient arrived.
        """
        raise TypeError(f"{self.name} has no gradient")

    def grad_reads_inputs(self) -> bool:
        """False if `grad` needs only the inputs' shapes, which saves a tape from copying plain arrays."""
        return ALL_INPUTS not in self.linear_in

    def for_gradient(self) -> Op:
        """The op to run when a gradient will follow: itself, or one that adds to its results for `grad`."""
        return self

    def flops(self, *inputs: Any) -> int:
        """Floating-point operations on inputs of these known specs: by default, one per result element."""
        if self.flops_per_element is not None:
            return self.flops_per_element * math.prod(known(inputs[0].shape))
        return sum(math.prod(known(spec.shape)) for spec in as_tuple(self.infer(*inputs)))

    def __hash__(self) -> int:
        # Every eager call looks its kernel up by the op.
        return self._hash or vars(self).setdefault("_hash", hash(type(self)._identity(self)))

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and type(self)._identity(other) == type(self)._identity(self)

    def __repr__(self) -> str:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return f"{type(self).__name__}({', '.join(f'{field.name}={getattr(self, field.name)!r}' for field in fields)})"

    def __call__(self, *inputs: Value, out: Array | None = None) -> Any:
        key = [self, current_settings()]
        for value in inputs:
            if isinstance(value, Node):
                return self._record(inputs, out)
            key += type(value), value.shape, value.dtype
        kernel = _kernels.get(signature := tuple(key))
        if kernel is None:
            kernel = self.kernel_for(backend_for(self.label, inputs), [spec_of(value) for value in inputs])
            if len(_kernels) >= MAX_CACHED_KERNELS:
                _kernels.clear()  # Cheap to refill, and safe between threads without a lock.
            _kernels[signature] = kernel
            TABLES.admit(signature, kernel.table_bytes, functools.partial(_kernels.pop, signature, None))
        if out is None:
            return kernel(*inputs)
        self._check_out(out, inputs)
        return kernel.into(out, *inputs)

    def kernel_for(self, backend: Backend, inputs: Sequence[Spec]) -> Kernel:
        """Check inputs of known sizes, and make a kernel for them."""
        for spec in as_tuple(inferred_specs(self, *inputs)):
            if (
                math.prod(size or 1 for size in spec.shape if not isinstance(size, Dim)) * spec.dtype.itemsize
                > MAX_RESULT_BYTES
            ):
                raise ValueError(
                    f"{self.name}: the result would have shape {spec.shape}, which is over the limit of "
                    f"{MAX_RESULT_BYTES >> 40} TiB; check the sizes, stride and padding"
                )
        return backend.kernel(self, *inputs)

    def _record(self, inputs: Sequence[Value], out: Array | None) -> Any:
        if out is not None:
            raise TypeError(f"{self.name}: out= cannot be used on nodes or under vjp; use the returned value")
        inputs = list(map(current, inputs))
        recorders = [value.recorder for value in inputs if isinstance(value, Node)]
        if (staging := STAGING.get()) is not None:
            recorders.append(staging)
        return max(recorders, key=_level).record(self, inputs)

    def _check_out(self, out: Array, inputs: Sequence[Array]) -> None:
        if array_package(out) in BACKENDS:
            common_device(self.name, devices_of((*inputs, out)))
        on_device = array_package(out) in BACKENDS and array_package(out) == array_package(inputs[0]) != "numpy"
        on_host = isinstance(out, np.ndarray) and isinstance(inputs[0], np.ndarray) and not hasattr(out, "mask")
        if not (on_host or on_device):
            raise TypeError(f"{self.name}: out must be an array like the input, but is a {type(out).__name__}")
        check_output(self.name, "out", out, as_tuple(self.infer(*map(spec_of, inputs)))[0])


def check_output(op: str, name: str, out: Array, result: Spec) -> None:
    """Refuse an array that cannot take the result."""
    if out.shape != result.shape:
        raise ValueError(f"{op}: {name} has shape {out.shape}, but the result has shape {result.shape}")
    if native_order(out.dtype) != result.dtype:
        raise TypeError(f"{op}: {name} has dtype {out.dtype}, but the result has dtype {result.dtype}")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError(f"{op}: {name} is read-only")
    if out.size and any(stride == 0 and size > 1 for stride, size in zip(out.strides, out.shape, strict=True)):
        raise ValueError(f"{op}: {name} has strides {out.strides}, so its elements share memory")


@functools.lru_cache(4096)
def inferred_specs(op: Op, *inputs: Spec) -> Spec | tuple[Spec, ...]:
    """`op.infer`, remembered, since a network repeats the same few steps in layer after layer."""
    if not op.takes_complex and any(x.dtype.kind == "c" for x in inputs):
        raise TypeError(f"{op.label}: is defined for real numbers only; {FOR_COMPLEX}")
    return op.infer(*inputs)


def as_tuple(results: Any) -> tuple[Any, ...]:
    """An op's specs or results as a tuple, whether it has one or several."""
    return results if type(results) is tuple else (results,)


@dataclass_transform(frozen_default=True)
def register(name: str) -> Callable[[OpClass], OpClass]:
    """Declare an op: a frozen dataclass of hashable attributes, known to saved files as `name`."""

    def declare(cls: Any) -> Any:
        if name in OPS:
            raise ValueError(f"there are two ops named {name}")
        # Op compares and prints any subclass. Generating those methods for each would slow the import.
        cls = dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        cls.name = name
        cls._identity = operator.attrgetter("name", *(field.name for field in dataclasses.fields(cls)))
        OPS[name] = cls
        return cls

    return declare
