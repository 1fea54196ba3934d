"""Calls of `nd4j.execute` for its window ops: "nd4j.execute" draws them all, and "nd4j.conv2d" only that one.

NaN in a maximum and windows wholly in padding are never drawn, since we differ from ND4J there by choice.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from stridewise.core.dims import known
from stridewise.core.spec import join_shape
from stridewise.core.window import Window
from stridewise.dialects import convert_weights, nd4j, windows
from stridewise.testing.auditing.calls import parts
from stridewise.testing.auditing.calls.parts import Call, Recipe
from stridewise.testing.auditing.draws import DISTINCT, FOR_FINITE_MAXIMA, FOR_SUMS, TIED, Array, Draw

FINITE = (*DISTINCT, *TIED)


def _convolution(draw: Draw, name: str, rank: int = 2) -> Call:
    window, iargs = _window(draw, rank, causal=name in ("conv1d", "conv2d"))
    size, transposed = parts.input_size(draw, window), name.startswith("deconv")
    if transposed:
        draw.require(min(known(window.smallest_input(window.output(size)))) > 0)
    depthwise, multiplier = name in ("depthwise_conv2d", "sconv2d"), draw.count("multiplier", 3)
    split = (parts.channels(draw), 1, multiplier) if depthwise else parts.one_group(draw)
    x, w = parts.convolution(draw, window, size, split, _last(draw), transposed)
    inputs = [x, _ordered(draw, w, depthwise=depthwise, multiplier=multiplier)]
    if name == "sconv2d" and draw.chance("pointwise", 0.7):
        split = (1, len(w), parts.channels(draw, "filters"))
        parts.afford_windows(draw, window, size, split[2])
        inputs.append(_ordered(draw, draw.operand("pointwise", (split[2], len(w), 1, 1))))
    return _call(draw, name, [*inputs, *parts.bias(draw, split)], [*iargs, *_formats(draw)])


def _pointwise(draw: Draw, name: str) -> Call:
    window, split = Window.parse(name, 2, 1), parts.one_group(draw)
    x, w = parts.convolution(draw, window, parts.input_size(draw, window), split, _last(draw))
    return _call(draw, name, [x, _ordered(draw, w), *parts.bias(draw, split)], _formats(draw))


def _input_gradient(draw: Draw, name: str) -> Call:
    window, iargs = _window(draw, 2)
    size, split = parts.input_size(draw, window), parts.one_group(draw)
    g, w = parts.convolution(draw, window, size, split, _last(draw), transposed=True)
    shape = np.array(join_shape(len(g), split[2], size, _last(draw)))
    return _call(draw, name, [shape, _ordered(draw, w), g], [*iargs, *_formats(draw)])


def _pool(draw: Draw, name: str, rank: int = 2) -> Call:
    window, iargs = _window(draw, rank)
    size = parts.input_size(draw, window)
    parts.require_real_cells(draw, window, size)
    if name == "max_pool_with_argmax":
        return _call(draw, name, [parts.pooled_image(draw, window, size, FOR_FINITE_MAXIMA)], iargs)
    kinds, extras = {"max": (FOR_FINITE_MAXIMA, [0]), "avg": (FOR_SUMS, [0, 1, 2]), "pno": (FINITE, [2, 1, 3])}[
        name[:3]
    ]
    x = parts.pooled_image(draw, window, size, kinds, _last(draw))
    return _call(
        draw, name, [x], [*iargs, draw.pick("extra", extras), int(_last(draw))], [0.0] if name[0] == "p" else []
    )


def _columns(draw: Draw, name: str) -> Call:
    window, iargs = _window(draw, 2, valid=name == "col2im")
    size = parts.input_size(draw, window)
    parts.afford_windows(draw, window, size, parts.channels(draw), math.prod(window.kernel))
    if name == "im2col":
        return _call(draw, name, [parts.image(draw, size, FOR_SUMS)], iargs, draw.pick("fill", ([], [-3.0])))
    draw.afford(parts.batch(draw), parts.channels(draw), *size)
    columns = parts.image(draw, (*window.kernel, *known(window.output(size))), FOR_SUMS)
    return _call(draw, name, [columns], [*iargs[2:6], *size, *iargs[6:]])


def _upsampling(draw: Draw, name: str, rank: int = 2) -> Call:
    factors, size = draw.per_axis("factor", [3] * rank), draw.per_axis("size", [4] * rank, 70)
    draw.afford(parts.batch(draw), parts.channels(draw), *size, *factors)
    return _call(draw, name, [parts.image(draw, size, FOR_SUMS, _last(draw))], [*factors, int(not _last(draw))])


def _dilation(draw: Draw, name: str) -> Call:
    same, window = draw.chance("same"), parts.sliding(draw, 2)
    window = replace(window, padding="same") if same else window
    size = parts.input_size(draw, window)
    parts.require_real_cells(draw, window, size)
    x = parts.pooled_image(draw, window, size, FINITE, last=True)
    inputs = [x, draw.operand("filters", (*window.kernel, x.shape[3]))]
    return replace(_call(draw, name, inputs, [int(same), 1, *window.dilation, 1, 1, *window.stride, 1]), selects=True)


def _lrn(draw: Draw, name: str) -> Call:
    x, *constants = parts.normalisation(draw, 2, last=True)
    return replace(_call(draw, name, [x], [draw.count("radius", 5)], constants), least_scale=1)


def _forward(draw: Draw, name: str) -> Call:
    return FORWARD[name](draw, name)


def _backward(draw: Draw, name: str) -> Call:
    forward = _forward(draw, name)
    draw.require(forward.gradients)
    x, *others = forward.args[1]
    g = draw.cotangent(nd4j.execute(*forward.args, **forward.kwargs)[0].shape)
    iargs = forward.kwargs["iargs"][-1 if name.startswith("upsampling") else 0 :]
    inputs = [x, g, *others] if name == "sconv2d" else [x, *others, g]
    return replace(forward, args=(f"{name}_bp", inputs), kwargs=forward.kwargs | {"iargs": iargs}, gradients=False)


def _call(draw: Draw, name: str, inputs: list[Array], iargs: Sequence[int], targs: Sequence[float] = ()) -> Call:
    options = {"iargs": tuple(iargs), "targs": tuple(targs)}
    finite = all(map(parts.is_finite, inputs))
    return Call((name, inputs), options, gradients=finite, supplies_outputs=draw.chance("supplied outputs", 0.4))


def _window(draw: Draw, rank: int, causal: bool = False, valid: bool = False) -> tuple[Window, list[int]]:
    mode = 0 if valid else draw.pick("mode", (0, 1, 2), (3, 3, causal))
    plain, padding = parts.sliding(draw, rank), parts.cells(draw, [2] * rank)
    window = windows.nd4j("audit", rank, plain.kernel, plain.stride, padding, plain.dilation, mode)
    return window, [*plain.kernel, *plain.stride, *padding, *plain.dilation, mode]


def _last(draw: Draw) -> bool:
    return draw.chance("channels last")


def _formats(draw: Draw) -> tuple[int, int]:
    return int(_last(draw)), draw.pick("weight format", (0, 1, 2))


def _ordered(draw: Draw, w: Array, depthwise: bool = False, multiplier: int = 1) -> Array:
    return convert_weights(w, "stridewise", f"nd4j_wf{_formats(draw)[1]}", depthwise=depthwise, multiplier=multiplier)


FORWARD: dict[str, Callable[[Draw, str], Call]] = {
    **dict.fromkeys(("maxpool2d", "avgpool2d", "pnormpool2d", "max_pool_with_argmax"), _pool),
    **dict.fromkeys(("maxpool3dnew", "avgpool3dnew"), functools.partial(_pool, rank=3)),
    "conv1d": functools.partial(_convolution, rank=1),
    **dict.fromkeys(("conv2d", "depthwise_conv2d", "sconv2d", "deconv2d"), _convolution),
    **dict.fromkeys(("conv3dnew", "deconv3d"), functools.partial(_convolution, rank=3)),
    "pointwise_conv2d": _pointwise,
    **dict.fromkeys(("conv2d_input_bp", "deconv2d_tf"), _input_gradient),
    **dict.fromkeys(("im2col", "col2im"), _columns),
    "upsampling2d": _upsampling,
    "upsampling3d": functools.partial(_upsampling, rank=3),
    "dilation2d": _dilation,
    "lrn": _lrn,
}

ONE_OP: dict[str, Recipe] = {
    **{name: functools.partial(_forward, name=name) for name in FORWARD},
    **{f"{name}_bp": functools.partial(_backward, name=name) for name in FORWARD if f"{name}_bp" in nd4j.op_names()},
}

RECIPES: dict[str, Recipe] = {**ONE_OP, "execute": lambda draw: ONE_OP[draw.pick("op", list(ONE_OP))](draw)}
