"""An ONNX file as plain Python: arrays, and steps in an order in which they can run."""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from stridewise.builder.labels import Origin
from stridewise.core.backend import Array
from stridewise.core.dtypes import DType
from stridewise.core.messages import listing
from stridewise.onnx.functions import Functions, Scope, names_in
from stridewise.onnx.operators.registry import Ints, translation_for
from stridewise.onnx.schemas import STANDARD_DOMAINS, attribute_type, has_schema, standard_opset
from stridewise.onnx.tensors import NOT_NUMERIC, array_of, dense_array_of, dtype_of

OLDEST_OPSET = 7

# Older files had to list every initialiser as an input.
_FIRST_IR_WITH_DEFAULTS = 4

_NOT_NUMERIC = ("ImageDecoder", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer")

_CONSTANT_DTYPES = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}

# The types of the attributes of an operator that has no schema, by the annotations of its translation.
_ANNOTATED: dict[Any, int] = {
    int: onnx.AttributeProto.INT,
    float: onnx.AttributeProto.FLOAT,
    str: onnx.AttributeProto.STRING,
    Ints: onnx.AttributeProto.INTS,
    Sequence[float]: onnx.AttributeProto.FLOATS,
}

_READERS: dict[int, Callable[[onnx.AttributeProto, Path | None], Any]] = {
    onnx.AttributeProto.INT: lambda entry, _: entry.i,
    onnx.AttributeProto.INTS: lambda entry, _: entry.ints[:],
    onnx.AttributeProto.STRING: lambda entry, _: entry.s.decode(errors="replace"),
    onnx.AttributeProto.STRINGS: lambda entry, _: [text.decode(errors="replace") for text in entry.strings],
    onnx.AttributeProto.TENSOR: lambda entry, source: array_of(entry.t, source),
    onnx.AttributeProto.SPARSE_TENSOR: lambda entry, source: dense_array_of(entry.sparse_tensor, source),
}


class OnnxNode(NamedTuple):
    """One node of the file. An optional input or output that is left out has the name ""."""

    operator: str  # With its domain in front, unless that is the standard one.
    opset: int
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def bodies(self) -> list[Body]:
        return [value for value in self.attributes.values() if type(value) is Body]

    def __str__(self) -> str:
        return f"{self.operator} node {self.name!r}"


class Body(NamedTuple):
    """The main graph, or a branch or a loop's body inside it."""

    arrays: dict[str, Array]  # Initialisers and Constant nodes alike.
    steps: list[OnnxNode]
    outputs: tuple[str, ...]
    captured: set[str]  # What it reads and does not define.
    inputs: Mapping[str, int | None] = {}  # With their declared ranks. Those of the main graph are the model's.

    @property
    def defined(self) -> list[str]:
        """The names of its inputs, of its arrays and of its steps' results."""
        return [*self.inputs, *self.arrays, *(name for step in self.steps for name in step.outputs if name)]

    def walk(self) -> Iterator[OnnxNode]:
        """Every step, each after those of its own bodies."""
        for step in self.steps:
            for body in step.bodies:
                yield from body.walk()
            yield step


class Input(NamedTuple):
    shape: tuple[int | str | None, ...] | None  # None if not even the rank is declared.
    dtype: DType


class Model(NamedTuple):
    inputs: dict[str, Input]
    defaults: dict[str, Input]  # The inputs that have an initialiser, and so need no feed.
    body: Body
    metadata: dict[str, str]
    origin: Origin = Origin()
    sequences: frozenset[str] = frozenset()  # Those of the inputs that are sequences of tensors as `Input` says,
    optionals: frozenset[str] = frozenset()  # and those that may be left out.

    def unpacked(self, shapes: Mapping[str, Any]) -> tuple[Model, dict[str, Any]]:
        """The model that takes only tensors, and their shapes. A sequence has a list of shapes, and None is absent."""
        inputs, steps, shapes = dict(self.inputs), [], dict(shapes)
        for name in sorted(self.sequences | self.optionals):
            if name in self.optionals and shapes.get(name, ()) is None:
                steps.append(OnnxNode("Optional", OLDEST_OPSET, name, (), (name,), {}))
                del inputs[name], shapes[name]
            elif name in self.sequences:
                if name not in shapes:
                    raise ValueError(f"the input {name!r} is a sequence; give shapes= a list of its items' shapes")
                items = {f"{name}[{at}]": shape for at, shape in enumerate(shapes.pop(name))}
                inputs |= dict.fromkeys(items, Input(None, inputs.pop(name).dtype))
                steps.append(OnnxNode("SequenceConstruct", OLDEST_OPSET, name, tuple(items), (name,), {}))
                shapes |= items
        return self._replace(inputs=inputs, body=self.body._replace(steps=[*steps, *self.body.steps])), shapes

    def requiring(self, names: Collection[str]) -> Model:
        """The model in which those of the `defaults` that are in `names` are ordinary inputs."""
        required = {name: entry for name, entry in self.defaults.items() if name in names}
        return self._replace(
            inputs=self.inputs | required,
            defaults={name: entry for name, entry in self.defaults.items() if name not in required},
            body=self.body._replace(arrays={k: v for k, v in self.body.arrays.items() if k not in required}),
        )


def parse(proto: onnx.ModelProto, source: Path | None) -> Model:
    """Nothing in the result refers to `proto`, so that its copy of the weights can be freed."""
    if not proto.graph.output or not proto.opset_import:
        raise ValueError("it is empty, damaged or not an ONNX model, for it has no graph outputs or no opset")
    scope = Scope(standard_opset(proto.opset_import, onnx.defs.onnx_opset_version()))
    functions = Functions(proto.functions, set(names_in(proto.graph) if proto.functions else ()))
    body = parse_body(proto.graph, source, functions, scope)._replace(inputs={})
    if body.captured:
        raise ValueError(f"it is damaged, for nothing defines {listing(sorted(body.captured))}")
    inputs = {entry.name: _input(entry) for entry in proto.graph.input if entry.name not in body.arrays}
    stored = [entry for entry in proto.graph.input if entry.name in body.arrays]
    defaults = {
        entry.name: _input(entry) if entry.type.tensor_type.elem_type else Input(None, body.arrays[entry.name].dtype)
        for entry in (stored if proto.ir_version >= _FIRST_IR_WITH_DEFAULTS else ())
    }
    # Protobuf gives bytes for a string that is not UTF-8.
    names = [*inputs, *body.arrays, *body.outputs, *(size for shape, _ in inputs.values() for size in shape or ())]
    if any(isinstance(name, bytes) for name in names):
        raise ValueError("it is damaged, for one of its names is not text")
    if any(step.bodies for step in body.steps):
        body = renamed(body, {}, {*inputs, *body.defined})
    metadata = {_text(entry.key): _text(entry.value) for entry in proto.metadata_props}
    kinds = {entry.name: _unwrapped(entry.type)[1] for entry in proto.graph.input if entry.name in inputs}
    wrapped = (frozenset(name for name in inputs if kind in kinds[name]) for kind in ("sequence_type", "optional_type"))
    return Model(inputs, defaults, body, metadata, _origin(proto, body, scope.opset), *wrapped)


def _origin(proto: onnx.ModelProto, body: Body, opset: int) -> Origin:
    graph = proto.graph
    axes = {
        entry.name: [_text(axis.dim_param) or None for axis in entry.type.tensor_type.shape.dim]
        for entry in (*graph.input, *graph.output)
    }
    return Origin(
        name=_text(graph.name),
        doc_string=_text(proto.doc_string),
        graph_doc_string=_text(graph.doc_string),
        domain=_text(proto.domain),
        version=proto.model_version if proto.HasField("model_version") else None,
        axes={name: names for name, names in axes.items() if any(names)},
        nodes={_text(step.outputs[0]): _text(step.name) for step in body.steps if step.name != step.outputs[0]},
        opset=opset,
    )


def _text(field: str | bytes) -> str:
    return field if isinstance(field, str) else field.decode(errors="replace")


def _unwrapped(declared: onnx.TypeProto) -> tuple[onnx.TypeProto, list[str]]:
    """The type inside an optional, a sequence or both, and which those were."""
    kinds = []
    for kind in ("optional_type", "sequence_type"):
        if declared.HasField(kind):
            kinds.append(kind)
            declared = getattr(declared, kind).elem_type
    return declared, kinds


def _input(entry: onnx.ValueInfoProto) -> Input:
    if not (declared := _unwrapped(entry.type)[0]).HasField("tensor_type"):
        raise ValueError(f"the input {entry.name!r} holds a {declared.WhichOneof('value')}, but must hold tensors")
    tensor = declared.tensor_type
    shape = tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or None
        for axis in tensor.shape.dim
    )
    try:
        return Input(shape if tensor.HasField("shape") else None, dtype_of(tensor.elem_type))
    except ValueError as error:
        raise ValueError(f"the input {entry.name!r}: {error}") from None


def parse_body(graph: onnx.GraphProto, source: Path | None, functions: Functions, outer: Scope) -> Body:
    arrays = {tensor.name: array_of(tensor, source) for tensor in graph.initializer}
    arrays |= {tensor.values.name: dense_array_of(tensor, source) for tensor in graph.sparse_initializer}
    defined = {*arrays, *(entry.name for entry in graph.input)}
    steps = []
    for node, scope in functions.inlined(graph.node, outer):
        step = _step(node, source, functions, scope)
        for name in filter(None, step.outputs):
            if name in defined:
                raise ValueError(f"it is damaged, for it defines {name!r} twice")
            defined.add(name)
        if step.operator == "Constant":
            arrays[step.outputs[0]] = _constant(step)
        else:
            steps.append(step)
    outputs = tuple(entry.name for entry in graph.output)
    tensors = {entry.name: entry.type.tensor_type for entry in graph.input if entry.name not in arrays}
    inputs = {name: len(tensor.shape.dim) if tensor.HasField("shape") else None for name, tensor in tensors.items()}
    read = [*map(reads, steps)]
    return Body(arrays, _in_order(steps, read), outputs, {*outputs}.union(*read) - defined, inputs)


def _step(node: onnx.NodeProto, source: Path | None, functions: Functions, scope: Scope) -> OnnxNode:
    operator = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
    if operator in _NOT_NUMERIC:
        raise ValueError(f"its {operator} node {node.name or ''.join(node.output[:1])!r}: {NOT_NUMERIC}")
    outputs = tuple(node.output[:])  # Iterating over a protobuf field is several times slower than slicing it.
    if not any(outputs):
        raise ValueError(f"it is damaged, for its {operator} node {node.name!r} has no output")
    step = OnnxNode(operator, scope.opset, node.name or outputs[0], tuple(node.input[:]), outputs, {})
    for entry in node.attribute[:]:
        _check_attribute(step, entry)
        if entry.type == onnx.AttributeProto.GRAPH:
            step.attributes[entry.name] = parse_body(entry.g, source, functions, scope)
        else:
            read = _READERS.get(entry.type)
            step.attributes[entry.name] = read(entry, source) if read else onnx.helper.get_attribute_value(entry)
    return step


def _check_attribute(step: OnnxNode, entry: onnx.AttributeProto) -> None:
    if entry.ref_attr_name:
        raise ValueError(f"{step}: its attribute {entry.name!r} refers to a function's, but it is in no function")
    expected = attribute_type(step.operator, step.opset, entry.name)
    if expected is None and (translation := translation_for(step.operator, step.opset)):
        if has_schema(step.operator) or (annotation := translation.annotation(entry.name)) is None:
            raise ValueError(f"{step}: the operator has no attribute {entry.name!r}")
        expected = _ANNOTATED.get(annotation)
    if expected not in (None, entry.type):
        wanted, given = map(onnx.AttributeProto.AttributeType.Name, (expected, entry.type))
        raise ValueError(f"{step}: its attribute {entry.name!r} must be of type {wanted}, but is of type {given}")


def _constant(step: OnnxNode) -> Array:
    match list(step.attributes.items()):
        case [("value" | "sparse_value", np.ndarray() as array)]:
            return array
        case [(kind, numbers)] if kind in _CONSTANT_DTYPES:
            return np.array(numbers, _CONSTANT_DTYPES[kind])
        case [("value_string" | "value_strings", _)]:
            raise ValueError(f"{step}: {NOT_NUMERIC}")
    raise ValueError(f"{step} must hold one value made of numbers, but has {listing(step.attributes)}")


def renamed(body: Body, names: Mapping[str, str], taken: set[str]) -> Body:
    """`body` under new `names`. Bodies may reuse one another's names, so each gets some that are not `taken`."""

    def new(old: Iterable[str]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in old)

    def claim(name: str) -> str:
        candidates = (f"{name}_{number}" if number else name for number in itertools.count())
        taken.add(free := next(candidate for candidate in candidates if candidate not in taken))
        return free

    def attribute(value: Any) -> Any:
        if not isinstance(value, Body):
            return value
        return renamed(value, {**names, **{name: claim(name) for name in value.defined}}, taken)

    steps = [
        step._replace(
            inputs=new(step.inputs),
            outputs=new(step.outputs),
            attributes={key: attribute(value) for key, value in step.attributes.items()},
        )
        for step in body.steps
    ]
    arrays = dict(zip(new(body.arrays), body.arrays.values(), strict=True))
    inputs = dict(zip(new(body.inputs), body.inputs.values(), strict=True))
    return Body(arrays, steps, new(body.outputs), set(new(body.captured)), inputs)


def copies(step: OnnxNode, sources: Iterable[str], names: Iterable[str]) -> list[OnnxNode]:
    """Steps that give values other names, on behalf of `step`."""
    pairs = zip(sources, names, strict=True)
    return [OnnxNode("Identity", step.opset, step.name, (source,), (name,), {}) for source, name in pairs if name]


def reads(step: OnnxNode) -> set[str]:
    return {*step.inputs}.union(*[body.captured for body in step.bodies]) - {""}


def _in_order(steps: Sequence[OnnxNode], reads: Sequence[set[str]]) -> list[OnnxNode]:
    """ONNX asks for sorted nodes, but edited models often are not, and ONNX Runtime takes them."""
    makers = {name: number for number, step in enumerate(steps) for name in step.outputs}
    if all(makers.get(name, -1) < number for number, names in enumerate(reads) for name in names):
        return list(steps)
    needs = {number: {makers[name] for name in names if name in makers} for number, names in enumerate(reads)}
    try:
        return [steps[number] for number in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        names = [steps[number].name for number in error.args[1][1:]]
        raise ValueError(f"its graph is cyclic: there is a cycle through the nodes {listing(names)}") from None
