"""Formulas as native programs: a pass of their own, or the epilogue of a convolution."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.backends.cpu.buffers import NativeKernel, element
from stridewise.backends.cpu.lowerings import lowers
from stridewise.backends.cpu.lowerings.assembler import Assembly, Rounding, assemble
from stridewise.backends.cpu.native import native, options
from stridewise.core.backend import Kernel
from stridewise.core.deferred import Deferred
from stridewise.core.dims import known
from stridewise.core.dtypes import FLOAT32, FLOAT64, DType
from stridewise.core.formula import FUSIBLE, Formula, Term
from stridewise.core.op import as_tuple, inferred_specs
from stridewise.core.settings import current_settings
from stridewise.core.spec import Spec
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.math.fused import Fused
from stridewise.ops.math.log_space import Composite

# From here on, the device's threads and recycled memory repay the planning of a kernel.
# NumPy has no erf, so that pays at any size; but in float64 the plain one is a last place closer.
_MANY_ELEMENTS = 1 << 15


@lowers(Elementwise)
def elementwise(op: Elementwise, *operands: Spec) -> NativeKernel | None:
    (result,), dtype, count = as_tuple(inferred_specs(op, *operands)), operands[-1].dtype, len(operands)
    if op.function not in FUSIBLE or dtype not in (FLOAT32, FLOAT64):
        return None
    if math.prod(known(result.shape)) < _MANY_ELEMENTS and (op.function, dtype) != ("erf", FLOAT32):
        return None
    return _kernel(Formula((Term(op.function, tuple(range(count))),), (count,)), dtype, operands, [result])


@lowers(Composite)
def composite(op: Composite, a: Spec, b: Spec) -> Kernel:
    formula = op.fused(a, b)
    return fused(formula, a, b) or formula.plain_kernel(np, a, b)


@lowers(Fused)
def fused(op: Fused, *operands: Spec) -> NativeKernel | None:
    return _kernel(op.formula, op.dtype, operands, as_tuple(op.infer(*operands)))


def _kernel(formula: Formula, dtype: DType, operands: Sequence[Spec], results: Sequence[Spec]) -> NativeKernel | None:
    program = _program(formula, dtype, operands, results, "contracted")
    if program is None:
        return None
    plan = native.plan_program(native.Program(*program), options())
    return NativeKernel(plan, [x.dtype for x in operands], results, [y.dtype for y in results])


def later_fused(formula: Formula, dtype: DType, operands: Sequence[Spec], results: Sequence[Spec]) -> Deferred | None:
    """The plan of `fused`, for sizes that may be unknown. Making it checks that the operands broadcast."""
    program = _program(formula, dtype, operands, results, "contracted")
    return (
        None
        if program is None
        else Deferred(native.plan_program, Deferred(native.Program, *program), Deferred(options))
    )


def epilogue(formula: Formula, operands: Sequence[Spec]) -> Any | None:
    """What `native.plan_conv` takes, or None if the formula is too large or the arrays are empty.

    Operand 0 is the convolution's result, whose spec the formula's one result has too. The convolution's
    kernel takes the other operands after its own inputs.
    """
    program = _epilogue_program(formula, operands)
    return None if program is None else native.plan_epilogue(native.Program(*program), current_settings().exact)


def later_epilogue(formula: Formula, operands: Sequence[Spec]) -> Deferred:
    program = _epilogue_program(formula, operands)
    assert program is not None, "passes keep a formula within the native limits"
    return Deferred(native.plan_epilogue, Deferred(native.Program, *program), current_settings().exact)


def _epilogue_program(formula: Formula, operands: Sequence[Spec]) -> tuple[Any, ...] | None:
    # Sums of products are rounded in no particular order, so their last place is free.
    return _program(formula, operands[0].dtype, operands, operands[:1], "loose")


def _program(
    formula: Formula, dtype: DType, operands: Sequence[Spec], results: Sequence[Spec], rounding: Rounding
) -> tuple[Any, ...] | None:
    """The arguments of `native.Program`."""
    shape = results[0].shape
    code = _code(formula, len(operands), "exact" if current_settings().exact else rounding)
    if 0 in shape or len(operands) + len(results) > native.most_arrays or code.temporaries > native.most_temporaries:
        return None
    sources = tuple([((1,) * (len(shape) - x.ndim) + x.shape, x.dtype != dtype) for x in operands])
    return element(dtype), shape, sources, tuple([y.dtype != dtype for y in results]), *code


@functools.lru_cache(1024)
def _code(formula: Formula, operands: int, rounding: Rounding) -> Assembly:
    code = assemble(formula, operands, rounding)
    return code._replace(instructions=tuple([(native.Opcode[opcode], a, b) for opcode, a, b in code.instructions]))
