"""Optimisers and learning-rate schedules, for `Graph.fit` or for any nest of arrays."""

from stridewise.train.optimizer import Optimizer
from stridewise.train.rules import SGD, AdaDelta, AdaGrad, Adam, AdaMax, AdamW, AMSGrad, Nadam, Nesterov, RMSProp
from stridewise.train.schedules import cosine_decay, exponential_decay, polynomial_decay, step_decay, warmup

__all__ = [
    "SGD",
    "AMSGrad",
    "AdaDelta",
    "AdaGrad",
    "AdaMax",
    "Adam",
    "AdamW",
    "Nadam",
    "Nesterov",
    "Optimizer",
    "RMSProp",
    "cosine_decay",
    "exponential_decay",
    "polynomial_decay",
    "step_decay",
    "warmup",
]
