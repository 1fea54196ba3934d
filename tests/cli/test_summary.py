"""`summary`, its drawing, and the notebook's table."""

import itertools
import random
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import stridewise as sw
from stridewise.cli.layout import lay_out

HOSTILE = "<script>&$\\frac{$\x1b[2J"
ESCAPED = r"<script>&$\frac{$\x1b[2J"


@pytest.fixture
def hostile(cli):
    g = sw.Graph()
    sw.relu(g.placeholder(HOSTILE, (HOSTILE, 2)))
    g.save("hostile")
    return g


def test_the_figures(cli, net):
    facts = cli.json("summary", "net.safetensors", "--shape", "5,2,6,6")
    assert (facts["inputs"], facts["outputs"], facts["trainable_parameters"]) == (["x"], ["y"], 72)
    assert facts["nodes"][2] == {
        "name": "hidden",
        "op": "conv",
        "shape": [5, 4, 6, 6],
        "dtype": "float32",
        "parameters": 0,
        "flops": 2 * 5 * 36 * 72,
        "inputs": ["x", "w"],
    }
    assert facts["flops"] == sum(node["flops"] for node in facts["nodes"])
    assert f"{facts['flops'] // 5:,} for a batch of 1" in cli.text("summary", "net.safetensors")


def test_unknown_sizes_say_how_to_give_them(cli):
    g = sw.Graph()
    sw.relu(g.placeholder("a=b", (None, 3, "width")))
    g.save("m")
    assert "--shape a=b=?,3,?" in cli.text("summary", "m")
    assert cli.json("summary", "m")["flops"] is None
    assert cli.json("summary", "m", "--shape", "a=b=2x3x4")["flops"] == 24
    for shape, reason in [
        ("2,3", "does not fit"),
        ("2,4,4", "must be 3"),
        ("x=1", "no placeholder"),
        ("-", "numbers"),
    ]:
        assert reason in cli.refusal("summary", "m", "--shape", shape)


@pytest.mark.parametrize("columns", [40, 60, 80])
def test_a_narrow_terminal_gets_less_and_a_pipe_everything(cli, net, monkeypatch, columns):
    name = net["hidden"].named("/".join(["block"] * 20)).name
    net.save("net.safetensors")
    assert cli.text("summary", "net.safetensors").count(name) == 2
    monkeypatch.setenv("COLUMNS", str(columns))
    text = cli.text("summary", "net.safetensors")
    assert max(map(len, text.splitlines())) <= columns and "No room for" in text and "max_pool" in text


def test_names_stay_text(cli, hostile):
    text = cli.text("summary", "hostile", "--draw", "g.svg")
    assert ESCAPED in text and "\x1b" not in text
    picture = ElementTree.parse("g.svg")
    assert ESCAPED in [label.text for label in picture.findall("{*}text")] and not picture.findall(".//{*}script")
    page = ElementTree.fromstring(hostile._repr_html_().replace("<br>", ""))
    assert page.find(".//td").text == ESCAPED and "tex2jax_ignore" in page.get("class")


def test_matplotlib_does_not_read_names_as_tex(cli, hostile):
    pytest.importorskip("matplotlib")
    cli.text("summary", "hostile", "--draw", "g.png")
    assert Path("g.png").read_bytes().startswith(b"\x89PNG")


def test_svg_needs_no_matplotlib(cli, net, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "stridewise[plot]" in cli.refusal("summary", "net.safetensors", "--draw", "g.png")
    cli.text("summary", "net.safetensors", "--draw", "g.svg")
    labels = [label.text for label in ElementTree.parse("g.svg").findall("{*}text")]
    assert {"conv", "w (4, 2, 3, 3)", "kernel 2x2, stride 2x2", "max_pool (output)"} <= set(labels)


def test_an_empty_graph(cli):
    sw.Graph().save("m")
    assert "ops: 0" in cli.text("summary", "m", "--draw", "g.svg")
    assert "nothing to compute" in cli.refusal("run", "m")


@pytest.mark.parametrize("seed", range(10))
def test_a_layout_keeps_every_edge_and_overlaps_nothing(seed):
    draw = random.Random(seed)
    sources = [draw.sample(range(number), min(number, draw.randrange(4))) for number in range(40)]
    boxes, rows = lay_out([draw.uniform(20, 200) for _ in sources], sources)

    def source_of(spot):
        return boxes.index(spot) if spot.width else source_of(*spot.above)

    assert [list(map(source_of, box.above)) for box in boxes] == sources
    for row in rows:
        assert all(lower.row == spot.row + 1 for spot in row for lower in spot.below)
        assert all(a.x + a.width / 2 < b.x - b.width / 2 for a, b in itertools.pairwise(row))


def test_a_long_formula_for_a_size_is_left_to_the_json(cli):
    g = sw.Graph()
    x = g.placeholder("x", ("batch", 3, "a_rather_long_name"))
    sw.max_pool(x, 2).named("y")
    g.save("m")
    assert "(batch, 3, ?)" in cli.text("summary", "m") and "(batch, 3, ?)" in g.summary()
    assert cli.json("summary", "m")["nodes"][1]["shape"] == ["batch", 3, "a_rather_long_name//2"]
