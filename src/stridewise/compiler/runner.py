"""The one path by which nodes are computed, for `Graph.run`, `fit` and `jit`."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from stridewise.backends.cpu.passes.epilogues import finish_products, has_empty_product
from stridewise.backends.cpu.plans.arena import Arenas
from stridewise.backends.cpu.plans.replay import Replay
from stridewise.backends.cpu.plans.template import Template
from stridewise.builder.lowering import specialise, transcribe
from stridewise.builder.mode import triggered
from stridewise.builder.nodes import GraphNode, Update
from stridewise.compiler.execution import Executable
from stridewise.compiler.passes.hoisting import separate
from stridewise.compiler.pipeline import for_any_size, for_one_size, gains_from_sizes
from stridewise.compiler.program import Program
from stridewise.compiler.weights import Store, Weights
from stridewise.core.backend import HOST, Array, Backend, backend_on, common_device, device_of
from stridewise.core.caching import TABLES, lazy
from stridewise.core.dims import Shape
from stridewise.core.settings import Settings, current_settings
from stridewise.ir.sizes import bind_sizes, holds_unknown_size

MAX_PLANS = 32


class Outline:
    """The part of a plan that holds for feeds of every size."""

    def __init__(
        self, program: Program, weights: Weights, backend: Backend, updates: Sequence[Update], arenas: Arenas
    ) -> None:
        self.program = program  # Without the steps that `weights` takes.
        self.weights, self.backend, self.updates, self._arenas = weights, backend, updates, arenas
        self._any_size = any(holds_unknown_size(program.specs[slot].shape) for slot in program.feeds)

    def executable(self, shapes: Mapping[GraphNode, Shape]) -> Executable:
        return Executable(specialise(self.program, shapes), self.backend, self.weights)

    def replay(self, shapes: Mapping[GraphNode, Shape]) -> Replay:
        """The shapes alone decide whether the shared template serves, so earlier runs change no bit."""
        with contextlib.suppress(ValueError):
            # A template of fixed sizes holds its kernels, which must go when the plan does.
            if template := self._shared if self._any_size else self._template(self.program):
                return template.replay(bind_sizes(shapes))
        program = specialise(self.program, shapes)
        return self._template(for_one_size(program) if gains_from_sizes(self.program) else program).replay({})

    @lazy
    def _shared(self) -> Template | None:
        return None if gains_from_sizes(self.program) else self._template(self.program)

    def _template(self, program: Program) -> Template:
        if has_empty_product(program):
            raise ValueError("native products take no empty array")
        return Template(finish_products(program, self._any_size), self.backend, self.weights, self._arenas)


class Plan(NamedTuple):
    executable: Executable | Replay  # It gives the outputs, then a value for each update.
    updates: Sequence[Update]


class _Entry:
    """A place in the cache of plans, which the budget for tables may empty."""

    plan: Plan | None = None


def _empty(reference: "weakref.ref[_Entry]") -> None:
    if entry := reference():
        entry.plan = None


class Runner:
    """The plans of one graph. The graph takes a new runner when a constant, a kind or its updates change."""

    def __init__(self, updates: Sequence[Update], arenas: Arenas | None = None) -> None:
        make_outline = functools.partial(_make_outline, updates, Store(), arenas or Arenas())
        self._outline = functools.lru_cache(MAX_PLANS)(make_outline)
        self.plan = functools.lru_cache(MAX_PLANS)(lambda *key: _Entry())

    def __call__(self, outputs: Sequence[GraphNode], feeds: Mapping[GraphNode, Array], training: bool) -> list[Array]:
        """The values of `outputs`. Each feed already has its placeholder's dtype."""
        executable, updates = self.plan_for(outputs, feeds, training)
        results = executable(list(feeds.values()))
        if not updates:
            return results
        for update, value in zip(updates, results[len(outputs) :], strict=True):
            update.state.take_over(value)
        return results[: len(outputs)]

    def plan_for(self, outputs: Sequence[GraphNode], feeds: Mapping[GraphNode, Array], training: bool) -> Plan:
        signature = tuple([(node, array.shape, device_of(array)) for node, array in feeds.items()])
        key = tuple(outputs), signature, training, current_settings()
        if (plan := (entry := self.plan(*key)).plan) is None:
            plan = entry.plan = _make_plan(self._outline, *key)
            TABLES.admit(key, plan.executable.table_bytes, functools.partial(_empty, weakref.ref(entry)))
        return plan


def _make_outline(
    updates: Sequence[Update],
    store: Store,
    arenas: Arenas,
    outputs: tuple[GraphNode, ...],
    fed: tuple[GraphNode, ...],
    devices: frozenset[str],
    training: bool,
    settings: Settings,  # Kernels read the same settings while they are prepared.
) -> Outline:
    updates = triggered(updates, outputs) if training else []
    written, _ = transcribe([*outputs, *(update.value for update in updates)], fed, training)
    stored = (*written.constants.values(), *(cell.array for cell in written.variables.values()))
    # What the graph stores on the host follows the feeds to a GPU, but nothing leaves one unasked.
    backend = backend_on("run", common_device("run", devices | ({*map(device_of, stored)} - {HOST})))
    on_cpu = backend.name == "cpu"
    program, derivation = for_any_size(written, training, on_cpu) if settings.optimize else separate(written)
    return Outline(program, Weights(derivation, backend, store, settings.exact), backend, updates, arenas)


def _make_plan(
    outline_for: Callable[..., Outline],
    outputs: tuple[GraphNode, ...],
    feeds: tuple[tuple[GraphNode, Shape, str], ...],
    training: bool,
    settings: Settings,
) -> Plan:
    shapes = {node: shape for node, shape, _ in feeds}
    devices = frozenset(device for _, shape, device in feeds if shape or device != HOST)  # A number goes anywhere.
    key = outputs, tuple(shapes), devices, training
    if settings.optimize:
        outline = outline_for(*key, settings)
        # Feeds that do not fit are reported below, by the user's own nodes and shapes.
        with contextlib.suppress(ValueError):
            make = outline.replay if outline.backend.name == "cpu" else outline.executable
            return Plan(make(shapes), outline.updates)
    outline = outline_for(*key, settings._replace(optimize=False))
    return Plan(outline.executable(shapes), outline.updates)
