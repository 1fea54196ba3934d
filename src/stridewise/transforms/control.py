"""Branches and loops on nests of arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import stridewise.compiler.runner  # noqa: F401 - It lets eager loops run compiled.
from stridewise.core import arguments
from stridewise.core.dims import Dim, Size, differ, shapes_differ, total
from stridewise.core.dtypes import INT64, DType, is_inexact, widest
from stridewise.core.messages import quoted, shortened
from stridewise.core.node import Node, Value, current, unwrapped
from stridewise.core.recorder import STAGING
from stridewise.core.spec import Spec
from stridewise.core.values import as_numeric, spec_of
from stridewise.ir.function import Step, evaluate
from stridewise.ir.tracing import Closure, trace
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import converted
from stridewise.ops.control.bodies import inlined, pick, with_shape
from stridewise.ops.control.branches import branched
from stridewise.ops.control.calls import Checkpoint
from stridewise.ops.control.loops import repeated, row_spec, scanned
from stridewise.ops.general import BOOL, common_dtype, is_weak, lifted
from stridewise.transforms.trees import Structure, flatten

MAX_LENGTH = 2**48

# A scan with a checkpoint keeps every carry for its gradient if they take no more than this.
_KEPT_BYTES = 32 << 20


def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands)` if `predicate` holds, and otherwise `if_false(*operands)`. Only that one is computed.

    Where the predicate has no value yet, both are traced, and must give the same nesting, shapes and dtypes.
    """
    _check_functions("cond", if_true=if_true, if_false=if_false)
    flag = _flag("cond", "the predicate", predicate)
    if not isinstance(flag, Node):
        return (if_true if flag else if_false)(*operands)
    first, second = (Flattened("cond", branch, operands) for branch in (if_true, if_false))
    order = _matched("cond", first.structure, second.structure, "the result of if_false", "that of if_true")
    dtypes = []
    for path, a, b in zip(first.structure.paths("result"), first.results, pick(second.results, order), strict=True):
        dtypes.append(common_dtype(a, b))
        clash = any(not is_weak(value) and spec_of(value).dtype != dtypes[-1] for value in (a, b))
        if clash or shapes_differ(_shape(a), _shape(b)):
            raise TypeError(
                f"cond: {shortened(path)} is {_described(a)} from if_true, but {_described(b)} from if_false; "
                "both branches must give the same shapes and dtypes"
            )

    def conformed(branch: Flattened, positions: Sequence[int]) -> Closure:
        def f(*inputs: Value) -> list[Value]:
            outputs = inlined(branch.closure.function, [*inputs, *branch.closure.captured])
            return [cast(outputs[position], dtype) for position, dtype in zip(positions, dtypes, strict=True)]

        return trace(f, [*map(spec_of, first.arrays)], stages=True)

    branches = conformed(first, range(len(order))), conformed(second, order)
    return first.structure.build(branched(flag, *branches, first.arrays))


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """Replace `state` by `body(state)` for as long as `condition(state)` holds, and give the last one.

    Both functions are traced, so the state must keep its nesting, shapes and dtypes.
    """
    _check_functions("while_loop", condition=condition, body=body)
    carry = _Carry("while_loop", "state", state)

    def holds(state: Any) -> Value:
        return _flag("while_loop", "the condition", condition(state))

    try:
        step = carry.traced(lambda state: (body(state), []), [])
        specs = [*map(spec_of, carry.values)]
        test = trace(lambda *values: [holds(carry.structure.build(values))], specs, carry.paths, stages=True)
    except TypeError as error:
        if not _can_run_in_python(error, carry.values):
            raise
    else:

        def turn(*values: Value) -> list[Value]:
            following = inlined(step.function, [*values, *step.captured])
            return [*following, *inlined(test.function, [*following, *test.captured])]

        (starts,) = called(test, carry.values)
        return carry.structure.build(repeated(trace(turn, specs, carry.paths, stages=True), starts, carry.values))
    state = carry.copy()
    while holds(state):
        state = carry.checked(body(state))
    return carry.as_arrays(state)


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any = None, *, length: Any = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row `x` of `xs`, and return the last carry and the stacked `y`s.

    The carry starts as `init`, and must keep its nesting, shapes and dtypes. Without `xs`, `x` is None and `length`
    is the number of steps. With `reverse` the loop starts from the last row, but each `y` stays in the row of its
    `x`.
    """
    _check_functions("scan", f=f)
    reverse, carry = arguments.flag("scan", "reverse", reverse), _Carry("scan", "carry", init)
    leaves, structure = flatten(xs)
    paths = structure.paths("xs")
    arrays = [current(as_numeric("scan", path, leaf)) for path, leaf in zip(paths, leaves, strict=True)]
    length, stacked = _length(length, dict(zip(paths, arrays, strict=True))), structure

    def step(state: Any, *rows: Value) -> tuple[Any, list[Value]]:
        nonlocal stacked
        returned = f(state, structure.build(rows))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError("scan: f must return a pair, (carry, y); give None for y if there is nothing to stack")
        ys, stacked = flatten(returned[1])
        return returned[0], [_value("scan", "y", y).copy() for y in ys]

    try:
        body: Closure | None = carry.traced(step, [*map(row_spec, arrays)], paths)
    except TypeError as error:
        if isinstance(length, Dim) or not length or not _can_run_in_python(error, [*carry.values, *arrays]):
            raise
        body = None
    if body is None:
        state, rows = carry.copy(), {}
        for row in range(length)[:: -1 if reverse else 1]:
            state, rows[row] = step(state, *[x[row].copy() for x in arrays])
            state = carry.checked(state)
        return carry.as_arrays(state), stacked.build(map(np.stack, zip(*pick(rows, range(length)), strict=True)))
    if isinstance(length, Dim) and not any(isinstance(x, Node) for x in (*carry.values, *arrays, *body.captured)):
        raise TypeError(f"scan: the length {length} is unknown, but the loop reads no node of the graph that knows it")
    results = _segmented(body, carry.values, arrays, length, reverse)
    return carry.structure.build(results), stacked.build(results[len(carry.values) :])


def _segmented(body: Closure, carries: list[Value], xs: list[Value], length: Size, reverse: bool) -> list[Value]:
    """A scan's gradient keeps only the carries, as a checkpoint in its body asks. If those are large, it keeps fewer.

    The steps are then grouped, in a scan of scans. About twice the root of their number are in memory at once.
    """
    function, captured = body
    if not any(isinstance(step.op, Checkpoint) for step in function.steps):
        return scanned(body, carries, xs, length, reverse)

    def unchecked(step: Step, operands: list[Value]) -> Value:
        return tuple(inlined(step.op.body, operands)) if isinstance(step.op, Checkpoint) else step.op(*operands)

    function, more = trace(lambda *inputs: evaluate(function, inputs, unchecked), function.input_specs, stages=True)
    body, size = Closure(function, [*captured, *more]), length * total(x.size * x.dtype.itemsize for x in carries)
    if isinstance(length, Dim) or (isinstance(size, int) and size <= _KEPT_BYTES):
        return scanned(body, carries, xs, length, reverse)
    inner, count = math.isqrt(length), len(carries)
    outer, rest = divmod(length, inner)

    def group(*values: Value) -> list[Value]:
        return scanned(body, values[:count], values[count:], inner, reverse)

    first = rest if reverse else 0  # The steps that are left over come last.
    grouped = [x[first : first + outer * inner].reshape(outer, inner, *x.shape[1:]) for x in xs]
    groups = trace(group, [*map(spec_of, carries), *map(row_spec, grouped)], stages=True)
    results = scanned(groups, carries, grouped, outer, reverse)
    carries, ys = results[:count], [y.reshape(outer * inner, *y.shape[2:]) for y in results[count:]]
    if not rest:
        return [*carries, *ys]
    results = scanned(body, carries, [x[:rest] if reverse else x[-rest:] for x in xs], rest, reverse)
    parts = zip(results[count:], ys, strict=True) if reverse else zip(ys, results[count:], strict=True)
    return [*results[:count], *map(np.concatenate, parts)]


def _can_run_in_python(error: TypeError, values: Sequence[Value]) -> bool:
    """Whether a body that failed to trace may only have needed values, which the loop's own inputs have."""
    has_values = STAGING.get() is None and not any(isinstance(unwrapped(value), Node) for value in values)
    return has_values and not isinstance(error, _Mismatch)


class _Mismatch(TypeError):
    """Two things that must have the same nesting, shapes and dtypes do not."""


def array_positions(leaves: Sequence[Any]) -> list[int]:
    return [position for position, leaf in enumerate(leaves) if isinstance(leaf, Node) or hasattr(leaf, "__dlpack__")]


class Flattened:
    """A call of `f`, traced as a function of the arrays among its arguments. The others reach it as they are."""

    def __init__(self, op: str, f: Callable[..., Any], args: Sequence[Any]) -> None:
        leaves, structure = flatten(tuple(args))
        positions = array_positions(leaves)
        self.arrays = [current(as_numeric(op, "an argument", leaves[position])) for position in positions]

        def flat_f(*values: Value) -> list[Value]:
            given = dict(zip(positions, values, strict=True))
            returned = f(*structure.build(given.get(at, leaf) for at, leaf in enumerate(leaves)))
            self.results, self.structure = flatten(returned)
            return [_value(op, "a result", result) for result in self.results]

        self.closure = trace(flat_f, [*map(spec_of, self.arrays)], stages=True)


def called(closure: Closure, inputs: Sequence[Value]) -> list[Value]:
    """The closure's steps, called in the present context. Its arrays join the nodes, whose sizes it may hold."""
    values = [*inputs, *closure.captured]
    like = next((value for value in values if isinstance(unwrapped(value), Node)), None)
    return evaluate(closure.function, [value if like is None else lifted(value, like) for value in values])


class _Carry:
    """What a loop hands from step to step. A Python number in it takes the float type of what it meets."""

    def __init__(self, op: str, name: str, init: Any) -> None:
        self.op, self.name = op, name
        self._given, self.structure = flatten(init)
        self.paths = self.structure.paths(name)
        self._numbers = [position for position, leaf in enumerate(self._given) if type(leaf) in (int, float, complex)]
        self._like = next((leaf for leaf in self._given if isinstance(leaf, Node)), None)
        self.values = [_value(op, path, leaf, self._like) for path, leaf in zip(self.paths, self._given, strict=True)]

    def traced(
        self, step: Callable[..., tuple[Any, list[Value]]], rows: list[Spec], names: Sequence[str] = ()
    ) -> Closure:
        """`step(carry, *rows)`, which gives the next carry and other results. This settles the numbers' types."""
        body = self._traced(step, rows, names)
        outputs = body.function.output_specs
        floats = [at for at in self._numbers if is_inexact(outputs[at].dtype)]
        dtypes = {at: outputs[at].dtype for at in floats}
        if floats and any(_is_narrow(spec.dtype) for spec in body.function.specs):
            # The narrowest float gives way to any other, as a Python number does.
            met = {spec.dtype for spec in body.function.specs}
            self._retype({at: np.dtype("F" if type(self._given[at]) is complex else "e") for at in floats})
            with np.errstate(over="ignore"):
                outputs = self._traced(step, rows, names).function.output_specs
            dtypes |= {at: outputs[at].dtype for at in floats if outputs[at].dtype in met}
        self._retype(dtypes)
        if [*map(spec_of, self.values)] != [*body.function.input_specs[: len(self.values)]]:
            body = self._traced(step, rows, names)
        for position, after in enumerate(body.function.output_specs[: len(self.values)]):
            self._check(position, after, after.dtype == spec_of(self.values[position]).dtype)
        return body

    def copy(self) -> Any:
        """The first state, for a loop in Python."""
        pairs = zip(self._given, self.values, strict=True)
        return self.structure.build(leaf if is_weak(leaf) else value.copy() for leaf, value in pairs)

    def checked(self, state: Any) -> Any:
        """A later state of a loop in Python."""
        leaves = self._leaves(state)
        for position, (leaf, given) in enumerate(zip(leaves, self._given, strict=True)):
            after = spec_of(_value(self.op, self.paths[position], leaf))
            is_open = is_weak(leaf) or is_weak(given)
            self._check(position, after, is_open or after.dtype == spec_of(self.values[position]).dtype)
        return self.structure.build(leaves)

    def as_arrays(self, state: Any) -> Any:
        return self.structure.build(_value(self.op, self.name, leaf).copy() for leaf in self._leaves(state))

    def _leaves(self, state: Any) -> tuple[Any, ...]:
        leaves, nesting = flatten(state)
        return pick(leaves, _matched(self.op, self.structure, nesting, f"the next {self.name}", "the first"))

    def _check(self, position: int, after: Spec, has_dtype: bool) -> None:
        if not has_dtype or shapes_differ(after.shape, self.values[position].shape):
            raise _Mismatch(
                f"{self.op}: {shortened(self.paths[position])} starts as {_described(self.values[position])}, but a "
                f"step makes it {after.dtype} {after.shape}; it must keep its shape and dtype, so convert its first "
                "value or the step's result"
            )

    def _retype(self, dtypes: dict[int, Any]) -> None:
        for position, dtype in dtypes.items():
            with np.errstate(over="ignore"):
                self.values[position] = np.asarray(self._given[position], dtype)

    def _traced(self, step: Callable[..., tuple[Any, list[Value]]], rows: list[Spec], names: Sequence[str]) -> Closure:
        specs = [*map(spec_of, self.values)]

        def flat_step(*values: Value) -> list[Value]:
            state, others = step(self.structure.build(values), *values[len(specs) :])
            following = self._leaves(state)
            return [*(self._next(at, value, specs[at]) for at, value in enumerate(following)), *others]

        return trace(flat_step, [*specs, *rows], [*self.paths, *names], stages=True)

    def _next(self, position: int, value: Any, spec: Spec) -> Value:
        if is_weak(value) and common_dtype(spec, value) == spec.dtype:
            return converted(self.op, value, spec.dtype, _staged_zero())
        value = _value(self.op, self.paths[position], value)
        value = (
            value if shapes_differ(value.shape, spec.shape) else with_shape(lifted(value, _staged_zero()), spec.shape)
        )
        # A counter that began as a Python number must not widen the arrays that it scales.
        is_widened = _is_narrow(spec.dtype) and value.dtype == widest(spec.dtype)
        return cast(value, spec.dtype) if is_widened and self._numbers and position not in self._numbers else value


def _is_narrow(dtype: DType) -> bool:
    return is_inexact(dtype) and dtype != widest(dtype)


def _check_functions(op: str, **functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{op}: {name} must be a function, but is a {type(function).__name__}")


def _value(op: str, name: str, leaf: Any, like: Value = None) -> Value:
    if not isinstance(leaf, Dim):
        return current(as_numeric(op, name, leaf))
    if like is None and STAGING.get() is None:
        raise TypeError(f"{op}: {name} is the unknown size {leaf}; make a node of it with np.full((), size, like=node)")
    return converted(op, leaf, INT64, _staged_zero() if like is None else like)


def _staged_zero() -> Value:
    """A node of the body that is being traced, which an unknown size can join."""
    staging: Any = STAGING.get()
    return staging.lift(np.zeros(()), None)


def _flag(op: str, name: str, value: Any) -> Value:
    """A truth value with no axes. It is a node only if it has no value yet."""
    value = _value(op, name, value)
    if any(size != 1 for size in value.shape):
        raise ValueError(
            f"{op}: {name} must be one truth value, but has shape {value.shape}; "
            "reduce it with any() or all(), or choose each element with np.where"
        )
    value = unwrapped(value)
    value = value.reshape(()) if value.shape else value
    return value if value.dtype == BOOL else value != 0


def _length(given: Any, xs: dict[str, Value]) -> Size:
    if scalars := [path for path, x in xs.items() if not x.ndim]:
        raise ValueError(f"scan: {shortened(scalars[0])} has no axes, so it has no rows; close over it instead")
    lengths = {path: x.shape[0] for path, x in xs.items()}
    if given is not None:
        is_unknown = isinstance(given, Dim)
        lengths["length"] = (
            given if is_unknown else arguments.integer("scan", "length", given, least=0, most=MAX_LENGTH)
        )
    if not lengths:
        raise ValueError("scan: xs holds no array, so length must give the number of steps")
    length = min(lengths.values(), key=lambda size: isinstance(size, Dim))
    if any(differ(length, other) for other in lengths.values()):
        raise ValueError(f"scan: the numbers of steps disagree: {quoted(lengths)}")
    return length


def _matched(op: str, structure: Structure, found: Structure, name: str, other: str) -> list[int]:
    """Where `found` has each leaf of `structure`. A list may stand for a tuple, and keys may be in another order."""
    wanted, paths = structure.paths(""), found.paths("")
    if set(wanted) != set(paths):
        path, side = min((path, other if path in wanted else name) for path in {*wanted} ^ {*paths})
        place = f"at {shortened(path)}" if path else "that is not nested"
        raise _Mismatch(f"{op}: {name} must be nested as {other} is, but only {side} has an array {place}")
    positions = {path: position for position, path in enumerate(paths)}
    return [positions[path] for path in wanted]


def _shape(value: Any) -> Any:
    return getattr(value, "shape", ())


def _described(value: Any) -> str:
    return f"the number {value}" if is_weak(value) else f"{value.dtype} {value.shape}"
