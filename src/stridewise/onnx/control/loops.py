"""`Loop`, `Scan` and `SequenceMap`. Each becomes the plainest loop that can hold it."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from stridewise.core.dims import Dim, Size, differ, maximum, symbol
from stridewise.core.dtypes import INT64
from stridewise.core.node import Node, Value
from stridewise.core.spec import Spec
from stridewise.core.values import spec_of
from stridewise.ir.sizes import symbols_in
from stridewise.ir.tracing import Closure, trace
from stridewise.onnx.containers import Rows, filled, is_container, is_sequence, mapped, named_tensors, tensors_in
from stridewise.onnx.control.forms import Diverging, as_rows, chained, conformed, form_of, joined
from stridewise.onnx.model import Body, OnnxNode, copies, reads
from stridewise.onnx.operators.registry import Ints, construct, single
from stridewise.onnx.translation import Translator
from stridewise.ops.array.pad import pad
from stridewise.ops.array.reshape import moveaxis, reshape
from stridewise.ops.array.slicing import flip, slice_axis
from stridewise.ops.control.bodies import inlined, with_shape
from stridewise.ops.control.loops import repeated, resized, row_spec, scanned
from stridewise.ops.general import as_sizes, parse_axis
from stridewise.transforms.control import MAX_LENGTH

_COUNTER = Spec((), INT64)


@dataclass
class _Carry:
    """One of a `Loop`'s carried values. It starts as the cheapest kind that its steps suggest."""

    source: str  # The names of its first value,
    before: str  # of its value at the start of a turn,
    after: str  # and at the end.
    first: Any
    form: Any
    kind: Literal["fixed", "appended", "moving"]

    def specs(self) -> list[Spec]:
        """Those of its tensors in the body. A size that changes has a symbol of its own."""
        return [
            Spec(tuple([symbol(f"~{name}[{axis}]") if n is None else n for axis, n in enumerate(shape)]), dtype)
            for name, (shape, dtype) in named_tensors(self.before, self.form)
        ]

    def admit(self, after: Any) -> bool:
        """Change so as to hold a next value of this form, and say whether it did already."""
        if self.kind != "moving":
            is_row = type(after) is list and len(after) == 1 and None not in after[0].shape
            holds = is_row if self.kind == "appended" else after == self.form
            self.kind = self.kind if holds else "moving"
            return holds
        before = self.form
        try:
            self.form = joined(before, after)
        except Diverging as difference:
            # Exporters mix scalars with vectors of one element.
            if is_container(before) or any(size != 1 for size in (*before.shape, *after.shape)):
                raise ValueError(f"its carried value {self.before!r} has {difference}") from None
            if spec_of(self.first) != self.declared:
                raise ValueError(f"its carried value {self.before!r} keeps changing its rank") from None
            self.first, self.form = reshape(self.first, after.shape), after
        return bool(self.form == before)

    def __post_init__(self) -> None:
        self.declared = self.form


@construct("Loop", "flat", "flat", "data")
def _loop(t: Translator, step: OnnxNode, *, body: Body) -> list[Any]:
    limit, starts, *sources = (*step.inputs, "", "")[: max(len(step.inputs), 2)]
    if len(body.inputs) != len(sources) + 2 or len(body.outputs) <= len(sources):
        raise ValueError(f"its body must take {len(sources) + 2} inputs, and give at least {len(sources) + 1} outputs")
    (_, _, *befores), (_, *afters) = body.inputs, body.outputs
    carries = [_carry(t, body, *names) for names in zip(sources, befores, afters, strict=False)]
    while True:
        moving = [carry for carry in carries if carry.kind == "moving"]
        specs = [_COUNTER, *(spec for carry in moving for spec in carry.specs())]
        (function, captured), results = _turn(t, step, body, carries, specs)
        changing = {name for name in symbols_in(*(n for spec in specs for n in spec.shape)) if not t.knows({name})}
        _, *forms = form_of(results, function.output_specs, changing | function.own_sizes)
        if all(map(_Carry.admit, carries, forms)):
            break
    if any(map(is_container, ys := forms[len(carries) :])):
        raise ValueError("it can stack only tensors")
    is_resizing = bool(changing) or any(None in y.shape for y in ys)
    count = None if is_resizing else _count(t, limit, starts, results[0])
    most = reshape(t.node(limit), ()) if limit and count is None else None

    def goes_on(flag: Value, done: Value) -> Value:
        flag = reshape(flag, ())
        return flag if most is None else flag & (done < most)

    def turn(done: Value, *state: Value) -> list[Value]:
        flag, *values = filled(results, inlined(function, [done, *state, *captured]))
        pairs = [*zip(carries, values, strict=False)]
        following = [conformed(value, carry.form, done) for carry, value in pairs if carry.kind == "moving"]
        rows = [*(value[0] for carry, value in pairs if carry.kind == "appended"), *values[len(carries) :]]
        return [(done := done + 1), *tensors_in(following), *rows, *([goes_on(flag, done)] if count is None else [])]

    closure, zero = trace(turn, specs, stages=True), t.graph.lift(np.zeros((), INT64))
    first = [zero, *tensors_in([conformed(carry.first, carry.form, zero) for carry in moving])]
    if count is not None:
        tensors = scanned(closure, first, [], count, False)
    else:
        flag = goes_on(t.node(starts) if starts else t.graph.lift(np.array(True)), zero)
        tensors = resized(closure, flag, first, changing) if is_resizing else repeated(closure, flag, first)[:-1]
    last, stacked = iter(tensors[1 : len(first)]), iter(tensors[len(first) :])

    def result(carry: _Carry) -> Any:
        if carry.kind != "appended":
            return t.item(carry.source) if carry.kind == "fixed" else filled(carry.form, last)
        added = Rows(rows := next(stacked), [None] * (rows.ndim - 1))
        return chained([as_rows(carry.first), added]) if tensors_in(carry.first) else added

    return [*map(result, carries), *stacked]


def _carry(t: Translator, body: Body, source: str, before: str, after: str) -> _Carry:
    first = t.recorded(t.item(source))
    form = mapped(spec_of, first)
    makers = {name: step for step in body.steps for name in step.outputs}
    readers = Counter([*body.outputs, *(name for step in body.steps for name in reads(step))])
    name, added, is_private = after, 0, readers[after] == 1
    while (step := makers.get(name)) and (kept := _kept_input(t, body, step)):
        name, added, is_private = kept, added + (step.operator == "SequenceInsert"), is_private and readers[kept] == 1
    if name == before and not added:
        return _Carry(source, before, after, first, form, "fixed")
    is_appended = name == before and is_private and is_sequence(first)
    return _Carry(source, before, after, first, form, "appended" if is_appended else "moving")


def _kept_input(t: Translator, body: Body, step: OnnxNode) -> str | None:
    """The input whose elements are the step's result, or the sequence that it appends to."""
    if step.operator == "Add" and len(step.inputs) == 2:  # Paddle's exporter copies a value by adding 0 to it.
        term = body.arrays.get(name := step.inputs[1], t.known.get(name))
        is_zero = isinstance(term, np.ndarray) and term.size == 1 and term == 0 and name not in t.live
        return step.inputs[0] if is_zero and not t.roles.trains(name, term) else None
    is_append = step.operator == "SequenceInsert" and not any(step.inputs[2:])
    return step.inputs[0] if is_append or step.operator in ("Identity", "Reshape", "Squeeze", "Unsqueeze") else None


def _turn(
    t: Translator, step: OnnxNode, body: Body, carries: Sequence[_Carry], specs: Sequence[Spec]
) -> tuple[Closure, list[Any]]:
    """The body as a function of the counter and the moving carries, and the nest of its results."""
    results: list[Any] = []
    (index, index_rank), (flag, flag_rank), *_ = body.inputs.items()
    fixed = [carry for carry in carries if carry.kind == "fixed"]
    aliases = copies(step, [carry.source for carry in fixed], [carry.before for carry in fixed])

    def turn(done: Value, *state: Value) -> list[Value]:
        inner, given = t.nested(counter=done, inputs=specs), iter(state)
        inner.bind([index, flag], [reshape(done, (1,) * (index_rank == 1)), np.ones((1,) * (flag_rank == 1), bool)])
        for carry in carries:
            if carry.kind != "fixed":
                inner.bind([carry.before], [filled(carry.form, given) if carry.kind == "moving" else []])
        inner.translate(body._replace(steps=[*aliases, *body.steps]))
        results.extend(map(inner.item, body.outputs))
        return tensors_in(inner.recorded(results))

    return trace(turn, specs, stages=True), results


def _count(t: Translator, limit: str, starts: str, goes_on: Any) -> Size | None:
    """The number of turns, if it follows from the sizes."""
    if not (limit and isinstance(goes_on, np.ndarray) and goes_on.all()):
        return None
    values = t.item(limit), t.item(starts) if starts else np.array(True)
    if any(isinstance(value, Node) for value in values):
        return None
    most, flag = (single(value.tolist()) for value in values)
    count: Size = maximum(most, 0) * flag
    return count if isinstance(count, Dim) or count <= MAX_LENGTH else None


@construct("Scan")
def _scan(
    t: Translator,
    step: OnnxNode,
    *,
    body: Body,
    num_scan_inputs: int,
    directions: Ints = (),
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Value]:
    is_batched = step.opset < 9
    values = [*map(t.node, step.inputs[is_batched:])]
    count = len(values) - num_scan_inputs
    if not 0 <= count < len(values) or len(body.inputs) != len(values) or len(body.outputs) < count:
        raise ValueError(f"its body and its {len(values)} inputs do not fit num_scan_inputs={num_scan_inputs}")
    scanned_inputs, stacked = num_scan_inputs, len(body.outputs) - count
    backwards = directions or scan_input_directions or [0] * scanned_inputs
    reverse = all(backwards)

    def run(carries: Sequence[Value], xs: Sequence[Value]) -> list[Value]:
        def turn(done: Value, *inputs: Value) -> list[Value]:
            inner = t.nested(counter=done)
            inner.bind(body.inputs, inputs)
            inner.translate(body)
            outputs = [*map(inner.node, body.outputs)]
            return [done + 1, *map(with_shape, outputs, [x.shape for x in carries]), *outputs[count:]]

        xs = [flip(x, 0) if bool(flag) != reverse else x for x, flag in zip(xs, backwards, strict=True)]
        if any(differ(x.shape[0], xs[0].shape[0]) for x in xs):
            raise ValueError(f"its inputs have different lengths: {[x.shape[0] for x in xs]}")
        closure = trace(turn, [_COUNTER, *map(spec_of, carries), *map(row_spec, xs)], stages=True)
        _, *results = scanned(closure, [t.graph.lift(np.zeros((), INT64)), *carries], xs, xs[0].shape[0], reverse)
        pairs = zip(results[count:], scan_output_directions or [0] * stacked, strict=True)
        return [*results[:count], *(flip(y, 0) if bool(flag) != reverse else y for y, flag in pairs)]

    if is_batched:
        return _for_each_sample(run, values, count, [t.node(step.inputs[0])] if step.inputs[0] else [])
    pairs = zip(values[count:], scan_input_axes or [0] * scanned_inputs, strict=True)
    results = run(values[:count], [moveaxis(x, parse_axis("Scan", axis, x.ndim), 0) for x, axis in pairs])
    pairs = zip(results[count:], scan_output_axes or [0] * stacked, strict=True)
    return [*results[:count], *(moveaxis(y, 0, parse_axis("Scan", axis, y.ndim)) for y, axis in pairs)]


def _for_each_sample(run: Any, values: Sequence[Value], count: int, lengths: Sequence[Value]) -> list[Value]:
    """Opset 8's `Scan`, whose inputs have a batch axis, and whose samples may end early."""

    def sample(*rows: Value) -> list[Value]:
        xs, longest = rows[count : len(values)], rows[count].shape[0]
        (length,) = as_sizes(rows[-1], "a sample's length") if lengths else (longest,)
        results = run(rows[:count], [slice_axis(x, 0, 0, length) for x in xs])
        ys = [pad(y, [(0, longest - length), *[(0, 0)] * (y.ndim - 1)]) if lengths else y for y in results[count:]]
        return [*results[:count], *ys]

    batches = [*values, *lengths]
    return scanned(trace(sample, [*map(row_spec, batches)], stages=True), [], batches, batches[0].shape[0], False)


@construct("SequenceMap")
def _sequence_map(t: Translator, step: OnnxNode, *, body: Body) -> None:
    """A `Loop` that appends to a sequence for each output."""
    fresh = functools.partial(t.roles.new_name, step.name)

    def node(operator: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any) -> OnnxNode:
        return OnnxNode(operator, step.opset, step.name, tuple(inputs), tuple(outputs), attributes)

    length, empty, index, flag = fresh(), fresh(), fresh(), fresh()
    befores, afters = ([fresh() for _ in body.outputs] for _ in range(2))
    steps = [
        node("SequenceAt", [source, index], [name])
        if is_sequence(t.item(source))
        else node("Identity", [source], [name])
        for source, name in zip(step.inputs, body.inputs, strict=True)
    ]
    steps += body.steps
    steps += [node("SequenceInsert", [a, y], [b]) for a, y, b in zip(befores, body.outputs, afters, strict=True)]
    turn = body._replace(inputs=dict.fromkeys([index, flag, *befores]), steps=steps, outputs=(flag, *afters))
    loop = node("Loop", [length, "", *[empty] * len(befores)], step.outputs, body=turn)
    t.pending.extendleft([loop, node("SequenceEmpty", [], [empty]), node("SequenceLength", step.inputs[:1], [length])])
