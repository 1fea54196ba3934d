"""The audit, both ways: it finds and names planted faults, and passes functions that are right."""

import dataclasses
import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from planted_faults import FAULTS, right, vjp_of

from stridewise import dialects
from stridewise.dialects import systemds
from stridewise.dialects import torch as F
from stridewise.testing import audit
from stridewise.testing.auditing.calls import RECIPES

UNHURRIED = {"seconds": 3600}


def run_reproducer(report, **names):
    """Run the code with the audited function's import replaced by `names`."""
    lines = [line for line in report.finding.reproducer.splitlines() if "planted_faults" not in line]
    exec("\n".join(lines), names)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named_and_its_reproducer_tells_wrong_from_right(name):
    like, words, function, vjp = FAULTS[name]
    report = audit(function, like, vjp, **UNHURRIED)
    assert not report.ok
    assert words in str(report)
    with pytest.raises(NotImplementedError if report.finding.kind == "crash" else AssertionError):
        exec(report.finding.reproducer, {})
    run_reproducer(report, **{name: vjp_of(right(like)) if vjp else right(like)})


def test_a_failure_is_shrunk_to_a_minimal_call():
    like, _, function, _ = FAULTS["true_convolution"]
    finding = audit(function, like, seed=3, **UNHURRIED).finding
    assert finding.call == "true_convolution(input, weight)"
    assert {finding.details[0], finding.details[1]} <= {
        f"{name}: float64 {shape}" for name in ("input", "weight") for shape in [(1, 1, 1, 2), (1, 1, 2, 1)]
    }


def test_without_hypothesis_the_fault_is_reported_unshrunk(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    like, words, function, _ = FAULTS["starts_from_zero"]
    report = audit(function, like, **UNHURRIED)
    assert words in str(report)
    assert "stridewise[audit]" in str(report)


def test_the_same_seed_gives_the_same_report_which_is_plain_data():
    like, _, function, _ = FAULTS["skips_nan"]
    first, second = (json.dumps(dataclasses.asdict(audit(function, like, seed=5, **UNHURRIED))) for _ in range(2))
    assert first == second


def test_every_dialect_function_can_be_audited():
    modules = {name: getattr(dialects, name) for name in ("torch", "tensorflow", "chainer")}
    functions = {f"{dialect}.{name}" for dialect, module in modules.items() for name in module.__all__}
    layers = {f"systemds.{name}.{way}" for name in systemds.__all__ for way in getattr(systemds, name).__all__}
    # A recipe draws neither lists of weights nor random results.
    others = {name for name in functions | layers if re.search(r"n_step_|torch\.(lstm|gru|rnn)|\.init", name)}
    assert (functions | layers | {"nd4j.execute"}) - set(RECIPES) == others | {"tensorflow.image"}


@pytest.mark.parametrize("like", RECIPES)
def test_our_own_function_passes(like):
    report = audit(right(like), like, None if like.startswith("nd4j") else vjp_of(right(like)), calls=6, **UNHURRIED)
    assert report.ok, str(report)
    assert report.calls == 6


@pytest.mark.filterwarnings("ignore:.*(stft with return_complex|A window was not provided)")
@pytest.mark.parametrize("name", [name for name in F.__all__ if f"torch.{name}" in RECIPES])
def test_pytorch_passes(name):
    torch = pytest.importorskip("torch")

    def tensors(args):
        return [torch.from_numpy(np.array(arg, order="C")) if isinstance(arg, np.ndarray) else arg for arg in args]

    def function(*args, **kwargs):
        return getattr(torch if name in ("topk", "stft") else torch.nn.functional, name)(*tensors(args), **kwargs)

    def vjp(dy, *args, **kwargs):
        args = tensors(args)
        leaves = [arg.requires_grad_() for arg in args if torch.is_tensor(arg) and arg.is_floating_point()]
        y = function(*args, **kwargs)
        return torch.autograd.grad(y[0] if isinstance(y, tuple) else y, leaves, tensors([dy]))

    report = audit(function, f"torch.{name}", vjp, calls=30, **UNHURRIED)
    assert report.ok, str(report)
    assert report.gradient_calls > 8


def test_onnx_runtime_drops_nan_in_one_dimensional_max_pooling():
    if not pytest.importorskip("onnxruntime").__version__.startswith("1.32"):
        pytest.skip("the fault is known in version 1.32")
    pytest.importorskip("onnx")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "audit_onnxruntime.py"))
    options = {"dtypes": ["float32"], "declines": (NotImplementedError,), **UNHURRIED}
    assert "NaN is dropped" in str(audit(example["max_pool1d"], "torch.max_pool1d", **options))


def test_declined_calls_are_counted_and_prove_nothing():
    like, _, function, _ = FAULTS["crashes_on_groups"]
    report = audit(function, like, calls=60, declines=(NotImplementedError,), **UNHURRIED)
    assert report.ok
    assert report.declined == 60 - report.calls > 0
    assert not audit(lambda *args, **kwargs: 1 / 0, calls=5, declines=(ZeroDivisionError,)).ok


def test_only_the_chosen_types_are_drawn():
    like, _, function, _ = FAULTS["computes_in_float32"]
    assert audit(function, like, calls=40, dtypes=["float32"], **UNHURRIED).ok


def test_running_out_of_time_is_said():
    report = audit(F.max_pool2d, seconds=1e-9)
    assert (report.calls, report.out_of_time) == (1, True)
    assert "Time ran out" in str(report)


@pytest.mark.parametrize("returned", [None, "text", [[1], [1, 2]], {"y": 1}, ()])
def test_a_result_that_is_no_array_is_a_finding(returned):
    assert not audit(lambda *args, **kwargs: returned, "torch.avg_pool1d", **UNHURRIED).ok


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"like": "max_pool2d"}, ValueError, "did you mean 'torch.max_pool2d'"),
        ({"like": F.max_pool2d}, TypeError, "like must be"),
        ({"vjp": 3}, TypeError, "callable"),
        ({"dtypes": ["int32"]}, ValueError, "'float32', 'float64'"),
        ({"calls": 0}, ValueError, "at least 1"),
        ({"declines": NotImplementedError}, TypeError, "tuple of exception types"),
    ],
)
def test_mistakes_in_the_call_of_audit_are_raised(options, error, message):
    with pytest.raises(error, match=message):
        audit(F.max_pool2d, **options)
