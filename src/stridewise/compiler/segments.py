"""Programs in which values decide sizes. They are cut at those steps, and each segment is compiled on its own."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stridewise.compiler.executables import MAX_PLANS, Executable, ExecutableCache, OptimizedProgram
from stridewise.compiler.ownership import owned
from stridewise.compiler.passes.steady_sizes import assuming
from stridewise.compiler.program import Program
from stridewise.core.backend import Array, Backend
from stridewise.core.dims import Shape, Size
from stridewise.core.op import as_tuple
from stridewise.ir.function import Step, needed_steps
from stridewise.ir.sizes import Substitution, holds_unknown_size, new_sizes_of, unknown_symbols
from stridewise.ops.control.bodies import Progress, Turns, take_turns
from stridewise.ops.general import AsSizes

# How often one run of a loop may take its body's sizes to be steady. Each new guess costs a compilation.
_MAX_GUESSES = 4


class Segment(NamedTuple):
    program: Program  # Its feeds are what it reads of the whole program's feeds and of earlier results.
    symbols: list[str]  # The unknown sizes that it mentions.
    deciding: list[Step]  # The steps that follow it, whose results show new sizes.


def cut(program: Program) -> list[Segment]:
    """Each step goes to the first segment in which its inputs and its sizes are known.

    One that reads no feed's values goes to every segment that needs it, so that the passes see the weights as weights.
    """
    stages = dict.fromkeys(program.feeds, 0)  # From which segment on each slot can be read,
    known_from: dict[str, int] = {}  # and each new size is known.
    deciding: dict[int, list[Step]] = defaultdict(list)
    written: dict[int, int] = {}  # The segment of each result that a feed reaches.
    unfed: dict[int, int] = {}  # For the other results, the first segment that could compute them.
    for step in program.steps:
        waits = [known_from.get(name, 0) for name in unknown_symbols(step.op)] if holds_unknown_size(step.op) else []
        stage = max([*waits, *(stages.get(slot, unfed.get(slot, 0)) for slot in step.inputs)], default=0)
        if step.op.new_sizes:
            deciding[stage].append(step)
            stages.update(dict.fromkeys(step.outputs, stage + 1))
            known_from = dict.fromkeys(step.op.new_sizes, stage + 1) | known_from
        elif stages.keys().isdisjoint(step.inputs):
            unfed.update(dict.fromkeys(step.outputs, stage))
        else:
            stages.update(dict.fromkeys(step.outputs, stage))
            written.update(dict.fromkeys(step.outputs, stage))

    segments: list[Segment] = []
    read_later = set(program.outputs)
    for stage in range(len(deciding), -1, -1):
        read = {slot for step in deciding.get(stage, ()) for slot in step.inputs}
        read_later |= read
        stored = (read if segments else read_later) - stages.keys()
        outputs = sorted(stored.union(slot for slot in read_later if written.get(slot) == stage))
        own = [step for step in program.steps if step.outputs[0] in unfed or written.get(step.outputs[0]) == stage]
        steps = needed_steps(own, outputs)
        feeds = sorted({s for step in steps for s in step.inputs if s in stages and written.get(s) != stage})
        read_later.update(feeds)
        symbols = unknown_symbols((*(program.specs[slot].shape for slot in feeds), *(step.op for step in steps)))
        part = replace(program, feeds=feeds, steps=steps, outputs=outputs)
        segments.append(Segment(part, sorted(symbols), deciding.get(stage, [])))
    return segments[::-1]


class _Whole:
    def __init__(self, compilation: OptimizedProgram) -> None:
        self.compilation = compilation
        self.executable = functools.lru_cache(MAX_PLANS)(
            lambda shapes, given: compilation.executable(shapes, dict(given))
        )


class SegmentedCompilation:
    """Stands in for a `Compilation`. A segment is compiled when it first runs, and planned once for each size."""

    def __init__(
        self, program: Program, backend: Backend, compile_segment: Callable[[Program], OptimizedProgram]
    ) -> None:
        self.program, self.backend, self.segments = program, backend, cut(program)
        segments = self.segments
        self._compiled = functools.cache(lambda number: compile_segment(segments[number].program))
        self._caches = [ExecutableCache() for _ in segments]
        self._assuming = functools.lru_cache(_MAX_GUESSES)(
            lambda sizes, may_stop: _Whole(compile_segment(assuming(program, dict(sizes), may_stop)))
        )

    def executable(self, shapes: Sequence[Shape], given: Mapping[str, Size] = {}) -> "SegmentedExecutable":
        return SegmentedExecutable(self, self.program.sizes(shapes, given))

    def repeat(self, executable: Executable, turns: Turns) -> Progress:
        """Sizes that a body computes are mostly the same in every turn, as that of `x[i : i + 1]` is.

        So after a turn has shown them, a body that was compiled whole for those sizes runs until they change.
        """
        deciding = [step.op for segment in self.segments for step in segment.deciding]
        if not all(isinstance(op, AsSizes) for op in deciding):
            return take_turns(executable, turns)
        assert isinstance(executable, SegmentedExecutable)
        progress, sizes, guesses = Progress(turns.carries, 0, True), dict[str, Size](), 0
        watched = functools.partial(executable, watch=lambda step, inputs, found: sizes.update(found))

        def advance(repeat: Callable[[Turns], Progress], most: int) -> bool:
            nonlocal progress
            carries, done, goes_on = repeat(turns.after(progress, most))
            progress = Progress(carries, progress.done + done, goes_on)
            return goes_on and progress.done < turns.number

        def assuming_sizes(rest: Turns) -> Progress:
            found = tuple([(name, int(sizes[name])) for op in deciding for name in op.new_sizes])
            whole = self._assuming(found, turns.may_stop)
            body = whole.executable(tuple([x.shape for x in rest.first_inputs]), tuple(executable.sizes.items()))
            return whole.compilation.repeat(body, rest._replace(may_stop=True, is_tentative=True))

        earlier = None
        while advance(functools.partial(take_turns, watched), 1):
            is_steady = earlier in (None, sizes) and (guesses := guesses + 1) <= _MAX_GUESSES
            if is_steady and not advance(assuming_sizes, turns.number):
                break
            earlier = sizes.copy()
        return progress

    def of_segment(self, number: int, feeds: Sequence[Array], sizes: Mapping[str, Size]) -> Executable:
        shapes = tuple([feed.shape for feed in feeds])
        given = {name: sizes[name] for name in self.segments[number].symbols if name in sizes}
        key = id(self), number, shapes, *given.values()
        return self._caches[number].get(key, lambda: self._compiled(number).executable(shapes, given))


class SegmentedExecutable:
    table_bytes = 0  # The segments' executables count for themselves.
    fallbacks: Sequence[str] = ()

    def __init__(self, compilation: SegmentedCompilation, sizes: Mapping[str, Size]) -> None:
        self.program, self._compilation, self.sizes = compilation.program, compilation, sizes

    def __call__(self, feeds: Sequence[Array], watch: Callable[..., object] | None = None) -> list[Array]:
        """The outputs. `watch` sees each segment's executable or deciding step, its inputs, and the sizes so far."""
        program, sizes = self.program, dict(self.sizes)
        values = dict(zip(program.feeds, feeds, strict=True))
        for number, (segment, _, deciding) in enumerate(self._compilation.segments):
            if segment.outputs:
                arrays = [values[slot] for slot in segment.feeds]
                executable = self._compilation.of_segment(number, arrays, sizes)
                values.update(zip(segment.outputs, executable(arrays), strict=True))
                if watch:
                    watch(executable, arrays, sizes)
            for op, inputs, outputs in deciding:
                op = Substitution(sizes)(op) if holds_unknown_size(op) else op
                results = as_tuple(op(*(arrays := [values[slot] for slot in inputs])))
                values.update(zip(outputs, results, strict=True))
                for name, size in new_sizes_of(op, [program.specs[slot] for slot in outputs], results).items():
                    if sizes.setdefault(name, size) != size:
                        raise ValueError(f"{op.label} finds {size} for the size {name}, but a feed has {sizes[name]}")
                if watch:
                    watch(Step(op, inputs, outputs), arrays, sizes)
        return owned([values[slot] for slot in program.outputs], borrowed=feeds)
