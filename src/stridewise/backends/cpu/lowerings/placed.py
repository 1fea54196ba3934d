"""Native plans for the products of an optimised program, to be made once its sizes are known."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.backends.cpu.buffers import contiguous, element
from stridewise.backends.cpu.lowerings.fused import later_epilogue
from stridewise.backends.cpu.native import native, options
from stridewise.core.backend import Array
from stridewise.core.deferred import Deferred
from stridewise.core.dims import Shape, Size
from stridewise.core.dtypes import DType
from stridewise.core.formula import Formula
from stridewise.core.spec import Spec


class Geometry(NamedTuple):
    """A `ConvProblem` whose sizes may be unknown, and whose x and y each have their own layout."""

    batch: Size
    groups: int
    x_channels: Size
    y_channels: Size
    axes: tuple[Shape, ...]  # Each has the fields of an `Axis`.
    x_last: bool
    y_last: bool


class Form(NamedTuple):
    """How a convolution is run. No array is empty, and all are float32, or all float64, but for bool operands."""

    result: Spec
    transposed: bool
    biased: bool
    packed: bool
    epilogue: Formula | None  # Of the result, and then `operands`.
    operands: Sequence[Spec]
    any_size: bool  # Whether the packed weights also serve other sizes.


class Placed(NamedTuple):
    plan: Deferred
    packer: Deferred | None = None  # The plan then takes what this `Packer` makes, ahead of the epilogue's operands.


class Packer:
    """Lays weights out for one plan. Packers whose `key` is equal make the same of the same weights."""

    def __init__(self, plan: Any, dtype: DType, transposed: bool, groups: int) -> None:
        self._plan, self._dtype = plan.packer(), dtype
        self.key = f"{self._plan.algorithm} {transposed} {groups} {self._plan.output_bytes[0]}"

    def pack(self, w: Array) -> Array:
        (size,) = self._plan.output_bytes
        packed = np.ndarray(size // self._dtype.itemsize, self._dtype, native.Block(size, recycled=False))
        self._plan.run(contiguous(w, self._dtype), packed)
        return packed


def conv(geometry: Geometry, form: Form) -> Placed:
    dtype = form.result.dtype
    finish = later_epilogue(form.epilogue, [form.result, *form.operands]) if form.epilogue else None
    flags = form.transposed, form.biased, form.packed
    plan = Deferred(native.plan_conv, _problem(geometry, dtype), Deferred(options), *flags, finish, form.any_size)
    return Placed(plan, Deferred(Packer, plan, dtype, form.transposed, geometry.groups) if form.packed else None)


def conv_weight_grad(geometry: Geometry, dtype: DType) -> Placed:
    return Placed(Deferred(native.plan_conv_weight_grad, _problem(geometry, dtype), Deferred(options)))


def matmul(sizes: Shape, transpose_a: bool, transpose_b: bool, dtype: DType) -> Placed:
    """`sizes` are the batch, the rows, the depth and the columns."""
    return Placed(Deferred(native.plan_matmul, element(dtype), *sizes, transpose_a, transpose_b, Deferred(options)))


def _problem(geometry: Geometry, dtype: DType) -> Deferred:
    return Deferred(native.ConvProblem, element(dtype), *geometry)
