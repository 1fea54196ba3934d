"""Giving a model another batch size than the one that its exporter wrote into its constants.

The model is translated as declared, and then again. An axis whose size differs between the two holds the batch.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stridewise.core.dims import Shape, Size, product
from stridewise.onnx.model import Model, OnnxNode
from stridewise.onnx.operators.registry import several
from stridewise.onnx.operators.shapes import reshaped_sizes
from stridewise.ops.array.reshape import broadcast_to
from stridewise.ops.general import parse_axes, parse_axis, replaced

_PICKING = ("Slice", "Gather", "GatherElements", "GatherND")


class Change(NamedTuple):
    """An input's batch axis, whose declared size is replaced."""

    axis: int
    old: int
    new: int | str | None


def batch_changes(model: Model, shapes: Mapping[str, Any]) -> dict[str, Change]:
    changes = {}
    for name, shape in shapes.items():
        declared = model.inputs[name].shape
        if declared and isinstance(shape, tuple | list) and len(shape) == len(declared):
            axis = shape.index("batch") if "batch" in shape else 0
            if isinstance(old := declared[axis], int) and old > 0 and old != shape[axis]:
                changes[name] = Change(axis, old, shape[axis])
    return changes


def with_batch(shapes: Mapping[str, Any], changes: Mapping[str, Change], times: int) -> dict[str, Any]:
    """`shapes` for some `times` the declared batch, also where another input shares the batch's name."""
    named = {new: old * times for _, old, new in changes.values() if isinstance(new, str)}
    result = {name: shape and tuple(named.get(size, size) for size in shape) for name, shape in shapes.items()}
    return result | {name: replaced(result[name], axis, old * times) for name, (axis, old, _) in changes.items()}


class Rebatcher:
    """Changes the arguments of the steps that spell out the old batch, and refuses those that would mix samples."""

    def __init__(self, original: Callable[[str], Any], batch: int) -> None:
        """`original` gives a value of the model as it is declared, with its `batch`."""
        self._original, self._batch = original, batch
        # For each size that holds the batch: the ways in which a reshape has merged it behind that many others.
        self._behind: dict[Size, set[Size]] = {}

    def arguments(self, step: OnnxNode, arguments: Sequence[Any]) -> Sequence[Any]:
        if step.operator == "Concat":
            return self._joined(step, arguments)
        if (axis := self._batch_axis(step.inputs[0], arguments[0]) if step.inputs else None) is None:
            return arguments
        if step.operator == "Reshape" and len(arguments) == 2:
            return [arguments[0], self._target(step, arguments[0].shape, axis, several(arguments[1]))]
        position = {"Resize": 3, "MaxUnpool": 2}.get(step.operator, len(arguments))
        if position < len(arguments) and (sizes := arguments[position]):
            axes = parse_axes(step.operator, step.attributes.get("axes") or None, len(arguments[0].shape))
            old, new = self._original(step.inputs[0]).shape[axis], arguments[0].shape[axis]
            sizes = [new if (at, size) == (axis, old) else size for at, size in zip(axes, sizes, strict=True)]
            return replaced(tuple(arguments), position, sizes)
        return arguments

    def check(self, step: OnnxNode, arguments: Sequence[Any], result: Any) -> None:
        """Refuse a step that would run, but on the first samples alone or on all as if they were one."""
        if not step.inputs or (axis := self._batch_axis(step.inputs[0], arguments[0])) is None:
            return
        if step.operator in _PICKING:
            # Picking some samples out of several means the same in any batch.
            is_all = self._batch == 1 or result.shape[axis : axis + 1] == (self._batch,)
            is_baked = is_all and self._batch_axis(step.outputs[0], result) is None
        elif step.operator in ("ScatterND", "ScatterElements"):
            is_baked = self._batch_axis(step.inputs[2], arguments[2]) is None
        else:
            is_whole = step.operator == "Flatten" and step.attributes.get("axis") in (0, -len(arguments[0].shape))
            is_baked = is_whole and self._batch == 1
        if is_baked:
            raise ValueError(f"it takes axis {axis} of {arguments[0].shape} to hold a batch of {self._batch}")

    def _batch_axis(self, name: str, value: Any) -> int | None:
        if not hasattr(value, "shape") or (old := getattr(self._original(name), "shape", None)) is None:
            return None
        pairs = zip(old, value.shape, strict=True) if len(old) == len(value.shape) else ()
        return next((axis for axis, (before, now) in enumerate(pairs) if before != now), None)

    def _joined(self, step: OnnxNode, parts: Sequence[Any]) -> Sequence[Any]:
        """A part that is the same for every sample, such as a class token, is repeated."""
        axes = map(self._batch_axis, step.inputs, parts)
        batched = [(axis, part.shape[axis]) for axis, part in zip(axes, parts, strict=True) if axis is not None]
        if not batched or batched[0][0] == parse_axis("Concat", step.attributes["axis"], len(parts[0].shape)):
            return parts
        axis, size = batched[0]
        return [
            broadcast_to(part, replaced(part.shape, axis, size)) if part.shape[axis] == 1 else part for part in parts
        ]

    def _target(self, step: OnnxNode, shape: Shape, axis: int, target: list[Size]) -> list[Size]:
        """The shape of a `Reshape` that keeps each sample's elements as they were."""
        old_input, old_output = (self._original(name).shape for name in (step.inputs[0], step.outputs[0]))
        written = several(self._original(step.inputs[1]).tolist())
        if 0 in old_input:
            return target
        behind = {1} if old_input[axis] == self._batch else self._behind.get(shape[axis], set())
        is_computed = target != written or (target[axis : axis + 1] == [0] and not step.attributes.get("allowzero"))
        if len(behind) != 1:
            if is_computed or (-1 in target and self._batch not in target):
                return target
            raise ValueError(f"it reshapes {shape} to {target}, and where the batch lies in the former is not known")
        # How many elements lie before the batch is the same on both sides.
        outer = product(old_input[:axis]) * next(iter(behind))
        before = [product(old_output[:position]) for position in range(len(old_output) + 1)]
        own = [at for at, size in enumerate(old_output) if (before[at], size) == (outer, self._batch)]
        if own and not is_computed:
            ones = [at for at in range(axis) if product(old_input[at:axis]) == 1]
            place = own[min(len(ones), len(own) - 1)]
            if target[place] != -1:
                target = [*replaced(tuple(target), place, shape[axis] * self._batch // old_input[axis])]
        holders = [
            at for at in range(len(target)) if outer % before[at] == 0 and before[at + 1] % (outer * self._batch) == 0
        ]
        is_free = target[:1] != [self._batch] and any(target[at] == -1 for at in holders)
        if holders and not (own or is_computed or is_free):
            raise ValueError(f"it reshapes {shape} to {target}, which has no axis for the batch")
        for at, size in enumerate(reshaped_sizes(shape, target, step.attributes.get("allowzero", 0))):
            if at in holders and size != old_output[at]:
                self._behind.setdefault(size, set()).add(outer // before[at])
        return target
