"""Load ONNX models as graphs that run, differentiate and train, and save graphs as ONNX."""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ModuleNotFoundError("stridewise.onnx needs the onnx package: pip install 'stridewise[onnx]'", name="onnx")

from stridewise.onnx.backend import Backend
from stridewise.onnx.loading import load
from stridewise.onnx.saving import save

__all__ = ["Backend", "load", "save"]
