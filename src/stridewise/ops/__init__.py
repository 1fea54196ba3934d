"""One module per family of ops: public functions, shape rules, kernel choice and gradient rules."""

# These have no public names: importing them, and what they import, teaches NumPy's functions about nodes.
from stridewise.ops import composed
from stridewise.ops.array import assignment, indexing, pad, scatter
from stridewise.ops.math import einsum, factorizations, linalg, matmul

__all__ = ["assignment", "composed", "einsum", "factorizations", "indexing", "linalg", "matmul", "pad", "scatter"]
