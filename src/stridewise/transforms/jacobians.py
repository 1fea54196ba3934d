"""Whole matrices of derivatives: `vmap` over a basis, in whichever mode needs the smaller one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stridewise.core.dims import total
from stridewise.core.dtypes import is_float
from stridewise.core.node import Node, Value, current
from stridewise.core.op import Op
from stridewise.core.values import as_value, spec_of
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import positions
from stridewise.ops.array.reshape import expand_dims, reshape
from stridewise.ops.backprop import calls_between
from stridewise.ops.control.bodies import Control
from stridewise.ops.general import lifted
from stridewise.transforms.forward import jvp
from stridewise.transforms.gradients import Derivative, linearised
from stridewise.transforms.trees import Structure, flatten
from stridewise.transforms.vmap import vmap


def jacobian(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that gives the derivative of each element of `f`'s result by each of the arguments at `argnums`.

    It has the shape `(*result.shape, *argument.shape)`. With nests, each leaf of the result holds a nest like the
    argument.
    """
    return Jacobian(f, "jacobian", argnums)


def hessian(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Return a function that computes all second derivatives of `f`, as `jacobian` applied twice."""
    return Jacobian(Jacobian(f, "hessian", argnums), "hessian", argnums)


class Jacobian(Derivative):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        op = self._options[0]
        f, trees, numbers = self.of_chosen(args, kwargs)
        watched, returned = list[Node](), list[Any]()

        def watching(*trees: Any) -> Any:
            watched.extend(Node(x.recorder, x.call, x.index, x.spec) for x in flatten(trees)[0])
            returned.extend(flatten(y := f(*trees))[0])
            return y

        y, pullback = linearised(op, watching, trees, numbers, False, (args, kwargs))
        (given, structure), (ys, nesting) = flatten(trees), flatten(y)
        xs = [as_value(op, "an argument", leaf) for leaf in given]
        if others := [value.dtype for value in (*xs, *ys) if not is_float(value.dtype)]:
            raise TypeError(f"{op}: the arguments and the results must be real floats, but one is {others[0]}")
        surplus = total(y.size for y in ys) - total(x.size for x in xs)
        calls = calls_between([current(y) for y in returned if isinstance(y, Node)], watched)
        if isinstance(surplus, int) and surplus >= 0 and not any(_has_own_rule(call.op) for call in calls):
            del pullback, calls, returned[:]
            columns = [_on_basis(lambda dx: jvp(f, trees, dx)[1], structure, xs, at, -1) for at in range(len(xs))]
            blocks: Iterable[Sequence[Value]] = [[column[at] for column in columns] for at in range(len(ys))]
        else:
            blocks = [_on_basis(pullback, nesting, ys, at, 0) for at in range(len(ys))]
        rows = [
            structure.build(
                cast(reshape(block, y.shape + x.shape), spec_of(x).dtype) for block, x in zip(row, xs, strict=True)
            )
            for row, y in zip(blocks, ys, strict=True)
        ]
        return nesting.build(row if self._several else row[0] for row in rows)


def _on_basis(
    linear: Callable[[Any], Any], nesting: Structure, like: Sequence[Value], at: int, axis: int
) -> list[Value]:
    """The leaves of `linear`, stacked along `axis`, for each unit vector in the leaf `at` of a nest."""
    size, shape = like[at].size, like[at].shape
    steps = lifted(positions(size, like[at]), like[at])
    basis = reshape(cast(expand_dims(steps, 1) == steps, spec_of(like[at]).dtype), (size, *shape))

    def on_unit(unit: Value) -> list[Value]:
        return flatten(linear(nesting.build(unit if position == at else None for position in range(len(like)))))[0]

    results: list[Value] = vmap(on_unit, out_axes=axis)(basis)
    return results


def _has_own_rule(op: Op | None) -> bool:
    """A `custom_vjp` defines the reverse mode only. Like all that holds Python code, it cannot be saved."""
    functions = op.functions if isinstance(op, Control) else []
    return not (op and op.is_saved) or any(_has_own_rule(step.op) for f in functions for step in f.steps)
