"""From a float graph to one that computes in 8 bits."""

from stridewise.quantization.quantizer import quantize
from stridewise.quantization.report import quantization_report

__all__ = ["quantization_report", "quantize"]
