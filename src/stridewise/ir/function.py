"""A closed computation as a value, and the one interpreter of it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stridewise.core.caching import lazy
from stridewise.core.dims import Size, shapes_differ, symbol
from stridewise.core.node import Value
from stridewise.core.op import Op, as_tuple
from stridewise.core.spec import Spec
from stridewise.ir.sizes import Substitution, holds_unknown_size, new_sizes_of

_OWN = "$"


class Step(NamedTuple):
    """An op that reads some slots and writes others."""

    op: Op
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Function:
    """Steps over numbered slots. It holds no array: all that it reads is an input. Its sizes may be unknown.

    Functions of the same structure are equal, so one can key a cache or be an op's attribute.
    """

    specs: tuple[Spec, ...]  # By slot.
    inputs: tuple[int, ...]
    steps: tuple[Step, ...]  # Writers come before readers.
    outputs: tuple[int, ...]  # Any slot, even an input's, and perhaps twice.
    names: tuple[str, ...] = field(default=(), compare=False, repr=False)  # By slot, for errors and profiles.

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def input_specs(self) -> tuple[Spec, ...]:
        return tuple([self.specs[slot] for slot in self.inputs])

    @lazy
    def output_specs(self) -> tuple[Spec, ...]:
        return tuple([self.specs[slot] for slot in self.outputs])

    @lazy
    def own_sizes(self) -> frozenset[str]:
        """The symbols that its steps decide from values. They mean nothing outside it."""
        return frozenset(name for step in self.steps for name in step.op.new_sizes)

    @lazy
    def _hash(self) -> int:
        return hash((self.specs, self.inputs, self.steps, self.outputs))

    @lazy
    def _dead(self) -> list[list[int]]:
        return dead_after(self.steps, self.outputs)


def evaluate(
    function: Function, inputs: Sequence[Value], apply: Callable[[Step, list[Value]], Value] | None = None
) -> list[Value]:
    """The outputs, by calling each op in turn. On nodes, their recorder thereby copies, exports or differentiates.

    `apply(step, operands)` stands in for the call of each op. A value is let go after its last use. A size that values
    decide goes into the later ops as it has come out: as a number, or as a symbol of the recorder.
    """
    values = dict(zip(function.inputs, inputs, strict=True))
    found: dict[str, Size] = {}
    for step, dead in zip(function.steps, function._dead, strict=True):
        if found and holds_unknown_size(step.op):
            step = step._replace(op=Substitution(found)(step.op))
        operands = [values[slot] for slot in step.inputs]
        values.update(zip(step.outputs, as_tuple(apply(step, operands) if apply else step.op(*operands)), strict=True))
        if step.op.new_sizes:
            declared = [function.specs[slot] for slot in step.outputs]
            found |= new_sizes_of(step.op, declared, [values[slot] for slot in step.outputs])
        for slot in dead:
            del values[slot]
    return [values[slot] for slot in function.outputs]


def with_plain_symbols(function: Function) -> Function:
    """`function` with its own sizes named by their order, so that equal functions are equal in those too.

    The names also count the functions nested in it that have any, and so differ from theirs.
    """
    if not function.own_sizes:
        return function
    height, old = _height(function), dict.fromkeys(name for step in function.steps for name in step.op.new_sizes)
    names = {name: f"{_OWN * height}{number}" for number, name in enumerate(old)}
    function = Substitution({name: symbol(new) for name, new in names.items()})(function)
    steps = [
        Step(replace(op, new_sizes=tuple(map(names.get, op.new_sizes))) if op.new_sizes else op, *slots)
        for op, *slots in function.steps
    ]
    return replace(function, steps=tuple(steps))


def _height(function: Function) -> int:
    nested = [value for step in function.steps for value in vars(step.op).values() if isinstance(value, Function)]
    return max([1, *map(_height, nested), *(name.count(_OWN) + 1 for inner in nested for name in inner.own_sizes)])


def verify(function: Function) -> None:
    """Raise ValueError unless each slot is written once, before it is read, with the spec that its op infers."""
    written: set[int] = set()

    def write(slots: Sequence[int]) -> None:
        for slot in slots:
            if slot in written or not 0 <= slot < len(function.specs):
                raise ValueError(f"slot {slot} is written twice, or has no spec")
            written.add(slot)

    def read(slots: Sequence[int]) -> list[Spec]:
        if missing := set(slots) - written:
            raise ValueError(f"slot {min(missing)} is read before it is written")
        return [function.specs[slot] for slot in slots]

    write(function.inputs)
    for op, inputs, outputs in function.steps:
        inferred = as_tuple(op.infer(*read(inputs)))
        write(outputs)
        declared = read(outputs)
        if len(inferred) != len(declared) or any(map(specs_differ, inferred, declared)):
            raise ValueError(f"{op.label} gives {list(inferred)}, but the slots {outputs} are {declared}")
    read(function.outputs)


def specs_differ(a: Spec, b: Spec) -> bool:
    return a.dtype != b.dtype or shapes_differ(a.shape, b.shape)


def needed_steps(steps: Sequence[Any], wanted: Iterable[Hashable]) -> list[Any]:
    """Those of `steps`, or of anything else with `inputs` and `outputs`, that the slots `wanted` depend on."""
    live, kept = set(wanted), []
    for step in reversed(steps):
        if not live.isdisjoint(step.outputs):
            live.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def dead_after(steps: Sequence[Step], kept: Iterable[int]) -> list[list[int]]:
    """For each step, the slots that nothing reads after it, other than those `kept`."""
    last_use = {slot: number for number, step in enumerate(steps) for slot in (*step.inputs, *step.outputs)}
    dead: list[list[int]] = [[] for _ in steps]
    for slot in sorted(last_use.keys() - kept):
        dead[last_use[slot]].append(slot)
    return dead
