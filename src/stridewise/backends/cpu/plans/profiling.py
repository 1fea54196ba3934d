"""Where the time of an optimised run goes, step by step."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stridewise.backends.cpu.plans.replay import Replay
from stridewise.builder.nodes import GraphNode
from stridewise.compiler.program import specialise
from stridewise.core.backend import Array
from stridewise.core.dims import known
from stridewise.core.settings import override


class StepProfile(NamedTuple):
    name: str  # Of the node that the step's first result stands for.
    label: str  # Of the op, or of those that were fused, joined by "+".
    algorithm: str
    shape: tuple[int, ...]  # As it lies in memory, so images mostly have their channels last.
    flops: int
    seconds: float  # The median of the runs.


def profile(
    outputs: Sequence[GraphNode], feeds: Mapping[GraphNode, Array], runs: int = 5, training: bool = False
) -> list[StepProfile]:
    """Time the steps that compute `outputs` on the CPU, from feeds of their placeholders' dtypes. No state changes."""
    with override(optimize=True):
        replay = outputs[0].graph.runner.executable(outputs, feeds, training)
        if not isinstance(replay, Replay):
            raise ValueError("profile: only a run on the CPU, with no empty images or matrices, can be timed")
        _, *timings = (replay.seconds(list(feeds.values())) for _ in range(runs + 1))
    program, found = specialise(replay.schedule.program, [array.shape for array in feeds.values()]), []
    columns = zip(replay.schedule.numbers, replay.sized.workers, zip(*timings, strict=True), strict=True)
    for number, worker, seconds in columns:
        op, inputs, (result, *_) = program.steps[number]
        specs = [program.specs[slot] for slot in inputs]
        shape = known(program.specs[result].shape)
        names = program.names[result], op.label, worker.algorithm
        found.append(StepProfile(*names, shape, op.flops(*specs), statistics.median(seconds)))
    return found
