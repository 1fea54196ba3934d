"""The order of an audit's calls: from small to large, since a slow function runs out of time."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stridewise.testing.auditing.draws import Draw, Leaning

# Kernel, stride and padding.
COMMON_WINDOWS = (
    *[(3, 1, 1), (3, 2, 1), (2, 2, 0)] * 3,
    (3, 1, 0),
    (3, 2, 0),
    (1, 1, 0),
    (4, 2, 1),
    (5, 1, 2),
    (7, 2, 3),
)

# Not every function has a call of the wanted kind within the budget.
MOST_LEANING_TRIES = 40


def _anything(chance: random.Random) -> Leaning:
    return {}


def _network_layer(chance: random.Random) -> Leaning:
    """What fast paths are written for, and what independent choices seldom add up to."""
    kernel, stride, padding = chance.choice(COMMON_WINDOWS)
    depths = [chance.choice([8, 16, 16, 32, 64]) + chance.choice([0, 0, 1, 3]) for _ in range(2)]
    window = {"kernel": [kernel - 1], "stride": [stride - 1], "padding": [padding], "dilated": [0]}
    stated = dict.fromkeys(("strided", "own stride", "any padding"), (1,))
    sizes = range(chance.choice([2, 8, 16]), chance.choice([17, 40, 70]))
    return {**window, **stated, "channels": [depths[0] - 1], "filters": [depths[1] - 1], "batch": [0, 1], "size": sizes}


def _large_image(chance: random.Random) -> Leaning:
    side = chance.choice([32, 64, 128, 256, 256, 2048])
    few = dict.fromkeys(("batch", "channels", "filters", "groups", "multiplier"), (0, 0, 1))
    return {**few, "size": range(side, side * 5 // 4)}


class Phase(NamedTuple):
    end: float  # As a share of the calls.
    budget: int
    reach: float
    leaning: Callable[[random.Random], Leaning] = _anything


PHASES = (
    Phase(0.07, 500, 0.0),
    Phase(0.55, 4_000, 0.2),
    Phase(0.72, 20_000, 0.3),
    Phase(0.92, 100_000, 0.0, _network_layer),
    Phase(0.97, 150_000, 0.6),
    Phase(0.99, 300_000, 0.1, _large_image),
    Phase(1.0, 1_000_000, 0.9),
)


def draws(progress: float, dtypes: Sequence[str], chance: random.Random) -> Iterator[Draw]:
    """Endless candidates for the call that comes after this share of the calls."""
    phase = next(phase for phase in PHASES if progress < phase.end)
    for tries in itertools.count():
        leaning = phase.leaning(chance) if tries < MOST_LEANING_TRIES else {}
        yield Draw(chance.getrandbits(32), dtypes, phase.budget, phase.reach, leaning=leaning)
