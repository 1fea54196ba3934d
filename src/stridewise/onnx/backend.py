"""ONNX's standard back-end interface."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from stridewise.core.backend import Array
from stridewise.graph.conversion import as_array, cast
from stridewise.graph.names import listing
from stridewise.onnx.loading import build, check_supported
from stridewise.onnx.model import Model, parse
from stridewise.onnx.roles import Roles
from stridewise.train.graph import Graph

MAX_GRAPHS = 8


class PreparedModel(base.BackendRep):
    """A model ready to run. It builds one graph for each set of values of the inputs that decide shapes."""

    def __init__(self, model: Model) -> None:
        self._model = model
        fixed = Roles(model).fixed
        self._deciding = [name for name in model.inputs if name in fixed]
        self._unranked = [name for name, entry in model.inputs.items() if entry.shape is None]
        check_supported(model, Roles(model, self._deciding))
        self._outputs = base.namedtupledict("Outputs", model.body.outputs)
        self._graph = functools.lru_cache(MAX_GRAPHS)(functools.partial(_specialised, model))
        if not self._deciding and not self._unranked:
            self._graph((), ())

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, from a list of the inputs, a dict of them, or the only one."""
        feeds = self._by_name(inputs)
        shapes = tuple((name, feeds[name].shape) for name in self._unranked)
        values = tuple((name, feeds[name].shape, feeds.pop(name).tobytes()) for name in self._deciding)
        results = self._graph(shapes, values).run(feeds)
        return self._outputs(*(results[name] for name in self._model.body.outputs))

    def _by_name(self, inputs: Any) -> dict[str, Array]:
        declared = self._model.inputs
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(arrays) != len(declared):
                raise ValueError(f"run: got {len(arrays)} inputs, but the model takes {listing(declared)}")
            inputs = dict(zip(declared, arrays, strict=True))
        if inputs.keys() != declared.keys():
            raise ValueError(f"run: got the inputs {listing(inputs)}, but the model takes {listing(declared)}")
        return {
            name: cast(f"the input {name!r}", as_array("run", name, inputs[name]), dtype)
            for name, (_, dtype) in declared.items()
        }


def _specialised(
    model: Model, shapes: Sequence[tuple[str, tuple[int, ...]]], values: Sequence[tuple[str, tuple[int, ...], bytes]]
) -> Graph:
    given = {name: np.frombuffer(data, model.inputs[name].dtype).reshape(shape) for name, shape, data in values}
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
            raise ValueError(f"prepare: the device must be 'CPU', but is {device!r}")
        return PreparedModel(parse(model, None))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """The outputs of one node, as of `opset_version`, which is the newest by default."""
        names = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        feeds = {name: as_array("run_node", name, value) for name, value in given.items()}
        sources = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        results = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = onnx.helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", sources, results), opset_imports=[opset])
        return cls.run_model(model, feeds, device)
