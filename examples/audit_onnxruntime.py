"""Audit ONNX Runtime's MaxPool and AveragePool against PyTorch's conventions, which ONNX's attributes can spell.

pip install 'stridewise[audit]' onnx onnxruntime
python examples/audit_onnxruntime.py
"""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from stridewise.testing import audit

OPTIONS = onnxruntime.SessionOptions()
OPTIONS.intra_op_num_threads = 1


def run_pool(op, x, rank, kernel_size, stride, padding, **attributes):
    def per_axis(value):
        return np.broadcast_to(value, rank).tolist()

    if "dilations" in attributes:
        attributes["dilations"] = per_axis(attributes["dilations"])
    window = {
        "kernel_shape": per_axis(kernel_size),
        "strides": per_axis(stride or kernel_size),
        "pads": per_axis(padding) * 2,
    }
    x_info, y_info = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph([helper.make_node(op, ["x"], ["y"], **window, **attributes)], op, [x_info], [y_info])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString(), OPTIONS)
    batched = np.array(x, np.float32, order="C", ndmin=rank + 2)
    (y,) = session.run(None, {"x": batched})
    return y if x.ndim == batched.ndim else y[0]


def max_pool1d(x, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False):
    if return_indices:
        raise NotImplementedError("ONNX counts indices through the whole tensor")
    return run_pool("MaxPool", x, 1, kernel_size, stride, padding, dilations=dilation, ceil_mode=int(ceil_mode))


def avg_pool2d(x, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=None):
    if divisor_override:
        raise NotImplementedError("ONNX has no fixed divisor")
    flags = {"ceil_mode": int(ceil_mode), "count_include_pad": int(count_include_pad)}
    return run_pool("AveragePool", x, 2, kernel_size, stride, padding, **flags)


if __name__ == "__main__":
    print(f"ONNX Runtime {onnxruntime.__version__}")
    for function in (max_pool1d, avg_pool2d):
        like = f"torch.{function.__name__}"
        print("", audit(function, like, dtypes=["float32"], declines=(NotImplementedError,)), sep="\n")
