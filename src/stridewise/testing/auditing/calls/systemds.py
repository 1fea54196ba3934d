"""Calls of `dialects.systemds`."""

import functools
from dataclasses import replace
from types import ModuleType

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


def _backward(layer: ModuleType, recipe: Recipe, draw: Draw) -> Call:
    forward = recipe(draw)
    draw.require(forward.gradients)
    out, *size = layer.forward(*forward.args)
    args = forward.args[:-2] if layer is systemds.conv2d_transpose else forward.args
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
}

RECIPES: dict[str, Recipe] = {
    **{f"{name}.forward": recipe for name, recipe in LAYERS.items()},
    **{
        f"{name}.backward": functools.partial(_backward, getattr(systemds, name), recipe)
        for name, recipe in LAYERS.items()
    },
    "max_pool2d.backward": functools.partial(_backward, systemds.max_pool2d, lambda draw: _max_pool(draw, True)),
}
