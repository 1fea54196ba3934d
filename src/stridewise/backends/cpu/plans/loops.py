"""Running a loop's turns on one executable: in a single native call, if all of its kernels are native."""

from typing import Any

import numpy as np

from stridewise.backends.cpu.buffers import contiguous, copy_into, empty
from stridewise.backends.cpu.native import native
from stridewise.backends.cpu.plans.buffer_assignment import NativeCall
from stridewise.backends.cpu.plans.executable import CpuExecutable, Values
from stridewise.core.backend import Array
from stridewise.core.dtypes import native_order
from stridewise.ops.control.bodies import Progress, Turns, take_turns


def repeat(executable: CpuExecutable, turns: Turns) -> Progress:
    turns = turns._replace(xs=[*map(_dense, turns.xs)], shared=[*map(_dense, turns.shared)])
    with executable.opened() as (values, pinned):
        match executable.buffers.stages:
            case [NativeCall() as call]:
                return _repeat_natively(executable, call, values, pinned, turns)
        return take_turns(lambda feeds: executable.results(values.copy(), pinned, feeds), turns)


def _repeat_natively(
    executable: CpuExecutable, call: NativeCall, values: Values, pinned: Any, turns: Turns
) -> Progress:
    """Each carry has two buffers, which change places after a turn. Kernels write straight into those and into ys."""
    program, roots, carried = executable.buffers.program, executable.buffers.roots, len(turns.carries)
    carries = [copy_into(empty(x.shape, native_order(x.dtype)), x) for x in turns.carries]
    spares = [empty(x.shape, x.dtype) for x in carries]
    flags = [np.ones((), bool)] if turns.may_stop else []
    values.update(zip(program.feeds, [*carries, *turns.xs, *turns.shared], strict=True))

    # A result that no kernel writes, or that is given twice, is copied to an array under a key of its own.
    keys, copies = list[Any](), []
    for position, (slot, target) in enumerate(zip(program.outputs, [*spares, *turns.ys, *flags], strict=True)):
        root = roots[slot]
        keys.append(root if root in call.made and root not in keys else ("copy", position))
        values[keys[-1]] = target
        copies += [] if keys[-1] == root else [(root, keys[-1])]
    swaps = list(zip(program.feeds[:carried], keys, strict=False))
    stacks = [*program.feeds[carried : carried + len(turns.xs)], *keys[carried : carried + len(turns.ys)]]

    joined = [*stacks, *(key for pair in (*copies, *swaps) for key in pair)]
    others = [key for key in dict.fromkeys(joined) if key not in call.slots]
    numbers = {key: number for number, key in enumerate([*call.slots, *[None] * len(call.pins), *others])}
    joints = native.Joints(
        [numbers[key] for key in stacks],
        *([(numbers[a], numbers[b]) for a, b in pairs] for pairs in (copies, swaps)),
        numbers[keys[-1]] if flags else None,
        turns.is_tentative,
    )
    arrays, extra = ([_dense(values[key]).reshape(-1).view(np.uint8) for key in side] for side in (call.slots, others))
    done = executable.sequence(call).repeat(arrays, pinned, extra, joints, turns.number, turns.reverse)
    return Progress(spares if done % 2 else carries, done, all(flags))


def _dense(array: Array) -> Array:
    return contiguous(np.asarray(array), native_order(array.dtype))
