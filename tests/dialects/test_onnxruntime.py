"""The stand-in for ONNX Runtime, beside ONNX Runtime itself."""

import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from onnx_models import normal, onnx, parsed

real = pytest.importorskip("onnxruntime")

import stridewise.dialects.onnxruntime as ours  # noqa: E402
from stridewise.core.settings import current_settings  # noqa: E402
from stridewise.onnx.backend import PreparedModel  # noqa: E402

BOTH = pytest.mark.parametrize("ort", [real, ours], ids=["onnxruntime", "stridewise"])
FEEDS = {"x": normal(2, 3, 8, 5), "shift": np.array(2)}


def model():
    proto = parsed(
        """(float[batch, 3, ?, width] x, int64 shift, float[4] b) => (float[batch, 4, h, w] y, int64[batch, h, w] top) {
            y = Conv(x, w, b)
            best = ArgMax <axis = 1, keepdims = 0> (y)
            top = Add(best, shift)
        }""",
        w=normal(4, 3, 3, 3),
        b=normal(4),
    )
    proto.doc_string, proto.graph.doc_string, proto.domain, proto.producer_name = "About", "Inside", "org.test", "tests"
    onnx.helper.set_model_props(proto, {"character": "a\nb\n字"})
    return proto


DATA = model().SerializeToString()


@pytest.mark.parametrize("kind", ["bytes", "str", "path"])
def test_a_session_tells_and_computes_what_onnx_runtime_does(tmp_path, kind):
    (path := tmp_path / "model.onnx").write_bytes(DATA)
    source = {"bytes": DATA, "str": str(path), "path": path}[kind]
    theirs, own = (ort.InferenceSession(source, providers=["CPUExecutionProvider"]) for ort in (real, ours))
    for method in "get_inputs", "get_outputs", "get_overridable_initializers":
        got, wanted = ([(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in (own, theirs))
        assert got == wanted
    for name in [name for name in dir(real.ModelMetadata) if name[0] != "_"]:
        assert getattr(own.get_modelmeta(), name) == getattr(theirs.get_modelmeta(), name), name
    assert (own.get_providers(), own.get_provider_options()) == (theirs.get_providers(), theirs.get_provider_options())
    for names, feeds in [
        (None, FEEDS),
        ([], FEEDS | {"b": normal(4, seed=1)}),
        (["top", "y"], FEEDS | {"x": FEEDS["x"].tolist()}),
        (["y"], FEEDS | {"x": np.asfortranarray(FEEDS["x"])}),
    ]:
        got, wanted = own.run(names, feeds), theirs.run(names, feeds)
        assert type(got) is list
        for a, b in zip(got, wanted, strict=True):
            assert_allclose(a, b, atol=1e-5, strict=True)


@BOTH
def test_mistakes_raise_the_same_exceptions(ort, tmp_path):
    errors, session = ort.capi.onnxruntime_pybind11_state, ort.InferenceSession(DATA)
    with pytest.raises(errors.NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(errors.InvalidProtobuf):
        (path := tmp_path / "cut.onnx").write_bytes(DATA[:100])
        ort.InferenceSession(path)
    with pytest.raises(TypeError):
        ort.InferenceSession(3)
    with pytest.raises(ValueError, match=r"Required inputs \(\['shift'\]\) are missing"):
        session.run(None, {"x": FEEDS["x"]})
    for names, change in [
        (["z"], {}),
        (None, {"z": FEEDS["x"]}),
        (None, {"x": FEEDS["x"].astype(float)}),
        (None, {"x": FEEDS["x"][:, :2]}),
        (None, {"x": FEEDS["x"][0]}),
    ]:
        with pytest.raises(errors.InvalidArgument):
            session.run(names, FEEDS | change)
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(errors.Fail):
        session.run(None, FEEDS, options)
    with pytest.raises(AttributeError):
        ort.SessionOptions().intra_op_threads = 1
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(DATA, providers=[("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_defaults(name):
    theirs, own = getattr(real, name)(), getattr(ours, name)()
    for key in [key for key in type(own).__slots__ if key[0] != "_"]:
        value = getattr(theirs, key)
        assert getattr(own, key) == getattr(value, "value", value), key
    for enum in "GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder":
        assert all(int(member) == getattr(ours, enum)[key] for key, member in getattr(real, enum).__members__.items())


@BOTH
def test_options_that_change_the_model_are_followed(ort, tmp_path):
    options, weights = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(zeros := np.zeros((4, 3, 3, 3), "f"))
    options.add_free_dimension_override_by_name("batch", 2)
    options.add_initializer("w", weights)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "cached.onnx")
    session = ort.InferenceSession(DATA, options)
    assert session.get_inputs()[0].shape == [2, 3, None, "width"]
    assert_allclose(session.run(["y"], FEEDS)[0][0, :, 0, 0], normal(4) + zeros.sum())
    assert ort.InferenceSession(options.optimized_model_filepath).run(None, FEEDS)[1].shape == (2, 6, 3)


def test_options_that_would_change_results_are_refused():
    with pytest.raises(ValueError, match="approximation"):
        ours.SessionOptions().add_session_config_entry("optimization.enable_gelu_approximation", "1")
    with pytest.raises(ValueError, match="ONNX Runtime itself"):
        ours.SessionOptions().register_custom_ops_library("ops.so")
    with pytest.raises(ValueError, match="must be 'cpu'"):
        ours.OrtValue.ortvalue_from_numpy(FEEDS["x"], "cuda")


def test_each_session_has_its_own_thread_count(monkeypatch):
    seen, by_name = [], PreparedModel.by_name
    monkeypatch.setattr(PreparedModel, "by_name", lambda *a: seen.append(current_settings().threads) or by_name(*a))
    sessions = [ours.InferenceSession(DATA, ours.SessionOptions(threads)) for threads in (1, 3, 0)]
    for session in sessions:
        session.run(None, FEEDS)
    assert seen == [1, 3, None]


@BOTH
def test_bound_arrays_are_read_and_written_in_place(ort):
    session, x, y = ort.InferenceSession(DATA), FEEDS["x"].copy(), np.zeros((2, 4, 6, 3), np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("shift", FEEDS["shift"])
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.bind_output("top")
    x *= 2
    session.run_with_iobinding(binding)
    wanted = session.run(None, FEEDS | {"x": x})
    assert_array_equal(y, wanted[0])
    assert_array_equal(binding.copy_outputs_to_cpu()[1], wanted[1])
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in (FEEDS | {"x": x}).items()}
    (value,) = session.run_with_ort_values(["y"], values)
    assert (value.shape(), value.data_type(), value.device_name()) == ([2, 4, 6, 3], "tensor(float)", "cpu")
    assert_array_equal(value.numpy(), y)


def test_a_model_whose_sizes_decide_a_rank_or_break_their_names_runs():
    squeezed = parsed("(float[N, M] x) => (float y) { s = Squeeze(x)  y = ReduceSum<keepdims = 0>(s) }")
    joined = parsed("(int64[N] x, int64[N] z) => (int64[K] y) { y = Concat<axis = 0>(x, z) }")
    session = ours.InferenceSession(squeezed.SerializeToString())
    assert [session.run(None, {"x": np.ones(shape, np.float32)})[0] for shape in ((1, 3), (2, 4))] == [3, 8]
    (y,) = ours.InferenceSession(joined.SerializeToString()).run(None, {"x": np.arange(2), "z": np.arange(3)})
    assert y.tolist() == [0, 1, 0, 1, 2]


def test_threads_share_a_session():
    session, answers = ours.InferenceSession(DATA), queue.Queue()
    feeds = [FEEDS | {"x": normal(2, 3, 8, 5 + n % 3, seed=n)} for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda feed: session.run(None, feed)[0], feeds))
    for result, feed in zip(together, feeds, strict=True):
        assert_array_equal(result, session.run(None, feed)[0])
    for feed in feeds[0], {}:
        session.run_async(["y"], feed, lambda *answer: answers.put(answer), "mine")
        results, data, error = answers.get(timeout=60)
        assert data == "mine"
        assert np.array_equal(results[0], together[0]) if feed else "missing" in error


def test_it_stands_in_under_the_name_onnxruntime():
    program = """
import sys, importlib.util, stridewise.dialects.onnxruntime as ort
sys.modules["onnxruntime"] = ort
from onnxruntime import GraphOptimizationLevel, InferenceSession, get_device
from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
assert importlib.util.find_spec("onnxruntime") and InferenceSession is ort.InferenceSession
try:
    InferenceSession("absent.onnx")
except NoSuchFile as error:
    print(get_device(), error)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output.startswith("CPU")
    assert "absent.onnx" in output
