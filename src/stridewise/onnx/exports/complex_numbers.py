"""ONNX computes on no complex tensors, so each is written as its two parts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.core.dims import product
from stridewise.core.dtypes import is_complex, part_dtype
from stridewise.core.node import Value
from stridewise.core.op import Op
from stridewise.core.spec import Spec
from stridewise.onnx.exports.movement import numbers
from stridewise.onnx.exports.writer import Inexpressible, Parts, Writer, writes_complex
from stridewise.ops.array.casts import Cast, StopGradient
from stridewise.ops.array.complex_parts import Complex, ComplexPart, imag, parts, real
from stridewise.ops.array.gather import Gather
from stridewise.ops.array.reshape import broadcast_to, moveaxis, reshape
from stridewise.ops.array.slicing import stack
from stridewise.ops.math.elementwise import Elementwise, where
from stridewise.ops.math.fourier import Fft


def _divide(a: Value, b: Value, c: Value, d: Value) -> tuple[Value, Value]:
    scale = np.maximum(abs(c), abs(d))  # So that the squares neither overflow nor vanish.
    c, d = c / scale, d / scale
    size = (c * c + d * d) * scale
    return (a * c + b * d) / size, (b * c - a * d) / size


# From the parts of each operand.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "multiply": lambda a, b, c, d: (a * c - b * d, a * d + b * c),
    "divide": _divide,
    "square": lambda a, b: ((a - b) * (a + b), 2 * a * b),
    "exp": lambda a, b: (np.exp(a) * np.cos(b), np.exp(a) * np.sin(b)),
    "log": lambda a, b: (np.log(np.hypot(a, b)), np.arctan2(b, a)),
    "equal": lambda a, b, c, d: (a == c) & (b == d),
    "not_equal": lambda a, b, c, d: (a != c) | (b != d),
}


@writes_complex(Op)
def _by_linearity(w: Writer, op: Op, result: Spec, *inputs: Value) -> Value:
    if isinstance(op, Elementwise) and op.function in _FORMULAS:
        return _FORMULAS[op.function](*(part for x in inputs for part in parts(x)))
    positions = [position for position, x in enumerate(inputs) if is_complex(x.dtype)]
    is_linear = any(all(position in group for position in positions) for group in op.linear_in)
    if not (is_linear or isinstance(op, StopGradient)):
        raise Inexpressible(f"ONNX has no counterpart of {op.label} for complex numbers")
    return tuple(op(*(part(x) if is_complex(x.dtype) else x for x in inputs)) for part in (real, imag))


@writes_complex(Complex)
def _complex(w: Writer, op: Complex, result: Spec, *inputs: Value) -> Value:
    return tuple(broadcast_to(part, result.shape) for part in inputs)


@writes_complex(ComplexPart)
def _part(w: Writer, op: ComplexPart, result: Spec, z: Parts) -> Value:
    return (z.parts[0], -z.parts[1]) if op.function == "conjugate" else z.parts[op.function == "imag"]


@writes_complex(Cast)
def _cast(w: Writer, op: Cast, result: Spec, x: Value) -> Value:
    return (real(x), imag(x)) if is_complex(result.dtype) else x != 0


@writes_complex(Fft)
def _fft(w: Writer, op: Fft, result: Spec, x: Value) -> Value:
    dtype, is_inverse = part_dtype(result.dtype), op.function.startswith("i")
    sides = [w.cast(moveaxis(part, op.axis, -1), dtype) for part in parts(x)]
    if op.function == "irfft":  # Older runtimes lack it, so the spectrum is made whole.
        bins = numbers(w, op.size)
        is_mirrored = 2 * bins > op.size
        sides = [Gather(x.ndim - 1)(side, where(is_mirrored, -bins + op.size, bins)) for side in sides]
        sides[1:] = [where(is_mirrored, -side, side) for side in sides[1:]]
    outer = sides[0].shape[:-1]
    rows = reshape(stack(sides, -1), (product(outer), op.size, len(sides)))
    spec = Spec((rows.shape[0], op.lengths[1], 2), dtype)
    # The axis is the default, which changed from the second to the last but one.
    y = w.emit("DFT", rows, gives=spec, inverse=int(is_inverse), onesided=int(op.function == "rfft"))
    if op.norm != "backward":
        factor = w.size(op.size, dtype) ** (0.5 if op.norm == "ortho" else 1)
        y = y * factor if is_inverse else y / factor
    first, second = (moveaxis(reshape(y[..., side], (*outer, op.lengths[1])), -1, op.axis) for side in (0, 1))
    return first if op.function == "irfft" else (first, second)
