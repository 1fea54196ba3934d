"""Calls of the dialects' functions that have no window: sampling, normalisation, activations and attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.testing.auditing.calls import parts
from stridewise.testing.auditing.calls.parts import Call, Recipe, spelled
from stridewise.testing.auditing.draws import DISTINCT, FOR_SUMS, Array, Draw

# Where neighbours are subtracted, large values with small differences would leave only rounding.
SCATTERED = ("fractions", "negative")

BLENDS = {1: ("linear",), 2: ("bilinear", "bicubic"), 3: ("trilinear",)}


def _size(draw: Draw, rank: int, name: str = "size", least: int = 1) -> tuple[int, ...]:
    return draw.per_axis(name, [7 if rank < 3 else 4] * rank, 30, least)


def _between(draw: Draw, name: str, shape: Sequence[int], low: float, high: float) -> Array:
    draw.afford(*shape)
    return draw.generator(name).uniform(low, high, shape).astype(draw.dtype)


def _afford(draw: Draw, size: Sequence[int]) -> None:
    draw.afford(parts.batch(draw), parts.channels(draw), *size)


def _require_clear_edges(draw: Draw, size: Sequence[int], out: Sequence[int], shift: float) -> None:
    """Where an output lies on the edge between two cells, PyTorch's rounding depends on the type and the layout."""
    for n, m in zip(size, out, strict=True):
        places = (np.arange(m) + shift) * n
        draw.require(float(np.float32(n / m)) == n / m or (places[places > 0] % m).all())


def _interpolate(draw: Draw) -> Call:
    rank = draw.pick("rank", (2, 1, 3), (3, 1, 1))
    mode, size = draw.pick("mode", ("nearest", "nearest-exact", *BLENDS[rank], "area")), _size(draw, rank)
    options: dict[str, Any] = {"mode": mode}
    if draw.chance("by a scale"):
        scales = tuple(draw.pick(f"scale {axis}", (2.0, 0.5, 1.0, 1.25, 2.5, 0.75)) for axis in range(rank))
        out = tuple(math.floor(n * scale) for n, scale in zip(size, scales, strict=True))
        draw.require(all(m and (m not in (n, 2 * n) or m == n * s) for n, m, s in zip(size, out, scales, strict=True)))
        options |= {"scale_factor": scales, "recompute_scale_factor": draw.pick("recompute", (None, True))}
    else:
        options["size"] = spelled(draw, out := _size(draw, rank, "result"))
    if mode in BLENDS[rank]:
        options["align_corners"] = draw.pick("corners", (None, True, False))
        options["antialias"] = rank == 2 and draw.chance("antialias", 0.4)
        draw.require(out[-1] > 1 or not options["antialias"])  # PyTorch misreads a single column.
    elif mode != "area":
        _require_clear_edges(draw, size, out, 0.5 * (mode == "nearest-exact"))
    _afford(draw, list(map(max, size, out)))
    return Call((parts.image(draw, size, DISTINCT),), options, selects=mode.startswith("nearest"))


def _resize_images(draw: Draw) -> Call:
    size, out = _size(draw, 2), _size(draw, 2, "result")
    _afford(draw, list(map(max, size, out)))
    options = {"mode": draw.pick("mode", ("bilinear", "nearest")), "align_corners": not draw.chance("centres")}
    return Call((parts.image(draw, size, DISTINCT), out), options)


def _points(draw: Draw, rank: int) -> tuple[Array, Array]:
    x, out = parts.image(draw, _size(draw, rank, least=2), SCATTERED), _size(draw, rank, "result")
    _afford(draw, out)
    return x, _between(draw, "grid", (len(x), *out, rank), -1.5, 1.5)


def _grid_sample(draw: Draw) -> Call:
    rank = draw.pick("rank", (2, 3), (3, 1))
    options = {
        "mode": draw.pick("mode", ("bilinear", "nearest", "bicubic")[: 5 - rank]),
        "padding_mode": draw.pick("padding", ("zeros", "border", "reflection")),
        "align_corners": draw.chance("corners"),
    }
    return Call(_points(draw, rank), options, selects=True, least_scale=1)


def _transformer_sampler(draw: Draw) -> Call:
    x, grid = _points(draw, 2)
    return Call((x, np.moveaxis(grid, -1, 1).copy()), selects=True, least_scale=1)


def _matrices(draw: Draw, rank: int, least: int) -> tuple[Array, tuple[int, ...]]:
    size = _size(draw, rank, least=least)
    draw.afford(parts.batch(draw), rank, *size)
    return draw.input((parts.batch(draw), rank, rank + 1), SCATTERED), size


def _affine_grid(draw: Draw) -> Call:
    is_aligned = draw.chance("corners")
    theta, size = _matrices(draw, draw.pick("rank", (2, 3)), 1 + is_aligned)
    return Call((theta, (len(theta), 1, *size)), {"align_corners": is_aligned}, least_scale=1)


def _blocks(deepens: bool, last: bool = False, least: int = 1) -> Recipe:
    def recipe(draw: Draw) -> Call:
        block, size, depth = draw.count("block", 3, 5, least), _size(draw, 2), parts.channels(draw)
        size, depth = ((size[0] * block, size[1] * block), depth) if deepens else (size, depth * block**2)
        return Call((parts.image(draw, size, FOR_SUMS, last, depth), block))

    return recipe


def _regions(draw: Draw) -> tuple[Array, Array, Array, tuple[int, ...], float]:
    """x, the boxes with x first, their images, the bins and the scale."""
    x, count = parts.image(draw, _size(draw, 2), DISTINCT), draw.count("boxes", 3, 20)
    bins, scale = draw.per_axis("bins", [3, 3], 8), draw.pick("scale", (1.0, 0.5, 0.25))
    draw.afford(count, x.shape[1], *bins)
    shares = np.sort(_between(draw, "boxes", (count, 2, 2), -0.2, 1.2), axis=1)
    boxes = (shares * x.shape[:1:-1] / scale).reshape(count, 4).astype(draw.dtype)
    return x, boxes, draw.generator("images").integers(len(x), size=count, dtype=np.int32), bins, scale


def _roi_pooling(draw: Draw) -> Call:
    x, boxes, images, bins, scale = _regions(draw)
    draw.require(not draw.chance("an earlier call", 0.1))  # That doubles every float, and so the images' numbers.
    draw.require(all(n & (n - 1) == 0 for n in bins))  # Otherwise rounding decides where a bin ends.
    return Call((x, np.column_stack([images.astype(draw.dtype), boxes]), *bins, scale), gradients=False)


def _roi_align(draw: Draw) -> Call:
    x, boxes, images, bins, scale = _regions(draw)
    options = {"sampling_ratio": draw.pick("samples", (None, 2, (1, 3)))}
    call = x, boxes[:, [1, 0, 3, 2]].copy(), images, spelled(draw, bins), scale
    return Call(call, options, gradients=False, least_scale=float(np.abs(x).max()))


def _pyramid(draw: Draw) -> Call:
    return Call((parts.image(draw, _size(draw, 2), DISTINCT), draw.count("levels", 3)), {"pooling": "max"})


def _deformable(draw: Draw) -> Call:
    kernel, stride, pad = (draw.per_axis(name, [3, 3]) for name in ("kernel", "stride", "padding"))
    x = parts.image(draw, [n + k for n, k in zip(_size(draw, 2), kernel, strict=True)], SCATTERED)
    out = [(n + 2 * p - k) // s + 1 for n, p, k, s in zip(x.shape[2:], pad, kernel, stride, strict=True)]
    _afford(draw, [*out, *kernel])
    offset = _between(draw, "offset", (len(x), 2 * math.prod(kernel), *out), -2, 2)
    w = draw.operand("weights", (parts.channels(draw, "filters"), x.shape[1], *kernel))
    options = {"stride": spelled(draw, stride), "pad": spelled(draw, pad)}
    return Call((x, offset, w, *parts.bias(draw, (1, 1, len(w)))), options, selects=True, least_scale=1)


def _local(draw: Draw) -> Call:
    kernel, stride, out = (draw.per_axis(name, [3, 3]) for name in ("kernel", "stride", "result"))
    x = parts.image(draw, [(m - 1) * s + k for m, s, k in zip(out, stride, kernel, strict=True)], DISTINCT)
    w = draw.operand("weights", (parts.channels(draw, "filters"), *out, x.shape[1], *kernel))
    bias = (draw.operand("bias", w.shape[:3]),) if draw.chance("bias") else ()
    return Call((x, w, *bias), {"stride": spelled(draw, stride)})


def _features(draw: Draw, depth: int | None = None) -> tuple[Array, Array, Array]:
    """x, and a scale and a bias for each channel."""
    x = parts.image(draw, _size(draw, draw.pick("rank", (2, 1, 3)), least=3), SCATTERED, depth=depth)
    return x, draw.operand("scale", x.shape[1:2]), draw.operand("bias", x.shape[1:2])


def _normalising(draw: Draw, *args: Any) -> Call:
    return Call(args, {"eps": draw.pick("eps", (1e-5, 2e-5, 0.01))}, least_scale=10)


def _group_norm(draw: Draw) -> Call:
    groups = draw.count("groups", 3, 9)
    x, scale, bias = _features(draw, groups * parts.channels(draw))
    return _normalising(draw, x, groups, scale, bias)


def _instance_norm(draw: Draw) -> Call:
    x, scale, bias = _features(draw)
    return _normalising(draw, x, *((None, None, scale, bias) if draw.chance("affine") else ()))


def _batch_norm(draw: Draw, is_fixed: bool = False) -> Call:
    x = _features(draw)[0]
    kept = draw.pick("kept axes", ((1,), (x.ndim - 1,), (1, 2), (1, x.ndim - 1)) if x.ndim > 3 else ((1,), (2,)))
    shape = [x.shape[axis] for axis in kept]
    draw.require(x.size > 2 * math.prod(shape))
    vectors = [draw.operand(name, shape) for name in ("gamma", "beta", "mean")[: 2 + is_fixed]]
    call = _normalising(draw, x, *vectors, *[_between(draw, "variance", shape, 0.5, 2)] * is_fixed)
    if kept not in ((1,), (1, 2)):
        call.kwargs["axis"] = tuple(axis for axis in range(x.ndim) if axis not in kept)
    return call


def _activation(**choices: Sequence[float]) -> Recipe:
    def recipe(draw: Draw) -> Call:
        options = {name: draw.pick(name, values) for name, values in choices.items()}
        return Call((parts.image(draw, _size(draw, 1), SCATTERED),), options, least_scale=1)

    return recipe


def _prelu(draw: Draw, any_axes: bool) -> Call:
    x = parts.image(draw, _size(draw, 2), SCATTERED)
    shape = x.shape[1 : 1 + draw.count("axes of the slopes", 3 if any_axes else 1, least=0)]
    return Call((x, draw.operand("slopes", shape or (() if any_axes else (1,)))))


def _top_k(draw: Draw, any_axis: bool) -> Call:
    x = parts.image(draw, _size(draw, 1), DISTINCT)
    axis = draw.pick("axis", (-1, 1)) if any_axis else -1
    options = {"dim": axis, "largest": not draw.chance("smallest")} if any_axis else {}
    return Call((x, min(draw.count("k", 4, 40), x.shape[axis])), options)


def _attention(draw: Draw) -> Call:
    heads, shared = draw.count("heads", 3), draw.count("heads that share", 3)
    queries, keys, depth = (draw.count(name, 6, 70) for name in ("queries", "keys", "depth"))
    q = draw.input((parts.batch(draw), heads * shared, queries, depth), SCATTERED[:1])
    leading = len(q) if draw.chance("a batch of keys", 0.8) else 1, heads
    k, v = draw.operand("keys", (*leading, keys, depth)), draw.operand("values", (*leading, keys, depth))
    hidden = draw.pick("mask", ("none", "causal", "bools", "floats"))
    mask = _between(draw, "mask", (queries, keys), -2, 2)
    masks = {"bools": (mask >= mask.mean(1, keepdims=True),), "floats": (mask,)}.get(hidden, ())
    options = {"is_causal": hidden == "causal", "scale": draw.pick("scale", (None, 0.3)), "enable_gqa": shared > 1}
    return Call((q, k, v, *masks), options, least_scale=1)


def _stft(draw: Draw) -> Call:
    length = draw.count("frame", 12, 70, least=4)
    x = draw.input((parts.batch(draw), length + draw.count("size", 20, 300)), SCATTERED)
    hop, width = draw.count("hop", 5, 20), length - min(draw.count("unused", 3, least=0), length - 1)
    draw.afford(x.size, length / hop)
    window = (draw.operand("window", (width,)),) if draw.chance("window", 0.8) else ()
    options = {
        "center": not draw.chance("uncentred", 0.3),
        "pad_mode": draw.pick("padding", ("reflect", "constant", "replicate", "circular")),
        "normalized": draw.chance("normalised"),
        "onesided": draw.pick("sides", (None, False)),
        "return_complex": False,
    }
    return Call((x, length, hop, width, *window), options, least_scale=1)


RECIPES: dict[str, Recipe] = {
    "torch.interpolate": _interpolate,
    "torch.grid_sample": _grid_sample,
    "torch.affine_grid": _affine_grid,
    "torch.pixel_shuffle": _blocks(deepens=False),
    "torch.pixel_unshuffle": _blocks(deepens=True),
    "torch.group_norm": _group_norm,
    "torch.instance_norm": _instance_norm,
    "torch.leaky_relu": _activation(negative_slope=(0.01, 0.3)),
    "torch.prelu": lambda draw: _prelu(draw, any_axes=False),
    "torch.elu": _activation(alpha=(1.0, 0.4)),
    "torch.softplus": _activation(beta=(1.0, 3.0), threshold=(20.0, 1.0)),
    "torch.topk": lambda draw: _top_k(draw, any_axis=True),
    "torch.scaled_dot_product_attention": _attention,
    "torch.stft": _stft,
    "tensorflow.depth_to_space": _blocks(deepens=False, last=True, least=2),
    "tensorflow.space_to_depth": _blocks(deepens=True, last=True, least=2),
    "tensorflow.leaky_relu": _activation(alpha=(0.25, 0.5)),  # TensorFlow rounds it to float32.
    "tensorflow.elu": _activation(),
    "tensorflow.softplus": _activation(),
    "tensorflow.top_k": lambda draw: _top_k(draw, any_axis=False),
    "chainer.resize_images": _resize_images,
    "chainer.depth2space": _blocks(deepens=False),
    "chainer.space2depth": _blocks(deepens=True),
    "chainer.spatial_transformer_grid": lambda draw: Call(_matrices(draw, 2, 1), least_scale=1),
    "chainer.spatial_transformer_sampler": _transformer_sampler,
    "chainer.spatial_pyramid_pooling_2d": _pyramid,
    "chainer.roi_pooling_2d": _roi_pooling,
    "chainer.roi_average_align_2d": _roi_align,
    "chainer.deformable_convolution_2d_sampler": _deformable,
    "chainer.local_convolution_2d": _local,
    "chainer.batch_normalization": _batch_norm,
    "chainer.fixed_batch_normalization": lambda draw: _batch_norm(draw, is_fixed=True),
    "chainer.group_normalization": _group_norm,
    "chainer.leaky_relu": _activation(slope=(0.2, 0.01)),
    "chainer.prelu": lambda draw: _prelu(draw, any_axes=True),
    "chainer.elu": _activation(alpha=(1.0, 0.4)),
    "chainer.softplus": _activation(beta=(1.0, 3.0)),
}
