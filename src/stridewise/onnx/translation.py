"""From a model's steps to the nodes of a graph."""

import contextlib
import copy
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.builder.nodes import GraphNode, Kind
from stridewise.compiler.cell import Cell
from stridewise.core.backend import Array
from stridewise.core.dtypes import FLOAT32, INT64, DType, is_float, is_half
from stridewise.core.messages import listing
from stridewise.core.node import Node, Value
from stridewise.core.op import as_tuple
from stridewise.core.recorder import STAGING
from stridewise.core.spec import Spec
from stridewise.ir.sizes import symbols_in
from stridewise.ir.tracing import staged_by
from stridewise.onnx import symbolic
from stridewise.onnx.batches import Rebatcher
from stridewise.onnx.containers import filled, is_container, mapped, named_tensors
from stridewise.onnx.errors import NeedsShapes
from stridewise.onnx.inlining import inlined
from stridewise.onnx.model import Body, OnnxNode
from stridewise.onnx.operators.registry import CONSTRUCTS, Role, Site, Translation, translation_for
from stridewise.onnx.roles import Roles
from stridewise.onnx.schemas import function_schema, has_schema, inputs_typed_like
from stridewise.onnx.symbolic import NotSymbolic, Symbolic
from stridewise.ops.array.casts import Rounded, unrounded
from stridewise.ops.array.reshape import Reshape

# The roles whose values a translation gets as numbers.
_NUMBERS = ("fixed", "size", "bound")

# The symbols that a traced body makes: for the sizes that its steps decide, and for those of its carries.
_BODYS_SIZE = re.compile(r"#\d+\.|~")


def is_supported(step: OnnxNode) -> bool:
    operator, opset = step[:2]
    return bool(operator in CONSTRUCTS or translation_for(operator, opset) or function_schema(operator, opset))


class Translator:
    """Evaluates what depends only on constants and sizes, and records the rest.

    A name can be both `known` and `live`. Exporters merge equal arrays, so one may be a weight here and a running
    variance there: the first use gets the variable, and the second the value that it has at load.

    Steps on half-width floats compute in float32. Their named nodes have the declared type, but the next step reads
    what those were rounded from.
    """

    def __init__(
        self, graph: GraphBuilder, roles: Roles, given: Mapping[str, Array], rebatcher: Rebatcher | None
    ) -> None:
        self.graph, self.roles, self._rebatcher = graph, roles, rebatcher
        self.known: dict[str, Array | Symbolic] = dict(given)
        self.live: dict[str, GraphNode] = graph.placeholders
        self._moves: dict[str, OnnxNode] = {}  # The recorded steps that only move or cast, by their results.
        self._scales: dict[str, Array | Symbolic] = {}
        self._lifted: dict[str, GraphNode] = {}
        self._halves: dict[str, DType] = {}  # The declared types of the results that are computed in float32.
        self._wide: dict[GraphNode, GraphNode] = {}
        self._shared: set[GraphNode] = set()  # The values of `_wide`, which no name may claim.
        self._containers: dict[str, Any] = {}  # The sequences and optionals.
        self.pending: deque[OnnxNode] = deque()  # The steps that are left of the present body,
        self.outputs: Sequence[str] = ()  # and its outputs.
        self.is_branch = False
        self._outer: Translator | None = None
        self._staging = STAGING.get()
        self._counters: tuple[Value, ...] = ()
        self._changing: set[str] = set()  # The sizes that change from turn to turn of the loops round it.
        # These are shared with nested translators, since a body may be translated several times.
        self.retries = itertools.count()
        self._stored: dict[tuple[str, bool], Value] = {}  # Arrays' nodes, by name and by whether they are frozen.
        self._inside: dict[str, Any] = {}

    def nested(self, is_branch: bool = False, counter: Value = None, inputs: Sequence[Spec] = ()) -> "Translator":
        """For the body that is being traced. It sees all names so far, and keeps its own to itself."""
        inner = copy.copy(self)
        for table in ("known", "live", "_moves", "_scales", "_lifted", "_halves", "_wide", "_containers"):
            setattr(inner, table, getattr(self, table).copy())
        inner.is_branch, inner._outer, inner._staging = is_branch, self, STAGING.get()
        inner._counters += () if counter is None else (counter,)
        inner._changing = self._changing | symbols_in(*(size for spec in inputs for size in spec.shape))
        return inner

    @np.errstate(all="ignore")
    def translate(self, body: Body) -> None:
        enclosing = self.pending, self.outputs
        self.pending, self.outputs = deque(), body.outputs
        self.splice(body)
        while self.pending:
            step = self.pending.popleft()
            try:
                self._construct(step) if step.operator in CONSTRUCTS else self._apply(step)
            except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, NotSymbolic) as error:
                raise ValueError(f"{step}: {error}") from error
        self.pending, self.outputs = enclosing
        if self._outer and not self._changing:
            self._inside.update(self.live | self.known)

    def splice(self, body: Body) -> None:
        """Take in the arrays of `body`, and make its steps the next."""
        for name, array in body.arrays.items():
            trains, is_feedable = self.roles.trains(name, array), name in self.roles.feedable
            if trains or is_feedable:
                if (name, False) not in self._stored:
                    self._stored[name, False] = self._leaf("variable" if trains else "constant", name, array)
                self.live[name] = self._stored[name, False]
            if is_feedable:
                self.graph.feedable.add(self.live[name])
            else:
                self.known[name] = array
                self._stored.setdefault((name, True), None)
        self.pending.extendleft(reversed(body.steps))

    def node(self, name: str) -> GraphNode:
        """The node for a name. What was evaluated at load joins the graph only now."""
        if name in self._containers:
            raise ValueError(f"{name!r} is a sequence or an optional, but must be a tensor")
        return self.live[name] if name in self.live else self._frozen(name)

    def value(self, name: str) -> Any:
        """The tensor that a name stands for, or None if there is none."""
        return self.known[name] if name in self.known else self.live.get(name)

    def anywhere(self, name: str) -> Any:
        """The same, also inside a branch or a loop, unless its shape is that body's own affair."""
        if (value := self.value(name)) is not None or name not in self._inside:
            return value
        return self._inside[name] if self.knows(symbols_in(*self._inside[name].shape)) else None

    def item(self, name: str) -> Any:
        """A sequence or an optional, a value that is settled at load, or a node."""
        if name in self._containers:
            return self._containers[name]
        return self.node(name) if name in self.live or name in self._halves else self.known[name]

    def recorded(self, nest: Any) -> Any:
        """A nest of items, as one of nodes."""
        return mapped(lambda x: x.record(self.graph) if isinstance(x, Symbolic) else self.graph.lift(x), nest)

    def joined(self, join: Callable[[Sequence[Value]], Value], items: Sequence[Any]) -> Any:
        """The result of a function that only moves the elements of `items`. If they are settled, so is that."""
        if not any(isinstance(item, Node) for item in items):
            with contextlib.suppress(NotSymbolic):
                return symbolic.rearranged(lambda *places: [join(places)], items)[0]
        return join(self.recorded(list(items)))

    def bind(self, names: Iterable[str], items: Iterable[Any]) -> None:
        for name, item in zip(names, items, strict=False):
            if name and is_container(item):
                self._containers[name] = item
            elif name and isinstance(item, Node):
                self.live[name] = self._give_name(item, name)  # type: ignore[arg-type]
            elif name:
                self.known[name] = item

    def output(self, name: str) -> Any:
        """The node of one of the model's outputs, or a nest of named nodes."""
        if name not in self._containers:
            return self.node(name)
        nest = self.recorded(self._containers[name])
        return filled(nest, [self._give_name(node, label) for label, node in named_tensors(name, nest)])

    def knows(self, symbols: Iterable[str]) -> bool:
        """Whether these sizes have a meaning here, and not only inside a body."""
        inner = filter(_BODYS_SIZE.match, symbols)
        return all(name in self._changing or self._decides(name) for name in inner)

    def _decides(self, name: str) -> bool:
        if self._outer is None or self._staging is None:
            return False
        return name.startswith(f"#{self._staging.level}.") or self._outer._decides(name)

    @property
    def anchor(self) -> GraphNode:
        """A node, through which unknown sizes join the graph."""
        node: GraphNode = self.graph.lift(np.zeros((), INT64))
        return node

    def _construct(self, step: OnnxNode) -> None:
        results = CONSTRUCTS[step.operator].function(self, step, **step.attributes)
        if results is not None:
            if len(results) < len(step.outputs):
                raise ValueError(f"it has {len(step.outputs)} outputs, but gives only {len(results)}")
            self.bind(step.outputs, results)

    def _inline(self, step: OnnxNode) -> None:
        specs = [Spec(self.value(name).shape, self._dtype(name)) if name else None for name in step.inputs]
        body = inlined(step, specs, self.roles.names)
        if lacking := {inner.operator for inner in body.walk() if not is_supported(inner)}:
            raise ValueError(f"its function body uses operators that are not supported: {listing(sorted(lacking))}")
        self.roles.data.update(name for inner in body.walk() for name in inner.outputs)
        self.roles.data.update(name for inner in body.walk() for nested in inner.bodies for name in nested.inputs)
        self.translate(body)

    def _apply(self, step: OnnxNode) -> None:
        if self._containers and (held := self._containers.keys() & step.inputs):
            if step.operator != "Identity":
                raise ValueError(f"its input {min(held)!r} is a sequence or an optional, but must be a tensor")
            return self.bind(step.outputs, map(self.item, step.inputs))
        translation = translation_for(step.operator, step.opset)
        if translation is None:
            return self._inline(step)
        inputs = translation.with_roles(step.inputs)
        is_live = any(name in self.live for name, role in inputs if role in ("data", "weight", "flat"))
        is_live = is_live or "codes" in translation.roles
        is_evaluable = all(name in self.known for name, role in inputs if name and role != "shape")
        if is_evaluable and not (is_live and self.roles.settings.isdisjoint(step.outputs)):
            try:
                self.known.update(self._named(step, self._evaluate(step, translation, inputs)))
            except NotSymbolic:
                pass
            else:
                if not is_live or self.roles.data.isdisjoint(step.outputs):
                    return None
        if step.operator in symbolic.MOVEMENTS or step.operator == "Cast":
            self._moves.update(dict.fromkeys(step.outputs, step))
        is_moving = self._counters and step.operator == "Slice"
        arguments = self._widened(step, inputs, self._moving_argument if is_moving else self._recorded_argument)
        for name, result in self._named(step, self._call(step, translation, arguments, self.graph)):
            self.live[name] = self._give_name(self._declared(self.graph.lift(result), name), name)
        return None

    def _evaluate(self, step: OnnxNode, translation: Translation, inputs: Sequence[tuple[str, Role]]) -> Sequence[Any]:
        arguments = self._widened(step, inputs, self._evaluated_argument)
        unknown = {role for name, role in inputs if role != "shape" and isinstance(self.known.get(name), Symbolic)}
        if not unknown:
            results = self._call(step, translation, arguments, None)
            return [result if isinstance(result, Symbolic) else np.asarray(result) for result in results]
        if not unknown.isdisjoint(_NUMBERS):
            raise NotSymbolic
        if step.operator in symbolic.MOVEMENTS:
            moved = len(arguments) if step.operator == "Concat" else 1
            if any(isinstance(argument, Symbolic) for argument in arguments[moved:]):
                raise NotSymbolic
            return symbolic.rearranged(
                lambda *places: self._call(step, translation, [*places, *arguments[moved:]], None), arguments[:moved]
            )
        if step.operator not in symbolic.FORMULAS and step.operator not in symbolic.REDUCTIONS:
            raise NotSymbolic
        divisor = arguments[-1] if step.operator in ("Div", "Mod", "Reciprocal") else None
        if isinstance(divisor, Symbolic) and is_float(divisor.dtype) and self.roles.fixed.isdisjoint(step.outputs):
            raise NotSymbolic  # It may be 0, and only a graph knows infinities.
        # A trial on ones checks the node, and gives the result's shape and type.
        ones = [np.ones(value.shape, value.dtype) if isinstance(value, Symbolic) else value for value in arguments]
        (trial,) = self._call(step, translation, ones, None)
        if step.operator in symbolic.REDUCTIONS:
            return [symbolic.reduced(step.operator, arguments[0], trial.shape)]
        operands = [argument for argument, (_, role) in zip(arguments, inputs, strict=True) if role != "shape"]
        return [symbolic.calculated(step.operator, operands, step.attributes, trial.dtype)]

    def _call(
        self, step: OnnxNode, translation: Translation, arguments: Sequence[Any], graph: GraphBuilder | None
    ) -> tuple[Any, ...]:
        outputs = max([count for count, name in enumerate(step.outputs, 1) if name])
        dtypes = tuple([self.value(name).dtype if name else None for name in step.inputs])
        site = Site(step.opset, outputs, dtypes, graph, step.operator, self._counters)
        if self._rebatcher:
            arguments = self._rebatcher.arguments(step, arguments)
        try:
            results = as_tuple(translation.function(site, *arguments, **step.attributes))
        except TypeError:
            # A wrong input count or an unknown attribute reads better without the function's name.
            translation.signature.bind(None, *arguments, **step.attributes)
            raise
        if self._rebatcher:
            self._rebatcher.check(step, arguments, results[0])
        return results

    def _widened(
        self, step: OnnxNode, inputs: Sequence[tuple[str, Role]], fetch: Callable[[str, Role], Any]
    ) -> list[Any]:
        """The step's arguments, with float32 for half-width floats."""
        arguments: list[Any] = [fetch(name, role) if name else None for name, role in inputs]
        if step.operator in symbolic.MOVEMENTS and self._halves.keys().isdisjoint(step.inputs):
            return arguments  # Nothing is rounded, and an embedding table stays small.
        for position, ((name, role), value) in enumerate(zip(inputs, arguments, strict=True)):
            if name and role == "shape" and name in self._halves and name in self.known:
                arguments[position] = np.broadcast_to(np.zeros((), self._halves[name]), value.shape)
            elif name and role not in (*_NUMBERS, "shape") and is_half(value.dtype):
                if isinstance(value, Node):
                    arguments[position] = self._unrounded(value)
                else:
                    arguments[position] = replace(value, dtype=FLOAT32) if type(value) is Symbolic else unrounded(value)
        return arguments

    def _unrounded(self, node: Value) -> GraphNode:
        if node not in self._wide:
            self._wide[node] = unrounded(node)
            self._shared.add(self._wide[node])
        return self._wide[node]

    def _dtype(self, name: str) -> DType:
        return self._halves[name] if name in self._halves else self.value(name).dtype

    def _declared(self, node: GraphNode, name: str) -> GraphNode:
        return Rounded(self._halves[name])(node) if name in self._halves else node

    def _named(self, step: OnnxNode, results: Sequence[Any]) -> list[tuple[str, Any]]:
        if missing := [name for name in step.outputs[len(results) :] if name]:
            raise ValueError(f"only {len(results)} of its outputs can be computed, and not {missing}")
        if any(is_half(self._dtype(name)) for name in step.inputs if name):
            for output, (name, result) in enumerate(zip(step.outputs, results, strict=False)):
                if has_schema(step.operator):
                    like = inputs_typed_like(step.operator, step.opset, output)
                else:
                    like = tuple(at for at, source in enumerate(step.inputs) if source and is_half(self._dtype(source)))
                dtypes = [self._dtype(source) for at, source in enumerate(step.inputs) if source and at in like]
                if name and dtypes and is_half(dtypes[0]) and result.dtype == FLOAT32:
                    self._halves[name] = dtypes[0]
        return [(name, result) for name, result in zip(step.outputs, results, strict=False) if name]

    def _evaluated_argument(self, name: str, role: Role) -> Any:
        return self.known[name].tolist() if role in _NUMBERS else self.value(name)

    def _recorded_argument(self, name: str, role: Role) -> Any:
        if role == "size":
            return self.sizes(name).tolist()
        if role == "fixed" and name not in self.known:
            raise NeedsShapes(
                f"its input {name!r} must be known at load, but cannot be worked out from sizes that are unknown; "
                "fix them with shapes="
            )
        if role == "shape" or (role in _NUMBERS and name in self.known):
            return self._evaluated_argument(name, role)
        return self._frozen(name) if role == "setting" and name in self.known else self.node(name)

    def _moving_argument(self, name: str, role: Role) -> Any:
        """In a loop, the bounds of a slice that a run decides stay nodes, each with no axes."""
        if role != "size" or (name in self.known and name not in self.live):
            return self._recorded_argument(name, role)
        if (step := self._moves.get(name)) and step.operator == "Concat":
            return [entry for part in step.inputs for entry in self._moving_argument(part, role)]
        if self._outer and not self._varies(name):
            return self._recorded_argument(name, role)
        return [*Reshape((self.live[name].size,))(self.live[name])]

    def _varies(self, name: str) -> bool:
        """Whether a loop round this body computes it."""
        return bool(self._outer and self._counters and (name not in self._outer.live or self._outer._varies(name)))

    def sizes(self, name: str) -> Array | Symbolic:
        """A value in terms of sizes. Only the entries that a run decides become unknown, as far as moves show them."""
        if name in self.known:
            return self.known[name]
        if self._outer and name in self._outer.live:  # Outside, so that the body's results may have these sizes.
            with staged_by(self._outer._staging):
                found = self._outer.sizes(name)
            self.known.update({name: found} if name in self._outer.known else {})
            return found
        node, step = self.live[name], self._moves.get(name)
        if is_float(node.dtype):
            if name not in self._scales:  # Other readers need its gradient, and all of its digits.
                self._scales[name] = Symbolic.of_node(node, name)
            return self._scales[name]
        if step:
            translation = translation_for(step.operator, step.opset)
            assert translation is not None
            inputs = translation.with_roles(step.inputs)
            sources = [source for source, role in inputs if source and role != "shape"]
            values = list(map(self.value, sources))
            if all(value.dtype.kind == "i" and symbolic.is_small(value.shape) for value in values):
                for source in sources:
                    self.sizes(source)
                with contextlib.suppress(NotSymbolic):
                    self.known.update(self._named(step, self._evaluate(step, translation, inputs)))
        if name not in self.known:
            self.known[name] = Symbolic.of_node(node, name)
        return self.known[name]

    def _frozen(self, name: str) -> GraphNode:
        if name not in self._lifted:
            value, is_free = self.known[name], name not in self.live
            is_stored = (name, True) in self._stored
            if (node := self._stored.get((name, True))) is None:
                node = value.record(self.graph) if isinstance(value, Symbolic) else self._leaf("constant", None, value)
                self._stored.update({(name, True): node} if is_stored else {})
            node = self._declared(node, name)
            self._lifted[name] = node.named(name) if is_free and (is_stored or not self._outer) else node
        return self._lifted[name]

    def _leaf(self, kind: Kind, name: str | None, array: Array) -> GraphNode:
        # The arrays are this load's own, so they need no copy.
        return self.graph.add_leaf(kind, name, Spec(array.shape, array.dtype), Cell(array))

    def _give_name(self, node: GraphNode, name: str) -> GraphNode:
        if self._outer:
            return node.named(name) if node.recorder is self._staging else node
        return (Reshape(node.shape)(node) if node.is_named or node in self._shared else node).named(name)
