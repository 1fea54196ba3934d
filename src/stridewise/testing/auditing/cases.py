"""A drawn call made ready to run: its arrays' layouts, its cotangent, and the right answers."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np

from stridewise.core.settings import config
from stridewise.testing.auditing.calls import Target
from stridewise.testing.auditing.calls.parts import Call
from stridewise.testing.auditing.draws import Array, Draw
from stridewise.testing.strides import layouts
from stridewise.transforms.gradients import vjp

Stage: TypeAlias = Literal["forward", "gradient"]

CONTIGUOUS = "C order"

# Laying out a large array in every way would take longer than the audit, so it gets the first few only.
LARGE_ARRAY = 20_000


class Case:
    """Arrays are known by name: their argument's, "dy" for the cotangent, and "out0" and so on for outputs."""

    def __init__(self, target: Target, draw: Draw, with_gradients: bool) -> None:
        self.target, self.draw = target, draw
        parameters = _parameters(target.reference)
        call = target.recipe(draw)
        # Leaving a default out tests the default, and keeps the reproducer short.
        stated = {name: value for name, value in call.kwargs.items() if value != parameters[name].default}
        self.call: Call = replace(call, kwargs=stated)
        self.inputs = _named_arrays(list(parameters), call.args)
        self.arrays = dict(self.inputs)
        self.outputs: list[str] = []
        self.results = self.reference("forward")
        self.stages: list[Stage] = ["forward"]
        if with_gradients and call.gradients:
            self.stages.append("gradient")
            self.arrays["dy"] = draw.cotangent(self.results[0].shape)
        for position, result in enumerate(self.results if call.supplies_outputs else ()):
            self.outputs.append(f"out{position}")
            self.arrays[f"out{position}"] = np.full(result.shape, 77, self.dtype_of(result))
        self.layouts = {name: self._choose_layout(name, array) for name, array in self.arrays.items()}
        self.called_before = draw.chance("an earlier call", 0.1)

    @property
    def floats(self) -> list[str]:
        """The inputs that have a gradient."""
        return [name for name, array in self.inputs.items() if array.dtype.kind == "f"]

    def dtype_of(self, result: Array) -> np.dtype[Any]:
        """The type that the audited function must give for one of the reference's results."""
        return self.draw.dtype if result.dtype.kind == "f" else result.dtype

    def laid_out(self) -> dict[str, Array]:
        """Fresh copies of the arrays, each in its layout."""
        return {
            name: next(view for view, description in layouts(array) if description == self.layouts[name])
            for name, array in self.arrays.items()
        }

    def arguments(self, stage: Stage, arrays: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The args and kwargs for the function, or for its vjp after the cotangent, with these arrays in place."""
        given = (arrays[name] for name in self.inputs)

        def placed(argument: Any) -> Any:
            if isinstance(argument, list):
                return [placed(item) for item in argument]
            return next(given) if isinstance(argument, np.ndarray) else argument

        kwargs = dict(self.call.kwargs)
        if stage == "gradient":
            kwargs.pop("return_indices", None)
        elif self.outputs and self.outputs[0] in arrays:
            kwargs["outputs"] = [arrays[name] for name in self.outputs]
        return [placed(argument) for argument in self.call.args], kwargs

    def reference(
        self, stage: Stage, function: Callable[..., Any] | None = None, absolute: bool = False
    ) -> list[Array]:
        """The dialect's answers, in float64 where that is allowed; or those of a rival `function`."""
        function = function or self.target.reference
        names = [*self.inputs, "dy"] if stage == "gradient" else list(self.inputs)
        arrays = {name: self._precise(self.arrays[name], absolute) for name in names}

        def results(*operands: Any) -> Sequence[Any]:
            args, kwargs = self.arguments(stage, arrays | dict(zip(self.floats, operands, strict=True)))
            returned = function(*args, **kwargs)
            return returned if isinstance(returned, tuple | list) else [returned]

        operands = [arrays[name] for name in self.floats]
        with config(exact=True):
            if stage == "forward":
                return [np.asarray(result) for result in results(*operands)]
            return list(vjp(lambda *traced: results(*traced)[0], *operands)[1](arrays["dy"]))

    def _precise(self, array: Array, absolute: bool) -> Array:
        if array.dtype.kind != "f":
            return array
        wide = array if self.call.selects else array.astype(np.float64, copy=False)
        return np.abs(wide) if absolute else wide

    def _choose_layout(self, name: str, array: Array) -> str:
        if name in self.call.contiguous:
            return CONTIGUOUS
        options = _descriptions(array.ndim, array.dtype)[: 2 if array.size > LARGE_ARRAY else None]
        if name in self.outputs:
            options = [option for option in options if option != "read-only"]
        elif array.size <= LARGE_ARRAY and (repeating := _repeating_axes(array)):
            options = [*options, *[f"zero stride on axis {axis}" for axis in repeating] * (len(options) // 2)]
        # Libraries have code of their own for dense orders, and most of all for channels last.
        weights = [len(options), *(12 if how.endswith(", 1)") else 3 if "order" in how else 1 for how in options[1:])]
        chosen = self.draw.pick(f"layout of {name}", options, weights)
        return CONTIGUOUS if chosen in _seemingly_contiguous(tuple(min(n, 2) for n in array.shape)) else chosen


@functools.cache
def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


@functools.cache
def _descriptions(ndim: int, dtype: np.dtype[Any]) -> list[str]:
    # No axis of this pattern repeats, even in bools.
    return [description for _, description in layouts((np.indices((2,) * ndim).sum(0) % 2).astype(dtype))]


def _named_arrays(names: Sequence[str], args: Sequence[Any]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for name, argument in zip(names, args, strict=False):
        if isinstance(argument, list):
            arrays |= {f"input{position}": array for position, array in enumerate(argument)}
        elif isinstance(argument, np.ndarray):
            arrays[name] = argument
    return arrays


def _repeating_axes(array: Array) -> list[int]:
    return [axis for axis, size in enumerate(array.shape) if size > 1 and (array == array.take([0], axis)).all()]


@functools.cache
def _seemingly_contiguous(shape: tuple[int, ...]) -> set[str]:
    """Layouts whose odd strides are all on axes of size 1. NumPy calls them contiguous, so no wrapper copies them."""
    plain = np.zeros(shape)
    return {how for view, how in layouts(plain) if view.flags.c_contiguous and view.strides != plain.strides}
