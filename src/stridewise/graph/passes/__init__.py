"""The passes: each takes a program and gives a new one that computes the same."""

from dataclasses import replace

from stridewise.graph.passes.folding import expand_batch_norm, fold_padding, fold_scales, merge_scales
from stridewise.graph.passes.fusion import fuse_elementwise
from stridewise.graph.passes.hoisting import mark_steady, separate
from stridewise.graph.passes.layout import choose_layouts
from stridewise.graph.passes.products import finish_products
from stridewise.graph.passes.simplification import drop_broadcasts, share_pools, simplify
from stridewise.graph.program import Program
from stridewise.graph.sizes import holds_unknown_size
from stridewise.ops.reshape import Reshape

# What follows from the sizes alone, such as a grid of positions, is kept by each plan up to this many elements.
_LARGEST_SIZED_CONSTANT = 1 << 15


def for_any_size(program: Program, training: bool, on_cpu: bool) -> tuple[Program, Program]:
    """The passes that rely on no unknown size, and so run once for all inputs. The results are as `separate` gives."""
    program = mark_steady(program, training)
    for rewrite in (share_pools, simplify, drop_broadcasts, expand_batch_norm, fold_padding, fold_scales, merge_scales):
        program = rewrite(program)
    if not on_cpu:
        return separate(program)
    program, derivation = separate(choose_layouts(program))
    return finish_products(fuse_elementwise(program)), derivation


def for_one_size(program: Program, general: Program) -> Program:
    """What more the CPU gains once the sizes of `general` are known. Each new shape of input pays for this."""
    if any(holds_unknown_size(step.op) and not isinstance(step.op, Reshape) for step in general.steps):
        # Constants that follow from the sizes belong to one plan, and are not worth packing.
        program = replace(simplify(program, _LARGEST_SIZED_CONSTANT), steady=program.steady)
    return finish_products(program)
