"""What loops and transforms cost: beside a forward run, beside PyTorch and beside JAX.

python benchmarks/transforms.py [jvp] [vmap] [scan] [checkpoint] [steps]
"""

import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from timing import Run, processor, ratio, take_turns

import stridewise as sw

RNG = np.random.default_rng(0)


def normal(*shape: int) -> Any:
    return RNG.standard_normal(shape, np.float32)


def report(name: str, runs: dict[str, Run]) -> None:
    """Each one's time, and the first's over that."""
    times = take_turns(runs, rounds=3)
    first = next(iter(times.values()))
    cells = [f"{label} {min(own) * 1e3:.2f} ms ({ratio(first, own):.2f})" for label, own in times.items()]
    print(f"{name:<32}{', '.join(cells)}", flush=True)


def network(weights: Any, x: Any, conv: Any = sw.conv, pool: Any = sw.max_pool, relu: Any = sw.relu) -> Any:
    for w in weights[:-1]:
        x = pool(relu(conv(x, w, padding=1)), 2)
    return x.reshape(x.shape[0], -1) @ weights[-1]


WEIGHTS = [normal(16, 1, 3, 3) / 3, normal(32, 16, 3, 3) / 12, normal(32 * 7 * 7, 10) / 40]


def heat(u: Any, rate: Any, xp: Any = np) -> Any:
    p = xp.pad(u, 1)
    return u + rate * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)


def energy(steps: int, scan: Any = sw.scan, xp: Any = np, wrap: Any = lambda f: f) -> Callable[[Any, Any], Any]:
    def f(u: Any, rate: Any) -> Any:
        return (scan(wrap(lambda u, _: (heat(u, rate, xp), None)), u, length=steps)[0] ** 2).sum()

    return f


def jvp() -> None:
    def steps(u: Any, rate: Any) -> Any:
        for _ in range(20):
            u = heat(u, rate)
        return u

    # Each is differentiated by its first argument.
    cases: dict[str, tuple[Any, ...]] = {
        "network by weights": (network, WEIGHTS, normal(64, 1, 28, 28)),
        "network by images": (lambda x, w: network(w, x), normal(64, 1, 28, 28), WEIGHTS),
        "stencil, 256": (steps, normal(256, 256), np.float32(0.2)),
        "stencil, 1024": (steps, normal(1024, 1024), np.float32(0.2)),
    }
    for name, (f, x, other) in cases.items():
        dx = [-w for w in x] if isinstance(x, list) else -x
        for mode, wrap in {"eager": lambda f: f, "jit": sw.jit}.items():
            pushed = wrap(lambda x, other, dx, f=f: sw.jvp(f, (x, other), (dx, None)))
            report(f"{name}, {mode}", {"jvp": partial(pushed, x, other, dx), "forward": partial(wrap(f), x, other)})


def vmap() -> None:
    import torch

    layers = torch.nn.functional.conv2d, torch.nn.functional.max_pool2d, torch.relu
    ours = sw.vmap(sw.grad(lambda w, x: (network(w, x[None]) ** 2).sum()), (None, 0))
    theirs = torch.func.vmap(torch.func.grad(lambda w, x: (network(w, x[None], *layers) ** 2).sum()), (None, 0))
    x, compiled = normal(64, 1, 28, 28), sw.jit(ours)
    tensors = [*map(torch.from_numpy, WEIGHTS)], torch.from_numpy(x)
    for a, b in zip(compiled(WEIGHTS, x), theirs(*tensors), strict=True):
        assert np.linalg.norm(a - b.numpy()) < 1e-3 * np.linalg.norm(a)
    runs = {"torch": lambda: theirs(*tensors), "eager": lambda: ours(WEIGHTS, x), "jit": lambda: compiled(WEIGHTS, x)}
    report("gradients of 64 examples", runs)


def scan() -> None:
    import jax

    args = normal(256, 256), np.float32(0.2)
    for name, (ours, theirs) in {"value": (lambda f, _: f,) * 2, "gradient": (sw.grad, jax.grad)}.items():
        f, g = sw.jit(ours(energy(500), (0, 1))), jax.jit(theirs(energy(500, jax.lax.scan, jax.numpy), (0, 1)))
        for a, b in zip(jax.tree.leaves(f(*args)), jax.tree.leaves(g(*args)), strict=True):
            assert np.linalg.norm(a - b) < 1e-3 * np.linalg.norm(a)
        runs = {"jax": lambda: jax.block_until_ready(g(*args)), "stridewise": lambda: f(*args)}  # noqa: B023
        report(f"500 stencil steps, {name}", runs)


def checkpoint() -> None:
    """Run it first or alone, since the peak is that of the whole process."""
    start = time.perf_counter()
    sw.jit(sw.grad(energy(10_000, wrap=sw.checkpoint), (0, 1)))(normal(256, 256), np.float32(0.2))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"gradient of 10,000 stencil steps: {time.perf_counter() - start:.1f} s, and a peak of {peak / 1e6:.0f} MB")


def steps() -> None:
    w, h = normal(16, 16) / 4, normal(1, 16)
    for count in (10, 10, 20_000):  # The first also warms the process up.
        f = sw.jit(lambda h, w, count=count: sw.scan(lambda h, _: (np.tanh(h @ w), None), h, length=count)[0])
        moments = [time.perf_counter()]
        for _ in range(2):
            f(h, w)
            moments.append(time.perf_counter())
        first, second = np.diff(moments)
        print(f"{count} small steps: {(first - second) * 1e3:.1f} ms to compile, {second / count * 1e6:.2f} us each")


if __name__ == "__main__":
    print(processor())
    parts = {part.__name__: part for part in (checkpoint, steps, jvp, vmap, scan)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
