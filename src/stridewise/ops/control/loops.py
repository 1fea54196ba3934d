"""Repeating a function, a given number of times or for as long as it asks."""

from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Annotated, Any, Self

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dims import Size, differ
from stridewise.core.dtypes import INT64, accumulator
from stridewise.core.facts import between
from stridewise.core.node import Value
from stridewise.core.op import Op, as_tuple, register
from stridewise.core.spec import Spec
from stridewise.core.values import spec_of
from stridewise.ir.function import Function
from stridewise.ir.tracing import Closure, trace
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import zeros_like
from stridewise.ops.control.bodies import (
    Body,
    Callee,
    Control,
    Turns,
    active_outputs,
    arrived,
    closed_under,
    pick,
    pullback,
    reads,
    rewired,
    where,
)
from stridewise.ops.control.branches import FLAG
from stridewise.ops.control.calls import Checkpoint
from stridewise.ops.general import as_sizes

Count = Annotated[int, between(0, 2**31)]

_ENDLESS = 2**62


class Loop(Control):
    """Its body takes the carries first, and gives their next values first."""

    body: Function
    carried: int

    def _check_carries(self) -> None:
        before, after = self.body.input_specs, self.settled(self.body)
        if self.carried > min(len(before), len(after)):
            raise ValueError(f"{self.name}: its body cannot have {self.carried} carries")
        self.check_specs("the next carries", after[: self.carried], before[: self.carried])

    def _kept(self, outputs: Sequence[int]) -> tuple[Function, list[int], list[int]]:
        """The body with these outputs and the carries that they need, and the positions of its inputs and outputs."""
        body, kept = self.body, set(outputs)
        while True:
            inputs = where(reads(body, pick(body.outputs, kept)))
            if kept >= (carries := {position for position in inputs if position < self.carried}):
                break
            kept |= carries
        inputs, outputs = sorted({*inputs, *(at for at in kept if at < self.carried)}), sorted(kept)
        return rewired(body, pick(body.inputs, inputs), pick(body.outputs, outputs)), inputs, outputs


@register("scan")
class Scan(Loop):
    """(*carries, *xs, *shared) -> (*the last carries, *ys)

    The body maps (*carries, *a row of each of xs, *shared) to (*the next carries, *a row of each of ys).
    """

    body: Body
    carried: Count
    scanned: Count
    length: Size
    reverse: bool = False

    @property
    def shared(self) -> int:
        return len(self.body.inputs) - self.carried - self.scanned

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        self._check_carries()
        if self.shared < 0 or (isinstance(self.length, int) and self.length < 0):
            raise ValueError(f"scan: its body cannot read {self.length} rows of {self.scanned} arrays")
        specs, end = self.body.input_specs, self.carried + self.scanned
        rows = self._stacked(specs[self.carried : end])
        for x in inputs[self.carried : end]:
            if x.ndim and differ(x.shape[0], self.length):
                raise ValueError(f"scan: it takes {self.length} steps, but one of xs has shape {x.shape}")
        self.check_specs("its inputs", inputs, [*specs[: self.carried], *rows, *specs[end:]])
        return (*specs[: self.carried], *self._stacked(self.body.output_specs[self.carried :]))

    def _stacked(self, rows: Sequence[Spec]) -> list[Spec]:
        return [Spec((self.length, *row.shape), row.dtype) for row in rows]

    def run(self, xp: ModuleType, callees: Sequence[Callee], inputs: Sequence[Array]) -> Sequence[Array]:
        carried, end = self.carried, self.carried + self.scanned
        ys = [callees[0].empty(xp, spec) for spec in self._stacked(self.body.output_specs[carried:])]
        turns = Turns(inputs[:carried], inputs[carried:end], inputs[end:], ys, int(self.length), self.reverse)
        return [*callees[0].repeat(turns).carries, *ys]

    def flops(self, *inputs: Spec) -> int:
        return int(self.length) * super().flops(*inputs)

    def trimmed(self, needed: Sequence[bool]) -> tuple[Self, list[int], list[int]]:
        body, inputs, outputs = self._kept(where(needed))
        carried, end = (sum(at < limit for at in inputs) for limit in (self.carried, self.carried + self.scanned))
        return replace(self, body=body, carried=carried, scanned=end - carried), inputs, outputs

    def for_gradient(self) -> Op:
        """It also stacks the carries that each step starts from."""
        body = self.body
        missing = [slot for slot in body.inputs[: self.carried] if slot not in body.outputs[self.carried :]]
        return replace(self, body=replace(body, outputs=(*body.outputs, *missing))) if missing else self

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, *inputs: Value) -> list[Value | None]:
        """A scan in the other direction, each step of which computes the body again from the carries that it had."""
        body, carried, end = self.body, self.carried, self.carried + self.scanned
        active = closed_under(where(wanted), lambda known: {at for at in active_outputs(body, known) if at < carried})
        reachable = active_outputs(body, active)
        cotangents = {
            at: value for at, value in arrived(dy).items() if at in reachable or (at in active and at < carried)
        }
        # A carry that no cotangent reaches gets none, for a zero times an infinite slope would be NaN.
        seeded = sorted(cotangents)
        while True:
            backward = pullback(body, active, seeded)
            if not (more := {at for at in backward.reached if at < carried}.difference(seeded)):
                break
            seeded = sorted({*seeded, *more})
        threaded, stacked = [at for at in seeded if at < carried], [at for at in seeded if at >= carried]
        rows = [at for at in backward.reached if carried <= at < end]
        summed = [at for at in backward.reached if at >= end]

        is_read = reads(backward.closure.function, backward.closure.function.outputs)
        history = self._history(where(is_read[:carried]), y, inputs)
        history |= {at: inputs[at] for at in range(carried, end) if is_read[at]}
        dead = {at: spec for at, spec in enumerate(body.input_specs[:end]) if at not in history}

        def step(*values: Value) -> list[Value]:
            given = iter(values)
            seeds, totals = {at: next(given) for at in threaded}, {at: next(given) for at in summed}
            known = {at: next(given) for at in history}
            seeds |= {at: next(given) for at in stacked}
            known |= {at: zeros_like(values[0], spec.dtype, shape=spec.shape) for at, spec in dead.items()}
            found = backward([*pick(known, range(end)), *inputs[end:]], seeds.values())
            return [
                *(found[at] if at in found else zeros_like(seeds[at]) for at in threaded),
                *(totals[at] + cast(found[at], totals[at].dtype) for at in summed),
                *(found[at] for at in rows),
            ]

        if not (threaded or summed or rows):
            return [None] * len(inputs)
        first = [cotangents[at] if at in cotangents else np.zeros_like(inputs[at]) for at in threaded]
        first += [np.zeros_like(inputs[at], accumulator(inputs[at].dtype)) for at in summed]
        xs = [*history.values(), *pick(cotangents, stacked)]
        specs = [*map(spec_of, first), *map(row_spec, xs)]
        results = scanned(trace(step, specs, stages=True), first, xs, self.length, not self.reverse)
        found = dict(zip([*threaded, *summed, *rows], results, strict=True))
        return [*map(found.get, range(len(inputs)))]

    def _history(self, carries: Sequence[int], y: Any, inputs: Sequence[Value]) -> dict[int, Value]:
        """The values that the carries at these positions had before each step."""
        slots, rows = pick(self.body.inputs, carries), self.body.outputs[self.carried :]
        if slots and (y is None or not set(slots) <= set(rows)):
            rows = slots
            body = rewired(self.body, self.body.inputs, (*self.body.outputs[: self.carried], *rows))
            y = replace(self, body=body)(*inputs)
        return {at: as_tuple(y)[self.carried + rows.index(slot)] for at, slot in zip(carries, slots, strict=True)}


@register("while_loop")
class While(Loop):
    """(whether to start, *carries, *shared) -> (*the last carries, the number of turns)

    The body maps (*carries, *shared) to (*the next carries, whether to go on).
    """

    body: Body
    carried: Count

    @property
    def shared(self) -> int:
        return len(self.body.inputs) - self.carried

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        self._check_carries()
        self.check_specs("its inputs", inputs, [FLAG, *self.body.input_specs])
        self.check_specs("the body's other results", self.body.output_specs[self.carried :], [FLAG])
        return (*self.body.input_specs[: self.carried], Spec((), INT64))

    def run(self, xp: ModuleType, callees: Sequence[Callee], inputs: Sequence[Array]) -> Sequence[Array]:
        carries, shared = inputs[1 : 1 + self.carried], inputs[1 + self.carried :]
        carries, done, _ = callees[0].repeat(Turns(carries, (), shared, (), _ENDLESS * bool(inputs[0]), may_stop=True))
        return [*carries, xp.asarray(done, INT64)]

    def trimmed(self, needed: Sequence[bool]) -> tuple[Self, list[int], list[int]]:
        body, inputs, outputs = self._kept(where([*needed[:-1], True]))
        op = replace(self, body=body, carried=sum(at < self.carried for at in inputs))
        return op, [0, *(position + 1 for position in inputs)], outputs

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, *inputs: Value) -> list[Value | None]:
        """That of a scan with as many steps as this loop took."""
        body = rewired(self.body, self.body.inputs, self.body.outputs[:-1])
        turns, cotangents, reached = as_tuple(y)[-1], arrived(as_tuple(dy)[:-1]), list[int]()

        def backward(turns: Value, *values: Value) -> list[Value]:
            given = dict(zip(cotangents, values[len(body.inputs) :], strict=True))
            scan = Scan(body, self.carried, 0, *as_sizes(turns, "the number of turns"))
            found = scan.grad(wanted[1:], tuple(map(given.get, range(self.carried))), None, *values[: len(body.inputs)])
            reached.extend(where(dx is not None for dx in found))
            return [*pick(found, reached)]

        # As one call, so that only its own program is cut at that size, and so that vmap can loop over it.
        values = turns, *inputs[1:], *cotangents.values()
        function, captured = trace(backward, [*map(spec_of, values)], stages=True)
        found = dict(zip(reached, Checkpoint(function)(*values, *captured) if reached else (), strict=True))
        return [None, *map(found.get, range(len(body.inputs)))]


def row_spec(x: Value) -> Spec:
    return Spec(x.shape[1:], spec_of(x).dtype)


def scanned(body: Closure, carries: Sequence[Value], xs: Sequence[Value], length: Size, reverse: bool) -> list[Value]:
    """The results of `Scan`, for a body that takes the carries, the rows and what it has captured."""
    function, moving, fixed = _without_fixed_carries(body.function, carries)
    op = Scan(function, len(moving), len(xs), length, reverse)
    return _with_fixed_carries(op(*moving, *xs, *body.captured, *fixed.values()), fixed)


def repeated(body: Closure, starts: Value, carries: Sequence[Value]) -> list[Value]:
    """The results of `While`, for a body that takes the carries and what it has captured."""
    function, moving, fixed = _without_fixed_carries(body.function, carries)
    return _with_fixed_carries(While(function, len(moving))(starts, *moving, *body.captured, *fixed.values()), fixed)


def _without_fixed_carries(body: Function, carries: Sequence[Value]) -> tuple[Function, list[Value], dict[int, Value]]:
    """A carry that the body hands on unchanged, such as a weight, becomes a shared input."""
    fixed = {at: carry for at, carry in enumerate(carries) if body.inputs[at] == body.outputs[at]}
    inputs, outputs = (
        [slot for at, slot in enumerate(side) if at not in fixed] for side in (body.inputs, body.outputs)
    )
    moving = [carry for at, carry in enumerate(carries) if at not in fixed]
    return rewired(body, [*inputs, *pick(body.inputs, fixed)], outputs), moving, fixed


def _with_fixed_carries(results: Sequence[Value], fixed: dict[int, Value]) -> list[Value]:
    merged = list(results)
    for position, carry in fixed.items():
        merged.insert(position, carry.copy())
    return merged
