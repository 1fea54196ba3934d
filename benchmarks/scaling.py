"""What a tiny call, a second thread, a larger input and an unusual array cost."""

import statistics
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np
import torch
from timing import Run, processor, ratio, take_turns

import stridewise as sw

rng = np.random.default_rng(0)


def noise(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def compare(title: str, first: Run, second: Run, calls: int = 1) -> None:
    def repeated(run: Run) -> None:
        for _ in range(calls):
            run()

    times = take_turns({"first": partial(repeated, first), "second": partial(repeated, second)}, rounds=11)
    each = " against ".join(f"{1e6 * statistics.median(values) / calls:,.1f} us" for values in times.values())
    print(f"  {title:<44}{ratio(*times.values()):6.2f}  ({each})", flush=True)


def conv_passes(x: np.ndarray, w: np.ndarray) -> dict[str, Run]:
    padding = w.shape[-1] // 2
    dy = sw.conv(x, w, padding=padding)
    return {
        "forward": partial(sw.conv, x, w, padding=padding),
        "weight gradient": partial(sw.conv_weight_grad, x, dy, w.shape[2:], padding=padding),
    }


def tiny_calls() -> None:
    print("Our time over PyTorch's, on 1x2x6x6")
    x, w = noise(1, 2, 6, 6), noise(3, 2, 3, 3)
    tensors, functional = (torch.from_numpy(x), torch.from_numpy(w)), torch.nn.functional
    compare("conv", partial(sw.conv, x, w), partial(functional.conv2d, *tensors), 100)
    compare("max pool", partial(sw.max_pool, x, 2), partial(functional.max_pool2d, tensors[0], 2), 100)


def second_thread() -> None:
    def on(threads: int, run: Run) -> None:
        with sw.config(threads=threads):
            run()

    def side_by_side(run: Run) -> None:
        other = helper.submit(on, 1, run)
        on(1, run)
        other.result()

    # Two virtual cores may be one real core for a while. Two unrelated calls show what they offer at the time.
    print("One thread's time over two threads', and the same for two separate calls on a thread each")
    with ThreadPoolExecutor(1) as helper:
        for x, w in [
            ((8, 64, 56, 56), (64, 64, 3, 3)),
            ((1, 64, 128, 128), (64, 64, 3, 3)),
            ((1, 256, 28, 28), (256, 256, 1, 1)),
        ]:
            for name, run in conv_passes(noise(*x), noise(*w)).items():
                runs = {"one": partial(on, 1, run), "two": partial(on, 2, run), "both": partial(side_by_side, run)}
                one, two, both = take_turns(runs, rounds=15).values()
                print(f"  {f'{x}, {w[2]}x{w[3]}, {name}':<44}{ratio(one, two):6.2f}{2 * ratio(one, both):6.2f}")


def larger_inputs() -> None:
    print("Ten times the input's time over the input's")
    w, small = noise(64, 64, 3, 3), noise(4, 64, 56, 56)
    for grown, large in {"batch": noise(40, 64, 56, 56), "image": noise(4, 64, 280, 112)}.items():
        for name, run in conv_passes(large, w).items():
            compare(f"{grown}, {name}", run, conv_passes(small, w)[name])
    # Pooling is bound by memory. At a batch of 2 only the smaller input fits the L3 cache, as merely reading it shows.
    for batch in (2, 16):
        images = noise(10 * batch, 64, 112, 112), noise(batch, 64, 112, 112)
        compare(f"batch of {batch}, max pool", *(partial(sw.max_pool, x, 3, stride=2) for x in images))
        compare(f"batch of {batch}, PyTorch's sum", *(torch.from_numpy(x).sum for x in images))


def unusual_arrays() -> None:
    print("Time over that of contiguous float32 plus one plain copy of x and of y")
    x, w = noise(8, 144, 56, 56), noise(144, 1, 3, 3)
    conv: Callable[..., np.ndarray] = partial(sw.conv, padding=1, groups=144)
    spare = np.empty_like(x)

    def allowance() -> None:
        np.copyto(spare, x)
        np.copyto(spare, conv(x, w))

    forms = {
        "float16": (x.astype(np.float16), w.astype(np.float16)),
        "bfloat16": (x.astype(ml_dtypes.bfloat16), w.astype(ml_dtypes.bfloat16)),
        "a crop": (np.pad(x, 1)[1:-1, 1:-1, 1:-1, 1:-1], w),
        "every second column": (np.repeat(x, 2, axis=-1)[..., ::2], w),
        "reversed rows": (x[..., ::-1], w),
        "a view of channels-last memory": (np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1), w),
    }
    for name, arrays in forms.items():
        compare(name, partial(conv, *arrays), allowance)


def start_up() -> None:
    print("Starting Python and importing stridewise, over the same for NumPy")
    imports = (
        partial(subprocess.run, [sys.executable, "-c", f"import {name}"], check=True)
        for name in ("stridewise", "numpy")
    )
    compare("import", *imports)


if __name__ == "__main__":
    print(processor())
    for section in (tiny_calls, second_thread, larger_inputs, unusual_arrays, start_up):
        section()
