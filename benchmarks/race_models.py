"""Race whole networks: `infer` against ONNX Runtime and OpenVINO, `train` against PyTorch in both memory formats.

`int8` races the files that ONNX Runtime's quantiser makes, and compares that quantiser's error with ours.
`start` and `memory` use a fresh process for each library, on Linux. `start` measures the time from loading a
model to its first result, peak memory, and the cost of a new input size; `memory` a training step's peak.
A result that differs from a peer's stops the race.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from first_run import loader, peak_megabytes
from networks import CACHE, INFERENCE, TRAINING, Layers, Network
from onnxruntime import quantization
from timing import Run, processor, ratio, take_turns

import stridewise as sw

Shape = tuple[int, ...]

TRAINERS = ("stridewise", "torch", "torch-nhwc")

START_ROUNDS = 3


def require_close(got: np.ndarray, want: np.ndarray, tolerance: float, what: str) -> None:
    allowed = tolerance * np.linalg.norm(want) + 1e-7 * np.sqrt(want.size)
    if got.shape != want.shape or not np.linalg.norm(got - want) <= allowed:
        raise SystemExit(f"{what} differs from the peer's")


def feeds_for(path: Path, shape: Shape) -> tuple[dict[str, np.ndarray], bool]:
    """The model's input, and whether its width is free."""
    (source,) = onnxruntime.InferenceSession(path).get_inputs()
    rng, is_free = np.random.default_rng(0), not isinstance(source.shape[-1], int) or source.shape[-1] < 0
    if source.type != "tensor(float)":
        return {source.name: rng.integers(256, size=shape, dtype=np.int32)}, is_free
    # Rows of dark strokes on white, since a text detector sees nothing in noise.
    rows, columns = np.ogrid[: shape[-2], : shape[-1]]
    ink = (rows % 48 > 12) & (rows % 48 < 36) & ((columns + rows // 4) % 9 < 3)
    return {source.name: (0.9 - 1.8 * ink + 0.1 * rng.random(shape)).astype(np.float32)}, is_free


def inference_runs(path: Path, shape: Shape, checked: bool = True) -> dict[str, Run]:
    feeds, threads = feeds_for(path, shape)[0], torch.get_num_threads()
    runs: dict[str, Any] = {
        name: partial(loader(name, threads)(str(path)), feeds) for name in ("stridewise", "onnxruntime")
    }
    if checked:
        for (name, got), want in zip(runs["stridewise"]().items(), runs["onnxruntime"](), strict=True):
            require_close(got, want, 1e-3, f"{path.name}: {name}")
    if importlib.util.find_spec("openvino"):
        import openvino

        model = openvino.Core().read_model(path)
        model.reshape(list(shape))
        runs["openvino"] = partial(openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}), feeds)
    return runs


def int8_runs(path: Path, shape: Shape) -> dict[str, Run]:
    """The peers may saturate without VNNI, so the reference is ONNX Runtime with none of its fused kernels."""
    feeds, theirs, ours = feeds_for(path, shape)[0], CACHE / "theirs.onnx", CACHE / "ours.onnx"

    class Reader(quantization.CalibrationDataReader):
        get_next = partial(next, iter([feeds]), None)

    CACHE.mkdir(exist_ok=True)
    quantization.quant_pre_process(path, theirs, skip_symbolic_shape=True)
    quantization.quantize_static(
        theirs, theirs, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    graph, unfused = sw.onnx.load(path), onnxruntime.SessionOptions()
    sw.onnx.save(sw.quantize(graph, feeds, progress=False), ours)
    unfused.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    exact, *rounded = (onnxruntime.InferenceSession(f, unfused).run(None, feeds)[0] for f in (path, theirs, ours))
    runs: dict[str, Any] = inference_runs(theirs, shape, checked=False)
    # One rounding that falls the other way grows through the layers.
    require_close(next(iter(runs["stridewise"]().values())), rounded[0], 0.25, path.name)
    errors = [np.linalg.norm(result - exact) / np.linalg.norm(exact) for result in rounded]
    size = ours.stat().st_size / path.stat().st_size
    print(f"sw.quantize: error {errors[1]:.2%} against ONNX Runtime's {errors[0]:.2%}, in {size:.0%} of the bytes")
    return runs | {"stridewise-float32": partial(graph.run, feeds)}


def training_run(trainer: str, network: Network, shape: Shape) -> Run:
    """One batch's loss and gradients, with batch statistics. It gives the gradients."""
    rng, parameters = np.random.default_rng(0), list[Any]()
    images = rng.standard_normal(shape, np.float32)
    places = network(Layers("torch", parameters, training=True), torch.from_numpy(images[:1])).shape[2:]
    labels = rng.integers(10, size=(shape[0], *places))

    def loss(parameters: list[Any], images: Any, labels: Any) -> Any:
        layers = Layers(trainer.partition("-")[0], parameters, training=True)
        return layers.loss(network(layers, images), labels)

    if trainer == "stridewise":
        step, arrays = sw.jit(sw.value_and_grad(loss)), [parameter.numpy() for parameter in parameters]
        return lambda: step(arrays, images, labels)[1]
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d} if trainer == "torch-nhwc" else {}
    tensors = (torch.from_numpy(images), *parameters)
    x, *leaves = (t.contiguous(memory_format=layouts.get(t.ndim, torch.contiguous_format)) for t in tensors)
    leaves = [leaf.requires_grad_() for leaf in leaves]
    return lambda: torch.autograd.grad(loss(leaves, x, torch.from_numpy(labels)), leaves)


def training_runs(network: Network, shape: Shape) -> dict[str, Run]:
    runs: dict[str, Any] = {trainer: training_run(trainer, network, shape) for trainer in TRAINERS}
    for number, (got, want) in enumerate(zip(runs["stridewise"](), runs["torch"](), strict=True)):
        # Rounding flips a few ReLUs, and each flip moves the gradients before it.
        require_close(got, want.numpy(), 5e-2, f"{network.__name__}: gradient {number}")
    return runs


def race(races: Iterator[tuple[str, dict[str, Run]]]) -> None:
    speedups = []
    for title, runs in races:
        times = take_turns(runs, seconds=0.2)
        medians = {name: statistics.median(each) for name, each in times.items()}
        peer = min((name for name in medians if not name.startswith("stridewise")), key=medians.__getitem__)
        speedups.append(ratio(times[peer], times["stridewise"]))
        figures = (f"{name} {1e3 * seconds:.2f} ms" for name, seconds in medians.items())
        print(f"{title:<36}{speedups[-1]:5.2f}x", *figures, sep="  ", flush=True)
    print(f"geometric mean {statistics.geometric_mean(speedups):.2f}x, worst {min(speedups):.2f}x")


def in_fresh_process(script: Path, *arguments: object) -> Any:
    command = [sys.executable, script, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def report_start(title: str, path: Path, shape: Shape) -> None:
    feeds, is_free = feeds_for(path, shape)
    # Detectors need a multiple of 32, and lines of text may have any width.
    step = 32 if shape[-2] == shape[-1] else 8
    widths = [width for width in range(shape[-1] - step, shape[-1] // 3, -step)[:9] if is_free]
    with tempfile.TemporaryDirectory() as folder:
        np.savez(saved := Path(folder) / "feeds.npz", **feeds)  # type: ignore[arg-type]
        script = Path(__file__).with_name("first_run.py")
        start = partial(in_fresh_process, script, torch.get_num_threads(), path, saved)
        rounds = [(start("stridewise", widths), start("onnxruntime", [])) for _ in range(START_ROUNDS)]
    ours, peer = zip(*rounds, strict=True)

    def compared(key: str, unit: str) -> str:
        own, other = ([each[key] for each in results] for results in (ours, peer))
        return f"{statistics.median(own):.0f} {unit}, {ratio(own, other):.2f} of onnxruntime's"

    costs = [statistics.median(each) for each in zip(*(result["new_size_runs"] for result in ours), strict=True)]
    print(
        f"{title:<36}first result {compared('first_ms', 'ms')}",
        f"peak {compared('peak_mb', 'MB')}",
        f"a new width takes {statistics.median(costs):.1f} runs, and {max(costs):.1f} at worst of {len(costs)}"
        if costs
        else "one width",
        sep="; ",
        flush=True,
    )


def report_memory(network: Network, shape: Shape) -> None:
    """Every process imports the same libraries, so the peaks differ only by what a step needs."""
    command = Path(__file__), "memory", "--only", network.__name__, "--trainer"
    peaks = (f"{trainer} {in_fresh_process(*command, trainer):.0f} MB" for trainer in TRAINERS)
    print(f"{f'{network.__name__} {shape}':<36}", *peaks, sep="  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["infer", "int8", "train", "start", "memory"])
    parser.add_argument("models", nargs="*", metavar="FILE:SHAPE", help="in place of the usual, as m.onnx:1,3,224,224")
    parser.add_argument("--only", default="", help="only networks whose name contains this")
    parser.add_argument("--trainer", choices=TRAINERS, help="for memory: print this process's peak after three steps")
    options = parser.parse_args()
    warnings.simplefilter("ignore", torch.jit.TracerWarning)
    onnxruntime.set_default_logger_severity(3)

    given = [
        (Path(path), tuple(map(int, shape.split(","))))
        for path, _, shape in (m.rpartition(":") for m in options.models)
    ]
    known = [(path.stem, partial(Path, path), shape) for path, shape in given] or INFERENCE
    models = ((f"{name} {shape}", find(), shape) for name, find, shape in known if options.only in name)
    networks = [(network, shape) for network, shape in TRAINING if options.only in network.__name__]
    print(f"{processor()}, {torch.get_num_threads()} threads")
    if options.job == "infer":
        race((title, inference_runs(path, shape)) for title, path, shape in models)
    elif options.job == "int8":
        race(
            (title, int8_runs(path, shape))
            for title, path, shape in models
            if given or "resnet" in title or "mobile" in title
        )
    elif options.job == "train":
        race((f"{network.__name__} {shape}", training_runs(network, shape)) for network, shape in networks)
    elif options.job == "start":
        for model in models:
            report_start(*model)
    elif options.trainer:
        step = training_run(options.trainer, *networks[0])
        for _ in range(3):
            step()
        print(peak_megabytes())
    else:
        for network, shape in networks:
            report_memory(network, shape)


if __name__ == "__main__":
    main()
