"""Random arrays that are pure functions of a seed."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from types import ModuleType
from typing import Any

import numpy as np

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import Dim, Shape, known
from stridewise.core.dtypes import FLOAT64, DType, accumulator, is_float, parse_dtype
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.core.values import as_value, on_device_of
from stridewise.ops.array.casts import cast
from stridewise.ops.general import GeneralOp, can_broadcast, is_negative, is_weak, lifted, parse_shape
from stridewise.ops.math.elementwise import elementwise

UINT64: DType = np.dtype(np.uint64)

# The constants of the SplitMix64 generator, whose n-th output needs none of the earlier ones.
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))


@register("random_bits")
class RandomBits(GeneralOp):
    """(*seeds) -> uint64 of `shape`. Element i, in row-major order, depends only on i and the seeds' integers."""

    shape: Shape

    def infer(self, *seeds: Spec) -> Spec:
        if not seeds or any(map(is_negative, self.shape)):
            raise ValueError(f"{self.name}: needs a seed and sizes of at least 0, but the shape is {self.shape}")
        check_seeds(self.name, seeds)
        return Spec(self.shape, UINT64)

    def compute(self, xp: ModuleType, *seeds: Array) -> Array:
        shape = known(self.shape)
        return random_words(xp.arange(math.prod(shape), dtype=UINT64), seeds).reshape(shape)


def random_words(places: Value, seeds: Iterable[Value]) -> Value:
    """The generator's outputs at a vector of `places`, which is overwritten."""
    key: Value = np.uint64(0)
    for seed in seeds:
        for word in seed.astype(UINT64).reshape(-1, 1):
            key = _mix((word ^ key) + _INCREMENT)
    places += 1
    places *= _INCREMENT
    places += key
    return _mix(places)


def _mix(state: Value) -> Value:
    """Scramble `state` in place."""
    for shift, multiplier in _ROUNDS:
        state ^= state >> shift
        state *= multiplier
    state ^= state >> 31
    return state


def check_seeds(op: str, seeds: Sequence[Value]) -> None:
    if any(seed.dtype.kind not in "iu" for seed in seeds):
        raise TypeError(f"{op}: seed must hold integers, but has dtype {[str(seed.dtype) for seed in seeds]}")


def parse_seeds(op: str, seed: Any, like: Value) -> list[Value]:
    """The parts of an int, an integer array or node, or a tuple of these, on the device of `like`."""

    def part(value: Any) -> Value:
        if isinstance(value, Integral):
            return np.asarray(arguments.integer(op, "seed", value, -(2**63), 2**64 - 1) % 2**64, UINT64)
        if not hasattr(value, "dtype"):
            raise TypeError(f"{op}: seed must hold integers, but is {quoted(value)}; draw one with rng.integers(2**63)")
        return as_value(op, "seed", value)

    seeds = [on_device_of(part(value), like) for value in (seed if isinstance(seed, Sequence) else (seed,))]
    check_seeds(op, seeds)
    return seeds


def random_uniform(
    shape: Any, seed: Any, low: Any = 0.0, high: Any = 1.0, *, dtype: Any = "float32", like: Value = None
) -> Value:
    """Draw uniformly distributed numbers from `low` to `high`. The same `seed` gives the same numbers.

    `seed` takes the same forms as in `dropout`. Pass an array or a node as `like` to put the result on its device
    or in its graph.
    """
    bits, kind, (start, end) = _drawn("random_uniform", shape, seed, dtype, like, low=low, high=high)
    wide, digits = accumulator(kind), 53 if kind == FLOAT64 else 24
    share = cast(bits >> (64 - digits), wide) * 2.0**-digits
    return cast(elementwise("add", start, elementwise("multiply", end - start, share)), kind)


def random_normal(
    shape: Any, seed: Any, mean: Any = 0.0, std: Any = 1.0, *, dtype: Any = "float32", like: Value = None
) -> Value:
    """Normally distributed numbers. `seed` and `like` are as for `random_uniform`."""
    bits, kind, (center, spread) = _drawn("random_normal", shape, seed, dtype, like, mean=mean, std=std)
    if is_weak(spread) and not spread >= 0:
        raise ValueError(f"random_normal: std must be at least 0, but is {spread}")
    # Box and Muller's method, on the halves of a word.
    first, second = ((cast(half, accumulator(kind)) + 0.5) * 2.0**-32 for half in (bits >> 32, bits & (2**32 - 1)))
    normal = np.sqrt(-2 * np.log(first)) * np.cos(2 * math.pi * second)
    return cast(elementwise("add", center, elementwise("multiply", spread, normal)), kind)


def _drawn(op: str, shape: Any, seed: Any, dtype: Any, like: Value, **given: Any) -> tuple[Value, DType, list[Value]]:
    """The random bits, the result's type, and the distribution's parameters."""
    sizes, kind = parse_shape(op, "shape", shape), parse_dtype(op, dtype)
    if not is_float(kind):
        raise TypeError(f"{op}: dtype must be a float type, but is {kind}")
    if any(map(is_negative, sizes)):
        raise ValueError(f"{op}: the sizes must be at least 0, but shape is {sizes}")
    parameters = [value if type(value) in (int, float) else as_value(op, name, value) for name, value in given.items()]
    for name, value in zip(given, parameters, strict=True):
        if not is_weak(value) and not can_broadcast(value.shape, sizes):
            raise ValueError(f"{op}: {name} has shape {value.shape}, which cannot be broadcast to {sizes}")
    like = next((value for value in (like, *parameters) if hasattr(value, "dtype")), np.zeros(()))
    seeds = parse_seeds(op, seed, like) or parse_seeds(op, 0, like)
    if Dim in map(type, sizes):
        seeds[0] = lifted(seeds[0], like)
        if not any(isinstance(part, Node) for part in seeds):
            raise TypeError(f"{op}: shape {sizes} has an unknown size, so pass a node that has it as like=")
    return RandomBits(sizes)(*seeds), kind, parameters
