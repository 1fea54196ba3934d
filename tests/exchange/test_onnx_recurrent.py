"""The options of ONNX's recurrent operators that its node tests leave out, against ONNX Runtime."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import assert_close
from onnx_models import normal, onnx, session

pytest.importorskip("onnxruntime")

from stridewise.onnx import load, save

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# How many numbers each takes.
FUNCTIONS = dict.fromkeys(["Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"], 0)
FUNCTIONS |= {"LeakyRelu": 1, "ThresholdedRelu": 1, "Elu": 1, "Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2}


@st.composite
def models(draw, kind):
    direction = draw(st.sampled_from(["forward", "reverse", "bidirectional"]))
    directions, rows = 1 + (direction == "bidirectional"), 4 * GATES[kind]
    options = {"direction": direction, "hidden_size": 4, "clip": draw(st.sampled_from([None, 0.7]))}
    options |= {
        name: draw(st.integers(0, 1))
        for name in {"GRU": ["linear_before_reset"], "LSTM": ["input_forget"]}.get(kind, [])
    }
    if draw(st.booleans()):
        names = [draw(st.sampled_from(list(FUNCTIONS))) for _ in range(max(GATES[kind] - 1, 1) * directions)]
        options["activations"] = names
        for count, attribute in enumerate(["activation_alpha", "activation_beta"]):
            users = [place for place, name in enumerate(names) if FUNCTIONS[name] > count]
            options[attribute] = [0.3 + 0.1 * place + 0.2 * count for place in users] or None
    optional = {"b": normal(directions, 2 * rows), "lengths": np.int32([2, 5, 0]), "h": normal(directions, 3, 4)}
    optional |= {"c": normal(directions, 3, 4, seed=1), "p": normal(directions, 12)} if kind == "LSTM" else {}
    chosen = [name if draw(st.booleans()) else "" for name in optional]
    arrays = {"w": normal(directions, rows, 2) / 4, "r": normal(directions, rows, 4) / 4}
    arrays |= {name: optional[name] if name == "lengths" else optional[name] / 4 for name in chosen if name}
    outputs = ["y", "last_h", "last_c"][: 2 + (kind == "LSTM")]
    helper, single = onnx.helper, onnx.TensorProto.FLOAT
    graph = helper.make_graph(
        [helper.make_node(kind, ["x", "w", "r", *chosen], outputs, **options)],
        kind,
        [helper.make_tensor_value_info("x", single, ["steps", "batch", 2])],
        [helper.make_tensor_value_info(name, single, [None] * (3 + (name == "y"))) for name in outputs],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


@pytest.mark.parametrize("kind", GATES)
def test_loading_and_saving_keep_the_results(kind, tmp_path):
    @settings(max_examples=25)
    @given(models(kind))
    def check(model):
        feeds, graph = {"x": normal(5, 3, 2)}, load(model)
        save(graph, tmp_path / "copy.onnx")
        for results in (graph.run(feeds).values(), session(tmp_path / "copy.onnx").run(None, feeds)):
            for got, want in zip(results, session(model).run(None, feeds), strict=True):
                assert_close(got, want)

    check()


def test_the_example_learns_and_its_export_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["read_digit_lines.py", str(tmp_path / "lines.onnx")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "read_digit_lines.py"), run_name="__main__")
    ours, theirs = map(float, re.findall(r"reads ([\d.]+)%", capsys.readouterr().out))
    # Reading only the digits that are not blotted would give 82%.
    assert ours >= 95 and theirs == pytest.approx(ours, abs=0.1)
