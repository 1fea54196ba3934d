"""The order of the passes that need no device."""

from collections.abc import Callable
from typing import TypeAlias

from stridewise.compiler.passes.folding import expand_batch_norm, fold_padding, fold_scales
from stridewise.compiler.passes.loops import tidy_bodies
from stridewise.compiler.passes.norms import find_layer_norms
from stridewise.compiler.passes.pooling import mask_before_unpooling
from stridewise.compiler.passes.simplification import drop_broadcasts, share_forward_steps, simplify
from stridewise.compiler.program import Program
from stridewise.core.op import Op
from stridewise.ops.array.pad import Pad
from stridewise.ops.array.reshape import BroadcastTo
from stridewise.ops.control.bodies import Control
from stridewise.ops.math.reduce import Reduce
from stridewise.ops.nn.normalization import BatchNormFixed
from stridewise.ops.nn.pullback import Expandable
from stridewise.ops.window.conv import Conv, ConvTranspose
from stridewise.ops.window.max_pool import MaxPool
from stridewise.ops.window.unpool import Unpool

# Each pass, with the ops of which it needs one to find any work.
Passes: TypeAlias = dict[Callable[[Program], Program], tuple[type[Op], ...]]

FOR_ANY_DEVICE: Passes = {
    tidy_bodies: (Control,),
    share_forward_steps: (MaxPool, Expandable),
    simplify: (Op,),
    mask_before_unpooling: (Unpool,),
    drop_broadcasts: (BroadcastTo,),
    find_layer_norms: (Reduce,),
    fold_padding: (Pad,),
    fold_scales: (Conv, ConvTranspose),
    expand_batch_norm: (BatchNormFixed,),
}


def rewritten(program: Program, passes: Passes) -> Program:
    for rewrite, needed in passes.items():
        if any(issubclass(kind, needed) for kind in {type(step.op) for step in program.steps}):
            program = rewrite(program)
    return program
