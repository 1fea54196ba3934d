"""Calls of `dialects.systemds`."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from stridewise.core.dims import known
from stridewise.core.window import Window
from stridewise.dialects import systemds
from stridewise.testing.auditing.calls import parts
from stridewise.testing.auditing.calls.parts import Call, Recipe
from stridewise.testing.auditing.draws import DISTINCT, FOR_FINITE_MAXIMA, FOR_SUMS, NANS, Array, Draw


def _max_pool(draw: Draw, backward: bool = False) -> Call:
    """The script and the builtin differ on windows in padding, and in the gradient on ties, NaN and overlaps."""
    window, size, geometry = _window(draw, apart=backward or draw.chance("windows apart"))
    if not backward:
        parts.require_real_cells(draw, window, size)
    x = parts.pooled_image(draw, window, size, DISTINCT if backward else (*FOR_FINITE_MAXIMA, *NANS))
    apart = all(step >= k for step, k in zip(window.stride, window.kernel, strict=True))
    return Call((_matrix(x), *x.shape[1:], *geometry), gradients=apart and draw.kind in DISTINCT)


def _avg_pool(draw: Draw) -> Call:
    window, size, geometry = _window(draw)
    x = parts.pooled_image(draw, window, size, FOR_SUMS)
    return Call((_matrix(x), *x.shape[1:], *geometry))


def _conv(draw: Draw) -> Call:
    window, size, geometry = _window(draw)
    x, w = parts.convolution(draw, window, size, parts.one_group(draw))
    b = draw.operand("bias", (len(w), 1))
    return Call((_matrix(x), _matrix(w), b, *x.shape[1:], *geometry), gradients=parts.is_finite(x))


def _depthwise(draw: Draw) -> Call:
    window, size, geometry = _window(draw)
    channels, multiplier = parts.channels(draw), draw.count("multiplier", 3)
    x, w = parts.convolution(draw, window, size, (channels, 1, multiplier))
    b = draw.operand("bias", (len(w), 1))
    return Call((_matrix(x), w.reshape(channels, -1), b, *size, multiplier, *geometry), gradients=parts.is_finite(x))


def _transpose(draw: Draw) -> Call:
    window, size, geometry = _window(draw)
    x, w = parts.convolution(draw, window, size, parts.one_group(draw), transposed=True)
    b = draw.operand("bias", (w.shape[1], 1))
    extra = [n - filled for n, filled in zip(size, known(window.smallest_input(x.shape[2:])), strict=True)]
    return Call((_matrix(x), _matrix(w), b, *x.shape[1:], *geometry, *extra), gradients=parts.is_finite(x))


def _transpose_depthwise(draw: Draw) -> Call:
    window, size, geometry = _window(draw)
    filters, depth = parts.channels(draw), draw.count("multiplier", 3)
    x, w = parts.convolution(draw, window, size, (filters, depth, 1), transposed=True)
    matrices = _matrix(x), w.reshape(filters, -1), draw.operand("bias", (filters, 1))
    extra = [n - filled for n, filled in zip(size, known(window.smallest_input(x.shape[2:])), strict=True)]
    return Call((*matrices, *x.shape[1:], depth, *geometry, *extra), gradients=parts.is_finite(x))


def _conv1d(draw: Draw, function: str) -> Call:
    pad = parts.cells(draw, [3])
    window = replace(parts.sliding(draw, 1, dilated=False), padding=parts.both_sides(pad))
    x, w = parts.convolution(draw, window, parts.input_size(draw, window), parts.one_group(draw))
    sizes = *pad, *window.stride, *x.shape, len(w), *window.kernel
    if function == "forward":
        return Call((_matrix(x), _matrix(w), *sizes), gradients=parts.is_finite(x))
    draw.require(parts.is_finite(x))
    dout = draw.cotangent((len(x), len(w) * int(window.output(x.shape[2:])[0])))
    return Call((_matrix(w if function == "backward_data" else x), dout, *sizes), gradients=False)


def _image(draw: Draw, kinds: Sequence[str] = FOR_SUMS, least: int = 1) -> tuple[Array, tuple[int, ...]]:
    x = parts.image(draw, draw.per_axis("size", [6, 6], 40, least), kinds)
    return _matrix(x), x.shape[1:]


def _upsample(draw: Draw, backward: bool = False) -> Call:
    (x, sizes), factors = _image(draw), draw.per_axis("factor", [3, 3])
    draw.afford(x.size, *factors)
    return Call((draw.cotangent((len(x), x.shape[1] * math.prod(factors))) if backward else x, *sizes, *factors))


def _global_avg_pool(draw: Draw, backward: bool = False) -> Call:
    x, sizes = _image(draw)
    return Call((draw.cotangent((len(x), sizes[0])), x, *sizes), gradients=False) if backward else Call((x, *sizes))


def _batch_norm(draw: Draw, backward: bool = False) -> Call:
    x, sizes = _image(draw, ("fractions", "negative"), least=2)
    gamma, beta, mean, root = (draw.operand(name, (sizes[0], 1)) for name in ("gamma", "beta", "mean", "variance"))
    mode = "train" if backward else draw.pick("mode", ("train", "test"))
    args: tuple[Any, ...] = x, gamma, beta, *sizes, mode, mean, root**2 + 0.5, 0.9, 1e-5
    if not backward:
        return Call(args, least_scale=10)
    caches = systemds.batch_norm2d.forward(*args)[3:]
    return Call((draw.cotangent(x.shape), *caches, x, gamma, *sizes, 1e-5), gradients=False, least_scale=10)


def _recurrent(layer: ModuleType, draw: Draw, backward: bool = False) -> Call:
    steps, features, units = (draw.count(name, 4, 20) for name in ("steps", "features", "units"))
    gates, states = (4, ("out0", "c0")) if layer is systemds.lstm else (1, ("out0",))
    x = draw.input((parts.batch(draw), steps * features), ("fractions", "negative"))
    w = draw.operand("weights", (features + units, gates * units)) / (features + units)
    initial = [draw.operand(name, (len(x), units)) for name in states]
    args = x, w, draw.operand("bias", (1, gates * units)), steps, features, draw.chance("every step"), *initial
    if not backward:
        return Call(args, least_scale=1)
    results = layer.forward(*args)
    cotangents = [draw.cotangent(result.shape) for result in results[: len(states)]]
    return Call((*cotangents, *args, *results[len(states) :]), gradients=False, least_scale=1)


def _backward(layer: ModuleType, recipe: Recipe, draw: Draw) -> Call:
    forward = recipe(draw)
    draw.require(forward.gradients)
    out, *size = layer.forward(*forward.args)
    args = forward.args[:-2] if "transpose" in layer.__name__ else forward.args
    return Call((draw.cotangent(out.shape), *size, *args), gradients=False)


def _window(draw: Draw, apart: bool = False) -> tuple[Window, tuple[int, ...], tuple[int, ...]]:
    """A window, a size for it, and its six arguments."""
    padding = parts.cells(draw, [3, 3])
    window = replace(parts.sliding(draw, 2, dilated=False), padding=parts.both_sides(padding))
    if apart:
        window = replace(
            window, stride=tuple(k + step - 1 for k, step in zip(window.kernel, window.stride, strict=True))
        )
    return window, parts.input_size(draw, window), (*window.kernel, *window.stride, *padding)


def _matrix(array: Array) -> Array:
    return array.reshape(len(array), -1)


LAYERS: dict[str, Recipe] = {
    "max_pool2d": _max_pool,
    "avg_pool2d": _avg_pool,
    "conv2d": _conv,
    "conv2d_depthwise": _depthwise,
    "conv2d_transpose": _transpose,
    "conv2d_transpose_depthwise": _transpose_depthwise,
}

# Each of these draws the call of `backward` too.
OTHER_LAYERS: dict[str, Callable[..., Call]] = {
    "upsample2d": _upsample,
    "global_avg_pool2d": _global_avg_pool,
    "batch_norm2d": _batch_norm,
    "lstm": functools.partial(_recurrent, systemds.lstm),
    "rnn": functools.partial(_recurrent, systemds.rnn),
}

RECIPES: dict[str, Recipe] = {
    **{f"{name}.forward": recipe for name, recipe in LAYERS.items()},
    **{
        f"{name}.backward": functools.partial(_backward, getattr(systemds, name), recipe)
        for name, recipe in LAYERS.items()
    },
    "max_pool2d.backward": functools.partial(_backward, systemds.max_pool2d, lambda draw: _max_pool(draw, True)),
    **{f"{name}.forward": recipe for name, recipe in OTHER_LAYERS.items()},
    **{f"{name}.backward": functools.partial(recipe, backward=True) for name, recipe in OTHER_LAYERS.items()},
    **{f"conv1d.{name}": functools.partial(_conv1d, function=name) for name in systemds.conv1d.__all__},
}
RECIPES |= {
    f"{name}_builtin.{way}": RECIPES[f"{name}.{way}"]
    for name in ("conv2d", "max_pool2d", "avg_pool2d")
    for way in ("forward", "backward")
}
