"""Each dialect's time over the core call's, on the 2-D layers of layers.json that it can spell.

python benchmarks/dialects.py
"""

import json
import statistics
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from timing import Run, processor, ratio, take_turns

import stridewise as sw
from stridewise.dialects import chainer, convert_weights, nd4j, systemds, tensorflow, torch


def convolutions(x: Any, w: Any, s: int, p: int, d: int, groups: int) -> dict[str, Run]:
    last, pairs = np.ascontiguousarray(np.moveaxis(x, 1, -1)), [[0, 0], [p, p], [p, p], [0, 0]]
    core = partial(sw.conv, stride=s, padding=p, dilation=d, groups=groups)
    runs: dict[str, Run] = {
        "core": partial(core, x, w),
        "core, channels last": partial(core, last, w, channels_last=True),
        "torch": partial(torch.conv2d, x, w, None, s, p, d, groups),
        "chainer": partial(chainer.convolution_2d, x, w, None, s, p, False, d, groups),
        "tensorflow": partial(tensorflow.conv2d, last, convert_weights(w, "torch", "tensorflow"), s, pairs, "NHWC", d),
    }
    window = (*w.shape[2:], s, s, p, p)
    if groups == 1:
        runs["nd4j"] = partial(nd4j.execute, "conv2d", [x, convert_weights(w, "torch", "nd4j")], [*window, d, d, 0])
    if groups == d == 1:
        matrices = x.reshape(len(x), -1), w.reshape(len(w), -1), np.zeros((len(w), 1), w.dtype)
        runs["systemds"] = partial(systemds.conv2d.forward, *matrices, *x.shape[1:], *window)
    return runs


def max_pools(x: Any, k: int, s: int, p: int) -> dict[str, Run]:
    last, window = np.ascontiguousarray(np.moveaxis(x, 1, -1)), (k, k, s, s, p, p)
    return {
        "core": partial(sw.max_pool, x, k, stride=s, padding=p),
        "core, channels last": partial(sw.max_pool, last, k, stride=s, padding=p, channels_last=True),
        "torch": partial(torch.max_pool2d, x, k, s, p),
        "chainer": partial(chainer.max_pooling_2d, x, k, s, p, False),
        "tensorflow": partial(tensorflow.max_pool, last, k, s, [[0, 0], [p, p], [p, p], [0, 0]]),
        "nd4j": partial(nd4j.execute, "maxpool2d", [x], [*window, 1, 1, 0]),
        "systemds": partial(systemds.max_pool2d.forward, x.reshape(len(x), -1), *x.shape[1:], *window),
    }


def main() -> None:
    rng, ratios = np.random.default_rng(0), defaultdict(list)
    for layer in json.loads(Path(__file__).with_name("layers.json").read_text()):
        if len(layer["x"]) != 4 or layer["op"] not in ("conv", "max_pool") or "dtype" in layer:
            continue
        x, stride, padding = (
            rng.standard_normal(layer["x"], np.float32),
            layer.get("stride", 1),
            layer.get("padding", 0),
        )
        if layer["op"] == "conv":
            w = rng.standard_normal(layer["w"], np.float32)
            runs = convolutions(x, w, stride, padding, layer.get("dilation", 1), layer.get("groups", 1))
        else:
            runs = max_pools(x, layer["kernel"][0], stride, padding)
        times, cells = take_turns(runs, rounds=3, seconds=0.02), []
        for name in (name for name in runs if not name.startswith("core")):
            ratios[name].append(ratio(times[name], times["core, channels last" if name == "tensorflow" else "core"]))
            cells.append(f"{name} {ratios[name][-1]:.2f}")
        print(f"{layer['name']:22}", *cells, sep="  ", flush=True)
    means = (f"{name} {statistics.geometric_mean(values):.2f}" for name, values in ratios.items())
    print(f"{'geometric mean':22}", *means, f"({processor()})", sep="  ")


if __name__ == "__main__":
    main()
