"""Checking one case of a graph: its values, its inputs, its file and its gradients."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stridewise.builder.graph_builder import Nodes
from stridewise.builder.lowering import lower_for_feeds
from stridewise.builder.mode import ancestors, live_inputs
from stridewise.builder.nodes import GraphNode, cast_feeds
from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dtypes import is_differentiable
from stridewise.core.messages import quoted
from stridewise.core.op import Op, as_tuple
from stridewise.core.values import spec_of
from stridewise.graph import Graph, load
from stridewise.ir.function import Step, evaluate, specs_differ
from stridewise.ops.backprop import calls_between
from stridewise.storage.graphs import describe
from stridewise.testing.expectations import Close, Expectation, complaint
from stridewise.testing.gradients import Check
from stridewise.testing.graph_gradients import Twin
from stridewise.testing.ledger import credit

Values = dict[GraphNode, Array]


def validate(
    graph: Graph,
    feeds: Mapping[Any, Any] | None = None,
    expected: Mapping[Any, Expectation] | None = None,
    gradients: bool = True,
    *,
    loss: Nodes | None = None,
    wrt: Nodes | None = None,
    masks: Mapping[Any, Any] | None = None,
    samples: int | None = None,
    seed: int = 0,
    eps: float = 1e-5,
    rtol: float = 1e-5,
    atol: float = 1e-7,
) -> None:
    """Raise AssertionError unless `graph` does all of this on `feeds`, in its own mode. It is left as it was.

    - Each node in `expected` matches its array, its `Close` or its predicate.
    - No op changes an input, and each gives the shape and dtype that it declared.
    - Saved and loaded, it has the same structure, arrays and results.
    - With `gradients`, those of `loss` for `wrt` match finite differences, in float64. By default `loss` is
      the graph's float outputs, and `wrt` the variables and float placeholders that they depend on. `masks`
      goes by name; it and the later arguments are otherwise those of `check_gradients`.
    """
    if not isinstance(graph, Graph):
        raise TypeError(
            f"validate: graph must be a Graph, but is a {type(graph).__name__}; for a function, use check_gradients"
        )
    fed = cast_feeds(graph.match_feeds({} if feeds is None else feeds, "validate"))
    expectations = _by_node(graph, expected, "expected")
    computable = _computable(graph, fed)
    wanted = arguments.flag("validate", "gradients", gradients)
    losses, targets = _gradient_case(graph, computable, loss, wrt) if wanted else ([], [])
    if not expectations and not targets:
        cause = "no float output depends on a variable or a fed placeholder" if wanted else "gradients is off"
        raise ValueError(f"validate: this case would check nothing: no value is expected, and {cause}")

    before = _contents(graph)
    values = _run_op_by_op([*computable, *expectations, *losses, *targets], fed, graph.training)
    _expect(expectations, values, "")
    with tempfile.TemporaryDirectory() as folder:
        graph.save(Path(folder, "graph.safetensors"))
        loaded = load(Path(folder, "graph.safetensors"))
    _same_contents(before, _contents(loaded), "saving and loading")
    for candidate, when in ((graph, " in a planned run"), (loaded, " after saving and loading")):
        # Asking for the expected nodes alone leaves the optimiser free to fuse the rest.
        _expect(expectations, _run(candidate, list(expectations), fed), when)
    same = {node: Close(array, 0, 0) for node, array in _run(graph, computable, fed).items()}
    _expect(same, _run(loaded, computable, fed), " after saving and loading")
    _same_contents(before, _contents(graph), "running")

    backward: list[Op] = []
    differentiated: list[Op] = []
    if targets:
        check = Check(np.random.default_rng(seed), samples, eps, rtol, atol)
        twin = Twin(losses, targets, values, graph.training)
        backward, differentiated = twin.check(check, _by_node(graph, masks, "masks"))
    credit(forward=[*(node.call.op for node in expectations if node.call.op), *backward], gradient=differentiated)


def _by_node(graph: Graph, mapping: Mapping[Any, Any] | None, name: str) -> dict[GraphNode, Any]:
    if mapping is not None and not isinstance(mapping, Mapping):
        raise TypeError(f"validate: {name} must be a dict keyed by node names, but is a {type(mapping).__name__}")
    return {graph.find(key, "validate")[0]: value for key, value in (mapping or {}).items()}


def _computable(graph: Graph, fed: Values) -> list[GraphNode]:
    known = dict.fromkeys(fed)
    for call in graph.calls:
        if call.results[0].kind != "placeholder" and all(node in known for node in live_inputs(call, graph.training)):
            known.update(dict.fromkeys(call.results))
    return list(known)


def _gradient_case(
    graph: Graph, computable: Sequence[GraphNode], loss: Nodes | None, wrt: Nodes | None
) -> tuple[list[GraphNode], list[GraphNode]]:
    """The nodes to differentiate, and the nodes to differentiate them for."""
    named = [graph.find(nodes, "validate") if nodes is not None else None for nodes in (loss, wrt)]
    for node in (*(named[0] or ()), *(named[1] or ())):
        if not is_differentiable(node.dtype):
            raise TypeError(f"validate: {node!r} is not a float, so it has no gradient")
    losses = named[0]
    if losses is None:
        # The last floats count as outputs too, where only an argmax or the like reads them.
        floats = [node for node in computable if node.call.op and is_differentiable(node.dtype)]
        read = {source for node in floats for source in node.call.inputs}
        losses = [node for node in graph.outputs if is_differentiable(node.dtype)] or [
            n for n in floats if n not in read
        ]
    targets = named[1]
    if targets is None:
        leaves = [call.results[0] for call in ancestors(losses, graph.training) if call.op is None]
        trained = [
            leaf for leaf in leaves if leaf.kind in ("variable", "placeholder") and is_differentiable(leaf.dtype)
        ]
        read = {node for call in calls_between(losses, trained) for node in call.inputs} | set(losses)
        targets = [leaf for leaf in trained if leaf in read and leaf.size != 0]
    if not (losses and targets) and (loss is not None or wrt is not None):
        raise ValueError("validate: loss and wrt leave no gradient to check")
    return losses, targets


def _run_op_by_op(nodes: Sequence[GraphNode], fed: Values, training: bool) -> Values:
    """The values of `nodes`, without any optimisation, watching each op."""
    function, leaves = lower_for_feeds(nodes, fed, training)

    def watched(step: Step, operands: list[Array]) -> tuple[Array, ...]:
        where = f"node {quoted(function.names[step.outputs[0]])}: {step.op.name}"
        before = [array.tobytes() for array in operands]
        results = as_tuple(step.op(*operands))
        for slot, array, contents in zip(step.inputs, operands, before, strict=True):
            if array.tobytes() != contents:
                raise AssertionError(f"{where} changed its input {quoted(function.names[slot])}")
        computed, declared = list(map(spec_of, results)), [function.specs[slot] for slot in step.outputs]
        if len(computed) != len(declared) or any(map(specs_differ, computed, declared)):
            raise AssertionError(f"{where} gave {computed}, but its shape rule gives {declared}")
        return results

    inputs = [_scratch_copy(array) for array in (*fed.values(), *(leaf.value for leaf in leaves))]
    return dict(zip(nodes, evaluate(function, inputs, watched), strict=True))


def _scratch_copy(array: Array) -> Array:
    """A writable copy with the same strides, so that a faulty op meets the caller's layout but not their memory."""
    spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True) if array.size]
    memory = np.zeros(sum(map(abs, spans)) + array.itemsize, np.uint8)
    copy: Array = np.ndarray(array.shape, array.dtype, memory, -sum(min(span, 0) for span in spans), array.strides)
    copy[...] = array
    return copy


def _run(graph: Graph, nodes: Sequence[GraphNode], fed: Values) -> Values:
    """`graph`'s values for the names of `nodes`, with its state put back afterwards."""
    if not nodes:
        return {}
    states = [(update.state, update.state.value) for update in graph.updates]
    feeds = {node.name: _scratch_copy(array) for node, array in fed.items()}
    try:
        results = graph.run(feeds, [node.name for node in nodes])
    finally:
        for state, value in states:
            state.value = value
    for node, array in fed.items():
        if feeds[node.name].tobytes() != array.tobytes():
            raise AssertionError(f"a planned run changed the feed for {quoted(node.name)}")
    return {node: results[node.name] for node in nodes}


def _expect(expectations: Mapping[GraphNode, Expectation], values: Values, when: str) -> None:
    for node, expectation in expectations.items():
        if (problem := complaint(expectation, np.array(values[node]))) is not None:
            raise AssertionError(f"node {quoted(node.name)} is wrong{when}: {problem}")


def _contents(graph: Graph) -> dict[str, Any]:
    """All that a file must keep, by a description of each part. The ops are compared as objects too."""
    contents = {f"its {part}": value for part, value in describe(graph, {}).items()}
    for name, node in graph.nodes.items():
        stored = None if node.cell is None else node.value.tobytes()
        contents[f"node {name!r}"] = (node.kind, node.spec, repr(node.call.op), stored)
    return contents


def _same_contents(before: dict[str, Any], after: dict[str, Any], action: str) -> None:
    for part in reversed(before | after):  # Single nodes come first, since they say more.
        if before.get(part) != after.get(part):
            raise AssertionError(f"{action} changed the graph: {part} differs")
