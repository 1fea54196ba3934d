"""Folding batch norm, scales, shifts and zero padding into a convolution's weights and window.

Only what follows a convolution moves into its weights. A shift before it stays, since it does not reach
the padding, and since a sum taken before a large shift would lose the digits that the shift saves.
"""

from dataclasses import replace

from stridewise.compiler.passes.folded_norm import FoldedNorm
from stridewise.compiler.passes.hoisting import invariant_slots
from stridewise.compiler.passes.simplification import prune
from stridewise.compiler.program import Program
from stridewise.core.dims import Shape, known
from stridewise.core.dtypes import FLOAT32, FLOAT64
from stridewise.core.op import Op
from stridewise.core.spec import spatial_axes
from stridewise.ir.function import Step
from stridewise.ops.array.pad import Pad
from stridewise.ops.array.reshape import BroadcastTo, Reshape
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.nn.normalization import BatchNormFixed
from stridewise.ops.quantized.codes import Dequantize
from stridewise.ops.window.conv import Conv, ConvTranspose

ADD, SUBTRACT, MULTIPLY, DIVIDE = map(Elementwise, ("add", "subtract", "multiply", "divide"))


def expand_batch_norm(program: Program) -> Program:
    """Spell batch norm with fixed statistics as arithmetic, which later passes fuse."""
    result = program.with_steps()
    for step in program.steps:
        op, (x, *vectors), outputs = step
        if not (isinstance(op, BatchNormFixed) and has_one_native_float(program, step)):
            result.steps.append(step)
            continue
        scale, bias, center, variance = vectors
        spec = program.specs[x]
        shape = program.specs[scale].shape + (1,) * (0 if op.channels_last else spec.ndim - 2)
        deviation = result.add(Elementwise("sqrt"), result.add(ADD, variance, result.constant(op.eps, spec.dtype)))
        gain = result.add(DIVIDE, scale, deviation)
        center, gain, bias = (reshaped(result, slot, shape) for slot in (center, gain, bias))
        centred, scaled = (result.new_slot(spec, outputs[0]) for _ in range(2))
        result.steps += [
            Step(SUBTRACT, (x, center), (centred,)),
            Step(MULTIPLY, (centred, gain), (scaled,)),
            Step(ADD, (scaled, bias), outputs),
        ]
    return result


def fold_padding(program: Program) -> Program:
    """Move zeros round the space of a convolution's input into its window. A pool's padding is not zeros."""
    pads = {step.outputs[0]: step for step in program.steps if isinstance(step.op, Pad)}
    result = program.with_steps()
    for step in program.steps:
        op, (x, *weights), outputs = step
        if isinstance(op, Conv) and x in pads and (widened := _over_padding(op, pads[x].op)):
            step = Step(widened, (*pads[x].inputs, *weights), outputs)
        result.steps.append(step)
    return prune(result)


def fold_scales(program: Program) -> Program:
    """Move an invariant batch norm, scale or shift of a convolution's result into its weights and bias."""
    invariant, reads, result = invariant_slots(program), program.reads(), program.with_steps()
    waiting: dict[int, Step] = {}  # Convolutions by their result, held back until its only reader is seen.
    decoded = {step.outputs[0] for step in program.steps if isinstance(step.op, Dequantize)}
    unshaped = {step.outputs[0]: step.inputs[0] for step in program.steps if isinstance(step.op, Reshape)}
    for step in program.steps:
        x = next((slot for slot in step.inputs if slot in waiting), None)
        if x is not None and (folded := _absorbed(result, waiting[x], step, invariant, unshaped)):
            del waiting[x]
            step = folded
            invariant.update(step.inputs[1:])
        result.steps += [waiting.pop(slot) for slot in step.inputs if slot in waiting]
        is_conv = isinstance(step.op, Conv | ConvTranspose) and has_one_native_float(result, step)
        y = step.outputs[0]
        is_conv = is_conv and step.inputs[1] not in decoded  # A product of codes scales its own sums.
        if is_conv and invariant.issuperset(step.inputs[1:]) and reads[y] == 1 and y not in program.outputs:
            waiting[y] = step
        else:
            result.steps.append(step)
    return prune(result)


def has_one_native_float(program: Program, step: Step) -> bool:
    """Whether the step reads and writes only float32, or only float64. Narrower types round at every step."""
    return {program.specs[slot].dtype for slot in (*step.inputs, *step.outputs)} in ({FLOAT32}, {FLOAT64})


def _over_padding(op: Conv, pad: object) -> Conv | None:
    assert isinstance(pad, Pad)
    space = spatial_axes(len(pad.widths), op.channels_last)
    others = {pair for axis, pair in enumerate(pad.widths) if axis not in space}
    window = op.window
    if (pad.mode, pad.value, others, window.rounding) != ("constant", 0, {(0, 0)}, "floor"):
        return None
    if isinstance(window.padding, str):
        return None
    pairs = zip(window.padding, (pad.widths[axis] for axis in space), strict=True)
    padding = tuple((own[0] + more[0], own[1] + more[1]) for own, more in pairs)
    return replace(op, window=replace(window, padding=padding))


def _affine_parts(program: Program, step: Step, invariant: set[int]) -> tuple[int, int] | None:
    """(x, a) of a step that gives x + a, x - a, x * a or x / a in the shape of x, where only a is invariant."""
    if not isinstance(step.op, Elementwise) or step.op not in (ADD, SUBTRACT, MULTIPLY, DIVIDE):
        return None
    x, other = step.inputs
    if x in invariant and step.op in (ADD, MULTIPLY):
        x, other = other, x
    fits = x not in invariant and other in invariant and program.specs[x] == program.specs[step.outputs[0]]
    return (x, other) if fits and has_one_native_float(program, step) else None


def _absorbed(program: Program, conv: Step, step: Step, invariant: set[int], unshaped: dict[int, int]) -> Step | None:
    """One convolution for `conv` and then `step`, if there is one."""
    op, (x, w, *bias), (y,) = conv
    assert isinstance(op, Conv | ConvTranspose)
    if not isinstance(step.op, BatchNormFixed):
        parts = _affine_parts(program, step, invariant)
        return _folded(program, conv, step, parts[1], unshaped) if parts and parts[0] == y else None
    fits = step.op.channels_last == op.channels_last and has_one_native_float(program, step)
    if not fits or not invariant.issuperset(step.inputs[1:]) or 0 in program.specs[w].shape:
        return None
    norm = FoldedNorm(step.op.eps, program.specs[w].ndim)
    gain, shift = (program.new_slot(spec, step.inputs[1]) for spec in norm.infer(program.specs[step.inputs[1]]))
    program.steps.append(Step(norm, (*step.inputs[1:], *bias), (gain, shift)))
    return Step(op, (x, _scaled(program, op, w, MULTIPLY, gain), shift), step.outputs)


def _scaled(program: Program, op: Conv | ConvTranspose, w: int, scaling: Op, factors: int) -> int:
    """The weights or the bias, scaled by one factor or by one for each channel of the result."""
    shape = known(program.specs[w].shape)
    if len(shape) == 1 or program.specs[factors].shape == (1,):
        return program.add(scaling, w, factors)
    if isinstance(op, Conv):
        return program.add(scaling, w, reshaped(program, factors, (shape[0],) + (1,) * (len(shape) - 1)))
    grouped = reshaped(program, w, (op.groups, shape[0] // op.groups, *shape[1:]))
    factors = reshaped(program, factors, (op.groups, 1, shape[1]) + (1,) * (len(shape) - 2))
    return reshaped(program, program.add(scaling, grouped, factors), shape)


def _folded(program: Program, conv: Step, step: Step, operand: int, unshaped: dict[int, int]) -> Step | None:
    """One convolution for `conv` and then `step`, unless the `operand` of that varies within a channel."""
    op, (x, w, *bias), (y,) = conv
    assert isinstance(op, Conv | ConvTranspose)
    spec, sizes = program.specs[y], known(program.specs[operand].shape)
    axis = spec.ndim - 1 if op.channels_last else 1
    sizes = (1,) * (spec.ndim - len(sizes)) + sizes
    if any(size != 1 for position, size in enumerate(sizes) if position != axis) or spec.shape[axis] == 0:
        return None
    vector = reshaped(program, unshaped.get(operand, operand), (sizes[axis],))
    if step.op in (MULTIPLY, DIVIDE):
        # Scaling all of a group of inputs in which an op is linear scales its result.
        weights = next(group for group in op.linear_in if 0 not in group)
        inputs = [_scaled(program, op, s, step.op, vector) if i in weights else s for i, s in enumerate(conv.inputs)]
        return Step(op, tuple(inputs), step.outputs)
    if bias:
        bias = [program.add(step.op, bias[0], vector)]
    else:
        shift = vector if step.op == ADD else program.add(Elementwise("negative"), vector)
        bias = [shift if sizes[axis] == spec.shape[axis] else program.add(BroadcastTo((spec.shape[axis],)), shift)]
    return Step(op, (x, w, *bias), step.outputs)


def reshaped(program: Program, slot: int, shape: Shape) -> int:
    return slot if program.specs[slot].shape == shape else program.add(Reshape(shape), slot)
