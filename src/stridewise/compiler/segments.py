"""Programs in which values decide sizes. They are cut at those steps, and each segment is compiled on its own."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stridewise.compiler.executables import Compiles, Executable, ExecutableCache
from stridewise.compiler.ownership import owned
from stridewise.compiler.program import Program
from stridewise.core.backend import Array, Backend
from stridewise.core.dims import Shape, Size
from stridewise.core.op import as_tuple
from stridewise.ir.function import Step, needed_steps
from stridewise.ir.sizes import Substitution, holds_unknown_size, new_sizes_of, unknown_symbols
from stridewise.ops.control.bodies import Progress, Turns, take_turns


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


class SegmentedCompilation:
    """Stands in for a `Compilation`. A segment is compiled when it first runs, and planned once for each size."""

    def __init__(self, program: Program, backend: Backend, compile_segment: Callable[[Program], Compiles]) -> None:
        self.program, self.backend, self.segments = program, backend, cut(program)
        segments = self.segments
        self._compiled = functools.cache(lambda number: compile_segment(segments[number].program))
        self._caches = [ExecutableCache() for _ in segments]

    def executable(self, shapes: Sequence[Shape], given: Mapping[str, Size] = {}) -> "SegmentedExecutable":
        return SegmentedExecutable(self, self.program.sizes(shapes, given))

    def repeat(self, executable: Executable, turns: Turns) -> Progress:
        return take_turns(executable, turns)

    def of_segment(self, number: int, feeds: Sequence[Array], sizes: Mapping[str, Size]) -> Executable:
        shapes = tuple([feed.shape for feed in feeds])
        given = {name: sizes[name] for name in self.segments[number].symbols if name in sizes}
        key = id(self), number, shapes, *given.values()
        return self._caches[number].get(key, lambda: self._compiled(number).executable(shapes, given))


class SegmentedExecutable:
    table_bytes = 0  # The segments' executables count for themselves.
    fallbacks: Sequence[str] = ()

    def __init__(self, compilation: SegmentedCompilation, sizes: Mapping[str, Size]) -> None:
        self.program, self._compilation, self._sizes = compilation.program, compilation, sizes

    def __call__(self, feeds: Sequence[Array], watch: Callable[..., object] | None = None) -> list[Array]:
        """The outputs. `watch` sees each segment's executable or deciding step, its inputs, and the sizes so far."""
        program, sizes = self.program, dict(self._sizes)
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
