"""How an operator's translation is declared.

A translation is a function of a `Site`, then the node's inputs by position and its attributes by keyword. So an
argument that a later opset turned from an attribute into an input needs only one parameter. Since it is written in
ops, one function both records on nodes and evaluates on arrays.
"""

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.core.backend import Array
from stridewise.core.dims import Size
from stridewise.core.dtypes import is_float
from stridewise.core.node import Node, Value
from stridewise.core.op import as_tuple
from stridewise.ops.array.casts import Cast, cast
from stridewise.ops.named import NamedResult

Function = TypeVar("Function", bound=Callable[..., Any])

Ints: TypeAlias = Sequence[int]
Sizes: TypeAlias = Sequence[Size]

# What an input is to its operator.
#   data: anything that a gradient flows to
#   weight: data that trains if it is stored, whatever it looks like
#   codes: integers that stand for weights; the operator is recorded, so that they stay small and exact
#   setting: does not train, though the model may compute it
#   fixed: decides an axis, a rank or a mode, so it must be known at load; the translation gets numbers or lists
#   size: as fixed, but the model may compute it from data. The numbers are then sizes, or for floats `Ratio`s.
#   bound: as fixed where it is known at load, and otherwise a node
#   flat: its values are read, but pass no gradient
#   shape: only its shape is read
Role: TypeAlias = Literal["data", "weight", "codes", "setting", "fixed", "size", "bound", "flat", "shape"]


class Site(NamedTuple):
    """Where a translation is applied."""

    opset: int
    outputs: int  # How many results are read.
    dtypes: tuple[Any, ...]  # Those of the inputs, for the fixed ones arrive without theirs.
    graph: GraphBuilder | None  # None while evaluating at load.
    operator: str
    counters: tuple[Value, ...] = ()  # For each loop round the node, the number of its turn.

    def lift(self, array: Array) -> Value:
        """`array` in a form that ops can combine with unknown sizes."""
        return array if self.graph is None else self.graph.lift(array)

    def constant(self, value: Value) -> Array | None:
        """The array behind an input, if it can never change."""
        if self.graph is not None and type(value.call.op) is Cast:  # As from a half-width float.
            return None if (array := self.constant(value.call.inputs[0])) is None else cast(array, value.dtype)
        return value if self.graph is None else value.recorder.constant_value(value)


class Translation(NamedTuple):
    function: Callable[..., Any]
    since: int
    signature: inspect.Signature
    roles: tuple[Role, ...]  # The last one also stands for any further inputs.

    def with_roles(self, inputs: Sequence[str]) -> list[tuple[str, Role]]:
        return list(zip(inputs, self.roles + self.roles[-1:] * len(inputs), strict=False))

    def annotation(self, attribute: str) -> Any:
        """That of the parameter which takes an attribute, or None if none does."""
        for entry in self.signature.parameters.values():
            if entry.kind is entry.VAR_KEYWORD or (entry.kind is entry.KEYWORD_ONLY and entry.name == attribute):
                return entry.annotation
        return None


# The newest meaning of each operator comes first.
TRANSLATIONS: dict[str, list[Translation]] = {}


def operator(*names: str, since: int = 1, **roles: Role) -> Callable[[Function], Function]:
    """Declare what `names` mean from opset `since` on. `roles` gives each input that is not data, by parameter.

    A name outside the standard domain has its own in front, as in "com.microsoft.Gelu".
    """

    def declare(function: Function) -> Function:
        signature = inspect.signature(function)
        inputs = [entry.name for entry in signature.parameters.values() if entry.kind is not entry.KEYWORD_ONLY][1:]
        translation = Translation(function, since, signature, tuple(roles.get(key, "data") for key in inputs))
        for name in names:
            TRANSLATIONS[name] = sorted([*TRANSLATIONS.get(name, ()), translation], key=lambda version: -version.since)
        return function

    return declare


# The operators that hold graphs, sequences or optionals. Each is a function of the translator, the step and its
# attributes, and gives a list of its results, or None if it has seen to those itself.
CONSTRUCTS: dict[str, Translation] = {}


def construct(name: str, *roles: Role) -> Callable[[Function], Function]:
    def declare(function: Function) -> Function:
        CONSTRUCTS[name] = Translation(function, 1, inspect.signature(function), roles or ("data",))
        return function

    return declare


def as_read(function: Function) -> Function:
    """Mark the result of a translation into several ops, so that saving can write the one operator again."""

    @functools.wraps(function)
    def marked(site: Site, *inputs: Value, **attributes: Any) -> Value:
        results = function(site, *inputs, **attributes)
        operands = [x for x in inputs if not isinstance(x, list | None)]
        numbers = [number for x in inputs if isinstance(x, list) for number in x]
        if site.outputs > 1 or not all(isinstance(x, Node) for x in operands) or set(map(type, numbers)) - {int}:
            return results
        if not isinstance(y := as_tuple(results)[0], Node) or not is_float(y.dtype):
            return results
        # Outside branches and loops, a public function has left its own mark, under its lower-case name.
        if type(y.call.op) is NamedResult and y.call.op.function.islower():
            return results
        given = [isinstance(x, Node) or x for x in inputs]  # True for an operand, and else integers or None.
        node = {"opset": site.opset, "given": given, "attributes": attributes}
        return NamedResult(site.operator, (json.dumps(node),))(y, *operands)

    return marked  # type: ignore[return-value]


@functools.lru_cache(1024)
def translation_for(name: str, opset: int) -> Translation | None:
    return next((version for version in TRANSLATIONS.get(name, ()) if version.since <= opset), None)


def applied(site: Site, name: str, *inputs: Value, opset: int = 24, **attributes: Any) -> Any:
    """What the operator `name` gives, for the translation of another that is made of it."""
    if (translation := translation_for(name, opset)) is None:
        raise ValueError(f"it is made of the operator {name!r}, which is not supported")
    return translation.function(site._replace(opset=opset, operator=name), *inputs, **attributes)


def single(value: Any) -> Any:
    """A fixed scalar, which exporters also write as a list of one."""
    if not isinstance(value, list):
        return value
    if len(value) != 1:
        raise ValueError(f"expected one number, but got {value}")
    return single(value[0])


def several(value: Any) -> list[Any]:
    """A fixed list, which exporters also write as a scalar if it has one entry."""
    return value if isinstance(value, list) else [value]
