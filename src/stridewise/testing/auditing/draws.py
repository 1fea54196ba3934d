"""The choices that make up one call. Each has a name and a rank, and rank 0 is the simplest.

A call is drawn at random or replayed from its ranks, so that lowering ranks shrinks it.
"""

import math
import random
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Option = TypeVar("Option")

# The ranks to which some choices are confined, by their names without the axis.
Leaning: TypeAlias = Mapping[str, Sequence[int]]

# Kinds of values, simplest first. All but TIED and NOT_FINITE hold no two equal numbers.
TIED = ("ties", "constant", "repeated")
NANS = ("one NaN", "several NaNs")
NOT_FINITE = (*NANS, "-inf", "inf")
DISTINCT = ("counting", "shuffled", "fractions", "negative", "tiny", "large")
FOR_SUMS = (*DISTINCT, *TIED, *NANS)
FOR_FINITE_MAXIMA = (*DISTINCT, "hugely negative", *TIED)
FOR_MAXIMA = (*FOR_FINITE_MAXIMA, *NOT_FINITE)
ORDER_ONE = ("ties", "fractions", "negative", "repeated", *NANS)

WEIGHT_OF_KIND = {"fractions": 5, "negative": 3, "ties": 3, "several NaNs": 3, "one NaN": 2}

# Beyond several vectors of any width, so that sizes up to here leave every tail.
SEVERAL_VECTORS = 40


class Unfit(Exception):
    """The choices give a call that is too large, or whose result the framework leaves open."""


class Draw:
    """`budget` limits the elements of an array, and `reach` is the chance that a size is not a small one."""

    def __init__(
        self,
        seed: int,
        dtypes: Sequence[str],
        budget: int,
        reach: float,
        replay: Mapping[str, int] | None = None,
        leaning: Leaning | None = None,
    ) -> None:
        self.seed, self.budget, self.choices = seed, budget, dict[str, int]()
        self._reach, self._replay, self._random = reach, replay, random.Random(seed)
        self._leaning = leaning or {}
        # Fast paths are written for windows that are the same on every axis.
        self._square = self._random.random() < 0.4
        self.dtype = np.dtype(self.pick("dtype", dtypes))
        self.kind = "counting"

    def pick(self, name: str, options: Sequence[Option], weights: Sequence[float] | None = None) -> Option:
        ranks = range(len(options))
        return options[self._choose(name, len(options), lambda: self._random.choices(ranks, weights)[0])]

    def chance(self, name: str, probability: float = 0.5) -> bool:
        return self.pick(name, (False, True), (1 - probability, probability))

    def count(self, name: str, small: int, large: int = 0, least: int = 1) -> int:
        """A number from `least` to `small`, or now and then up to `large`."""
        return least + self._choose(name, max(small, large) - least + 1, lambda: self._sample(least, small, large))

    def per_axis(self, name: str, small: Sequence[int], large: int = 0, least: int = 1) -> tuple[int, ...]:
        counts = []
        for axis, limit in enumerate(small):
            if axis and self._square and self._replay is None and not large > SEVERAL_VECTORS:
                self.choices[f"{name} {axis}"] = min(self.choices[f"{name} 0"], max(limit, large) - least)
            counts.append(self.count(f"{name} {axis}", limit, large, least))
        return tuple(counts)

    def require(self, condition: object) -> None:
        if not condition:
            raise Unfit

    def afford(self, *factors: float) -> None:
        self.require(math.prod(factors) <= self.budget)

    def input(self, shape: Sequence[int], kinds: Sequence[str]) -> Array:
        """The call's main array. Its kind of values also guides the other arrays."""
        self.kind = self.pick("values", kinds, [WEIGHT_OF_KIND.get(kind, 1) for kind in kinds])
        return self._filled("input", shape, self.kind)

    def operand(self, name: str, shape: Sequence[int]) -> Array:
        """Weights, a bias or the like: finite, and as plain as the input."""
        plain = self.kind if self.kind in ("counting", "shuffled") else "ties" if self.kind in TIED else "fractions"
        return self._filled(name, shape, plain)

    def cotangent(self, shape: Sequence[int]) -> Array:
        first = "counting" if self.kind in ("counting", "shuffled") else "fractions"
        kind = self.pick("cotangent", (first, "fractions", "repeated", "constant"), (3, 3, 1, 1))
        return self._filled("dy", shape, kind)

    def generator(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())])

    def _filled(self, name: str, shape: Sequence[int], kind: str) -> Array:
        self.afford(*shape)
        values = _values(kind, math.prod(shape), self.generator(name), self.dtype).reshape(shape)
        if kind == "repeated" and values.ndim:
            axis = self.pick(f"axis on which {name} repeats", range(values.ndim))
            values = np.broadcast_to(values.take([0], axis), values.shape)
        return values.astype(self.dtype, order="C")

    def _choose(self, name: str, options: int, sample: Callable[[], int]) -> int:
        if name not in self.choices:
            if self._replay is not None:
                rank = self._replay.get(name, 0)
            else:
                favoured = self._leaning.get(name.rstrip(" 0123456789"))
                rank = self._random.choice(favoured) if favoured else sample()
            self.choices[name] = min(rank, options - 1)
        return self.choices[name]

    def _sample(self, least: int, small: int, large: int) -> int:
        chance = self._random.random
        if large <= small or chance() >= self._reach:
            return self._random.randint(0, small - least)
        if large <= SEVERAL_VECTORS or chance() < 0.6:
            return self._random.randint(small, min(large, SEVERAL_VECTORS)) - least
        exponent = self._random.uniform(4, math.log2(large))
        return int(2 ** (int(exponent) if chance() < 0.2 else exponent)) - least


def _values(kind: str, count: int, generator: np.random.Generator, dtype: np.dtype[Any]) -> Array:
    if kind == "counting":
        return np.arange(1, count + 1)
    if kind == "shuffled":
        return generator.permutation(count) + 1
    if kind == "ties":
        return generator.integers(-2, 3, count)
    if kind == "constant":
        return np.ones(count)
    # One number from each of `count` equal parts of (0, 1), so that even in float32 none tie by accident.
    unit = (generator.permutation(count) + generator.uniform(0.25, 0.75, count)) / count
    if kind in ("positive", "negative", "hugely negative"):
        return unit * {"positive": 4, "negative": -4, "hugely negative": -float(np.finfo(dtype).max) / 4}[kind]
    values = (unit * 4 - 2) * {"tiny": 1e-6, "large": 1e6}.get(kind, 1)
    if kind in NOT_FINITE:
        share = {"one NaN": 0, "several NaNs": generator.choice([0.02, 0.2]), "-inf": 0.8, "inf": 0.2}[kind]
        chosen = generator.random(count) < share
        chosen[generator.integers(count)] = True
        values[chosen] = np.nan if kind in NANS else float(kind)
    return values
