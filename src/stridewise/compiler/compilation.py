"""From a program to its executables, with the hooks for a device to add its own passes and plans."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from stridewise.compiler.bodies import compile_bodies
from stridewise.compiler.executables import Executable, OptimizedProgram
from stridewise.compiler.execution import Interpreter
from stridewise.compiler.passes.hoisting import mark_invariant, separate
from stridewise.compiler.passes.loops import tidy_bodies
from stridewise.compiler.pipeline import FOR_ANY_DEVICE, rewritten
from stridewise.compiler.program import Program, specialise
from stridewise.compiler.segments import SegmentedCompilation
from stridewise.compiler.weights import Store, Weights
from stridewise.core.backend import Backend
from stridewise.core.caching import lazy
from stridewise.core.dims import Shape, Size
from stridewise.core.settings import current_settings
from stridewise.ir.sizes import Substitution
from stridewise.ops.control.bodies import Control, Progress, Turns, take_turns

# What each back end keeps from one run to the next. Programs that are given the same one share that memory.
Workspaces: TypeAlias = dict[Any, Any]


class Fallback(Exception):
    """A plan does not hold for these sizes, so a plainer one must serve. The message gives the reason."""


class Compilation:
    """An optimised program, which makes an executable per size. A back end overrides `device_passes` and `plan`."""

    def __init__(
        self, written: Program, backend: Backend, training: bool, store: Store, workspaces: Workspaces
    ) -> None:
        self.backend, self.workspaces, self._written, self._store = backend, workspaces, written, store
        self._settings, self._training = current_settings(), training
        if self._settings.optimize:
            program = rewritten(mark_invariant(written, training), FOR_ANY_DEVICE)
            self.program, derivation = self.device_passes(_with_compiled_bodies(program, backend, store, workspaces))
            self.weights = Weights(derivation, backend, store, self._settings.exact)

    def executable(self, shapes: Sequence[Shape], given: Mapping[str, Size] = {}) -> Executable:
        """For feeds of these shapes, and sizes that they may not show. The settings must be those it was made under."""
        fallbacks: list[str] = []
        executable = None
        if self._settings.optimize:
            guessed = self.program.guessed and Substitution(self.program.sizes(shapes, given))(self.program.guessed)
            if any(a != b for a, b in guessed or ()):
                return self._without_guesses.executable(shapes, given)
            try:
                executable = self.plan(shapes, given, fallbacks)
            except Fallback as reason:
                fallbacks.append(f"not optimised: {reason}")
        if executable is None:
            # This reports feeds that do not fit, by the user's own nodes and shapes.
            program, weights = self._as_written
            executable = Interpreter(specialise(program, shapes, given), self.backend, weights)
        executable.fallbacks = fallbacks
        return executable

    def device_passes(self, program: Program) -> tuple[Program, Program]:
        """The steps of a run, and those that derive its weights, as `separate` gives them."""
        return separate(program)

    def plan(self, shapes: Sequence[Shape], given: Mapping[str, Size], fallbacks: list[str]) -> Executable:
        """An executable of the optimised program. It raises `Fallback`, or notes one that it has dealt with itself."""
        return Interpreter(self.specialised(shapes, given), self.backend, self.weights)

    def repeat(self, executable: Executable, turns: Turns) -> Progress:
        """Run one of its executables as a loop's body."""
        return take_turns(executable, turns)

    def specialised(self, shapes: Sequence[Shape], given: Mapping[str, Size]) -> Program:
        """The optimised program with its sizes known."""
        try:
            return specialise(self.program, shapes, given)
        except ValueError as error:  # From a shape rule. The written program takes these feeds, or explains better.
            raise Fallback(str(error)) from error

    @lazy
    def _without_guesses(self) -> "Compilation":
        written = replace(self._written, guessed=None)
        return type(self)(written, self.backend, self._training, self._store, self.workspaces)

    @lazy
    def _as_written(self) -> tuple[Program, Weights]:
        program, derivation = separate(self._written)
        return program, Weights(derivation, self.backend, self._store, self._settings.exact)


def compiled(
    program: Program, backend: Backend, training: bool, store: Store, workspaces: Workspaces
) -> OptimizedProgram:
    """Run the passes that hold for feeds of every size, under the settings in force."""
    optimize = current_settings().optimize
    kind: type[Compilation] = (optimize and backend.compilation()) or Compilation
    if not any(step.op.new_sizes for step in program.steps):
        return kind(program, backend, training, store, workspaces)
    if optimize:
        program = rewritten(mark_invariant(program, training), {tidy_bodies: (Control,)})
        program = _with_compiled_bodies(program, backend, store, workspaces)
    return SegmentedCompilation(program, backend, lambda part: kind(part, backend, training, store, workspaces))


def _with_compiled_bodies(program: Program, backend: Backend, store: Store, workspaces: Workspaces) -> Program:
    # A body's runs overlap those of this program, so it has memory of its own.
    return compile_bodies(
        program, lambda body: compiled(body, backend, False, store, workspaces.setdefault(Control, {}))
    )
