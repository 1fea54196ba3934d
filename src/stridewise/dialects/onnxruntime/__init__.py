"""ONNX Runtime's Python API on a CPU: `import stridewise.dialects.onnxruntime as ort`. It needs the `onnx` extra."""

from typing import Any

import stridewise.onnx
from stridewise.dialects.onnxruntime import capi
from stridewise.dialects.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from stridewise.dialects.onnxruntime._session import CPU, InferenceSession, ModelMetadata, NodeArg
from stridewise.dialects.onnxruntime._values import IOBinding, OrtValue

__version__ = "1.32.0"  # Of the API that this follows, since programs compare it with the oldest that they accept.

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]


def get_available_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"stridewise {stridewise.__version__}"


def _accepted(*args: Any, **kwargs: Any) -> None:
    """There is no log, no telemetry and no library to load. A random operator draws by its own seed."""


get_all_providers = get_available_providers
disable_telemetry_events = enable_telemetry_events = preload_dlls = _accepted
set_default_logger_severity = set_default_logger_verbosity = set_seed = _accepted
