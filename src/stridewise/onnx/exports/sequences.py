"""Recurrent layers and attention."""

import math
from typing import Any

import numpy as np

from stridewise.core.dtypes import INT32
from stridewise.core.node import Value
from stridewise.core.spec import Spec
from stridewise.onnx.exports.writer import Inexpressible, Writer, writes
from stridewise.onnx.operators.sequences import DIRECTIONS, GATE_ORDERS
from stridewise.ops.array.reshape import reshape, swapaxes
from stridewise.ops.array.slicing import concatenate
from stridewise.ops.math.elementwise import where
from stridewise.ops.nn.attention import Attention
from stridewise.ops.nn.cells import GATE_FUNCTIONS
from stridewise.ops.nn.recurrence import Recurrence

_DIRECTIONS = {ours: theirs for theirs, ours in DIRECTIONS.items()}


@writes(Recurrence)
def _recurrence(writer: Writer, op: Recurrence, result: Spec, x: Value, w: Value, r: Value, *others: Value) -> Value:
    cell, order, (directions, rows, units) = op.cell, GATE_ORDERS[op.cell.kind], r.shape
    if op.saves or not isinstance(units, int):
        raise Inexpressible("ONNX's recurrent layers need a known number of units, and save nothing for a gradient")
    vectors, initial, lengths = others[0], others[1 : 1 + cell.states], others[1 + cell.states :]

    def ordered(array: Value, gates: str = cell.gates) -> Value:
        wanted = [gate for gate in order if gate in gates]
        places = [gates.index(gate) * units for gate in wanted]
        return array if wanted == list(gates) else concatenate([array[:, at : at + units] for at in places], 1)

    biases, extras = (vectors[:, :rows], vectors[:, rows:]) if cell.extras else (vectors, None)
    unused = np.zeros((directions, rows - units * cell.linear_before_reset), x.dtype)
    bias = concatenate([ordered(biases), unused, *[extras] * cell.linear_before_reset], 1)
    peepholes = [ordered(extras, cell.extras)] if cell.peepholes else []
    # ONNX Runtime takes only the steps first.
    x = x if op.time_major else swapaxes(x, 0, 1)
    (steps, batch, _), counts = x.shape, writer.cast(lengths[0], INT32) if lengths else None
    gives = [Spec((steps, directions, batch, units), x.dtype), *(state.spec for state in initial)]
    inputs = x, ordered(w), ordered(r), bias, counts, *initial, *peepholes
    y, *states = writer.emit(cell.kind.upper(), *inputs, gives=gives, hidden_size=units, **_attributes(op))
    if lengths:  # ONNX Runtime ends an empty sequence in zeros.
        states = [where(lengths[0][:, None] == 0, *pair) for pair in zip(initial, states, strict=True)]
    return reshape(y.transpose((0, 2, 1, 3) if op.time_major else (2, 0, 1, 3)), result.shape), *states


def _attributes(op: Recurrence) -> dict[str, Any]:
    cell, functions = op.cell, [function for own in op.activations for function in own]
    attributes: dict[str, Any] = {
        "direction": _DIRECTIONS[op.direction],
        "activations": [function.function.title().replace("_", "") for function in functions],
        "clip": None if cell.clip == math.inf else float(cell.clip),
        "input_forget": int(cell.coupled),
        "linear_before_reset": int(cell.linear_before_reset),
    }
    for count, name in enumerate(("alpha", "beta")):
        users = [function for function in functions if len(GATE_FUNCTIONS[function.function].defaults) > count]
        attributes[f"activation_{name}"] = [float(getattr(function, name)) for function in users]
    return {name: value for name, value in attributes.items() if value}


@writes(Attention)
def _attention(writer: Writer, op: Attention, result: Spec, *inputs: Value) -> Value:
    if op.saves:
        raise Inexpressible("ONNX has no counterpart of what attention saves for its gradient")
    return op.expansion(*inputs)  # The operator Attention is newer than the opset that is written.
