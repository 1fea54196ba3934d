"""A stand-in for CuPy, which runs the CUDA kernels on the host.

It has only the part of CuPy that the package uses, and refuses what CuPy refuses. test_cuda_sources.py compares its
names and parameters with the real ones. Where CuPy departs from NumPy it does too, and it counts what would make the
host wait for a card.
"""

from types import ModuleType, SimpleNamespace

import numpy as np

from hosted import functions, kernels, state
from hosted.array import ndarray


def make_module():
    cupy = ModuleType("cupy")
    vars(cupy).update(functions.NAMES, ndarray=ndarray, RawKernel=kernels.RawKernel, __version__="14.0.0")
    vars(cupy).update(inf=np.inf, nan=np.nan, intp=np.intp)
    cupy.linalg = ModuleType("cupy.linalg")
    vars(cupy.linalg).update(functions.LINALG)
    cupy.fft = ModuleType("cupy.fft")
    vars(cupy.fft).update(functions.FFT)
    runtime = SimpleNamespace(getDevice=lambda: state.current.device, getDeviceCount=lambda: 2)
    cupy.cuda = SimpleNamespace(Device=state.Device, runtime=runtime)
    return cupy
