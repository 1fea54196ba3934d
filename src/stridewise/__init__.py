"""Convolution, pooling and their gradients on NumPy arrays, at any rank and on any strides."""

import importlib
import threading
from typing import TYPE_CHECKING, Any

from stridewise.backends.cpu import show_config
from stridewise.core.settings import config, set_config
from stridewise.core.threads import at_fork
from stridewise.ops.array.casts import stop_gradient
from stridewise.ops.array.gather import embedding
from stridewise.ops.array.random import random_normal, random_uniform
from stridewise.ops.array.selection import top_k
from stridewise.ops.math.fourier import stft
from stridewise.ops.math.statistics import clip_by_norm, logsumexp
from stridewise.ops.nn.activations import (
    elu,
    erf,
    gelu,
    hard_swish,
    leaky_relu,
    log_softmax,
    prelu,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from stridewise.ops.nn.attention import attention, rotary_embedding
from stridewise.ops.nn.dropout import dropout
from stridewise.ops.nn.losses import sigmoid_cross_entropy, softmax_cross_entropy, squared_error
from stridewise.ops.nn.normalization import batch_norm, group_norm, instance_norm, layer_norm
from stridewise.ops.nn.recurrent import gru, lstm, rnn
from stridewise.ops.nn.response_norm import local_response_norm
from stridewise.ops.nn.suppression import non_max_suppression
from stridewise.ops.quantized.codes import dequantize_linear, quantize_linear
from stridewise.ops.quantized.products import conv_integer, matmul_integer
from stridewise.ops.sampling.convolutions import deform_conv, local_conv
from stridewise.ops.sampling.grids import affine_grid, grid_sample
from stridewise.ops.sampling.regions import roi_align, roi_pool
from stridewise.ops.window.avg_pool import adaptive_avg_pool, avg_pool
from stridewise.ops.window.blocks import depth_to_space, space_to_depth, spatial_pyramid_pool
from stridewise.ops.window.columns import col2im, im2col
from stridewise.ops.window.conv import conv, conv_transpose, conv_weight_grad, separable_conv
from stridewise.ops.window.lp_pool import lp_pool
from stridewise.ops.window.max_pool import adaptive_max_pool, max_pool
from stridewise.ops.window.morphology import grey_dilation, grey_erosion
from stridewise.ops.window.pooling import output_size
from stridewise.ops.window.resample import upsample
from stridewise.ops.window.resize import resize
from stridewise.ops.window.unpool import max_unpool
from stridewise.transforms.gradients import grad, value_and_grad, vjp

if TYPE_CHECKING:
    from stridewise import callbacks, dialects, extend, layers, ndimage, optim, signal, testing
    from stridewise import dask as dask
    from stridewise import onnx as onnx
    from stridewise.graph import Graph, load
    from stridewise.quantization import quantization_report, quantize
    from stridewise.train.ctc import ctc_loss
    from stridewise.transforms.control import cond, scan, while_loop
    from stridewise.transforms.custom import checkpoint, custom_vjp
    from stridewise.transforms.forward import jvp
    from stridewise.transforms.jacobians import hessian, jacobian
    from stridewise.transforms.jit import jit
    from stridewise.transforms.vmap import vmap
else:
    # Graphs and training would add half to the import's time, so they load at their first use.
    _HOMES = {"Graph": "graph", "load": "graph", "jit": "transforms.jit", "ctc_loss": "train.ctc"}
    _HOMES |= dict.fromkeys(("cond", "scan", "while_loop"), "transforms.control")
    _HOMES |= dict.fromkeys(("checkpoint", "custom_vjp"), "transforms.custom")
    _HOMES |= dict.fromkeys(("hessian", "jacobian"), "transforms.jacobians")
    _HOMES |= {"jvp": "transforms.forward", "vmap": "transforms.vmap"}
    _HOMES |= dict.fromkeys(("quantize", "quantization_report"), "quantization")

    # A fork waits for such an import in another thread, or the child would wait for that thread for ever.
    _importing = threading.RLock()
    at_fork(before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release)

    def __getattr__(name: str) -> Any:
        if name not in __all__ and name not in ("dask", "onnx"):  # A star import must work without those extras.
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with _importing:
            module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
        return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.2.0"

__all__ = [
    "Graph",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "affine_grid",
    "attention",
    "avg_pool",
    "batch_norm",
    "callbacks",
    "checkpoint",
    "clip_by_norm",
    "col2im",
    "cond",
    "config",
    "conv",
    "conv_integer",
    "conv_transpose",
    "conv_weight_grad",
    "ctc_loss",
    "custom_vjp",
    "deform_conv",
    "depth_to_space",
    "dequantize_linear",
    "dialects",
    "dropout",
    "elu",
    "embedding",
    "erf",
    "extend",
    "gelu",
    "grad",
    "grey_dilation",
    "grey_erosion",
    "grid_sample",
    "group_norm",
    "gru",
    "hard_swish",
    "hessian",
    "im2col",
    "instance_norm",
    "jacobian",
    "jit",
    "jvp",
    "layer_norm",
    "layers",
    "leaky_relu",
    "load",
    "local_conv",
    "local_response_norm",
    "log_softmax",
    "logsumexp",
    "lp_pool",
    "lstm",
    "matmul_integer",
    "max_pool",
    "max_unpool",
    "ndimage",
    "non_max_suppression",
    "optim",
    "output_size",
    "prelu",
    "quantization_report",
    "quantize",
    "quantize_linear",
    "random_normal",
    "random_uniform",
    "relu",
    "resize",
    "rnn",
    "roi_align",
    "roi_pool",
    "rotary_embedding",
    "scan",
    "separable_conv",
    "set_config",
    "show_config",
    "sigmoid",
    "sigmoid_cross_entropy",
    "signal",
    "silu",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "space_to_depth",
    "spatial_pyramid_pool",
    "squared_error",
    "stft",
    "stop_gradient",
    "testing",
    "top_k",
    "upsample",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
