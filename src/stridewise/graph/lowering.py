"""From some nodes of a graph and the shapes of its feeds to a program."""

from collections.abc import Mapping, Sequence

from stridewise.core.dims import Shape, shapes_differ
from stridewise.core.node import Call
from stridewise.core.op import Op, as_tuple
from stridewise.core.spec import Spec
from stridewise.graph.mode import ByMode, ancestors, live_inputs
from stridewise.graph.names import listing
from stridewise.graph.nodes import GraphNode
from stridewise.graph.program import Program, Step
from stridewise.graph.sizes import Substitution, bind_sizes, symbol_name


def lower(
    outputs: Sequence[GraphNode], shapes: Mapping[GraphNode, Shape], training: bool
) -> tuple[Program, dict[GraphNode, int]]:
    """The program for `outputs`, and the slot of each node in it.

    It takes one feed for each placeholder in `shapes`, in that order, even where only the shape is used.
    """
    calls = ancestors(outputs, training)
    leaves = [call.results[0] for call in calls if call.op is None]
    _require_feeds([leaf for leaf in leaves if leaf.kind == "placeholder" and leaf not in shapes], outputs)
    substitution = Substitution(bind_sizes(shapes))

    program = Program()
    slots = {node: program.new_slot(Spec(shape, node.dtype)) for node, shape in shapes.items()}
    program.feeds = list(slots.values())
    for leaf in leaves:
        if leaf.cell is not None:
            slot = slots[leaf] = program.new_slot(leaf.spec)
            if leaf.kind == "constant":
                program.constants[slot] = leaf.cell.array
            else:
                program.variables[slot] = leaf.cell
    for call in calls:
        if isinstance(call.op, ByMode):
            slots[call.results[0]] = slots[live_inputs(call, training)[0]]
        elif call.op is not None:
            inputs = tuple([slots[node] for node in call.inputs])
            op, specs = _specialise(call, [program.specs[slot] for slot in inputs], substitution)
            written = tuple(map(program.new_slot, specs))
            slots.update(zip(call.results, written, strict=True))
            program.steps.append(Step(op, inputs, written))
    program.outputs = [slots[node] for node in outputs]
    return program, slots


def _specialise(call: Call, inputs: Sequence[Spec], substitution: Substitution) -> tuple[Op, tuple[Spec, ...]]:
    """The call's op with its sizes known, and its results' specs. This makes the checks that had to wait."""
    first = call.results[0]
    substitution.unbound.clear()
    op: Op = substitution(call.op)
    if substitution.unbound:
        placeholders = first.graph.placeholders.values()
        setters = [node for node in placeholders if substitution.unbound & set(map(symbol_name, node.shape))]
        raise ValueError(
            f"node {first.name!r} depends on the size {listing(sorted(substitution.unbound))}, which no feed gives; "
            f"add a feed for one of these placeholders: {listing([node.name for node in setters])}"
        )
    if (op, inputs) == (call.op, [node.spec for node in call.inputs]):
        return op, tuple([node.spec for node in call.results])
    try:
        specs = as_tuple(op.infer(*inputs))
    except ValueError as error:
        raise ValueError(f"node {first.name!r} cannot be computed from feeds of these shapes: {error}") from None
    for node, spec in zip(call.results, specs, strict=True):
        # Later nodes have the declared sizes in their attributes, and would silently go wrong.
        if (declared := substitution(node.shape)) != spec.shape and shapes_differ(declared, spec.shape):
            raise ValueError(
                f"node {node.name!r} was built with shape {node.shape}, which is {declared} for these feeds, but "
                f"comes out as {spec.shape}; where unknown sizes meet, feed equal ones or declare one as 1"
            )
    return op, specs


def _require_feeds(missing: Sequence[GraphNode], outputs: Sequence[GraphNode]) -> None:
    if missing:
        wanted = ", ".join(f"{node.name!r} ({node.dtype} {node.shape})" for node in missing)
        raise ValueError(
            f"no feed for placeholder {wanted}, which {listing([node.name for node in outputs])} cannot do without; "
            f"add it to the feeds, as in {{{missing[0].name!r}: array}}"
        )
