"""`explain`. The calls that it prints are run, on the dialects and on PyTorch itself."""

import functools
import math
import random
import re
import shlex
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import stridewise as sw
from stridewise import dialects


def explain(cli, text):
    return cli.json("explain", *text.split())["frameworks"]


def random_windows(cli, count):
    """(op, x, w, the result in stridewise, what explain says of each framework)"""
    draw, rng = random.Random(0), np.random.default_rng(0)
    for _ in range(count):
        op, rank = draw.choice(["conv", "max_pool", "avg_pool"]), draw.choice([1, 1, 2, 2, 3])
        size, kernel, stride, dilation = (
            [draw.choice(values) for _ in range(rank)]
            for values in (range(7, 12), range(1, 5), (1, 2, 3), (1, 1, 1, 2))
        )
        even = [(cells, cells) for cells in draw.choices(range(3), k=rank)]
        uneven = [draw.choices(range(3), k=2) for _ in size]
        padding = draw.choice([even, even, even, uneven, "same", "same_lower", "causal", "full", "valid"])
        ceil = op != "conv" and not isinstance(padding, str) and draw.random() < 0.4
        words = [padding] if isinstance(padding, str) else [f"{before}:{after}" for before, after in padding]
        flags = ["--op", op, "-i", *size, "-k", *kernel, "-s", *stride, "-d", *dilation, "-p", *words]
        x, w = rng.standard_normal((1, 1, *size)), rng.standard_normal((1, 1, *kernel))
        window = {"stride": stride, "dilation": dilation, "padding": padding} | ({"ceil_mode": True} if ceil else {})
        y = getattr(sw, op)(x, w if op == "conv" else kernel, **window)
        yield op, x, w, y, cli.json("explain", *flags, *["--ceil-mode"] * ceil)["frameworks"]


def padded(op, x, advice):
    pads = advice.get("pad_first", [(0, 0)] * (x.ndim - 2))
    return np.pad(x, [(0, 0), (0, 0), *pads], constant_values=-np.inf if op == "max_pool" else 0)


def onnx_node(operator, *arrays, **attributes):
    import onnx

    from stridewise.onnx import Backend

    return Backend.run_node(onnx.helper.make_node(operator, ["x", "w"][: len(arrays)], ["y"], **attributes), arrays)[0]


def evaluate(framework, call, x, w):
    """With one image and one channel, every framework's layout is a reshape."""
    names = {"sw": sw, "tf": SimpleNamespace(nn=dialects.tensorflow), "execute": dialects.nd4j.execute, "x": x, "w": w}
    names["F"] = dialects.torch if framework == "pytorch" else dialects.chainer
    if framework in ("tensorflow", "nd4j"):
        names["w"] = w.reshape(*w.shape[2:], 1, 1)
    if framework == "tensorflow":
        names["x"] = np.moveaxis(x, 1, -1)
    if framework == "nd4j" and "pool" in call and x.ndim == 3:
        names["x"] = x[None]
    names |= vars(dialects.systemds) | {"X": x.reshape(1, -1), "W": w.reshape(1, -1), "b": np.zeros((1, 1))}
    if framework == "onnx":
        names |= {name: functools.partial(onnx_node, name) for name in ("Conv", "MaxPool", "AveragePool")}
    result = eval(call.replace("::", "."), names)
    return (result[0] if isinstance(result, list | tuple) else result).ravel()


def test_every_printed_call_does_what_is_said_of_it(cli):
    seen = set()
    for op, x, w, y, frameworks in random_windows(cli, 120):
        for name, facts in frameworks.items():
            given, advice = facts["same_arguments"], facts["same_windows"]
            if "call" in given:
                assert evaluate(name, given["call"], x, w).size == math.prod(given["output"])
            if "call" in advice:
                result = evaluate(name, advice["call"], padded(op, x, advice), w)
                assert result.size == y.size
                if not advice["padding_counts_in_average"]:
                    np.testing.assert_allclose(result, y.ravel(), atol=1e-9, err_msg=advice["call"])
                    seen.add((name, op))
    assert len(seen) == 3 * len(frameworks)


@pytest.mark.filterwarnings("ignore:Using padding")
def test_pytorch_itself_agrees(cli):
    torch = pytest.importorskip("torch")
    compared = 0
    for op, x, w, y, frameworks in random_windows(cli, 80):
        advice = frameworks["pytorch"]["same_windows"]
        if "call" in advice and not advice["padding_counts_in_average"]:
            names = {"F": torch.nn.functional, "x": torch.tensor(padded(op, x, advice)), "w": torch.tensor(w)}
            np.testing.assert_allclose(eval(advice["call"], names), y, atol=1e-9, err_msg=advice["call"])
            compared += 1
    assert compared > 40


def test_the_known_disagreements(cli):
    same = explain(cli, "--size 8 --kernel 3 --stride 2 --padding SAME")
    assert same["tensorflow"]["same_arguments"]["padding"] == [[0, 1]]
    assert "stride of 1" in same["pytorch"]["same_arguments"]["refused"]
    assert same["pytorch"]["same_windows"]["pad_first"] == [[0, 1]]

    chainer = explain(cli, "--op max_pool --size 8 --kernel 3 --stride 2")["chainer"]
    assert chainer["same_arguments"]["output"] == [4] and not chainer["same_arguments"]["matches"]
    assert chainer["same_windows"]["output"] == [3] and "cover_all=False" in chainer["same_windows"]["call"]

    assert explain(cli, "-i 11 -k 1 -s 4 -p same")["nd4j"]["same_arguments"]["padding"] == [[-1, -1]]
    assert "no dilation" in explain(cli, "-i 9x9 -k 3 -d 2")["systemds"]["same_windows"]["refused"]
    assert "half" in explain(cli, "--op max_pool -i 9 -k 2 -p 2")["pytorch"]["same_arguments"]["refused"]


def test_the_terminal_drawing(cli):
    text = cli.text("explain", "--size", 6, "--kernel", 2, "--stride", 3, "--dilation", 2, "-p", "1:0", "--ceil-mode")
    assert "  input  . _ # # _ # # + +\n  out 0  o - X\n  out 1        X - X\n  out 2              X - o\n" in text


@pytest.mark.parametrize("window", ["-i 2000000000 -k 3", "-i 224x224 -k 200 -p full", "-i 999 -k 2 -s 400"])
def test_a_narrow_terminal(cli, monkeypatch, window):
    monkeypatch.setenv("COLUMNS", "40")
    text = cli.text("explain", *window.split())
    assert text.isascii() and max(map(len, text.splitlines())) <= 40 and "~" in text


def test_the_picture_has_a_cell_for_each_tap(cli):
    cli.text("explain", "-i", 5, "-k", 3, "-p", 1, "--draw", "w.svg")
    fills = [box.get("fill") for box in ElementTree.parse("w.svg").findall("{*}rect")][1:-4]  # Without page and key.
    assert sorted(map(fills.count, set(fills))) == [2, 2, 5, 13]


@pytest.mark.parametrize(("name", "start"), [("w.png", b"\x89PNG"), ("w.PDF", b"%PDF")])
def test_other_picture_formats(cli, name, start):
    pytest.importorskip("matplotlib")
    cli.text("explain", "-i", "5x50", "-k", 3, "--draw", name)
    assert Path(name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("-i 2 -k 3", "no window fits"),
        ("-i 0 -k 1", "size must be at least 1"),
        ("-i 5 -k 3 -s 0", "stride must be at least 1"),
        ("-i five -k 3", "whole numbers"),
        ("-i 5 -k 3 -p 0,1", "BEFORE:AFTER"),
        ("-i 5 -k 3 -p -1", "takes cells"),
        ("-i 5x5x5 -k 3x3", "--kernel has 2 entries"),
        ("-i 5 -k 3 -p same --ceil-mode", "cannot go with ceil_mode"),
        ("-i 5 -k 3 --op conv --ceil-mode", "for pools"),
        ("-i 999999 -k 99999", "limit"),
        ("-i 5 -k 3 --draw w.gif", r"must end in \.svg"),
        ("-i 5 -k 3 --draw absent/w.svg", "no folder"),
    ],
)
def test_mistakes(cli, words, reason):
    assert re.search(reason, cli.refusal("explain", *words.split()))


def test_the_manual_shows_what_the_command_prints(cli):
    pytest.importorskip("onnx")
    page = (Path(__file__).parents[2] / "docs/command-line.md").read_text()
    command, shown = re.search(r"```console\n\$ stridewise (.*?)\n(.*?)```", page, re.DOTALL).groups()
    assert cli.text(*shlex.split(command)) == shown
