"""Which build of the native core is in use, and on how many threads."""

import importlib
import importlib.util
import os
from typing import Any

from stridewise.core.settings import current_settings
from stridewise.core.threads import default_threads

_BUILDS = "stridewise.backends.cpu.builds"


def available_builds() -> list[str]:
    """The installed builds that this processor can run, the fastest first."""
    supported = importlib.import_module(f"{_BUILDS}.detect").supported()
    return [name for name in supported if importlib.util.find_spec(f"{_BUILDS}.{name}")]


def _choose_build() -> str:
    available = available_builds()
    if not available:
        raise ImportError(
            "stridewise was compiled for another processor, whose instructions this one lacks. "
            "Install it again here, or with STRIDEWISE_ISAS=all in the environment."
        )
    name = os.environ.get("STRIDEWISE_ISA") or available[0]
    if name not in available:
        raise ImportError(
            f"STRIDEWISE_ISA is {name!r}, but the builds that can run here are {', '.join(available)}. "
            "An install with STRIDEWISE_ISAS=all in the environment compiles every build."
        )
    return name


INSTRUCTION_SET = _choose_build()
native: Any = importlib.import_module(f"{_BUILDS}.{INSTRUCTION_SET}")
if not hasattr(native, "Kernel"):  # A reload finds it bound.
    native.bind(native)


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
