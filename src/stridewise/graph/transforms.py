"""Gradients of functions."""

from collections.abc import Callable
from typing import Any

from stridewise.core.node import Value
from stridewise.core.values import as_value
from stridewise.graph.backprop import backpropagate
from stridewise.graph.tape import Tape


def vjp(f: Callable[..., Any], *arrays: Any) -> Any:
    """Run `f` once, giving its result and a pullback from the result's cotangent to the gradients."""
    tape = Tape()
    leaves = [tape.watch(as_value("vjp", f"argument {i}", array)) for i, array in enumerate(arrays)]
    y = f(*leaves)

    def pullback(dy: Any) -> tuple[Value, ...]:
        return tuple(backpropagate([(y, tape.lift(as_value("vjp", "dy", dy), y))], leaves))

    return tape.unwrap(y), pullback
