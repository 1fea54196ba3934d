"""im2col, upsampling, grey-scale dilation and response normalisation."""

from stridewise.core import arguments
from stridewise.core.dims import differ
from stridewise.core.node import Value
from stridewise.core.spec import spatial_axes
from stridewise.core.window import Window
from stridewise.dialects import tensorflow, windows
from stridewise.dialects._shared import gradients, of_rank
from stridewise.dialects.nd4j._request import Request, geometry, named
from stridewise.ops.nn.response_norm import LocalResponseNorm
from stridewise.ops.window.columns import Col2im, Im2col
from stridewise.ops.window.resample import Resample, upsample


@named("im2col")
def _im2col(request: Request) -> Value:
    op = Im2col(_column_window(request), fill=request.real(0, "the padding's value", 0.0))
    return op(*request.take("x", ndim=4), out=request.out)


@named("im2col_bp")
def _im2col_bp(request: Request) -> list[Value]:
    x, g = request.take("x", "g")
    return gradients(request.name, Im2col(_column_window(request)), g, of_rank(request.name, "x", x, 4))


@named("col2im")
def _col2im(request: Request) -> Value:
    (columns,) = request.take("columns", ndim=6)
    meanings = ("sH", "sW", "pH", "pW", "H", "W", "dH", "dW", "an unused mode")
    given = [request.integer(position, meaning) for position, meaning in enumerate(meanings)]
    window = windows.nd4j(request.name, 2, columns.shape[2:4], given[0:2], given[2:4], given[6:8], windows.ND4J_VALID)
    size = arguments.sizes(request.name, "H, W", given[4:6], 2)
    return Col2im(window.fitted(size, columns.shape[4:]), size)(columns, out=request.out)


def _enrol_upsampling(name: str, rank: int) -> None:
    # Unlike in convolution and pooling, a flag of 0 means channels last here.
    @named(name)
    def forward(request: Request) -> Value:
        (x,) = request.take("x", ndim=rank + 2)
        factors = [request.integer(axis, f"the factor on axis {axis}") for axis in range(rank)]
        return upsample(x, factors, channels_last=not request.integer(rank, "channels first", 0), out=request.out)

    @named(f"{name}_bp")
    def backward(request: Request) -> list[Value]:
        x, g = request.take("x", "g", ndim=rank + 2)
        axes = spatial_axes(x.ndim, not request.integer(0, "channels first", 0))
        if any(x.shape[axis] == 0 or g.shape[axis] == 0 or differ(g.shape[axis] % x.shape[axis], 0) for axis in axes):
            raise ValueError(
                f"{request.name}: g has shape {g.shape}, but must be x's shape {x.shape} times whole factors on "
                f"axes {axes}; iargs[0] is 1 for channels first"
            )
        return gradients(request.name, Resample(axes, tuple(g.shape[axis] for axis in axes)), g, x)


_enrol_upsampling("upsampling2d", 2)
_enrol_upsampling("upsampling3d", 3)


@named("dilation2d")
def _dilation2d(request: Request) -> Value:
    x, w = request.take("x", "w")
    padding = "SAME" if request.integer(0, "SAME or not") else "VALID"
    if len(request.inputs) > 2:
        request.take("x", "w", "rates", "strides")
        rates, strides = request.listed(2, "rates"), request.listed(3, "strides")
    else:
        rates = tuple(request.integer(1 + axis, "a rate") for axis in range(4))
        strides = tuple(request.integer(5 + axis, "a stride") for axis in range(4))
    return tensorflow.dilation2d(x, w, strides, padding, "NHWC", rates)


@named("lrn")
def _lrn(request: Request) -> Value:
    return _response_norm(request)(*request.take("x", ndim=4), out=request.out)


@named("lrn_bp")
def _lrn_bp(request: Request) -> list[Value]:
    x, g = request.take("x", "g", ndim=4)
    return gradients(request.name, _response_norm(request), g, x)


def _column_window(request: Request) -> Window:
    (kernel, stride, padding, dilation), mode = geometry(request.name, 2, request.iargs)
    return windows.nd4j(request.name, 2, kernel, stride, padding, dilation, mode)


def _response_norm(request: Request) -> LocalResponseNorm:
    radius = arguments.integer(request.name, "iargs[0], the depth,", request.integer(0, "the depth"), least=0)
    bias, alpha, beta = (request.real(position, meaning) for position, meaning in enumerate(("bias", "alpha", "beta")))
    return LocalResponseNorm(radius, radius, alpha, beta, bias, axis=3)
