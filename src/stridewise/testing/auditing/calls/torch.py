"""Calls of `dialects.torch`."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from stridewise.core.dims import known
from stridewise.core.window import Window
from stridewise.dialects import torch
from stridewise.testing.auditing.calls import parts
from stridewise.testing.auditing.calls.parts import Call, Recipe, spelled
from stridewise.testing.auditing.draws import FOR_MAXIMA, FOR_SUMS, NANS, Array, Draw

# An odd or fractional root is ill-conditioned where terms cancel, so sums are kept exact or of one sign.
FOR_ODD_ROOTS = ("counting", "shuffled", "positive", "negative", "ties", "constant")

# Its fourth power is still a normal float32.
SMALLEST_BASE = 1e-8


def _conv(draw: Draw, rank: int) -> Call:
    word = draw.pick("padding word", (None, "valid", "same"), (7, 1, 2))
    window = parts.sliding(draw, rank, strided=word != "same")
    padding = (0,) * rank if word else parts.cells(draw, [3] * rank)
    window = replace(window, padding="same" if word == "same" else parts.both_sides(padding))
    split = parts.grouping(draw)
    x, w = parts.convolution(draw, window, parts.input_size(draw, window), split)
    options = _options(draw, stride=window.stride, padding=padding, dilation=window.dilation)
    options |= {"groups": split[0]} | ({"padding": word} if word else {})
    # PyTorch's grouped weight gradient is wrong for channels-last weights when axes of size 1 blur the input's order.
    contiguous = ("weight",) if split[0] > 1 and 1 in x.shape[2:] else ()
    arrays = (_unbatch(draw, x), w, *parts.bias(draw, split))
    return Call(arrays, options, gradients=parts.is_finite(x), contiguous=contiguous)


def _conv_transpose(draw: Draw, rank: int) -> Call:
    padding = parts.cells(draw, [3] * rank)
    window, split = replace(parts.sliding(draw, rank), padding=parts.both_sides(padding)), parts.grouping(draw)
    size = parts.input_size(draw, window)
    extra = parts.cells(draw, [max(steps) - 1 for steps in zip(window.stride, window.dilation, strict=True)], "extra")
    filled = known(window.smallest_input(window.output(size)))
    draw.require(all(n + more > 0 for n, more in zip(filled, extra, strict=True)))
    x, w = parts.convolution(draw, window, size, split, transposed=True)
    options = _options(draw, stride=window.stride, padding=padding, output_padding=extra, dilation=window.dilation)
    arrays = (_unbatch(draw, x), w, *parts.bias(draw, split))
    return Call(arrays, options | {"groups": split[0]}, gradients=parts.is_finite(x))


def _max_pool(draw: Draw, rank: int) -> Call:
    window, options = _pool_window(draw, rank, dilated=True)
    size = parts.input_size(draw, window)
    parts.require_real_cells(draw, window, size)
    x = parts.pooled_image(draw, window, size, FOR_MAXIMA)
    call = _maximum(draw, x, spelled(draw, window.kernel), options | _options(draw, dilation=window.dilation))
    # In a channels-last volume, PyTorch misplaces the index of a window that holds only -inf.
    return replace(
        call, contiguous=("input", "dy") if (rank, draw.kind) == (3, "-inf") else _fragile(call.args[0], rank)
    )


def _avg_pool(draw: Draw, rank: int) -> Call:
    window, options = _pool_window(draw, rank)
    # Only in 3-D does PyTorch refuse a kernel longer than the unpadded input.
    x = parts.pooled_image(draw, window, parts.input_size(draw, window, window.kernel if rank == 3 else None), FOR_SUMS)
    options["count_include_pad"] = not draw.chance("padding left out")
    if rank > 1:
        options["divisor_override"] = draw.pick("divisor", (None, 1, 2, 7, -3), (12, 1, 1, 1, 1))
    return Call((_unbatch(draw, x), spelled(draw, window.kernel)), options)


def _lp_pool(draw: Draw, rank: int) -> Call:
    window, options = _pool_window(draw, rank, padded=False)
    power = draw.pick("power", (2, 1, 3, 4, 2.0, 1.5, math.inf), (3, 2, 2, 1, 1, 1, 1))
    size = parts.input_size(draw, window, window.kernel if rank == 3 else None)
    x = _unbatch(draw, parts.pooled_image(draw, window, size, FOR_ODD_ROOTS if power in (3, 1.5) else FOR_SUMS))
    args = (x, power, window.kernel[0] if rank == 1 else spelled(draw, window.kernel))
    y = getattr(torch, f"lp_pool{rank}d")(*args, **options)
    # The gradient is open at a result of 0 or NaN, and near 0 rounding decides whether a result is 0.
    settled = parts.is_finite(x) and np.abs(y).min() > max(1e-6 * np.abs(y).max(), SMALLEST_BASE)
    return Call(args, options, gradients=settled, contiguous=_fragile(x, rank))


def _adaptive_avg_pool(draw: Draw) -> Call:
    x, bins = _adaptive(draw, FOR_SUMS)
    return Call((_unbatch(draw, x), bins))


def _adaptive_max_pool(draw: Draw) -> Call:
    return _maximum(draw, *_adaptive(draw, FOR_MAXIMA), {})


def _max_unpool(draw: Draw) -> Call:
    window, options = _pool_window(draw, 2, ceil=False)
    size = parts.input_size(draw, window)
    pooled = known(window.output(size))
    if draw.chance("output size"):
        less = parts.cells(draw, [step - 1 for step in window.stride], "cut")
        size = tuple(n - cut for n, cut in zip(size, less, strict=True))
        options["output_size"] = (
            (parts.batch(draw), parts.channels(draw), *size) if draw.chance("full size", 0.3) else size
        )
    else:
        size = known(window.smallest_input(pooled))
    draw.require(min(size) > 0)
    draw.afford(parts.batch(draw), parts.channels(draw), *size)
    x = parts.image(draw, pooled, FOR_SUMS)
    planes = x.reshape(-1, math.prod(pooled))
    indices = draw.generator("indices").integers(0, math.prod(size), planes.shape)
    # Which of several different values lands on one index is open, so repeats carry equal ones.
    unpooled = np.zeros((len(planes), math.prod(size)), x.dtype)
    np.put_along_axis(unpooled, indices, planes, axis=1)
    x = np.take_along_axis(unpooled, indices, axis=1).reshape(x.shape)
    args = (_unbatch(draw, x), _unbatch(draw, indices.reshape(x.shape)), spelled(draw, window.kernel))
    # PyTorch's gradient flattens the indices with `view`, which fails on some strides.
    if draw.chance("indices in any layout", 0.25):
        return Call(args, options, gradients=False)
    return Call(args, options, contiguous=("indices",))


def _unfold(draw: Draw) -> Call:
    window, size, options = _patches(draw)
    return Call((_unbatch(draw, parts.image(draw, size, FOR_SUMS)), spelled(draw, window.kernel)), options)


def _fold(draw: Draw) -> Call:
    window, size, options = _patches(draw)
    draw.afford(parts.batch(draw), parts.channels(draw), *size)
    rows = parts.channels(draw) * math.prod(window.kernel)
    x = parts.image(draw, [math.prod(known(window.output(size)))], FOR_SUMS, depth=rows)
    return Call((_unbatch(draw, x), spelled(draw, size), spelled(draw, window.kernel)), options)


def _local_response_norm(draw: Draw) -> Call:
    x, k, alpha, beta = parts.normalisation(draw, draw.pick("rank", (1, 2, 3)))
    options = {"alpha": alpha, "beta": beta, "k": k}
    # PyTorch merges a volume's last two axes with `view`, which fails on some strides.
    args = (x, draw.count("width", 6, 12))
    return Call(args, options, gradients=parts.is_finite(x), least_scale=1, contiguous=("input",) * (x.ndim == 5))


def _pool_window(
    draw: Draw, rank: int, dilated: bool = False, padded: bool = True, ceil: bool = True
) -> tuple[Window, dict[str, Any]]:
    window, options = parts.sliding(draw, rank, dilated), {}
    if draw.chance("own stride", 0.75):
        options["stride"] = spelled(draw, window.stride)
    else:
        window = replace(window, stride=window.kernel)
    if padded:
        padding = parts.cells(draw, [k // 2 for k in window.kernel])
        window, options = replace(window, padding=parts.both_sides(padding)), options | _options(draw, padding=padding)
    if ceil and draw.chance("ceil mode", 0.45):
        window, options["ceil_mode"] = replace(window, rounding="ceil"), True
    return window, options


def _maximum(draw: Draw, x: Array, size: Any, options: dict[str, Any]) -> Call:
    # Which of several NaNs takes the index and the gradient is open.
    settled = draw.kind != NANS[1]
    options = options | {"return_indices": draw.chance("indices", 0.4)}
    return Call((_unbatch(draw, x), size), options, gradients=settled, indices=settled)


def _adaptive(draw: Draw, kinds: tuple[str, ...]) -> tuple[Array, Any]:
    size, bins = draw.per_axis("size", [9, 9], 300), draw.per_axis("bins", [5, 5], 40)
    draw.afford(parts.batch(draw), parts.channels(draw), *map(max, size, bins))
    kept = draw.pick("kept axis", (None, 0, 1), (8, 1, 1))
    with_none = tuple(None if axis == kept else count for axis, count in enumerate(bins))
    return parts.image(draw, size, kinds), spelled(draw, bins) if kept is None else with_none


def _patches(draw: Draw) -> tuple[Window, tuple[int, ...], dict[str, Any]]:
    padding = parts.cells(draw, [3, 3])
    window = replace(parts.sliding(draw, 2), padding=parts.both_sides(padding))
    size = parts.input_size(draw, window)
    parts.afford_windows(draw, window, size, parts.channels(draw), math.prod(window.kernel))
    return window, size, _options(draw, dilation=window.dilation, padding=padding, stride=window.stride)


def _options(draw: Draw, **per_axis: tuple[int, ...]) -> dict[str, Any]:
    return {name: spelled(draw, values) for name, values in per_axis.items()}


def _fragile(x: Array, rank: int) -> tuple[str, ...]:
    """PyTorch's max_pool3d refuses an unbatched volume whose strides look like those of a channels-last image."""
    return ("input", "dy") if (rank, x.ndim) == (3, 4) else ()


def _unbatch(draw: Draw, x: Array) -> Array:
    return x[0] if len(x) == 1 and draw.chance("unbatched", 0.25) else x


RECIPES: dict[str, Recipe] = {
    **parts.at_ranks("conv{}d", _conv),
    **parts.at_ranks("conv_transpose{}d", _conv_transpose),
    **parts.at_ranks("max_pool{}d", _max_pool),
    **parts.at_ranks("avg_pool{}d", _avg_pool),
    **parts.at_ranks("lp_pool{}d", _lp_pool),
    "adaptive_avg_pool2d": _adaptive_avg_pool,
    "adaptive_max_pool2d": _adaptive_max_pool,
    "max_unpool2d": _max_unpool,
    "unfold": _unfold,
    "fold": _fold,
    "local_response_norm": _local_response_norm,
}
