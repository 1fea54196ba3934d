"""Gradients of functions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise.compiler.ownership import overlaps_another, owned
from stridewise.core import arguments
from stridewise.core.backend import common_device, devices_of
from stridewise.core.dims import shapes_differ
from stridewise.core.dtypes import is_complex, is_differentiable, is_float, native_order
from stridewise.core.messages import quoted, shortened
from stridewise.core.node import Node, Value, current, detached, unwrapped
from stridewise.core.values import as_numeric, as_value
from stridewise.ops.backprop import backpropagate
from stridewise.ops.general import lifted
from stridewise.transforms.tape import Tape, like_argument
from stridewise.transforms.transformed import Transformed
from stridewise.transforms.trees import flatten, map_leaves


def vjp(f: Callable[..., Any], *arrays: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Run `f` once, giving `(y, pullback)`, where `pullback(dy)` is a tuple of one gradient per argument.

    Arguments and results may be nested in dicts, lists and tuples, and `dy` is nested as `y` is. With
    `has_aux`, `f` returns `(y, aux)` and this returns `(y, pullback, aux)`; no gradient flows through `aux`.
    The pullback may be called many times. It borrows the arguments and `y`, which must not change before then.
    """
    return linearised("vjp", f, arrays, range(len(arrays)), has_aux, arrays)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives `f`'s scalar result and its gradient for the arguments at `argnums`.

    With `has_aux`, `f` returns `(y, aux)` and the new function `((y, aux), gradient)`.
    """
    return Gradient(f, "value_and_grad", argnums, has_aux)


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False) -> Callable[..., Any]:
    """Return a function that computes the gradient of `f`, whose result must be a scalar.

    `argnums` is the position of the argument to differentiate for, or a tuple of positions. An argument may be an
    array, or dicts, lists and tuples of arrays. With `has_aux`, `f` returns `(y, aux)` and the new function returns
    `(gradient, aux)`.
    """
    return Gradient(f, "grad", argnums, has_aux)


class Derivative(Transformed):
    """A derivative of `f` by the arguments at `argnums`."""

    def __init__(self, f: Callable[..., Any], op: str, argnums: int | Sequence[int], *options: Any) -> None:
        if not callable(f):
            raise TypeError(
                f"{op}: f must be a function, but is a {type(f).__name__}; for a graph, use Graph.gradients"
            )
        super().__init__(f, op, argnums, *options)
        self._several = arguments.is_sequence(argnums)
        given: Any = argnums if self._several else [argnums]
        self._numbers = [arguments.integer(op, "argnums", number, least=-arguments.MAX_ARGUMENT) for number in given]

    def of_chosen(self, args: Sequence[Any], kwargs: Any) -> tuple[Callable[..., Any], tuple[Any, ...], list[int]]:
        """`f` as a function of those arguments alone, their values in this call, and their positions."""
        op, argnums, *_ = self._options
        if not all(-len(args) <= number < len(args) for number in self._numbers):
            raise ValueError(f"{op}: argnums is {argnums}, but the call has {len(args)} positional arguments")
        positions = [number % len(args) for number in self._numbers]
        if len(set(positions)) < len(positions):
            raise ValueError(f"{op}: argnums {argnums} names an argument twice")

        def f(*chosen: Any) -> Any:
            replaced = dict(zip(positions, chosen, strict=True))
            return self.f(*(replaced.get(position, value) for position, value in enumerate(args)), **kwargs)

        return f, tuple(args[position] for position in positions), positions


class Gradient(Derivative):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        op, _, has_aux = self._options
        y, pullback, *aux = linearised(op, *self.of_chosen(args, kwargs), has_aux, (args, kwargs))
        _check_scalar(op, y)
        gradients = pullback(np.ones_like(y))
        gradient = gradients if self._several else gradients[0]
        if op == "grad":
            return (gradient, *aux) if has_aux else gradient
        return (y, *aux) if has_aux else y, gradient


def differentiable_leaves(op: str, leaves: Sequence[Any], paths: Callable[[], list[str]]) -> list[Value]:
    values = [as_numeric(op, "an argument", leaf) for leaf in leaves]
    for number, value in enumerate(values):
        if not is_differentiable(value.dtype):
            raise TypeError(
                f"{op}: {shortened(paths()[number])} has dtype {value.dtype}, and only floats have gradients; "
                "convert it with astype(float), or close over it instead of passing it"
            )
    return values


def linearised(
    op: str, f: Callable[..., Any], trees: tuple[Any, ...], positions: Sequence[int], has_aux: bool, passed: Any
) -> Any:
    """`trees` are the arguments at `positions`, and `passed` holds all of the call's."""
    given, structure = flatten(trees)
    pairs = zip(positions, structure.children, strict=True)
    primals = differentiable_leaves(
        op, given, lambda: [path for n, tree in pairs for path in tree.paths(f"argument {n}")]
    )
    with Tape() as tape:
        leaves = [*map(like_argument, map(tape.watch, primals), given)]
        returned = f(*structure.build(leaves))
    for leaf, value in zip(leaves, given, strict=True):
        if leaf.alias and leaf.alias.memory.writes and overlaps_another(value, flatten(passed)[0]):
            raise TypeError(
                f"{op}: the function changes in place an argument that shares memory with another; "
                "write a = a + b instead of a += b, or pass a copy"
            )
    if has_aux:
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(f"{op}: with has_aux=True the function must return a pair, (result, aux)")
        returned, aux = returned
    results, result_structure = flatten(returned)
    if not results:
        raise TypeError(f"{op}: the function returned {quoted(returned)}, which holds no array")
    results = [current(as_numeric(op, "the function's result", result)) for result in results]

    def pullback(dy: Any) -> tuple[Any, ...]:
        seeds = []
        for number, (y, cotangent) in enumerate(zip(results, result_structure.leaves_of(dy, op, "dy"), strict=True)):
            if cotangent is None or not is_differentiable(y.dtype):
                continue
            cotangent = current((as_numeric if is_complex(y.dtype) else as_value)(op, "dy", cotangent))
            if cotangent.shape != y.shape and shapes_differ(cotangent.shape, y.shape):
                path = result_structure.paths("dy")[number]
                raise ValueError(f"{op}: {path} has shape {cotangent.shape}, but must have its result's, {y.shape}")
            if type(cotangent) is not type(array := unwrapped(y)):
                common_device(op, devices_of(value for value in (cotangent, array) if not isinstance(value, Node)))
            if tape.owns(y):
                seeds.append((y, lifted(cotangent, y)))
        found = backpropagate(seeds, leaves)
        gradients = [zero_like(x) if dx is None else dx for x, dx in zip(primals, found, strict=True)]
        return structure.build(owned(gradients, borrowed=[cotangent for _, cotangent in seeds]))

    def released(value: Any) -> Any:
        value = current(value)
        return detached(value.primal) if tape.owns(value) else value

    y = result_structure.build(map(released, results))
    return (y, pullback, map_leaves(released, aux)) if has_aux else (y, pullback)


def zero_like(like: Value) -> Value:
    if isinstance(like, Node):
        return np.zeros_like(like)
    return np.zeros_like(like, dtype=native_order(like.dtype), order="C")


def _check_scalar(op: str, y: Any) -> None:
    if isinstance(y, tuple | list | dict):
        raise TypeError(
            f"{op}: the function must return one scalar, but returned a {type(y).__name__}; "
            "to return more beside it, pass has_aux=True"
        )
    if y.shape != ():
        raise ValueError(
            f"{op}: the function must return a scalar, but its result has shape {y.shape}; sum it, or use vjp"
        )
    if not is_float(y.dtype):
        raise TypeError(f"{op}: the function must return a real float, but its result has dtype {y.dtype}")
