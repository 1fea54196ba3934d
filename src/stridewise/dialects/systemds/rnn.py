"""A plain recurrent layer, with tanh."""

from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.node import Value
from stridewise.dialects.systemds._layer import flatten
from stridewise.dialects.systemds._recurrent import Recurrent, by_step
from stridewise.ops.nn.recurrent import rnn

__all__ = ["backward", "forward", "init"]

_RNN = Recurrent(rnn, 1, ("out0",))


def forward(
    X: ArrayLike, W: ArrayLike, b: ArrayLike, T: int, D: int, return_sequences: bool, out0: ArrayLike
) -> tuple[Value, Value]:
    """out, cache_out. W is (D + M, M) and b is (1, M)."""
    name = "rnn.forward"
    y, h = _RNN.run(*_RNN.parse(name, X, W, b, T, D, out0))
    return flatten(y) if arguments.flag(name, "return_sequences", return_sequences) else h, by_step(y)


def backward(
    dout: ArrayLike,
    X: ArrayLike,
    W: ArrayLike,
    b: ArrayLike,
    T: int,
    D: int,
    given_sequences: bool,
    out0: ArrayLike,
    cache_out: ArrayLike,
) -> tuple[Value, ...]:
    """dX, dW, db, dout0. The cache is not read."""
    name = "rnn.backward"
    return _RNN.backward(name, _RNN.parse(name, X, W, b, T, D, out0), given_sequences, dout)


def init(N: int, D: int, M: int) -> tuple[Value, ...]:
    """W, b, out0."""
    return _RNN.init("rnn.init", N, D, M)
