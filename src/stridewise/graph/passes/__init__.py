"""The passes: each takes a program and gives a new one that computes the same."""

from dataclasses import replace

from stridewise.core.backend import Backend
from stridewise.graph.passes.folding import expand_batch_norm, fold_padding, fold_scales, merge_scales
from stridewise.graph.passes.fusion import fuse_elementwise
from stridewise.graph.passes.hoisting import mark_steady, separate
from stridewise.graph.passes.layout import choose_layouts
from stridewise.graph.passes.products import finish_products
from stridewise.graph.passes.simplification import drop_broadcasts, share_pools, simplify
from stridewise.graph.program import Program

__all__ = ["for_any_size", "for_one_size", "fuse_elementwise", "separate"]


def for_any_size(program: Program, backend: Backend, training: bool) -> Program:
    """The passes that rely on no unknown size, so that they run once for all inputs."""
    program = mark_steady(program, training)
    for rewrite in (share_pools, simplify, drop_broadcasts, expand_batch_norm, fold_padding, fold_scales, merge_scales):
        program = rewrite(program)
    return choose_layouts(program) if backend.name == "cpu" else program


def for_one_size(program: Program) -> Program:
    """The passes for the CPU that need every size. Each new shape of input pays for them."""
    # Constants that follow from the sizes belong to one plan, and are not worth packing.
    return finish_products(replace(simplify(program), steady=program.steady))
