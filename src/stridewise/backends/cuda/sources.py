"""The text of the kernels, and the constants with which it is compiled."""

import functools
import re
from importlib import resources
from typing import NamedTuple

import numpy as np

from stridewise.core.arguments import MAX_RANK
from stridewise.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType

UINT64: DType = np.dtype(np.uint64)

OPTIONS = ("--std=c++17",)

# A problem of another rank gets leading axes of one cell.
RANKS = (1, 2, 3, 4, MAX_RANK)

_C_TYPES = {FLOAT32: "float", FLOAT64: "double", INT32: "int", INT64: "long long", UINT64: "unsigned long long"}


class Unit(NamedTuple):
    """Files of kernels that are compiled as a whole."""

    files: tuple[str, ...]
    rank: int
    dtype: DType
    index_type: DType
    constants: str = ""
    only: str = ""  # The one kernel to compile, where the others would take long and never run.

    def source(self) -> str:
        types = f"using T = {_C_TYPES[self.dtype]};\nusing Index = {_C_TYPES[self.index_type]};\n"
        text = "".join(map(_read, ("common.cuh", *self.files)))
        if self.only:
            text = re.sub(rf'(?ms)^extern "C" __global__ void (?!(\S+\n)?{self.only}\().*?^}}$', "", text)
        return f"{types}constexpr int kRank = {self.rank};\n{self.constants}{text}"


def compiled_rank(rank: int) -> int:
    if rank > MAX_RANK:
        raise NotImplementedError(f"there is no kernel for {rank} spatial axes")
    return next(compiled for compiled in RANKS if compiled >= rank)


def declare(**constants: int) -> str:
    """C++ for integer and bool constants."""
    return "".join(
        f"[[maybe_unused]] constexpr {type(value).__name__} {name} = {int(value)};\n"
        for name, value in constants.items()
    )


@functools.cache
def _read(name: str) -> str:
    return resources.files(__package__).joinpath("kernels", name).read_text(encoding="utf-8")
