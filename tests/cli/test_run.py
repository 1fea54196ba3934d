"""`run`, on feeds as people have them."""

import io
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import stridewise as sw


def save_difference(first, second, result="d"):
    g = sw.Graph()
    (g.placeholder(first, (None,)) - g.placeholder(second, (None,))).named(result)
    g.save("d.safetensors")


@pytest.mark.parametrize(
    "stored", [np.array, np.asfortranarray, lambda x: x.astype("float64"), lambda x: x.astype(">f4")]
)
@pytest.mark.parametrize("feed", ["any.npy", "x=any.npy", "named.npz", "unnamed.npz", "x=unnamed.npz", "x=more.npz"])
def test_every_form_of_a_feed_gives_the_same_result(cli, net, stored, feed):
    x = np.load("x.npy")
    np.save("any.npy", stored(x))
    np.savez_compressed("named.npz", x=stored(x))
    np.savez("unnamed.npz", stored(x))
    np.savez("more.npz", labels=[1], x=stored(x))
    cli.text("run", "net.safetensors", "-o", "y.npy", feed)
    np.testing.assert_array_equal(np.load("y.npy"), net.run({"x": x})["y"], strict=True)


def test_chosen_nodes_and_json(cli, net):
    expected = net.run({"x": np.load("x.npy")}, ["hidden", "y"])
    outputs = cli.json("run", "net.safetensors", "x.npy", "--node", "hidden", "--node", "y")["outputs"]
    assert list(outputs) == ["hidden", "y"] and outputs["y"]["shape"] == [2, 4, 3, 3]
    assert outputs["hidden"]["values"] == expected["hidden"].tolist()
    assert outputs["hidden"]["min"] == expected["hidden"].min()
    assert "did you mean 'hidden'" in cli.refusal("run", "net.safetensors", "x.npy", "--node", "hiden")


def test_nan_and_empty_results(cli):
    save_difference("a", "b")
    np.savez("odd.npz", a=[np.nan, np.inf, 3], b=[0, 0, 1])
    np.savez("empty.npz", a=[], b=[])
    assert cli.json("run", "d.safetensors", "odd.npz")["outputs"]["d"]["values"] == ["nan", "inf", 2]
    assert "[nan inf  2.]" in cli.text("run", "d.safetensors", "odd.npz")
    assert cli.json("run", "d.safetensors", "empty.npz")["outputs"]["d"]["values"] == []
    assert "(0,)" in cli.text("run", "d.safetensors", "empty.npz")


@pytest.mark.parametrize("result", ["file", "/head/Add_output_0", "a=b:0"])
def test_awkward_names(cli, result):
    save_difference("in/a", "in/a=1", result)
    np.save("lr=3.npy", [5.0])
    np.save("b.npy", [2.0])
    cli.text("run", "d.safetensors", "in/a=lr=3.npy", "in/a=1=b.npy", "-o", "out.npz")
    with np.load("out.npz") as results:
        assert dict(results) == {result: [3.0]}


def test_files_named_after_placeholders_and_spare_arrays(cli):
    save_difference("a", "b")
    np.save("b.npy", [2.0])
    np.savez("rest.npz", a=[5.0], labels=[1])
    code, out, err = cli("run", "d.safetensors", "b.npy", "rest.npz")
    assert code == 0 and "[3.]" in out and "also holds 'labels'" in err


def test_feeds_that_do_not_match(cli):
    save_difference("a", "b")
    np.save("v.npy", [1.0])
    np.save("matrix.npy", [[1.0]])
    np.save("words.npy", ["one"])
    np.savez("other.npz", c=[1.0], d=[1.0])
    for feeds, reason in [
        ("v.npy", "cannot tell which placeholder"),
        ("a=v.npy", "no feed for 'b'"),
        ("a=v.npy a=v.npy", "fed twice"),
        ("c=v.npy", "no placeholder named 'c'"),
        ("other.npz", "none is named after a placeholder"),
        ("a=absent.npy", "absent.npy: No such file"),
        ("a=v.npy b=matrix.npy", "has shape (1, 1)"),
        ("a=v.npy b=words.npy", "must hold numbers"),
    ]:
        assert reason in cli.refusal("run", "d.safetensors", *feeds.split())


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_pickles_are_never_loaded(cli, net):
    Path("raw.npy").write_bytes(pickle.dumps(Trap()))
    np.save("objects.npy", {"x": Trap()})
    np.savez("objects.npz", x=Trap())
    for name in ("raw.npy", "objects.npy", "objects.npz"):
        assert "could run code" in cli.refusal("run", "net.safetensors", name)
    assert not Path("sprung").exists()


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_truncated_files(cli, net, save):
    save(buffer := io.BytesIO(), np.load("x.npy"))
    data = buffer.getvalue()
    for length in (7, 20, 128, len(data) // 2, len(data) - 1):
        Path("cut").write_bytes(data[:length])
        assert "cut is truncated or damaged" in cli.refusal("run", "net.safetensors", "cut")


def test_foreign_files(cli, net):
    Path("empty.npy").touch()
    Path("table.csv").write_text("1,2\n")
    with zipfile.ZipFile("weights.pt", "w") as archive:
        archive.writestr("data.pkl", "not an array")
    assert "is empty" in cli.refusal("run", "net.safetensors", "empty.npy")
    assert "not a .npy or .npz file" in cli.refusal("run", "net.safetensors", "table.csv")
    assert "not one of arrays" in cli.refusal("run", "net.safetensors", "weights.pt")
    assert "not a stridewise graph" in cli.refusal("run", "x.npy", "net.safetensors")


def test_an_input_is_never_overwritten(cli, net):
    before = Path("x.npy").read_bytes()
    os.symlink("x.npy", "soft.npy")
    os.link("x.npy", "hard.npy")
    for target in ("x.npy", "./x.npy", "soft.npy", "hard.npy", "net.safetensors"):
        assert "would overwrite the input" in cli.refusal("run", "net.safetensors", "x=x.npy", "-o", target)
    assert Path("x.npy").read_bytes() == before


def test_outputs_that_cannot_be_written(cli, net):
    run = ("run", "net.safetensors", "x.npy")
    assert "holds one array" in cli.refusal(*run, "--node", "y", "--node", "hidden", "-o", "y.npy")
    assert "must end in .npz or .npy" in cli.refusal(*run, "-o", "y.txt")


def test_bfloat16_is_written_as_float32(cli):
    pytest.importorskip("ml_dtypes")
    g = sw.Graph()
    sw.relu(g.placeholder("x", (2,), "bfloat16"))
    g.save("m")
    np.save("x.npy", [-1, 1.5])
    assert "written as float32" in cli("run", "m", "x.npy", "-o", "y.npy").err
    np.testing.assert_array_equal(np.load("y.npy"), np.float32([0, 1.5]), strict=True)
