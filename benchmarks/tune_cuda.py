"""Time each pass of the dense layers on a GPU with every tile and several splits, against the model's choice.

The times are the card's own, without the launch. `--save` writes them all, for fitting the constants of tiling.py.
"""

import argparse
import json
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import stridewise as sw
from stridewise.backends.cuda import dense, lowerings, tiling
from stridewise.core import op
from stridewise.ops.window.problems import ConvProblem

PASSES = ("conv", "conv_input_grad", "conv_weight_grad")
SPIN = 'extern "C" __global__ void spin() { for (long long end = clock64() + 400000; clock64() < end;); }'


def problems(workloads: Path, batch_factors: list[int]) -> Iterator[tuple[str, ConvProblem]]:
    """What the layers ask of the back end."""
    import cupy

    found: list[ConvProblem] = []
    planned = dense.conv_weight_grad
    dense.conv_weight_grad = lambda xp, problem, count: found.append(problem) or planned(xp, problem, count)
    for entry in json.loads(workloads.read_text()):
        if "w" in entry and entry["w"][1] > 1:
            x, w = (cupy.zeros(entry[name], entry.get("dtype", "float32")) for name in "xw")
            window = {key: entry[key] for key in ("stride", "padding", "dilation", "groups") if key in entry}
            sw.grad(lambda w: getattr(sw, entry["op"])(x, w, **window).sum())(w)  # noqa: B023
            for factor in batch_factors:
                for last in (False, True):
                    name = f"{entry['group']} {entry['name']} x{factor} {'last' if last else 'first'}"
                    yield name, found[-1]._replace(batch=factor * found[-1].batch, channels_last=last)
            op._kernels.clear()


def prepared(problem: ConvProblem, name: str, choose: Callable[..., tuple[tiling.Tile, int]]) -> Callable[[], Any]:
    import cupy

    model, tiling.choose = tiling.choose, choose
    kernel = getattr(dense, name)(cupy, problem, lowerings.processors(cupy, cupy.cuda.runtime.getDevice()))
    tiling.choose = model
    x, y, w = problem.x_shape, problem.y_shape, problem.w_shape
    arrays = [cupy.ones(shape, problem.dtype) for shape in ((x, w), (y, w), (x, y))[PASSES.index(name)]]
    return lambda: kernel(*arrays)


def question(problem: ConvProblem, name: str) -> tuple[Any, ...]:
    """The arguments with which this pass calls the model."""
    asked, model = [], tiling.choose
    prepared(problem, name, lambda *arguments: asked.append(arguments) or model(*arguments))
    return asked[0]


def compile_tile(job: tuple[ConvProblem, str, tiling.Tile]) -> None:
    """CuPy keeps what it has compiled on disk."""
    problem, name, tile = job
    if tiling.panel_depth(tile, *question(problem, name)[2:4]):
        prepared(problem, name, lambda *_: (tile, 2))()


def microseconds(run: Callable[[], Any], spin: Any) -> float:
    import cupy

    run()
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    spin((1,), (1,), ())  # The launches are queued while the card is busy.
    start.record()
    run()
    end.record()
    end.synchronize()
    return 1e3 * cupy.cuda.get_elapsed_time(start, end)


def candidates(shape: tiling.Shape, size: int, itemsize: int, entry_bytes: int, processors: int) -> Iterator[Any]:
    for tile in tiling.TILES:
        if tiling.panel_depth(tile, itemsize, entry_bytes) and shape.rows / 32 <= tile.rows <= max(2 * shape.rows, 16):
            blocks = shape.groups * -(-shape.rows // tile.rows) * -(-shape.columns // tile.columns)
            for parts in {max(each * processors // blocks, 1) for each in (0, 1, 2, 3, 4, 6, 8, 12, 16)}:
                fits = parts == 1 or parts * size * itemsize <= tiling.MAX_PART_BYTES
                if fits and (parts == 1 or shape.depth // parts >= 32) and shape.depth // parts <= 16384:
                    yield tile, parts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=Path, default=Path(__file__).with_name("layers.json"))
    parser.add_argument("--batch-factors", type=int, nargs="+", default=[8])
    parser.add_argument("--save", type=Path)
    options = parser.parse_args()
    import cupy

    layers, spin = list(problems(options.workloads, options.batch_factors)), cupy.RawKernel(SPIN, "spin")
    kinds = {(len(p.axes), p.dtype, p.channels_last): p._replace(batch=1) for _, p in layers}.values()
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.map(compile_tile, [(p, name, tile) for p in kinds for tile in tiling.TILES for name in PASSES[::2]], 1)
    rows, shares = [], []
    for title, problem in layers:
        for name in PASSES:
            asked = question(problem, name)
            chosen = tiling.choose(*asked)
            times = {
                choice: microseconds(prepared(problem, name, lambda *_, choice=choice: choice), spin)
                for choice in {chosen, *candidates(*asked)}
            }
            best = min(times, key=times.__getitem__)
            shares.append(times[best] / times[chosen])
            figures = (f"{tile[:4]} in {parts}: {times[tile, parts]:.0f} us" for tile, parts in (chosen, best))
            print(f"{title:<40}{name:<18}", " best ".join(figures), flush=True)
            rows.append({"layer": title, "pass": name, "asked": asked, "times": list(times.items())})
    print(f"the chosen run at {statistics.geometric_mean(shares):.2f} of the best speed, at worst {min(shares):.2f}")
    if options.save:
        options.save.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
