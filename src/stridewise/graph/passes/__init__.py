"""The passes: each takes a program and gives a new one that computes the same."""

from dataclasses import replace

from stridewise.graph.passes.copies import merge_picks, merge_views
from stridewise.graph.passes.folding import expand_batch_norm, fold_padding, fold_scales, merge_scales
from stridewise.graph.passes.fusion import fuse_elementwise
from stridewise.graph.passes.hoisting import mark_steady, separate
from stridewise.graph.passes.layout import choose_layouts
from stridewise.graph.passes.norms import find_layer_norms
from stridewise.graph.passes.products import absorb_biases
from stridewise.graph.passes.reshapes import postpone_reshapes
from stridewise.graph.passes.simplification import drop_broadcasts, share_pools, simplify
from stridewise.graph.program import Program
from stridewise.graph.sizes import holds_unknown_size
from stridewise.ops.pad import Pad
from stridewise.ops.reduce import SumTo
from stridewise.ops.reshape import BroadcastTo

_FOR_ANY_DEVICE = (
    *(share_pools, simplify, drop_broadcasts, find_layer_norms),
    *(fold_padding, fold_scales, expand_batch_norm, merge_scales),
)


def for_any_size(program: Program, training: bool, on_cpu: bool) -> tuple[Program, Program]:
    """The passes that rely on no unknown size, and so run once for all inputs. The results are as `separate` gives."""
    program = mark_steady(program, training)
    for rewrite in _FOR_ANY_DEVICE:
        program = rewrite(program)
    if not on_cpu:
        return separate(program)
    program, derivation = separate(choose_layouts(program))
    for rewrite in (merge_picks, merge_views, postpone_reshapes, absorb_biases, fuse_elementwise):
        program = rewrite(program)
    return program, derivation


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
    return replace(simplify(program), steady=program.steady)
