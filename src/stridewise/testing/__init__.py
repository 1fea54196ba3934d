"""Judges for ops, kernels and graphs: yours as well as ours."""

from stridewise.testing.gradients import check_gradients
from stridewise.testing.strides import layouts

__all__ = ["check_gradients", "layouts"]
