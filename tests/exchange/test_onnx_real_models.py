"""Each .onnx file in the folder that STRIDEWISE_TEST_MODELS names: results, saving, and a gradient."""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from onnx_models import onnx, session

pytest.importorskip("onnxruntime")

from stridewise.onnx import load, save

FOLDER = os.environ.get("STRIDEWISE_TEST_MODELS")
each_model = pytest.mark.parametrize(
    "path", sorted(Path(FOLDER).glob("*.onnx")) if FOLDER else [], ids=lambda p: p.stem
)


def feeds_for(path, graph, batch, side):
    """Dark strokes on a light page, since a text detector answers plain noise with zeros."""
    ((name, source),) = graph.placeholders.items()
    height = 48 if "_rec_" in path.name or "_cls_" in path.name else side  # These read lines of a fixed height.
    free = (batch, side, height, 2 * side)
    shape = [size if isinstance(size, int) else free[axis] for axis, size in enumerate(source.shape)]
    x = np.random.default_rng(0).random(shape)
    if source.dtype.kind != "f":
        return {name: (255 * x).astype(source.dtype)}
    if len(shape) == 4:
        rows, columns = np.indices(shape[2:])
        x = np.where((rows % 32 > 10) & (rows % 32 < 26) & ((columns + rows // 4) % 7 < 2), -1, 0.8) + 0.1 * x
    return {name: x.astype(source.dtype)}


def in_float64(path):
    model = onnx.load(path)
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in (*model.graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype(float), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == onnx.TensorProto.FLOAT:
            attribute.i = onnx.TensorProto.DOUBLE
    for source in model.graph.input:
        if source.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            source.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    return model


@each_model
def test_results_match_onnx_runtime_at_several_sizes(path, tmp_path):
    graph = load(path)
    save(graph, tmp_path / "saved.onnx")
    original, saved = session(path), session(tmp_path / "saved.onnx")
    for batch, side in ((1, 64), (2, 96), (1, 160)):
        feeds = feeds_for(path, graph, batch, side)
        expected = original.run(None, feeds)
        for results in (graph.run(feeds).values(), saved.run(None, feeds)):
            for got, want in zip(results, expected, strict=True):
                assert got.shape == want.shape
                assert np.linalg.norm(got - want) < 1e-3 * np.linalg.norm(want)


@each_model
def test_the_gradient_matches_a_directional_difference(path):
    graph, rng = load(in_float64(path)), np.random.default_rng(0)
    feeds = feeds_for(path, graph, 1, 64)
    weights = rng.standard_normal(graph.outputs[0].eval(feeds).shape)
    loss = (graph.outputs[0] * weights).sum()
    variables = list(graph.variables.values())
    gradients = graph.run(feeds, nodes := graph.gradients(loss, variables))
    starts = [variable.value for variable in variables]
    directions = [rng.standard_normal(start.shape) * np.abs(start).mean() for start in starts]

    def loss_at(step):
        for variable, start, direction in zip(variables, starts, directions, strict=True):
            variable.value = start + step * direction
        return loss.eval(feeds)

    slope = sum(np.vdot(gradients[node.name], direction) for node, direction in zip(nodes, directions, strict=True))
    assert slope != 0
    assert (loss_at(1e-8) - loss_at(-1e-8)) / 2e-8 == pytest.approx(slope, rel=1e-3)


def test_the_saliency_example_sees_an_egyptian_cat(tmp_path, monkeypatch, capsys):
    if not FOLDER or not (path := Path(FOLDER, "resnet18.onnx")).exists():
        pytest.skip("needs the pretrained resnet18.onnx")
    monkeypatch.setattr(sys, "argv", ["example", "--model", str(path), "--picture", str(tmp_path / "cat.png")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "resnet_saliency.py"), run_name="__main__")
    assert "ImageNet class 285" in capsys.readouterr().out
    assert (tmp_path / "cat.png").read_bytes().startswith(b"\x89PNG")
