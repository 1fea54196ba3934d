"""Tracing a function and running it compiled."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from stridewise.compiler.compilation import Workspaces
from stridewise.compiler.ownership import overlaps_another
from stridewise.compiler.program import Computation
from stridewise.compiler.runner import Runner
from stridewise.core.aliasing import Region, StaleView, is_in_c_order, stands_for_scalar
from stridewise.core.dtypes import native_order
from stridewise.core.node import Node, Value, alias_of
from stridewise.core.spec import Spec
from stridewise.core.values import as_array, as_numeric, spec_of
from stridewise.ir.tracing import trace
from stridewise.transforms.contents import Contents, is_hashable, is_opaque, spelling
from stridewise.transforms.snapshots import Snapshots
from stridewise.transforms.tape import Traced
from stridewise.transforms.transformed import Transformed
from stridewise.transforms.trees import LEAF, Structure, flatten

MAX_TRACES = 32
MAX_STATES = 4  # For one signature, how many states of its objects keep their traces.

_ARRAY_PROTOCOLS = ("__array__", "__dlpack__", "__array_interface__", "__array_struct__")

_COMPUTED = object()

Parameters = ParamSpec("Parameters")

_tracing = ContextVar("stridewise_tracing", default=False)


class Write(NamedTuple):
    """A change in place to `region` of the array argument with this number."""

    argument: int
    region: Region


class CachedTrace(NamedTuple):
    runner: Runner
    computation: Computation  # It gives the arrays among `returned`, and then a value for each of `writes`.
    returned: list[Any]  # The leaves of the result, with `_COMPUTED` for each array.
    structure: Structure
    writes: list[Write]
    in_c_order: Sequence[int]  # The array arguments whose layout the trace relies on.
    contents: Contents | None  # What the objects among the arguments held.


def jit(f: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    """Return a compiled version of `f`.

    The first call runs `f` to record its ops, and later calls run the optimised recording. `f` is recorded again if
    the arguments differ in their nesting, in an array's shape or dtype, or in the value of anything that is not an
    array, such as a Python number. Arrays that `f` closes over are copied when it is recorded.
    """
    if not callable(f):
        raise TypeError(f"jit: f must be a function, but is a {type(f).__name__}")
    return Jitted(f)


class Jitted(Transformed):
    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(f)
        self._workspaces: Workspaces = {}
        self._snapshots = Snapshots()
        self._traces: Callable[..., dict[Hashable, CachedTrace]] = functools.lru_cache(MAX_TRACES)(
            lambda *signature: {}
        )
        while isinstance(f, Transformed):
            f = f.f
        self._holders = () if is_opaque(f) else (f,)  # A model, or its method, is an argument too.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs))
        if _tracing.get() or any(isinstance(leaf, Node) for leaf in leaves):
            return self.f(*args, **kwargs)  # Whatever is recording already traces through `f`.
        arrays, holders, signature = [], [*self._holders], list[Any]()
        for leaf in leaves:
            if type(leaf) is np.ndarray or _is_array(leaf):
                arrays.append(array := as_array("jit", "an argument", leaf))
                spec = Spec(array.shape, native_order(array.dtype))
                signature.append(spec if array.shape else (spec, stands_for_scalar(leaf)))
            elif is_opaque(leaf):
                signature.append((type(leaf), spelling(leaf)))  # 1, 1.0 and True are equal.
            else:
                holders.append(leaf)
                signature.append(_identity(leaf))
        contents = Contents(holders, self._snapshots) if holders else None
        if contents and contents.arrays:
            signature += map(id, holders)  # Two unhashable models of one type must not displace each other.
        traces = self._traces(structure, *signature)
        compiled = traces.get(contents and contents.key)
        if compiled is None or not _same_arrays(compiled.contents, contents):
            # Replaced weights do not come back, and their traces are large.
            if len(traces) >= MAX_STATES or not all(_same_arrays(old.contents, contents) for old in [*traces.values()]):
                traces.clear()
            if (compiled := self._compile(structure, leaves, arrays, contents)) is None:
                return self.f(*args, **kwargs)
            traces[contents and contents.key] = compiled
        if compiled.in_c_order and not all(is_in_c_order(arrays[number]) for number in compiled.in_c_order):
            return self.f(*args, **kwargs)
        if compiled.writes and any(overlaps_another(arrays[write.argument], arrays) for write in compiled.writes):
            return self.f(*args, **kwargs)  # The trace takes the arguments to be separate arrays.
        return _run(compiled, arrays)

    def _compile(
        self,
        structure: Structure,
        given: list[Any],
        arrays: list[Any],
        contents: Contents | None,
        in_c_order: Sequence[int] = (),
    ) -> CachedTrace | None:
        """None if `f` reads a node of an enclosing `vjp` or graph, which must see the ops."""
        positions = [position for position, leaf in enumerate(given) if _is_array(leaf)]
        returned, writes, result_structure = list[Any](), list[Write](), LEAF

        def flat_f(*inputs: Any) -> list[Value]:
            nonlocal result_structure
            leaves = given.copy()
            for number in in_c_order:
                inputs[number].in_c_order = True
            for position, node, array in zip(positions, inputs, arrays, strict=True):
                node.recorder.examples[node] = array
                node.is_scalar, alias_of(node).memory.values = stands_for_scalar(given[position]), {}
                leaves[position] = node
            args, kwargs = structure.build(leaves)
            results, result_structure = flatten(self.f(*args, **kwargs))
            outputs = []
            for leaf in results:
                if is_computed := isinstance(leaf, Node) or _is_array(leaf):
                    outputs.append(as_numeric("jit", "a result", leaf))
                returned.append(_COMPUTED if is_computed else _plain_result(leaf))
            writes[:], written = _writes(inputs)
            return outputs + written

        paths = [*structure.children[0].paths("args"), *structure.children[1].paths("kwargs")]
        token = _tracing.set(True)
        try:
            function, captured = trace(flat_f, list(map(spec_of, arrays)), [paths[n] for n in positions])
        except StaleView:
            # The layouts may show that a reshape copies. Only such a trace relies on them.
            if in_c_order or not (found := [number for number, array in enumerate(arrays) if is_in_c_order(array)]):
                raise
            return self._compile(structure, given, arrays, contents, found)
        finally:
            _tracing.reset(token)
        if any(isinstance(value, Node) for value in captured):
            return None
        runner = Runner(self._workspaces)  # One working memory serves every signature.
        return CachedTrace(
            runner, Computation(function, captured), returned, result_structure, writes, in_c_order, contents
        )


def _run(compiled: CachedTrace, arrays: Sequence[Any]) -> Any:
    feeds = [array if array.dtype.isnative else array.astype(native_order(array.dtype)) for array in arrays]
    values = iter(compiled.runner(compiled.computation, feeds))
    result = compiled.structure.build([next(values) if leaf is _COMPUTED else leaf for leaf in compiled.returned])
    for argument, region in compiled.writes:
        target, is_exact = region.within(arrays[argument])
        if not is_exact:
            raise TypeError(
                "jit: the function changes in place a part of an argument that another array selects; "
                "write a = a + b instead of a += b, and return the new value"
            )
        value = next(values)
        if getattr(target.flags, "writeable", True):
            target[...] = value
    return result


def _writes(inputs: Sequence[Node]) -> tuple[list[Write], list[Node]]:
    """The changes that the function made to its arguments, and their values."""
    writes, values = [], []
    for number, node in enumerate(inputs):
        for region, value in (alias_of(node).memory.values or {}).items():
            while isinstance(value, Traced) and value.recorder.finished:
                value = value.primal
            writes.append(Write(number, region))
            values.append(value)
    return writes, values


def _same_arrays(a: Contents | None, b: Contents | None) -> bool:
    return a is None or b is None or a.has_arrays_of(b)


def _is_array(leaf: Any) -> bool:
    """Whether ops take `leaf` as an array. A range, or another hashable sequence, may be meant as sizes or axes."""
    if isinstance(leaf, np.generic):
        return not isinstance(leaf, str)
    if is_opaque(leaf) or isinstance(leaf, type):
        return False
    for protocol in _ARRAY_PROTOCOLS:
        if hasattr(leaf, protocol):
            return True
    try:
        memoryview(leaf)
    except TypeError:
        is_sequence = hasattr(leaf, "__len__") and hasattr(leaf, "__getitem__") and not hasattr(leaf, "keys")
        return is_sequence and not is_hashable(leaf) and _holds_numbers(leaf)
    return True


def _holds_numbers(sequence: Any) -> bool:
    try:
        return np.asarray(sequence).dtype.kind in "biuf"
    except ValueError:  # It is ragged.
        return False


def _identity(value: Any) -> tuple[type, Any]:
    """What stands for an object in the signature, beside its contents."""
    if is_hashable(value):
        return type(value), value
    if hasattr(value, "__dict__") or dataclasses.is_dataclass(value):
        return type(value), None
    raise TypeError(
        f"jit: an argument of type {type(value).__name__} is neither an array nor hashable; "
        "pass its arrays in a dict, list or tuple, or close over it"
    )


def _plain_result(leaf: Any) -> Any:
    if any(isinstance(field, Node) for field in flatten(getattr(leaf, "__dict__", None))[0]):
        raise TypeError(
            f"jit: the function returned its arrays inside a {type(leaf).__name__}; "
            "return them in a dict, list, tuple or named tuple"
        )
    return leaf
