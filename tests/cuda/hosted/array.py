"""The stand-in's array: NumPy's memory behind a type that never mixes with NumPy's."""

import functools
import sys
from types import SimpleNamespace

import numpy as np

from hosted import state

SCALARS = (bool, int, float, complex, np.generic)


def wrap(result, *operands):
    """NumPy's result as a device array. There are no scalars on a device, and a view names its owner."""
    if isinstance(result, tuple):
        return tuple(wrap(part, *operands) for part in result)
    memory = np.asarray(result)
    for operand in operands:
        if isinstance(operand, ndarray) and _root(memory) is _root(operand._memory):
            return ndarray(memory, operand._device, operand if operand.base is None else operand.base)
    return ndarray(memory, state.current.device)


def unwrap(value, scalars=True):
    """An operand of a kernel: an array on the current device, or a number."""
    if isinstance(value, ndarray):
        if value._device != state.current.device:
            raise ValueError(f"The device where the array resides ({value._device}) is not the current device")
        return value._memory
    if scalars and isinstance(value, SCALARS):
        return value
    raise TypeError(f"Unsupported type {type(value)}")


def upload(value, dtype=None):
    memory = np.array(value, dtype)
    if memory.ndim == 0 and memory == 0:
        memory[...] = 0  # CuPy clears the memory, whatever the zero's sign.
    return ndarray(memory.astype(memory.dtype.newbyteorder("=")), state.current.device)


def wrapped_around(index, size):
    """CuPy checks no index array, and wraps it round its axis instead."""
    return index.astype(np.int64) % size if size else index


def _root(memory):
    while isinstance(memory.base, np.ndarray):
        memory = memory.base
    return memory


def _module():
    return sys.modules["cupy"]


class ndarray:
    __module__ = "cupy"
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, memory, device, base=None):
        self._memory, self._device, self.base = memory, device, base

    shape, dtype, strides, ndim, size, itemsize, nbytes = (
        property(lambda self, name=name: getattr(self._memory, name))
        for name in ("shape", "dtype", "strides", "ndim", "size", "itemsize", "nbytes")
    )

    @property
    def flags(self):
        flags = self._memory.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def data(self):
        return SimpleNamespace(ptr=self._memory.__array_interface__["data"][0], device_id=self._device)

    @property
    def device(self):
        return state.Device(self._device)

    @property
    def T(self):
        return self.transpose()

    real, imag = (
        property(lambda self, name=name: wrap(getattr(self._memory, name), self)) for name in ("real", "imag")
    )

    def __len__(self):
        return len(self._memory)

    def __iter__(self):
        return (self[position] for position in range(len(self)))

    def __repr__(self):
        return f"<on cuda:{self._device}: {self._memory!r}>"

    # To the host.

    def get(self):
        state.waits.append(self.nbytes)
        return self._memory.copy()

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __format__(self, specification):
        return format(self.get(), specification)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    # Views, which touch no memory and so work from any device.

    def view(self, dtype=None):
        return wrap(self._memory.view(dtype or self.dtype), self)

    def reshape(self, *shape):
        return wrap(self._memory.reshape(*shape), self)

    def transpose(self, *axes):
        return wrap(self._memory.transpose(*axes), self)

    def swapaxes(self, axis1, axis2):
        return wrap(self._memory.swapaxes(axis1, axis2), self)

    def squeeze(self, axis=None):
        return wrap(self._memory.squeeze(axis), self)

    def ravel(self):
        return wrap(self._memory.ravel(), self)

    # Kernels.

    def astype(self, dtype, order="K", *, copy=True):
        with np.errstate(all="ignore"):
            memory = self._memory.astype(dtype, order, copy=copy)
        return self if memory is self._memory else wrap(memory, unwrap(self))

    def copy(self, order="C"):
        return wrap(self._memory.copy(order))

    def take(self, indices, axis=None):
        index = unwrap(indices) if isinstance(indices, ndarray) else np.asarray(indices, int)
        size = self.size if axis is None else self.shape[axis]
        return wrap(unwrap(self).take(wrapped_around(index, size), axis))

    def clip(self, min=None, max=None):
        return wrap(unwrap(self).clip(*(None if bound is None else unwrap(bound) for bound in (min, max))))

    def __getitem__(self, index):
        return wrap(self._memory[self._index(index)], self)

    def __setitem__(self, index, value):
        if not isinstance(value, ndarray) and np.ndim(value):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        with np.errstate(all="ignore"):
            unwrap(self)[self._index(index)] = unwrap(value) if isinstance(value, ndarray) else value

    def _index(self, index):
        entries = [
            unwrap(entry) if isinstance(entry, ndarray) else np.asarray(entry) if isinstance(entry, list) else entry
            for entry in (index if isinstance(index, tuple) else (index,))
        ]
        if not any(entry is Ellipsis for entry in entries):
            entries.append(Ellipsis)  # One element is a view too.
        masks = [isinstance(entry, np.ndarray) and entry.dtype == bool for entry in entries]
        widths = [
            entry.ndim if is_mask else int(entry is not None and entry is not Ellipsis)
            for entry, is_mask in zip(entries, masks, strict=True)
        ]
        axis = 0
        for place, entry in enumerate(entries):
            if masks[place]:
                state.waits.append(4)  # CuPy reads back how many are true, to assign too.
            elif isinstance(entry, np.ndarray):
                entries[place] = wrapped_around(entry, self.shape[axis])
            axis += self.ndim - sum(widths) if entry is Ellipsis else widths[place]
        return tuple(entries)

    # NumPy's functions find CuPy's of the same name, and pass their arguments on unchanged.

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        operands = (*inputs, *options.get("out", ()))
        function = getattr(_module(), ufunc.__name__, None)
        if method != "__call__" or not all(isinstance(x, (*SCALARS, ndarray, np.ndarray)) for x in operands):
            return NotImplemented
        if "out" in options:
            (options["out"],) = options["out"]
        if ufunc in (np.less, np.less_equal, np.equal, np.not_equal, np.greater, np.greater_equal):
            inputs = [x.item() if isinstance(x, np.ndarray) and x.ndim == 0 else x for x in inputs]
        return NotImplemented if function is None else function(*inputs, **options)

    def __array_function__(self, function, types, args, kwargs):
        try:
            own = functools.reduce(getattr, [*function.__module__.split(".")[1:], function.__name__], _module())
        except AttributeError:
            return NotImplemented
        return own(*args, **kwargs) if all(issubclass(t, ndarray | np.ndarray) for t in types) else NotImplemented


def _delegate(name):
    return lambda self, *args, **kwargs: getattr(_module(), name)(self, *args, **kwargs)


def _add_operator(name, ufunc, reflected=True):
    setattr(ndarray, f"__{name}__", lambda self, other: ufunc(self, other))
    if reflected:
        setattr(ndarray, f"__r{name}__", lambda self, other: ufunc(other, self))
    if reflected and ufunc is not np.matmul:
        setattr(ndarray, f"__i{name}__", lambda self, other: getattr(_module(), ufunc.__name__)(self, other, out=self))


for _name in ("sum", "prod", "mean", "max", "min", "any", "all", "argmax", "argmin", "cumsum"):
    setattr(ndarray, _name, _delegate(_name))
for _name, _function in {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}.items():
    setattr(ndarray, f"__{_name}__", _delegate(_function))
for _name, _ufunc in {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}.items():
    _add_operator(_name, _ufunc)
for _name, _ufunc in {
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}.items():
    _add_operator(_name, _ufunc, reflected=False)
