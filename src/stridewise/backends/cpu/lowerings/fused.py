"""Formulas as native bytecode: a pass of their own, or the epilogue of a convolution."""

import functools
import math
from collections.abc import Sequence

from stridewise.backends.cpu.buffers import DeferredKernel, NativeKernel, element
from stridewise.backends.cpu.deferred import Deferred
from stridewise.backends.cpu.lowerings import lowers, lowers_any_size
from stridewise.backends.cpu.lowerings.activation import Activation, as_activation
from stridewise.backends.cpu.lowerings.assembler import Assembly, Rounding, assemble
from stridewise.backends.cpu.native import native, options
from stridewise.backends.cpu.ops import SlicedFormula
from stridewise.core.dims import known
from stridewise.core.dtypes import FLOAT32, FLOAT64, DType
from stridewise.core.formula import Formula, Term
from stridewise.core.op import as_tuple, inferred_specs
from stridewise.core.settings import current_settings
from stridewise.core.spec import Spec
from stridewise.core.view import View
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.math.fused import Fused, expanded
from stridewise.ops.math.log_space import Composite
from stridewise.ops.math.scalar_functions import FUSIBLE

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
    kernel = fused(Fused(Formula((Term(op.function, tuple(range(count))),), (count,)), dtype), operands, [result])
    return kernel.resolve() if kernel else None


@lowers_any_size(Fused, Composite)
def fused(op: Fused | Composite, operands: Sequence[Spec], results: Sequence[Spec]) -> DeferredKernel | None:
    op = op.fused(*operands) if isinstance(op, Composite) else op
    if (bytecode := _bytecode(op.formula, op.dtype, operands, results, "contracted")) is None:
        return None
    plan = Deferred(native.plan_elementwise, bytecode, Deferred(options))
    return DeferredKernel(plan, [x.dtype for x in operands], results, [y.dtype for y in results], operands)


@lowers(SlicedFormula)
def sliced_formula(op: SlicedFormula, *arrays: Spec) -> NativeKernel | None:
    y, (formula, dtype) = op.infer(*arrays), (op.formula.formula, op.formula.dtype)
    if (bytecode := _bytecode(formula, dtype, op.operands(*arrays), [y], "contracted")) is None:
        return None
    views = []
    for cut, x in zip(op.cuts, arrays, strict=True):
        whole = View.whole(known(x.shape))
        view = (cut.view(whole) if cut else whole).stretched(y.shape)
        views.append((math.prod(whole.shape), view.offset, view.strides[:-1]))
    return NativeKernel(native.plan_sliced(bytecode.resolve(), views, options()), [dtype] * len(arrays), [y], [dtype])


def epilogue(formula: Formula, operands: Sequence[Spec]) -> Deferred | None:
    """What `native.plan_conv` takes, or None if the formula is too large or the arrays are empty.

    Operand 0 is the convolution's result, whose spec the formula's one result has too. The convolution's
    kernel takes the other operands after its own inputs.
    """
    # Sums of products are rounded in no particular order, so their last place is free.
    bytecode = _bytecode(formula, operands[0].dtype, operands, operands[:1], "loose")
    return bytecode and Deferred(native.plan_epilogue, bytecode, _activation(formula, operands))


def _bytecode(
    formula: Formula, dtype: DType, operands: Sequence[Spec], results: Sequence[Spec], rounding: Rounding
) -> Deferred | None:
    shape = results[0].shape
    code = _code(formula, len(operands), "exact" if current_settings().exact else rounding)
    if 0 in shape or len(operands) + len(results) > native.most_arrays or code.temporaries > native.most_temporaries:
        return None
    sources = tuple([((1,) * (len(shape) - x.ndim) + x.shape, x.dtype != dtype) for x in operands])
    return Deferred(native.Bytecode, element(dtype), shape, sources, tuple([y.dtype != dtype for y in results]), *code)


@functools.lru_cache(1024)
def _code(formula: Formula, operands: int, rounding: Rounding) -> Assembly:
    return assemble(expanded(formula, operands), operands, rounding)


def _activation(formula: Formula, operands: Sequence[Spec]) -> Activation | None:
    if current_settings().exact or any(x.dtype != operands[0].dtype for x in operands):
        return None
    return as_activation(formula, operands[0].dtype, tuple([set(x.shape) <= {1} for x in operands]))
