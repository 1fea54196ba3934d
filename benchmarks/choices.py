"""Race the algorithm that is chosen for each layer and pass against every one that can be forced.

A ratio above 1 is time that the cost models of native/tuning.h lose. docs/kernels.md gives the method.
"""

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from contestants import Layer
from timing import Run, processor, ratio

import stridewise as sw
from stridewise.backends.cpu import cpu_backend
from stridewise.core.settings import override
from stridewise.core.values import spec_of

CONVOLUTIONS = ["direct-channels", "direct-groups", "direct-boxes", "direct-rows", "direct-clipped"]
CONVOLUTIONS += ["direct-flat", "depthwise", "depthwise-ring", "winograd-4", "winograd-6", "winograd-8", "fft"]
CONVOLUTIONS += ["direct-blocks"]
POOLS = ["walked", "rows", "flat", "tiled-groups", "tiled-boxes"]

# An algorithm whose first call takes so many times the chosen one's is not raced.
HOPELESS = 3


def passes(layer: Layer) -> Iterator[tuple[str, Any, list[np.ndarray]]]:
    """The forward op and those that give the gradients, each with its inputs."""
    graph = sw.Graph()
    arrays = dict(zip(("x", "w"), (layer.x, *layer.weights), strict=False))
    inputs = [graph.placeholder(name, array.shape, array.dtype) for name, array in arrays.items()]
    y = layer.apply(*inputs)
    dy = graph.placeholder("dy", y.shape, y.dtype)
    gradients = y.call.op.grad([True] * len(inputs), dy, y, *inputs)
    for name, node in zip(("fwd", "dx", "dw"), (y, *gradients), strict=False):
        yield name, node.call.op, [source.eval({**arrays, "dy": layer.dy}) for source in node.call.inputs]


def runs_by_algorithm(op: Any, arrays: list[np.ndarray], algorithms: list[str]) -> dict[str, Run]:
    """The chosen one comes first. Forcing one that does not apply gives a repeat, which is dropped."""
    runs: dict[str, Run] = {}
    for algorithm in ("", *algorithms):
        with override(algorithm=algorithm):
            kernel = op.kernel_for(cpu_backend(), [spec_of(array) for array in arrays])
        runs.setdefault(kernel.algorithm, partial(kernel, *arrays))
    return runs


def seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def race(runs: dict[str, Run], rounds: int) -> tuple[str, float]:
    """The fastest algorithm, and the chosen one's time over its time."""
    chosen = next(iter(runs))
    first = {name: seconds(run) for name, run in runs.items()}
    hopeful = {name: run for name, run in runs.items() if first[name] <= HOPELESS * first[chosen]}
    by_round = [{name: min(seconds(run), seconds(run)) for name, run in hopeful.items()} for _ in range(rounds)]
    times = {name: [each[name] for each in by_round] for name in hopeful}
    ratios = {name: ratio(times[chosen], times[name]) for name in times}
    return max(ratios.items(), key=lambda item: item[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=Path, default=Path(__file__).with_name("layers.json"))
    parser.add_argument("--only", default="", help="only layers whose group or name contains this")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    print(f"{processor()}\n{'layer':<24}{'channels':<9}{'pass':<5}{'chosen':<22}{'best':<22}ratio")
    rows = []
    for entry in json.loads(options.workloads.read_text()):
        if options.only not in f"{entry['group']} {entry['name']}":
            continue
        for layout in ("first", "last"):
            for name, op, arrays in passes(Layer(entry, layout == "last")):
                runs = runs_by_algorithm(op, arrays, CONVOLUTIONS if "w" in entry else POOLS)
                if len(runs) == 1:
                    continue
                best, loss = race(runs, options.rounds)
                rows.append(
                    (loss, f"{entry['name']:<24}{layout:<9}{name:<5}{next(iter(runs)):<22}{best:<22}{loss:.2f}")
                )
                print(rows[-1][1], flush=True)
    mean = statistics.geometric_mean(loss for loss, _ in rows)
    print(f"\n{len(rows)} rows, with a geometric mean of {mean:.3f}. The worst:")
    print("\n".join(row for _, row in sorted(rows, reverse=True)[:5]))


if __name__ == "__main__":
    main()
