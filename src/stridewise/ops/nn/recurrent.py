"""`lstm`, `gru` and `rnn`."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.dims import Shape, shapes_differ
from stridewise.core.dtypes import INT64, accumulator, float_result
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.values import as_value, on_device_of
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import zeros_like
from stridewise.ops.array.reshape import reshape
from stridewise.ops.array.slicing import concatenate
from stridewise.ops.general import common_dtype
from stridewise.ops.nn.cells import GATE_FUNCTIONS, ROLES, USUAL_FUNCTIONS, Activation, Cell, is_gate_order
from stridewise.ops.nn.recurrence import REVERSALS, Recurrence

# Each is a function's name, or a tuple of that and its alpha, and perhaps its beta.
Activations: TypeAlias = str | Sequence[str | tuple[Any, ...]] | None


def lstm(
    x: ArrayLike,
    w: ArrayLike,
    r: ArrayLike,
    bias: ArrayLike | None = None,
    recurrent_bias: ArrayLike | None = None,
    *,
    h: ArrayLike | None = None,
    c: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    direction: str = "forward",
    time_major: bool = False,
    gates: str = "ifco",
    activations: Activations = None,
    clip: float | None = None,
    peepholes: ArrayLike | None = None,
    coupled: bool = False,
) -> tuple[Value, Value, Value]:
    """Run an LSTM over `x`, of shape (batch, steps, features), and return (outputs, last h, last c).

    With H units, the input weights `w` have the shape (4 * H, features), the recurrent weights `r` (4 * H, H), the
    biases (4 * H,), and the initial states `h` and `c` (batch, H). With direction="both", each of those has an
    extra first axis of 2, and the outputs are (batch, steps, 2 * H). `lengths` gives the length of each padded
    sequence.
    """
    options = peepholes is not None, arguments.flag("lstm", "coupled", coupled), False
    op = _parse("lstm", *options, gates, clip, activations, direction, time_major)
    arrays = {"w": w, "r": r, "bias": bias, "recurrent_bias": recurrent_bias, "h": h, "c": c, "peepholes": peepholes}
    y, last_h, last_c = _apply(op, x, arrays, lengths)
    return y, last_h, last_c


def gru(
    x: ArrayLike,
    w: ArrayLike,
    r: ArrayLike,
    bias: ArrayLike | None = None,
    recurrent_bias: ArrayLike | None = None,
    *,
    h: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    direction: str = "forward",
    time_major: bool = False,
    gates: str = "rzh",
    activations: Activations = None,
    clip: float | None = None,
    linear_before_reset: bool = True,
) -> tuple[Value, Value]:
    """Run a GRU over `x`, and return (outputs, last h). The arguments are as for `lstm`, with three gates."""
    is_linear = arguments.flag("gru", "linear_before_reset", linear_before_reset)
    op = _parse("gru", False, False, is_linear, gates, clip, activations, direction, time_major)
    y, last_h = _apply(op, x, {"w": w, "r": r, "bias": bias, "recurrent_bias": recurrent_bias, "h": h}, lengths)
    return y, last_h


def rnn(
    x: ArrayLike,
    w: ArrayLike,
    r: ArrayLike,
    bias: ArrayLike | None = None,
    recurrent_bias: ArrayLike | None = None,
    *,
    h: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    direction: str = "forward",
    time_major: bool = False,
    activations: Activations = None,
    clip: float | None = None,
) -> tuple[Value, Value]:
    """Run a plain recurrent layer over `x`, and return (outputs, last h). The arguments are as for `lstm`.

    Each step computes `h = tanh(x @ w.T + h @ r.T + bias + recurrent_bias)`.
    """
    op = _parse("rnn", False, False, False, "h", clip, activations, direction, time_major)
    y, last_h = _apply(op, x, {"w": w, "r": r, "bias": bias, "recurrent_bias": recurrent_bias, "h": h}, lengths)
    return y, last_h


@arguments.parsed_once
def _parse(
    kind: str,
    peepholes: bool,
    coupled: bool,
    is_linear: bool,
    gates: Any,
    clip: Any,
    activations: Any,
    direction: Any,
    time_major: Any,
) -> Recurrence:
    if not isinstance(gates, str) or not is_gate_order(kind, gates):
        rule = ", with 'h' last" if kind == "gru" else ""
        raise ValueError(
            f"{kind}: gates must be the letters {ROLES[kind]!r} in any order{rule}, but is {quoted(gates)}"
        )
    bound = math.inf if clip is None else arguments.real(kind, "clip", clip)
    if not bound > 0:
        raise ValueError(f"{kind}: clip must be positive, but is {bound}")
    directions = len(REVERSALS[arguments.choice(kind, "direction", direction, list(REVERSALS))])
    cell = Cell(kind, gates, bound, peepholes, coupled, is_linear)  # type: ignore[arg-type]
    functions = _parse_activations(kind, activations, directions)
    return Recurrence(cell, functions, direction, arguments.flag(kind, "time_major", time_major))


def _parse_activations(kind: str, given: Any, directions: int) -> tuple[tuple[Activation, ...], ...]:
    count = len(USUAL_FUNCTIONS[kind])
    entries = USUAL_FUNCTIONS[kind] if given is None else given if arguments.is_sequence(given) else [given]
    if len(entries) not in (count, count * directions):
        raise ValueError(
            f"{kind}: activations must list {count}, as in {USUAL_FUNCTIONS[kind]}, or so many for each direction, "
            f"but is {quoted(given)}"
        )
    parsed = [_parse_activation(kind, entry) for entry in entries] * directions
    return tuple(tuple(parsed[d * count : (d + 1) * count]) for d in range(directions))


def _parse_activation(kind: str, entry: Any) -> Activation:
    name, *numbers = entry if arguments.is_sequence(entry) and len(entry) else [entry]
    defaults = GATE_FUNCTIONS[arguments.choice(kind, "an activation", name, list(GATE_FUNCTIONS))].defaults
    if len(numbers) > len(defaults):
        raise ValueError(f"{kind}: the activation {name!r} takes {len(defaults)} numbers, but got {quoted(entry)}")
    return Activation(name, *(arguments.real(kind, name, number) for number in numbers), *defaults[len(numbers) :])


def _apply(op: Recurrence, x: Any, arrays: dict[str, Any], lengths: Any) -> list[Value]:
    name, directions = op.label, len(op.activations)
    x = as_value(name, "x", x)
    given = {key: as_value(name, key, value) for key, value in arrays.items() if value is not None or key in "wr"}
    shapes = _checked_shapes(op, x, given)
    result_dtype = float_result(common_dtype(x, *given.values()))
    dtype = accumulator(result_dtype)
    like = next((value for value in (x, *given.values()) if isinstance(value, Node)), x)
    ready = {key: reshape(cast(value, dtype), (directions, *shapes[key])) for key, value in given.items()}

    def or_zeros(key: str) -> Value:
        return ready[key] if key in ready else zeros_like(like, dtype, shape=(directions, *shapes[key]))

    vectors = [or_zeros("bias")]
    if op.cell.linear_before_reset:
        # The reset gate scales the candidate's recurrent bias, which therefore stays apart.
        gated, recurrent = 2 * shapes["r"][1], or_zeros("recurrent_bias")
        vectors = [vectors[0][:, :gated] + recurrent[:, :gated], vectors[0][:, gated:], recurrent[:, gated:]]
    elif "recurrent_bias" in ready:
        vectors = [vectors[0] + ready["recurrent_bias"]]
    vectors += [ready["peepholes"]] if op.cell.peepholes else []
    inputs = [cast(x, dtype), ready["w"], ready["r"], concatenate(vectors, 1) if vectors[1:] else vectors[0]]
    inputs += map(or_zeros, "hc"[: op.cell.states])
    if lengths is not None:
        inputs.append(_as_lengths(name, lengths, x))
    y, *states = (cast(result, result_dtype) for result in op(*inputs))
    return [y, *(state if directions > 1 else reshape(state, state.shape[1:]) for state in states)]


def _checked_shapes(op: Recurrence, x: Value, given: dict[str, Value]) -> dict[str, Shape]:
    """The shape of each argument for one direction."""
    name, gates, both = op.label, len(op.cell.gates), (2,) * (op.direction == "both")
    if x.ndim != 3:
        axes = "steps, batch" if op.time_major else "batch, steps"
        raise ValueError(f"{name}: x has shape {x.shape}, but must be ({axes}, features)")
    if given["r"].ndim != 2 + len(both):
        axes = f"{'2, ' * len(both)}{gates} * units, units"
        raise ValueError(
            f"{name}: r has shape {given['r'].shape}, but with direction={op.direction!r} must be ({axes})"
        )
    batch, features, units = x.shape[op.time_major], x.shape[2], given["r"].shape[-1]
    shapes: dict[str, Shape] = {
        "r": (gates * units, units),
        "w": (gates * units, features),
        "bias": (gates * units,),
        "recurrent_bias": (gates * units,),
        "peepholes": (3 * units,),
        "h": (batch, units),
        "c": (batch, units),
    }
    for key, shape in shapes.items():
        if key in given and shapes_differ(given[key].shape, both + shape):
            raise ValueError(
                f"{name}: {key} has shape {given[key].shape}, but for {units} units and x of shape {x.shape} "
                f"it must be {both + shape}"
            )
    return shapes


def _as_lengths(name: str, lengths: Any, x: Value) -> Value:
    value = as_value(name, "lengths", lengths)
    if value.dtype.kind not in "iu" and value.size != 0:
        raise TypeError(f"{name}: lengths must hold integers, but has dtype {value.dtype}")
    return cast(on_device_of(value, x), INT64)
