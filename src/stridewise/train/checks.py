"""Checks of the numbers that configure training."""

import math
from typing import Any

from stridewise.core import arguments


def bounded(op: str, name: str, value: Any, *, below: float = math.inf, at_most: float = math.inf) -> float:
    """A real number that is not negative."""
    number = arguments.real(op, name, value)
    if not (0 <= number < below and number <= at_most):
        limit = f"below {below}" if below < math.inf else f"at most {at_most}" if at_most < math.inf else "finite"
        raise ValueError(f"{op}: {name} must be at least 0 and {limit}, but is {value}")
    return number


def seed_number(op: str, seed: Any) -> int:
    return arguments.integer(op, "seed", seed, least=0, most=2**128)
