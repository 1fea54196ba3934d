"""Common mistakes, as variants of the dialect's own function.

Every dialect ends in the same core ops, so each mistake is written once, as a replacement for an op.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from stridewise.core.dims import known, product
from stridewise.core.dtypes import is_differentiable
from stridewise.core.node import Node, Value
from stridewise.core.op import Op, as_tuple
from stridewise.core.spec import split_shape
from stridewise.core.window import Window
from stridewise.ops.array.casts import stop_gradient
from stridewise.ops.nn.response_norm import LocalResponseNorm
from stridewise.ops.window.avg_pool import AvgPool, AvgPoolGrad
from stridewise.ops.window.columns import Im2col
from stridewise.ops.window.conv import Conv, ConvTranspose
from stridewise.ops.window.lp_pool import LpPool
from stridewise.ops.window.max_indices import TapIndices
from stridewise.ops.window.max_pool import MaxPool
from stridewise.ops.window.morphology import GreyDilation
from stridewise.ops.window.unpool import LastIndices, Pick, Unpool
from stridewise.testing.auditing.cases import Case
from stridewise.transforms.tape import Tape
from stridewise.transforms.trees import map_leaves

# (op, *inputs) -> what the mistaken op gives. A ValueError means that the mistake cannot be made on these inputs.
Mistake: TypeAlias = Callable[..., Any]


def op_rivals(case: Case) -> dict[str, Callable[..., Any]]:
    return {
        cause: functools.partial(_rewritten, case.target.reference, kinds, mistake)
        for cause, kinds, mistake in MISTAKES
    }


def argument_rivals(case: Case) -> dict[str, Callable[..., Any]]:
    """The function with one of the call's arguments dropped or reversed."""
    reference, signature = case.target.reference, inspect.signature(case.target.reference)

    def changed(name: str, change: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        bound.arguments[name] = change(bound.arguments[name])
        return reference(*bound.args, **bound.kwargs)

    rivals: dict[str, Callable[..., Any]] = {}
    for name, value in signature.bind(*case.call.args, **case.call.kwargs).arguments.items():
        default = signature.parameters[name].default
        if default is not inspect.Parameter.empty and name not in ("return_indices", "iargs", "targs"):
            rivals[f"{name} is ignored"] = functools.partial(changed, name, functools.partial(_instead, default))
        if isinstance(value, tuple) and name not in ("iargs", "targs"):
            reverse = functools.partial(changed, name, lambda entries: entries[::-1] if np.ndim(entries) else entries)
            rivals[f"the entries of {name} are taken in reverse order"] = reverse
    return rivals


def _instead(default: Any, given: Any) -> Any:
    return default


class Rewriter(Tape):
    """Runs a mistake in place of each op of the given kinds. An enclosing `vjp` differentiates the mistake."""

    def __init__(self, kinds: tuple[type, ...], mistake: Mistake) -> None:
        super().__init__()
        self.kinds, self.mistake = kinds, mistake

    def record(self, op: Op, inputs: Sequence[Value]) -> Any:
        operands = [self.unwrap(value) for value in inputs]
        return map_leaves(self.wrap, self.mistake(op, *operands) if isinstance(op, self.kinds) else op(*operands))

    def wrap(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.wrap(item) for item in value]
        return self.watch(value) if isinstance(value, np.ndarray | Node) and is_differentiable(value.dtype) else value


def _rewritten(
    function: Callable[..., Any], kinds: tuple[type, ...], mistake: Mistake, *args: Any, **kwargs: Any
) -> Any:
    rewriter = Rewriter(kinds, mistake)
    return map_leaves(rewriter.unwrap, function(*map(rewriter.wrap, args), **kwargs))


def _space(op: Any, x: Value) -> tuple[int, ...]:
    return known(split_shape(x.shape, op.channels_last)[2])


def _sliding(op: Any) -> Window:
    if not isinstance(op.window, Window):
        raise ValueError("adaptive bins have no window to mistake")
    return op.window


def _attributes(**changes: Any) -> Mistake:
    return lambda op, *inputs: replace(op, **changes)(*inputs)


def _window(**changes: Any) -> Mistake:
    def mistake(op: Any, x: Value, *others: Value) -> Value:
        window = replace(_sliding(op), **changes)
        return replace(op, window=window.fitted(op.size, _space(op, x)) if isinstance(op, ConvTranspose) else window)(
            x, *others
        )

    return mistake


def _sides_swapped(op: Any, x: Value, *others: Value) -> Value:
    pads = _sliding(op).pads(op.size if isinstance(op, ConvTranspose) else _space(op, x))
    return _window(padding=tuple(pair[::-1] for pair in pads))(op, x, *others)


def _padded_with(mode: Any) -> Mistake:
    def mistake(op: Any, x: Value, *others: Value) -> Value:
        window, size = _sliding(op), _space(op, x)
        pads = window.pads(size)
        widths: Any = ((0, 0), *pads, (0, 0)) if op.channels_last else ((0, 0), (0, 0), *pads)
        padded = np.pad(x, widths, mode)
        bare = replace(window, padding=((0, 0),) * window.rank).fitted(_space(op, padded), window.output(size))
        return replace(op, window=bare)(padded, *others)

    return mistake


def _weights(change: Callable[[Any, Value], Value]) -> Mistake:
    return lambda op, x, w, *bias: op(x, change(op, w), *bias)


def _interleaved_groups(op: Conv, x: Value, w: Value, *bias: Value) -> Value:
    y, axis = op(x, w), -1 if op.channels_last else 1
    y = np.take(y, np.arange(len(w)).reshape(op.groups, -1).T.ravel(), axis=axis)
    return y + np.reshape(bias[0], (-1,) + (1,) * (0 if op.channels_last else y.ndim - 2)) if bias else y


def _with_gradient_of(op: MaxPool, x: Value, carrier: Value) -> Value:
    y, *indices = as_tuple(op(stop_gradient(x)))
    y = y + (carrier - stop_gradient(carrier))
    return (y, *indices) if indices else y


def _last_of_ties(op: MaxPool, x: Value) -> Value:
    ranks = np.unique(stop_gradient(x), return_inverse=True)[1].reshape(x.shape)
    _, indices = replace(op, indices="int64")(ranks * float(x.size) + np.arange(x.size).reshape(x.shape))
    y = Pick(op.channels_last)(x, indices)
    return (y, indices) if op.indices else y


def _every_tie(op: MaxPool, x: Value, shared: bool) -> Value:
    rank = op.window.rank
    columns = Im2col(_sliding(op), op.channels_last, -np.inf)(x)
    taps = tuple(range(rank + 1, 2 * rank + 1) if op.channels_last else range(2, rank + 2))
    wins = stop_gradient(columns) == stop_gradient(columns).max(taps, keepdims=True)
    total = np.sum(np.where(wins, columns, 0), taps)
    return _with_gradient_of(op, x, total / wins.sum(taps) if shared else total)


def _overlaps_overwritten(op: MaxPool, x: Value) -> Value:
    indices = LastIndices(op.channels_last)(replace(op, indices="int64")(x)[1])
    return _with_gradient_of(op, x, Pick(op.channels_last)(x, indices))


def _indices(change: Callable[[MaxPool, Value, Value, Value], Value]) -> Mistake:
    def mistake(op: MaxPool, x: Value) -> Value:
        y, indices = replace(op, indices="int64")(x)
        return (y, change(op, x, y, indices)) if op.indices else y

    return mistake


def _in_window(op: MaxPool, x: Value, y: Value, indices: Value) -> Value:
    return TapIndices(_sliding(op), _space(op, x), op.channels_last)(indices, y)


def _in_whole_array(op: MaxPool, x: Value, y: Value, indices: Value) -> Value:
    planes = np.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *(1,) * op.window.rank)
    return indices + planes * product(x.shape[2:])


def _in_padded_plane(op: MaxPool, x: Value, y: Value, indices: Value) -> Value:
    size = _space(op, x)
    pads = np.array(_sliding(op).pads(size))
    cells = [cell + before for cell, before in zip(np.unravel_index(indices, size), pads[:, 0], strict=True)]
    return np.ravel_multi_index(cells, size + pads.sum(axis=1))


def _column_major(op: MaxPool, x: Value, y: Value, indices: Value) -> Value:
    return np.ravel_multi_index(np.unravel_index(indices, _space(op, x)), _space(op, x), order="F")


def _floor_of_zero(op: MaxPool, x: Value) -> Value:
    y, *indices = as_tuple(op(x))
    return (np.maximum(y, 0), *indices) if indices else np.maximum(y, 0)


def _alpha_scaled(power: int) -> Mistake:
    return lambda op, x: replace(op, alpha=op.alpha * (op.before + op.after + 1) ** power)(x)


CONVOLUTIONS = (Conv, ConvTranspose)
AVERAGES = (AvgPool, AvgPoolGrad)
FORWARD_WINDOWS = (Conv, MaxPool, AvgPool, LpPool, Im2col, GreyDilation)
WINDOWS = (*FORWARD_WINDOWS, ConvTranspose)

# Of mistakes that explain as much, the first is named.
MISTAKES: list[tuple[str, tuple[type, ...], Mistake]] = [
    ("padding counted in the divisor", AVERAGES, _attributes(divisor="padded")),
    ("padding left out of the divisor", AVERAGES, _attributes(divisor="real")),
    (
        "the divisor is always the whole kernel, with padding and the ceil-mode overhang counted",
        AVERAGES,
        _attributes(divisor="kernel"),
    ),
    ("the window's sum is not divided", AVERAGES, _attributes(divisor=1.0)),
    (
        "kernel flipped",
        (*CONVOLUTIONS, GreyDilation),
        _weights(lambda op, w: np.flip(w, tuple(range(-op.window.rank, 0)))),
    ),
    ("kernel flipped on its last axis", CONVOLUTIONS, _weights(lambda op, w: np.flip(w, -1))),
    ("the kernel's last two axes are swapped", CONVOLUTIONS, _weights(lambda op, w: np.swapaxes(w, -1, -2))),
    ("the weights' input and output channels are swapped", CONVOLUTIONS, _weights(lambda op, w: np.swapaxes(w, 0, 1))),
    ("the groups' output channels are interleaved, as m * C + c", (Conv,), _interleaved_groups),
    ("the output size is rounded down", FORWARD_WINDOWS, _window(rounding="floor")),
    ("the output size is rounded up, as by PyTorch's ceil_mode", FORWARD_WINDOWS, _window(rounding="ceil")),
    (
        "a last window that starts past the input is kept, as by Chainer's cover_all",
        FORWARD_WINDOWS,
        _window(rounding="cover"),
    ),
    ("matches TensorFlow's SAME instead", WINDOWS, _window(padding="same", rounding="floor")),
    (
        "the odd cell of padding is put before, as by ONNX's SAME_LOWER",
        WINDOWS,
        _window(padding="same_lower", rounding="floor"),
    ),
    (
        "matches ND4J's SAME instead, whose padding is not clamped at zero",
        WINDOWS,
        _window(padding="same_signed", rounding="floor"),
    ),
    ("the padding before and after are swapped", WINDOWS, _sides_swapped),
    ("padding holds zeros, which can win the maximum", (MaxPool, GreyDilation), _padded_with("constant")),
    ("the maximum starts from 0, not from -inf", (MaxPool,), _floor_of_zero),
    ("padding repeats the edge", (Conv, AvgPool, Im2col), _padded_with("edge")),
    ("padding reflects the input", (Conv, AvgPool, Im2col, MaxPool), _padded_with("reflect")),
    ("padding wraps round", (Conv, AvgPool, Im2col, MaxPool), _padded_with("wrap")),
    ("on a tie the last maximum wins, not the first", (MaxPool,), _last_of_ties),
    ("on a tie every maximum gets the whole gradient", (MaxPool,), functools.partial(_every_tie, shared=False)),
    ("on a tie the gradient is split between the maxima", (MaxPool,), functools.partial(_every_tie, shared=True)),
    ("the gradients of overlapping windows overwrite each other, and should add up", (MaxPool,), _overlaps_overwritten),
    ("indices count within the window, as Chainer's do", (MaxPool,), _indices(_in_window)),
    ("indices count through the whole array, as ONNX's do", (MaxPool,), _indices(_in_whole_array)),
    ("indices count the padding", (MaxPool,), _indices(_in_padded_plane)),
    ("indices are column-major", (MaxPool,), _indices(_column_major)),
    ("values at a repeated index are added, and should be assigned", (Unpool,), _attributes(repeats="add")),
    ("alpha is not divided by the window's size", (LocalResponseNorm,), _alpha_scaled(1)),
    ("alpha is divided by the window's size", (LocalResponseNorm,), _alpha_scaled(-1)),
    (
        "an even window has its extra channel on the wrong side",
        (LocalResponseNorm,),
        lambda op, x: replace(op, before=op.after, after=op.before)(x),
    ),
]
