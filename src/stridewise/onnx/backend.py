"""ONNX's standard back-end interface."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from stridewise.builder.nodes import cast
from stridewise.core.backend import Array
from stridewise.core.dtypes import DType
from stridewise.core.messages import listing, quoted
from stridewise.core.spec import Spec
from stridewise.core.values import as_array
from stridewise.graph import Graph
from stridewise.onnx.containers import as_plain, mapped, named_tensors, tensors_in
from stridewise.onnx.errors import explained, needs_shapes
from stridewise.onnx.loading import build, check_supported
from stridewise.onnx.model import Model, parse
from stridewise.onnx.roles import Roles
from stridewise.onnx.tensors import value_info

MAX_GRAPHS = 8


class PreparedModel(base.BackendRep):
    """A model ready to run. Where inputs decide axes, ranks or modes, it builds a graph for each choice of those."""

    def __init__(self, model: Model) -> None:
        self._model, self._declared = model, model.inputs | model.defaults
        roles = Roles(model)
        self._fixed = roles.fixed
        # The length of a vector of sizes may be a rank.
        self._open = {
            name
            for name, (shape, _) in model.inputs.items()
            if shape is None or (name in roles.sizes and len(shape) == 1 and not isinstance(shape[0], int))
        }
        check_supported(model, Roles(model, self._fixed))
        self._outputs = base.namedtupledict("Outputs", model.body.outputs)
        self._graph = functools.lru_cache(MAX_GRAPHS)(functools.partial(_specialised, model))
        self._is_general = self._fixed.isdisjoint(model.inputs) and not (self._open or model.sequences)
        try:
            if self._is_general:
                self._graph((), ())
        except ValueError as error:
            if not needs_shapes(error):
                raise
            self._is_general, self._open = False, set(model.inputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, from a list of the inputs, a dict of them, or the only one."""
        results = self.by_name(self._feeds(inputs), self._model.body.outputs)
        return self._outputs(*(results[name] for name in self._model.body.outputs))

    def by_name(self, inputs: Mapping[str, Any], outputs: Sequence[str]) -> dict[str, Array]:
        """Only what `outputs` need is computed. The names of `inputs` must be the model's."""
        model, declared = self._model, self._declared
        feeds: dict[str, Array] = {}
        shapes: dict[str, Any] = {}
        for name, (_, dtype) in declared.items():
            if name in model.optionals and inputs.get(name) is None:
                shapes[name] = None
            elif name in model.sequences:
                items = {key: _feed(key, x, dtype) for key, x in named_tensors(name, list(inputs[name]))}
                feeds, shapes[name] = feeds | items, tuple([x.shape for x in items.values()])
            elif name in inputs:
                feeds[name] = _feed(name, inputs[name], dtype)
                if name in model.defaults or name in self._open:
                    shapes[name] = feeds[name].shape
        deciding = [name for name in feeds if name in self._fixed]
        values = tuple((name, feeds[name].shape, feeds.pop(name).tobytes()) for name in deciding)

        def run(shapes: Mapping[str, Any]) -> dict[str, Any]:
            with explained("run"):
                graph, nests = self._graph(tuple(shapes.items()), values)
            results = graph.run(feeds, tensors_in([nests[name] for name in outputs]))
            return {name: as_plain(mapped(results.__getitem__, nests[name])) for name in outputs}

        try:
            return run(shapes)
        except ValueError:
            # These sizes may need a branch that the graph lacks, or differ on axes that the file gives one name.
            exact = {name: feeds[name].shape for name in model.inputs if name in feeds}
            if shapes | exact == shapes or not all(_fits(declared[name].shape, exact[name]) for name in exact):
                raise
        return run(shapes | exact)

    def output_spec(self, name: str) -> Spec | None:
        """What is known of an output before any run."""
        if not self._is_general:
            return None
        graph, nests = self._graph((), ())
        return graph[name].spec if nests[name] == name else None

    def _feeds(self, inputs: Any) -> Mapping[str, Any]:
        required, declared = self._model.inputs, self._declared
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(arrays) != len(required):
                raise ValueError(f"run: got {len(arrays)} inputs, but the model takes {listing(required)}")
            inputs = dict(zip(required, arrays, strict=True))
        if not required.keys() - self._model.optionals <= inputs.keys() <= declared.keys():
            raise ValueError(f"run: got the inputs {listing(inputs)}, but the model takes {listing(required)}")
        return inputs


def _feed(name: str, value: Any, dtype: DType) -> Array:
    return cast(f"the input {quoted(name)}", as_array("run", name, value), dtype)


def _fits(declared: Sequence[Any] | None, shape: Sequence[int]) -> bool:
    pairs = zip(declared or (), shape, strict=False)
    return declared is None or (len(declared) == len(shape) and all(a == b or type(a) is not int for a, b in pairs))


def _specialised(
    model: Model, shapes: Sequence[tuple[str, Any]], values: Sequence[tuple[str, tuple[int, ...], bytes]]
) -> tuple[Graph, dict[str, Any]]:
    declared = model.inputs | model.defaults
    given = {name: np.frombuffer(data, declared[name].dtype).reshape(shape) for name, shape, data in values}
    return build(model, dict(shapes), given)


class Backend(base.Backend):
    """Runs models for `onnx.backend.test` and for other code written against `onnx.backend`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except ValueError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise ValueError(f"prepare: the device must be 'CPU', but is {quoted(device)}")
        with explained("cannot load the model"):
            return PreparedModel(parse(model, None))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """The outputs of one node, as of `opset_version`, which is the newest by default."""
        names = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        feeds = {name: as_array("run_node", name, value) for name, value in given.items()}
        sources = [value_info(name, array.dtype, array.shape) for name, array in feeds.items()]
        results = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = onnx.helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", sources, results), opset_imports=[opset])
        return cls.run_model(model, feeds, device)
