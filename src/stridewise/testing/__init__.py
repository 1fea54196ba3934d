"""Tools for testing ops, kernels, gradients and graphs."""

from stridewise.testing.auditing.search import audit
from stridewise.testing.expectations import Close
from stridewise.testing.gradients import check_gradients
from stridewise.testing.ledger import coverage
from stridewise.testing.strides import layouts
from stridewise.testing.validation import validate

__all__ = ["Close", "audit", "check_gradients", "coverage", "layouts", "validate"]
