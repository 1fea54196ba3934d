"""Faults planted in otherwise right functions, each with words that the audit's report must hold."""

import operator
from typing import Any, NamedTuple

import numpy as np

import stridewise as sw
from stridewise import dialects
from stridewise.dialects import chainer, nd4j, systemds, tensorflow
from stridewise.dialects import torch as F


class Fault(NamedTuple):
    like: str
    words: str
    function: Any
    vjp: Any = None


FAULTS = {}


def right(like):
    return nd4j.execute if like.startswith("nd4j") else operator.attrgetter(like)(dialects)


def vjp_of(function):
    def vjp(dy, *args, **kwargs):
        floats = {at: arg for at, arg in enumerate(args) if isinstance(arg, np.ndarray) and arg.dtype.kind == "f"}
        _, pullback = sw.vjp(lambda nodes: first(function(*(dict(enumerate(args)) | nodes).values(), **kwargs)), floats)
        return tuple(map(pullback(dy)[0].get, floats))

    return vjp


def first(result):
    return result[0] if isinstance(result, tuple) else result


def planted(like, words, gradient=False):
    def enrol(function):
        FAULTS[function.__name__] = Fault(like, words, *((right(like), function) if gradient else (function,)))
        return function

    return enrol


def on_values(result, change):
    return (change(result[0]), *result[1:]) if isinstance(result, tuple) else change(result)


def memory_order(array):
    """What a kernel sees that takes any dense array to be in C order."""
    return array.ravel("K").reshape(array.shape)


@planted("torch.avg_pool2d", "padding counted in the divisor")
def always_counts_padding(x, kernel, count_include_pad=True, **options):
    return F.avg_pool2d(x, kernel, **options)


@planted("tensorflow.avg_pool", "padding counted in the divisor")
def counts_same_padding(x, ksize, strides, padding, data_format=None):
    ones = tensorflow.avg_pool(x, ksize, strides, padding, data_format)
    last = data_format is None or data_format.endswith("C")
    window = dialects.windows.tensorflow("", x.ndim - 2, ksize, strides, padding, None, last)
    options = {"stride": window.stride, "padding": padding.lower(), "channels_last": last, "out": ones}
    return sw.avg_pool(x, window.kernel, count_include_pad=True, **options)


@planted("torch.avg_pool1d", "ceil-mode overhang counted")
def counts_the_overhang(x, kernel, count_include_pad=True, **options):
    if not count_include_pad:
        return F.avg_pool1d(x, kernel, count_include_pad=False, **options)
    flat = {name: (1 if name == "stride" else 0, np.ravel(value)[0]) for name, value in options.items()}
    flat["ceil_mode"] = options.get("ceil_mode", False)
    width = int(np.ravel(kernel)[0])
    return F.avg_pool2d(x[..., None, :], (1, width), divisor_override=width, **flat)[..., 0, :]


@planted("torch.conv2d", "kernel flipped")
def true_convolution(x, w, *bias, **options):
    return F.conv2d(x, w[..., ::-1, ::-1], *bias, **options)


@planted("torch.conv_transpose1d", "kernel flipped")
def flipped_transpose(x, w, *bias, **options):
    return F.conv_transpose1d(x, w[..., ::-1], *bias, **options)


@planted("tensorflow.dilation2d", "kernel flipped")
def flipped_structure(x, filters, *options):
    return tensorflow.dilation2d(x, filters[::-1, ::-1], *options)


@planted("torch.max_pool2d", "matches TensorFlow's SAME instead")
def same_for_any_padding(x, kernel, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False):
    if not np.any(padding):
        return F.max_pool2d(x, kernel, stride, 0, dilation, ceil_mode, return_indices)
    options = {"stride": stride, "padding": "same", "dilation": dilation, "return_indices": return_indices}
    result = sw.max_pool(x.reshape(-1, *x.shape[-3:]), kernel, **options)
    return result if x.ndim == 4 else tuple(part[0] for part in result) if return_indices else result[0]


@planted("torch.conv1d", "odd cell of padding is put before")
def same_lower(x, w, *bias, **options):
    if options.get("padding") != "same":
        return F.conv1d(x, w, *bias, **options)
    return F.conv1d(x[..., ::-1], w[..., ::-1], *bias, **options)[..., ::-1]


@planted("torch.max_pool2d", "right only on contiguous input")
def ignores_strides(x, *args, **options):
    return F.max_pool2d(memory_order(x), *args, **options)


@planted("torch.conv2d", "right only on contiguous input: it fails with weight")
def ignores_weight_strides(x, w, *bias, **options):
    return F.conv2d(x, memory_order(w), *bias, **options)


@planted("torch.avg_pool2d", "negative stride")
def ignores_the_sign_of_a_stride(x, *args, **options):
    return F.avg_pool2d(x[..., ::-1] if x.strides[-1] < 0 else x, *args, **options)


@planted("torch.unfold", "right only on native-endian input")
def ignores_byte_order(x, *args, **options):
    return F.unfold(x.view(x.dtype.newbyteorder("=")), *args, **options)


@planted("torch.max_pool2d", "right only on contiguous cotangent", gradient=True)
def ignores_cotangent_strides(dy, *args, **options):
    return vjp_of(F.max_pool2d)(memory_order(dy), *args, **options)


@planted("torch.avg_pool2d", "zero stride", gradient=True)
def stumbles_on_a_broadcast_cotangent(dy, *args, **options):
    return vjp_of(F.avg_pool2d)(dy * (0 not in dy.strides), *args, **options)


@planted("nd4j.maxpool2d_bp", "right only on contiguous output")
def fills_only_contiguous_outputs(name, inputs, outputs=None, **options):
    results = nd4j.execute(name, inputs, **options)
    if outputs:
        outputs[0].ravel()[:] = results[0].ravel()
    return outputs or results


@planted("torch.max_pool2d", "all-negative input")
def starts_from_a_finite_number(x, *args, **options):
    return on_values(F.max_pool2d(x, *args, **options), lambda y: np.where(np.isinf(y), y, np.maximum(y, -1e30)))


@planted("torch.max_pool1d", "the maximum starts from 0")
def starts_from_zero(x, *args, **options):
    return on_values(F.max_pool1d(x, *args, **options), lambda y: np.maximum(y, 0))


@planted("systemds.max_pool2d.forward", "padding holds zeros")
def pads_with_zeros(X, C, H, W, *window):
    pads = [(0, 0), (0, 0), *((cells, cells) for cells in window[4:])]
    padded = np.pad(X.reshape(-1, C, H, W), pads)
    return systemds.max_pool2d.forward(padded.reshape(len(X), -1), *padded.shape[1:], *window[:4], 0, 0)


@planted("torch.max_pool3d", "NaN is dropped")
def skips_nan(x, *args, **options):
    return F.max_pool3d(np.where(np.isnan(x), -np.inf, x), *args, **options)


@planted("torch.max_pool2d", "NaN is dropped")
def skips_nan_in_whole_vectors_of_float32(x, *args, **options):
    in_vector = np.arange(x.shape[-3])[:, None, None] < x.shape[-3] // 8 * 8 * (x.itemsize == 4)
    return F.max_pool2d(np.where(np.isnan(x) & in_vector, -np.inf, x), *args, **options)


@planted("torch.conv1d", "NaN appears")
def spreads_nan_as_an_fft_does(x, *args, **options):
    return F.conv1d(x + 0 * x.sum(-1, keepdims=True), *args, **options)


@planted("torch.max_pool1d", "the last maximum wins", gradient=True)
def last_tie(dy, x, *args, **options):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape) * float(x.size) + np.arange(x.size).reshape(x.shape)
    return vjp_of(F.max_pool1d)(dy, ranks, *args, **options)[0].astype(x.dtype)


@planted("torch.max_pool2d", "overwrite each other", gradient=True)
def assigns_gradients(dy, x, *args, **options):
    indices = F.max_pool2d(x, *args, return_indices=True, **options)[1]
    planes = (-1, 1, *dy.shape[-2:])
    return sw.max_unpool(dy.reshape(planes), indices.reshape(planes), x.shape[-2:]).reshape(x.shape)


@planted("torch.max_pool2d", "indices are column-major")
def column_major_indices(x, *args, **options):
    result = F.max_pool2d(x, *args, **options)
    rows, columns = x.shape[-2:]
    return (result[0], result[1] % columns * rows + result[1] // columns) if isinstance(result, tuple) else result


@planted("torch.max_pool2d", "ceil_mode is ignored")
def ignores_ceil_mode(*args, ceil_mode=False, **options):
    return F.max_pool2d(*args, **options)


@planted("chainer.max_pooling_2d", "as by PyTorch's ceil_mode")
def drops_the_last_window(x, ksize, stride=None, pad=0, cover_all=True, return_indices=False):
    if return_indices or not cover_all:
        return chainer.max_pooling_2d(x, ksize, stride, pad, cover_all, return_indices)
    return sw.max_pool(x, ksize, stride=stride, padding=pad, ceil_mode=True)


@planted("torch.conv3d", "dilation is ignored")
def ignores_dilation(*args, dilation=1, **options):
    return F.conv3d(*args, **options)


@planted("torch.conv2d", "the entries of stride are taken in reverse order")
def swaps_strides(*args, stride=1, **options):
    return F.conv2d(*args, stride=stride[::-1] if isinstance(stride, tuple) else stride, **options)


@planted("tensorflow.depthwise_conv2d", "interleaved")
def multiplier_first(x, w, *args, **options):
    y, axis = tensorflow.depthwise_conv2d(x, w, *args, **options), 1 if options.get("data_format") == "NCHW" else 3
    return y.take(np.arange(y.shape[axis]).reshape(w.shape[2:]).T.ravel(), axis)


@planted("torch.conv2d", "the gradient for weight", gradient=True)
def forgets_a_group(dy, *args, **options):
    dx, dw, *db = vjp_of(F.conv2d)(dy, *args, **options)
    dw[len(dw) // options.get("groups", 1) * 2 :] = 0
    return dx, dw, *db


@planted("torch.conv1d", "0.5 times the right one", gradient=True)
def halves_the_bias_gradient(dy, *args, **options):
    dx, dw, *db = vjp_of(F.conv1d)(dy, *args, **options)
    return dx, dw, db[0] / 2 if db else None


@planted("torch.avg_pool2d", "vector tail: past the last multiple of 16 along axis -1")
def skips_the_tail(*args, **options):
    y = F.avg_pool2d(*args, **options)
    if y.shape[-1] > 16:
        y[..., y.shape[-1] // 16 * 16 :] = 0
    return y


@planted("torch.conv2d", "right on smaller arrays")
def forgets_channels_past_a_block(x, w, *args, **options):
    return F.conv2d(x, w * (np.arange(w.shape[1]) < 64)[:, None, None], *args, **options)


@planted("torch.max_pool1d", "right on smaller arrays")
def has_narrow_indices(*args, **options):
    result = F.max_pool1d(*args, **options)
    return (result[0], result[1] % 256) if isinstance(result, tuple) else result


@planted("torch.conv2d", "as if it were computed in float32")
def computes_in_float32(*arrays, **options):
    return F.conv2d(*(array.astype(np.float32) for array in arrays), **options).astype(arrays[0].dtype)


@planted("torch.avg_pool3d", "as if it were computed in half precision")
def rounds_float32_to_eleven_bits(x, *args, **options):
    y = F.avg_pool3d(x, *args, **options)
    return (y.view(np.uint32) & 0xFFFFE000).view(np.float32) if y.itemsize == 4 else y


@planted("torch.avg_pool1d", "has dtype float64, but should have float32")
def promotes(x, *args, **options):
    return F.avg_pool1d(x.astype(np.float64), *args, **options)


@planted("torch.adaptive_max_pool2d", "has dtype int32, but should have int64")
def gives_int32_indices(*args, **options):
    result = F.adaptive_max_pool2d(*args, **options)
    return (result[0], result[1].astype(np.int32)) if isinstance(result, tuple) else result


@planted("torch.lp_pool2d", "modified its input")
def squares_in_place(x, *args, **options):
    y = F.lp_pool2d(x, *args, **options)
    if x.flags.writeable:
        x *= x
    return y


@planted("torch.fold", "modified its input dy", gradient=True)
def clears_the_cotangent(dy, *args, **options):
    gradients = vjp_of(F.fold)(dy, *args, **options)
    if dy.flags.writeable:
        dy[...] = 0
    return gradients


@planted("torch.conv_transpose2d", "raised NotImplementedError")
def crashes_on_groups(*args, **options):
    if options.get("groups", 1) > 1 and "output_padding" in options:
        raise NotImplementedError("no such kernel")
    return F.conv_transpose2d(*args, **options)


@planted("torch.max_pool1d", "expected 2 results, but got 1")
def never_gives_indices(*args, return_indices=False, **options):
    return F.max_pool1d(*args, **options)


@planted("torch.max_unpool2d", "are added, and should be assigned")
def accumulates(x, indices, *args, **options):
    shape = F.max_unpool2d(x, indices, *args, **options).shape
    planes = (-1, 1, *x.shape[-2:])
    return sw.max_unpool(x.reshape(planes), indices.reshape(planes), shape[-2:], accumulate=True).reshape(shape)


@planted("torch.local_response_norm", "alpha is not divided")
def alpha_as_it_is(x, size, alpha=1e-4, **options):
    return F.local_response_norm(x, size, alpha * size, **options)


PACKED, BUFFERS = {}, {}


@planted("torch.conv1d", "remembered from an earlier call")
def caches_weights_by_identity(x, w, *args, **options):
    # Holding on to w keeps its id from being reused.
    return F.conv1d(x, PACKED.setdefault(id(w), (w, w.copy()))[1], *args, **options)


@planted("torch.adaptive_avg_pool2d", "overwrote the result of an earlier call")
def reuses_its_output(*args):
    y = F.adaptive_avg_pool2d(*args)
    out = BUFFERS.setdefault((y.shape, y.dtype), y)
    out[...] = y
    return out
