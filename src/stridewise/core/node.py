"""Values that record what is done to them, for a graph or for a gradient."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from stridewise.core.aliasing import (
    PASSING_THROUGH,
    SURELY_VIEWING,
    VIEWING,
    Alias,
    Memory,
    Region,
    gives_view,
    is_basic_index,
    is_in_c_order,
    stands_for_scalar,
)
from stridewise.core.callers import is_calling_with
from stridewise.core.dims import Shape, Size, product, shapes_differ
from stridewise.core.dtypes import DType
from stridewise.core.overrides import NUMPY_FUNCTIONS, call_override, is_foreign
from stridewise.core.recorder import CATCHING_UP, STAGING, Call, NotConcrete, Recorder
from stridewise.core.spec import Spec

# An array or a node. Ops take and return either.
Value: TypeAlias = Any

# NumPy hands these to the node given as `like=`, and drops that argument on the way.
_CREATORS = (np.arange, np.empty, np.zeros, np.ones, np.full)

_FILLED_LIKE = (np.empty_like, np.zeros_like, np.ones_like, np.full_like)

# Where their result has no axes, these give an array, and NumPy's other functions a scalar.
_NEVER_SCALAR = (*_CREATORS, *_FILLED_LIKE, np.where, np.tensordot)

# What NumPy calls the array that a function may give back, or a view of.
_FIRST_NAMES = ("a", "A", "m", "v", "ary", "array", "val")


def _method(function: Callable[..., Any]) -> Callable[..., Value]:
    """The method that does what NumPy's `function` does."""

    def method(self: Node, *args: Any, **kwargs: Any) -> Value:
        return _dispatch(function, (self, *args), kwargs)

    method.__name__, method.__doc__ = function.__name__, f"As `numpy.{function.__name__}`."
    return method


def _in_place(ufunc: np.ufunc) -> Callable[..., Value]:
    def method(self: Node, other: Any) -> Value:
        if self.recorder.rebinds or self.is_scalar:
            return NotImplemented  # Python then reads `a += b` as `a = a + b`.
        result = _dispatch(ufunc, (self, other), {})
        is_larger = result.shape != self.shape and shapes_differ(result.shape, self.shape)
        if is_larger or (result.dtype != self.dtype and not np.can_cast(result.dtype, self.dtype, "same_kind")):
            # NumPy refuses this, but programs written for 0.1 rely on its meaning `a = a + b`.
            if isinstance(result, Node):
                result.outgrew = self.spec
            return result
        if result.dtype != self.dtype:
            result = result.astype(self.dtype)
        alias = alias_of(self)
        if alias.head is not None and alias.head.alias.is_current():
            self[...] = result
            alias.settle(result)
        else:
            alias.write(result)
        return self

    return method


class Node(NDArrayOperatorsMixin):
    """Result number `index` of a call. It behaves as an array does."""

    __slots__ = ("alias", "call", "in_c_order", "index", "is_scalar", "outgrew", "recorder", "spec")

    def __init__(self, recorder: Recorder, call: Call, index: int, spec: Spec) -> None:
        self.recorder, self.call, self.index, self.spec = recorder, call, index, spec
        self.alias: Alias | None = None  # Once it is, or has, a view, or has been changed in place.
        self.is_scalar = False  # Whether NumPy would give a number here, and not an array with no axes.
        self.in_c_order = False  # Whether NumPy would surely give a C-contiguous array here.
        self.outgrew: Spec | None = None  # Of `a`, if this is a result of `a += b` that did not fit there.

    __hash__ = object.__hash__

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def size(self) -> Size:
        return product(self.spec.shape)

    @property
    def T(self) -> Value:
        return self.transpose()

    @property
    def mT(self) -> Value:
        return _dispatch(np.matrix_transpose, (self,), {})

    @property
    def real(self) -> Value:
        return _dispatch(np.real, (self,), {})

    @property
    def imag(self) -> Value:
        return _dispatch(np.imag, (self,), {})

    def reshape(self, *shape: Any, **options: Any) -> Value:
        return _dispatch(np.reshape, (self, shape[0] if len(shape) == 1 else shape), options)

    def transpose(self, *axes: Any) -> Value:
        return _dispatch(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def flatten(self, order: str = "C") -> Value:
        flat = self.ravel(order)
        current(flat).alias = None  # Unlike ravel, it copies.
        return flat

    all = _method(np.all)
    any = _method(np.any)
    argmax = _method(np.argmax)
    argmin = _method(np.argmin)
    argsort = _method(np.argsort)
    astype = _method(np.astype)
    clip = _method(np.clip)
    conj = conjugate = _method(np.conjugate)
    copy = __copy__ = _method(np.copy)
    cumprod = _method(np.cumprod)
    cumsum = _method(np.cumsum)
    diagonal = _method(np.diagonal)
    dot = _method(np.dot)
    max = _method(np.max)
    mean = _method(np.mean)
    min = _method(np.min)
    nonzero = _method(np.nonzero)
    prod = _method(np.prod)
    ravel = _method(np.ravel)
    repeat = _method(np.repeat)
    round = __round__ = _method(np.round)
    squeeze = _method(np.squeeze)
    std = _method(np.std)
    sum = _method(np.sum)
    swapaxes = _method(np.swapaxes)
    take = _method(np.take)
    trace = _method(np.trace)
    var = _method(np.var)

    def __getitem__(self, index: Any) -> Value:
        return _dispatch(operator.getitem, (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(value, Node) and (part := value.outgrew) is not None:
            # `a[i] += b` ends here, where an assignment's cast would drop fractions unseen.
            raise (TypeError if value.shape == part.shape else ValueError)(
                f"assignment: {value.dtype} of shape {value.shape} does not fit in place into {part.dtype} of shape "
                f"{part.shape}; to cast it, write a[i] = a[i] + b instead of a[i] += b"
            )
        _assign(self, index, value)

    @property
    def at(self) -> At:
        """`x.at[index].set(value)` is a new value: `x` with `value` at `index`."""
        return At(self)

    def fill(self, value: Any) -> None:
        self[...] = value

    put = _method(np.put)

    __iadd__ = _in_place(np.add)
    __isub__ = _in_place(np.subtract)
    __imul__ = _in_place(np.multiply)
    __imatmul__ = _in_place(np.matmul)
    __itruediv__ = _in_place(np.divide)
    __ifloordiv__ = _in_place(np.floor_divide)
    __imod__ = _in_place(np.remainder)
    __ipow__ = _in_place(np.power)
    __iand__ = _in_place(np.bitwise_and)
    __ior__ = _in_place(np.bitwise_or)
    __ixor__ = _in_place(np.bitwise_xor)
    __ilshift__ = _in_place(np.left_shift)
    __irshift__ = _in_place(np.right_shift)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a node with no axes")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Value]:
        return (self[position] for position in range(len(self)))

    def __format__(self, specification: str) -> str:
        value = unwrapped(current(self))
        return format(value, specification) if specification and not isinstance(value, Node) else str(self)

    def __int__(self) -> int:
        # Rounding has no gradient to lose.
        value = unwrapped(current(self))
        return self._refuse("a number") if isinstance(value, Node) else int(value)

    def __index__(self) -> int:
        # As for a `Dim`, which says why, this lets a node be a size in np.zeros(n, like=x).
        if self.shape or not is_calling_with(sys._getframe().f_back, "like"):
            raise TypeError(f"{self!r} cannot be interpreted as an integer")
        return -1

    def __float__(self) -> float:
        return float(self._plain("a number"))

    item = __float__

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self._plain("a plain array"), dtype)

    def _plain(self, kind: str) -> Any:
        node = current(self)
        value = node.recorder.unwrap(node)
        return value if node.recorder.is_fixed(node) else self._refuse(kind)

    def _refuse(self, kind: str) -> NoReturn:
        if isinstance(unwrapped(self), Node):
            reason, fix = "it has no value until its graph runs", "evaluate it first"
        else:
            reason, fix = "its gradient would be lost", "take its value with sw.stop_gradient"
        raise NotConcrete(
            f"a node cannot become {kind}, since {reason}; drop the conversion and use NumPy's functions on it "
            f"(np.stack in place of np.array, and np.zeros(shape, like=node) for an array to assign into), "
            f"or {fix}. The node is {self!r}"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        for value in (*inputs, *options.get("out", ()), options.get("where")) if options else inputs:
            if not isinstance(value, Node) and is_foreign(type(value), "__array_ufunc__"):
                return NotImplemented
        if method == "at" and len(inputs) == 3:
            return _assign(inputs[0], inputs[1], inputs[2], ufunc.__name__)
        if method in ("at", "reduceat"):
            raise TypeError(f"numpy.{ufunc.__name__}.{method} is not supported on nodes")
        if "out" in options:
            return _into(getattr(ufunc, method), ufunc.__name__, inputs, options)
        if method != "__call__":
            return _dispatch(getattr(np.ufunc, method), (ufunc, *inputs), options)
        result = _dispatch(ufunc, inputs, options)
        if isinstance(result, Node):
            result.in_c_order = all(map(is_in_c_order, inputs))
        return result

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if any(not issubclass(kind, Node) and is_foreign(kind, "__array_function__") for kind in types):
            return NotImplemented
        result = _dispatch(function, args, {**kwargs, "like": self} if function in _CREATORS else kwargs)
        is_blank = function in _FILLED_LIKE or (function in _CREATORS and function is not np.arange)
        return self.recorder.adopt(result, self) if is_blank and not isinstance(result, Node) else result


class At:
    """`x.at[index]`. Its methods give new values, in which a cell that `index` repeats is combined each time."""

    def __init__(self, node: Node, index: Any = ...) -> None:
        self._node, self._index = node, index

    def __getitem__(self, index: Any) -> At:
        return At(self._node, index)

    def set(self, value: Any) -> Value:
        return self._with(value, "replace")

    def add(self, value: Any) -> Value:
        return self._with(value, "add")

    def multiply(self, value: Any) -> Value:
        return self._with(value, "multiply")

    def max(self, value: Any) -> Value:
        return self._with(value, "maximum")

    def min(self, value: Any) -> Value:
        return self._with(value, "minimum")

    def _with(self, value: Any, function: str) -> Value:
        return NUMPY_FUNCTIONS[operator.setitem](self._node, self._index, value, function, in_place=False)


def _assign(target: Any, index: Any, value: Any, function: str = "replace") -> None:
    if not isinstance(target, Node):
        raise TypeError("a node cannot be written into a plain array; make that with np.zeros(shape, like=node)")
    if target.recorder.rebinds:
        raise TypeError(f"{target!r} cannot be changed in place; x.at[index].set(value) and .add give a new node")
    if target.is_scalar:
        raise TypeError(f"{target!r} stands for a number, which cannot be assigned to")
    NUMPY_FUNCTIONS[operator.setitem](target, index, value, function)


def _into(method: Callable[..., Any], name: str, inputs: Sequence[Any], options: dict[str, Any]) -> Value:
    """A method of the ufunc `name`, with `out=`."""
    target, *others = options.pop("out")
    if _is_changeable(target) and not others:
        mask = options.pop("where", True) if method.__name__ == "__call__" else True
        NUMPY_FUNCTIONS[np.copyto](target, method(*inputs, **options), where=mask)
        return target
    nodes = [current(value) for value in (target, *others, *inputs) if isinstance(value, Node)]
    if not isinstance(target, Node) and all(node.recorder.is_fixed(node) for node in nodes):
        return method(*map(unwrapped, map(current, inputs)), out=(target, *others), **options)
    raise TypeError(f"numpy.{name}: a node cannot be written into an array; write a = a + b, not a += b or out=a")


def unwrapped(value: Value) -> Value:
    """`value` without any gradient's tape: an array, or a graph's node."""
    while isinstance(value, Node) and (inner := value.recorder.unwrap(value)) is not value:
        value = inner
    return value


def current(value: Value) -> Value:
    """What `value` stands for after any changes in place. Whatever reads a user's node asks this first."""
    if not isinstance(value, Node) or value.alias is None:
        return value
    alias = value.alias
    if alias.pieces or alias.seen < len(alias.memory.writes):
        _catch_up(alias)
    return value if alias.latest is None else alias.latest


def _catch_up(alias: Alias) -> None:
    # The value outlives a branch or a loop body that happens to read it first.
    staging, catching_up = STAGING.set(None), CATCHING_UP.set(True)
    try:
        head = alias.head
        if head is not None and head.alias.is_current():
            views, pieces = alias.region.since(head.alias.region), head.alias.pieces
            alias.settle(pieces.read(head, views) if pieces else followed(current(head), views))
            return
        alias.check()
        if alias.pieces:
            alias.settle(alias.pieces.applied(alias.latest))
    finally:
        STAGING.reset(staging)
        CATCHING_UP.reset(catching_up)


def followed(value: Value, views: Iterable[Region]) -> Value:
    """What these views give, one after another, without a note of them."""
    for view in views:
        value = NUMPY_FUNCTIONS[view.function](value, *view.rest, **(view.kwargs or {}))
        value = value if view.part is None else value[view.part]
    return value


def head_of(node: Node) -> Node:
    head = alias_of(node).head
    return node if head is None else head


def detached(value: Value) -> Value:
    """A node for what `value` is now, which no change in place connects with it. Anything else stays as it is."""
    return NUMPY_FUNCTIONS[np.positive](value) if isinstance(value, Node) and not value.recorder.rebinds else value


def alias_of(node: Node) -> Alias:
    if node.alias is None:
        node.alias = Alias(Memory(node.shape, node.in_c_order), Region())
    return node.alias


def _dispatch(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Apply NumPy's `function`, noting where NumPy would give a view or a scalar."""
    if not args:
        names = (*_FIRST_NAMES, "x") if function in VIEWING else _FIRST_NAMES
        args = [kwargs.pop(name) for name in [name for name in names if name in kwargs][:1]]
    if function in VIEWING and _is_changeable(args[0]):
        return _view(function, args[0], args[1:], kwargs)
    result = _apply(function, args, kwargs)
    if function is np.broadcast_arrays:
        for source, view in zip(args, result, strict=True):
            if _is_changeable(source) and view is not source:
                view.alias = alias_of(source).view(np.broadcast_to, (view.shape,))
    elif getattr(result, "shape", None) == () and function not in _NEVER_SCALAR:
        is_scalar = function is not np.copy or stands_for_scalar(args[0])
        if isinstance(result, Node):
            result.is_scalar = is_scalar
        elif is_scalar and isinstance(result, np.ndarray):
            return result[()]
    return result


def _is_changeable(value: Any) -> bool:
    return isinstance(value, Node) and not value.recorder.rebinds and not value.is_scalar


def _view(function: Callable[..., Any], source: Node, rest: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    alias, head = alias_of(source), head_of(source)
    is_current, pieces = alias_of(head).is_current(), alias_of(head).pieces
    if is_current and pieces and function is operator.getitem and is_basic_index(rest[0]):
        result = pieces.read(head, Region(alias.region, function, rest).since(alias_of(head).region))
    elif is_current:
        result = _apply(function, (source, *rest), kwargs)
    else:
        # Only the elements that are taken need be up to date, and those of a view not before it is read.
        seen, alias.seen, waiting, alias.pieces = alias.seen, len(alias.memory.writes), alias.pieces, None
        try:
            alias.latest = waiting.applied(alias.latest) if waiting else alias.latest
            result = _apply(function, (source, *rest), kwargs)
        finally:
            alias.seen = seen
    is_view, is_several = gives_view(function, source, rest, kwargs), isinstance(result, list | tuple)
    if function in (np.reshape, np.ravel):
        orders = {argument for argument in (*rest, *kwargs.values()) if isinstance(argument, str)}
        is_view = not (orders <= {"C"} and alias.is_copied_by(function, result.shape))
    if is_view and function in PASSING_THROUGH and result.spec == source.spec:
        return source
    if function is np.imag:
        function = np.real  # Either part lies in all of its array's elements.
    for position, part in enumerate(result if is_several else [result]):
        if part is source:
            continue
        if is_view:
            part.alias = alias.view(function, rest, kwargs, position if is_several else None)
            part.alias.head = head if function in SURELY_VIEWING else None
            part.alias.seen = len(alias.memory.writes) if is_current else alias.seen
            continue
        if not is_current:
            (alias.view(function, rest) if function is operator.getitem else alias).check()
        if isinstance(part, Node):
            part.is_scalar = not part.shape and function is not np.astype
    return result


def _apply(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result = call_override(function, args, kwargs)
    # A call that changes nothing still gives a new node, so that naming the result does not rename the input.
    return NUMPY_FUNCTIONS[np.positive](result) if args and result is args[0] and isinstance(result, Node) else result
