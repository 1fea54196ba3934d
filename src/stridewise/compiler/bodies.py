"""Compiling the functions inside branches and loops, once for all iterations (turns) and all sizes."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, TypeAlias

from stridewise.compiler.executables import Executable, OptimizedProgram
from stridewise.compiler.passes.hoisting import invariant_slots
from stridewise.compiler.program import Computation, Program
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dims import Size, known, symbol
from stridewise.core.op import Op
from stridewise.core.spec import Spec
from stridewise.ir.function import Function, Step, needed_steps
from stridewise.ir.sizes import Substitution, symbol_name, unknown_symbols
from stridewise.ops.control.bodies import Callee, Control, Progress, Turns, pick

# For each body, the number of sizes whose executables are kept.
_MAX_SIZES = 32

Sizes: TypeAlias = tuple[tuple[str, Size], ...]


class CompiledBodies:
    """A compilation for each function of one op, each made when it is first called."""

    def __init__(self, programs: Sequence[Program], compile_body: Callable[[Program], OptimizedProgram]) -> None:
        compiled = self.compiled = functools.cache(lambda number: compile_body(programs[number]))
        self.executable = functools.lru_cache(_MAX_SIZES)(
            lambda number, shapes, sizes: compiled(number).executable(shapes, dict(sizes))
        )


class _CompiledCallee(Callee):
    def __init__(self, bodies: CompiledBodies, number: int, sizes: Sizes) -> None:
        self._bodies, self._number, self._sizes = bodies, number, sizes

    def _executable(self, feeds: Sequence[Array]) -> Executable:
        return self._bodies.executable(self._number, tuple([feed.shape for feed in feeds]), self._sizes)

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        return self._executable(inputs)(inputs)

    def empty(self, xp: ModuleType, spec: Spec) -> Array:
        return self._bodies.compiled(self._number).backend.empty(known(spec.shape), spec.dtype)

    def repeat(self, turns: Turns) -> Progress:
        if not turns.number:
            return Progress(turns.carries, 0, True)
        executable = self._executable(turns.first_inputs)
        return self._bodies.compiled(self._number).repeat(executable, turns)


@dataclass(frozen=True)
class CompiledControl(Op):
    """A branch or a loop whose functions are compiled. They hold its constant inputs themselves.

    If they read variables, its last input is one of those, so that no pass takes its results for constants.
    """

    shell: Control  # Its functions have no steps.
    variables: int
    sizes: Sizes  # What the symbols stand for that the functions' inputs do not show.
    bodies: Callable[[], Any]  # A weak reference, since caches keep ops for long. The program holds the strong one.

    name = "compiled"
    takes_complex = True

    @property
    def label(self) -> str:
        return self.shell.label

    @property
    def new_sizes(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.shell.new_sizes

    def infer(self, *inputs: Spec) -> Any:
        return self.shell.infer(*inputs[: len(inputs) - self.variables])

    def plain_kernel(self, xp: ModuleType, *inputs: Spec) -> Kernel:
        numbers, count = range(len(self.shell.functions)), len(inputs) - self.variables

        def run(*arrays: Array) -> tuple[Array, ...]:
            callees = [_CompiledCallee(self.bodies(), number, self.sizes) for number in numbers]
            return tuple(self.shell.run(xp, callees, arrays[:count]))

        return FunctionKernel(run, "compiled")

    def flops(self, *inputs: Spec) -> int:
        return 0


def compile_bodies(program: Program, compile_body: Callable[[Program], OptimizedProgram]) -> Program:
    """Each body becomes a program of its own, which takes along the steps that derive its weights.

    In a program that is yet to be cut, this is done only for the steps that it will be cut at.
    """
    is_cut = any(step.op.new_sizes for step in program.steps)
    if not any(isinstance(step.op, Control) and bool(step.op.new_sizes) == is_cut for step in program.steps):
        return program
    invariant, result = invariant_slots(program), program.with_steps()

    @functools.cache
    def compiled(op: Control, pairs: tuple[tuple[int, int], ...]) -> tuple[CompiledControl, list[int]]:
        stored = dict(pairs)
        shell = op.with_functions(functools.partial(_signature, stored))
        shown = {symbol_name(size) for spec in shell.functions[0].input_specs for size in spec.shape}
        sizes = tuple([(name, symbol(name)) for name in sorted(unknown_symbols(op) - shown)])
        derivation = needed_steps(program.steps, stored.values()) if stored else []
        programs = [_body_program(program, derivation, function, stored) for function in op.functions]
        result.bodies += (bodies := CompiledBodies(programs, compile_body),)
        sources = {*stored.values(), *(slot for step in derivation for slot in step.inputs)}
        variables = [] if is_cut else sorted(sources & program.variables.keys())[:1]
        return CompiledControl(shell, len(variables), sizes, weakref.ref(bodies)), variables

    for step in program.steps:
        if isinstance(step.op, Control) and (step.op.new_sizes if is_cut else not invariant.issuperset(step.inputs)):
            # Positions count from the end, and so are the same for the op and for its functions.
            inputs = dict(enumerate(step.inputs, -len(step.inputs)))
            stored = {at: slot for at, slot in inputs.items() if at >= -step.op.shared and slot in invariant}
            op, variables = compiled(step.op, tuple(stored.items()))
            step = Step(op, (*(slot for at, slot in inputs.items() if at not in stored), *variables), step.outputs)
        result.steps.append(step)
    return result


def _fed(stored: dict[int, int], function: Function) -> list[int]:
    return [slot for at, slot in enumerate(function.inputs, -len(function.inputs)) if at not in stored]


def _signature(stored: dict[int, int], function: Function) -> Function:
    inputs = pick(function.specs, _fed(stored, function))
    slots = tuple(range(len(inputs) + len(function.outputs)))
    outputs = Substitution(dict.fromkeys(function.own_sizes, 0))(function.output_specs)  # The op has its own for these.
    return Function(inputs + outputs, slots[: len(inputs)], (), slots[len(inputs) :])


def _body_program(outer: Program, derivation: list[Step], function: Function, stored: dict[int, int]) -> Program:
    body = Program.of(Computation(function))
    body.feeds = _fed(stored, function)
    slots: dict[int, int] = {}
    for slot in (*stored.values(), *(slot for step in derivation for slot in (*step.inputs, *step.outputs))):
        if slot not in slots:
            slots[slot] = body.new_slot(outer.specs[slot])
            body.names[slots[slot]] = outer.names[slot]
    body.constants = {new: outer.constants[slot] for slot, new in slots.items() if slot in outer.constants}
    body.variables = {new: outer.variables[slot] for slot, new in slots.items() if slot in outer.variables}
    same = {slot: slot for slot in range(len(function.specs))} | {
        function.inputs[at]: slots[s] for at, s in stored.items()
    }
    steps = [Step(op, pick(slots, inputs), pick(slots, outputs)) for op, inputs, outputs in derivation]
    steps += [step._replace(inputs=pick(same, step.inputs)) for step in function.steps]
    return replace(body, steps=steps, outputs=[*pick(same, function.outputs)], is_body=True)
