"""The CPU back end."""

import functools

import numpy as np

from stridewise.core.backend import Backend


class CpuBackend(Backend):
    name = "cpu"
    xp = np


CpuBackend.__abstractmethods__ = frozenset()


@functools.cache
def cpu_backend() -> Backend:
    return CpuBackend()  # type: ignore[abstract]


def show_config() -> None:
    raise NotImplementedError
