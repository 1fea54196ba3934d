"""Race single layers against PyTorch, ONNX Runtime and SciPy, in both layouts, forward and training.

A result that differs from a peer's stops the race. docs/performance.md gives the method.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from contestants import Layer
from timing import best_time, processor, ratio, take_turns


def peak_flops(dtype: str) -> float:
    """What the faster of NumPy's and PyTorch's large matrix products reaches."""
    a = np.ones((1536, 1536), dtype)
    runs = partial(torch.mm, torch.from_numpy(a), torch.from_numpy(a)), partial(np.matmul, a, a)
    return 2 * len(a) ** 3 / min(best_time(run, 1.0) for run in runs)


def require_same(got: np.ndarray, want: np.ndarray, what: str) -> None:
    tolerance = 1e-4 if want.dtype == np.float32 else 1e-11
    if got.shape != want.shape or got.dtype != want.dtype or not abs(got - want).max() <= tolerance * abs(want).max():
        raise SystemExit(f"the result differs from that of {what}")


def race(layer: Layer, peak: float, rounds: int) -> Iterator[dict[str, Any]]:
    libraries = {"stridewise": layer.stridewise(), "torch": layer.torch(), "onnxruntime": layer.onnxruntime()}
    for mode in ("fwd", "train"):
        runs = {name: passes[mode] for name, passes in libraries.items() if mode in passes}
        ours: Any = runs["stridewise"]()
        for position, (got, want) in enumerate(zip(ours, runs["torch"](), strict=True)):
            require_same(got, (want.movedim(1, -1) if layer.channels_last and position == 0 else want).numpy(), "torch")
        for name, run in layer.scipy().items() if mode == "fwd" else ():
            require_same(ours[0].squeeze(), run(), name)
            runs[name] = run
        times = take_turns(runs, rounds)
        medians = {name: statistics.median(each) for name, each in times.items()}
        peer = min((name for name in runs if name != "stridewise"), key=medians.__getitem__)
        # A copy of as many bytes meets the same caches as the layer does.
        halves = torch.ones(2, layer.bytes(mode == "train") // 8)
        # PyTorch's threads now and then stall for milliseconds, which NumPy's plain copy bounds.
        copies = partial(halves[0].copy_, halves[1]), partial(np.copyto, *halves.numpy())
        limit = max(layer.flops(mode == "train") / peak, min(best_time(copy, 0.03) for copy in copies))
        yield {
            "group": layer.entry["group"],
            "name": layer.entry["name"],
            "channels": "last" if layer.channels_last else "first",
            "pass": mode,
            "ms": {name: 1e3 * seconds for name, seconds in medians.items()},
            "speedup": ratio(times[peer], times["stridewise"]),
            "share_of_limit": limit / medians["stridewise"],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=Path, default=Path(__file__).with_name("layers.json"))
    parser.add_argument("--only", default="", help="only layers whose group or name contains this")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="write every row here, for report.py")
    options = parser.parse_args()

    peaks = {dtype: peak_flops(dtype) for dtype in ("float32", "float64")}
    print(f"{processor()}, {torch.get_num_threads()} threads, {peaks['float32'] / 1e9:.0f} GFLOP/s in float32")
    rows = []
    for entry in json.loads(options.workloads.read_text()):
        if options.only not in f"{entry['group']} {entry['name']}":
            continue
        for channels_last in (False, True):
            for row in race(Layer(entry, channels_last), peaks[entry.get("dtype", "float32")], options.rounds):
                rows.append(row)
                times = "  ".join(f"{name} {ms:.2f} ms" for name, ms in row["ms"].items())
                title = "{group:<11}{name:<22}{channels:<6}{pass:<6}{speedup:6.2f}x {share_of_limit:5.0%} of the limit"
                print(title.format(**row), times, sep="  ", flush=True)
    for group in dict.fromkeys(row["group"] for row in rows):
        speedups = [row["speedup"] for row in rows if row["group"] == group]
        print(f"{group}: {statistics.geometric_mean(speedups):.2f}x geometric mean, {min(speedups):.2f}x worst")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
