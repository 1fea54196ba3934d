"""Dropout whose mask is a pure function of a seed."""

from collections.abc import Sequence
from numbers import Integral
from types import ModuleType
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.facts import between
from stridewise.core.messages import quoted
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.core.values import as_value, on_device_of
from stridewise.ops.array.casts import narrowed, widened
from stridewise.ops.general import BOOL, GeneralOp
from stridewise.ops.math.elementwise import elementwise, where

# The constants of the SplitMix64 generator, whose n-th output needs none of the earlier ones.
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))


@register("dropout_mask")
class DropoutMask(GeneralOp):
    """(x, *seeds) -> bools in the shape of x, each false with probability `rate`. The values of x are not read.

    Element i, in row-major order, depends only on i and on the seeds' integers, in their order.
    """

    rate: Annotated[float, between(0, 1)]

    reads_shape_only = True

    def infer(self, x: Spec, *seeds: Spec) -> Spec:
        if any(seed.dtype.kind not in "iu" for seed in seeds):
            raise TypeError(f"dropout: seed must hold integers, but has dtype {[str(seed.dtype) for seed in seeds]}")
        return Spec(x.shape, BOOL)

    def compute(self, xp: ModuleType, x: Array, *seeds: Array) -> Array:
        key = xp.zeros(1, np.uint64)
        for seed in seeds:
            for word in seed.astype(np.uint64).reshape(-1, 1):
                key = _mix((key ^ word) + _INCREMENT)
        # Each output gives two draws.
        states = xp.arange(1, (x.size + 1) // 2 + 1, dtype=np.uint64)
        states *= _INCREMENT
        states += key
        draws = _mix(states).view(np.uint32)[: x.size]
        return (draws >= round(self.rate * 2**32)).reshape(x.shape)


def _mix(state: Array) -> Array:
    """Scramble `state` in place."""
    for shift, multiplier in _ROUNDS:
        state ^= state >> shift
        state *= multiplier
    state ^= state >> 31
    return state


def dropout(x: ArrayLike, rate: float, seed: Any) -> Value:
    """Zero each element with probability `rate`, and divide the others by 1 - rate.

    The same `seed` gives the same mask. It is an int, an integer array or node, or a tuple of
    these, such as (seed, step).
    """
    value = as_value("dropout", "x", x)
    if not 0 <= (share := arguments.real("dropout", "rate", rate)) <= 1:
        raise ValueError(f"dropout: rate is the share of elements to drop, from 0 to 1, but is {rate}")
    seeds = [on_device_of(_as_seed(part), value) for part in (seed if isinstance(seed, Sequence) else (seed,))]
    kept = DropoutMask(share)(value, *seeds)
    scaled = elementwise("multiply", widened(value), 1 / (1 - share) if share < 1 else 1.0)
    return where(kept, narrowed(scaled, value), 0)


def _as_seed(seed: Any) -> Value:
    if isinstance(seed, Integral):
        return np.asarray(arguments.integer("dropout", "seed", seed, -(2**63), 2**64 - 1) % 2**64, np.uint64)
    if not hasattr(seed, "dtype"):
        raise TypeError(f"dropout: seed must hold integers, but is {quoted(seed)}; draw one with rng.integers(2**63)")
    return as_value("dropout", "seed", seed)
