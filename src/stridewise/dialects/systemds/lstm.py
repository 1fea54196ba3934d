"""A long short-term memory. The gates are input, forget, output and candidate."""

import functools

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.node import Value
from stridewise.dialects.systemds._layer import flatten
from stridewise.dialects.systemds._recurrent import Recurrent, by_step
from stridewise.ops.array.slicing import concatenate, stack
from stridewise.ops.math.matmul import matmul
from stridewise.ops.nn.activations import sigmoid
from stridewise.ops.nn.recurrent import lstm

__all__ = ["backward", "forward", "init"]

_LSTM = Recurrent(functools.partial(lstm, gates="ifoc"), 4, ("out0", "c0"))


def forward(
    X: ArrayLike, W: ArrayLike, b: ArrayLike, T: int, D: int, return_sequences: bool, out0: ArrayLike, c0: ArrayLike
) -> tuple[Value, ...]:
    """out, c, cache_out, cache_c, cache_ifog. W is (D + M, 4 * M) and b is (1, 4 * M)."""
    name = "lstm.forward"
    inputs = _LSTM.parse(name, X, W, b, T, D, out0, c0)
    y, h, c = _LSTM.run(*inputs)
    out = flatten(y) if arguments.flag(name, "return_sequences", return_sequences) else h
    return out, c, *map(by_step, (y, *_memories_and_gates(y, *inputs)))


def backward(
    dout: ArrayLike,
    dc: ArrayLike,
    X: ArrayLike,
    W: ArrayLike,
    b: ArrayLike,
    T: int,
    D: int,
    given_sequences: bool,
    out0: ArrayLike,
    c0: ArrayLike,
    cache_out: ArrayLike,
    cache_c: ArrayLike,
    cache_ifog: ArrayLike,
) -> tuple[Value, ...]:
    """dX, dW, db, dout0, dc0. The caches are not read."""
    name = "lstm.backward"
    return _LSTM.backward(name, _LSTM.parse(name, X, W, b, T, D, out0, c0), given_sequences, dout, dc)


def init(N: int, D: int, M: int) -> tuple[Value, ...]:
    """W, b, out0, c0."""
    return _LSTM.init("lstm.init", N, D, M)


def _memories_and_gates(y: Value, x: Value, w: Value, b: Value, h: Value, c: Value) -> tuple[Value, Value]:
    """Those of every step. The core keeps neither, but with the outputs known they take one product."""
    units, memories = y.shape[2], [c]
    sums = matmul(concatenate([x, concatenate([h[:, None], y[:, :-1]], 1)], 2), w) + b
    gates, candidates = sigmoid(sums[..., : 3 * units]), np.tanh(sums[..., 3 * units :])
    added, kept = gates[..., :units] * candidates, gates[..., units : 2 * units]
    for step in range(y.shape[1]):
        memories.append(kept[:, step] * memories[-1] + added[:, step])
    return stack(memories[1:], 1), concatenate([gates, candidates], 2)
