"""Branches and loops as compiled programs, and the small kernels that keep a loop's body native."""

import math

from stridewise.backends.cpu.buffers import NativeKernel
from stridewise.backends.cpu.lowerings import lowers
from stridewise.backends.cpu.native import native
from stridewise.compiler.compilation import Workspaces, compiled
from stridewise.compiler.program import Computation, Program
from stridewise.compiler.weights import Store
from stridewise.core.backend import HOST, Array, FunctionKernel, Kernel, backend_on
from stridewise.core.dims import known
from stridewise.core.op import Op, as_tuple, inferred_specs
from stridewise.core.settings import current_settings
from stridewise.core.spec import Spec
from stridewise.ir.tracing import trace
from stridewise.ops.array.casts import Cast
from stridewise.ops.array.gather import Gather
from stridewise.ops.control.bodies import Control
from stridewise.ops.math.elementwise import Elementwise

# The integer kernel is not vectorised, so from about here on NumPy is quicker.
_FEW_ELEMENTS = 256

_TYPES = {"bool": "?", "int32": "i", "int64": "l", "float32": "f", "float64": "d"}

_eager_workspaces: Workspaces = {}


@lowers(Control)
def control(op: Control, *inputs: Spec) -> Kernel | None:
    """For an eager call. In a program, `compile_bodies` has come first."""
    if not current_settings().optimize or not inputs:
        return None
    backend, program = backend_on(op.name, HOST), Program.of(Computation(trace(op, inputs).function))
    compilation = compiled(program, backend, False, Store(), _eager_workspaces)
    executable = compilation.executable([spec.shape for spec in inputs])

    def run(*arrays: Array) -> tuple[Array, ...]:
        return tuple(executable([x.astype(spec.dtype, copy=False) for x, spec in zip(arrays, inputs, strict=True)]))

    return FunctionKernel(run, "compiled")


def bookkeeping(op: Op, *inputs: Spec) -> NativeKernel | None:
    """For steps that NumPy does well, but in a body would do only after a return to Python."""
    if not isinstance(op, Gather | Elementwise | Cast):
        return None
    (result,) = as_tuple(inferred_specs(op, *inputs))
    counts = [math.prod(known(spec.shape)) for spec in (*inputs, result)]
    types = "".join(_TYPES.get(spec.dtype.name, " ") for spec in (*inputs, result))
    plan = None
    if isinstance(op, Gather):
        if types[1:-1] in ("i", "l") and result.dtype.kind != "V":
            shape, axis = known(inputs[0].shape), op.axis
            row = math.prod(shape[axis + 1 :]) * result.dtype.itemsize
            plan = native.plan_take(math.prod(shape[:axis]), shape[axis], row, types[1], counts[1], op.from_end)
    elif set(types[:-1]) <= set("?il") and types[-1] != " " and set(counts) <= {1, counts[-1]}:
        function = "cast" if isinstance(op, Cast) else op.function
        plan = native.plan_integers(function, types, counts) if counts[-1] <= _FEW_ELEMENTS else None
    return plan and NativeKernel(plan, [spec.dtype for spec in inputs], [result], [result.dtype])
