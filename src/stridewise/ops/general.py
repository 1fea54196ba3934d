"""What the general ops share: their base class, and the rules for axes, broadcasting and types."""

import functools
import operator
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from stridewise.core import arguments
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dims import Dim, Shape, Size, maximum, product, symbol
from stridewise.core.dtypes import FLOAT32, DType, complex_dtype, is_inexact, native_order
from stridewise.core.facts import ALL_INPUTS
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.op import Op, as_tuple, inferred_specs, register
from stridewise.core.overrides import implements
from stridewise.core.spec import Spec
from stridewise.core.values import on_device_of
from stridewise.core.view import View

Axes: TypeAlias = int | tuple[int, ...] | None

BOOL: DType = np.dtype(bool)


class OutOfRangeError(ValueError, IndexError):
    """A bad argument, which code written for NumPy catches as an IndexError."""


class GeneralOp(Op):
    """An op whose `compute` may return any type or byte order: each result is converted to the inferred one.

    As in the native kernels, overflow and invalid operations give inf and NaN without a warning.
    """

    def plain_kernel(self, xp: ModuleType, *inputs: Spec) -> Kernel:
        return FunctionKernel(functools.partial(self._computed, xp, inferred_specs(self, *inputs)))

    @np.errstate(all="ignore")
    def _computed(self, xp: ModuleType, inferred: Spec | tuple[Spec, ...], *arrays: Array) -> Any:
        results = self.compute(xp, *arrays)
        if isinstance(inferred, Spec):
            return xp.asarray(results, inferred.dtype)
        return tuple(xp.asarray(result, spec.dtype) for result, spec in zip(results, inferred, strict=True))


class MovementOp(GeneralOp):
    """An op that only moves elements."""

    flops_per_element = 0
    takes_complex = True


class ViewOp(MovementOp):
    """An op whose result is a strided view of its one input."""

    linear_in = (ALL_INPUTS,)

    def view(self, whole: View) -> View:
        raise NotImplementedError


@register("as_sizes")
class AsSizes(MovementOp):
    """integers -> for each n, an empty array of shape (0, n). If `signed`, one for max(n, 0) and one for max(-n, 0)."""

    what: str  # For the error about a negative one.
    signed: bool
    new_sizes: tuple[str, ...]

    def infer(self, x: Spec) -> tuple[Spec, ...]:
        if (
            x.dtype.kind not in "iu"
            or not self.new_sizes
            or product(x.shape) * (1 + self.signed) != len(self.new_sizes)
        ):
            raise ValueError(f"as_sizes: {x.dtype} {x.shape} does not give {len(self.new_sizes)} sizes")
        return tuple(Spec((0, symbol(name)), BOOL) for name in self.new_sizes)

    def compute(self, xp: ModuleType, x: Array) -> tuple[Array, ...]:
        numbers = x.ravel().tolist()
        if not self.signed and min(numbers) < 0:
            raise ValueError(f"{self.what} must not be negative")
        signs = (1, -1) if self.signed else (1,)
        return tuple(xp.empty((0, min(max(sign * n, 0), 2**63 - 1)), BOOL) for n in numbers for sign in signs)


def as_sizes(value: Value, what: str, signed: bool = False) -> list[Size]:
    """The elements of an integer array or node, in row-major order. A node's are unknown until it is computed."""
    if value.dtype.kind not in "iu" or isinstance(count := product(value.shape), Dim):
        raise TypeError(f"{what} must be a known number of integers, but is {value.dtype} {value.shape}")
    found = as_tuple(AsSizes(what, signed, ("n",) * count * (1 + signed))(value)) if count else ()
    sizes = [result.shape[1] for result in found]
    return list(map(operator.sub, sizes[::2], sizes[1::2])) if signed else sizes  # A symbol is never negative.


def implements_each(function: Callable[..., Value], *names: str) -> list[Callable[..., Value]]:
    """Stand in for several of NumPy's functions with one, which takes the name first."""
    return [implements(getattr(np, name))(functools.partial(function, name)) for name in names]


def parse_axis(op: str, axis: Any, ndim: int) -> int:
    """`axis` counted from the front."""
    number = arguments.integer(op, "axis", axis, least=-arguments.MAX_ARGUMENT)
    if not -ndim <= number < ndim:
        raise np.exceptions.AxisError(number, ndim, op)
    return number % ndim


def parse_axes(op: str, axes: Any, ndim: int) -> tuple[int, ...]:
    """Distinct axes in the order given. None means all."""
    if axes is None:
        return tuple(range(ndim))
    parsed = tuple(parse_axis(op, axis, ndim) for axis in (axes if arguments.is_sequence(axes) else (axes,)))
    if len(set(parsed)) != len(parsed):
        raise ValueError(f"{op}: axis {quoted(axes)} names an axis twice")
    return parsed


def check_axes(op: str, axes: Iterable[int], x: Spec) -> None:
    """For shape rules, whose attributes may come from a file."""
    if any(not 0 <= axis < x.ndim for axis in axes):
        raise ValueError(f"{op}: an array of shape {x.shape} does not have the axes {tuple(axes)}")


def parse_size(op: str, name: str, size: Any) -> Size:
    """A whole number of either sign, or an unknown size."""
    if isinstance(size, Dim) or type(size) is int:
        return size
    if isinstance(size := _fixed(op, name, size), Dim):
        return size
    try:
        return operator.index(size)
    except TypeError:
        raise TypeError(f"{op}: {name} takes whole numbers, but got {quoted(size)}") from None


def parse_shape(op: str, name: str, shape: Any) -> Shape:
    shape = _fixed(op, name, shape)
    return tuple(parse_size(op, name, size) for size in (shape if arguments.is_sequence(shape) else (shape,)))


def _fixed(op: str, name: str, value: Any) -> Any:
    """An argument that decides a shape. A constant node stands for its present value, and any other for sizes."""
    if not isinstance(value, Node):
        return value
    if (array := value.recorder.constant_value(value)) is not None:
        return array
    if value.ndim > 1:
        raise TypeError(f"{op}: {name} takes whole numbers, but got {value!r}")
    sizes = as_sizes(value, f"{op}: {name}", signed=value.dtype.kind != "u")
    return sizes if value.ndim else sizes[0]


def is_negative(size: Size) -> bool:
    """Whether `size` is known to be below zero."""
    return isinstance(size, int) and size < 0


def replaced(entries: tuple[Any, ...], axis: int, *new: Any) -> tuple[Any, ...]:
    """`entries` with the one at `axis` replaced by any number of others."""
    return (*entries[:axis], *new, *entries[axis + 1 :])


@functools.lru_cache(1024)  # A network meets the same few shapes in layer after layer.
def broadcast_shapes(op: str, *shapes: Shape) -> Shape:
    """NumPy's rule. An unknown size may turn out to be 1, so it gives way to a known one."""
    if len(distinct := set(shapes) - {()}) < 2:
        return distinct.pop() if distinct else ()
    result: list[Size] = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        fixed = [size for size in sizes if isinstance(size, int)]
        if len(fixed) > 1:
            raise ValueError(
                f"{op}: shapes {' and '.join(map(str, shapes))} cannot be broadcast together; "
                "counting from the last axis, sizes must be equal or 1"
            )
        result.append(fixed[0] if fixed else maximum(*sizes) if sizes else 1)
    return tuple(result)


def can_broadcast(shape: Shape, target: Shape) -> bool:
    """Whether `shape` may stretch to `target`, as far as their sizes are known."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(
        isinstance(size, Dim) or isinstance(goal, Dim) or size in (1, goal) for size, goal in pairs
    )


def is_weak(value: Any) -> bool:
    """Whether `value` is a Python number or an unknown size, which takes the type of what it meets."""
    return type(value) in (bool, int, float, complex, Dim)


def common_dtype(*values: Value) -> DType:
    """`np.result_type` of arrays, nodes, specs and weak numbers."""
    numbers = [0 if isinstance(value, Dim) else value for value in values if is_weak(value)]
    dtypes = {native_order(value.dtype) for value in values if not is_weak(value)}
    if not dtypes:
        return np.result_type(*numbers)
    try:
        common = np.result_type(*dtypes)
    except np.exceptions.DTypePromotionError:
        # bfloat16 has no common type with float16 or wide integers; its own arithmetic goes through float32.
        common = np.result_type(*(FLOAT32 if dtype.kind == "V" else dtype for dtype in dtypes))
    if not is_inexact(common):
        return np.result_type(common, *numbers)
    return complex_dtype(common) if complex in map(type, numbers) else common


def check_same_dtype(op: str, *inputs: Spec) -> DType:
    if len({spec.dtype for spec in inputs}) > 1:
        raise TypeError(f"{op}: needs inputs of one dtype, but got {', '.join(str(spec.dtype) for spec in inputs)}")
    return inputs[0].dtype


def lifted(value: Value, like: Value) -> Value:
    """`value` in a form that ops can combine with the unknown sizes of `like`. A number joins its device."""
    if isinstance(value, Node):
        return value
    value = value if value.ndim else on_device_of(value, like)
    return like.recorder.lift(value, like) if isinstance(like, Node) else value
