"""What PyTorch's exporter writes for common idioms, against PyTorch itself, at sizes other than the traced one."""

import runpy
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from harness import assert_close
from onnx_models import normal, session

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

from stridewise.onnx import load, save  # noqa: E402


def attention(x):
    tokens = x.flatten(2).transpose(1, 2)
    heads = tokens.reshape(x.shape[0], -1, 2, 2).transpose(1, 2)
    mixed = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return functional.layer_norm(mixed.transpose(1, 2).reshape(tokens.shape) + tokens, (4,))


def same_padding(x):
    rows, columns = (-x.shape[2]) % 4, (-x.shape[3]) % 4
    return functional.avg_pool2d(functional.pad(x, (columns // 2, columns - columns // 2, 0, rows)), 4)


def assignment(x):
    y = x * 2
    y[:, 1:3] = x[:, :2].sigmoid()
    return y


IDIOMS = {
    "attention": attention,
    "same_padding": same_padding,
    "assignment": assignment,
    "skip": lambda x: (
        x + functional.interpolate(functional.max_pool2d(x, 2, ceil_mode=True), x.shape[2:], mode="bilinear")
    ),
    "shuffle": lambda x: x.view(x.shape[0], 2, 2, *x.shape[2:]).transpose(1, 2).reshape(x.shape).chunk(2, 1)[1],
    "group_norm": lambda x: functional.mish(functional.group_norm(x, 2)),
    "positions": lambda x: x * torch.arange(x.shape[3], dtype=x.dtype).sin() + x[:, :1].expand(-1, 4, -1, -1),
    "reflect": lambda x: functional.normalize(functional.pad(x, (2, 1, 0, 3), mode="reflect"), dim=1).roll(1, 3),
    "unfold": lambda x: functional.unfold(x, 2, stride=2).repeat(1, 1, 2),
    "squeeze": lambda x: x.mean((2, 3), keepdim=True).squeeze(3).squeeze(2).masked_fill(x[:, :, 0, 0] > 0, 1),
    "einsum": lambda x: torch.einsum("bchw,bdhw->bcd", x, x.tanh()),
}


def export(module, x, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module.eval(), (torch.from_numpy(x),), path, dynamo=False, input_names=["x"], **options)


@pytest.mark.parametrize("idiom", IDIOMS)
def test_results_and_gradients_match(idiom, tmp_path):
    module = nn.Module()
    module.forward = IDIOMS[idiom]
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    export(module, normal(2, 4, 6, 8), tmp_path / "model.onnx", opset_version=17, dynamic_axes=axes)
    graph = load(tmp_path / "model.onnx")
    save(graph, tmp_path / "saved.onnx")
    (y,) = graph.outputs
    (dx,) = graph.gradients((y**3).sum(), ["x"])
    for x in (normal(1, 4, 5, 7), normal(3, 4, 8, 6)):
        tensor = torch.from_numpy(x).requires_grad_()
        expected = IDIOMS[idiom](tensor)
        assert_close(y.eval({"x": x}), expected.detach())
        assert_close(session(tmp_path / "saved.onnx").run(None, {"x": x})[0], expected.detach())
        assert_close(dx.eval({"x": x}), torch.autograd.grad((expected**3).sum(), tensor)[0])


@pytest.mark.parametrize("head", ["dense", "convolution"])
def test_the_fine_tuning_example_improves_any_classifier(head, tmp_path, monkeypatch, capsys):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("sklearn")
    torch.manual_seed(0)
    heads = {
        "dense": [nn.Flatten(), nn.Linear(64 * 4, 7), nn.Softmax(1)],
        "convolution": [nn.Conv2d(64, 7, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()],
    }
    module = nn.Sequential(nn.Conv2d(3, 64, 7), nn.ReLU(), *heads[head])
    export(module, normal(1, 3, 8, 8), tmp_path / "old.onnx", output_names=["scores"])
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "old.onnx"), str(tmp_path / "new.onnx")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune_onnx.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split("ONNX Runtime: ")[1].split("%")[0]) > 75
    (scores,) = session(tmp_path / "new.onnx").run(["scores"], {"x": normal(5, 3, 8, 8)})
    assert scores.shape == (5, 10)
    assert np.allclose(scores.sum(axis=1), 1) == (head == "dense")
