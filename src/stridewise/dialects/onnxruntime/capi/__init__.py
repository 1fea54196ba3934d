"""The paths from which programs import ONNX Runtime's exceptions and classes."""

from stridewise.dialects.onnxruntime.capi import onnxruntime_inference_collection, onnxruntime_pybind11_state

__all__ = ["onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
