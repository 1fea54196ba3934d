"""Timing by turns. A machine's speed drifts, so only times from the same round are compared."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

Run = Callable[[], object]

PAUSE_S = 0.01
LONGEST_WAIT_S = 0.5


def wait_for_idle_threads() -> None:
    """The previous contestant's threads spin on after its last call, ONNX Runtime's for up to 60 ms."""
    for _ in range(round(LONGEST_WAIT_S / PAUSE_S)):
        used = time.process_time()
        time.sleep(PAUSE_S)
        if time.process_time() - used < PAUSE_S / 10:
            return


def best_time(run: Run, seconds: float) -> float:
    """The fastest of as many calls as fit in `seconds`, and of two at least."""
    wait_for_idle_threads()
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def take_turns(runs: Mapping[str, Run], rounds: int = 5, seconds: float = 0.06) -> dict[str, list[float]]:
    """Each contestant's best time in each round."""
    by_round = [[best_time(run, seconds) for run in runs.values()] for _ in range(rounds)]
    return {name: [times[position] for times in by_round] for position, name in enumerate(runs)}


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """The median over the rounds."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return found[1] if found else platform.processor()
