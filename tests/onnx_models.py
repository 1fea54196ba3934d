"""Small ONNX models for the tests in exchange/, and ONNX Runtime as their reference."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")


def session(model):
    """ONNX Runtime on a path or a model."""
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def parsed(text, opset=17, **arrays):
    """A model from a graph in ONNX's text syntax. `arrays` are its initialisers."""
    other = ', "com.microsoft": 1' * ("com.microsoft" in text)
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}{other}]> model {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in arrays.items())
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
