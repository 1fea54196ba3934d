"""Plans and buffers for each device. These are the only callers of native code."""

from stridewise.backends.cpu import cpu_backend
from stridewise.core.backend import BACKENDS

BACKENDS["numpy"] = cpu_backend
