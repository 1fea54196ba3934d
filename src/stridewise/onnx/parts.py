"""Cutting a part out of a model before it is read, so that nothing outside the part has to be supported."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import onnx

from stridewise.builder.names import suggestion
from stridewise.core.dtypes import parse_dtype
from stridewise.core.messages import listing, quoted

Names: TypeAlias = str | Iterable[str]


def part_of(model: onnx.ModelProto, inputs: Names | Mapping[str, Any], outputs: Names | None) -> onnx.ModelProto:
    """What `outputs` need when `inputs` are fed. Inputs of the whole that are still needed remain."""
    graph = model.graph
    fed, wanted = (
        _listed("inputs", inputs),
        _listed("outputs", [v.name for v in graph.output] if outputs is None else outputs),
    )
    makers = {name: number for number, node in enumerate(graph.node) for name in node.output if name}
    stored = {*(tensor.name for tensor in graph.initializer), *(t.values.name for t in graph.sparse_initializer)}
    known = {*makers, *stored, *(entry.name for entry in graph.input)}
    for name in (*fed, *wanted):
        if name not in known:
            owner = next((node for node in graph.node if node.name == name), None)
            hint = f"that is a node, which gives {listing(owner.output)}; " if owner else suggestion(name, known)
            raise ValueError(f"it has no value named {quoted(name)}; {hint}inputs= and outputs= name values")
    if not wanted:
        raise ValueError("outputs= is empty; name at least one value")

    needed, kept, pending = set(), set(), list(wanted)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            if name in makers and name not in fed:
                kept.add(makers[name])
                pending += _reads(graph.node[makers[name]])

    described = (onnx.shape_inference.infer_shapes(model) if makers.keys() & fed else model).graph
    types = {t.name: onnx.helper.make_tensor_type_proto(t.data_type, t.dims) for t in graph.initializer}
    types |= {v.name: v.type for v in (*described.value_info, *described.output, *graph.input) if v.HasField("type")}
    part = onnx.ModelProto(**{field.name: value for field, value in model.ListFields() if field.name != "graph"})
    part.graph.name, part.graph.doc_string = graph.name, graph.doc_string
    part.graph.node.extend(graph.node[number] for number in sorted(kept))
    for node in part.graph.node:
        # A node may be needed for one result while another is fed.
        node.output[:] = [f"{name} (replaced by an input)" if name in fed else name for name in node.output]
    needed.difference_update(fed)
    part.graph.initializer.extend(tensor for tensor in graph.initializer if tensor.name in needed)
    part.graph.sparse_initializer.extend(tensor for tensor in graph.sparse_initializer if tensor.values.name in needed)
    dtypes = inputs if isinstance(inputs, Mapping) else {}
    part.graph.input.extend(_input(name, types.get(name), dtypes.get(name)) for name in fed)
    part.graph.input.extend(entry for entry in graph.input if entry.name in needed)
    part.graph.output.extend(onnx.ValueInfoProto(name=name, type=types.get(name)) for name in wanted)
    return part


def _listed(argument: str, names: Any) -> list[str]:
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"load: {argument} must be names of values, but is {quoted(names)}")
    return list(dict.fromkeys(listed))


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and every name that its branches or its body read."""
    yield from filter(None, node.input)
    for body in (entry.g for entry in node.attribute if entry.HasField("g")):
        own = {name for inner in body.node for name in inner.output} | {
            v.name for v in (*body.input, *body.initializer)
        }
        yield from {*(v.name for v in body.output), *(name for inner in body.node for name in _reads(inner))} - own


def _input(name: str, declared: onnx.TypeProto | None, dtype: Any) -> onnx.ValueInfoProto:
    entry = onnx.ValueInfoProto(name=name, type=declared)
    if dtype is not None:
        entry.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(parse_dtype("load", dtype))
    if entry.type.WhichOneof("value") in (None, "tensor_type") and not entry.type.tensor_type.elem_type:
        raise ValueError(f"the type of {quoted(name)} is unknown; give it, as in inputs={{{quoted(name)}: 'float32'}}")
    return entry
