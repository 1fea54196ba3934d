"""Planning a program for the CPU in two parts: all that holds for every size, and the little that does not."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence

from stridewise.backends.cpu.buffers import DeferredKernel, NativeKernel
from stridewise.backends.cpu.deferred import Deferred
from stridewise.backends.cpu.lowerings import lowers_any_size
from stridewise.backends.cpu.lowerings.control import bookkeeping
from stridewise.backends.cpu.lowerings.movement import cast, copy_of_view
from stridewise.backends.cpu.native import native
from stridewise.backends.cpu.plans.arena import Arenas
from stridewise.backends.cpu.plans.buffer_assignment import BufferAssignment
from stridewise.backends.cpu.plans.executable import CpuExecutable
from stridewise.backends.cpu.plans.shape_function import ShapeFunction
from stridewise.compiler.compilation import Fallback
from stridewise.compiler.passes.simplification import constant_results, size_if_known
from stridewise.compiler.program import Program
from stridewise.compiler.weights import Weights
from stridewise.core.backend import Backend
from stridewise.core.dims import Shape, Size
from stridewise.core.op import MAX_RESULT_BYTES, Op, as_tuple
from stridewise.core.spec import Spec
from stridewise.ir.function import Step
from stridewise.ops.array.casts import Cast
from stridewise.ops.array.reshape import Reshape
from stridewise.ops.general import ViewOp

# Sizes seldom change which steps have a native kernel.
_MAX_ASSIGNMENTS = 4

# What follows from the sizes alone, such as a grid of positions, is kept by each plan up to this many elements.
_LARGEST_CONSTANT = 1 << 15


class Planner:
    """Makes the executables of one program, under the settings in force. Threads may share it.

    The program's specs are taken at their word. `Fallback` means that they do not hold for some sizes: a shape rule
    fails, an unknown size leaves an array empty, or one that was declared comes out otherwise.
    """

    def __init__(self, program: Program, backend: Backend, weights: Weights, arenas: Arenas) -> None:
        self._weights, self._arenas = weights, arenas
        self._function = function = ShapeFunction()
        self._slots = [*program.feeds, *(slot for step in program.steps for slot in step.outputs)]
        specs = tuple([program.specs[slot] for slot in self._slots])
        # The checks come first, so that no kernel is planned for sizes that they refuse.
        self._bytes = function.add(tuple([Deferred(_bytes, spec, 0 in spec.shape) for spec in specs]))
        function.add(tuple([Deferred(_require_equal, *pair) for pair in program.assumed]))
        self._specs = function.add(specs)
        lowered = _Lowered(program, backend)
        function.add(tuple(lowered.checks))
        self._kernels, self._packers = function.add(tuple(lowered.kernels)), function.add(tuple(lowered.packers))
        read = {slot for step in lowered.steps.values() for slot in step.inputs}.union(program.outputs)
        # All are added in order, so that each finds its sources there and a long chain costs no recursion.
        indices = {slot: function.add(call) for slot, call in lowered.constants.items()}
        self._constants = {slot: index for slot, index in indices.items() if slot in read}
        assign = functools.partial(
            BufferAssignment, program, lowered.steps, lowered.roots, lowered.packed, weights.slots
        )
        self._assign = functools.lru_cache(_MAX_ASSIGNMENTS)(assign)

    def executable(self, sizes: Mapping[str, Size]) -> CpuExecutable:
        if missing := self._function.symbols.keys() - sizes.keys():
            raise Fallback(f"no feed gives the size {min(missing)}")
        values = self._function(sizes)
        kernels, packers = values[self._kernels], values[self._packers]
        specs, counts = (dict(zip(self._slots, values[index], strict=True)) for index in (self._specs, self._bytes))
        buffers = self._assign(tuple([not isinstance(kernel, native.Kernel) for kernel in kernels]))
        constants = {slot: values[index] for slot, index in self._constants.items()}
        return CpuExecutable(buffers, kernels, packers, specs, counts, constants, self._weights, self._arenas)


class _Lowered:
    """Each step's checks and kernel, deferred until the sizes are known. A reshape shares its root slot's buffer."""

    def __init__(self, program: Program, backend: Backend) -> None:
        self.checks: list[Deferred] = []
        self.constants: dict[int, Deferred] = {}  # The results that no feed's or variable's value reaches.
        self.steps: dict[int, Step] = {}  # Those that do any work, by number. Some also read packed weights.
        self.kernels: list[Deferred] = []  # One for each of those.
        self.packers: list[Deferred] = []
        self.packed: dict[int, int] = {}  # For each packer, the slot of its result and that of the weights.
        self.roots = list(range(len(program.specs)))
        self._program, self._backend = program, backend
        self._written: set[int] = set()  # Roots that are neither leaves nor views of one.
        self._written.update(program.feeds if program.is_body else ())
        for number, step in enumerate(program.steps):
            self._add(number, step)

    def _add(self, number: int, step: Step) -> None:
        op, inputs, outputs = step
        given, results = (tuple([self._program.specs[slot] for slot in slots]) for slots in (inputs, outputs))
        check = Deferred(_check, op, given, results)
        is_constant = all(slot in self.constants or slot in self._program.constants for slot in inputs)
        if is_constant and not any(_LARGEST_CONSTANT < size_if_known(spec) < math.inf for spec in results):
            self.checks += [check, *(Deferred(_require_small, spec) for spec in results)]
            sources = [self.constants.get(slot) or Deferred(self._program.constants.get, slot) for slot in inputs]
            arrays = Deferred(constant_results, op, *sources)
            self.constants.update({slot: Deferred(operator.getitem, arrays, n) for n, slot in enumerate(outputs)})
            return
        if isinstance(op, Reshape):
            self.checks.append(check)
            self.roots[outputs[0]] = self.roots[inputs[0]]
            return
        # A view of the arena must be copied anyway.
        writes = not isinstance(op, ViewOp) or self.roots[inputs[0]] in self._written
        self._written.update(outputs if writes else ())
        self.steps[number] = step
        kernel = lowers_any_size.find(op)(op, given, results)
        if not (isinstance(kernel, DeferredKernel) and _converts_nothing(kernel, given, results)):
            self.checks.append(check)
            self.kernels.append(Deferred(_kernel, self._backend, op, given, results, writes, self._program.is_body))
            return
        self.kernels.append(kernel.plan)
        self.checks += [check] if kernel.checks_shapes else []
        for operand in kernel.operands:
            pairs = zip(operand.shape[::-1], results[0].shape[::-1], strict=False)
            self.checks += [Deferred(_require_broadcast, size, full) for size, full in pairs if size not in (full, 1)]
        if kernel.packer:
            self.roots.append(slot := len(self.roots))
            self.packers.append(kernel.packer)
            self.packed[slot], position = inputs[1], len(inputs) - len(kernel.operands)
            self.steps[number] = Step(op, (*inputs[:position], slot, *inputs[position:]), outputs)


def _kernel(
    backend: Backend, op: Op, given: tuple[Spec, ...], results: tuple[Spec, ...], writes: bool, in_body: bool
) -> object:
    """An eager call's kernel, or its native plan where that is enough."""
    own = copy_of_view(op, *given) if writes and isinstance(op, ViewOp) else in_body and bookkeeping(op, *given)
    kernel = own or (isinstance(op, Cast) and cast(op, *given)) or backend.kernel(op, *given)
    return kernel.plan if isinstance(kernel, NativeKernel) and _converts_nothing(kernel, given, results) else kernel


def _converts_nothing(kernel: NativeKernel | DeferredKernel, given: Sequence[Spec], results: Sequence[Spec]) -> bool:
    return [spec.dtype for spec in (*given, *results)] == [*kernel.input_dtypes, *kernel.computed]


def _check(op: Op, given: tuple[Spec, ...], results: tuple[Spec, ...]) -> None:
    try:
        inferred = as_tuple(op.infer(*given))
    except ValueError as error:
        raise Fallback(str(error)) from error
    _require_equal(inferred, results)


def _require_equal(found: tuple[Spec, ...] | Shape, expected: tuple[Spec, ...] | Shape) -> None:
    if found != expected:
        raise Fallback(f"unknown sizes that meet were taken to be equal, but give {found} and {expected}")


def _require_broadcast(size: int, full: int) -> None:
    if size not in (full, 1):
        raise Fallback(f"a size of {size} does not broadcast to {full}")


def _require_small(spec: Spec) -> None:
    if size_if_known(spec) > _LARGEST_CONSTANT:
        raise Fallback(f"an array of shape {spec.shape} follows from the sizes alone, but is too large to keep")


def _bytes(spec: Spec, is_always_empty: bool) -> int:
    sizes: list[int] = [size or is_always_empty for size in spec.shape]
    if min(sizes, default=1) < 1 or (count := math.prod(sizes) * spec.dtype.itemsize) > MAX_RESULT_BYTES:
        raise Fallback(f"an array of shape {spec.shape} is empty or too large")
    return 0 if is_always_empty else count
