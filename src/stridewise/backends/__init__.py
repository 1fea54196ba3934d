"""Plans and buffers for each device. These are the only callers of native code."""

from stridewise.backends.cpu import cpu_backend
from stridewise.core.backend import BACKENDS, Backend


def _cuda_backend() -> Backend:
    from stridewise.backends.cuda import cuda_backend

    return cuda_backend()


BACKENDS["numpy"] = cpu_backend
BACKENDS["cupy"] = _cuda_backend
