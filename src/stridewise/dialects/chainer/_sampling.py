"""Resizing, grids, regions, and the convolutions whose taps or weights vary."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import PerAxis, SizeArgument
from stridewise.core.dims import ceil_div, product
from stridewise.core.dtypes import FLOAT64, float_result
from stridewise.core.messages import quoted
from stridewise.core.node import Value
from stridewise.dialects._resizing import nearest
from stridewise.dialects._shared import check_shape, of_rank
from stridewise.dialects.chainer._windows import max_pooling_2d
from stridewise.ops.array.casts import cast
from stridewise.ops.array.reshape import moveaxis, reshape
from stridewise.ops.array.slicing import concatenate
from stridewise.ops.sampling.convolutions import deform_conv, local_conv
from stridewise.ops.sampling.grids import affine_grid, grid_sample
from stridewise.ops.sampling.regions import roi_align, roi_pool
from stridewise.ops.window.avg_pool import avg_pool
from stridewise.ops.window.blocks import depth_to_space, space_to_depth
from stridewise.ops.window.resize import resize


def resize_images(
    x: ArrayLike, output_shape: SizeArgument, *, mode: str = "bilinear", align_corners: bool = True
) -> Value:
    """Resize to `output_shape`. The mode "nearest" ignores `align_corners`."""
    name = "resize_images"
    image, size = of_rank(name, "x", x, 4), arguments.sizes(name, "output_shape", output_shape, 2)
    if arguments.choice(name, "mode", mode, ("bilinear", "nearest")) == "nearest":
        return nearest(image, (2, 3), size, "asymmetric", precision=FLOAT64)
    is_aligned = arguments.flag(name, "align_corners", align_corners)
    return resize(image, size, coordinates="align_corners" if is_aligned else "half_pixel")


def depth2space(X: ArrayLike, r: int) -> Value:
    """Spread the channels, which are (r, r, C), over blocks of cells."""
    return depth_to_space(of_rank("depth2space", "X", X, 4), arguments.integer("depth2space", "r", r))


def space2depth(X: ArrayLike, r: int) -> Value:
    """The inverse of `depth2space`."""
    return space_to_depth(of_rank("space2depth", "X", X, 4), arguments.integer("space2depth", "r", r))


def spatial_transformer_grid(theta: ArrayLike, output_shape: SizeArgument, *, use_cudnn: Any = None) -> Value:
    """The grid (N, 2, H, W) of the matrices `theta`, (N, 2, 3). -1 and 1 are the centres of the end cells."""
    name = "spatial_transformer_grid"
    matrices, size = of_rank(name, "theta", theta, 3), arguments.sizes(name, "output_shape", output_shape, 2)
    check_shape(name, "theta", matrices.shape, (matrices.shape[0], 2, 3))
    grid = affine_grid(matrices, size, align_corners=True)
    for column, cells in enumerate(reversed(size)):
        if cells == 1:  # A single cell lies at -1, and not at 0.
            grid = grid - matrices[:, None, None, :, column]
    return moveaxis(grid, -1, 1).copy()


def spatial_transformer_sampler(x: ArrayLike, grid: ArrayLike, *, use_cudnn: Any = None) -> Value:
    """Linear samples at the points of `grid`, (N, 2, H, W), with zeros outside."""
    name = "spatial_transformer_sampler"
    image, points = of_rank(name, "x", x, 4), of_rank(name, "grid", grid, 4)
    check_shape(name, "grid", points.shape, (image.shape[0], 2, *points.shape[2:]))
    return grid_sample(image, moveaxis(points, 1, -1), align_corners=True)


def spatial_pyramid_pooling_2d(
    x: ArrayLike, pyramid_height: int, pooling: str | None = None, *, use_cudnn: Any = None
) -> Value:
    """(N, C * bins, 1, 1): maxima in 1, 2, 4 and so on bins along each axis. The bins are equal, and padded."""
    name = "spatial_pyramid_pooling_2d"
    image, levels = of_rank(name, "x", x, 4), []
    if pooling != "max":
        raise ValueError(f"{name}: pooling must be 'max', but is {quoted(pooling)}")
    if not all(isinstance(n, int) for n in image.shape[2:]):
        raise ValueError(f"{name}: needs known sizes, but x has shape {image.shape}; use sw.spatial_pyramid_pool")
    for level in range(arguments.integer(name, "pyramid_height", pyramid_height, most=31)):
        kernel = [int(ceil_div(n, 2**level)) for n in image.shape[2:]]
        pad = [(k * 2**level - n) // 2 for k, n in zip(kernel, image.shape[2:], strict=True)]
        y = max_pooling_2d(image, kernel, pad=pad)
        levels.append(reshape(y, (y.shape[0], product(y.shape[1:]), 1, 1)))
    return concatenate(levels, 1)


def roi_pooling_2d(x: ArrayLike, rois: ArrayLike, outh: int, outw: int, spatial_scale: float) -> Value:
    """The largest cell in each bin. A row of `rois` is (image, x1, y1, x2, y2), and a tie rounds to the even cell."""
    name = "roi_pooling_2d"
    rows, scale = of_rank(name, "rois", rois, 2), arguments.real(name, "spatial_scale", spatial_scale)
    cells = concatenate([rows[:, :1], np.rint(rows[:, 1:] * scale)], 1)
    return roi_pool(of_rank(name, "x", x, 4), cells, (outh, outw))


def roi_average_align_2d(
    x: ArrayLike,
    rois: ArrayLike,
    roi_indices: ArrayLike,
    outsize: PerAxis,
    spatial_scale: float,
    sampling_ratio: Any = None,
) -> Value:
    """The mean of linear samples in each bin. A row of `rois` is (y1, x1, y2, x2)."""
    name = "roi_average_align_2d"
    corners, owners = of_rank(name, "rois", rois, 2), of_rank(name, "roi_indices", roi_indices, 1)
    check_shape(name, "rois", corners.shape, (owners.shape[0], 4))
    columns = cast(owners[:, None], float_result(corners.dtype, np.dtype("f4"))), corners[:, 1::-1], corners[:, :1:-1]
    image, rows = of_rank(name, "x", x, 4), concatenate(columns, 1)
    bins, ratios = arguments.per_axis(name, "outsize", outsize, 2), arguments.entries(name, "ratio", sampling_ratio, 2)
    if ratios == (None, None):
        return roi_align(image, rows, bins, spatial_scale=spatial_scale)
    if None in ratios:
        raise ValueError(f"{name}: sampling_ratio is {ratios}, but None is offered only for both axes at once")
    down, across = arguments.per_axis(name, "sampling_ratio", ratios, 2)
    if down == across:
        return roi_align(image, rows, bins, spatial_scale=spatial_scale, sampling_ratio=down)
    samples = roi_align(image, rows, (bins[0] * down, bins[1] * across), spatial_scale=spatial_scale, sampling_ratio=1)
    return avg_pool(samples, (down, across))


def deformable_convolution_2d_sampler(
    x: ArrayLike, offset: ArrayLike, W: ArrayLike, b: ArrayLike | None = None, stride: PerAxis = 1, pad: PerAxis = 0
) -> Value:
    """A convolution whose taps move. The channels of `offset` are every tap's dx, and then every tap's dy."""
    name = "deformable_convolution_2d_sampler"
    moves, w = of_rank(name, "offset", offset, 4), of_rank(name, "W", W, 4)
    (batch, _, *out), taps = moves.shape, product(w.shape[2:])
    check_shape(name, "offset", moves.shape, (batch, 2 * taps, *out))
    paired = reshape(moveaxis(reshape(moves, (batch, 2, taps, *out))[:, ::-1], 1, 2), moves.shape)
    cells = arguments.per_axis(name, "pad", pad, 2, least=0)
    return deform_conv(of_rank(name, "x", x, 4), paired, w, b, stride=stride, padding=cells)


def local_convolution_2d(x: ArrayLike, W: ArrayLike, b: ArrayLike | None = None, stride: PerAxis = 1) -> Value:
    """A convolution with separate weights at each output: `W` is (C_out, oh, ow, C_in, kh, kw), `b` (C_out, oh, ow)."""
    name = "local_convolution_2d"
    return local_conv(of_rank(name, "x", x, 4), W, b if b is None else of_rank(name, "b", b, 3), stride=stride)
