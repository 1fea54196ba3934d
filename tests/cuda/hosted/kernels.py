"""The stand-in's `RawKernel`: the source that it is given, compiled for the host behind shim.h."""

import ctypes
import functools
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from hosted.array import ndarray, unwrap

SHIM = Path(__file__).with_name("shim.h")
COMPILER = shlex.split(os.environ.get("CXX", "c++"))


def kernel_names(source):
    return re.findall(r'extern "C" __global__ void (?:__launch_bounds__.*\n)?(\w+)', source)


@functools.cache
def _compile(source, options):
    launchers = "".join(f"EXPORT_LAUNCHER({name})\n" for name in kernel_names(source))
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernels.so")
        # With -ftrapv, an offset that overflows stops the process.
        command = [*COMPILER, *options, "-ftrapv", "-shared", "-fPIC", "-xc++", "-", "-o", library]
        subprocess.run(command, input=SHIM.read_text() + source + launchers, text=True, check=True)
        return ctypes.CDLL(str(library))


def _argument(value):
    """The bytes that CuPy would pass, in an array."""
    if value is None:
        return np.zeros(1, np.uint64)
    if isinstance(value, ndarray):
        assert unwrap(value).flags.c_contiguous, "a kernel is given the address alone"
        return np.array(value.data.ptr, np.uint64)
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        return np.array(value)
    raise TypeError(f"a kernel cannot take {value!r}")


class RawKernel:
    def __init__(self, code, name, options=()):
        assert type(options) is tuple
        self.code, self.name, self.options = code, name, options

    def __call__(self, grid, block, args):
        (blocks,), (threads,) = grid, block
        assert type(grid) is type(block) is tuple and 0 < blocks < 2**31 and 0 < threads <= 1024
        values = [_argument(value) for value in args]
        assert sum(value.nbytes for value in values) <= 4096, "the limit on a kernel's parameters"
        addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        signature = (ctypes.c_int * len(values))(*(-v.nbytes if v.dtype.kind == "f" else v.nbytes for v in values))
        launch = getattr(_compile(self.code, self.options), f"launch_{self.name}")
        launch.restype = ctypes.c_bool
        if not launch(blocks, threads, addresses, signature, len(values)):
            raise TypeError(f"the arguments of {self.name} do not have the sizes and kinds that it declares")
