"""Activations, biases and batch normalisation."""

from collections.abc import Callable

import numpy as np

from stridewise.core.dims import differ, product
from stridewise.core.node import Value
from stridewise.dialects._networks import as_channels, batch_gradients
from stridewise.dialects._shared import check_shape
from stridewise.dialects.nd4j._request import Request, named, pull_back, with_gradient
from stridewise.ops.array.reshape import reshape
from stridewise.ops.general import parse_axes
from stridewise.ops.nn import activations
from stridewise.ops.nn.normalization import batch_norm


@named("relu")
def _relu(request: Request) -> Value:
    (x,), cutoff = request.take("x"), request.real(0, "the cutoff", 0.0)
    return np.where(x < cutoff, np.full((), cutoff, x.dtype), x) if cutoff else activations.relu(x)


@named("relu_bp", "ReluGrad")
def _relu_bp(request: Request) -> tuple[Value, ...]:
    return pull_back(request._replace(targs=()), _relu, 1, request.take("x", "g")[1])  # It knows no cutoff.


@with_gradient("lrelu", "x")
def _leaky_relu(request: Request, x: Value) -> Value:
    return activations.leaky_relu(x, request.real(0, "the slope", 0.01))


@with_gradient("elu", "x")
def _elu(request: Request, x: Value) -> Value:
    return activations.elu(x, request.real(0, "alpha", 1.0))


@with_gradient("softplus", "x")
def _softplus(request: Request, x: Value) -> Value:
    return activations.softplus(x)


@with_gradient("softmax", "x")
def _softmax(request: Request, x: Value) -> Value:
    return activations.softmax(x, request.integer(0, "the axis", -1))


@with_gradient("prelu", "x", "alpha")
def _prelu(request: Request, x: Value, alpha: Value) -> Value:
    shared = {axis if axis > 0 else axis + x.ndim - 1 for axis in request.integers()}
    if x.ndim < 2 or not shared <= set(range(1, x.ndim)):
        raise ValueError(
            f"{request.name}: x has shape {x.shape}, but needs axes after the batch, among them {list(request.iargs)}"
        )
    shape = tuple(1 if axis in shared else x.shape[axis] for axis in range(1, x.ndim))
    if differ(alpha.size, product(shape)):
        raise ValueError(f"{request.name}: alpha has shape {alpha.shape}, but the shared axes call for {shape}")
    return activations.broadcast_prelu(x, reshape(alpha, shape))


@with_gradient("biasadd", "x", "b", aliases=("bias_add",), gradient_aliases=("BiasAddGrad",))
def _bias_add(request: Request, x: Value, b: Value) -> Value:
    axis = 1 if request.flag(0) else x.ndim - 1
    if not 0 <= axis < x.ndim:
        raise ValueError(f"{request.name}: x has shape {x.shape}, and so no channel axis")
    check_shape(request.name, "b", b.shape, (x.shape[axis],))
    return x + reshape(b, (*b.shape, *[1] * (x.ndim - 1 - axis)))


@named("batchnorm")
def _batch_norm(request: Request) -> Value:
    _, (x, *vectors), restored = _normalised(request)
    return restored(batch_norm(x, *vectors, eps=request.real(0, "epsilon")))


@named("batchnorm_bp")
def _batch_norm_bp(request: Request) -> list[Value]:
    """The statistics count as the batch's, so all of their gradient goes to x."""
    names, (x, scale, _, mean, variance), restored = _normalised(request)
    g, given = request.take(*names, "g")[-1], request.inputs[1]
    check_shape(request.name, "g", g.shape, request.inputs[0].shape)
    dy = as_channels(g, _kept_axes(request))[0]
    dx, dscale, dbias = batch_gradients(dy, x, scale, mean, variance, request.real(0, "epsilon"))
    vectors = {"mean": np.zeros_like(dbias), "variance": np.zeros_like(dbias), "gamma": dscale, "beta": dbias}
    return [restored(dx), *(reshape(vectors[name], given.shape) for name in names[1:])]


def _kept_axes(request: Request) -> list[int]:
    return sorted(parse_axes(request.name, request.integers()[2:] or -1, request.inputs[0].ndim))


def _normalised(request: Request) -> tuple[list[str], list[Value], Callable[[Value], Value]]:
    """The inputs' names, the five inputs of `batch_norm`, and the way back to the shape of x."""
    extras = [name for at, name in enumerate(("gamma", "beta")) if request.integer(at, f"whether there is a {name}")]
    names = ["x", "mean", "variance", *extras]
    x, *others = request.take(*names)
    kept, given = _kept_axes(request), dict(zip(names[1:], others, strict=True))
    shape = tuple(n if axis in kept else 1 for axis, n in enumerate(x.shape)) if kept[1:] else (x.shape[kept[0]],)
    for name, array in given.items():
        check_shape(request.name, name, array.shape, shape)
    arrays = {"gamma": np.ones_like(given["mean"]), "beta": np.zeros_like(given["mean"])} | given
    merged, restored = as_channels(x, kept)
    vectors = [reshape(arrays[name], (product(shape),)) for name in ("gamma", "beta", "mean", "variance")]
    return names, [merged, *vectors], restored
