"""Replacing the calls of a model's local functions by their bodies."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import onnx

from stridewise.onnx.schemas import standard_opset

# A few functions that call one another twice would otherwise fill the memory.
MAX_INLINED_NODES = 1_000_000
MAX_NESTING = 100


class Scope(NamedTuple):
    """Where a node was written."""

    opset: int  # A function has its own.
    depth: int = 0


class Functions:
    def __init__(self, functions: Iterable[onnx.FunctionProto], taken: set[str], suffix: str = "_") -> None:
        """The names inside a call get `suffix` and a number, and are added to those `taken`."""
        self._functions = {(entry.domain, entry.name, entry.overload): entry for entry in functions}
        self._taken, self._suffix = taken, suffix
        self._numbers, self._inlined = itertools.count(1), 0

    def inlined(self, nodes: Iterable[onnx.NodeProto], scope: Scope) -> Iterator[tuple[onnx.NodeProto, Scope]]:
        """The nodes, of which none calls a local function. The graphs in their attributes still may."""
        for node in nodes:
            function = self._functions and self._functions.get((node.domain, node.op_type, node.overload))
            if not function:
                yield node, scope
                continue
            self._inlined += len(function.node) + 1
            if scope.depth == MAX_NESTING or self._inlined > MAX_INLINED_NODES:
                raise ValueError(f"its local function {function.name!r} calls itself, or is too large once inlined")
            inner = Scope(standard_opset(function.opset_import, scope.opset), scope.depth + 1)
            yield from self.inlined(self._instance(function, node), inner)

    def _instance(self, function: onnx.FunctionProto, call: onnx.NodeProto) -> list[onnx.NodeProto]:
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ValueError(f"a call of its local function {function.name!r} has too many inputs or outputs")
        attributes = {entry.name: entry for entry in (*function.attribute_proto, *call.attribute)}
        names = {"": "", **dict(itertools.zip_longest(function.input, call.input, fillvalue=""))}
        body = onnx.GraphProto(node=function.node)
        copies = []
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual and names.setdefault(formal, actual) != actual:
                copies.append(onnx.helper.make_node("Identity", [names[formal]], [actual]))
        suffix = f"{self._suffix}_{next(self._numbers)}"
        for name in names_in(body):
            if name not in names:
                names[name] = self._claim(f"{name}{suffix}")
        _bind(body, names, attributes, suffix)
        return [*body.node, *copies]

    def _claim(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def names_in(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (entry.name for entry in _declarations(graph))
    for node in graph.node:
        yield from (*node.input, *node.output)
        for entry in node.attribute:
            if entry.HasField("g"):
                yield from names_in(entry.g)


def _declarations(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto | onnx.TensorProto]:
    return [*graph.input, *graph.output, *graph.initializer, *(entry.values for entry in graph.sparse_initializer)]


def _bind(
    graph: onnx.GraphProto, names: Mapping[str, str], attributes: Mapping[str, onnx.AttributeProto], suffix: str
) -> None:
    """Rename the values of `graph` in place, and fill in the attributes that refer to the function's."""
    for declaration in _declarations(graph):
        declaration.name = names[declaration.name]
    for node in graph.node:
        node.name = node.name and f"{node.name}{suffix}"
        node.input[:], node.output[:] = ([names[name] for name in side] for side in (node.input, node.output))
        for position, entry in reversed(list(enumerate(node.attribute))):
            if entry.ref_attr_name in attributes:
                name = entry.name
                entry.CopyFrom(attributes[entry.ref_attr_name])
                entry.name = name
            elif entry.ref_attr_name:
                del node.attribute[position]  # So the operator's own default holds.
            elif entry.HasField("g"):
                _bind(entry.g, names, attributes, suffix)
