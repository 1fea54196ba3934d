"""The text of the kernels, and the ranks and types for which it is compiled."""

import functools
from importlib import resources
from typing import NamedTuple

import numpy as np

from stridewise.core.arguments import MAX_RANK
from stridewise.core.dtypes import FLOAT32, FLOAT64, INT64, DType

UINT64: DType = np.dtype(np.uint64)

OPTIONS = ("--std=c++17",)

# A problem of another rank gets leading axes of one cell.
RANKS = (1, 2, 3, 4, MAX_RANK)

_C_TYPES = {FLOAT32: "float", FLOAT64: "double", INT64: "long long", UINT64: "unsigned long long"}
_FLOATS = (FLOAT32, FLOAT64)


class Unit(NamedTuple):
    """A file of kernels at one rank and element type, which is compiled as a whole."""

    file: str
    rank: int
    dtype: DType

    def source(self) -> str:
        prelude = f"using T = {_C_TYPES[self.dtype]};\nconstexpr int kRank = {self.rank};\n"
        return prelude + _read("common.cuh") + _read(f"{self.file}.cu")


UNITS = (
    *(Unit(file, rank, dtype) for file in ("pooling", "columns", "depthwise") for rank in RANKS for dtype in _FLOATS),
    *(Unit("maximum", rank, dtype) for rank in RANKS for dtype in _C_TYPES),
    *(Unit("scatter", 1, dtype) for dtype in _FLOATS),
)


def unit_for(file: str, rank: int, dtype: DType) -> Unit:
    for unit in UNITS:
        if unit.file == file and unit.rank >= rank and unit.dtype == dtype:
            return unit
    raise NotImplementedError(f"there is no {file} kernel for {dtype} on {rank} spatial axes")


@functools.cache
def _read(name: str) -> str:
    return resources.files(__package__).joinpath("kernels", name).read_text(encoding="utf-8")
