"""What each value of a model is for, and so which stored floats are weights. The file does not say."""

import itertools
import re
from collections.abc import Collection, Iterator

import numpy as np

from stridewise.builder.tables import looks_chosen
from stridewise.core.backend import Array
from stridewise.core.dtypes import FLOAT32, is_differentiable
from stridewise.onnx.inlining import inlined
from stridewise.onnx.model import Body, Input, Model, OnnxNode, copies
from stridewise.onnx.operators.registry import CONSTRUCTS, Role, translation_for

_PARAMETER = re.compile(r"[./_](weight|bias|gamma\w*|beta|lambda\d|[wb]_\d+)$|/scale$|(token|embed\w*)$")


class Roles:
    """Sets of the model's names."""

    def __init__(self, model: Model, given: Collection[str] = ()) -> None:
        """`given` are the inputs whose values are known at load."""
        links = [(step, list(_inputs(step))) for step in _steps(model.body)]
        bodies = [body for step, _ in links for body in step.bodies]
        self.names = {*model.inputs, *model.body.arrays, *(name for step, _ in links for name in step.outputs)}
        self.names.update(name for body in bodies for name in body.defined)
        self.fed = set(model.inputs).difference(given)  # These change with the values of the feeds.
        self.fed.update(name for body in bodies for name in body.inputs)
        for step, inputs in links:
            if any(name in self.fed for name, role in inputs if role != "shape"):
                self.fed.update(step.outputs)

        self.data = set(model.body.outputs)  # A gradient can reach these.
        self.weights: set[str] = set()  # These end up where an operator expects its weights.
        self.settings: set[str] = set()  # These end up as settings or shapes.
        self.fixed: set[str] = set()  # These must be known at load.
        self.sizes: set[str] = set()  # The values of these decide sizes, at load or in a run.
        for step, inputs in reversed(links):
            is_fed = not self.fed.isdisjoint(step.outputs)
            for name, role in inputs:
                if role in ("size", "bound"):
                    self.sizes.add(name)
                    role = "flat" if name in self.fed else "fixed"
                elif role != "shape" and not self.sizes.isdisjoint(step.outputs):
                    self.sizes.add(name)
                if role in ("data", "weight", "codes") and (is_fed or not self.data.isdisjoint(step.outputs)):
                    self.data.add(name)
                if role == "weight" if is_fed else role == "data" and not self.weights.isdisjoint(step.outputs):
                    self.weights.add(name)
                if role in ("setting", "fixed") or (role != "shape" and not self.settings.isdisjoint(step.outputs)):
                    self.settings.add(name)
                if role == "fixed" or (role != "shape" and not self.fixed.isdisjoint(step.outputs)):
                    self.fixed.add(name)

        # Exporters spell a group norm with this operator, and give it ones and zeros.
        self._of_instance_norm = {
            x for step, _ in links if step.operator == "InstanceNormalization" for x in step.inputs
        }

        # The defaults that a feed can replace. Training must not move a weight's use as a setting, which a feed would.
        self.feedable = {
            name
            for name in model.defaults.keys() - self.fixed
            if not (name in self.settings and self.trains(name, model.body.arrays[name]))
        }

    def new_name(self, stem: str) -> str:
        """For a value of data that the model does not name."""
        name = next(name for number in itertools.count() if (name := f"{stem}/{number}") not in self.names)
        self.names.add(name)
        self.data.add(name)
        return name

    def trains(self, name: str, array: Array) -> bool:
        if name not in self.data or not is_differentiable(array.dtype) or array.size == 0:
            return False
        if not np.isfinite(array).all():  # Such as an additive mask.
            return False
        # One number is usually part of a formula, such as the 3 and the 6 of a hard swish.
        return array.size > 1 or name in self.weights or (array.ndim > 0 and not looks_chosen(float(array.item())))

    def is_untrained(self, name: str, array: Array) -> bool:
        """Whether a parameter holds one value throughout, as a new layer's bias does. It is then no fixed table."""
        is_parameter = _PARAMETER.search(name) or (name in self.weights and name not in self._of_instance_norm)
        return bool(is_parameter and array.flat[0] == array.flat[-1] and (array == array.flat[0]).all())


def _steps(body: Body) -> Iterator[OnnxNode]:
    """As `Body.walk`, with steps that hand a loop's inputs to its body."""
    for step in body.steps:
        for inner in step.bodies:
            names = [*inner.inputs][2 * (step.operator == "Loop") :]
            if len(names) <= len(step.inputs):
                yield from copies(step, step.inputs[len(step.inputs) - len(names) :], names)
            yield from _steps(inner)
        yield step


def _inputs(step: OnnxNode) -> Iterator[tuple[str, Role]]:
    yield from ((name, "data") for body in step.bodies for name in body.outputs)
    translation = CONSTRUCTS.get(step.operator) or translation_for(step.operator, step.opset)
    if translation is None:
        yield from _roles_in_body(step).items()
    else:
        yield from [pair for pair in translation.with_roles(step.inputs) if pair[0]]


def _roles_in_body(step: OnnxNode) -> dict[str, Role]:
    """From a trial of the operator's function body. Where that needs the inputs' shapes, all count as data."""
    names = [name for name in step.inputs if name]
    try:
        body = inlined(step, None, {*names, *step.outputs})
    except ValueError:
        return dict.fromkeys(names, "data")
    inner = Roles(Model(dict.fromkeys(names, Input(None, FLOAT32)), {}, body, {}))
    ranked: dict[Role, set[str]] = {"fixed": inner.fixed, "weight": inner.weights, "data": inner.data}
    return {name: next((role for role, found in ranked.items() if name in found), "setting") for name in names}
