"""Core ops in terms of ONNX's operators, one module per family. Importing them fills the writer's rules."""

from stridewise.onnx.exports import (
    arithmetic,
    complex_numbers,
    control,
    convolutions,
    movement,
    named,
    networks,
    order_filters,
    pools,
    quantized,
    sampling,
    selection,
    sequences,
)

__all__ = [
    "arithmetic",
    "complex_numbers",
    "control",
    "convolutions",
    "movement",
    "named",
    "networks",
    "order_filters",
    "pools",
    "quantized",
    "sampling",
    "selection",
    "sequences",
]
