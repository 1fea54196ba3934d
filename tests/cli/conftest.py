"""The command, run in a scratch folder, and a small model for it."""

import json
from typing import NamedTuple

import numpy as np
import pytest

import stridewise as sw
from stridewise.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


class Command:
    def __init__(self, capture):
        self.capture = capture

    def __call__(self, *words):
        code = main([str(word) for word in words])
        return Result(code, *self.capture.readouterr())

    def text(self, *words):
        result = self(*words)
        assert result.code == 0, result.err
        return result.out

    def json(self, *words):
        return json.loads(self.text(*words, "--json"), parse_constant=pytest.fail)

    def refusal(self, *words):
        """The one line that a mistake earns."""
        code, out, err = self(*words)
        assert (code, out, err.count("\n")) == (2, "", 1), err
        assert err.startswith("stridewise: error: ")
        return err


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    return Command(capfd)


@pytest.fixture
def net(cli):
    """Saved as net.safetensors, with a batch of two in x.npy."""
    rng = np.random.default_rng(0)
    g = sw.Graph()
    x = g.placeholder("x", (None, 2, 6, 6))
    hidden = sw.conv(x, g.variable("w", rng.standard_normal((4, 2, 3, 3)), "float32"), padding=1).named("hidden")
    g.outputs = [sw.max_pool(sw.relu(hidden), 2).named("y")]
    g.save("net.safetensors")
    np.save("x.npy", rng.standard_normal((2, 2, 6, 6), np.float32))
    return g
