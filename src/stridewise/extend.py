"""What is needed to add an op. docs/extending.md shows how."""

from stridewise.core.dims import shapes_differ
from stridewise.core.dtypes import float_result
from stridewise.core.op import Op, register
from stridewise.core.spec import Spec
from stridewise.core.values import as_value

__all__ = ["Op", "Spec", "as_value", "float_result", "register", "shapes_differ"]
