"""Running an optimiser's arithmetic as one formula, so that each array is read once and none is temporary."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dtypes import DType
from stridewise.core.formula import Formula, Term
from stridewise.core.node import Value
from stridewise.core.op import as_tuple
from stridewise.core.settings import current_settings
from stridewise.core.spec import Spec
from stridewise.ir.function import Step, evaluate
from stridewise.ir.tracing import trace
from stridewise.ops.array.casts import Cast
from stridewise.ops.math.fused import Fused
from stridewise.train.optimizer import Optimizer, Slots
from stridewise.transforms.trees import flatten

# Below this many elements, NumPy's temporaries stay in the cache, and a parameter is not worth a kernel.
_ONE_PASS_SIZE = 1 << 16
_MAX_FORMULAS = 64


class _FusedStep(NamedTuple):
    op: Fused  # (value, gradient, *slots, *rates, *constants) -> (value, *slots)
    constants: list[Array]
    slots: list[str]  # The names of those that it gives.


_formulas: dict[Hashable, _FusedStep] = {}


class OnePassOptimizer(Optimizer):
    """A rule in two parts: the numbers that change with the step, and elementwise arithmetic that is traced once."""

    def _rates(self, slots: Slots, step: int, lr: float) -> Sequence[float]:
        return [lr]

    @abstractmethod
    def _change(self, gradient: Value, slots: Slots, rates: Sequence[Value]) -> Value:
        """As `rule`, with only the functions that a formula can hold."""

    def rule(self, gradient: Array, slots: Slots, step: int, lr: float) -> Array:
        return self._change(gradient, slots, self._rates(slots, step, lr))

    def _stepped(self, value: Array, gradient: Array, slots: Slots, step: int, lr: float) -> Array:
        is_large = isinstance(value, np.ndarray) and value.size >= _ONE_PASS_SIZE
        has_own_rule = getattr(self.rule, "__func__", None) is not OnePassOptimizer.rule
        if not is_large or has_own_rule or not current_settings().optimize:
            return super()._stepped(value, gradient, slots, step, lr)
        rates = [np.asarray(rate, value.dtype) for rate in (self._shrinkage(lr), *self._rates(slots, step, lr))]
        given = {name: slot.astype(value.dtype, copy=False) for name, slot in slots.items() if slot.ndim}
        key = type(self), value.dtype, tuple(given), self._hyperparameters()
        if (fused := _formulas.get(key)) is None:
            if len(_formulas) >= _MAX_FORMULAS:
                _formulas.clear()
            fused = _formulas[key] = self._fused(value.dtype, list(given), len(rates))
        moved, *remembered = as_tuple(fused.op(value, gradient, *given.values(), *rates, *fused.constants))
        slots.update(zip(fused.slots, remembered, strict=True))
        return moved

    def _hyperparameters(self) -> tuple[float, ...]:
        """The numbers that a trace fixes, any of which a user may assign between steps."""
        leaves, _ = flatten([value for name, value in vars(self).items() if name not in ("lr", "state", "_groups")])
        return tuple([float(x) for x in leaves if isinstance(x, (int, float)) or getattr(x, "ndim", None) == 0])

    def _fused(self, dtype: DType, names: Sequence[str], rates: int) -> _FusedStep:
        slots: Slots = {}

        def stepped(value: Value, gradient: Value, *rest: Value) -> list[Value]:
            slots.update(zip(names, rest, strict=False))
            shrinkage, *rates = rest[len(names) :]
            change = self._change(self._penalised(value, gradient), slots, rates)
            return [self._shrunk(value, shrinkage) - change, *slots.values()]

        function, captured = trace(stepped, [Spec((), dtype)] * (2 + len(names) + rates))
        terms: list[Term] = []

        def number(step: Step, sources: list[int]) -> int:
            if isinstance(step.op, Cast):
                return sources[0]  # A formula has one type, and each of its results is a new array.
            terms.append(Term(step.op.label, tuple(sources)))
            return len(function.inputs) + len(terms) - 1

        results = evaluate(function, range(len(function.inputs)), number)
        constants = [array.astype(dtype) for array in captured]
        return _FusedStep(Fused(Formula(tuple(terms), tuple(results)), dtype), constants, list(slots))
