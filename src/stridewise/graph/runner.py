"""The one path by which nodes are computed, for `Graph.run`, `fit` and `jit`."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from stridewise.core.backend import HOST, Array, Backend, backend_on, common_device, device_of
from stridewise.core.dims import Shape
from stridewise.core.settings import Settings, current_settings
from stridewise.graph.arena import Arenas
from stridewise.graph.execution import Executable
from stridewise.graph.lowering import specialise, transcribe
from stridewise.graph.mode import triggered
from stridewise.graph.nodes import GraphNode, Update
from stridewise.graph.passes import for_any_size, for_one_size
from stridewise.graph.passes.hoisting import separate
from stridewise.graph.passes.products import has_empty_product
from stridewise.graph.program import Program
from stridewise.graph.replay import Replay
from stridewise.graph.weights import Store, Weights

MAX_PLANS = 32


class Outline(NamedTuple):
    """The part of a plan that holds for feeds of every size."""

    program: Program  # Without the steps that `weights` takes.
    weights: Weights
    backend: Backend
    updates: Sequence[Update]


class Plan(NamedTuple):
    executable: Executable  # It gives the outputs, then a value for each update.
    updates: Sequence[Update]


class Runner:
    """The plans of one graph. The graph takes a new runner when a constant, a kind or its updates change."""

    def __init__(self, updates: Sequence[Update], arenas: Arenas | None = None) -> None:
        outline = functools.lru_cache(MAX_PLANS)(functools.partial(_make_outline, updates, Store()))
        self.plan = functools.lru_cache(MAX_PLANS)(functools.partial(_make_plan, outline, arenas or Arenas()))

    def __call__(self, outputs: Sequence[GraphNode], feeds: Mapping[GraphNode, Array], training: bool) -> list[Array]:
        """The values of `outputs`. Each feed already has its placeholder's dtype."""
        executable, updates = self.plan_for(outputs, feeds, training)
        results = executable(list(feeds.values()))
        for update, value in zip(updates, results[len(outputs) :], strict=True):
            update.state.take_over(value)
        return results[: len(outputs)]

    def plan_for(self, outputs: Sequence[GraphNode], feeds: Mapping[GraphNode, Array], training: bool) -> Plan:
        signature = tuple([(node, array.shape, device_of(array)) for node, array in feeds.items()])
        return self.plan(tuple(outputs), signature, training, current_settings())


def _make_outline(
    updates: Sequence[Update],
    store: Store,
    outputs: tuple[GraphNode, ...],
    fed: tuple[GraphNode, ...],
    devices: frozenset[str],
    training: bool,
    exact: bool,
    optimize: bool,
) -> Outline:
    updates = triggered(updates, outputs) if training else []
    written, _ = transcribe([*outputs, *(update.value for update in updates)], fed, training)
    stored = (*written.constants.values(), *(cell.array for cell in written.variables.values()))
    # What the graph stores on the host follows the feeds to a GPU, but nothing leaves one unasked.
    backend = backend_on("run", common_device("run", devices | ({*map(device_of, stored)} - {HOST})))
    program, derivation = for_any_size(written, training, backend.name == "cpu") if optimize else separate(written)
    return Outline(program, Weights(derivation, backend, store, exact), backend, updates)


def _make_plan(
    outline_for: Callable[..., Outline],
    arenas: Arenas,
    outputs: tuple[GraphNode, ...],
    feeds: tuple[tuple[GraphNode, Shape, str], ...],
    training: bool,
    settings: Settings,  # Kernels read the same settings while they are prepared.
) -> Plan:
    shapes = {node: shape for node, shape, _ in feeds}
    devices = frozenset(device for _, shape, device in feeds if shape or device != HOST)  # A number goes anywhere.
    key = outputs, tuple(shapes), devices, training, settings.exact
    if settings.optimize:
        general, weights, backend, updates = outline_for(*key, optimize=True)
        program = None
        # Feeds that do not fit are reported below, by the user's own nodes and shapes.
        with contextlib.suppress(ValueError):
            program = specialise(general, shapes)
        if program and backend.name != "cpu":
            return Plan(Executable(program, backend, weights), updates)
        if program and not has_empty_product(program):
            return Plan(Replay(for_one_size(program, general), backend, weights, arenas), updates)
    written, weights, backend, updates = outline_for(*key, optimize=False)
    return Plan(Executable(specialise(written, shapes), backend, weights), updates)
