"""`audit`: finding the function, the exit code, and functions that misbehave."""

import json
from pathlib import Path

import pytest

KERNELS = """
import os
import signal

import numpy as np
from stridewise.dialects import torch

def right(*args, **kwargs):
    print("chatter")
    os.write(1, b"more chatter")
    return torch.conv1d(*args, **kwargs)

def flipped(input, weight, *args, **kwargs):
    return torch.conv1d(input, weight[..., ::-1], *args, **kwargs)

def no_gradient(dy, *args, **kwargs):
    return [np.zeros_like(a) for a in (*args, *kwargs.values()) if isinstance(a, np.ndarray)]

def single_only(input, *args, **kwargs):
    if input.dtype != np.float32:
        raise NotImplementedError
    return torch.conv1d(input, *args, **kwargs)

def fatal(*args, **kwargs):
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def audit(cli):
    Path("kernels.py").write_text(KERNELS)
    return lambda *words: cli("audit", *words, "--like", "torch.conv1d", "--calls", 30, "--seconds", 600)


def test_a_right_function_passes_and_its_prints_stay_out_of_the_json(audit):
    code, out, err = audit("kernels:right", "--json")
    assert code == 0 and json.loads(out)["calls"] == 30 and "more chatter" in err


def test_a_fault_gives_its_cause_and_a_reproducer(audit):
    code, out, _ = audit("kernels.py:flipped")
    assert code == 1 and "kernel flipped" in out and "To reproduce" in out and "announced" not in out


def test_a_wrong_gradient(audit):
    code, out, _ = audit("kernels:right", "--vjp", "kernels:no_gradient", "--json")
    assert code == 1 and "gradient" in json.loads(out)["finding"]["message"]


def test_declined_calls(audit):
    code, out, _ = audit("kernels:single_only", "--declines", "NotImplementedError", "--json")
    assert code == 0 and json.loads(out)["declined"] > 0


def test_killing_the_interpreter_is_a_finding(audit):
    code, out, _ = audit("kernels:fatal")
    assert code == 1 and "ended the interpreter" in out and "Last call: fatal(" in out


@pytest.mark.parametrize(
    ("function", "like", "reason"),
    [
        ("kernels", "torch.conv1d", "MODULE:FUNCTION"),
        ("kernels:absent", "torch.conv1d", "has nothing named absent"),
        ("broken:f", "torch.conv1d", "broken.py, line 2"),
        ("kernels:right", "torch.conv", "torch.conv"),
    ],
)
def test_mistakes(cli, audit, function, like, reason):
    Path("broken.py").write_text("\n1 / 0")
    assert reason in cli.refusal("audit", function, "--like", like)
