"""The window ops as plainly as they can be written, in float64, sharing no code with stridewise.

A window is a row of flat cell numbers, found by counting, with -1 for padding. Every op gathers
those cells or scatters into them. The functions take the arguments of the public ops.
"""

import functools
import inspect
import itertools
import math

import numpy as np

PADDING, OVERHANG = -1, -2


def each_axis(value, rank):
    return [value] * rank if np.isscalar(value) else list(value)


def padding_pair(n, k, stride, dilation, padding):
    reach = (k - 1) * dilation
    if not isinstance(padding, str):
        return tuple(each_axis(padding, 2))
    last_start = max(range(0, n, stride))
    missing = max(last_start + reach - (n - 1), 0)
    half = missing // 2
    words = {"valid": (0, 0), "full": (reach, reach), "causal": (reach, 0)}
    return (words | {"same": (half, missing - half), "same_lower": (missing - half, half)})[padding]


def axis_windows(n, k, stride, padding, dilation, ceil_mode):
    """The windows of one axis, each a list of cells."""
    before, after = padding_pair(n, k, stride, dilation, padding)
    rows = []
    for start in itertools.count(-before, stride):
        taps = [start + tap * dilation for tap in range(k)]
        overhang = taps[-1] - (n + after - 1)
        if (overhang >= stride or start >= n) if ceil_mode else overhang > 0:
            break
        rows.append([cell if 0 <= cell < n else PADDING if cell < n + after else OVERHANG for cell in taps])
    return rows


def axis_bins(n, count):
    """Adaptive bins hold the cells that overlap their share of the axis."""
    rows = [
        [cell for cell in range(n) if o * n < (cell + 1) * count and cell * count < (o + 1) * n] for o in range(count)
    ]
    longest = max(map(len, rows))
    return [row + [OVERHANG] * (longest - len(row)) for row in rows]


def combined(size, axes):
    """cells[*out, tap], from the windows of each axis."""
    rank, flat, worst = len(size), 0, 0
    for axis, (n, rows) in enumerate(zip(size, axes, strict=True)):
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = np.shape(rows)
        cells = np.reshape(rows, shape)
        flat, worst = flat * n + cells, np.minimum(worst, cells)
    return np.where(worst < 0, worst, flat).reshape(*flat.shape[:rank], -1)


def all_axis_windows(size, kernel, stride=1, padding=0, dilation=1, ceil_mode=False):
    settings = (
        each_axis(value, len(size)) for value in (kernel, kernel if stride is None else stride, padding, dilation)
    )
    return [axis_windows(*axis, ceil_mode) for axis in zip(size, *settings, strict=True)]


def output_size(size, kernel, **window):
    return tuple(map(len, all_axis_windows(size, kernel, **window)))


def windows(size, kernel, **window):
    return combined(size, all_axis_windows(size, kernel, **window))


def bins(size, count):
    return combined(size, list(map(axis_bins, size, each_axis(count, len(size)))))


def gather(x, cells, fill=0.0):
    """(N, C, *space) -> (N, C, *out, tap)"""
    flat = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    return np.where(cells < 0, fill, flat[..., np.maximum(cells, 0)])


def scatter(values, cells, size):
    """The adjoint of `gather`. The cells may differ between channels."""
    if np.iscomplexobj(values):
        return scatter(values.real, cells, size) + 1j * scatter(values.imag, cells, size)
    planes, area = math.prod(values.shape[:2]), math.prod(size)
    cells = np.broadcast_to(cells, values.shape)
    starts = np.arange(planes).reshape(values.shape[:2] + (1,) * (values.ndim - 2)) * area
    sums = np.bincount((starts + cells)[cells >= 0], values[cells >= 0], planes * area)
    return sums.astype(np.float64).reshape(*values.shape[:2], *size)


def wide(x):
    return np.asarray(x, np.complex128 if np.iscomplexobj(x) else np.float64)


def either_layout(*images, result_is_image=True):
    """Give a channels-first function of float64 arrays `channels_last`, which applies to the arguments named."""

    def decorate(function):
        names = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def wrapper(*args, channels_last=False, **kwargs):
            given = dict(zip(names, args, strict=False)) | kwargs
            for name, value in given.items():
                if isinstance(value, np.ndarray):
                    value = value.astype(np.int64) if name == "indices" else wide(value)
                    given[name] = np.moveaxis(value, -1, 1) if channels_last and name in images else value
            with np.errstate(all="ignore"):
                result = function(**given)
            if not (channels_last and result_is_image):
                return result
            return tuple(np.moveaxis(y, 1, -1) for y in result) if type(result) is tuple else np.moveaxis(result, 1, -1)

        return wrapper

    return decorate


def grouped(array, groups, axis, *tail):
    return array.reshape(*array.shape[:axis], groups, array.shape[axis] // groups, *tail)


def add_bias(y, bias):
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


@either_layout("x")
def conv(x, w, bias=None, *, stride=1, padding=0, dilation=1, groups=1, padding_mode="zeros"):
    if padding_mode != "zeros":
        settings = (each_axis(value, x.ndim - 2) for value in (stride, dilation, padding))
        pairs = map(padding_pair, x.shape[2:], w.shape[2:], *settings)
        x, padding = np.pad(x, [(0, 0), (0, 0), *pairs], padding_mode), 0
    cells = windows(x.shape[2:], w.shape[2:], stride=stride, padding=padding, dilation=dilation)
    *out, taps = cells.shape
    patches = grouped(gather(x, cells), groups, 1, math.prod(out), taps)
    y = np.einsum("ngcot,gfct->ngfo", patches, grouped(w, groups, 0, w.shape[1], taps))
    return add_bias(y.reshape(len(x), len(w), *out), bias)


@either_layout("x")
def conv_transpose(x, w, bias=None, *, stride=1, padding=0, output_padding=0, output_size=None, dilation=1, groups=1):
    if output_size is None:
        settings = (each_axis(value, x.ndim - 2) for value in (stride, padding, dilation, output_padding))
        output_size = tuple(map(transposed_size, x.shape[2:], w.shape[2:], *settings))
    size = each_axis(output_size, x.ndim - 2)
    cells = windows(size, w.shape[2:], stride=stride, padding=padding, dilation=dilation)
    *out, taps = cells.shape
    values = np.einsum(
        "ngfo,gfct->ngcot", grouped(x, groups, 1, math.prod(out)), grouped(w, groups, 0, w.shape[1], taps)
    )
    return add_bias(scatter(values.reshape(len(x), groups * w.shape[1], *cells.shape), cells, size), bias)


def transposed_size(n, k, stride, padding, dilation, extra):
    if padding in ("same", "same_lower", "causal"):
        return n * stride
    return (n - 1) * stride + (k - 1) * dilation + 1 - sum(padding_pair(n, k, stride, dilation, padding)) + extra


@either_layout("x", "dy", result_is_image=False)
def conv_weight_grad(x, dy, kernel, *, stride=1, padding=0, dilation=1, groups=1):
    cells = windows(x.shape[2:], kernel, stride=stride, padding=padding, dilation=dilation)
    *out, taps = cells.shape
    patches = grouped(gather(x, cells).conj(), groups, 1, math.prod(out), taps)
    dw = np.einsum("ngcot,ngfo->gfct", patches, grouped(dy, groups, 1, math.prod(out)))
    return dw.reshape(dy.shape[1], x.shape[1] // groups, *each_axis(kernel, x.ndim - 2))


@either_layout("x")
def separable_conv(x, depthwise, pointwise, bias=None, **window):
    return conv(conv(x, depthwise, groups=x.shape[1], **window), pointwise, bias)


def first_maximum(values, cells, return_indices=False):
    largest = np.where(cells < 0, -np.inf, values).max(axis=-1)
    if not return_indices:
        return largest
    winners = ((values == largest[..., None]) | np.isnan(values)) & (cells >= 0)
    indices = np.take_along_axis(np.broadcast_to(cells, values.shape), winners.argmax(axis=-1)[..., None], -1)[..., 0]
    return largest, np.where(winners.any(axis=-1), indices, -1)


def divisors(cells, count_include_pad=False):
    return np.maximum(np.sum(cells >= (PADDING if count_include_pad else 0), axis=-1), 1)


@either_layout("x")
def max_pool(x, kernel, *, stride=None, return_indices=False, **window):
    cells = windows(x.shape[2:], kernel, stride=stride, **window)
    return first_maximum(gather(x, cells), cells, return_indices)


@either_layout("x")
def adaptive_max_pool(x, size, *, return_indices=False):
    cells = bins(x.shape[2:], size)
    return first_maximum(gather(x, cells), cells, return_indices)


@either_layout("x")
def avg_pool(x, kernel, *, stride=None, count_include_pad=False, **window):
    cells = windows(x.shape[2:], kernel, stride=stride, **window)
    return gather(x, cells).sum(axis=-1) / divisors(cells, count_include_pad)


@either_layout("dy")
def avg_pool_grad(dy, size, kernel, *, stride=None, count_include_pad=False, **window):
    cells = windows(size, kernel, stride=stride, **window)
    return scatter((dy / divisors(cells, count_include_pad))[..., None] * np.ones(cells.shape), cells, size)


@either_layout("x")
def adaptive_avg_pool(x, size):
    cells = bins(x.shape[2:], size)
    return gather(x, cells).sum(axis=-1) / divisors(cells)


@either_layout("x")
def lp_pool(x, kernel, *, p=2, stride=None, **window):
    return np.linalg.norm(gather(x, windows(x.shape[2:], kernel, stride=stride, **window)), p, axis=-1)


@either_layout("dy", "x")
def lp_pool_grad(dy, x, kernel, *, p=2, stride=None, **window):
    cells = windows(x.shape[2:], kernel, stride=stride, **window)
    values = gather(x, cells)
    shares = np.sign(values) * (np.abs(values) / np.linalg.norm(values, p, axis=-1, keepdims=True)) ** (p - 1)
    return scatter(dy[..., None] * np.where(values == 0, 0, shares), cells, x.shape[2:])


@either_layout("x", "indices")
def max_unpool(x, indices, size, *, accumulate=False):
    size = each_axis(size, x.ndim - 2)
    if accumulate:
        return scatter(x, indices, size)
    result = np.zeros((*x.shape[:2], math.prod(size)))
    for position in np.ndindex(x.shape):
        if indices[position] != -1:
            result[*position[:2], indices[position]] = x[position]
    return result.reshape(*x.shape[:2], *size)


@either_layout("x")
def upsample(x, factor, *, mode="nearest"):
    for axis, times in enumerate(each_axis(factor, x.ndim - 2), start=2):
        if mode == "nearest":
            x = np.repeat(x, times, axis)
            continue
        n = x.shape[axis]
        centres = np.clip((np.arange(n * times) + 0.5) / times - 0.5, 0, n - 1)
        left, right = (np.take(x, side(centres).astype(int), axis) for side in (np.floor, np.ceil))
        share = (centres % 1).reshape(-1, *[1] * (x.ndim - axis - 1))
        x = np.where(share == 0, left, left * (1 - share) + right * share)
    return x


def im2col(x, kernel, *, channels_last=False, **window):
    x = wide(np.moveaxis(x, -1, 1) if channels_last else x)
    patches = gather(x, windows(x.shape[2:], kernel, **window))
    out, kernel = patches.shape[2:-1], each_axis(kernel, x.ndim - 2)
    if channels_last:
        return np.moveaxis(patches, 1, -1).reshape(len(x), *out, *kernel, x.shape[1])
    return np.moveaxis(patches, -1, 2).reshape(*x.shape[:2], *kernel, *out)


def col2im(columns, size, *, channels_last=False, **window):
    rank = columns.ndim // 2 - 1
    columns = wide(np.moveaxis(columns, -1, 1) if channels_last else columns)
    if not channels_last:
        columns = np.moveaxis(columns, range(2, 2 + rank), range(-rank, 0))
    size = each_axis(size, rank)
    cells = windows(size, columns.shape[-rank:], **window)
    x = scatter(columns.reshape(*columns.shape[:2], *cells.shape), cells, size)
    return np.moveaxis(x, 1, -1) if channels_last else x


@either_layout("x")
def grey_dilation(x, structure, **window):
    cells = windows(x.shape[2:], structure.shape[1:], **window)
    flipped = structure.reshape(len(structure), *[1] * (x.ndim - 2), cells.shape[-1])[..., ::-1]
    return first_maximum(gather(x, cells) + flipped, cells)


@either_layout("x")
def grey_erosion(x, structure, **window):
    return -grey_dilation(-x, np.flip(structure, tuple(range(1, structure.ndim))), **window)


@either_layout("x")
def local_response_norm(x, width, *, alpha=1e-4, beta=0.75, bias=1.0):
    y = np.empty_like(x)
    for c in range(x.shape[1]):
        neighbours = x[:, max(c - math.floor((width - 1) / 2), 0) : c + math.ceil((width - 1) / 2) + 1]
        y[:, c] = x[:, c] / (bias + alpha / width * np.sum(neighbours**2, axis=1)) ** beta
    return y
