"""`profile`. Times are only checked for being consistent."""

import numpy as np
import pytest

import stridewise as sw


def test_each_step_has_its_time_algorithm_and_rate(cli, net):
    facts = cli.json("profile", "net.safetensors", "--shape", "5,2,6,6", "--runs", 2, "--threads", 1)
    assert (facts["feeds"], facts["threads"], facts["runs"]) == ({"x": [5, 2, 6, 6]}, 1, 2)
    (conv,) = [step for step in facts["steps"] if step["op"].startswith("conv")]
    assert conv["shape"] == [5, 4, 6, 6] and conv["flops"] >= 2 * 5 * 36 * 72 and conv["algorithm"] != "numpy"
    assert conv["gflops_per_second"] == pytest.approx(conv["flops"] / conv["seconds"] / 1e9)
    assert facts["flops"] == sum(step["flops"] for step in facts["steps"])


def test_the_table(cli, net):
    text = cli.text("profile", "net.safetensors", "x.npy")
    assert "GFLOP/s" in text and "100.0%" in text and "feeds: x (2, 2, 6, 6)" in text
    assert "max_pool" not in cli.text("profile", "net.safetensors", "--node", "hidden")
    assert len(cli.json("profile", "net.safetensors", "--top", 1)["steps"]) == 1


def test_made_up_feeds_follow_the_given_batch(cli):
    g = sw.Graph()
    sw.softmax_cross_entropy(g.placeholder("logits", (None, 3)), g.placeholder("labels", (None,), "int64"))
    g.save("m")
    np.save("logits.npy", np.zeros((7, 3)))
    assert cli.json("profile", "m")["feeds"] == {"logits": [1, 3], "labels": [1]}
    assert cli.json("profile", "m", "logits.npy")["feeds"] == {"logits": [7, 3], "labels": [7]}
    assert "not that of --shape" in cli.refusal("profile", "m", "logits.npy", "--shape", "logits=2,3")
    assert "which placeholder" in cli.refusal("profile", "m", "--shape", "2,3")


def test_open_sizes_are_asked_for(cli):
    g = sw.Graph()
    sw.relu(g.placeholder("x", (None, 3, None)))
    g.save("m")
    assert "--shape x=?,3,?" in cli.refusal("profile", "m")


def test_a_graph_with_nothing_left_to_run(cli):
    g = sw.Graph()
    np.exp(g.constant("c", 1.0))
    g.save("m")
    assert "feeds: none" in cli.text("profile", "m")


def test_a_fall_back_is_shown_with_its_reason(cli):
    g = sw.Graph()
    x = g.placeholder("x", (None, 3))
    x * np.cumsum(np.ones_like(x), 0)
    g.save("m")
    assert cli.json("profile", "m")["fallbacks"] == []
    (reason,) = cli.json("profile", "m", "--shape", "20000,3")["fallbacks"]
    assert "(20000, 3) follows from the sizes alone" in reason
    assert "fall-back: planned for these sizes alone" in cli.text("profile", "m", "--shape", "20000,3")
