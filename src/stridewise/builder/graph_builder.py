"""Building, differentiating and running a graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import numpy as np

from stridewise.builder.labels import Origin, checked_metadata
from stridewise.builder.lowering import GraphRunner
from stridewise.builder.mode import ancestors
from stridewise.builder.names import Names, UnknownName, checked_name, suggestion
from stridewise.builder.nodes import GraphNode, Kind, Update, cast_feeds, private_copy
from stridewise.builder.summary import Summary, Survey, summarise, survey
from stridewise.compiler.cell import Cell
from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.caching import lazy
from stridewise.core.dims import Dim, Shape, Size, shapes_differ, symbol
from stridewise.core.dtypes import is_complex, is_differentiable, native_order, parse_dtype
from stridewise.core.messages import listing, quoted
from stridewise.core.node import Node, Value
from stridewise.core.op import Op, as_tuple, inferred_specs
from stridewise.core.recorder import Call, Recorder
from stridewise.core.spec import Spec
from stridewise.core.values import as_array, as_value, spec_of
from stridewise.ir.sizes import SizeSources, symbols_in
from stridewise.ops.backprop import backpropagate

MAX_SIZE = 2**48

NodeOrName: TypeAlias = GraphNode | str
Nodes: TypeAlias = NodeOrName | Iterable[NodeOrName]


class GraphBuilder(Recorder):
    """A graph without training and storage, which `stridewise.Graph` adds. It is a collection of names."""

    level = 0

    def __init__(self) -> None:
        self.names = Names()
        self.calls: list[Call] = []  # Leaves too, in the order in which they were made.
        self.updates: list[Update] = []
        self.training = False  # The mode of a run that does not name one.
        self.feedable: set[GraphNode] = set()  # Stored arrays that a feed may replace for one run.
        self.weight_gradients: set[GraphNode] = set()  # A run that computes one is a step of training.
        self.presumed_weights: set[GraphNode] = set()  # Variables only because a loader could not rule it out.
        self.origin = Origin()
        self._metadata: dict[str, str] = {}
        self._outputs: list[GraphNode] = []
        self._updated: set[GraphNode] = set()
        self._symbols: set[str] = set()
        self._sizes = SizeSources("#")
        # Nodes and their graph form cycles, which only a full collection frees. So nodes hold a twin with the same
        # attributes, and the plans and their memory go as soon as the user lets go of the graph itself.
        attributes = vars(self)
        self._twin = object.__new__(type(self))
        self._twin.__dict__ = attributes
        self._original = weakref.ref(self, lambda _: attributes.pop("runner", None))

    def placeholder(self, name: str, shape: Sequence[Size | str | None], dtype: Any = "float32") -> GraphNode:
        """Add an input, which each run must feed.

        In `shape`, None or -1 is a size that each run may choose. A string is such a size too, but all placeholders
        that use the same string must agree on it.
        """
        op = f"placeholder {quoted(checked_name(name))}"
        if not arguments.is_sequence(shape):
            raise TypeError(f"{op}: shape must be a sequence, such as (None, 3), but got {quoted(shape)}")
        sizes = tuple(self._size(op, size, f"{self.names.prefix}{name}[{axis}]") for axis, size in enumerate(shape))
        return self.add_leaf("placeholder", name, Spec(sizes, parse_dtype(op, dtype)))

    def variable(self, name: str, value: Any, dtype: Any = None) -> GraphNode:
        """A float array that training changes. `value` is copied."""
        return self._store("variable", checked_name(name), value, dtype)

    def constant(self, name: str, value: Any, dtype: Any = None) -> GraphNode:
        """An array that training leaves alone. `value` is copied."""
        return self._store("constant", checked_name(name), value, dtype)

    def state(self, name: str, value: Any, dtype: Any = None) -> GraphNode:
        """An array that changes by `update` and not by its gradient, such as a running mean. `value` is copied."""
        return self._store("state", checked_name(name), value, dtype)

    def update(self, state: NodeOrName, value: NodeOrName, *, after: NodeOrName) -> None:
        """Assign `value` to `state` at the end of every run in training mode that computes `after`."""
        update = Update(*self.find([state, value, after], "update"))
        if update.state.kind != "state":
            raise TypeError(f"update: {update.state!r} is not state; make it with graph.state(name, value)")
        if update.value.spec != update.state.spec:
            raise ValueError(f"update: {update.value!r} must have the shape and dtype of {update.state!r}")
        if update.state in self._updated:
            raise ValueError(f"update: {update.state!r} has an update already; combine the two into one value")
        self.updates.append(update)
        self._updated.add(update.state)
        self.forget_plans()

    def scope(self, name: str) -> AbstractContextManager[None]:
        """Inside this `with` block, new names start with `name/`."""
        return self.names.scope(name)

    def __getitem__(self, name: str) -> GraphNode:
        if not isinstance(name, str):
            raise TypeError(f"a graph is indexed by a node's name, but got {quoted(name)}")
        if name not in self.names.nodes:
            raise UnknownName(
                f"the graph has no node named {quoted(name)}; {suggestion(name, self.names.nodes)}summary() lists "
                "them all"
            )
        return self.names.nodes[name]

    def __contains__(self, key: object) -> bool:
        return key.recorder is self if isinstance(key, Node) else key in self.names.nodes

    def __iter__(self) -> Iterator[str]:
        return iter(self.nodes)

    @property
    def nodes(self) -> dict[str, GraphNode]:
        """Every node by name, in the order in which they were made."""
        return {node.name: node for call in self.calls for node in call.results}

    @property
    def placeholders(self) -> dict[str, GraphNode]:
        """The placeholders, by name."""
        return self._leaves("placeholder")

    @property
    def variables(self) -> dict[str, GraphNode]:
        """The variables, which training changes, by name."""
        return self._leaves("variable")

    @property
    def constants(self) -> dict[str, GraphNode]:
        """The constants, by name."""
        return self._leaves("constant")

    @property
    def outputs(self) -> list[GraphNode]:
        """The nodes that `run` computes by default. You can assign nodes or names; a new graph has none."""
        return list(self._outputs)

    @outputs.setter
    def outputs(self, nodes: Nodes) -> None:
        self._outputs = self.find(nodes, "outputs")

    @property
    def metadata(self) -> dict[str, str]:
        """Text that travels with the graph through saving, copying and conversion, such as its class names."""
        return self._metadata

    @metadata.setter
    def metadata(self, entries: Mapping[str, str]) -> None:
        self._metadata = checked_metadata(entries)

    def freeze_before(self, nodes: Nodes) -> list[GraphNode]:
        """Freeze every variable that `nodes` depend on, and return those."""
        ends = self.find(nodes, "freeze_before")
        calls = {call for training in (True, False) for call in ancestors(ends, training)}
        return [node.freeze() for node in self.variables.values() if node.call in calls]

    def run(
        self, feeds: Mapping[Any, Any] | None = None, outputs: Nodes | None = None, *, training: bool | None = None
    ) -> dict[str, Array]:
        """The values of `outputs` by name, from `feeds`, which maps placeholders or their names to arrays.

        Only what the outputs need is computed, and only the placeholders in that part must be fed.
        Without `outputs` it computes `graph.outputs` or, if there are none, the results that nothing reads.
        """
        if (
            isinstance(outputs, Mapping)
            and not isinstance(feeds, Mapping)
            and self.placeholders.keys() & outputs.keys()
        ):
            raise TypeError(
                "run: its arguments are swapped: it takes the feeds first, as in graph.run(feeds, outputs). "
                "stridewise.dialects.onnxruntime has ONNX Runtime's order"
            )
        nodes = self.default_outputs() if outputs is None else self.find(outputs, "run")
        mode = arguments.flag("run", "training", self.training if training is None else training)
        arrays = cast_feeds(self.match_feeds({} if feeds is None else feeds, "run"))
        return {node.name: value for node, value in zip(nodes, self.runner(nodes, arrays, mode), strict=True)}

    def gradients(self, of: Nodes, wrt: Nodes, upstream: Any = None) -> list[GraphNode]:
        """For each node in `wrt`, a node for the gradient of the sum of all elements of `of`.

        `upstream` weights that sum: a node or array shaped like `of`, or a list of them if `of` is a list.
        """
        results, targets = self.find(of, "gradients"), self.find(wrt, "gradients")
        is_one = upstream is None or isinstance(of, NodeOrName)
        upstream = [upstream] * len(results) if is_one else list(upstream)
        for node in (*results, *targets):
            if not is_differentiable(node.dtype):
                raise TypeError(f"gradients: {node!r} is not a float, so it has no gradient; leave it out, or cast it")
        if len(upstream) != len(results):
            raise ValueError(
                f"gradients: upstream has {len(upstream)} entries, but needs one for each of {len(results)}"
            )
        with self.all_or_nothing(), self.scope("gradients"):
            first_new = len(self.calls)
            seeds = [(node, self._seed(node, given)) for node, given in zip(results, upstream, strict=True)]
            found = backpropagate(seeds, targets)
            unclaimed = {node for call in self.calls[first_new:] for node in call.results}
            # Each gradient is a new node, so that naming one renames nothing else.
            gradients: list[Any] = []
            for target, gradient in zip(targets, found, strict=True):
                if gradient is None:
                    gradient = np.zeros_like(target)
                elif not isinstance(gradient, Node) or gradient not in unclaimed:
                    gradient = np.copy(self.lift(gradient))
                unclaimed.discard(gradient)
                gradients.append(gradient)
        self.weight_gradients.update(dx for x, dx in zip(targets, gradients, strict=True) if x.kind == "variable")
        return gradients

    def summary(self, shapes: Mapping[Any, Sequence[int]] | None = None) -> Summary:
        """A table of the nodes, as a string. `shapes` gives placeholders' shapes, for counting flops."""
        given = {self._placeholder(key, "summary"): tuple(shape) for key, shape in (shapes or {}).items()}
        return summarise(self.survey(given))

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def __repr__(self) -> str:
        return f"<Graph of {len(self.names.nodes)} nodes; placeholders: {listing(self.placeholders)}>"

    # What follows serves the rest of the package.

    def record(self, op: Op, inputs: Sequence[Value]) -> Any:
        label = op.label
        specs = [self._check_own(value, label).spec if isinstance(value, Node) else spec_of(value) for value in inputs]
        op = self._sizes.named(op, inputs)
        inferred = inferred_specs(op, *specs)
        nodes = tuple(map(self.lift, inputs))
        call = Call(op, nodes, nodes)
        results = enumerate(as_tuple(inferred))
        call.results = tuple([GraphNode(self, call, index, spec, "result", None) for index, spec in results])
        self.names.give_to_results(call.results, label)
        self.calls.append(call)
        self._sizes.add(op, call)
        return call.results if type(inferred) is tuple else call.results[0]

    def lift(self, array: Value, like: Node | None = None) -> Value:
        return array if isinstance(array, Node) else self._store("constant", None, array, None)

    def constant_value(self, node: Node) -> Array | None:
        is_constant = isinstance(node, GraphNode) and node.kind == "constant" and node not in self.feedable
        return node.value if is_constant else None  # type: ignore[attr-defined]

    def leaves(self) -> list[GraphNode]:
        return [call.results[0] for call in self.calls if call.op is None]

    def survey(self, shapes: Mapping[GraphNode, Shape]) -> Survey:
        ends = [*self.outputs, *self.unread()]
        return survey(self.calls, ends, self.updates, self.training, shapes, self.presumed_weights)

    def add_leaf(self, kind: Kind, name: str | None, spec: Spec, cell: Cell | None = None) -> GraphNode:
        call = Call(None)
        node = GraphNode(self, call, 0, spec, kind, cell)
        if name is None:
            self.names.give_automatic(node, kind)
        else:
            self.names.give(node, name)
        call.results = (node,)
        self.calls.append(call)
        if kind == "placeholder":
            self._symbols.update(symbols_in(*spec.shape))
        return node

    def find(self, nodes: Nodes, op: str) -> list[GraphNode]:
        """This graph's nodes, from one or several nodes or names."""
        several = isinstance(nodes, Iterable) and not isinstance(nodes, str | Node) and not hasattr(nodes, "dtype")
        keys: Any = nodes if several else [nodes]
        return [self[key] if isinstance(key, str) else self._check_own(key, op) for key in keys]

    def match_feeds(
        self, feeds: Mapping[Any, Any], op: str, convert: Callable[[str, str, Any], Array] = as_array
    ) -> dict[GraphNode, Array]:
        """The array for each placeholder, not yet cast or checked for its shape."""
        if not isinstance(feeds, Mapping):
            raise TypeError(
                f"{op}: feeds must be a dict from placeholder names to arrays, but got a {type(feeds).__name__}; "
                f"the placeholders are {listing(self.placeholders)}"
            )
        arrays = {}
        for key, value in feeds.items():
            if (node := self._placeholder(key, op)) in arrays:
                raise ValueError(f"{op}: {quoted(node.name)} is fed twice, by name and by node; keep one")
            arrays[node] = convert(op, f"the feed for {quoted(node.name)}", value)
        return arrays

    def default_outputs(self) -> list[GraphNode]:
        return self.outputs or self.unread()

    def unread(self) -> list[GraphNode]:
        """The results of the calls that no other call and no update reads."""
        read = {node.call for call in self.calls for node in (*call.inputs, *call.sized_by)}
        read.update(update.value.call for update in self.updates)
        return [node for call in self.calls if call.op is not None and call not in read for node in call.results]

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If the block fails, remove what it added, so that it can be tried again under the same names."""
        calls, updates, sources = len(self.calls), len(self.updates), self._sizes.calls.copy()
        try:
            yield
        except BaseException:
            for call in self.calls[calls:]:
                for node in call.results:
                    self.names.remove(node)
            self._updated.difference_update(update.state for update in self.updates[updates:])
            del self.calls[calls:], self.updates[updates:]
            self._sizes.calls = sources
            raise

    @lazy
    def runner(self) -> GraphRunner:
        return GraphRunner(self.updates, self.weight_gradients)

    def forget_plans(self) -> None:
        vars(self).pop("runner", None)

    def _seed(self, node: GraphNode, upstream: Any) -> Any:
        if upstream is None:
            return np.ones_like(node)
        is_node = isinstance(upstream, str | Node)
        seed = self.find(upstream, "gradients")[0] if is_node else as_array("gradients", "upstream", upstream)
        if shapes_differ(seed.shape, node.shape):
            raise ValueError(f"gradients: upstream has shape {seed.shape}, but must have the shape of {node!r}")
        return self.lift(seed if is_complex(node.dtype) else as_value("gradients", "upstream", seed))

    def _leaves(self, kind: Kind) -> dict[str, GraphNode]:
        return {node.name: node for node in self.leaves() if node.kind == kind}

    def _size(self, op: str, size: Any, stem: str) -> Size:
        if isinstance(size, Dim):
            return size
        if isinstance(size, str):
            return symbol(checked_name(size))
        if size is not None and (number := arguments.integer(op, "a size", size, least=-1, most=MAX_SIZE)) >= 0:
            return number
        while stem in self._symbols:
            stem += "'"
        return symbol(stem)

    def _store(self, kind: Kind, name: str | None, value: Any, dtype: Any) -> GraphNode:
        op = f"{kind} {quoted(name)}"
        array = as_array(op, "the value", value)
        dtype = native_order(array.dtype) if dtype is None else parse_dtype(op, dtype)
        if kind == "variable" and not is_differentiable(dtype):
            raise TypeError(
                f"{op} has dtype {dtype}, but only floats can be trained; pass dtype='float32', or use constant"
            )
        return self.add_leaf(kind, name, Spec(array.shape, dtype), Cell(private_copy(op, array, dtype)))

    def _check_own(self, node: Any, op: str) -> GraphNode:
        if not isinstance(node, GraphNode):
            raise TypeError(f"{op}: expected a node of this graph or its name, but got a {type(node).__name__}")
        if node.recorder is not self:
            raise ValueError(
                f"{op}: node {quoted(node.name)} belongs to another graph; build every node from one Graph, "
                f"or find this graph's own with graph[{quoted(node.name)}]"
            )
        return node

    def _placeholder(self, key: Any, op: str) -> GraphNode:
        if isinstance(key, str) and key not in self.names.nodes:
            known = self.placeholders
            raise UnknownName(
                f"{op}: there is no placeholder named {quoted(key)}; {suggestion(key, known)}"
                f"the placeholders are {listing(known)}"
            )
        node = self[key] if isinstance(key, str) else self._check_own(key, op)
        if node.kind != "placeholder" and not (op == "run" and node in self.feedable):
            fix = "assign to its .value instead" if node.cell else f"the placeholders are {listing(self.placeholders)}"
            raise ValueError(f"{op}: {node!r} is not a placeholder, so it cannot be fed; {fix}")
        return node
