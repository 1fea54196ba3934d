"""Race single layers against PyTorch's CUDA ops, at larger batches, in both layouts, forward and training.

Both libraries work on the same device memory, in full float32. A result that differs from PyTorch's stops the race.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from timing import Run, ratio, take_turns

# Calls between two waits for the device, so that launching one overlaps running another.
CALLS = 10


def require_gpu() -> None:
    try:
        import cupy
        import torch

        cupy.zeros(1).get()
        torch.zeros(1, device="cuda")
    except Exception as error:  # Each library has types of its own for a missing driver and a missing card.
        raise SystemExit(f"no layer was run, since the race needs CuPy, PyTorch and a GPU: {error!r}") from None


def waited_for(run: Run) -> Run:
    import torch

    def calls() -> None:
        for _ in range(CALLS):
            run()
        torch.cuda.synchronize()

    return calls


def race(entry: dict[str, Any], channels_last: bool, rounds: int) -> Iterator[tuple[str, dict[str, list[float]]]]:
    """Each pass, with both libraries' times for it."""
    import cupy
    import torch
    from contestants import Layer

    layer = Layer(entry, channels_last)
    layer.x, layer.dy, *layer.weights = map(cupy.asarray, (layer.x, layer.dy, *layer.weights))
    ours, theirs = layer.stridewise(), layer.torch()
    for mode in ours:
        results: Any = zip(ours[mode](), theirs[mode](), strict=True)  # type: ignore[call-overload]
        for position, (array, want) in enumerate(results):
            got = torch.from_dlpack(array)
            want = want.movedim(1, -1) if channels_last and position == 0 else want
            tolerance = 1e-3 if want.dtype == torch.float32 else 1e-10
            if got.shape != want.shape or not (got - want).abs().max() <= tolerance * want.abs().max():
                raise SystemExit(f"{entry['name']}: the result differs from PyTorch's")
        yield mode, take_turns({"stridewise": waited_for(ours[mode]), "torch": waited_for(theirs[mode])}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=Path, default=Path(__file__).with_name("layers.json"))
    parser.add_argument("--only", default="", help="only layers whose group or name contains this")
    parser.add_argument("--batch-factor", type=int, default=8, help="multiply each layer's batch by this")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    require_gpu()
    import torch

    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, batches times {options.batch_factor}")
    speedups: dict[str, list[float]] = {}
    for entry in json.loads(options.workloads.read_text()):
        if options.only not in f"{entry['group']} {entry['name']}":
            continue
        entry["x"][0] *= options.batch_factor
        for channels in ("first", "last"):
            for mode, times in race(entry, channels == "last", options.rounds):
                speedups.setdefault(entry["group"], []).append(speedup := ratio(times["torch"], times["stridewise"]))
                figures = (f"{name} {1e3 * statistics.median(each) / CALLS:.3f} ms" for name, each in times.items())
                title = f"{entry['group']:<11}{entry['name']:<22}{channels:<6}{mode:<6}{speedup:6.2f}x"
                print(title, *figures, sep="  ", flush=True)
    for group, each in speedups.items():
        print(f"{group}: {statistics.geometric_mean(each):.2f}x geometric mean, {min(each):.2f}x worst")


if __name__ == "__main__":
    main()
