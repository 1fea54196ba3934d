"""The order of the passes."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from stridewise.backends.cpu.passes.copies import merge_picks, merge_views
from stridewise.backends.cpu.passes.epilogues import absorb_biases
from stridewise.backends.cpu.passes.fusion import fuse_elementwise
from stridewise.backends.cpu.passes.layout import choose_layouts
from stridewise.backends.cpu.passes.reshapes import postpone_reshapes
from stridewise.compiler.passes.folding import expand_batch_norm, fold_padding, fold_scales, merge_scales
from stridewise.compiler.passes.hoisting import mark_invariant, separate
from stridewise.compiler.passes.norms import find_layer_norms
from stridewise.compiler.passes.simplification import drop_broadcasts, share_pools, simplify
from stridewise.compiler.program import Program
from stridewise.core.op import Op
from stridewise.ir.sizes import holds_unknown_size
from stridewise.ops.array.casts import Cast
from stridewise.ops.array.pad import Pad
from stridewise.ops.array.reshape import BroadcastTo, Reshape, Transpose
from stridewise.ops.array.slicing import Concatenate, Slice
from stridewise.ops.general import ViewOp
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.math.reduce import Reduce, SumTo
from stridewise.ops.nn.normalization import BatchNormFixed
from stridewise.ops.window.conv import Conv, ConvTranspose
from stridewise.ops.window.max_pool import MaxPool

# Each pass, with the ops of which it needs one to find any work.
Passes: TypeAlias = dict[Callable[[Program], Program], tuple[type[Op], ...]]

_FOR_ANY_DEVICE: Passes = {
    share_pools: (MaxPool,),
    simplify: (Op,),
    drop_broadcasts: (BroadcastTo,),
    find_layer_norms: (Reduce,),
    fold_padding: (Pad,),
    fold_scales: (Conv, ConvTranspose),
    expand_batch_norm: (BatchNormFixed,),
    merge_scales: (Elementwise,),
}
_FOR_THE_CPU: Passes = {
    merge_picks: (Concatenate, Slice, Transpose),
    merge_views: (ViewOp,),
    postpone_reshapes: (Reshape,),
    absorb_biases: (MatMul,),
    fuse_elementwise: (Elementwise, Cast),
}


def for_any_size(program: Program, training: bool, on_cpu: bool) -> tuple[Program, Program]:
    """The passes that rely on no unknown size, and so run once for all inputs. The results are as `separate` gives."""
    program = _rewritten(mark_invariant(program, training), _FOR_ANY_DEVICE)
    if not on_cpu:
        return separate(program)
    program, derivation = separate(choose_layouts(program))
    return _rewritten(program, _FOR_THE_CPU), derivation


def _rewritten(program: Program, passes: Passes) -> Program:
    for rewrite, needed in passes.items():
        if any(issubclass(kind, needed) for kind in {type(step.op) for step in program.steps}):
            program = rewrite(program)
    return program


def gains_from_sizes(program: Program) -> bool:
    """Whether known sizes might show that some step of a run is idle."""
    of_sizes, gains = set(program.constants), False
    for op, inputs, outputs in program.steps:
        if of_sizes.issuperset(inputs):
            of_sizes.update(outputs)
        elif isinstance(op, BroadcastTo | Pad | SumTo):
            gains = gains or holds_unknown_size(op)
    return gains


def for_one_size(program: Program) -> Program:
    """Simplify a program again, now that its sizes are known."""
    # Constants that follow from the sizes belong to one plan, and are not worth packing.
    return replace(simplify(program), invariant=program.invariant)
