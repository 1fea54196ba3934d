"""`load`: an ONNX model as a graph."""

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeAlias

import onnx

import stridewise.onnx.control  # noqa: F401
from stridewise.builder.graph_builder import GraphBuilder
from stridewise.builder.nodes import GraphNode
from stridewise.builder.tables import fixed_tables
from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dtypes import is_float
from stridewise.core.messages import listing
from stridewise.graph import Graph
from stridewise.onnx.batches import Rebatcher, batch_changes, with_batch
from stridewise.onnx.containers import mapped, tensors_in
from stridewise.onnx.errors import explained
from stridewise.onnx.model import OLDEST_OPSET, Model, parse
from stridewise.onnx.parts import Names, part_of
from stridewise.onnx.roles import Roles
from stridewise.onnx.sources import Source, name_of, read
from stridewise.onnx.translation import Translator, is_supported

Shapes: TypeAlias = Mapping[str, Sequence[Any] | None]

# What exporters call a size for which they have no name.
_NO_NAMES = ("?", "*", "-1", "none", "null", "unk", "unknown", "dynamic")


def load(
    path: Source,
    *,
    shapes: Shapes | None = None,
    inputs: Names | Mapping[str, Any] = (),
    outputs: Names | None = None,
    freeze_tables: bool = False,
) -> Graph:
    """The graph of an ONNX model, under the model's own names. Its weights are variables.

    `path` may also be the model's bytes, a binary file or a `ModelProto`. `shapes` replaces the declared shapes of some
    inputs, written as for `Graph.placeholder`. With `outputs` it loads only what those values need, and `inputs` names
    values that will be fed instead of computed. `freeze_tables` makes constants of the arrays that were plainly not
    learnt, such as filterbanks and anchors.
    """
    freezes = arguments.flag("load", "freeze_tables", freeze_tables)
    with explained(f"cannot load {name_of(path)}"):
        graph, _ = build(read_model(path, inputs, outputs), shapes or {}, {})
    for table in fixed_tables(list(graph.presumed_weights)) if freezes else ():
        table.freeze()
    return graph


def read_model(source: Source, inputs: Names | Mapping[str, Any] = (), outputs: Names | None = None) -> Model:
    proto, file = read(source)
    is_whole = (outputs is None and not inputs) or not proto.graph.output
    return parse(proto if is_whole else part_of(proto, inputs, outputs), file)


def build(model: Model, shapes: Shapes, given: Mapping[str, Array]) -> tuple[Graph, dict[str, Any]]:
    """The graph of a model, in which the `given` inputs are constants, and for each output its nodes' names, nested."""
    model, shapes = model.requiring(shapes).unpacked(shapes)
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
                translated(with_batch(wanted, changes, 2), Rebatcher(original.anywhere, batch))
            graph, translator = translated(wanted, Rebatcher(original.anywhere, batch))
    else:
        graph, translator = translated(wanted)
    nests = {name: translator.output(name) for name in model.body.outputs}
    graph.outputs = tensors_in([nests[name] for name in model.body.outputs])
    _drop_unread_constants(graph)
    graph.presumed_weights.update(x for name, x in graph.variables.items() if not roles.is_untrained(name, x.value))
    # Sizes that the caller has named take the place of the file's.
    axes = {name: names for name, names in model.origin.axes.items() if not shapes or name in wanted.keys() - shapes}
    graph.metadata, graph.origin = model.metadata, model.origin._replace(inputs=tuple(graph.placeholders), axes=axes)
    return graph, {name: mapped(attrgetter("name"), nest) for name, nest in nests.items()}


def check_supported(model: Model, roles: Roles) -> None:
    """Refuse a model for all that it lacks at once."""
    steps = list(model.body.walk())
    if lacking := Counter(step.operator for step in steps if not is_supported(step)):
        names = ", ".join(f"{name} ({count} node{'s' * (count > 1)})" for name, count in sorted(lacking.items()))
        if any(name.startswith("com.microsoft.nchwc.") for name in lacking):
            fix = "ONNX Runtime has laid it out for one processor, so optimise it with ORT_ENABLE_EXTENDED instead"
        else:
            fix = "load's inputs= and outputs= can take a part of the model without them"
        raise ValueError(f"it uses operators that are not supported: {names}; {fix}")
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
