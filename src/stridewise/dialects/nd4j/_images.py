"""Resizing, patches, blocks and boxes. Images have their channels last."""

import math
from collections.abc import Sequence

from stridewise.core import arguments
from stridewise.core.dims import Shape
from stridewise.core.dtypes import FLOAT32, is_float, native_order
from stridewise.core.node import Value
from stridewise.dialects._resizing import METHODS, resize_image
from stridewise.dialects.nd4j._request import Request, named
from stridewise.dialects.tensorflow import image
from stridewise.ops.array.casts import cast
from stridewise.ops.window.blocks import depth_to_space, space_to_depth

_METHOD_OF = {"resize_bilinear": "bilinear", "resize_nearest_neighbor": "nearest", "resize_bicubic": "bicubic"}


@named(*_METHOD_OF)
def _resize(request: Request) -> Value:
    is_aligned, is_centred = request.flag(0), request.flag(1)
    if is_aligned and is_centred:
        raise ValueError(f"{request.name}: bargs may ask for aligned corners or for half-pixel centres, but not both")
    (x,), method = request.take("x"), _METHOD_OF[request.name]
    coordinates = "align_corners" if is_aligned else "half_pixel" if is_centred else "asymmetric"
    return resize_image(
        request.name, cast(x, FLOAT32) if method == "bicubic" else x, _size(request), method, coordinates
    )


@named("resize_area")
def _resize_area(request: Request) -> Value:
    x, coordinates = cast(request.take("x")[0], FLOAT32), "align_corners" if request.flag(0) else "asymmetric"
    return resize_image(request.name, x, _size(request), "area", coordinates)


@named("resize_images")
def _resize_images(request: Request) -> Value:
    (x,), count = request.take("x"), len(request.inputs)
    codes = request.listed(2, "the method") if count > 2 else request.integers()[2 * (count == 1) :]
    size, method = _in_proportion(request, x, 1), _method(request, codes, 4)
    coordinates = "align_corners" if request.flag(0) else "asymmetric"
    return resize_image(request.name, cast(x, FLOAT32), size, method, coordinates)


@named("image_resize")
def _image_resize(request: Request) -> Value:
    x, _ = request.take("x", "size")
    method = _method(request, request.integers(), len(METHODS))
    if len(request.iargs) > 1 or request.targs or len(request.bargs) > 2:
        raise ValueError(f"{request.name}: takes only the method and two flags, and not the options of later releases")
    return image.resize(x, _in_proportion(request, x, 0), method, antialias=request.flag(1))


@named("crop_and_resize")
def _crop_and_resize(request: Request) -> Value:
    x, boxes, owners, _ = request.take("x", "boxes", "indices", "size")
    method, fill = _method(request, request.integers(), 2), request.real(0, "the value outside", 0.0)
    if not is_float(x.dtype):
        raise TypeError(f"{request.name}: x has dtype {x.dtype}; convert it to a float type")
    crops = image.crop_and_resize(x, boxes, owners, request.listed(3, "size"), method, fill)
    return cast(crops, native_order(x.dtype))


@named("extract_image_patches")
def _extract_patches(request: Request) -> Value:
    meanings = ("kH", "kW", "sH", "sW", "dH", "dW", "SAME or not")
    *numbers, is_same = (request.integer(position, meaning) for position, meaning in enumerate(meanings))
    sizes, strides, rates = ([1, *numbers[first : first + 2], 1] for first in (0, 2, 4))
    (x,) = request.take("x", ndim=4)
    return image.extract_patches(x, sizes, strides, rates, "SAME" if is_same else "VALID")


@named("depth_to_space", "space_to_depth")
def _blocks(request: Request) -> Value:
    move = depth_to_space if request.name == "depth_to_space" else space_to_depth
    (x,), block = request.take("x", ndim=4), request.integer(0, "the block's size")
    return move(x, block, channels_last=request.integer(1, "the data format") == 1)


@named("non_max_suppression", "non_max_suppression_v3")
def _non_max_suppression(request: Request) -> Value:
    (boxes, scores), extras = request.take("boxes", "scores"), [value.reshape(()) for value in request.inputs[2:5]]
    most = request.listed(2, "the most boxes")[0] if extras else request.integer(0, "the most boxes")
    overlap = extras[1] if extras[1:] else request.real(0, "the overlap's threshold", 0.5)
    least = extras[2] if extras[2:] else request.real(1, "the score's threshold", -math.inf)
    return image.non_max_suppression(boxes, scores, most, overlap, least)


def _size(request: Request) -> Shape:
    if len(request.inputs) > 1:
        return arguments.sizes(request.name, "size", request.listed(1, "size"), 2)
    return arguments.sizes(request.name, "size", (request.integer(0, "the height"), request.integer(1, "the width")), 2)


def _in_proportion(request: Request, x: Value, flag_at: int) -> Shape:
    """The size, whose width a flag replaces by that which keeps the aspect ratio."""
    height, width = _size(request)
    if not request.flag(flag_at) or x.ndim < 3:
        return height, width
    if not all(isinstance(n, int) and n > 0 for n in x.shape[-3:-1]):
        raise ValueError(f"{request.name}: keeping the aspect ratio needs known sizes, but x has shape {x.shape}")
    return height, math.ceil(height / (x.shape[-3] / x.shape[-2]))


def _method(request: Request, codes: Sequence[int], count: int) -> str:
    offered, code = dict(enumerate(list(METHODS)[:count])), codes[0] if codes else 0
    if code not in offered:
        raise ValueError(f"{request.name}: the method is {code}, but the codes are {offered}")
    return offered[code]
