"""The optimisers. Their defaults and their steps are PyTorch's; `Optimizer` lists the options that all take."""

import math
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.messages import quoted
from stridewise.train.checks import bounded
from stridewise.train.one_pass import OnePassOptimizer
from stridewise.train.optimizer import Options, Slots
from stridewise.train.schedules import Schedule

Betas = tuple[float, float]


class SGD(OnePassOptimizer):
    """Stochastic gradient descent, with optional momentum."""

    def __init__(
        self,
        lr: float | Schedule = 1e-3,
        momentum: float = 0.0,
        *,
        dampening: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(lr, **options)
        self.momentum = bounded(self.name, "momentum", momentum)
        self.dampening = bounded(self.name, "dampening", dampening, at_most=1)
        self.nesterov = arguments.flag(self.name, "nesterov", nesterov)
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError(f"{self.name}: Nesterov's method needs a momentum above 0, and no dampening")

    def _change(self, gradient: Array, slots: Slots, rates: Sequence[Array]) -> Array:
        lr = rates[0]
        if not self.momentum:
            return lr * gradient
        if "velocity" in slots:
            pushed = (1 - self.dampening) * gradient if self.dampening else gradient
            slots["velocity"] = self.momentum * slots["velocity"] + pushed
        else:
            slots["velocity"] = gradient.copy()
        return lr * (gradient + self.momentum * slots["velocity"] if self.nesterov else slots["velocity"])


class Nesterov(SGD):
    """Stochastic gradient descent with Nesterov momentum."""

    def __init__(self, lr: float | Schedule = 1e-3, momentum: float = 0.9, **options: Unpack[Options]) -> None:
        super().__init__(lr, momentum, nesterov=True, **options)


class _Moments(OnePassOptimizer):
    """An optimiser with running averages of the gradient and of its size."""

    def __init__(self, lr: float | Schedule, betas: Betas, eps: float, **options: Unpack[Options]) -> None:
        super().__init__(lr, **options)
        if not arguments.is_sequence(betas) or len(betas) != 2:
            raise TypeError(f"{self.name}: betas must be a pair, such as (0.9, 0.999), but got {quoted(betas)}")
        self.betas = tuple(bounded(self.name, "each of betas", beta, below=1) for beta in betas)
        self.eps = bounded(self.name, "eps", eps)

    def _rates(self, slots: Slots, step: int, lr: float) -> Sequence[float]:
        """The rate, and the root of the squares' bias. Both correct for averages that start at zero."""
        return lr / (1 - self.betas[0] ** step), math.sqrt(1 - self.betas[1] ** step)

    def _unbiased_root(self, squares: Array, bias: Array) -> Array:
        root = np.sqrt(squares)
        root /= bias
        root += self.eps
        return root


class Adam(_Moments):
    """Adam, which divides a moving average of the gradients by the root of a moving average of their squares."""

    def __init__(
        self,
        lr: float | Schedule = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(lr, betas, eps, **options)
        self.amsgrad = arguments.flag(self.name, "amsgrad", amsgrad)

    def _change(self, gradient: Array, slots: Slots, rates: Sequence[Array]) -> Array:
        lr, bias = rates
        mean = _average(slots, "mean", gradient, self.betas[0])
        squares = _average(slots, "squares", np.square(gradient), self.betas[1])
        if self.amsgrad:
            squares = slots["peak"] = np.maximum(slots.get("peak", 0.0), squares)
        return mean * lr / self._unbiased_root(squares, bias)


class AdamW(Adam):
    """Adam with decoupled weight decay, 0.01 by default."""

    def __init__(
        self, lr: float | Schedule = 1e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8, **options: Any
    ) -> None:
        super().__init__(lr, betas, eps, **{"weight_decay": 0.01, "decoupled_weight_decay": True, **options})


class AMSGrad(Adam):
    """A variant of Adam that scales each step by the largest average of squared gradients seen so far."""

    def __init__(
        self, lr: float | Schedule = 1e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8, **options: Unpack[Options]
    ) -> None:
        super().__init__(lr, betas, eps, amsgrad=True, **options)


class AdaMax(_Moments):
    """A variant of Adam that scales each step by a decaying maximum of the gradient's magnitude."""

    def __init__(
        self, lr: float | Schedule = 2e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8, **options: Unpack[Options]
    ) -> None:
        super().__init__(lr, betas, eps, **options)

    def _change(self, gradient: Array, slots: Slots, rates: Sequence[Array]) -> Array:
        lr = rates[0]
        mean = _average(slots, "mean", gradient, self.betas[0])
        slots["peak"] = np.maximum(self.betas[1] * slots.get("peak", 0.0), abs(gradient) + self.eps)
        return mean * lr / slots["peak"]


class Nadam(_Moments):
    """Adam with Nesterov momentum. `momentum_decay` sets how fast the momentum grows during training."""

    def __init__(
        self,
        lr: float | Schedule = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        momentum_decay: float = 4e-3,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(lr, betas, eps, **options)
        self.momentum_decay = bounded(self.name, "momentum_decay", momentum_decay)

    def _rates(self, slots: Slots, step: int, lr: float) -> Sequence[float]:
        now, then = (self.betas[0] * (1 - 0.5 * 0.96 ** (t * self.momentum_decay)) for t in (step, step + 1))
        product = float(slots.get("momentum_product", 1.0)) * now
        slots["momentum_product"] = np.asarray(product)
        return lr * (1 - now) / (1 - product), lr * then / (1 - product * then), math.sqrt(1 - self.betas[1] ** step)

    def _change(self, gradient: Array, slots: Slots, rates: Sequence[Array]) -> Array:
        of_gradient, of_mean, bias = rates
        mean = _average(slots, "mean", gradient, self.betas[0])
        squares = _average(slots, "squares", np.square(gradient), self.betas[1])
        return (gradient * of_gradient + mean * of_mean) / self._unbiased_root(squares, bias)


class AdaGrad(OnePassOptimizer):
    """Divides the gradient by the root of the sum of all its squares so far."""

    def __init__(
        self,
        lr: float | Schedule = 1e-2,
        *,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(lr, **options)
        self.lr_decay, self.eps = bounded(self.name, "lr_decay", lr_decay), bounded(self.name, "eps", eps)
        self.initial_accumulator_value = bounded(self.name, "initial_accumulator_value", initial_accumulator_value)

    def _rates(self, slots: Slots, step: int, lr: float) -> Sequence[float]:
        return [lr / (1 + (step - 1) * self.lr_decay)]

    def _change(self, gradient: Array, slots: Slots, rates: Sequence[Array]) -> Array:
        lr = rates[0]
        slots["squares"] = slots.get("squares", self.initial_accumulator_value) + np.square(gradient)
        return gradient * lr / (np.sqrt(slots["squares"]) + self.eps)


class AdaDelta(OnePassOptimizer):
    """Scales the gradient by the size of recent steps over the size of recent gradients."""

    def __init__(
        self, lr: float | Schedule = 1.0, rho: float = 0.9, eps: float = 1e-6, **options: Unpack[Options]
    ) -> None:
        super().__init__(lr, **options)
        self.rho, self.eps = bounded(self.name, "rho", rho, at_most=1), bounded(self.name, "eps", eps)

    def _change(self, gradient: Array, slots: Slots, rates: Sequence[Array]) -> Array:
        lr = rates[0]
        squares = _average(slots, "squares", np.square(gradient), self.rho)
        change = gradient * np.sqrt((slots.get("change_squares", 0.0) + self.eps) / (squares + self.eps))
        _average(slots, "change_squares", np.square(change), self.rho)
        return lr * change


class RMSProp(OnePassOptimizer):
    """Divides the gradient by the root of its average square or, if `centered`, of its variance."""

    def __init__(
        self,
        lr: float | Schedule = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        *,
        momentum: float = 0.0,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(lr, **options)
        self.alpha, self.eps = bounded(self.name, "alpha", alpha, at_most=1), bounded(self.name, "eps", eps)
        self.momentum = bounded(self.name, "momentum", momentum)
        self.centered = arguments.flag(self.name, "centered", centered)

    def _change(self, gradient: Array, slots: Slots, rates: Sequence[Array]) -> Array:
        lr = rates[0]
        squares = _average(slots, "squares", np.square(gradient), self.alpha)
        if self.centered:
            # Rounding can take the variance of a steady gradient below zero.
            squares = np.maximum(squares - np.square(_average(slots, "mean", gradient, self.alpha)), 0)
        change = gradient / (np.sqrt(squares) + self.eps)
        if self.momentum:
            change = slots["velocity"] = self.momentum * slots.get("velocity", 0.0) + change
        return lr * change


def _average(slots: Slots, name: str, sample: Array, decay: float) -> Array:
    """Move a running average, which starts at zero, towards `sample`."""
    average = (1 - decay) * sample
    if name in slots:
        average += decay * slots[name]
    slots[name] = average
    return average
