"""Calls of `dialects.chainer`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from stridewise.core.dims import known
from stridewise.core.window import Window
from stridewise.testing.auditing.calls import parts
from stridewise.testing.auditing.calls.parts import Call, Recipe, spelled
from stridewise.testing.auditing.draws import FOR_MAXIMA, FOR_SUMS, Draw


def _max_pooling(draw: Draw, rank: int) -> Call:
    window, options = _window(draw, rank, pools=True, cover_all=not draw.chance("floor"))
    x = parts.pooled_image(draw, window, parts.input_size(draw, window), FOR_MAXIMA)
    return Call((x, spelled(draw, window.kernel)), options | {"return_indices": draw.chance("indices", 0.4)})


def _average_pooling(draw: Draw, rank: int, takes_pad_value: bool = True) -> Call:
    window, options = _window(draw, rank, pools=True)
    size = parts.input_size(draw, window)
    if takes_pad_value and draw.chance("padding left out"):
        parts.require_real_cells(draw, window, size)
        options["pad_value"] = None
    return Call((parts.pooled_image(draw, window, size, FOR_SUMS), spelled(draw, window.kernel)), options)


def _convolution(draw: Draw, rank: int) -> Call:
    window, options = _window(draw, rank, cover_all=draw.chance("cover all", 0.4))
    split = parts.grouping(draw)
    x, w = parts.convolution(draw, window, parts.input_size(draw, window), split)
    return Call((x, w, *parts.bias(draw, split)), options | {"groups": split[0]}, gradients=parts.is_finite(x))


def _dilated(draw: Draw) -> Call:
    window, options = _window(draw, 2, cover_all=draw.chance("cover all", 0.4))
    split = parts.one_group(draw)
    x, w = parts.convolution(draw, window, parts.input_size(draw, window), split)
    return Call((x, w, *parts.bias(draw, split)), options, gradients=parts.is_finite(x))


def _depthwise(draw: Draw) -> Call:
    window, options = _window(draw, 2, pools=True)
    split = parts.channels(draw), 1, draw.count("multiplier", 3)
    x, w = parts.convolution(draw, window, parts.input_size(draw, window), split)
    w = w.reshape(split[0], split[2], *window.kernel).swapaxes(0, 1).copy()
    return Call((x, w, *parts.bias(draw, split)), options | {"stride": window.stride}, gradients=parts.is_finite(x))


def _deconvolution(draw: Draw, rank: int) -> Call:
    window, options = _window(draw, rank)
    # One rounding for every axis, since the gradient is open where they need different ones.
    window = replace(window, rounding="cover" if draw.chance("cut", 0.3) else "floor")
    size, split = parts.input_size(draw, window), parts.grouping(draw)
    if draw.chance("outsize"):
        options["outsize"] = size
    else:
        draw.require(min(known(window.smallest_input(window.output(size)))) > 0)
    x, w = parts.convolution(draw, window, size, split, transposed=True)
    return Call((x, w, *parts.bias(draw, split)), options | {"groups": split[0]}, gradients=parts.is_finite(x))


def _unpooling(draw: Draw, rank: int) -> Call:
    window, options = _window(draw, rank, pools=True, cover_all=not draw.chance("floor"))
    size = parts.input_size(draw, window)
    pooled = known(window.output(size))
    if draw.chance("outsize"):
        options["outsize"] = size
    else:
        filled = zip(known(window.smallest_input(pooled)), window.stride, strict=True)
        draw.require(all(n >= (step if options["cover_all"] else 1) for n, step in filled))
    draw.afford(parts.batch(draw), parts.channels(draw), *size)
    parts.afford_windows(draw, window, size, parts.channels(draw))
    return Call((parts.image(draw, pooled, FOR_SUMS), spelled(draw, window.kernel)), options)


def _upsampling(draw: Draw) -> Call:
    spread = _unpooling(draw, 2)
    x, ksize = spread.args
    indexes = draw.generator("indexes").integers(np.prod(np.broadcast_to(ksize, 2)), size=x.shape)
    return Call((x, indexes, ksize), spread.kwargs)


def _im2col(draw: Draw) -> Call:
    window, options = _window(draw, 2, cover_all=draw.chance("cover all", 0.4))
    size = parts.input_size(draw, window)
    parts.afford_windows(draw, window, size, parts.channels(draw), math.prod(window.kernel))
    return Call((parts.image(draw, size, FOR_SUMS), spelled(draw, window.kernel)), options)


def _col2im(draw: Draw) -> Call:
    window, _ = _window(draw, 2, cover_all=draw.chance("cover all", 0.4))
    size = parts.input_size(draw, window)
    draw.afford(parts.batch(draw), parts.channels(draw), *size)
    columns = parts.image(draw, (*window.kernel, *known(window.output(size))), FOR_SUMS)
    padding = [before for before, _ in window.pads(size)]
    return Call(
        (columns, *window.stride, *padding, *size),
        dict(zip(("dy", "dx"), window.dilation, strict=True)),
        gradients=False,
    )


def _local_response_normalization(draw: Draw) -> Call:
    x, k, alpha, beta = parts.normalisation(draw, draw.pick("rank", (0, 1, 2, 3)))
    options = {"n": draw.count("width", 6, 12), "k": k, "alpha": alpha, "beta": beta}
    return Call((x,), options, gradients=parts.is_finite(x), least_scale=1)


def _window(draw: Draw, rank: int, pools: bool = False, cover_all: bool | None = None) -> tuple[Window, dict[str, Any]]:
    pad = parts.cells(draw, [3] * rank)
    window = replace(parts.sliding(draw, rank, dilated=not pools), padding=parts.both_sides(pad))
    options = {"stride": spelled(draw, window.stride), "pad": spelled(draw, pad)}
    if not pools:
        options["dilate"] = spelled(draw, window.dilation)
    elif not draw.chance("own stride", 0.75):
        window, options["stride"] = replace(window, stride=window.kernel), None
    if cover_all is not None:
        window, options["cover_all"] = replace(window, rounding="cover" if cover_all else "floor"), cover_all
    return window, options


def _every_rank(stem: str, recipe: Callable[[Draw, int], Call]) -> dict[str, Recipe]:
    def any_rank(draw: Draw) -> Call:
        return recipe(draw, draw.pick("rank", (1, 2, 3, 4), (3, 4, 2, 1)))

    return {**parts.at_ranks(stem + "_{}d", recipe), f"{stem}_nd": any_rank}


RECIPES: dict[str, Recipe] = {
    **_every_rank("max_pooling", _max_pooling),
    **_every_rank("average_pooling", _average_pooling),
    **_every_rank("convolution", _convolution),
    **_every_rank("deconvolution", _deconvolution),
    **_every_rank("unpooling", _unpooling),
    "average_pooling_2d": lambda draw: _average_pooling(draw, 2, takes_pad_value=False),
    "dilated_convolution_2d": _dilated,
    "depthwise_convolution_2d": _depthwise,
    "upsampling_2d": _upsampling,
    "im2col": _im2col,
    "col2im": _col2im,
    "local_response_normalization": _local_response_normalization,
}
