"""A recurrent layer as one op, whatever its cell."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from stridewise.core.dims import Shape, Size, known, shapes_differ
from stridewise.core.dtypes import FLOAT32, FLOAT64, INT64
from stridewise.core.facts import AxisMap, Valid
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.ops.array.creation import positions, zeros_like
from stridewise.ops.array.gather import first_outside
from stridewise.ops.array.reshape import swapaxes
from stridewise.ops.array.slicing import concatenate, stack
from stridewise.ops.general import check_same_dtype
from stridewise.ops.math.elementwise import where
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.nn.cells import USUAL_FUNCTIONS, Activation, Cell
from stridewise.ops.nn.pullback import Expandable, Pullback, scattered

# Whether each direction runs from the last step to the first.
REVERSALS = {"forward": (False,), "reverse": (True,), "both": (False, True)}


def _fits_cell(activations: tuple[tuple[Activation, ...], ...], op: Any) -> bool:
    return list(map(len, activations)) == [len(USUAL_FUNCTIONS[op.cell.kind])] * len(REVERSALS[op.direction])


@register("recurrence")
class Recurrence(Expandable):
    """(x, w, r, vectors, *state, [lengths]) -> (y, *last state)

    With D directions, G gates and H units: x is (batch, steps, features), w (D, G * H, features), r (D, G * H, H), each
    state (D, batch, H) and y (batch, steps, D * H). A direction's `vectors` are its gates' biases, then the cell's
    extras. All are float32 or all float64, but for the int64 lengths.
    """

    cell: Cell
    activations: Annotated[tuple[tuple[Activation, ...], ...], Valid("suit the cell and the directions", _fits_cell)]
    direction: Literal["forward", "reverse", "both"] = "forward"
    time_major: bool = False
    saves: bool = False

    @property
    def label(self) -> str:
        return self.cell.kind

    @property
    def float_inputs(self) -> int:
        return 4 + self.cell.states

    def sizes(self, x: Spec, h: Spec) -> tuple[Size, Size, Size, Size]:
        """The steps, the batch, the features and the units."""
        first, second, features = x.shape
        return (first, second, features, h.shape[2]) if self.time_major else (second, first, features, h.shape[2])

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        name, floats = self.label, self.float_inputs
        if len(inputs) - floats not in (0, 1) or inputs[0].ndim != 3 or inputs[2].ndim != 3:
            raise ValueError(f"{name}: cannot take inputs of shapes {[spec.shape for spec in inputs]}")
        steps, batch, features, units = self.sizes(inputs[0], inputs[2])
        directions, gates = len(self.activations), len(self.cell.gates)
        state = (directions, batch, units)
        expected: dict[str, Shape] = {
            "w": (directions, gates * units, features),
            "r": (directions, gates * units, units),
            "the biases": (directions, (gates + len(self.cell.extras)) * units),
            **dict.fromkeys("hc"[: self.cell.states], state),
            "lengths": (batch,),
        }
        for (argument, shape), spec in zip(expected.items(), inputs[1:], strict=False):
            if shapes_differ(spec.shape, shape):
                raise ValueError(f"{name}: {argument} has shape {spec.shape}, but x, {inputs[0].shape}, needs {shape}")
        dtype = check_same_dtype(name, *inputs[:floats])
        if dtype not in (FLOAT32, FLOAT64) or any(spec.dtype != INT64 for spec in inputs[floats:]):
            raise TypeError(f"{name}: takes float32 or float64, and lengths of int64")
        # For each step: the gates' inputs, h, and but for a plain RNN one more value of the cell.
        workspace = (directions, gates + 1 + (gates > 1), steps * batch, units)
        shapes = [(*inputs[0].shape[:2], directions * units), *[state] * self.cell.states, *[workspace] * self.saves]
        return tuple(Spec(shape, dtype) for shape in shapes)

    def axis_map(self, *inputs: Spec) -> AxisMap:
        sequences, states = (
            (None, 0, None) if self.time_major else (0, None, None),
            [(None, 0, None)] * self.cell.states,
        )
        given = sequences, (None,) * 3, (None,) * 3, (None,) * 2, *states, (0,)
        return super().axis_map(*inputs) if self.saves else AxisMap(given[: len(inputs)], (sequences, *states))

    def expansion(self, x: Value, w: Value, r: Value, vectors: Value, *others: Value) -> tuple[Value, ...]:
        initial, lengths = others[: self.cell.states], others[self.cell.states :]
        x = x if self.time_major else swapaxes(x, 0, 1)
        running = None
        if lengths:
            if (wrong := first_outside(lengths[0], 0, len(x) + 1)) is not None:
                raise ValueError(f"lengths holds {wrong}, but must be from 0 to the {len(x)} steps of x")
            running = (positions(len(x), lengths[0])[:, None] < lengths[0])[..., None]
            x = where(running, x, 0)
        passes = [
            self._run(d, x, w[d], r[d], vectors[d], [state[d] for state in initial], running)
            for d in range(len(self.activations))
        ]
        ys, *states = zip(*passes, strict=True)
        y = concatenate(ys, 2)
        return y if self.time_major else swapaxes(y, 0, 1).copy(), *map(stack, states)

    def _run(
        self, direction: int, x: Value, w: Value, r: Value, vectors: Value, state: Sequence[Value], running: Value
    ) -> tuple[Value, ...]:
        cell, units, reverse = self.cell, r.shape[1], REVERSALS[self.direction][direction]

        def by_gate(array: Value, gates: str) -> dict[str, Value]:
            return {gate: array[place * units : (place + 1) * units] for place, gate in enumerate(gates)}

        weights, biases, extras = (
            by_gate(r, cell.gates),
            by_gate(vectors, cell.gates),
            by_gate(vectors[len(r) :], cell.extras),
        )
        shares = {
            gate: _unstacked(MatMul(transpose_b=True)(x, matrix) + biases[gate])
            for gate, matrix in by_gate(w, cell.gates).items()
        }
        ys = {}
        for time in range(len(x))[:: -1 if reverse else 1]:
            inputs = {gate: steps[time] for gate, steps in shares.items()}
            new = cell.step(self.activations[direction], inputs, weights, extras, state)
            if running is None:
                ys[time], state = new[0], new
            else:
                ys[time] = where(running[time], new[0], 0)
                state = [where(running[time], *pair) for pair in zip(new, state, strict=True)]
        y = stack([ys[time] for time in sorted(ys)]) if ys else zeros_like(x, shape=(*x.shape[:2], units))
        return y, *state

    def grad(self, wanted: Sequence[bool], dy: Any, y: Any, *inputs: Value) -> list[Value | None]:
        cotangents, results = self.saving_results(dy, y, inputs)
        pullback = RecurrenceGrad(replace(self, saves=False), (tuple(wanted),))
        return scattered(wanted, pullback(*inputs, *cotangents, results[-1]))

    def flops(self, x: Spec, w: Spec, r: Spec, *others: Spec) -> int:
        return 2 * math.prod(known((*x.shape[:2], *r.shape[:2], x.shape[2] + r.shape[2])))


@register("recurrence_grad")
class RecurrenceGrad(Pullback):
    op: Recurrence
    wanted: tuple[tuple[bool, ...], ...]

    @property
    def label(self) -> str:
        return f"{self.op.label}_grad"


def _unstacked(x: Value) -> list[Value]:
    """The rows of `x`. Taken one by one, each would have a gradient as large as all of them."""
    half = len(x) // 2
    return _unstacked(x[:half]) + _unstacked(x[half:]) if half else [x[row] for row in range(len(x))]
