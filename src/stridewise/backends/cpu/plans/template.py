"""Planning a program for the CPU in two parts: all that holds for every size, and the little that does not."""

import functools
import math
import operator
from collections.abc import Mapping

from stridewise.backends.cpu.buffers import NativeKernel
from stridewise.backends.cpu.lowerings.fused import later_fused
from stridewise.backends.cpu.lowerings.movement import copy_of_view
from stridewise.backends.cpu.lowerings.reductions import later_total
from stridewise.backends.cpu.passes.product_ops import Product
from stridewise.backends.cpu.plans.arena import Arenas
from stridewise.backends.cpu.plans.recipe import Recipe
from stridewise.backends.cpu.plans.replay import Replay, Sized, Worker
from stridewise.backends.cpu.plans.schedule import Schedule
from stridewise.compiler.passes.simplification import constant_results, size_if_known
from stridewise.compiler.program import Program
from stridewise.compiler.weights import Weights
from stridewise.core.backend import Backend, Kernel
from stridewise.core.deferred import Deferred
from stridewise.core.dims import Shape, Size
from stridewise.core.dtypes import FLOAT32, FLOAT64
from stridewise.core.op import MAX_RESULT_BYTES, Op, as_tuple
from stridewise.core.spec import Spec, spatial_axes
from stridewise.core.window import Bins
from stridewise.ir.function import Step
from stridewise.ops.array.reshape import Reshape
from stridewise.ops.general import ViewOp
from stridewise.ops.math.fused import Fused
from stridewise.ops.math.reduce import Reduce
from stridewise.ops.window.avg_pool import AvgPool

# Sizes seldom change which steps have a native kernel.
_MAX_SCHEDULES = 4

# What follows from the sizes alone, such as a grid of positions, is kept by each plan up to this many elements.
_LARGEST_CONSTANT = 1 << 15


class Template:
    """The replays of one program, under the settings in force. Threads may share it.

    The program's specs are taken at their word, and a ValueError means that it does not hold for some sizes: a
    check fails, an unknown size leaves an array empty, or one that was declared comes out otherwise.
    """

    def __init__(self, program: Program, backend: Backend, weights: Weights, arenas: Arenas) -> None:
        self._program, self._weights, self._arenas = program, weights, arenas
        self._recipe = recipe = Recipe()
        self._made = [slot for step in program.steps for slot in step.outputs]
        specs = tuple([program.specs[slot] for slot in self._made])
        # These come first, so that no kernel is planned for sizes that they refuse.
        self._bytes = recipe.add(tuple([Deferred(_bytes, spec, 0 in spec.shape) for spec in specs]))
        recipe.add(tuple([Deferred(_require_equal, *pair) for pair in program.assumed]))
        self._specs = recipe.add(specs)
        calls = _Calls(program, backend)
        recipe.add(tuple(calls.checks))
        self._workers, self._packers = recipe.add(tuple(calls.workers)), recipe.add(tuple(calls.packers))
        read = {slot for step in calls.steps.values() for slot in step.inputs}.union(program.outputs)
        # All are added in order, so that each finds its sources there and a long chain costs no recursion.
        places = {slot: recipe.add(call) for slot, call in calls.constants.items()}
        self._constants = {slot: place for slot, place in places.items() if slot in read}
        schedule = functools.partial(Schedule, program, calls.steps, calls.roots, calls.packed, weights.slots)
        self._schedule = functools.lru_cache(_MAX_SCHEDULES)(schedule)

    def replay(self, sizes: Mapping[str, Size]) -> Replay:
        if missing := self._recipe.symbols.keys() - sizes.keys():
            raise ValueError(f"no feed gives the size {min(missing)}")
        values = self._recipe(sizes)
        workers = values[self._workers]
        specs, counts = (dict(zip(self._made, values[place], strict=True)) for place in (self._specs, self._bytes))
        schedule = self._schedule(tuple([type(worker) is Worker for worker in workers]))
        constants = {slot: values[place] for slot, place in self._constants.items()}
        sized = Sized(specs, counts, constants, workers, values[self._packers])
        return Replay(schedule, sized, self._weights, self._arenas)


class _Calls:
    """What each step leaves until the sizes are known. A reshape only names a root, which holds the elements."""

    def __init__(self, program: Program, backend: Backend) -> None:
        self.checks: list[Deferred] = []
        self.constants: dict[int, Deferred] = {}  # The results that no feed's or variable's value reaches.
        self.steps: dict[int, Step] = {}  # Those that do any work, by number. A product also reads its packed weights.
        self.workers: list[Deferred] = []  # One for each of those.
        self.packers: list[Deferred] = []
        self.packed: dict[int, int] = {}  # For each packer, the slot of its result and that of the weights.
        self.roots = list(range(len(program.specs)))
        self._program, self._backend = program, backend
        self._written: set[int] = set()  # Roots that are neither leaves nor views of one.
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
        if isinstance(op, Product):
            self.checks += [] if op.is_settled(given) else [check]
            worker, packer = op.plan(given, results[0])
            if packer:
                self.roots.append(slot := len(self.roots))
                self.packers.append(packer)
                self.packed[slot] = inputs[1]
                step = Step(op, (*inputs[: op.arity], slot, *inputs[op.arity :]), outputs)
        elif plan := _direct_plan(op, given, results):
            worker = plan
        else:
            self.checks.append(check)
            worker = Deferred(_worker, self._backend, op, given, results, writes)
        self.steps[number] = step
        self.workers.append(worker)


def _direct_plan(op: Op, given: tuple[Spec, ...], results: tuple[Spec, ...]) -> Deferred | None:
    """For the commonest ops after products, a native plan that needs neither `infer` nor `prepare` at each size."""
    if isinstance(op, Fused):
        return later_fused(op.formula, op.dtype, given, results)
    if (x := given[0]).dtype not in (FLOAT32, FLOAT64):
        return None
    if isinstance(op, Reduce) and op.function in ("sum", "mean"):
        return later_total(x, op.axes, op.function == "mean")
    if isinstance(op, AvgPool) and op.window == Bins((1,) * (x.ndim - 2)) and op.divisor == "real":
        return later_total(x, spatial_axes(x.ndim, op.channels_last), True)
    return None


def _worker(backend: Backend, op: Op, given: tuple[Spec, ...], results: tuple[Spec, ...], writes: bool) -> object:
    """The native plan, if that reads and writes the step's values as they are."""
    kernel: Kernel | None = copy_of_view(op, *given) if writes and isinstance(op, ViewOp) else None
    kernel = kernel or backend.kernel(op, *given)
    dtypes = tuple([spec.dtype for spec in (*given, *results)])
    if isinstance(kernel, NativeKernel) and dtypes == kernel.input_dtypes + kernel.computed:
        return kernel.plan
    return Worker(kernel, kernel.algorithm, kernel.table_bytes)


def _check(op: Op, given: tuple[Spec, ...], results: tuple[Spec, ...]) -> None:
    _require_equal(as_tuple(op.infer(*given)), results)


def _require_equal(found: tuple[Spec, ...] | Shape, expected: tuple[Spec, ...] | Shape) -> None:
    if found != expected:
        raise ValueError(f"planned for {expected}, but got {found}")


def _require_small(spec: Spec) -> None:
    if size_if_known(spec) > _LARGEST_CONSTANT:
        raise ValueError(f"a constant of shape {spec.shape} is too large to keep")


def _bytes(spec: Spec, is_always_empty: bool) -> int:
    sizes: list[int] = [size or is_always_empty for size in spec.shape]
    if min(sizes, default=1) < 1 or (count := math.prod(sizes) * spec.dtype.itemsize) > MAX_RESULT_BYTES:
        raise ValueError(f"no replay has an array of shape {spec.shape}")
    return 0 if is_always_empty else count
