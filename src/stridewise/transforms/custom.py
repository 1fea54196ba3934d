"""Choosing what a gradient keeps, and how it is computed."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import Dim, shapes_differ
from stridewise.core.dtypes import is_inexact
from stridewise.core.node import Node, Value, current, unwrapped
from stridewise.core.op import Op, as_tuple
from stridewise.core.recorder import STAGING, Call
from stridewise.core.values import as_numeric, spec_of
from stridewise.ir.function import evaluate
from stridewise.ir.tracing import Tracer, extract, unstaged
from stridewise.ops.control.calls import Checkpoint, CustomVjp, Foreign, closure_error
from stridewise.transforms.batching import Batched
from stridewise.transforms.control import Flattened, array_positions
from stridewise.transforms.tape import Tape, Traced
from stridewise.transforms.transformed import Transformed
from stridewise.transforms.trees import flatten


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `f` so that its gradient uses less memory: it keeps only the arguments, and runs `f` again."""
    if not callable(f):
        raise TypeError(f"checkpoint: f must be a function, but is a {type(f).__name__}")
    return Checkpointed(f)


class Checkpointed(Transformed):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if STAGING.get() is None and not _nodes_in((args, kwargs)):
            return self.f(*args, **kwargs)
        call = Flattened("checkpoint", lambda args, kwargs: self.f(*args, **kwargs), (args, kwargs))
        function, captured = call.closure
        return call.structure.build(Checkpoint(function)(*call.arrays, *captured) if function.outputs else ())


def custom_vjp(f: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> "WithCustomVjp":
    """A function that computes what `f` does, and takes its gradient from the rules that are given to its `defvjp`.

    `f` and the rules may be foreign code that takes only plain arrays. The arguments at `nondiff_argnums` get no
    gradient, and the backward rule takes them first.
    """
    if not callable(f):
        raise TypeError(f"custom_vjp: f must be a function, but is a {type(f).__name__}")
    return WithCustomVjp(
        f, sorted({arguments.integer("custom_vjp", "nondiff_argnums", n, least=0) for n in nondiff_argnums})
    )


class WithCustomVjp(Transformed):
    _rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, forward: Callable[..., tuple[Any, Any]], backward: Callable[..., Any]) -> None:
        """`forward(*args)` gives `(result, residuals)`. `backward(residuals, dy)` gives a gradient or None for each."""
        if not (callable(forward) and callable(backward)):
            raise TypeError("defvjp: takes two functions, the forward rule and the backward rule")
        self._rules = forward, backward

    def __reduce__(self) -> Any:
        # By name, as a function is, since its rules usually refer to it.
        return self._name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            bound = inspect.signature(self.f).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError("custom_vjp: the rules take arguments by position, so none can be keyword-only")
            args = bound.args
        recorders = [node.recorder for node in _nodes_in(args)]
        if not recorders:
            return self.f(*args)
        top = max([*recorders, *filter(None, [STAGING.get()])], key=lambda recorder: recorder.level)
        return self._on_tape(top, args) if isinstance(top, Tape) else self._recorded(args)

    def _on_tape(self, tape: Tape, args: tuple[Any, ...]) -> Any:
        leaves, structure = flatten(args)
        leaves = [*map(current, leaves)]
        y, backward = self._linearised(structure.build(map(tape.unwrap, leaves)))
        results, nesting = flatten(y)
        if any(map(tape.owns, results)):
            raise closure_error()
        results = [current(as_numeric("custom_vjp", "a result", result)) for result in results]
        edges = [Node(tape, x.call, x.index, x.spec) if tape.owns(x) else None for x in leaves]
        call = Call(_Rule(backward), edges, (), results)
        return nesting.build(
            Traced(tape, call, index, y) if is_inexact(y.dtype) else y for index, y in enumerate(results)
        )

    def _recorded(self, args: tuple[Any, ...]) -> Any:
        leaves, structure = flatten(args)
        positions = array_positions(leaves)
        statics = [None if position in positions else leaf for position, leaf in enumerate(leaves)]

        def rule(arrays: Sequence[Value], cotangents: Sequence[Value | None]) -> list[Value | None]:
            gradients = self._linearised(structure.build(_filled(statics, positions, arrays)))[1](cotangents)
            return [gradients[position] for position in positions]

        call = _traceable(self.f, args)
        function, captured = call.closure
        return call.structure.build(CustomVjp(function, len(positions), rule)(*call.arrays, *captured))

    def _linearised(self, args: tuple[Any, ...]) -> tuple[Any, Callable[..., list[Value | None]]]:
        """The result, and a function from its leaves' cotangents to a gradient for each of the arguments' leaves."""
        if self._rules is None:
            raise TypeError(f"custom_vjp: {self._name} has no gradient yet; give it one with defvjp(forward, backward)")
        (forward, backward), (nondiff,) = self._rules, self._options

        def paired(*args: Any) -> tuple[Any, Any]:
            if not isinstance(returned := forward(*args), tuple | list) or len(returned) != 2:
                raise TypeError("custom_vjp: the forward rule must return a pair, (result, residuals)")
            return returned[0], returned[1]

        def gradients(args: tuple[Any, ...], residuals: Any, dy: Any) -> list[Any]:
            if residuals is _LOST:
                residuals = paired(*args)[1]
            returned = backward(*[args[position] for position in nondiff], residuals, dy)
            if not isinstance(returned, tuple | list) or len(returned) != len(args) - len(nondiff):
                raise TypeError(
                    f"custom_vjp: the backward rule must return a tuple of {len(args) - len(nondiff)}, "
                    "with a gradient or None for each argument"
                )
            given = iter(returned)
            trees = [None if position in nondiff else next(given) for position in range(len(args))]
            leaves, structure = flatten(args)
            found = structure.leaves_of(trees, "custom_vjp", "gradients")
            return [*map(_checked_gradient, structure.paths("gradients"), found, leaves)]

        y, residuals = _on_any_values(paired, args, _keeping_only_arrays)
        results, nesting = flatten(y)

        def pullback(cotangents: Sequence[Value | None]) -> list[Value | None]:
            pairs = zip(results, cotangents, strict=True)
            dy = nesting.build(np.zeros_like(y) if given is None else given for y, given in pairs)
            found: list[Value | None] = _on_any_values(gradients, (args, residuals, dy))
            return found

        return y, pullback


class _Rule(Op):
    """Stands on a tape for a call that has been made already."""

    name = "custom_vjp"
    is_saved = False

    __hash__, __eq__, __repr__ = object.__hash__, object.__eq__, object.__repr__

    def __init__(self, pullback: Callable[..., list[Value | None]]) -> None:
        self.pullback = pullback

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, *inputs: Value) -> list[Value | None]:
        return self.pullback(as_tuple(dy))


class _Lost:
    """Stands for residuals that hold other objects than arrays. A program cannot keep those, and finds them again."""


_LOST = _Lost()


def _keeping_only_arrays(returned: tuple[Any, Any]) -> tuple[Any, Any]:
    leaves = flatten(returned[1])[0]
    return returned if all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves) else (returned[0], _LOST)


def _checked_gradient(path: str, gradient: Any, argument: Any) -> Value | None:
    if gradient is None or not array_positions([argument]):
        return None
    gradient = current(as_numeric("custom_vjp", path, gradient))
    if shapes_differ(gradient.shape, argument.shape):
        raise ValueError(f"custom_vjp: {path} has shape {gradient.shape}, but its argument has shape {argument.shape}")
    return gradient


def _nodes_in(tree: Any) -> list[Node]:
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, Node)]


def _filled(leaves: Sequence[Any], positions: Sequence[int], values: Sequence[Any]) -> list[Any]:
    given = dict(zip(positions, values, strict=True))
    return [given.get(position, leaf) for position, leaf in enumerate(leaves)]


def _traceable(f: Callable[..., Any], args: tuple[Any, ...]) -> Flattened:
    try:
        return Flattened("custom_vjp", f, args)
    except _REFUSALS:
        foreign = _foreign(f, args, lambda returned: returned)
    return Flattened("custom_vjp", foreign, args)


def _on_any_values(f: Callable[..., Any], args: tuple[Any, ...], kept: Callable[[Any], Any] = lambda x: x) -> Any:
    """`f(*args)`, as one step that calls `f` later if `f` cannot take nodes."""
    if not _nodes_in(args):
        return f(*args)
    try:
        return f(*args)
    except _REFUSALS:
        foreign = _foreign(f, args, kept)
    return foreign(*args)


# How foreign code fails on a node. If it has a fault of its own, that shows when it is tried on arrays.
_REFUSALS = (TypeError, AttributeError, ValueError, NotImplementedError)


def _foreign(f: Callable[..., Any], args: tuple[Any, ...], kept: Callable[[Any], Any]) -> Callable[..., Any]:
    """A stand-in for `f` that records a `Foreign` step. A trial on arrays shows what `f` returns."""
    leaves, structure = flatten(args)
    positions = array_positions(leaves)
    statics = [None if position in positions else leaf for position, leaf in enumerate(leaves)]

    def flat_f(*arrays: Array) -> tuple[list[Array], Any]:
        results, nesting = flatten(kept(f(*structure.build(_filled(statics, positions, arrays)))))
        return [y if y is _LOST else as_numeric("custom_vjp", "a result", y) for y in results], nesting

    with unstaged(), np.errstate(all="ignore"):
        trial, nesting = flat_f(*[_example(leaves[position]).copy() for position in positions])
    computed = [position for position, y in enumerate(trial) if y is not _LOST]
    specs = tuple([spec_of(trial[position]) for position in computed])
    op = Foreign(lambda *arrays: [y for y in flat_f(*arrays)[0] if y is not _LOST], specs)

    def recorded(*args: Any) -> Any:
        given = flatten(args)[0]
        return nesting.build(_filled(trial, computed, op(*[given[position] for position in positions])))

    return recorded


def _example(value: Value) -> Array:
    """An array that `value` may stand for. Under `jit` it follows from the arguments of the call that is traced."""
    value = unwrapped(current(value))
    if not isinstance(value, Node):
        return np.asarray(value) if isinstance(value, np.generic) else value
    if any(isinstance(size, Dim) for size in value.shape):
        raise TypeError(f"custom_vjp: code that takes only plain arrays needs known sizes, but is given {value!r}")
    if isinstance(value, Batched):
        return (
            _example(value.rows)[0, ...]
            if isinstance(value.rows.shape[0], int) and len(value.rows)
            else _made_up(value)
        )
    if not isinstance(value, Tracer):
        return cell.array if (cell := getattr(value, "cell", None)) else _made_up(value)
    tracing: Any = value.recorder
    function, leaves, _ = extract(list(tracing.examples), [value])
    others = [_example(tracing.captured[leaf]) if leaf in tracing.captured else _made_up(leaf) for leaf in leaves]
    (example,) = evaluate(function, [*tracing.examples.values(), *others])
    return tracing.examples.setdefault(value, example)


def _made_up(like: Node) -> Array:
    """Values that most code accepts: positive floats, a positive definite matrix, and indices of zero."""
    shape: Any = like.shape
    if not is_inexact(like.dtype):
        return np.zeros(shape, like.dtype)
    array = np.asarray(np.random.default_rng(0).uniform(0.5, 1, shape))
    if len(shape) > 1 and shape[-1] == shape[-2]:
        array = (array + array.mT) / 2 + shape[-1] * np.eye(shape[-1])
    return array.astype(like.dtype)
