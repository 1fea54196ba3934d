"""Batch norm by the statistics of a whole batch, of which each rank holds a part."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.node import Value
from stridewise.core.op import Op
from stridewise.core.spec import Spec
from stridewise.ir.function import Function, Step
from stridewise.ir.sizes import holds_unknown_size
from stridewise.ops.array.casts import cast, widened
from stridewise.ops.array.creation import SizeValue
from stridewise.ops.nn.normalization import BatchNorm, BatchNormFixed
from stridewise.train.ranks import Ranks


@dataclass(frozen=True)
class AllSum(Op):
    """x -> the sum of x over the ranks, which must all reach this step in the same order"""

    name = "all_sum"

    ranks: Ranks

    def infer(self, x: Spec) -> Spec:
        return x

    def compute(self, xp: ModuleType, x: Array) -> Array:
        return self.ranks.summed([x])[0]

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [self(dy)]


def whole_batch_norm(
    op: BatchNorm, ranks: Ranks, share: Value, x: Value, scale: Value, bias: Value
) -> tuple[Value, ...]:
    """The results of `op` on the whole batch. `share` is this rank's fraction of the examples."""
    wide, axes = widened(x), op.axes(x)
    own_mean = wide.mean(axes)
    own_variance = np.square(wide - op.spread(own_mean, x)).mean(axes)
    weight = cast(share, wide.dtype)
    mean = AllSum(ranks)(weight * own_mean)
    variance = AllSum(ranks)(weight * (own_variance + np.square(own_mean - mean)))
    y = BatchNormFixed(op.eps, op.channels_last)(x, scale, bias, mean, variance)
    return tuple(map(cast, (y, mean, variance), (spec.dtype for spec in op.infer(x.spec, scale.spec, bias.spec))))


def statistics_counts(function: Function, states: Sequence[int]) -> set[Step]:
    """The steps that count elements for those of the slots `states` that follow from batch norm's statistics alone."""
    writers = {slot: step for step in function.steps for slot in step.outputs}
    counts: set[Step] = set()
    for state in states:
        steps, pending = set(), [state]
        while pending:
            if (step := writers.get(pending.pop())) and step not in steps:
                steps.add(step)
                pending += () if isinstance(step.op, BatchNorm) else step.inputs
        others = [step for step in steps if not isinstance(step.op, BatchNorm)]
        read = [function.specs[slot] for step in others for slot in step.inputs]
        if len(others) < len(steps) and not any(holds_unknown_size(spec.shape) for spec in read):
            counts.update(step for step in others if isinstance(step.op, SizeValue))
    return counts
