"""One step of a recurrent layer: its gates, and the functions that they may use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from stridewise.core.facts import Valid
from stridewise.core.node import Value
from stridewise.ops.math.elementwise import elementwise, where
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.nn.activations import relu, sigmoid


class GateFunction(NamedTuple):
    defaults: tuple[float, ...]  # Of alpha and beta, as far as it takes them.
    apply: Callable[[Value, float, float], Value]


def _bounded(x: Value, low: float, high: float) -> Value:
    return where(x < low, low, where(x > high, high, x))


def _tanh(x: Value) -> Value:
    return elementwise("tanh", x)


def _elu(x: Value, alpha: float, beta: float) -> Value:
    return where(x < 0, alpha * elementwise("expm1", where(x < 0, x, 0)), x)


GATE_FUNCTIONS = {
    "sigmoid": GateFunction((), lambda x, alpha, beta: sigmoid(x)),
    "tanh": GateFunction((), lambda x, alpha, beta: _tanh(x)),
    "relu": GateFunction((), lambda x, alpha, beta: relu(x)),
    "affine": GateFunction((1.0, 0.0), lambda x, alpha, beta: alpha * x + beta),
    "leaky_relu": GateFunction((0.01,), lambda x, alpha, beta: where(x < 0, alpha * x, x)),
    "thresholded_relu": GateFunction((1.0,), lambda x, alpha, beta: where(x <= alpha, 0, x)),
    "scaled_tanh": GateFunction((1.0, 1.0), lambda x, alpha, beta: alpha * _tanh(beta * x)),
    "hard_sigmoid": GateFunction((0.2, 0.5), lambda x, alpha, beta: _bounded(alpha * x + beta, 0, 1)),
    "elu": GateFunction((1.0,), _elu),
    "softsign": GateFunction((), lambda x, alpha, beta: x / (1 + abs(x))),
    "softplus": GateFunction((), lambda x, alpha, beta: elementwise("logaddexp", x, 0)),
}

# A letter for each gate, in the usual order, and the usual functions: of the gates, the candidate and the memory.
ROLES = {"rnn": "h", "gru": "rzh", "lstm": "ifco"}
USUAL_FUNCTIONS = {"rnn": ("tanh",), "gru": ("sigmoid", "tanh"), "lstm": ("sigmoid", "tanh", "tanh")}


class Activation(NamedTuple):
    function: Annotated[str, Valid("be a gate's function", lambda name, _: name in GATE_FUNCTIONS)]
    alpha: float = 0.0
    beta: float = 0.0

    def __call__(self, x: Value) -> Value:
        return GATE_FUNCTIONS[self.function].apply(x, self.alpha, self.beta)


def is_gate_order(kind: str, order: str) -> bool:
    return sorted(order) == sorted(ROLES[kind]) and (kind != "gru" or order[-1] == "h")


def _only_in(kind: str) -> Valid:
    return Valid(f"be False unless the cell is {kind!r}", lambda is_set, cell: cell.kind == kind or not is_set)


@dataclass(frozen=True)
class Cell:
    """`gates` is their order in the weights. `clip` bounds their inputs."""

    kind: Literal["rnn", "gru", "lstm"]
    gates: Annotated[str, Valid("name each gate once", lambda order, cell: is_gate_order(cell.kind, order))]
    clip: Annotated[float, Valid("be positive", lambda bound, _: bound > 0)] = math.inf
    peepholes: Annotated[bool, _only_in("lstm")] = False
    coupled: Annotated[bool, _only_in("lstm")] = False
    linear_before_reset: Annotated[bool, _only_in("gru")] = False

    @property
    def states(self) -> int:
        return 2 if self.kind == "lstm" else 1

    @property
    def extras(self) -> str:
        """The gates that have a vector beside their bias: a peephole, or the recurrent candidate's own bias."""
        return self.gates.replace("c", "") if self.peepholes else "h" * self.linear_before_reset

    def step(
        self,
        functions: Sequence[Activation],
        inputs: dict[str, Value],
        weights: dict[str, Value],
        extras: dict[str, Value],
        state: Sequence[Value],
    ) -> tuple[Value, ...]:
        """The next state. By gate, `inputs` are x's share with the bias, and `weights` those of the state."""
        h = state[0]

        def recurrent(gate: str, source: Value = h) -> Value:
            return MatMul(transpose_b=True)(source, weights[gate])

        def activated(function: int, total: Value) -> Value:
            return functions[function](total if self.clip == math.inf else _bounded(total, -self.clip, self.clip))

        def opened(gate: str, memory: Value = None) -> Value:
            total = inputs[gate] + recurrent(gate)
            return activated(0, total + extras[gate] * memory if self.peepholes else total)

        if self.kind == "rnn":
            return (opened("h"),)
        if self.kind == "gru":
            reset, update = opened("r"), opened("z")
            share = reset * (recurrent("h") + extras["h"]) if self.linear_before_reset else recurrent("h", reset * h)
            return ((1 - update) * activated(1, inputs["h"] + share) + update * h,)
        written = opened("i", state[1])
        kept = 1 - written if self.coupled else opened("f", state[1])
        c = kept * state[1] + written * activated(1, inputs["c"] + recurrent("c"))
        return opened("o", c) * functions[2](c), c
