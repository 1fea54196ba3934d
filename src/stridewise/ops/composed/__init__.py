"""NumPy's and SciPy's functions that need no op of their own. Importing this teaches them about nodes."""

from stridewise.ops.composed import building, calculus, missing, quantiles, special, statistics, ufunc_methods

__all__ = ["building", "calculus", "missing", "quantiles", "special", "statistics", "ufunc_methods"]
