"""Dropout whose mask is a pure function of a seed."""

from types import ModuleType
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.facts import between
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.core.values import as_value
from stridewise.ops.array.casts import narrowed, widened
from stridewise.ops.array.random import UINT64, check_seeds, parse_seeds, random_words
from stridewise.ops.general import BOOL, GeneralOp
from stridewise.ops.math.elementwise import elementwise, where


@register("dropout_mask")
class DropoutMask(GeneralOp):
    """(x, *seeds) -> bools in the shape of x, each false with probability `rate`. The values of x are not read.

    Element i, in row-major order, depends only on i and on the seeds' integers, in their order.
    """

    rate: Annotated[float, between(0, 1)]

    reads_shape_only = True

    def infer(self, x: Spec, *seeds: Spec) -> Spec:
        check_seeds("dropout", seeds)
        return Spec(x.shape, BOOL)

    def compute(self, xp: ModuleType, x: Array, *seeds: Array) -> Array:
        # Each word gives two draws.
        draws = random_words(xp.arange((x.size + 1) // 2, dtype=UINT64), seeds).view(np.uint32)[: x.size]
        return (draws >= round(self.rate * 2**32)).reshape(x.shape)


def dropout(x: ArrayLike, rate: float, seed: Any) -> Value:
    """Zero each element with probability `rate`, and divide the others by 1 - rate.

    The same `seed` gives the same mask. It is an int, an integer array or node, or a tuple of
    these, such as (seed, step).
    """
    value = as_value("dropout", "x", x)
    if not 0 <= (share := arguments.real("dropout", "rate", rate)) <= 1:
        raise ValueError(f"dropout: rate is the share of elements to drop, from 0 to 1, but is {rate}")
    kept = DropoutMask(share)(value, *parse_seeds("dropout", seed, value))
    scaled = elementwise("multiply", widened(value), 1 / (1 - share) if share < 1 else 1.0)
    return where(kept, narrowed(scaled, value), 0)
