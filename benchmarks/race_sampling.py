"""The sampling ops against PyTorch and ONNX Runtime, and `ndimage`'s transforms against SciPy.

python benchmarks/race_sampling.py [PEER]
"""

import itertools
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from timing import Run, processor, ratio, take_turns

import stridewise as sw

Row = tuple[str, Run, Run]
RNG = np.random.default_rng(0)


def normal(*shape: int) -> Any:
    return RNG.standard_normal(shape, np.float32)


def grid_rows() -> Iterator[Row]:
    import torch

    torch.set_num_threads(2)
    for shape, mode in (
        ((8, 3, 224, 224), "linear"),
        ((8, 3, 224, 224), "cubic"),
        ((2, 64, 64, 64), "linear"),
        ((1, 1, 96, 96, 96), "linear"),
    ):
        rank = len(shape) - 2
        theta = np.eye(rank, rank + 1, dtype=np.float32) + 0.15 * normal(shape[0], rank, rank + 1)
        x, grid = normal(*shape), sw.affine_grid(theta, shape[2:])
        ours = partial(sw.grid_sample, mode=mode)
        theirs = partial(torch.nn.functional.grid_sample, mode=f"bi{mode}", align_corners=False)
        plain, leaves = ([torch.tensor(array, requires_grad=on) for array in (x, grid)] for on in (False, True))
        yield f"grid_sample {mode} {shape}", partial(ours, x, grid), partial(theirs, *plain)
        yield (
            "  with both gradients",
            lambda f=ours, x=x, grid=grid: sw.vjp(f, x, grid)[1](x),
            lambda f=theirs, leaves=leaves, dy=plain[0]: torch.autograd.grad(f(*leaves), leaves, dy),
        )


def onnx_node(operator: str, *arrays: Any, **attributes: Any) -> Run:
    import onnxruntime
    from onnx import helper

    feeds = {f"in{number}": array for number, array in enumerate(arrays)}
    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in feeds.items()
    ]
    node, y = helper.make_node(operator, list(feeds), ["y"], **attributes), helper.make_empty_tensor_value_info("y")
    graph, options = helper.make_graph([node], operator, inputs, [y]), onnxruntime.SessionOptions()
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    options.intra_op_num_threads = 2
    return partial(onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, feeds)


def detection_rows() -> Iterator[Row]:
    x = normal(1, 256, 50, 76)
    for count in 300, 10:
        boxes = np.sort(RNG.uniform(0, 50, (count, 2, 2)), axis=1).reshape(count, 4).astype(np.float32)
        rois, images = np.insert(boxes, 0, 0, axis=1), np.zeros(count, np.int64)
        yield (
            f"roi_align {x.shape}, {count} boxes",
            partial(sw.roi_align, x, rois, 7, sampling_ratio=2, aligned=True),
            onnx_node("RoiAlign", x, boxes, images, output_height=7, output_width=7, sampling_ratio=2),
        )
        theirs = onnx_node("MaxRoiPool", x, rois, pooled_shape=[7, 7])
        yield f"roi_pool {x.shape}, {count} boxes", partial(sw.roi_pool, x, rois, 7), theirs
    x, offsets, w = normal(1, 128, 56, 56), normal(1, 18, 56, 56), normal(128, 128, 3, 3)
    theirs = onnx_node("DeformConv", x, w, offsets, pads=[1] * 4)
    yield f"deform_conv 3x3 {x.shape}", partial(sw.deform_conv, x, offsets, w, padding=1), theirs


def transform_rows() -> Iterator[Row]:
    import scipy.ndimage

    image, volume, colours = normal(768, 1024), normal(48, 96, 96), RNG.integers(0, 256, (512, 512, 3), np.uint8)
    points = np.indices(image.shape) + 3 * normal(2, *image.shape)
    turn = np.eye(3) + 0.1 * normal(3, 3)
    calls = [
        ("zoom", image, 1.5),
        ("zoom", colours, (1.5, 1.5, 1)),
        ("shift", volume, (0.5, 1.3, -2.2)),
        ("rotate", image, 20),
        ("rotate", colours, 20),
        ("affine_transform", volume, turn),
        ("map_coordinates", image, points),
    ]
    for (name, x, argument), order in itertools.product(calls, (1, 3)):
        ours, theirs = (
            partial(getattr(module, name), x, argument, order=order) for module in (sw.ndimage, scipy.ndimage)
        )
        yield f"{name} order {order} {x.shape} {x.dtype}", ours, theirs
    yield (
        f"spline_filter {image.shape}",
        partial(sw.ndimage.spline_filter, image),
        partial(scipy.ndimage.spline_filter, image),
    )


def main() -> None:
    print(processor())
    for peer, rows in ("PyTorch", grid_rows), ("ONNX Runtime", detection_rows), ("SciPy", transform_rows):
        for title, ours, theirs in rows() if "".join(sys.argv[1:]) in peer else ():
            times = take_turns({"ours": ours, "theirs": theirs}, rounds=3, seconds=0.02)
            print(f"{title:<56}{min(times['ours']) * 1e3:8.2f} ms {ratio(times['theirs'], times['ours']):6.1f}x {peer}")


if __name__ == "__main__":
    main()
