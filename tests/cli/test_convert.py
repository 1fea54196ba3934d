"""`convert`, and the other commands on ONNX files."""

import os
from pathlib import Path

import numpy as np
import pytest

import stridewise as sw

onnx = pytest.importorskip("onnx")


def test_there_and_back(cli, net):
    assert cli.json("convert", "net.safetensors", "net.ONNX")["format"] == "onnx"
    onnx.checker.check_model(onnx.load("net.ONNX", "protobuf"), full_check=True)
    cli.text("convert", "net.ONNX", "back.safetensors")
    feeds = {"x": np.load("x.npy")}
    np.testing.assert_allclose(sw.load("back.safetensors").run(feeds)["y"], net.run(feeds)["y"], atol=1e-5)


def test_the_other_commands_take_onnx(cli, net):
    cli.text("convert", "net.safetensors", "net.onnx", "--node", "hidden")
    assert cli.json("summary", "net.onnx")["outputs"] == ["hidden"]
    assert cli.json("profile", "net.onnx")["flops"] == 2 * 36 * 72
    cli.text("run", "net.onnx", "x.npy", "-o", "hidden.npy")
    np.testing.assert_allclose(np.load("hidden.npy"), net["hidden"].eval({"x": np.load("x.npy")}), atol=1e-5)


def test_metadata_survives_conversion(cli, net):
    cli.text("convert", "net.safetensors", "net.onnx")
    model = onnx.load("net.onnx")
    onnx.helper.set_model_props(model, {"labels": "cat dog"})
    onnx.save(model, "net.onnx")
    cli.text("convert", "net.onnx", "back.safetensors")
    cli.text("convert", "back.safetensors", "again.onnx", "--opset", "14")
    again = onnx.load("again.onnx")
    assert (again.metadata_props, again.opset_import[0].version) == (model.metadata_props, 14)


def test_every_command_takes_the_shape_that_a_model_needs(cli):
    text = '<ir_version: 9, opset_import: ["": 17]> m (float[a, b] x) => (float[c] y) { y = Squeeze(x) }'
    onnx.save(onnx.parser.parse_model(text), "squeeze.onnx")
    np.save("x.npy", np.ones((1, 3)))
    for command, *rest in ["summary"], ["profile"], ["run", "x.npy"], ["convert", "fixed.safetensors"]:
        assert "shapes=" in cli.refusal(command, "squeeze.onnx", *rest)
        cli.text(command, "squeeze.onnx", *rest, "--shape", "1,3")
    assert "keeps its own" in cli.refusal("run", "fixed.safetensors", "x.npy", "--shape", "1,3")


def test_refusals(cli, net):
    os.symlink("net.safetensors", "link.onnx")
    assert "would overwrite the input" in cli.refusal("convert", "net.safetensors", "link.onnx")
    Path("damaged.onnx").write_bytes(b"\x08\x07\xff\xff")
    assert "damaged" in cli.refusal("convert", "damaged.onnx", "out.safetensors")
    assert not Path("out.safetensors").exists()
