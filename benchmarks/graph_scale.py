"""Time each stage of a long chain's life, at two lengths, and follow memory over many training steps.

python benchmarks/graph_scale.py
"""

import argparse
import gc
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import stridewise as sw


def chain_seconds(length: int, path: Path) -> dict[str, float]:
    """Processor time by stage, for a chain of `length` ops, half of which bring a constant."""
    seconds = {}

    def timed(stage: str, action: Callable[[], Any]) -> Any:
        start = time.process_time()
        result = action()
        seconds[stage] = time.process_time() - start
        return result

    def build() -> Any:
        y = graph.placeholder("x", (None, 4), "float64")
        for _ in range(length // 2):
            y = np.sin(y) * 1.0001
        return y

    gc.collect()
    graph, feeds = sw.Graph(), {"x": np.ones((2, 4))}
    y = timed("build", build)
    graph.outputs = [y, *timed("differentiate", lambda: graph.gradients(y, "x"))]
    timed("first run", lambda: graph.run(feeds))
    timed("next run", lambda: graph.run(feeds))
    timed("save", lambda: graph.save(path))
    timed("load", lambda: sw.load(path))
    return seconds


def training_peaks(steps: int) -> list[int]:
    """The process's peak resident memory, in Linux's kB, after each tenth of `steps` training steps."""
    graph, rng, held = sw.Graph(), np.random.default_rng(0), []
    h = sw.layers.batch_norm(sw.layers.conv(graph.placeholder("x", (None, 1, 8, 8)), 4, 3))
    h = sw.layers.dropout(sw.max_pool(sw.relu(h), 2))
    logits = sw.layers.dense(h.reshape(h.shape[0], -1), 10)
    loss = sw.softmax_cross_entropy(logits, graph.placeholder("labels", (None,), "int64"))
    count = 4 * (steps // 10)
    data = {"x": rng.standard_normal((count, 1, 8, 8)), "labels": rng.integers(10, size=count)}
    note = [lambda training: held.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)]
    graph.fit(loss, data, optimizer=sw.optim.Adam(), epochs=10, batch_size=4, callbacks=note, progress=False)
    return held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=100_000, help="ops in the longer chain")
    parser.add_argument("--steps", type=int, default=10_000, help="training steps")
    options = parser.parse_args()
    print(f"peak kB after each tenth of {options.steps:,} training steps:", *training_peaks(options.steps), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for length in (options.length // 10, options.length):
            seconds = chain_seconds(length, path := Path(folder, "chain.safetensors"))
            stages = ", ".join(f"{stage} {value:.2f} s" for stage, value in seconds.items())
            print(f"{length:,} ops: {stages}; file {path.stat().st_size / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
