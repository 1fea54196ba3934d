"""One layer of a workload file, as each library runs it: arrays in, and a new array out."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from scipy import ndimage, signal
from timing import Run

import stridewise as sw

ONNX_NAMES = {
    "conv": "Conv",
    "conv_transpose": "ConvTranspose",
    "max_pool": "MaxPool",
    "avg_pool": "AveragePool",
    "lp_pool": "LpPool",
}


@dataclass
class Layer:
    """A workload's entry with its data. Each method gives a library's runs by pass, "fwd" or "train"."""

    entry: dict[str, Any]
    channels_last: bool

    def __post_init__(self) -> None:
        self.op, self.rank = self.entry["op"], len(self.entry["x"]) - 2
        self.window = {key: self.entry[key] for key in ("stride", "padding", "dilation", "groups") if key in self.entry}
        rng, dtype = np.random.default_rng(0), self.entry.get("dtype", "float32")
        batch, channels, *space = self.entry["x"]
        self.x = rng.standard_normal((batch, *space, channels) if self.channels_last else self.entry["x"], dtype)
        self.weights = [rng.standard_normal(self.entry["w"], dtype)] if "w" in self.entry else []
        self.dy = rng.standard_normal(self.apply(self.x, *self.weights).shape, dtype)

    def apply(self, x: Any, *weights: Any) -> Any:
        # PyTorch's average counts the padding.
        extra = {"count_include_pad": True} if self.op == "avg_pool" else {}
        second = weights[0] if weights else tuple(self.entry["kernel"])
        return getattr(sw, self.op)(x, second, channels_last=self.channels_last, **self.window, **extra)

    def flops(self, training: bool) -> int:
        """Of direct summation. Pooling is bound by memory, so it counts none."""
        positions = self.dy if self.op == "conv" else self.x
        return sum(2 * positions.size * math.prod(w.shape[1:]) for w in self.weights) * (3 if training else 1)

    def bytes(self, training: bool) -> int:
        """Of each array read or written once."""
        return sum(array.nbytes for array in (self.x, self.dy, *self.weights)) * (2 if training else 1)

    def stridewise(self) -> dict[str, Run]:
        return {
            "fwd": lambda: [self.apply(self.x, *self.weights)],
            "train": lambda: sw.vjp(self.apply, self.x, *self.weights)[1](self.dy),
        }

    def torch(self) -> dict[str, Run]:
        """On the arrays' own memory, with the weights in the matching memory format."""
        function = getattr(torch.nn.functional, f"{self.op}{self.rank}d")
        settings = [] if self.weights else [2, self.entry["kernel"]] if self.op == "lp_pool" else [self.entry["kernel"]]
        x, dy, *weights = map(torch.from_dlpack, (self.x, self.dy, *self.weights))
        if self.channels_last:
            x, dy = x.movedim(-1, 1), dy.movedim(-1, 1)
            weights = [w.movedim(1, -1).contiguous().movedim(-1, 1) for w in weights]
        leaves = [tensor.detach().requires_grad_() for tensor in (x, *weights)]
        return {
            "fwd": lambda: [function(x, *weights, *settings, **self.window)],
            "train": lambda: torch.autograd.grad(function(*leaves, *settings, **self.window), leaves, dy),
        }

    def onnxruntime(self) -> dict[str, Run]:
        """Forward only. Its weights are constants, which it may pack ahead of time."""
        if self.x.dtype != np.float32:
            return {}
        entry, rank = self.entry, self.rank
        attributes = {"strides": [entry.get("stride", 1)] * rank, "pads": [entry.get("padding", 0)] * 2 * rank}
        if self.weights:
            attributes |= {"dilations": [entry.get("dilation", 1)] * rank, "group": entry.get("groups", 1)}
        else:
            attributes |= {"kernel_shape": entry["kernel"]} | (
                {"count_include_pad": 1} if self.op == "avg_pool" else {}
            )
        steps = [(ONNX_NAMES[self.op], ["w"] * len(self.weights), attributes)]
        if self.channels_last:
            to_first = [0, rank + 1, *range(1, rank + 1)]
            to_last = [0, *range(2, rank + 2), 1]
            steps = [("Transpose", [], {"perm": to_first}), *steps, ("Transpose", [], {"perm": to_last})]
        graph = helper.make_graph(
            [
                helper.make_node(op, [f"v{i}", *more], [f"v{i + 1}"], **given)
                for i, (op, more, given) in enumerate(steps)
            ],
            "layer",
            [helper.make_tensor_value_info("v0", TensorProto.FLOAT, self.x.shape)],
            [helper.make_tensor_value_info(f"v{len(steps)}", TensorProto.FLOAT, None)],
            [numpy_helper.from_array(w, "w") for w in self.weights],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return {"fwd": lambda: session.run(None, {"v0": self.x})}

    def scipy(self) -> dict[str, Run]:
        """Forward runs by function name, for one image of one channel whose size is kept."""
        if self.entry["x"][:2] != [1, 1] or self.dy.shape != self.x.shape:
            return {}
        image = self.x.reshape(self.entry["x"][2:])
        if self.op == "max_pool":
            size = self.entry["kernel"]
            return {"maximum_filter": lambda: ndimage.maximum_filter(image, size, mode="constant", cval=-np.inf)}
        if self.op != "conv":
            return {}
        kernel = self.weights[0][0, 0]
        return {
            "ndimage.correlate": lambda: ndimage.correlate(image, kernel, mode="constant"),
            "signal.correlate": lambda: signal.correlate(image, kernel, "same"),
            "fftconvolve": lambda: signal.fftconvolve(image, np.flip(kernel), "same"),
        }
