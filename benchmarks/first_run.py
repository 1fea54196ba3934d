"""What one library's first results cost, in a process of its own. race_models.py runs this and reads its JSON."""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def peak_megabytes() -> float:
    # Linux's own count. getrusage would report the parent's peak, which a child inherits.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def loader(library: str, threads: int) -> Callable[[str], Callable[[dict[str, Any]], Any]]:
    """From a path to a function of the feeds. Importing is not timed."""
    if library == "stridewise":
        import stridewise.onnx

        return lambda path: stridewise.onnx.load(path).run
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3

    def load(path: str) -> Callable[[dict[str, Any]], Any]:
        session = onnxruntime.InferenceSession(path, options)
        return lambda feeds: session.run(None, feeds)

    return load


def main(threads: str, model: str, feeds_file: str, library: str, widths: str) -> None:
    load, feeds = loader(library, int(threads)), dict(np.load(feeds_file))
    start = time.perf_counter()
    run = load(model)
    run(feeds)
    figures = {"first_ms": 1e3 * (time.perf_counter() - start)}
    for _ in range(3):
        run(feeds)
    figures["peak_mb"] = peak_megabytes()
    ratios = []
    for width in json.loads(widths):
        cut = {name: np.ascontiguousarray(array[:1, ..., :width]) for name, array in feeds.items()}
        first, *later = (seconds(lambda cut=cut: run(cut)) for _ in range(6))  # type: ignore[misc]
        ratios.append(first / statistics.median(later))
    print(json.dumps(figures | {"new_size_runs": ratios}))


if __name__ == "__main__":
    main(*sys.argv[1:])
