"""Learning-rate schedules. A schedule is any function from the number of steps taken so far to a rate."""

import math
from collections.abc import Callable
from typing import TypeAlias

from stridewise.core import arguments
from stridewise.train.checks import bounded

Schedule: TypeAlias = Callable[[int], float]


def exponential_decay(lr: float, factor: float) -> Schedule:
    """A schedule that starts at `lr`, and is multiplied by `factor` after each step."""
    start, ratio = bounded("exponential_decay", "lr", lr), bounded("exponential_decay", "factor", factor)
    return lambda step: start * ratio**step


def step_decay(lr: float, every: int, factor: float = 0.1) -> Schedule:
    """A schedule that starts at `lr`, and is multiplied by `factor` once in `every` steps."""
    start, ratio = bounded("step_decay", "lr", lr), bounded("step_decay", "factor", factor)
    period = arguments.integer("step_decay", "every", every)
    return lambda step: start * ratio ** (step // period)


def polynomial_decay(lr: float, steps: int, final: float = 0.0, power: float = 1.0) -> Schedule:
    """A schedule that goes from `lr` to `final` in `steps` steps, and stays there. A `power` of 1 is linear."""
    exponent = bounded("polynomial_decay", "power", power)
    return _decay("polynomial_decay", lr, steps, final, lambda done: (1 - done) ** exponent)


def cosine_decay(lr: float, steps: int, final: float = 0.0) -> Schedule:
    """A schedule that goes from `lr` to `final` along half a cosine in `steps` steps, and stays there."""
    return _decay("cosine_decay", lr, steps, final, lambda done: (1 + math.cos(math.pi * done)) / 2)


def warmup(lr: float | Schedule, steps: int) -> Schedule:
    """A schedule that rises linearly to `lr` in `steps` steps. If `lr` is a schedule, it starts after that."""
    then, length = as_schedule("warmup", lr), arguments.integer("warmup", "steps", steps, least=0)
    return lambda step: then(0) * (step + 1) / length if step < length else then(step - length)


def as_schedule(op: str, lr: float | Schedule) -> Schedule:
    if callable(lr):
        return lr
    rate = bounded(op, "lr", lr)
    return lambda step: rate


def _decay(op: str, lr: float, steps: int, final: float, share_left: Callable[[float], float]) -> Schedule:
    start, end, length = bounded(op, "lr", lr), bounded(op, "final", final), arguments.integer(op, "steps", steps)
    return lambda step: end + (start - end) * share_left(min(step / length, 1))
