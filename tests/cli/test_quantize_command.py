"""`stridewise quantize`."""

import numpy as np
import pytest

import stridewise as sw


@pytest.fixture
def images(cli):
    graph = sw.Graph()
    h = sw.relu(sw.layers.conv(graph.placeholder("x", (None, 2, 8)), 32, 3, name="first"))
    graph.outputs = [sw.layers.conv(h, 32, 3, name="y")]
    graph.save("float.safetensors")
    np.save("x.npy", x := np.random.default_rng(0).standard_normal((9, 2, 8), np.float32))
    return x


def test_it_writes_the_model_that_it_reports_on(cli, images):
    report = cli.json("quantize", "float.safetensors", "x.npy", "-o", "small.safetensors", "--keep-float", "first")
    exact, rounded = (sw.load(f"{name}.safetensors").run({"x": images})["y"] for name in ("float", "small"))
    assert report["errors"] == {"first": 0, "y": pytest.approx(np.linalg.norm(rounded - exact) / np.linalg.norm(exact))}
    assert report["quantized_bytes"] < report["float_bytes"] / 2


def test_mistakes_are_refused(cli, images):
    assert "no examples" in cli.refusal("quantize", "float.safetensors", "-o", "small.safetensors")
    assert "overwrite" in cli.refusal("quantize", "float.safetensors", "x.npy", "-o", "float.safetensors")
