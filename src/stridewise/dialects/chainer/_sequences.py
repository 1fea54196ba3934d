"""Stacks of recurrent layers. A batch is a list with one array for each step, and may shrink as its sequences end."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.dims import known
from stridewise.core.values import as_value
from stridewise.dialects._networks import refuse_dropout, run_layers
from stridewise.dialects._shared import of_rank, published
from stridewise.ops.array.pad import pad
from stridewise.ops.array.slicing import concatenate, stack
from stridewise.ops.nn import recurrent

# For each direction of each layer: the input's array for each gate, and then the state's.
Gates: TypeAlias = Sequence[Sequence[ArrayLike]]


def _lstm(
    name: str,
    n_layers: int,
    dropout_ratio: float,
    hx: ArrayLike,
    cx: ArrayLike,
    ws: Gates,
    bs: Gates,
    xs: Sequence[ArrayLike],
    *,
    use_cudnn: Any = None,
) -> tuple[Any, ...]:
    """(hy, cy, ys). The gates are input, forget, candidate and output."""
    return _stack(name, recurrent.lstm, 4, n_layers, dropout_ratio, {"h": hx, "c": cx}, ws, bs, xs)


def _gru(
    name: str,
    n_layers: int,
    dropout_ratio: float,
    hx: ArrayLike,
    ws: Gates,
    bs: Gates,
    xs: Sequence[ArrayLike],
    *,
    use_cudnn: Any = None,
) -> tuple[Any, ...]:
    """(hy, ys). The gates are reset, update and candidate."""
    return _stack(name, recurrent.gru, 3, n_layers, dropout_ratio, {"h": hx}, ws, bs, xs)


def _rnn(
    name: str,
    n_layers: int,
    dropout_ratio: float,
    hx: ArrayLike,
    ws: Gates,
    bs: Gates,
    xs: Sequence[ArrayLike],
    activation: str = "tanh",
    *,
    use_cudnn: Any = None,
) -> tuple[Any, ...]:
    """(hy, ys)"""
    function = arguments.choice(name, "activation", activation, ("tanh", "relu"))
    layer = functools.partial(recurrent.rnn, activations=function)
    return _stack(name, layer, 1, n_layers, dropout_ratio, {"h": hx}, ws, bs, xs)


def _stack(
    op: str, layer: Any, gates: int, n_layers: Any, ratio: Any, states: dict[str, Any], ws: Any, bs: Any, xs: Any
) -> tuple[Any, ...]:
    directions, layers = 2 if "_bi" in op else 1, arguments.integer(op, "n_layers", n_layers)
    if layers > 1:
        refuse_dropout(op, "dropout_ratio", ratio)
    for name, lists in ("ws", ws), ("bs", bs):
        if [len(arrays) for arrays in lists] != [2 * gates] * (layers * directions):
            raise ValueError(f"{op}: {name} must hold {layers * directions} lists of {2 * gates} arrays each")
    weights = [
        [
            concatenate([as_value(op, "a weight or bias", array) for array in half])
            for half in (w[:gates], w[gates:], b[:gates], b[gates:])
        ]
        for w, b in zip(ws, bs, strict=True)
    ]
    steps = [of_rank(op, f"xs[{t}]", x, 2) for t, x in enumerate(xs)]
    batches, lengths = [x.shape[0] for x in steps], None
    if not steps:
        raise ValueError(f"{op}: xs must hold at least one step")
    if len(set(batches)) > 1:
        if any(later > earlier for earlier, later in itertools.pairwise(known(batches))):
            raise ValueError(f"{op}: the batch may only shrink from step to step, but its sizes are {batches}")
        steps = [pad(x, ((0, batches[0] - x.shape[0]), (0, 0))) for x in steps]
        lengths = (np.arange(batches[0])[:, None] < np.array(batches)).sum(axis=1)
    initial = {name: of_rank(op, f"{name}x", state, 3) for name, state in states.items()}
    y, *last = run_layers(op, layer, stack(steps), initial, weights, directions, time_major=True, lengths=lengths)
    return *last, tuple(y[t] if lengths is None else y[t, :batch] for t, batch in enumerate(batches))


def _named(function: Callable[..., tuple[Any, ...]], name: str) -> Callable[..., tuple[Any, ...]]:
    def steps(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return function(name, *args, **kwargs)

    return published(steps, name, function, list(inspect.signature(function).parameters.values())[1:])


n_step_lstm, n_step_bilstm = _named(_lstm, "n_step_lstm"), _named(_lstm, "n_step_bilstm")
n_step_gru, n_step_bigru = _named(_gru, "n_step_gru"), _named(_gru, "n_step_bigru")
n_step_rnn, n_step_birnn = _named(_rnn, "n_step_rnn"), _named(_rnn, "n_step_birnn")
