"""Formulas as native programs: a pass of their own, or the epilogue of a convolution."""

from collections.abc import Sequence
from typing import Any

from stridewise.backends.cpu.assembler import Rounding, assemble
from stridewise.backends.cpu.buffers import NativeKernel, element
from stridewise.backends.cpu.native import native, options
from stridewise.core.dtypes import DType
from stridewise.core.formula import Formula
from stridewise.core.settings import current_settings
from stridewise.core.spec import Spec


def fused(formula: Formula, dtype: DType, operands: Sequence[Spec], results: Sequence[Spec]) -> NativeKernel | None:
    program = _program(formula, dtype, operands, results, "contracted")
    if program is None:
        return None
    plan = native.plan_program(program, options())
    return NativeKernel(plan, [x.dtype for x in operands], results, [y.dtype for y in results])


def epilogue(formula: Formula, operands: Sequence[Spec]) -> Any | None:
    """What `native.plan_conv` takes, or None if the formula is too large or the arrays are empty.

    Operand 0 is the convolution's result, whose spec the formula's one result has too. The convolution's
    kernel takes the other operands after its own inputs.
    """
    # Sums of products are rounded in no particular order, so their last place is free.
    program = _program(formula, operands[0].dtype, operands, operands[:1], "loose")
    return None if program is None else native.plan_epilogue(program, current_settings().exact)


def _program(
    formula: Formula, dtype: DType, operands: Sequence[Spec], results: Sequence[Spec], rounding: Rounding
) -> Any | None:
    shape = results[0].shape
    temporaries, constants, code = assemble(formula, len(operands), "exact" if current_settings().exact else rounding)
    if 0 in shape or len(operands) + len(results) > native.most_arrays or temporaries > native.most_temporaries:
        return None
    sources = [((1,) * (len(shape) - x.ndim) + x.shape, x.dtype != dtype) for x in operands]
    instructions = [(native.Opcode[opcode], a, b) for opcode, a, b in code]
    booleans = [y.dtype != dtype for y in results]
    return native.Program(element(dtype), shape, sources, booleans, temporaries, constants, instructions)
