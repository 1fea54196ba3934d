"""How many threads the machine and its limits allow."""

import functools
import itertools
import math
import os
from collections.abc import Callable

from stridewise.core.settings import MAX_THREADS


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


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
at_fork(after_in_child=default_threads.cache_clear)
