"""Which build of the native core is in use, and on how many threads."""

import functools
import importlib
import importlib.util
import itertools
import math
import os
from typing import Any

from stridewise.core.settings import MAX_THREADS, current_settings

_BUILDS = "stridewise.backends.cpu.builds"


def available_builds() -> list[str]:
    """The installed builds that this processor can run, the fastest first."""
    supported = importlib.import_module(f"{_BUILDS}.detect").supported()
    return [name for name in supported if importlib.util.find_spec(f"{_BUILDS}.{name}")]


def _choose_build() -> str:
    available = available_builds()
    name = os.environ.get("STRIDEWISE_ISA") or available[0]
    if name not in available:
        raise ImportError(f"STRIDEWISE_ISA is {name!r}, but the builds that can run here are {', '.join(available)}")
    return name


INSTRUCTION_SET = _choose_build()
native: Any = importlib.import_module(f"{_BUILDS}.{INSTRUCTION_SET}")
if not hasattr(native, "Kernel"):  # A reload finds it bound.
    native.bind(native)


def cgroup_cores(top: str = "/") -> float:
    """The cores' worth of time that this process's control groups allow."""

    def words(*parts: str) -> list[str]:
        if not os.access(path := os.path.join(top, *parts), os.R_OK):
            return []
        with open(path) as file:
            return file.read().split()

    limits = []
    for line in words("proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        for folder in itertools.accumulate(filter(None, group.split("/")), os.path.join, initial=""):
            version_2, version_1 = ("sys/fs/cgroup", folder), ("sys/fs/cgroup/cpu", folder)
            quota = words(*version_2, "cpu.max") or (
                words(*version_1, "cpu.cfs_quota_us") + words(*version_1, "cpu.cfs_period_us")
            )
            if len(quota) == 2 and quota[0].isdigit():
                limits.append(int(quota[0]) / int(quota[1]))
    return min(limits, default=math.inf)


@functools.cache
def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # OpenMP allows a list, whose first entry is the outermost level's.
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    wanted = int(requested) if requested.isdecimal() and int(requested) else MAX_THREADS
    return math.ceil(min(cores, wanted, cgroup_cores()))


# A worker process is often given its own cores, or its own limits, just after the fork.
os.register_at_fork(after_in_child=default_threads.cache_clear)


def threads() -> int:
    return current_settings().threads or default_threads()


def options() -> Any:
    settings = current_settings()
    return native.Options(threads(), settings.exact, settings.algorithm)


def describe() -> dict[str, Any]:
    """What is in use now, by name."""
    settings = current_settings()
    l1, l2 = native.caches()
    return {
        "instruction set": INSTRUCTION_SET,
        "vector bits": 8 * native.vector_bytes,
        "threads": threads(),
        "L1 cache KiB": l1 >> 10,
        "L2 cache KiB": l2 >> 10,
        "exact": settings.exact,
        "optimize": settings.optimize,
    }


def show_config() -> None:
    """Print the instruction set, thread count and settings in use."""
    print("\n".join(f"{name}: {value}" for name, value in describe().items()))
