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
from stridewise.ir.sizes import Substitution, symbols_in
from stridewise.ir.tracing import Closure, trace
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import zeros_like
from stridewise.ops.control.bodies import (
    Body,
    Callee,
    Control,
    OpenAxes,
    Turns,
    active_outputs,
    arrived,
    closed_under,
    opened,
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
_FIRST_ROWS = 16  # The room for the ys of a loop of unknown length starts here, and doubles.


class Loop(Control):
    """Its body takes the carries first, and gives their next values first."""

    body: Function
    carried: int

    @property
    def own_sizes(self) -> frozenset[str]:
        """The symbols for sizes of the carries that change from turn to turn."""
        return frozenset()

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
        rows = _stacked(self.length, specs[self.carried : end])
        for x in inputs[self.carried : end]:
            if x.ndim and differ(x.shape[0], self.length):
                raise ValueError(f"scan: it takes {self.length} steps, but one of xs has shape {x.shape}")
        self.check_specs("its inputs", inputs, [*specs[: self.carried], *rows, *specs[end:]])
        return (*specs[: self.carried], *_stacked(self.length, self.body.output_specs[self.carried :]))

    def run(self, xp: ModuleType, callees: Sequence[Callee], inputs: Sequence[Array]) -> Sequence[Array]:
        carried, end = self.carried, self.carried + self.scanned
        ys = [callees[0].empty(xp, spec) for spec in _stacked(self.length, self.body.output_specs[carried:])]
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
    """(whether to start, *carries, *shared) -> (*the last carries, *ys, the number of turns)

    The body maps (*carries, *shared) to (*the next carries, *a row of each of ys, whether to go on).
    """

    body: Body
    carried: Count
    new_sizes: tuple[str, ...] = ()  # The number of rows, if there are ys.

    @property
    def shared(self) -> int:
        return len(self.body.inputs) - self.carried

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        self._check_carries()
        self.check_specs("its inputs", inputs, [FLAG, *self.body.input_specs])
        self.check_specs("the body's last result", self.body.output_specs[self.carried :][-1:], [FLAG])
        ys = _stacked(0, self.body.output_specs[self.carried : -1])
        ys = opened(ys, tuple([(at, 0, 0) for at in range(len(ys))]), self.new_sizes)
        return (*self.body.input_specs[: self.carried], *ys, Spec((), INT64))

    def run(self, xp: ModuleType, callees: Sequence[Callee], inputs: Sequence[Array]) -> Sequence[Array]:
        carries, shared = inputs[1 : 1 + self.carried], inputs[1 + self.carried :]
        rows, goes_on, total = self.body.output_specs[self.carried : -1], bool(inputs[0]), 0
        chunks = [[callees[0].empty(xp, spec) for spec in _stacked(0, rows)]]
        carries = carries if goes_on else [x.copy() for x in carries]
        while goes_on:
            number = max(total, _FIRST_ROWS) if rows else _ENDLESS
            ys = [callees[0].empty(xp, spec) for spec in _stacked(number, rows)]
            carries, done, goes_on = callees[0].repeat(Turns(carries, (), shared, ys, number, may_stop=True))
            chunks.append([y[:done] for y in ys])
            total += done
        return [*carries, *map(xp.concatenate, zip(*chunks, strict=True)), xp.asarray(total, INT64)]

    def trimmed(self, needed: Sequence[bool]) -> tuple[Self, list[int], list[int]]:
        body, inputs, outputs = self._kept(where([*needed[:-1], True]))
        op = replace(self, body=body, carried=sum(at < self.carried for at in inputs))
        return op, [0, *(position + 1 for position in inputs)], outputs

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, *inputs: Value) -> list[Value | None]:
        """That of a scan with as many steps as this loop took."""
        body = rewired(self.body, self.body.inputs, self.body.outputs[:-1])
        if self.new_sizes:
            scan = Scan(body, self.carried, 0, y[self.carried].shape[0])
            return [None, *scan.grad(wanted[1:], dy[:-1], None, *inputs[1:])]
        turns, cotangents, reached = as_tuple(y)[-1], arrived(as_tuple(dy)[:-1]), list[int]()

        def backward(turns: Value, *values: Value) -> list[Value]:
            given = dict(zip(cotangents, values[len(body.inputs) :], strict=True))
            scan = Scan(body, self.carried, 0, as_sizes(turns, "the number of turns")[0])
            found = scan.grad(wanted[1:], tuple(map(given.get, range(self.carried))), None, *values[: len(body.inputs)])
            reached.extend(where(dx is not None for dx in found))
            return [*pick(found, reached)]

        # As one call, so that only its own program is cut at that size, and so that vmap can loop over it.
        values = turns, *inputs[1:], *cotangents.values()
        function, captured = trace(backward, [*map(spec_of, values)], stages=True)
        found = dict(zip(reached, Checkpoint(function)(*values, *captured) if reached else (), strict=True))
        return [None, *map(found.get, range(len(body.inputs)))]


@register("resizing_loop")
class Resizing(Loop):
    """As `While`, but without the number of turns, and the sizes on `open_axes` are not known before it has run.

    Those of a carry may change from turn to turn. On them, the body's input has a symbol of its own.
    """

    body: Body
    carried: Count
    open_axes: OpenAxes
    new_sizes: tuple[str, ...]

    shared = While.shared

    @property
    def own_sizes(self) -> frozenset[str]:
        sizes = [self.body.input_specs[at].shape[axis] for at, axis, _ in self.open_axes if at < self.carried]
        return frozenset(symbols_in(*sizes))

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        before, after, carried = self.body.input_specs, self.body.output_specs, self.carried
        self.check_specs("its inputs", inputs, [FLAG, *before])
        self.check_specs("the body's last result", after[carried:][-1:], [FLAG])
        ys = _stacked(0, after[carried:-1])
        first, last = (opened([*side[:carried], *ys], self.open_axes, self.new_sizes) for side in (before, after))
        self.check_specs("the next carries", last, first)
        return tuple(first)

    def run(self, xp: ModuleType, callees: Sequence[Callee], inputs: Sequence[Array]) -> Sequence[Array]:
        carried, goes_on, turns = self.carried, inputs[0], []
        carries, shared = [x.copy() for x in inputs[1 : 1 + carried]], inputs[1 + carried :]
        while goes_on:
            *results, goes_on = callees[0]([*carries, *shared])
            carries = results[:carried]
            turns.append(results[carried:])
        if not turns:
            ys = Substitution(dict.fromkeys(self.new_sizes, 0))(self.infer(*map(spec_of, inputs))[carried:])
            return [*carries, *(xp.empty(*spec) for spec in ys)]
        for rows in (columns := [*zip(*turns, strict=True)]):
            if len(shapes := {row.shape for row in rows}) > 1:
                raise ValueError(f"a loop cannot stack results of the shapes {min(shapes)} and {max(shapes)}")
        return [*carries, *map(xp.stack, columns)]

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, *inputs: Value) -> list[Value | None]:
        raise TypeError("a loop has no gradient if the sizes of its carries or rows may change from turn to turn")


def _stacked(length: Size, rows: Sequence[Spec]) -> list[Spec]:
    return [Spec((length, *row.shape), row.dtype) for row in rows]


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
    op = While(function, len(moving), ("turns",) * (len(function.outputs) > len(moving) + 1))
    return _with_fixed_carries(op(starts, *moving, *body.captured, *fixed.values()), fixed)


def resized(body: Closure, starts: Value, carries: Sequence[Value], changing: set[str]) -> list[Value]:
    """The results of `Resizing`. The symbols `changing` stand for sizes of the carries."""
    function, count, hidden = body.function, len(carries), changing | body.function.own_sizes
    specs = [*function.input_specs[:count], *_stacked(0, function.output_specs[count:-1])]
    axes = [(at, axis) for at, x in enumerate(specs) for axis, size in enumerate(x.shape) if hidden & symbols_in(size)]
    open_axes = [(*place, number) for number, place in enumerate(axes)]
    open_axes += [(at, 0, len(axes)) for at in range(count, len(specs))]
    op = Resizing(function, count, tuple(open_axes), ("size",) * (len(axes) + (len(specs) > count)))
    return list(op(starts, *carries, *body.captured))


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
