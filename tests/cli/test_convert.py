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


def test_metadata_is_not_lost_silently(cli, net):
    cli.text("convert", "net.safetensors", "net.onnx")
    model = onnx.load("net.onnx")
    onnx.helper.set_model_props(model, {"labels": "cat dog"})
    onnx.save(model, "net.onnx")
    assert "metadata ('labels')" in cli("convert", "net.onnx", "back.safetensors").err


def test_refusals(cli, net):
    os.symlink("net.safetensors", "link.onnx")
    assert "would overwrite the input" in cli.refusal("convert", "net.safetensors", "link.onnx")
    Path("damaged.onnx").write_bytes(b"\x08\x07\xff\xff")
    assert "damaged" in cli.refusal("convert", "damaged.onnx", "out.safetensors")
    assert not Path("out.safetensors").exists()
