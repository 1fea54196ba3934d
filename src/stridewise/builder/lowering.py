"""From some nodes of a graph to a program, and from that to the program for feeds of given shapes."""

from collections.abc import Mapping, Sequence

from stridewise.builder.mode import SELECTIONS, ancestors, live_inputs
from stridewise.builder.names import listing
from stridewise.builder.nodes import GraphNode
from stridewise.compiler.program import Program
from stridewise.core.dims import Shape, shapes_differ
from stridewise.core.messages import quoted, shortened
from stridewise.core.op import Op, as_tuple
from stridewise.core.spec import Spec
from stridewise.ir.function import Step
from stridewise.ir.sizes import Substitution, bind_sizes, holds_unknown_size, symbol_name, symbols_in


def lower(
    outputs: Sequence[GraphNode], shapes: Mapping[GraphNode, Shape], training: bool
) -> tuple[Program, dict[GraphNode, int]]:
    """The program for `outputs`, and the slot of each node in it.

    It takes one feed for each placeholder in `shapes`, in that order, even where only the shape is used.
    """
    program, slots = transcribe(outputs, list(shapes), training)
    return specialise(program, shapes), slots


def transcribe(
    outputs: Sequence[GraphNode], fed: Sequence[GraphNode], training: bool
) -> tuple[Program, dict[GraphNode, int]]:
    """The program for `outputs` with the sizes that the graph declares, and the slot of each node in it."""
    calls = ancestors(outputs, training)
    program = Program()
    slots: dict[GraphNode, int] = {}

    def new_slot(node: GraphNode) -> int:
        slot = slots[node] = program.new_slot(node.spec)
        program.nodes[slot] = node
        return slot

    program.feeds = [new_slot(node) for node in fed]
    leaves = [call.results[0] for call in calls if call.op is None and call.results[0] not in slots]
    _require_feeds([leaf for leaf in leaves if leaf.kind == "placeholder"], outputs)
    for leaf in leaves:
        if leaf.cell is not None and leaf.kind == "constant":
            program.constants[new_slot(leaf)] = leaf.cell.array
        elif leaf.cell is not None:
            program.variables[new_slot(leaf)] = leaf.cell
    for call in calls:
        if isinstance(call.op, SELECTIONS):
            slots[call.results[0]] = slots[live_inputs(call, training)[0]]
        elif call.op is not None:
            inputs = tuple([slots[node] for node in call.inputs])
            program.steps.append(Step(call.op, inputs, tuple([new_slot(node) for node in call.results])))
    program.outputs = [slots[node] for node in outputs]
    return program, slots


def specialise(program: Program, shapes: Mapping[GraphNode, Shape]) -> Program:
    """`program` with every size known, from the shapes of its feeds. This makes the checks that had to wait."""
    substitution = Substitution(bind_sizes(shapes))
    result = program.with_steps()
    declared, specs = program.specs, result.specs
    for slot, shape in zip(program.feeds, shapes.values(), strict=True):
        specs[slot] = Spec(shape, specs[slot].dtype)
    for step in program.steps:
        given = [specs[slot] for slot in step.inputs]
        if holds_unknown_size(step.op):
            step = step._replace(op=_with_sizes(step.op, program.nodes[step.outputs[0]], substitution))
        elif given == [declared[slot] for slot in step.inputs]:
            result.steps.append(step)
            continue
        result.steps.append(step)
        try:
            inferred = as_tuple(step.op.infer(*given))
        except ValueError as error:
            name = program.nodes[step.outputs[0]].name
            raise ValueError(f"node {quoted(name)} cannot be computed from feeds of these shapes: {error}") from None
        for slot, spec in zip(step.outputs, inferred, strict=True):
            specs[slot] = spec
            # Later nodes have the declared sizes in their attributes, and would silently go wrong.
            if (expected := substitution(declared[slot].shape)) != spec.shape and shapes_differ(expected, spec.shape):
                raise ValueError(
                    f"node {quoted(program.nodes[slot].name)} was built with shape {declared[slot].shape}, which is "
                    f"{expected} for these feeds, but comes out as {spec.shape}; where unknown sizes meet, feed "
                    "equal ones or declare one as 1"
                )
    return result


def _with_sizes(op: Op, node: GraphNode, substitution: Substitution) -> Op:
    substitution.unbound.clear()
    sized: Op = substitution(op)
    if substitution.unbound:
        unbound, placeholders = symbols_in(*substitution.unbound), node.graph.placeholders.values()
        setters = [other for other in placeholders if unbound & set(map(symbol_name, other.shape))]
        raise ValueError(
            f"node {quoted(node.name)} depends on the size {listing(sorted(unbound))}, which no feed "
            f"gives; add a feed for one of these placeholders: {listing([other.name for other in setters])}"
        )
    return sized


def _require_feeds(missing: Sequence[GraphNode], outputs: Sequence[GraphNode]) -> None:
    if missing:
        wanted = ", ".join(f"{quoted(node.name)} ({node.dtype} {node.shape})" for node in missing)
        raise ValueError(
            f"no feed for placeholder {shortened(wanted)}, which {listing([node.name for node in outputs])} cannot "
            f"do without; add it to the feeds, as in {{{quoted(missing[0].name)}: array}}"
        )
