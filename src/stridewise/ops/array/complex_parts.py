"""Between complex numbers and their parts, and linear ops on complex numbers by way of their real kernels."""

from collections.abc import Sequence
from types import ModuleType
from typing import Literal

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dtypes import FLOAT32, FLOAT64, complex_dtype, is_complex, part_dtype
from stridewise.core.facts import ALL_INPUTS
from stridewise.core.node import Value
from stridewise.core.op import Op, register
from stridewise.core.overrides import implements
from stridewise.core.spec import Spec
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import zeros_like
from stridewise.ops.general import MovementOp, broadcast_shapes, check_same_dtype, common_dtype


@register("complex")
class Complex(MovementOp):
    """(real, imag) of float32 or float64 -> real + i * imag, broadcast together"""

    is_elementwise = True
    linear_in = (ALL_INPUTS,)
    takes_complex = False

    def infer(self, real: Spec, imag: Spec) -> Spec:
        if (dtype := check_same_dtype(self.name, real, imag)) not in (FLOAT32, FLOAT64):
            raise TypeError(f"complex: the parts must be float32 or float64, but are {dtype}")
        return Spec(broadcast_shapes(self.name, real.shape, imag.shape), complex_dtype(dtype))

    def compute(self, xp: ModuleType, real: Array, imag: Array) -> Array:
        z = xp.empty(xp.broadcast_shapes(real.shape, imag.shape), complex_dtype(real.dtype))
        z.real[...], z.imag[...] = real, imag
        return z

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, *parts: Value) -> list[Value | None]:
        return [real(dy) if wanted[0] else None, imag(dy) if wanted[1] else None]


@register("complex_part")
class ComplexPart(MovementOp):
    """z -> its real part, its imaginary part or its conjugate. These are linear over the real numbers only."""

    function: Literal["real", "imag", "conjugate"]

    is_elementwise = True
    linear_in = (ALL_INPUTS,)

    @property
    def label(self) -> str:
        return self.function

    def infer(self, z: Spec) -> Spec:
        if not is_complex(z.dtype):
            raise TypeError(f"{self.function}: needs complex numbers, but got {z.dtype}")
        return z if self.function == "conjugate" else Spec(z.shape, part_dtype(z.dtype))

    def compute(self, xp: ModuleType, z: Array) -> Array:
        return xp.conjugate(z) if self.function == "conjugate" else getattr(z, self.function).copy()

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, z: Value) -> list[Value | None]:
        if self.function == "conjugate":
            return [self(dy)]
        return [dy if self.function == "real" else Complex()(np.zeros((), dy.dtype), dy)]


@implements(np.real)
def real(val: Value) -> Value:
    return ComplexPart("real")(val) if is_complex(val.dtype) else val


@implements(np.imag)
def imag(val: Value) -> Value:
    return ComplexPart("imag")(val) if is_complex(val.dtype) else zeros_like(val)


@implements(np.conjugate)
def conjugate(x: Value) -> Value:
    return ComplexPart("conjugate")(x) if is_complex(x.dtype) else x


@implements(np.iscomplexobj)
def _is_complex_object(x: Value) -> bool:
    return is_complex(x.dtype)


@implements(np.isrealobj)
def _is_real_object(x: Value) -> bool:
    return not is_complex(x.dtype)


def parts(x: Value) -> list[Value]:
    """The real and the imaginary part, or a real `x` alone."""
    return [real(x), imag(x)] if is_complex(x.dtype) else [x]


def by_parts(op: Op, *inputs: Value, out: Array | None = None) -> Value:
    """An op that is linear in one input, or in each of two before it adds a bias, also on complex numbers."""
    for value in inputs:
        if value.dtype.kind == "c":
            return Complex()(*_applied_to_parts(op, inputs), out=out)
    return op(*inputs, out=out)


def _applied_to_parts(op: Op, inputs: Sequence[Value]) -> list[Value]:
    dtype = part_dtype(common_dtype(*inputs))
    x, *others = ([cast(part, dtype) for part in parts(value)] for value in inputs)
    if not others:
        return [op(part) for part in x]
    w, bias = others[0], others[1] if len(others) > 1 else []
    if len(x) == len(w) == 1:
        w = [*w, zeros_like(w[0])]
    first = op(x[0], w[0], *bias[:1])
    second = op(x[1], w[0], *bias[1:]) if len(x) == 2 else op(x[0], w[1], *bias[1:])
    return [first - op(x[1], w[1]), second + op(x[0], w[1])] if len(x) == len(w) == 2 else [first, second]
