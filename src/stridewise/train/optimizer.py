"""What all optimisers share: nesting, clipping, regularisation, schedules and state."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypedDict

import numpy as np

from stridewise.core import arguments
from stridewise.core.backend import Array, common_device, devices_of
from stridewise.core.dtypes import FLOAT64, accumulator, is_complex, is_differentiable, native_order
from stridewise.core.messages import listing, quoted
from stridewise.core.node import Node
from stridewise.core.values import as_array, as_pairs, as_value, from_pairs
from stridewise.train.checks import bounded
from stridewise.train.schedules import Schedule, as_schedule
from stridewise.transforms.trees import Structure, flatten

# What a rule remembers of one parameter. A slot that is absent has its starting value.
Slots: TypeAlias = dict[str, Array]

# Rates by a name, a scope or a variable, or by several of those. Pairs may stand for the dict.
Groups: TypeAlias = Mapping[Any, float | Schedule] | Iterable[tuple[Any, float | Schedule]]


class Options(TypedDict, total=False):
    weight_decay: float
    decoupled_weight_decay: bool
    l1: float
    l2: float
    clip_value: float | None
    clip_norm: float | None
    maximize: bool
    group_lr: Groups


class Memory(NamedTuple):
    steps: int  # A parameter that joins late counts from its own first step.
    slots: Slots


class State(NamedTuple):
    """All that an optimiser remembers. A step makes a new one, and changes no array of the old."""

    steps: int
    memories: dict[str, Memory]  # By the parameter's path.


class Optimizer(ABC):
    """The base class of the optimisers, which all take these options. `lr` is a learning rate or a schedule.

    The gradients are prepared in this order. `maximize` negates them, `clip_value` clips each element, and
    `clip_norm` bounds their joint norm. Then `l1 * sign(p)`, `l2 * p` and, as in PyTorch, `weight_decay * p` are
    added for each parameter `p`. With `decoupled_weight_decay`, the parameter instead shrinks by `lr * weight_decay
    * p`.

    `group_lr` gives some parameters another rate or schedule, as in `{"backbone": 1e-5}`. A key is a variable, a
    name or a list of those. A name also matches longer names that continue with "/" or ".", and the longest match
    is used.
    """

    _groups: Mapping[str, float | Schedule] = {}  # An optimiser that the first release pickled has none of its own.

    def __init__(
        self,
        lr: float | Schedule,
        *,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        l1: float = 0.0,
        l2: float = 0.0,
        clip_value: float | None = None,
        clip_norm: float | None = None,
        maximize: bool = False,
        group_lr: Groups = (),
    ) -> None:
        self.name = name = type(self).__name__
        as_schedule(name, lr)
        self.lr = lr
        self.weight_decay = bounded(name, "weight_decay", weight_decay)
        self.decoupled_weight_decay = arguments.flag(name, "decoupled_weight_decay", decoupled_weight_decay)
        self.l1, self.l2 = bounded(name, "l1", l1), bounded(name, "l2", l2)
        self.clip_value = None if clip_value is None else bounded(name, "clip_value", clip_value)
        self.clip_norm = None if clip_norm is None else bounded(name, "clip_norm", clip_norm)
        self.maximize = arguments.flag(name, "maximize", maximize)
        self._groups = _by_name(name, group_lr)
        self.state = State(0, {})

    @abstractmethod
    def rule(self, gradient: Array, slots: Slots, step: int, lr: float) -> Array:
        """What to subtract from one parameter at its `step`, counted from 1. It rebinds `slots` and edits no array."""

    @property
    def rate(self) -> float:
        """The learning rate of the next step."""
        return bounded(self.name, "lr", as_schedule(self.name, self.lr)(self.state.steps))

    def step(self, params: Any, gradients: Any) -> Any:
        """Take one step, and return the new parameters, nested as `params` is.

        Neither argument is changed. A parameter whose gradient is None keeps its value.
        """
        self.check_groups(params if isinstance(params, Mapping) else ())
        params, self.state = self.propose(params, gradients)
        return params

    def check_groups(self, names: Iterable[Any]) -> None:
        """Refuse a group that covers none of the parameters' `names`, as a misspelt one would."""
        if self._groups and (unused := self._groups.keys() - {scope for name in names for scope in _scopes(name)}):
            raise ValueError(f"{self.name}: group_lr names {listing(sorted(unused))}, but no parameter is called that")

    def propose(self, params: Any, gradients: Any) -> tuple[Any, State]:
        """The parameters and the state after a step, without taking it."""
        leaves, structure = flatten(params)
        paths, given = structure.paths("params"), structure.leaves_of(gradients, self.name, "gradients")
        stepped = [number for number, gradient in enumerate(given) if gradient is not None]
        for number in stepped:
            leaves[number] = as_array(self.name, paths[number], leaves[number])
        pairs = [self._checked(paths[number], leaves[number], given[number]) for number in stepped]
        memories, rates = dict(self.state.memories), self._rates_of(structure, len(leaves))
        clipped = self._clipped([gradient for _, gradient in pairs])
        for number, (param, _), gradient in zip(stepped, pairs, clipped, strict=True):
            steps, slots = self._recall(paths[number], param)
            moved = self._moved(param, gradient, slots, steps + 1, rates[number])
            leaves[number] = from_pairs(moved) if is_complex(leaves[number].dtype) else moved
            memories[paths[number]] = Memory(steps + 1, slots)
        return structure.build(leaves), State(self.state.steps + 1, memories)

    def _rates_of(self, structure: Structure, count: int) -> list[float]:
        """The next step's rate for each leaf."""
        if not self._groups:
            return [self.rate] * count
        rates: list[float] = []
        for key, child in zip(structure.keys, structure.children, strict=True):
            lr = next((self._groups[scope] for scope in _scopes(key) if scope in self._groups), self.lr)
            rates += [bounded(self.name, "lr", as_schedule(self.name, lr)(self.state.steps))] * len(child.paths(""))
        return rates

    def _checked(self, path: str, param: Array, gradient: Any) -> tuple[Array, Array]:
        gradient = as_array(self.name, f"the gradient of {path}", gradient)
        common_device(self.name, devices_of((param, gradient)))
        if not is_differentiable(param.dtype):
            raise TypeError(f"{self.name}: {path} has dtype {param.dtype}, but only floats can be trained")
        if gradient.shape != param.shape:
            raise ValueError(f"{self.name}: {path} has shape {param.shape}, but its gradient {gradient.shape}")
        wide = accumulator(param.dtype)
        if is_complex(wide):  # Each part is a parameter.
            return as_pairs(param), as_pairs(gradient.astype(wide, copy=False))
        return param, as_value(self.name, f"the gradient of {path}", gradient).astype(wide, copy=False)

    def _clipped(self, gradients: Sequence[Array]) -> Sequence[Array]:
        if self.maximize:
            gradients = [-gradient for gradient in gradients]
        if self.clip_value is not None:
            gradients = [gradient.clip(-self.clip_value, self.clip_value) for gradient in gradients]
        if self.clip_norm is not None:
            # In float64, since the squares of an exploding gradient overflow float32.
            norm = np.sqrt(sum(np.square(gradient, dtype=FLOAT64).sum() for gradient in gradients))
            # No branch, which would wait for a GPU. A NaN norm leaves the gradients as they are.
            scale = np.fmin(self.clip_norm / (norm + 1e-6), 1.0)
            gradients = [gradient * scale.astype(gradient.dtype) for gradient in gradients]
        return gradients

    def _recall(self, path: str, param: Array) -> Memory:
        steps, slots = self.state.memories.get(path, Memory(0, {}))
        if any(slot.ndim and slot.shape != param.shape for slot in slots.values()):
            raise ValueError(
                f"{self.name}: {path} had another shape in earlier steps, and is now {param.shape}; "
                "make a new optimiser for each model"
            )
        # A checkpoint's slots are on the host, wherever the parameter is. A rule's own numbers stay there.
        placed = {name: np.asarray(slot, like=param) for name, slot in slots.items() if slot.shape == param.shape}
        return Memory(steps, slots | placed)

    def _moved(self, param: Array, gradient: Array, slots: Slots, step: int, lr: float) -> Array:
        value = param.astype(gradient.dtype, copy=False)
        return np.asarray(self._stepped(value, gradient, slots, step, lr), native_order(param.dtype), like=param)

    def _stepped(self, value: Array, gradient: Array, slots: Slots, step: int, lr: float) -> Array:
        return self._shrunk(value, self._shrinkage(lr)) - self.rule(self._penalised(value, gradient), slots, step, lr)

    def _penalised(self, value: Array, gradient: Array) -> Array:
        if self.l1:
            gradient = gradient + self.l1 * np.sign(value)
        if l2 := self.l2 + (0 if self.decoupled_weight_decay else self.weight_decay):
            gradient = gradient + l2 * value
        return gradient

    def _shrinkage(self, lr: float) -> float:
        return 1 - lr * self.weight_decay

    def _shrunk(self, value: Array, shrinkage: Array) -> Array:
        return value * shrinkage if self.decoupled_weight_decay and self.weight_decay else value


def _by_name(op: str, groups: Groups) -> dict[str, float | Schedule]:
    rates: dict[str, float | Schedule] = {}
    for members, lr in groups.items() if isinstance(groups, Mapping) else groups:
        as_schedule(op, lr)
        for member in [members] if isinstance(members, str | Node) else members:
            if not isinstance(name := getattr(member, "name", member), str):
                raise TypeError(f"{op}: group_lr takes names or a graph's variables, but got {quoted(member)}")
            if name.rstrip("/.") in rates:
                raise ValueError(f"{op}: group_lr names {quoted(name)} twice; keep it in one group")
            rates[name.rstrip("/.")] = lr
    return rates


def _scopes(name: Any) -> list[str]:
    """The name, and then ever shorter beginnings of it."""
    text = str(name)
    return [text, *(text[:end] for end in reversed(range(len(text))) if text[end] in "/.")]
