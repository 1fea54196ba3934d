"""Compiling a program for the CPU: its own passes, and the choice of a plan for each size."""

from collections.abc import Mapping, Sequence

from stridewise.backends.cpu.passes.attention import find_attention
from stridewise.backends.cpu.passes.concatenations import convolve_parts
from stridewise.backends.cpu.passes.copies import merge_gathers, merge_picks, merge_views
from stridewise.backends.cpu.passes.epilogues import absorb_biases, finish_products, postpone_reshapes
from stridewise.backends.cpu.passes.fusion import fuse_elementwise
from stridewise.backends.cpu.passes.integers import use_integers
from stridewise.backends.cpu.passes.layout import choose_layouts
from stridewise.backends.cpu.passes.recurrent_weights import pack_recurrent_weights
from stridewise.backends.cpu.passes.stencils import read_slices, share_padding
from stridewise.backends.cpu.passes.sums import sum_products
from stridewise.backends.cpu.plans.arena import Arenas
from stridewise.backends.cpu.plans.executable import CpuExecutable
from stridewise.backends.cpu.plans.loops import repeat
from stridewise.backends.cpu.plans.planner import Planner
from stridewise.compiler.compilation import Compilation, Fallback
from stridewise.compiler.executables import Executable
from stridewise.compiler.passes.hoisting import separate
from stridewise.compiler.pipeline import Passes, rewritten
from stridewise.compiler.program import Program
from stridewise.core.caching import lazy
from stridewise.core.dims import Shape, Size
from stridewise.ir.sizes import holds_unknown_size
from stridewise.ops.array.casts import Cast
from stridewise.ops.array.reshape import Reshape, Transpose
from stridewise.ops.array.slicing import Concatenate, Slice, SliceGrad
from stridewise.ops.control.bodies import Progress, Turns, take_turns
from stridewise.ops.general import ViewOp
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.math.reduce import Reduce
from stridewise.ops.nn.activations import Softmax
from stridewise.ops.nn.attention import Attention
from stridewise.ops.nn.recurrence import Recurrence
from stridewise.ops.quantized.codes import Dequantize, Quantize
from stridewise.ops.quantized.products import IntegerOp
from stridewise.ops.window.resample import Resample

_BEFORE_HOISTING: Passes = {
    use_integers: (Quantize, Dequantize, IntegerOp),
    find_attention: (Softmax, Attention),
    pack_recurrent_weights: (Recurrence,),
    convolve_parts: (Concatenate, Resample),
}
_PASSES: Passes = {
    merge_gathers: (Concatenate, Slice, Transpose),
    merge_picks: (Concatenate, Slice, Transpose),
    merge_views: (ViewOp,),
    postpone_reshapes: (Reshape,),
    absorb_biases: (MatMul,),
    share_padding: (SliceGrad,),
    sum_products: (Reduce,),
    fuse_elementwise: (Elementwise, Cast),
}


class CpuCompilation(Compilation):
    def device_passes(self, program: Program) -> tuple[Program, Program]:
        program, derivation = separate(choose_layouts(rewritten(program, _BEFORE_HOISTING)))
        return rewritten(program, _PASSES), derivation

    def plan(self, shapes: Sequence[Shape], given: Mapping[str, Size], fallbacks: list[str]) -> Executable:
        """Only the shapes decide whether the shared planner is used, so results never depend on earlier runs."""
        if self._any_size:  # A planner of fixed sizes holds its kernels, which must go when the executable does.
            try:
                return self._shared.executable(self.program.sizes(shapes, given))
            except Fallback as reason:
                fallbacks.append(f"planned for these sizes alone: {reason}")
        return self._planner(self.specialised(shapes, given)).executable({})

    def repeat(self, executable: Executable, turns: Turns) -> Progress:
        return (repeat if isinstance(executable, CpuExecutable) else take_turns)(executable, turns)  # type: ignore[arg-type]

    @lazy
    def _any_size(self) -> bool:
        shapes = [self.program.specs[slot].shape for slot in self.program.feeds]
        return holds_unknown_size((*shapes, *(step.op for step in self.program.steps)))

    @lazy
    def _shared(self) -> Planner:
        return self._planner(self.program)

    def _planner(self, program: Program) -> Planner:
        arenas = self.workspaces.setdefault(self.backend, Arenas())
        return Planner(read_slices(finish_products(program, self._any_size)), self.backend, self.weights, arenas)
