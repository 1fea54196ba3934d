"""`load`: an ONNX model as a graph."""

import os
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import onnx

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.builder.nodes import GraphNode
from stridewise.core.backend import Array
from stridewise.core.dtypes import is_float
from stridewise.core.messages import listing, quoted, shortened
from stridewise.graph import Graph
from stridewise.onnx.batches import Rebatcher, batch_changes, with_batch
from stridewise.onnx.errors import explained
from stridewise.onnx.model import OLDEST_OPSET, Model, parse, read_file
from stridewise.onnx.roles import Roles
from stridewise.onnx.translation import Translator, is_supported
from stridewise.storage.files import MAX_PATH_LENGTH, FilePath

Shapes: TypeAlias = Mapping[str, Sequence[int | str | None]]

# What exporters call a size for which they have no name.
_NO_NAMES = ("?", "*", "-1", "none", "null", "unk", "unknown", "dynamic")


class Origin(NamedTuple):
    """What a graph does not hold, but `save` puts back."""

    inputs: tuple[str, ...]
    metadata: dict[str, str]


ORIGINS: weakref.WeakKeyDictionary[GraphBuilder, Origin] = weakref.WeakKeyDictionary()


def load(path: FilePath | onnx.ModelProto, *, shapes: Shapes | None = None) -> Graph:
    """The graph of an ONNX file or of a model in memory, under the model's own names. Its weights are variables.

    `shapes` replaces the declared shapes of some inputs, written as for `Graph.placeholder`.
    """
    if isinstance(path, onnx.ModelProto):
        with explained("cannot load the model"):
            return build(parse(path, None), shapes or {}, {})
    name = os.fspath(path)
    with explained(f"cannot load {shortened(name) if isinstance(name, str) else quoted(name)}"):
        if len(name) > MAX_PATH_LENGTH or "\0" in (text := os.fsdecode(name)):
            raise ValueError("it is not a path; for a model's bytes, pass onnx.load_model_from_string(data)")
        return build(parse(read_file(text), Path(text).absolute()), shapes or {}, {})


def build(model: Model, shapes: Shapes, given: Mapping[str, Array]) -> Graph:
    """The graph of a model, in which the `given` inputs are constants."""
    model = model.requiring(shapes)
    roles = Roles(model, given)
    check_supported(model, roles)
    if strangers := set(shapes).difference(model.inputs):
        raise ValueError(f"shapes names {listing(sorted(strangers))}, but the inputs are {listing(model.inputs)}")
    wanted = {name: shape for name, shape in {**_declared_shapes(model), **shapes}.items() if name not in given}

    def translated(shapes: Mapping[str, Any], rebatcher: Rebatcher | None = None) -> tuple[Graph, Translator]:
        graph = Graph()
        for name, shape in shapes.items():
            if shape is None:
                raise ValueError(f"the input {name!r} has no declared rank; pass shapes={{{name!r}: (None, ...)}}")
            graph.placeholder(name, shape, model.inputs[name].dtype)
        translator = Translator(graph, roles, given, rebatcher)
        translator.translate(model.body)
        return graph, translator

    if changes := batch_changes(model, shapes):
        _, original = translated(with_batch(wanted, changes, 1))
        batch = min(change.old for change in changes.values())
        with explained(f"its batch of {batch} cannot be changed"):
            if any(not isinstance(change.new, int) or change.new < 0 for change in changes.values()):
                # An unknown size would put off to the first run what a known one shows now.
                translated(with_batch(wanted, changes, 2), Rebatcher(original.value, batch))
            graph, translator = translated(wanted, Rebatcher(original.value, batch))
    else:
        graph, translator = translated(wanted)
    graph.outputs = [translator.node(name) for name in model.body.outputs]
    _drop_unread_constants(graph)
    ORIGINS[graph] = Origin(tuple(graph.placeholders), model.metadata)
    return graph


def check_supported(model: Model, roles: Roles) -> None:
    """Refuse a model for all that it lacks at once."""
    steps = list(model.body.walk())
    lacking = Counter(
        step.operator
        for step in steps
        if not (roles.fed.isdisjoint(step.inputs) if step.operator == "If" else is_supported(step))
    )
    if lacking:
        names = ", ".join(f"{name} ({count} node{'s' * (count > 1)})" for name, count in sorted(lacking.items()))
        if any(name.startswith("com.microsoft.nchwc.") for name in lacking):
            names += "; ONNX Runtime has laid it out for one processor, so optimise it with ORT_ENABLE_EXTENDED instead"
        raise ValueError(f"it uses operators that are not supported: {names}")
    if old := [step for step in steps if step.opset < OLDEST_OPSET and not _is_unchanged(step.operator, step.opset)]:
        raise ValueError(
            f"its opset is {old[0].opset}, and the oldest supported is {OLDEST_OPSET}; "
            "raise it with onnx.version_converter.convert_version"
        )
    if deciding := [name for name in model.inputs if name in roles.fixed and name in roles.fed]:
        raise ValueError(
            f"the values of the input {listing(deciding)} decide axes, steps or modes inside it, which a graph must "
            "know when it is built; stridewise.onnx.Backend runs such a model"
        )


def _is_unchanged(operator: str, opset: int) -> bool:
    """Whether an operator of an older opset already had the meaning that it has in the oldest supported one."""
    return onnx.defs.has(operator, opset) and onnx.defs.get_schema(operator, OLDEST_OPSET).since_version <= opset


def _declared_shapes(model: Model) -> dict[str, Sequence[int | str | None] | None]:
    """The inputs' shapes, with a name of its own for each unknown size that might differ from the others.

    Exporters reuse one name for unrelated axes, and ONNX Runtime does not hold them to it. So inputs share a
    name only for the batch, or where both hold integers, as tokens and their mask do.
    """
    first_use: dict[str, tuple[int, bool]] = {}

    def size(declared: int | str | None, axis: int, has_floats: bool) -> int | str | None:
        if not isinstance(declared, str):
            return declared
        if declared.lower() in _NO_NAMES:
            return None
        use = (axis, has_floats and axis > 0)
        if declared not in first_use:
            first_use[declared] = use
            return declared
        return declared if use == first_use[declared] == (axis, False) and declared not in reused else None

    named = [[n for n in shape or () if isinstance(n, str)] for shape, _ in model.inputs.values()]
    reused = {name for names in named for name in names if names.count(name) > 1}
    return {
        name: shape and [size(declared, axis, is_float(dtype)) for axis, declared in enumerate(shape)]
        for name, (shape, dtype) in model.inputs.items()
    }


def _drop_unread_constants(graph: GraphBuilder) -> None:
    """Some settings turn into attributes of ops, after which assigning to their nodes would do nothing."""
    read: set[GraphNode] = {*graph.outputs, *graph.feedable, *(node for call in graph.calls for node in call.inputs)}
    unread = {node.call for node in graph.constants.values() if node not in read}
    for call in unread:
        graph.names.remove(call.results[0])
    graph.calls[:] = [call for call in graph.calls if call not in unread]
