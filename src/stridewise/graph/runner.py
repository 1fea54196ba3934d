"""The one path by which nodes are computed, for `Graph.run`, `fit` and `jit`."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stridewise.core.backend import BACKENDS, Array, array_package
from stridewise.core.dims import Shape
from stridewise.core.settings import Settings, current_settings
from stridewise.graph.execution import Executable
from stridewise.graph.lowering import lower
from stridewise.graph.mode import triggered
from stridewise.graph.nodes import GraphNode, Update

MAX_PLANS = 32


class Plan(NamedTuple):
    executable: Executable  # It gives the outputs, then a value for each update.
    updates: Sequence[Update]


class Runner:
    """The plans of one graph. The graph takes a new runner when a constant, a kind or its updates change."""

    def __init__(self, updates: Sequence[Update]) -> None:
        self.plan = functools.lru_cache(MAX_PLANS)(functools.partial(_make_plan, updates))

    def __call__(self, outputs: Sequence[GraphNode], feeds: Mapping[GraphNode, Array], training: bool) -> list[Array]:
        """The values of `outputs`. Each feed already has its placeholder's dtype."""
        signature = tuple([(node, array.shape, array_package(array)) for node, array in feeds.items()])
        executable, updates = self.plan(tuple(outputs), signature, training, current_settings())
        results = executable(list(feeds.values()))
        for update, value in zip(updates, results[len(outputs) :], strict=True):
            update.state.take_over(value)
        return results[: len(outputs)]


def _make_plan(
    updates: Sequence[Update],
    outputs: tuple[GraphNode, ...],
    feeds: tuple[tuple[GraphNode, Shape, str], ...],
    training: bool,
    settings: Settings,  # Only a key: kernels read the same settings while they are prepared.
) -> Plan:
    updates = triggered(updates, outputs) if training else []
    shapes = {node: shape for node, shape, _ in feeds}
    program, _ = lower([*outputs, *(update.value for update in updates)], shapes, training)
    stored = (*program.constants.values(), *(cell.array for cell in program.variables.values()))
    # One array on a device takes the whole run there.
    devices = {*(package for _, _, package in feeds), *map(array_package, stored)} - {"numpy"}
    return Plan(Executable(program, BACKENDS[min(devices, default="numpy")]()), updates)
