"""ONNX's operators in terms of core ops, one module per family. Importing them fills the registry."""

from stridewise.onnx.operators import (
    arithmetic,
    indexing,
    microsoft,
    microsoft_attention,
    networks,
    quantized_microsoft,
    random,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    spectra,
    windows,
)

__all__ = [
    "arithmetic",
    "indexing",
    "microsoft",
    "microsoft_attention",
    "networks",
    "quantized_microsoft",
    "random",
    "reductions",
    "resize",
    "sampling",
    "selection",
    "sequences",
    "shapes",
    "spectra",
    "windows",
]
