"""ONNX's operators in terms of core ops, one module per family. Importing them fills the registry."""

from stridewise.onnx.operators import (
    arithmetic,
    einsum,
    indexing,
    networks,
    reductions,
    resize,
    sequences,
    shapes,
    windows,
)

__all__ = ["arithmetic", "einsum", "indexing", "networks", "reductions", "resize", "sequences", "shapes", "windows"]
