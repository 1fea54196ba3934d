"""The stand-in's functions. Each has the leading parameters of CuPy's, and no others."""

import numpy as np

from hosted import state
from hosted.array import ndarray, unwrap, upload, wrap

NAMES, LINALG = {}, {}

_NOT_IN_CUPY = ("isnat", "matvec", "spacing", "vecdot", "vecmat")


def offered(function):
    NAMES[function.__name__.rstrip("_")] = np.errstate(all="ignore")(function)  # A card raises no warnings.
    return function


def array_only(value):
    return unwrap(value, scalars=False)


def _offer_ufunc(name, ufunc):
    @np.errstate(all="ignore")
    def call(*operands, out=None, dtype=None):
        memories, options = [unwrap(operand) for operand in operands], {} if dtype is None else {"dtype": dtype}
        if out is None:
            return wrap(ufunc(*memories, **options))
        ufunc(*memories, out=array_only(out), **options)
        return out

    call.is_ufunc = True
    NAMES[name] = call


for _name, _ufunc in vars(np).items():
    if isinstance(_ufunc, np.ufunc) and _name not in _NOT_IN_CUPY:
        _offer_ufunc(_name, _ufunc)


def _offer_inexact(name, kinds, formula):
    """CuPy's own formula, for operands of these kinds."""
    exact = NAMES[name]

    @np.errstate(all="ignore")
    def call(a, b):
        dtype = np.result_type(unwrap(a), unwrap(b))
        return wrap(formula(unwrap(a), unwrap(b)).astype(dtype)) if dtype.kind in kinds else exact(a, b)

    call.is_ufunc = True
    NAMES[name] = call


_offer_inexact("floor_divide", "f", lambda a, b: np.floor(a / b))
_offer_inexact("remainder", "f", lambda a, b: a - np.floor(a / b) * b)
_offer_inexact("fmod", "iu", lambda a, b: np.where(b == 0, 0, np.fmod(a, b, dtype=float)))


def _offer_reductions(name, takes_dtype):
    def typed(a, axis=None, dtype=None, *, keepdims=False):
        options = {} if dtype is None else {"dtype": dtype}
        return wrap(getattr(np, name)(array_only(a), axis=axis, keepdims=keepdims, **options))

    def untyped(a, axis=None, *, keepdims=False):
        return typed(a, axis, keepdims=keepdims)

    NAMES[name] = np.errstate(all="ignore")(typed if takes_dtype else untyped)


for _name in ("sum", "prod", "mean", "max", "min", "any", "all", "argmax", "argmin"):
    _offer_reductions(_name, takes_dtype=_name in ("sum", "prod", "mean"))


@offered
def asarray(a, dtype=None, order=None):
    if not isinstance(a, ndarray):
        a = upload(a, dtype)
    elif a.device.id != state.current.device:
        a = a.copy()  # CuPy moves it without a word.
    return a.astype(a.dtype if dtype is None else dtype, order or "K", copy=False)


@offered
def ascontiguousarray(a, dtype=None):
    return wrap(np.ascontiguousarray(array_only(a), dtype), a)


@offered
def empty(shape, dtype=float):
    # Memory from CuPy's pool holds anything. These bits are NaN in every float type.
    memory = np.empty(shape, dtype)
    memory.reshape(-1).view(np.uint8)[:] = 0xFF
    return wrap(memory)


@offered
def zeros(shape, dtype=float):
    return wrap(np.zeros(shape, dtype))


@offered
def ones(shape, dtype=float):
    return wrap(np.ones(shape, dtype))


@offered
def full(shape, fill_value, dtype=None):
    return wrap(np.full(shape, unwrap(fill_value), dtype))


@offered
def zeros_like(a, dtype=None, order="K"):
    return wrap(np.zeros_like(array_only(a), dtype, order))


@offered
def ones_like(a, dtype=None, order="K"):
    return wrap(np.ones_like(array_only(a), dtype, order))


@offered
def arange(start, stop=None, step=1, dtype=None):
    return wrap(np.arange(start, stop, step, dtype))


@offered
def eye(N, *, dtype=float):
    return wrap(np.eye(N, dtype=dtype))


@offered
def ndim(a):
    return a.ndim


@offered
def broadcast_shapes(*args):
    return np.broadcast_shapes(*args)


@offered
def broadcast_to(array, shape):
    return wrap(np.broadcast_to(array_only(array), shape), array)


@offered
def moveaxis(a, source, destination):
    return wrap(np.moveaxis(array_only(a), source, destination), a)


@offered
def transpose(a, axes=None):
    return a.transpose(axes)


@offered
def expand_dims(a, axis):
    return wrap(np.expand_dims(array_only(a), axis), a)


@offered
def atleast_1d(*arys):
    (a,) = arys
    return wrap(np.atleast_1d(array_only(a)), a)


@offered
def concatenate(tup, axis=0):
    return wrap(np.concatenate([array_only(part) for part in tup], axis))


@offered
def stack(tup, axis=0):
    return wrap(np.stack([array_only(part) for part in tup], axis))


@offered
def where(condition, x=None, y=None):
    return wrap(np.where(array_only(condition), unwrap(x), unwrap(y)))


@offered
def copyto(dst, src, casting="same_kind", where=None):
    np.copyto(array_only(dst), unwrap(src), casting, True if where is None else array_only(where))


@offered
def cumsum(a, axis=None, dtype=None):
    return wrap(np.cumsum(array_only(a), axis, dtype))


@offered
def cumprod(a, axis=None, dtype=None):
    return wrap(np.cumprod(array_only(a), axis, dtype))


@offered
def argsort(a, axis=-1, kind=None):
    assert kind in (None, "stable"), "CuPy has no other"
    return wrap(np.argsort(array_only(a), axis, "stable"))


@offered
def take(a, indices, axis=None):
    return a.take(indices, axis)


def _along_axis(a, indices, axis):
    array_only(indices)
    grids = np.ix_(*map(np.arange, a.shape))
    return tuple(indices if other == axis % a.ndim else grid for other, grid in enumerate(grids))


@offered
def take_along_axis(a, indices, axis):
    return a[_along_axis(a, indices, axis)]


@offered
def put_along_axis(arr, indices, values, axis):
    arr[_along_axis(arr, indices, axis)] = values


@offered
def nonzero(a):
    state.waits.append(4)  # The result's size.
    return wrap(np.nonzero(array_only(a)))


@np.errstate(all="ignore")
def det(a):
    return wrap(np.linalg.det(array_only(a)))


def svd(a):
    return wrap(tuple(np.linalg.svd(array_only(a))))


LINALG.update(det=det, svd=svd)


def _transform(name):
    return lambda a, n=None, axis=-1, norm=None: wrap(getattr(np.fft, name)(array_only(a), n, axis, norm))


FFT = {name: _transform(name) for name in ("fft", "ifft", "rfft", "irfft")}
