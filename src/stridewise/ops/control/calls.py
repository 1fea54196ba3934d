"""Calls that stay whole: to be computed again for a gradient, to have their own gradient, or to run foreign code."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Self

from stridewise.core.backend import Array
from stridewise.core.node import Value
from stridewise.core.op import Op, as_tuple, register
from stridewise.core.spec import Spec
from stridewise.ops.control.bodies import Body, Callee, Control, arrived, pick, pullback, reads, rewired, where


@register("checkpoint")
class Checkpoint(Control):
    """(*inputs) -> what `body` gives. Its gradient keeps only the inputs, and computes the body again."""

    body: Body

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        self.check_specs("its inputs", inputs, self.body.input_specs)
        return self.settled(self.body)

    def run(self, xp: ModuleType, callees: Sequence[Callee], inputs: Sequence[Array]) -> Sequence[Array]:
        return callees[0](inputs)

    def trimmed(self, needed: Sequence[bool]) -> tuple[Self, list[int], list[int]]:
        outputs = pick(self.body.outputs, where(needed))
        inputs = where(reads(self.body, outputs))
        return self.with_functions(lambda f: rewired(f, pick(f.inputs, inputs), outputs)), inputs, where(needed)

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, *inputs: Value) -> list[Value | None]:
        """A checkpoint too, or the optimiser would merge the repeated steps with the first ones."""
        cotangents = arrived(dy)
        (function, captured), reached = pullback(self.body, where(wanted), list(cotangents))
        results = Checkpoint(function)(*inputs, *cotangents.values(), *captured) if reached else ()
        return [*map(dict(zip(reached, results, strict=True)).get, range(len(inputs)))]


@register("custom_vjp")
class CustomVjp(Control):
    """(*arguments, *captured) -> what `body` gives. `rule(arguments, cotangents)` gives the arguments' gradients."""

    body: Body
    arguments: int
    rule: Callable[[Sequence[Value], Sequence[Value | None]], Sequence[Value | None]]

    is_saved = False

    infer = Checkpoint.infer
    run = Checkpoint.run

    def trimmed(self, needed: Sequence[bool]) -> tuple[Self, list[int], list[int]]:
        return self, [*range(len(self.body.inputs))], [*range(len(needed))]  # The rule counts on them all.

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, *inputs: Value) -> list[Value | None]:
        if any(wanted[self.arguments :]):
            raise closure_error()
        return [*self.rule(inputs[: self.arguments], as_tuple(dy)), *[None] * (len(inputs) - self.arguments)]


@register("foreign")
class Foreign(Op):
    """(*inputs) -> what `function`, which takes only plain arrays, returns for them"""

    function: Callable[..., Sequence[Array]]
    results: tuple[Spec, ...]

    is_saved = False
    takes_complex = True

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return self.results

    def compute(self, xp: ModuleType, *inputs: Array) -> tuple[Array, ...]:
        # Copies both ways, since the code may write to its arguments, keep them, or reuse what it returns.
        results = self.function(*[array.copy() for array in inputs])
        if (shapes := [result.shape for result in results]) != (expected := [spec.shape for spec in self.results]):
            raise ValueError(
                f"custom_vjp: the function gave arrays of the shapes {shapes}, but {expected} when it was traced; "
                "they must follow from the shapes of its arguments"
            )
        pairs = zip(results, self.results, strict=True)
        return tuple([xp.array(result).astype(spec.dtype, casting="same_kind", copy=False) for result, spec in pairs])

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, *inputs: Value) -> list[Value | None]:
        raise TypeError(
            "custom_vjp: a jvp or a second derivative would pass through code that takes only plain arrays; "
            "let the forward and backward rules call it through functions that have a custom_vjp themselves"
        )


def closure_error() -> TypeError:
    return TypeError(
        "custom_vjp: the function closes over a value that is being differentiated, for which its rule gives no "
        "gradient; pass that value as an argument"
    )
