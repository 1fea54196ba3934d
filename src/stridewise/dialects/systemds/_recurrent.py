"""What the recurrent layers share. X is (N, T * D), and W stacks the input's D rows on the state's M."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stridewise.core import arguments
from stridewise.core.node import Value
from stridewise.dialects._shared import of_rank
from stridewise.dialects.systemds._layer import counts, flatten, unflatten
from stridewise.ops.array.reshape import transpose
from stridewise.transforms.gradients import vjp


class Recurrent(NamedTuple):
    """A core layer, with its number of gates and the names of its initial states."""

    layer: Callable[..., tuple[Value, ...]]
    gates: int
    states: tuple[str, ...]

    def parse(self, op: str, X: Any, W: Any, b: Any, T: Any, D: Any, *states: Any) -> list[Value]:
        """x as (N, T, D), W, b and the states, whose spare rows are dropped."""
        x = unflatten(op, "X", X, None, counts(op, T=T, D=D))
        (batch, _, features), units = x.shape, of_rank(op, "W", W, 2).shape[1] // self.gates
        width = (self.gates * units,)
        given = [unflatten(op, name, state, None, (units,)) for name, state in zip(self.states, states, strict=True)]
        initial = [state[:batch] if isinstance(batch, int) else state for state in given]
        return [x, unflatten(op, "W", W, features + units, width), unflatten(op, "b", b, 1, width), *initial]

    def run(self, x: Value, w: Value, b: Value, *states: Value) -> tuple[Value, ...]:
        """Every step's output, and the last states."""
        features = x.shape[2]
        return self.layer(x, w[:features].T, w[features:].T, b[0], **dict(zip("hc", states, strict=False)))

    def backward(self, op: str, inputs: list[Value], is_whole: Any, dout: Any, *dc: Any) -> tuple[Value, ...]:
        whole = arguments.flag(op, "given_sequences", is_whole)

        def results(*operands: Value) -> list[Value]:
            y, h, *c = self.run(*operands)
            return [flatten(y) if whole else h, *c]

        outputs, pullback = vjp(results, *inputs)
        given = zip(("dout", "dc"), (dout, *dc), outputs, strict=False)
        return tuple(map(flatten, pullback([unflatten(op, name, g, y.shape[0], y.shape[1:]) for name, g, y in given])))

    def init(self, op: str, N: Any, D: Any, M: Any) -> tuple[Value, ...]:
        N, D, M = counts(op, N=N, D=D, M=M)
        shape = D + M, self.gates * M
        bound = math.sqrt(6 / sum(shape))
        states = [np.zeros((N, M)) for _ in self.states]
        return np.random.default_rng().uniform(-bound, bound, shape), np.zeros((1, shape[1])), *states


def by_step(values: Value) -> Value:
    """(N, T, M) as a cache holds it: (T, N * M)."""
    return flatten(transpose(values, (1, 0, 2)).copy())
