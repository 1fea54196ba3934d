"""The sampling ops, a point at a time. Nothing here is shared with the package."""

import itertools
import math

import numpy as np


def planar(function):
    """Gives a reference for (N, C, *space) the argument `channels_last`."""

    def in_either_layout(x, *args, channels_last=False, **options):
        y = function(np.moveaxis(x, -1, 1) if channels_last else x, *args, **options)
        return np.moveaxis(y, 1, -1) if channels_last and y.ndim > 2 else y

    return in_either_layout


def keys(distance, a=-0.75):
    if distance <= 1:
        return (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return a * (distance**3 - 5 * distance**2 + 8 * distance - 4)


def value_at(image, point, mode="linear", padding_mode="zeros"):
    """Of a (C, *space) image, which is padded as far as the point needs."""
    for at in point:
        reach = int(abs(at)) + 4
        widths = [(0, 0), (reach, reach)] + [(0, 0)] * (image.ndim - 2)
        padded = np.pad(image, widths, "constant" if padding_mode == "zeros" else padding_mode)
        low = math.floor(at)
        weights = {
            "nearest": {round(at): 1},
            "linear": {low: low + 1 - at, low + 1: at - low},
            "cubic": {cell: keys(abs(at - cell)) for cell in range(low - 1, low + 3)},
        }[mode]
        image = sum(weight * padded[:, cell + reach] for cell, weight in weights.items())
    return image


@planar
def grid_sample(x, grid, align_corners=False, **options):
    y, sizes = np.zeros((*x.shape[:2], *grid.shape[1:-1])), np.array(x.shape[2:])
    for n, *place in np.ndindex(grid.shape[:-1]):
        share = (grid[n, *place][::-1] + 1) / 2
        y[n, :, *place] = value_at(x[n], share * (sizes - 1) if align_corners else share * sizes - 0.5, **options)
    return y


def affine_grid(theta, size, align_corners=False):
    axes = [np.linspace(-1, 1, n) * (n > 1) * (1 if align_corners else (n - 1) / n) for n in size]
    own = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(size)], -1)
    return np.einsum("nij,...j->n...i", theta, own)


def _regions(x, rois, size, spatial_scale, pool):
    size, rank = np.array(size), x.ndim - 2
    y = np.zeros((len(rois), x.shape[1], *size))
    for k, (image, *corners) in enumerate(rois.astype(float)):
        start, end = np.reshape(corners, (2, rank))[:, ::-1] * spatial_scale
        for place in np.ndindex(*size):
            y[k, :, *place] = pool(x[round(image)], start, end, np.array(place), size)
    return y


@planar
def roi_align(x, rois, size, spatial_scale=1.0, sampling_ratio=0, aligned=False, mode="avg"):
    def pool(image, start, end, place, bins):
        step = (end - start if aligned else np.maximum(end - start, 1)) / bins
        counts = [sampling_ratio or max(math.ceil(length), 0) for length in step]
        space, values = np.array(image.shape[1:]), []
        for sample in np.ndindex(*counts):
            at = start - 0.5 * aligned + (place + (np.array(sample) + 0.5) / counts) * step
            is_inside, at = np.all((at >= -1) & (at <= space)), np.clip(at, 0, space - 1)
            corners = (np.floor(at).astype(int) + corner for corner in itertools.product((0, 1), repeat=len(at)))
            terms = [image[:, *np.minimum(cell, space - 1)] * np.prod(1 - abs(at - cell)) for cell in corners]
            values.append((np.sum if mode == "avg" else np.max)(terms, axis=0) * is_inside)
        return (np.mean if mode == "avg" else np.max)(values, axis=0) if values else 0

    return _regions(x, rois, size, spatial_scale, pool)


@planar
def roi_pool(x, rois, size, spatial_scale=1.0):
    def pool(image, start, end, place, bins):
        first, last = np.trunc(start + np.copysign(0.5, start)), np.trunc(end + np.copysign(0.5, end))
        step = np.maximum(last - first + 1, 1) / bins
        ends = np.maximum([np.floor(place * step) + first, np.ceil((place + 1) * step) + first], 0).astype(int)
        cells = image[:, *map(slice, *ends)]
        return cells.reshape(len(image), -1).max(axis=1) if cells.size else 0

    return _regions(x, rois, size, spatial_scale, pool)


def deform_conv(x, offsets, w, bias, mask=None, *, stride, padding, dilation, groups, channels_last):
    if channels_last:
        x, offsets, mask = (None if array is None else np.moveaxis(array, -1, 1) for array in (x, offsets, mask))
    kernel, out = w.shape[2:], offsets.shape[2:]
    moves = offsets.reshape(len(x), -1, *kernel, len(kernel), *out)
    scales = np.ones((len(x), moves.shape[1], *kernel, *out))
    scales *= 1 if mask is None else mask.reshape(scales.shape)
    y = np.zeros((len(x), len(w), *out))
    for n, place, tap in itertools.product(range(len(x)), np.ndindex(out), np.ndindex(kernel)):
        at = np.multiply(place, stride) - padding + np.multiply(tap, dilation)
        parts = enumerate(np.split(x[n], moves.shape[1]))
        read = [value_at(part, at + moves[n, g, *tap, :, *place]) * scales[n, g, *tap, *place] for g, part in parts]
        pairs = zip(np.split(w[..., *tap], groups), np.split(np.concatenate(read), groups), strict=True)
        y[n, :, *place] += np.concatenate([weights @ values for weights, values in pairs])
    y += bias.reshape(-1, *[1] * len(out))
    return np.moveaxis(y, 1, -1) if channels_last else y


@planar
def local_conv(x, w, bias, *, stride, padding, dilation):
    rank = x.ndim - 2
    x = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * rank)
    y = np.zeros((len(x), *w.shape[: rank + 1]))
    for place, tap in itertools.product(np.ndindex(y.shape[2:]), np.ndindex(w.shape[-rank:])):
        y[..., *place] += x[..., *(np.multiply(place, stride) + np.multiply(tap, dilation))] @ w[:, *place, :, *tap].T
    return y + bias.reshape(bias.shape + (1,) * (rank + 1 - bias.ndim))


def _phases(block, depth, mode):
    """For each cell of a block, its channels and its cells in the space."""
    for number, cell in enumerate(np.ndindex(block)):
        channels = (
            slice(number * depth, (number + 1) * depth) if mode == "DCR" else slice(number, None, math.prod(block))
        )
        yield channels, [slice(first, None, step) for first, step in zip(cell, block, strict=True)]


@planar
def depth_to_space(x, block, mode):
    y = np.zeros((len(x), x.shape[1] // math.prod(block), *np.multiply(x.shape[2:], block)))
    for channels, cells in _phases(block, y.shape[1], mode):
        y[:, :, *cells] = x[:, channels]
    return y


@planar
def space_to_depth(x, block, mode):
    y = np.zeros((len(x), x.shape[1] * math.prod(block), *np.floor_divide(x.shape[2:], block)))
    for channels, cells in _phases(block, x.shape[1], mode):
        y[:, channels] = x[:, :, *cells]
    return y


@planar
def spatial_pyramid_pool(x, levels, mode):
    parts = []
    for bins in levels:
        spans = [[slice(o * n // bins, -(-(o + 1) * n // bins)) for o in range(bins)] for n in x.shape[2:]]
        pool = np.max if mode == "max" else np.mean
        cells = [pool(x[..., *cut], axis=tuple(range(2, x.ndim))) for cut in itertools.product(*spans)]
        parts.append(np.stack(cells, -1).reshape(len(x), -1))
    return np.concatenate(parts, 1)


@planar
def resize(x, size, mode, coordinates):
    y, sizes = np.zeros((*x.shape[:2], *size)), np.array(x.shape[2:])
    for n, *place in np.ndindex(len(x), *size):
        at = {
            "half_pixel": (np.array(place) + 0.5) * sizes / size - 0.5,
            "asymmetric": place * sizes / size,
            "align_corners": place * (sizes - 1) / np.maximum(np.subtract(size, 1), 1),
        }[coordinates]
        y[n, :, *place] = value_at(x[n], np.floor(at + 0.5) if mode == "nearest" else at, mode, "edge")
    return y


def spline_filter(x, order, mode):
    """Solves for the coefficients, with the B-spline's values at the cells."""
    weights = {2: [1, 6, 1], 3: [1, 4, 1], 4: [1, 76, 230, 76, 1], 5: [1, 26, 66, 26, 1]}[order]
    for axis, size in enumerate(x.shape):
        cells = np.pad(np.eye(size), [(order // 2,) * 2, (0, 0)], "reflect" if mode == "mirror" else "wrap")
        matrix = sum(weight * cells[tap : tap + size] for tap, weight in enumerate(weights)) / sum(weights)
        x = np.moveaxis(np.tensordot(np.linalg.inv(matrix), x, (1, axis)), 0, axis)
    return x


def rounded_shift(x):
    if np.iscomplexobj(x):  # SciPy promotes the output to a complex type.
        return np.roll(x, 1).astype(np.complex64)
    return np.roll(np.trunc(x + np.copysign(0.5, x)), 1).astype(np.int8)
