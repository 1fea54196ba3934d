"""Recurrent layers and attention."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from stridewise.core.dtypes import float_result
from stridewise.core.node import Value
from stridewise.dialects._shared import check_shape
from stridewise.dialects.nd4j._request import Request, named, pull_back, with_gradient
from stridewise.ops.array.casts import cast
from stridewise.ops.array.reshape import reshape, transpose
from stridewise.ops.math.matmul import matmul
from stridewise.ops.nn.activations import softmax
from stridewise.ops.nn.attention import attention
from stridewise.ops.nn.recurrent import gru, lstm

# By ND4J's code, with how many of the targs each takes.
_ACTIVATIONS = (
    *(("tanh", 0), ("relu", 0), ("sigmoid", 0), ("affine", 2), ("leaky_relu", 1), ("thresholded_relu", 1)),
    *(("scaled_tanh", 2), ("hard_sigmoid", 0), ("elu", 1), ("softsign", 0), ("softplus", 0)),
)
_OPTIONAL_INPUTS = ("bias", "lengths", "h", "c", "peepholes")
_BACKWARD, _SUMMED, _JOINED, _STACKED = 1, 2, 3, 4

# What a mask of 0 takes from a score.
_MASKED = 1e9


@named("lstmLayer")
def _lstm_layer(request: Request) -> list[Value]:
    layout, mode = request.integer(0, "the data format"), request.integer(1, "the direction")
    if layout not in range(4) or mode not in range(5) or (layout == 3) != (mode == _STACKED):
        raise ValueError(
            f"{request.name}: the data format is {layout} and the direction {mode}, but they must be 0 to 2 and "
            "0 to 3, or else 3 and 4"
        )
    if request.real(0, "the cell's clip") != 0:
        raise ValueError(f"{request.name}: targs[0] must be 0, since clipping the cell's state is not offered")
    if not any(wanted := [request.flag(position) for position in (5, 6, 7)]):
        raise ValueError(f"{request.name}: bargs[5:8] must ask for the sequence, the last output or the last cell")
    present = [name for position, name in enumerate(_OPTIONAL_INPUTS) if request.flag(position)]
    x, w, r, *others = request.take("x", "Wx", "Wr", *present)
    request.take("x", ndim=3)
    options: dict[str, Any] = dict(zip(present, others, strict=True))
    if "lengths" in options:
        options["lengths"] = cast(options["lengths"], np.dtype(np.int64))
    x, time = (transpose(x, (0, 2, 1)) if layout == 2 else x), int(layout in (1, 2))
    # Going backward alone, a short sequence is the last of the steps, and not the first.
    y, *states = lstm(
        np.flip(x, time) if mode == _BACKWARD else x,
        np.swapaxes(w, -1, -2),
        np.swapaxes(r, -1, -2),
        direction="both" if mode >= _SUMMED else "forward",
        time_major=not time,
        activations=list(_activations(request)),
        **options,
    )
    if "lengths" in options:
        states = [np.where(options["lengths"][:, None] > 0, state, 0) for state in states]
    if mode in (_SUMMED, _STACKED):
        halves = reshape(y, (*y.shape[:2], 2, y.shape[2] // 2))
        y = halves[:, :, 0] + halves[:, :, 1] if mode == _SUMMED else transpose(halves, (0, 2, 1, 3))
    y = np.flip(y, time) if mode == _BACKWARD else y
    return list(itertools.compress([transpose(y, (0, 2, 1)) if layout == 2 else y, *states], wanted))


def _activations(request: Request) -> Iterator[tuple[Any, ...]]:
    positions = itertools.count(1)
    for at, role in enumerate(("the gates'", "the candidate's", "the output's"), 2):
        if (code := request.integer(at, f"{role} activation")) not in range(len(_ACTIVATIONS)):
            raise ValueError(f"{request.name}: iargs[{at}], {role} activation, must be from 0 to 10, but is {code}")
        name, count = _ACTIVATIONS[code]
        yield name, *(request.real(next(positions), f"a number of {name}") for _ in range(count))


@with_gradient("gru", "x", "hI", "Wx", "Wh", "b")
def _gru(request: Request, x: Value, h: Value, w: Value, r: Value, bias: Value) -> Value:
    return gru(x, w.T, r.T, bias, h=h, time_major=True)[0]


@named("dot_product_attention")
def _attention(request: Request) -> list[Value]:
    """Each array is (N, [heads,] features, steps)."""
    q, k, v = request.take("queries", "keys", "values")
    if not q.ndim == k.ndim == v.ndim in (3, 4):
        raise ValueError(f"{request.name}: got shapes {q.shape}, {k.shape} and {v.shape}, but each needs 3 axes, or 4")
    check_shape(request.name, "keys", k.shape, (*q.shape[:-1], k.shape[-1]))
    scale, mask = 1 / math.sqrt(k.shape[-2]) if request.integer(0, "whether to scale") else 1.0, None
    if len(request.inputs) > 3:
        check_shape(request.name, "the mask", request.inputs[3].shape, shape := (k.shape[0], k.shape[-1]))
        kept = reshape(cast(request.inputs[3], float_result(q.dtype)), (shape[0], *[1] * (q.ndim - 2), shape[1]))
        mask = (kept - 1) * _MASKED
    if not request.integer(1, "whether to give the weights"):
        return [attention(q.mT, k.mT, v.mT, mask, scale=scale).mT]
    scores = matmul(k.mT, q) * scale
    weights = softmax(scores if mask is None else scores + mask.mT, -2)
    return [matmul(v, weights), weights]


@named("dot_product_attention_bp")
def _attention_bp(request: Request) -> tuple[Value, ...]:
    g, iargs = request.take("queries", "keys", "values", "g")[3], (request.integer(0, "whether to scale"), 0)
    return pull_back(request.without_input(3)._replace(iargs=iargs), lambda forward: _attention(forward)[0], 3, g)
