"""What the ops that hold functions share: checking, running, trimming and differentiating a body."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Annotated, Any, NamedTuple, Self, TypeAlias

from stridewise.core.backend import Array, on_device
from stridewise.core.dims import Shape, shapes_differ, symbol, within
from stridewise.core.dtypes import is_differentiable
from stridewise.core.facts import Valid
from stridewise.core.node import Value
from stridewise.core.op import Op, as_tuple
from stridewise.core.recorder import STAGING
from stridewise.core.spec import Spec
from stridewise.ir.function import Function, Step, evaluate, verify
from stridewise.ir.sizes import Substitution, holds_unknown_size, symbol_name, symbols_in, unknown_symbols
from stridewise.ir.tracing import Closure, trace
from stridewise.ops.array.reshape import reshape
from stridewise.ops.backprop import backpropagate
from stridewise.ops.general import replaced


def _is_well_formed(function: Function, _: Any) -> bool:
    verify(function)
    return len(function.names) in (0, len(function.specs)) and all(within(spec.shape) for spec in function.specs)


Body: TypeAlias = Annotated[Function, Valid("have possible shapes, and a name for each", _is_well_formed)]

# For each size that only a run shows: the result, the axis, and which of the op's `new_sizes` it is.
OpenAxes: TypeAlias = tuple[tuple[int, int, int], ...]


class Turns(NamedTuple):
    """Some turns of a loop. Its body maps (*carries, *a row of each of xs, *shared) to (*carries, *a row of ys)."""

    carries: Sequence[Array]
    xs: Sequence[Array]
    shared: Sequence[Array]
    ys: Sequence[Array]  # To be filled.
    number: int
    reverse: bool = False
    may_stop: bool = False  # Whether the body's last result says if there is to be another turn.
    is_tentative: bool = False  # Whether an index out of range only ends them, before the turn in which it arises.

    def after(self, progress: "Progress", most: int) -> "Turns":
        """Up to `most` of those that are left."""
        number = min(self.number - progress.done, most)
        start = self.number - progress.done - number if self.reverse else progress.done
        xs, ys = ([stack[start : start + number] for stack in side] for side in (self.xs, self.ys))
        return self._replace(carries=progress.carries, xs=xs, ys=ys, number=number)

    @property
    def first_inputs(self) -> list[Array]:
        """Arrays of the shapes that the body takes."""
        return [*self.carries, *(x[0, ...] for x in self.xs), *self.shared]


class Progress(NamedTuple):
    carries: Sequence[Array]
    done: int
    goes_on: bool


def take_turns(body: Callable[[list[Array]], Sequence[Array]], turns: Turns) -> Progress:
    carries, xs, shared, ys, number, reverse, may_stop, is_tentative = turns
    carried = len(carries)
    for done, row in enumerate(reversed(range(number)) if reverse else range(number), 1):
        try:
            results = body([*carries, *[x[row, ...] for x in xs], *shared])
        except IndexError:
            if is_tentative:
                return Progress(carries, done - 1, True)
            raise
        carries = results[:carried]
        for position, y in enumerate(ys, carried):
            y[row] = results[position]
        if may_stop and not results[-1]:
            return Progress(carries, done, False)
    return Progress(carries, number, True)


class Callee:
    """A body that is ready to run on arrays. This one calls its ops one by one, and the compiler makes others."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        declared = (size for spec in self.function.input_specs for size in spec.shape)
        pairs = zip(map(symbol_name, declared), (size for x in inputs for size in x.shape), strict=True)
        shown = {name: size for name, size in pairs if name}
        return [y.copy() for y in evaluate(Substitution(shown)(self.function) if shown else self.function, inputs)]

    def empty(self, xp: ModuleType, spec: Spec) -> Array:
        """Room for a loop's stacked results."""
        return xp.empty(spec.shape, spec.dtype)

    def repeat(self, turns: Turns) -> Progress:
        progress = take_turns(functools.partial(evaluate, self.function), turns)
        return progress._replace(carries=[carry.copy() for carry in progress.carries])


class Control(Op):
    """An op that calls functions. Each function takes the op's last `shared` inputs as its own last ones.

    It always gives a tuple. `infer` and `run` read only the specs of the functions' inputs and outputs.
    """

    takes_complex = True

    @property
    def functions(self) -> list[Function]:
        return [value for value in vars(self).values() if isinstance(value, Function)]

    @property
    def shared(self) -> int:
        return len(self.functions[0].inputs)

    def with_functions(self, change: Callable[[Function], Function]) -> Self:
        fields = {name: change(value) for name, value in vars(self).items() if isinstance(value, Function)}
        return dataclasses.replace(self, **fields)  # type: ignore[type-var]

    def run(self, xp: ModuleType, callees: Sequence[Callee], inputs: Sequence[Array]) -> Sequence[Array]:
        """The results, with a callee in place of each of `functions`."""
        raise NotImplementedError

    def trimmed(self, needed: Sequence[bool]) -> tuple[Self, list[int], list[int]]:
        """The op that gives at least the `needed` results, and the positions of the inputs and results it keeps."""
        raise NotImplementedError

    def compute(self, xp: ModuleType, *inputs: Array) -> tuple[Array, ...]:
        return tuple(self.run(xp, [*map(Callee, self.functions)], [on_device(xp, array) for array in inputs]))

    def flops(self, *inputs: Spec) -> int:
        """Those of one call of the dearest function, but for the steps whose sizes follow from values."""

        def count(function: Function) -> int:
            calls = [(op, *pick(function.specs, read)) for op, read, _ in function.steps if not op.new_sizes]
            return sum(op.flops(*specs) for op, *specs in calls if not holds_unknown_size((op, *specs)))

        return max(map(count, self.functions))

    def settled(self, body: Function) -> tuple[Spec, ...]:
        """The specs of the body's outputs, which no values in it may decide."""
        for spec in body.output_specs if body.own_sizes else ():
            if not body.own_sizes.isdisjoint(symbols_in(*spec.shape)):
                raise ValueError(
                    f"{self.name}: its function gives an array of shape {spec.shape}, which values decide, as with "
                    "x[mask]; reduce it inside the function, or keep its shape with np.where"
                )
        return body.output_specs

    def check_specs(self, what: str, given: Sequence[Spec], expected: Sequence[Spec]) -> None:
        if len(given) != len(expected):
            raise ValueError(f"{self.name}: {what} must be {len(expected)} arrays, but are {len(given)}")
        for a, b in zip(given, expected, strict=True):
            if a.dtype != b.dtype or shapes_differ(a.shape, b.shape):
                raise ValueError(f"{self.name}: one of {what} is {a.dtype} {a.shape}, but must be {b.dtype} {b.shape}")


def pick(items: Sequence[Any] | Mapping[int, Any], positions: Iterable[int]) -> tuple[Any, ...]:
    return tuple([items[position] for position in positions])


def with_shape(x: Value, shape: Shape) -> Value:
    """`x`, declared to have this shape. Where unknown sizes turn out otherwise, that is an error when it runs."""
    for axis, size in enumerate(shape if x.ndim == len(shape) else ()):
        x = reshape(x, replaced(x.shape, axis, size))
    return x


def opened(specs: Sequence[Spec], axes: OpenAxes, names: Sequence[str]) -> list[Spec]:
    """`specs` with the symbols `names` on these axes."""
    if {number for *_, number in axes} != {*range(len(names))}:
        raise ValueError(f"the axes {axes} do not show the sizes {names}")
    results = list(specs)
    for at, axis, number in axes:
        if not (0 <= at < len(specs) and 0 <= axis < specs[at].ndim):
            raise ValueError(f"result {at} has no axis {axis}")
        results[at] = results[at]._replace(shape=replaced(results[at].shape, axis, symbol(names[number])))
    return results


def where(flags: Iterable[Any]) -> list[int]:
    return [position for position, flag in enumerate(flags) if flag]


def live_steps(steps: Sequence[Step], wanted: Iterable[int]) -> list[Step]:
    """As `needed_steps`, but what is dead also goes from inside branches and loops."""
    live, kept, sizes = set(wanted), [], set[str]()
    has_own_sizes = any(step.op.new_sizes for step in steps)
    for step in reversed(steps):
        if not (live.isdisjoint(step.outputs) and sizes.isdisjoint(step.op.new_sizes)):
            if isinstance(step.op, Control) and not step.op.new_sizes:
                op, inputs, outputs = step.op.trimmed([slot in live for slot in step.outputs])
                step = Step(op, pick(step.inputs, inputs), pick(step.outputs, outputs))
            live.update(step.inputs)
            sizes |= unknown_symbols(step.op) if has_own_sizes else set()
            kept.append(step)
    return kept[::-1]


def reads(function: Function, outputs: Sequence[int]) -> list[bool]:
    """For each input, whether the slots `outputs` depend on it."""
    read = {slot for step in live_steps(function.steps, outputs) for slot in step.inputs}.union(outputs)
    return [slot in read for slot in function.inputs]


def rewired(function: Function, inputs: Sequence[int], outputs: Sequence[int]) -> Function:
    """The function between other slots of `function`, without the slots that it does not need."""
    given = set(inputs)
    steps = live_steps([step for step in function.steps if given.isdisjoint(step.outputs)], outputs)
    slots = [*inputs, *(slot for step in steps for slot in step.outputs)]
    numbers: Any = {slot: number for number, slot in enumerate(slots)}
    return Function(
        pick(function.specs, slots),
        tuple(range(len(inputs))),
        tuple([Step(op, pick(numbers, read), pick(numbers, written)) for op, read, written in steps]),
        pick(numbers, outputs),
        function.names and pick(function.names, slots),
    )


def inlined(function: Function, inputs: Sequence[Value]) -> list[Value]:
    """`evaluate` inside a body that is being traced, which thereby records even the steps that read only arrays."""
    staging = STAGING.get()
    assert staging is not None
    return evaluate(function, [staging.lift(value, value) for value in inputs])


def active_outputs(function: Function, active: Iterable[int]) -> set[int]:
    """The positions of the outputs that a path of floats joins to the inputs at the positions `active`."""
    slots = set(pick(function.inputs, active))
    for _, inputs, outputs in function.steps:
        if not slots.isdisjoint(inputs):
            slots.update(slot for slot in outputs if is_differentiable(function.specs[slot].dtype))
    return set(where(slot in slots for slot in function.outputs))


def closed_under(start: Sequence[int], more: Callable[[set[int]], set[int]]) -> list[int]:
    """The least set that holds `start`, and all that `more` gives for it."""
    found = set(start)
    while not found >= (new := more(found)):
        found |= new
    return sorted(found)


class Pullback(NamedTuple):
    closure: Closure  # (*a function's inputs, *cotangents) -> gradients. It computes the function's steps again.
    reached: list[int]  # The positions of the inputs whose gradients it gives.

    def __call__(self, inputs: Sequence[Value], cotangents: Iterable[Value]) -> dict[int, Value]:
        function, captured = self.closure
        return dict(zip(self.reached, inlined(function, [*inputs, *cotangents, *captured]), strict=True))


def pullback(function: Function, wanted: Sequence[int], seeded: Sequence[int], specs: Sequence[Spec] = ()) -> Pullback:
    """For the inputs at the positions `wanted`, from cotangents of the outputs at the positions `seeded`.

    `specs` are those of the outputs as the caller knows them, if it does so by other sizes.
    """
    return _pullback(function, tuple(wanted), tuple(seeded), pick(specs or function.output_specs, seeded))


@functools.lru_cache(128)
def _pullback(
    function: Function, wanted: tuple[int, ...], seeded: tuple[int, ...], specs: tuple[Spec, ...]
) -> Pullback:
    count, reached = len(function.inputs), list[int]()

    def saving(step: Step, operands: list[Value]) -> Value:
        return as_tuple(step.op.for_gradient()(*operands))[: len(step.outputs)]

    def backward(*values: Value) -> list[Value]:
        seeds = zip(pick(evaluate(function, values[:count], saving), seeded), values[count:], strict=True)
        found = backpropagate([(y, with_shape(dy, y.shape)) for y, dy in seeds], pick(values, wanted))
        reached.extend(position for position, dx in zip(wanted, found, strict=True) if dx is not None)
        return [with_shape(dx, values[at].shape) for at, dx in zip(wanted, found, strict=True) if dx is not None]

    return Pullback(trace(backward, [*function.input_specs, *specs], stages=True), reached)


def arrived(dy: Any) -> dict[int, Value]:
    """The cotangents that `grad` was given, by the positions of their results."""
    return {position: value for position, value in enumerate(as_tuple(dy)) if value is not None}
