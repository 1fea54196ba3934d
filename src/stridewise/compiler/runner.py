"""The one path by which nodes are computed, for `Graph.run`, `fit` and `jit`."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from stridewise.builder.lowering import transcribe
from stridewise.builder.mode import triggered
from stridewise.builder.nodes import GraphNode, Update
from stridewise.compiler.pipeline import (
    Compilation,
    Executable,
    Workspaces,
    compile_program,
)
from stridewise.compiler.weights import Store
from stridewise.core.backend import HOST, Array, backend_on, common_device, device_of
from stridewise.core.caching import TABLES
from stridewise.core.dims import Shape
from stridewise.core.settings import Settings, current_settings

MAX_PLANS = 32


class Plan(NamedTuple):
    executable: Executable  # It gives the outputs, then a value for each update.
    updates: Sequence[Update]


class _Entry:
    """A place in the cache of plans, which the budget for tables may empty."""

    plan: Plan | None = None


def _empty(reference: "weakref.ref[_Entry]") -> None:
    if entry := reference():
        entry.plan = None


class Runner:
    """The plans of one graph. The graph takes a new runner when a constant, a kind or its updates change."""

    def __init__(self, updates: Sequence[Update], workspaces: Workspaces | None = None) -> None:
        compiler = functools.partial(_compile, updates, Store(), {} if workspaces is None else workspaces)
        self._compiled = functools.lru_cache(MAX_PLANS)(compiler)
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
            plan = entry.plan = _make_plan(self._compiled, *key)
            TABLES.admit(key, plan.executable.table_bytes, functools.partial(_empty, weakref.ref(entry)))
        return plan


def _compile(
    updates: Sequence[Update],
    store: Store,
    workspaces: Workspaces,
    outputs: tuple[GraphNode, ...],
    fed: tuple[GraphNode, ...],
    devices: frozenset[str],
    training: bool,
    settings: Settings,  # Kernels read the same settings while they are prepared.
) -> tuple[Compilation, Sequence[Update]]:
    updates = triggered(updates, outputs) if training else []
    written, _ = transcribe([*outputs, *(update.value for update in updates)], fed, training)
    stored = (*written.constants.values(), *(cell.array for cell in written.variables.values()))
    # What the graph stores on the host follows the feeds to a GPU, but nothing leaves one unasked.
    backend = backend_on("run", common_device("run", devices | ({*map(device_of, stored)} - {HOST})))
    return compile_program(written, backend, training, store, workspaces), updates


def _make_plan(
    compiled: Callable[..., tuple[Compilation, Sequence[Update]]],
    outputs: tuple[GraphNode, ...],
    feeds: tuple[tuple[GraphNode, Shape, str], ...],
    training: bool,
    settings: Settings,
) -> Plan:
    shapes = {node: shape for node, shape, _ in feeds}
    devices = frozenset(device for _, shape, device in feeds if shape or device != HOST)  # A number goes anywhere.
    compilation, updates = compiled(outputs, tuple(shapes), devices, training, settings)
    return Plan(compilation.executable(list(shapes.values())), updates)


# The host's passes load with this module, for which a fork waits, and not in the middle of a first run.
backend_on("run", HOST).compilation()
