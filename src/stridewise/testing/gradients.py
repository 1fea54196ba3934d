"""Checking a function's gradients against finite differences."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stridewise.core import arguments
from stridewise.core.dtypes import FLOAT64, is_complex, is_differentiable, native_order
from stridewise.core.node import Value
from stridewise.core.op import Op
from stridewise.core.values import as_numeric
from stridewise.ops.array.complex_parts import Complex, parts
from stridewise.ops.backprop import calls_between
from stridewise.testing.differences import Differences, Floats, random_weights
from stridewise.testing.ledger import credit
from stridewise.transforms.gradients import vjp
from stridewise.transforms.tape import Tape
from stridewise.transforms.trees import flatten

_NAME = "check_gradients"

# Each kink costs several calls. Past this many in one argument, the rest is judged at a nearby point only.
_MOST_KINKS = 32

# Float arrays in, float arrays out.
Function = Callable[..., list[Value]]


class GradientReport(NamedTuple):
    """How many elements were confirmed, and how many kinks were met, over all orders."""

    checked: int
    kinks: int


class Argument(NamedTuple):
    name: str
    value: Floats
    elements: NDArray[np.intp]  # The flat positions to check.


def check_gradients(
    f: Callable[..., Any],
    *arrays: Any,
    order: int = 1,
    masks: Sequence[Any] | None = None,
    samples: int | None = None,
    seed: int = 0,
    eps: float = 1e-5,
    rtol: float = 1e-5,
    atol: float = 1e-7,
) -> GradientReport:
    """Compare the gradients of `f` at `arrays` with finite differences; raise AssertionError if one is wrong.

    Floats and the parts of complex numbers are checked in float64; integer arguments are held fixed. Arguments and
    results may be nested in dicts, lists and tuples. `order=2` also checks the gradient's own gradient.
    `masks` has an entry per argument: None for all of it, or bools that broadcast to it and are true
    where to check. `samples` checks at most so many random elements of each array.

    At a kink, such as a tie or ReLU at zero, any finite gradient passes, and the check is run
    again at a nearby point, where a wrong rule cannot hide.
    """
    order = arguments.integer(_NAME, "order", order)
    check = Check(np.random.default_rng(seed), samples, eps, rtol, atol)
    if masks is not None and len(masks) != len(arrays):
        raise ValueError(f"{_NAME}: masks has {len(masks)} entries, but needs one per argument, so {len(arrays)}")
    leaves, structure = flatten(arrays)
    values = [as_numeric(_NAME, "an argument", leaf) for leaf in leaves]
    names = [path for i, tree in enumerate(structure.children) for path in tree.paths(f"argument {i}")]
    chosen = structure.leaves_of(masks, _NAME, "masks")
    varied = [i for i, value in enumerate(values) if is_differentiable(value.dtype)]

    def function(*floats: Value) -> list[Value]:
        each = iter(floats)
        given = {i: Complex()(next(each), next(each)) if is_complex(values[i].dtype) else next(each) for i in varied}
        results = flatten(f(*structure.build(given.get(i, leaf) for i, leaf in enumerate(leaves))))[0]
        results = [as_numeric(_NAME, "the function's result", result) for result in results]
        return [part for result in results if is_differentiable(result.dtype) for part in parts(result)]

    return check.all_orders(
        function, [part for i in varied for part in check.parts(names[i], values[i], chosen[i])], order
    )


@dataclass
class Check:
    """The settings of one gradient check, and its source of randomness."""

    rng: np.random.Generator
    samples: int | None = None
    eps: float = 1e-5
    rtol: float = 1e-5
    atol: float = 1e-7

    def __post_init__(self) -> None:
        if self.samples is not None:
            arguments.integer(_NAME, "samples", self.samples)
        eps, rtol, atol = (arguments.real(_NAME, name, getattr(self, name)) for name in ("eps", "rtol", "atol"))
        if not (eps > 0 and rtol >= 0 and atol >= 0):
            raise ValueError(f"{_NAME}: eps must be above 0, and rtol and atol not below it: got {eps}, {rtol}, {atol}")

    def parts(self, name: str, value: Any, mask: Any = None) -> list[Argument]:
        """One argument, or for complex numbers one for each part."""
        if not is_complex(value.dtype):
            return [self.argument(name, value, mask)]
        sides = {"real": value.real, "imaginary": value.imag}
        return [self.argument(f"the {side} part of {name}", part, mask) for side, part in sides.items()]

    def argument(self, name: str, value: Any, mask: Any = None) -> Argument:
        value = value if native_order(value.dtype) == FLOAT64 else value.astype(FLOAT64)
        try:
            chosen = np.broadcast_to(np.asarray(True if mask is None else mask, bool), value.shape)
        except ValueError:
            raise ValueError(f"{_NAME}: {name} has shape {value.shape}, but its mask {np.shape(mask)}") from None
        elements = np.flatnonzero(chosen & np.isfinite(value))
        if self.samples is not None and self.samples < len(elements):
            elements = np.sort(self.rng.choice(elements, self.samples, replace=False))
        return Argument(name, value, elements)

    @np.errstate(all="ignore")
    def all_orders(self, function: Function, inputs: list[Argument], order: int) -> GradientReport:
        reports, ops = [], []
        for level in range(1, order + 1):
            gradients = functools.partial(_gradients, function, len(inputs))
            cotangents = self.cotangents(function, inputs)
            what = "gradient" if level == 1 else f"gradient of order {level}"
            reports.append(self.one_order(function, gradients, inputs, cotangents, what))
            ops += _differentiated_ops(function, inputs)
            function = gradients
            inputs = inputs + [self.argument(f"cotangent {i}", dy, dy != 0) for i, dy in enumerate(cotangents)]
        credit(gradient=ops)
        return GradientReport(*map(sum, zip(*reports, strict=True)))

    def cotangents(self, function: Function, inputs: list[Argument]) -> list[Floats]:
        """Random and not contiguous, and zero where a result is not finite, as a window of padding's maximum is."""
        if not any(len(argument.elements) for argument in inputs):
            raise ValueError(f"{_NAME}: there is nothing to check: no argument has a finite, unmasked float")
        results = function(*_values(inputs))
        if narrow := [result.dtype for result in results if native_order(result.dtype) != FLOAT64]:
            raise ValueError(f"{_NAME}: the function returns {narrow[0]} for float64, too coarse for differences")
        if not any(np.isfinite(result).any() for result in results):
            raise ValueError(f"{_NAME}: there is nothing to check: the function returns no finite float")
        cotangents = []
        for result in results:
            dy = random_weights(self.rng, 2 * result.size)[::-2].reshape(result.shape[::-1]).T
            np.copyto(dy, 0, where=~np.isfinite(result))
            cotangents.append(dy)
        return cotangents

    @np.errstate(all="ignore")
    def one_order(
        self, function: Function, gradients: Function, inputs: list[Argument], cotangents: list[Floats], what: str
    ) -> GradientReport:
        """Judge `gradients`, which takes the function's arguments and then the cotangents of its results."""
        report = self._compare(function, gradients, inputs, cotangents, what)
        if not report.kinks:
            return report
        nudged = self._nudged(function, inputs)
        nearby = self._compare(function, gradients, nudged, cotangents, f"{what}, just off a kink,")
        if not nearby.checked or nearby.kinks >= _MOST_KINKS:
            raise AssertionError(
                f"the {what} cannot be judged: the function is not smooth at this point nor near it; "
                "does it round, draw random numbers, or compute in less than float64?"
            )
        return GradientReport(max(report.checked, nearby.checked), report.kinks)

    def _compare(
        self, function: Function, gradients: Function, inputs: list[Argument], cotangents: list[Floats], what: str
    ) -> GradientReport:
        values = _values(inputs)
        analytic = gradients(*values, *cotangents)
        y, dy = _joined(function(*values)), _joined(cotangents)
        checked = kinks = 0
        for position, ((name, value, elements), gradient) in enumerate(zip(inputs, analytic, strict=True)):
            varied = functools.partial(_with_argument, function, values, position)
            differences = Differences(varied, np.array(value, FLOAT64), y, dy, self.eps, self.rtol, self.atol)
            limit = kinks + _MOST_KINKS
            for verdict, group, numeric in differences.judge(gradient, elements, self.rng):
                if verdict == "wrong":
                    index = tuple(map(int, np.unravel_index(group[0], value.shape)))
                    raise AssertionError(
                        f"wrong {what} for {name} at element {index}, which holds {value[index]:.9g}: "
                        f"the pullback gives {gradient[index]:.9g}, but finite differences give {numeric:.9g}"
                    )
                checked += len(group) * (verdict == "right")
                kinks += verdict == "kink"
                if kinks == limit:
                    break
        return GradientReport(checked, kinks)

    def _nudged(self, function: Function, inputs: list[Argument]) -> list[Argument]:
        """A nearby point without ties, moved to one side only if that keeps it inside the function's domain."""
        finite = np.isfinite(_joined(function(*_values(inputs))))
        for shape_of_move in (np.positive, np.abs, lambda move: -np.abs(move)):
            nudged = []
            for name, value, elements in inputs:
                moved = value.astype(FLOAT64, order="K")
                moved.flat[elements] += 100 * self.eps * shape_of_move(random_weights(self.rng, len(elements)))
                nudged.append(Argument(name, moved, elements))
            if np.isfinite(_joined(function(*_values(nudged))))[finite].all():
                break
        return nudged


def _values(inputs: list[Argument]) -> list[Floats]:
    return [argument.value for argument in inputs]


def _gradients(function: Function, count: int, *values: Value) -> list[Value]:
    """The gradients for the first `count` values, which the function takes; the rest are its cotangents."""
    return list(vjp(function, *values[:count])[1](list(values[count:])))


def _differentiated_ops(function: Function, inputs: list[Argument]) -> list[Op]:
    with Tape() as tape:
        values: list[Value] = [tape.watch(value) if len(elements) else value for _, value, elements in inputs]
        results = function(*values)
    return [call.op for call in calls_between(filter(tape.owns, results), filter(tape.owns, values)) if call.op]


def _with_argument(function: Function, values: list[Floats], position: int, value: Floats) -> Floats:
    return _joined(function(*values[:position], value, *values[position + 1 :]))


def _joined(arrays: Sequence[Floats]) -> Floats:
    return np.concatenate([np.ravel(array) for array in arrays], dtype=FLOAT64)
