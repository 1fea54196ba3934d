"""The options of a session and of a run. Those that only tune ONNX Runtime are kept, and change nothing."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from stridewise.core.messages import quoted
from stridewise.dialects.onnxruntime._errors import InvalidArgument
from stridewise.dialects.onnxruntime._values import OrtValue


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


# Entries, each with the value that asks for something else than the model's own results on this processor.
_REFUSED_ENTRIES = {
    ("optimization.enable_gelu_approximation", "1"): "it would replace GELU with an approximation",
    ("mlas.enable_gemm_fastmath_arm64_bfloat16", "1"): "it would round products to bfloat16",
    ("session.disable_cpu_ep_fallback", "1"): "models run only on the CPU",
    ("session.load_model_format", "ORT"): "only ONNX files are read",
    ("session.save_model_format", "ORT"): "only ONNX files are written",
}


@dataclass(slots=True)
class SessionOptions:
    """`intra_op_num_threads` caps the threads of this session's runs. At 0, `sw.config` and the machine decide."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if reason := _REFUSED_ENTRIES.get((key, value)):
            raise InvalidArgument(f"{key}={value} is not supported: {reason}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """The size stays unknown, which gives the same results."""

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self._initializers[name] = value

    def add_external_initializers(self, names: list[str], values: list[OrtValue]) -> None:
        self._initializers.update(zip(names, values, strict=True))

    def register_custom_ops_library(self, path: Any) -> NoReturn:
        raise InvalidArgument(f"cannot load the operators in {quoted(path)}: such libraries need ONNX Runtime itself")


@dataclass(slots=True)
class RunOptions:
    """`terminate` refuses the runs that start after it is set."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no entry {quoted(key)}")
    return entries[key]
