"""`InferenceSession`, and what it tells of its model."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from stridewise.core.backend import Array
from stridewise.core.messages import listing, quoted
from stridewise.core.settings import MAX_THREADS, override
from stridewise.dialects.onnxruntime._errors import Fail, InvalidArgument, InvalidProtobuf, NoSuchFile
from stridewise.dialects.onnxruntime._options import RunOptions, SessionOptions
from stridewise.dialects.onnxruntime._values import IOBinding, OrtValue, tensor_type
from stridewise.onnx.backend import PreparedModel
from stridewise.onnx.errors import explained
from stridewise.onnx.model import parse
from stridewise.onnx.sources import name_of, path_of, read
from stridewise.storage.files import write_atomically

CPU = "CPUExecutionProvider"

_NO_VERSION = 2**63 - 1
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A model that is ready to run. Several threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"InferenceSession takes a path or a model's bytes, but got {quoted(path_or_bytes)}")
        self._options = options = sess_options or SessionOptions()
        self._threads = min(max(options.intra_op_num_threads, 0), MAX_THREADS)
        self._model_path = path_of(path_or_bytes)
        self._model_bytes = None if self._model_path else path_or_bytes
        self.set_providers(providers, provider_options)
        with _loading(path_or_bytes, InvalidProtobuf):
            proto, file = read(path_or_bytes)
        if folder := options._entries.get(_DATA_FOLDER):
            file = Path(folder, "model").absolute()
        with _loading(path_or_bytes, Fail):
            _apply(options, proto.graph)
            model = parse(proto, file)
            self._prepared = PreparedModel(model)
            if options.optimized_model_filepath:
                _write_copy(proto, options.optimized_model_filepath)
        self._declared, self._sequences = model.inputs | model.defaults, model.sequences
        self._required = [name for name in model.inputs if name not in model.optionals]
        described = {entry.name: _described(entry) for entry in proto.graph.input}
        self._inputs, self._defaults = ([described[name] for name in names] for names in (model.inputs, model.defaults))
        self._outputs = [self._completed(_described(entry)) for entry in proto.graph.output]
        self._output_names = model.body.outputs
        name, description, graph_description, domain, version = model.origin[:5]
        self._metadata = ModelMetadata(
            proto.producer_name,
            name,
            domain,
            description,
            graph_description,
            _NO_VERSION if version is None else version,
            model.metadata,
        )

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Array]:
        """The named outputs, or with None all of them."""
        if isinstance(output_names, str | Mapping) or not isinstance(input_feed, Mapping):
            raise TypeError("run takes a list of the outputs' names, or None, and then a dict of the inputs")
        names = list(output_names) if output_names else self._output_names
        if unknown := [name for name in names if name not in self._output_names]:
            raise InvalidArgument(f"Invalid output name: {listing(unknown)}; they are {listing(self._output_names)}")
        if missing := [name for name in self._required if name not in input_feed]:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(input_feed)}).")
        feeds = {name: self._checked(name, value) for name, value in input_feed.items()}
        if run_options and run_options.terminate:
            raise Fail("the run's options have terminate set")
        try:
            with override(threads=self._threads) if self._threads else contextlib.nullcontext():
                results = self._prepared.by_name(feeds, names)
        except (ValueError, IndexError) as error:
            raise InvalidArgument(str(error)) from error
        return [results[name] for name in names]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], Any],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, which then calls `callback(results, user_data, error)`."""

        def run() -> None:
            try:
                results, error = self.run(output_names, input_feed, run_options), ""
            except Exception as failure:
                results, error = [], str(failure)
            callback(results, user_data, error)

        threading.Thread(target=run).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding._targets:
            raise InvalidArgument("no output is bound; call bind_output for at least one")
        iobinding._receive(self.run(list(iobinding._targets), iobinding._inputs, run_options))

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._defaults)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        """As in ONNX Runtime, a provider that is not available gets a warning, and the model runs on the CPU."""
        listed = [providers] if isinstance(providers, str) else providers or ()
        if others := [name for entry in listed if (name := entry if isinstance(entry, str) else entry[0]) != CPU]:
            warnings.warn(f"{listing(others)} is not available, so the model runs on {CPU}", stacklevel=3)

    def disable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """No file is written, so its name is empty. `stridewise profile` times a model's steps."""
        return ""

    def _checked(self, name: str, value: Any) -> Array:
        if name not in self._declared:
            raise InvalidArgument(f"Invalid input name: {quoted(name)}; they are {listing(self._declared)}")
        if name in self._sequences and isinstance(value, list | tuple):
            return [self._tensor(name, item) for item in value]
        return self._tensor(name, value)

    def _tensor(self, name: str, value: Any) -> Array:
        dtype = self._declared[name].dtype
        if isinstance(value, OrtValue):
            value = value.numpy()
        if isinstance(value, list | tuple):
            return np.asarray(value, dtype)
        if isinstance(value, np.ndarray) and value.dtype.newbyteorder("=") != dtype:
            raise InvalidArgument(
                f"Unexpected input data type for {quoted(name)}: it is {value.dtype}, and not {dtype}"
            )
        return value

    def _completed(self, output: NodeArg) -> NodeArg:
        """With what the graph knows and the file does not say."""
        if (spec := self._prepared.output_spec(output.name)) is None:
            return output
        declared = output.shape if len(output.shape) == spec.ndim else [None] * spec.ndim
        shape = [size if isinstance(size, int) else name for size, name in zip(spec.shape, declared, strict=True)]
        return NodeArg(output.name, tensor_type(onnx.helper.np_dtype_to_tensor_dtype(spec.dtype)), shape)


@contextlib.contextmanager
def _loading(source: Any, failure: type[Exception]) -> Iterator[None]:
    try:
        with explained(f"cannot load {name_of(source)}"):
            yield
    except FileNotFoundError as error:
        raise NoSuchFile(*error.args, *[error.filename] * bool(error.filename)) from None
    except ValueError as error:
        raise failure(str(error)) from error


def _apply(options: SessionOptions, graph: onnx.GraphProto) -> None:
    """Put the options' sizes and arrays into the model."""
    for entry in (*graph.input, *graph.output):
        for axis in entry.type.tensor_type.shape.dim:
            if axis.dim_param in options._sizes:
                axis.dim_value = options._sizes[axis.dim_param]
    for tensor in graph.initializer:
        if value := options._initializers.get(tensor.name):
            if (value.shape(), value.element_type()) != (tensor.dims, tensor.data_type):
                raise ValueError(
                    f"the array given for {quoted(tensor.name)} has another shape or type than the model's"
                )
            tensor.CopyFrom(onnx.numpy_helper.from_array(value.numpy(), tensor.name))


def _write_copy(proto: onnx.ModelProto, path: str) -> None:
    """Programs load this file later in place of the original. Loading optimises anyway, so it is the same model."""
    if path.lower().endswith(".ort") or any(map(onnx.external_data_helper.uses_external_data, proto.graph.initializer)):
        raise ValueError("optimized_model_filepath can write neither the .ort format nor a model with external data")
    write_atomically(path, proto.SerializeToString())


def _described(entry: onnx.ValueInfoProto) -> NodeArg:
    tensor = entry.type.tensor_type
    shape = [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or None
        for axis in tensor.shape.dim
    ]
    return NodeArg(entry.name, _type_name(entry.type), shape)


def _type_name(declared: onnx.TypeProto) -> str:
    if declared.HasField("sequence_type"):
        return f"seq({_type_name(declared.sequence_type.elem_type)})"
    if declared.HasField("optional_type"):
        return f"optional({_type_name(declared.optional_type.elem_type)})"
    return tensor_type(declared.tensor_type.elem_type)
