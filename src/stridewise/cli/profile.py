"""Time each op of a model, with its algorithm and GFLOP/s.

A placeholder without a feed gets seeded noise, at a batch of 1 unless --shape says otherwise.

examples:
  stridewise profile model.onnx --shape 8,3,224,224 --top 10
  stridewise profile model.safetensors batch.npz --threads 1
"""

import argparse
import statistics
import time
import timeit
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.backends.cpu import native
from stridewise.backends.cpu.plans.executable import CpuExecutable
from stridewise.builder.nodes import GraphNode, cast_feeds
from stridewise.cli import arrays, models
from stridewise.cli.options import add_settings, positive
from stridewise.cli.terminal import counted, print_json, table, wrapped
from stridewise.compiler.executables import Executable
from stridewise.compiler.segments import SegmentedExecutable
from stridewise.core.backend import HOST, Array, backend_on
from stridewise.core.dims import Shape, Size, known
from stridewise.core.dtypes import is_inexact
from stridewise.core.settings import config, override
from stridewise.core.values import spec_of
from stridewise.graph import Graph
from stridewise.ir.function import Step
from stridewise.ir.sizes import Substitution, bind_sizes, symbol_name

TIMING = ("ms", "share", "GFLOP/s")


class StepProfile(NamedTuple):
    name: str  # Of the node that the step's first result stands for.
    label: str  # Of the op, or of those that were fused, joined by "+".
    algorithm: str
    shape: tuple[int, ...]  # The node's. In memory, the channels may have moved.
    flops: int
    seconds: float  # The median of the runs.


class Profile(NamedTuple):
    steps: list[StepProfile]
    fallbacks: Sequence[str]  # Why these feeds did not get the plan that serves every size.


def profile(
    outputs: Sequence[GraphNode], feeds: Mapping[GraphNode, Array], runs: int = 5, training: bool = False
) -> Profile:
    """Time the steps that compute `outputs` on the CPU, from feeds of their placeholders' dtypes. No state changes."""
    graph, steps, fallbacks = outputs[0].graph, list[StepProfile](), list[str]()

    def measure(part: Executable | Step, arrays: Sequence[Array], found: Mapping[str, Size]) -> None:
        sizes = Substitution(found)
        if isinstance(part, Step):
            node, specs = graph[executable.program.names[part.outputs[0]]], list(map(spec_of, arrays))
            seconds = statistics.median(timeit.repeat(lambda: part.op(*arrays), repeat=runs, number=1))
            names = node.name, part.op.label, backend_on("profile", HOST).kernel(part.op, *specs).algorithm
            steps.append(StepProfile(*names, sizes(node.shape), 0, seconds))
            return
        if not isinstance(part, CpuExecutable):
            raise ValueError("; ".join(["profile: only an optimised run on the CPU can be timed", *part.fallbacks]))
        _, *timings = (part.seconds(arrays) for _ in range(runs + 1))
        program = part.buffers.program
        for number, kernel, *times in zip(part.buffers.numbers, part.kernels, *timings, strict=True):
            op, inputs, (result, *_) = program.steps[number]
            node, flops = graph[program.names[result]], sizes(op).flops(*[sizes(program.specs[s]) for s in inputs])
            names = node.name, op.label, kernel.algorithm
            steps.append(StepProfile(*names, sizes(node.shape), flops, statistics.median(times)))
        fallbacks.extend(part.fallbacks)

    with override(optimize=True):
        executable = graph.runner.executable(outputs, feeds, training)
        if isinstance(executable, SegmentedExecutable):
            executable(list(feeds.values()), measure)
        else:
            measure(executable, list(feeds.values()), bind_sizes({node: x.shape for node, x in feeds.items()}))
    return Profile(steps, fallbacks)


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    arrays.add_feeds(parser)
    models.add_nodes(parser, "time what this node needs")
    parser.add_argument("--runs", type=positive, default=10, metavar="N", help="take the median of N runs (10)")
    parser.add_argument("--top", type=positive, metavar="N", help="list only the N slowest steps")
    add_settings(parser)


def execute(options: argparse.Namespace) -> int:
    graph = models.load_model(options, takes_sizes=True)
    nodes = models.chosen_nodes(graph, options.node)
    feeds = _feeds(graph, models.needed_placeholders(graph, nodes), options)
    with config(threads=options.threads, exact=options.exact):
        steps, fallbacks = profile(nodes, feeds, options.runs, graph.training)
        seconds = statistics.median(_time_run(graph, feeds, nodes) for _ in range(options.runs))
        threads = native.threads()

    listed = steps if options.top is None else _slowest(steps)[: options.top]
    flops = sum(step.flops for step in steps)
    if options.json:
        shapes = {node.name: array.shape for node, array in feeds.items()}
        whole = {"feeds": shapes, "threads": threads, "runs": options.runs, **_rates(flops, seconds)}
        print_json(whole | {"fallbacks": fallbacks, "steps": list(map(_as_json, listed))})
        return 0
    _show_steps(listed, steps)
    for reason in fallbacks:
        print(wrapped(reason, "fall-back: "))
    print(wrapped(", ".join(f"{node.name} {array.shape}" for node, array in feeds.items()) or "none", "feeds: "))
    print(
        wrapped(
            f"{1e3 * seconds:.3f} ms at {flops / seconds / 1e9:.1f} GFLOP/s, on {counted(threads, 'thread')} "
            f"(median of {options.runs})",
            "whole run: ",
        )
    )
    return 0


def _feeds(graph: Graph, needed: Sequence[GraphNode], options: argparse.Namespace) -> dict[GraphNode, Array]:
    read = arrays.read_feeds(graph, [arrays.parse_source(graph, text) for text in options.feeds], needed)
    shapes = models.given_shapes(graph, options.shape, needed)
    for node, array in read.items():
        if shapes.setdefault(node, array.shape) != array.shape:
            raise ValueError(f"the feed for {node.name!r} has shape {array.shape}, not that of --shape; keep one")
    rng = np.random.default_rng(0)
    made = {node: _noise(rng, node, shape) for node, shape in _all_shapes(needed, shapes).items() if node not in read}
    return cast_feeds(graph.match_feeds(read | made, "profile"))


def _all_shapes(needed: Sequence[GraphNode], given: Mapping[GraphNode, Shape]) -> dict[GraphNode, Shape]:
    """Placeholders whose batch is not given take that of another, or 1."""
    sizes = bind_sizes(given)
    batch = next((shape[0] for node, shape in given.items() if shape and symbol_name(node.shape[0])), 1)
    batches = {name: batch for node in needed if node.ndim and (name := symbol_name(node.shape[0]))}
    substitution = Substitution(batches | sizes)
    shapes = {node: substitution(node.shape) for node in needed} | dict(given)
    if unknown := [node for node, shape in shapes.items() if not all(isinstance(size, int) for size in shape)]:
        hints = " ".join(map(models.shape_hint, unknown))
        raise ValueError(f"the model leaves sizes open; give a feed, or fill in {hints}")
    return shapes


def _noise(rng: np.random.Generator, node: GraphNode, shape: Shape) -> Array:
    """Integers are zeros, which are valid as labels and as indices."""
    return rng.random(known(shape), np.float32) if is_inexact(node.dtype) else np.zeros(known(shape), node.dtype)


def _time_run(graph: Graph, feeds: Mapping[GraphNode, Array], nodes: Sequence[GraphNode]) -> float:
    start = time.perf_counter()
    graph.run(feeds, nodes)
    return time.perf_counter() - start


def _slowest(steps: Sequence[StepProfile]) -> list[StepProfile]:
    return sorted(steps, key=lambda step: -step.seconds)


def _rates(flops: int, seconds: float) -> dict[str, Any]:
    return {"seconds": seconds, "flops": flops, "gflops_per_second": flops / seconds / 1e9 if seconds else None}


def _as_json(step: StepProfile) -> dict[str, Any]:
    facts = {"name": step.name, "op": step.label, "algorithm": step.algorithm, "shape": step.shape}
    return facts | _rates(step.flops, step.seconds)


def _show_steps(listed: Sequence[StepProfile], steps: Sequence[StepProfile]) -> None:
    """The `listed` steps, then the sums of all `steps` by op."""
    total = sum(step.seconds for step in steps)

    def timing(group: Sequence[StepProfile]) -> tuple[str, ...]:
        seconds, flops = sum(step.seconds for step in group), sum(step.flops for step in group)
        rate = f"{flops / seconds / 1e9:.1f}" if flops and seconds else ""
        return f"{1e3 * seconds:.3f}", f"{seconds / total:.1%}" if total else "", rate

    rows = [(step.name, step.label, step.algorithm, str(step.shape), *timing([step])) for step in listed]
    print(table(("name", "op", "algorithm", "shape", *TIMING), rows, TIMING, spare=["shape", "share", "name"]) + "\n")
    by_op: dict[str, list[StepProfile]] = {}
    for step in steps:
        by_op.setdefault(step.label.partition("+")[0], []).append(step)
    ranked = sorted(by_op.items(), key=lambda item: -sum(step.seconds for step in item[1]))
    rows = [(op, str(len(group)), *timing(group)) for op, group in (*ranked, ("all", steps))]
    print(table(("op", "steps", *TIMING), rows, ("steps", *TIMING), spare=["steps"]) + "\n")
