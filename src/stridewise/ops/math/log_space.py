"""The steps of `logsumexp` and of the cross-entropies whose plain spelling is NaN at an infinity.

Each is an op, since a gradient that went back through the guards would take twice as long.
"""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.facts import WholeAxis
from stridewise.core.formula import FormulaBuilder
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.core.values import spec_of
from stridewise.ops.general import GeneralOp, check_same_dtype
from stridewise.ops.math.elementwise import elementwise, where
from stridewise.ops.math.fused import Fused
from stridewise.ops.nn.activations import Softmax, sigmoid


class Composite(GeneralOp):
    """(a, b) -> an expression in elementwise primitives, computed in one pass. Both are float32 or both float64."""

    is_elementwise = True

    def expression(self, apply: Callable[..., Any], a: Any, b: Any, /) -> Any:
        """The result, built with `apply(primitive, *operands)`. An operand may be a Python float."""
        raise NotImplementedError

    def infer(self, a: Spec, b: Spec) -> Spec | tuple[Spec, ...]:
        return self.fused(a, b).infer(a, b)

    def compute(self, xp: ModuleType, a: Array, b: Array) -> Array:
        return self.fused(spec_of(a), spec_of(b)).compute(xp, a, b)

    def flops(self, a: Spec, b: Spec) -> int:
        return self.fused(a, b).flops(a, b)

    def fused(self, a: Spec, b: Spec) -> Fused:
        builder = FormulaBuilder(2)
        return Fused(builder.formula(self.expression(builder.apply, 0, 1)), check_same_dtype(self.name, a, b))


@register("shifted_exp")
class ShiftedExp(Composite):
    """(x, shift) -> exp(x - shift), which is 1 for equal infinities"""

    def expression(self, apply: Callable[..., Any], x: Any, shift: Any) -> Any:
        return apply("exp", apply("where", apply("equal", x, shift), 0.0, apply("subtract", x, shift)))

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value, shift: Value) -> list[Value | None]:
        dx = elementwise("multiply", dy, y)
        return [dx, -dx if wanted[1] else None]


@register("sigmoid_cross_entropy")
class SigmoidCrossEntropy(Composite):
    """(logits, labels) -> log(1 + exp(logits)) - logits * labels"""

    def expression(self, apply: Callable[..., Any], logits: Any, labels: Any) -> Any:
        # The loss of the class that the logit favours, and its price for the part of the label that differs.
        favoured = apply("log1p", apply("exp", apply("negative", apply("absolute", logits))))
        miss = apply("where", apply("greater", logits, 0.0), apply("subtract", 1.0, labels), apply("negative", labels))
        return apply("add", favoured, apply("where", apply("equal", miss, 0.0), 0.0, apply("multiply", logits, miss)))

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, logits: Value, labels: Value) -> list[Value | None]:
        return [dy * (sigmoid(logits) - labels) if wanted[0] else None, -weighted(logits, dy) if wanted[1] else None]


@register("log_probabilities")
class LogProbabilities(GeneralOp):
    """logits -> their log-softmax along `axis`, continued to the rows whose largest is infinite"""

    axis: WholeAxis

    flops_per_element = Softmax.flops_per_element

    def infer(self, x: Spec) -> Spec:
        return Softmax(self.axis, log=True).infer(x)

    def compute(self, xp: ModuleType, logits: Array) -> Array:
        logs = Softmax(self.axis, log=True)(logits)
        return self.continued(logs, logits) if logs.size else logs

    @np.errstate(all="ignore")
    def continued(self, logs: Value, logits: Value) -> Value:
        """Classes at +inf share all of the probability, and a class at -inf has none, even if all are."""
        certain = logits == math.inf
        shares = 0 - np.log(certain.astype(logs.dtype).sum(axis=self.axis, keepdims=True))
        return where(np.isinf(logits.max(axis=self.axis, keepdims=True)), where(certain, shares, -math.inf), logs)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return Softmax(self.axis, log=True).grad(wanted, dy, y, x)


def weighted(values: Value, weights: Value) -> Value:
    """Their product, in which a weight of 0 also leaves out an infinite value."""
    return elementwise("multiply", where((weights == 0) & np.isinf(values), 0, values), weights)
