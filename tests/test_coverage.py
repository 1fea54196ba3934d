"""Every op of the package has passed a forward and a gradient check, or is excused here with a reason."""

import contextlib
import importlib
import os
import pkgutil

import pytest
import test_ops_transformed

import stridewise
from stridewise.testing import coverage
from stridewise.testing.ledger import name_of

GIVES_INTEGERS = "it gives integers, which have no gradient"
HOLDS_CODE = "it holds Python code, so it has no record; test_custom_gradients.py checks it"
FOR_ONNX = "only ONNX's control flow makes it, and test_onnx_control_flow.py compares that with ONNX Runtime"

NO_FORWARD = {
    "require": FOR_ONNX,
    "resizing_loop": FOR_ONNX,
    "custom_vjp": HOLDS_CODE,
    "foreign": HOLDS_CODE,
    "fused": "it exists only inside plans, whose results every validate compares with the expected",
}
NO_GRADIENT = {
    "foreign": "a custom_vjp's rule stands in for its gradient",
    "arange": "it reads no value",
    "arg_reduce": GIVES_INTEGERS,
    "bit_cast": "bits have no gradient",
    "random_bits": GIVES_INTEGERS,
    "as_sizes": GIVES_INTEGERS,
    "binary_filter": "it gives bools, which have no gradient",
    "filter_winners": GIVES_INTEGERS,
    "fused": "passes make it after differentiating",
    "ctc_states": GIVES_INTEGERS,
    "dropout_mask": GIVES_INTEGERS,
    **dict.fromkeys(("quantize", "dynamic_quantize", "conv_integer", "matmul_integer"), GIVES_INTEGERS),
    "last_indices": GIVES_INTEGERS,
    "non_max_suppression": GIVES_INTEGERS,
    "nonzero": GIVES_INTEGERS,
    "padded_indices": GIVES_INTEGERS,
    "require": GIVES_INTEGERS,
    "resizing_loop": "it refuses to be differentiated",
    "saturate": GIVES_INTEGERS,
    "size_value": "it reads no value",
    "straight_through": "it disagrees with finite differences by design",
    "stop_gradient": "it disagrees with finite differences by design",
    "tap_indices": GIVES_INTEGERS,
    "top_indices": GIVES_INTEGERS,
}
NO_JVP_OR_VMAP = {
    "by_mode": "only a graph's layers make it, on the graph's own nodes",
    "custom_vjp": HOLDS_CODE,
    "foreign": HOLDS_CODE,
    "fused": "passes make it after every transform",
    "require": FOR_ONNX,
    "resizing_loop": "it refuses both",
    "size_value": "it reads no value",
}


def is_whole_run(config):
    if os.environ.get("STRIDEWISE_SAMPLE"):
        return False
    narrowing = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")
    everything = {config.rootpath, config.rootpath / "tests"}
    paths = {(config.invocation_params.dir / argument).resolve() for argument in config.args}
    return paths & everything and not any(config.getoption(name, None) for name in narrowing)


def register_every_op():
    for module in pkgutil.walk_packages(stridewise.__path__, "stridewise."):
        # Importing registers a module's ops. Programs have none, and some modules need an extra.
        if not module.name.rpartition(".")[2].startswith("_"):
            with contextlib.suppress(ImportError):
                importlib.import_module(module.name)


def test_a_record_enrols_every_op_in_the_checks_of_jvp_and_vmap():
    register_every_op()
    enrolled = {name_of(op) for name in test_ops_transformed.NAMES for op, _ in test_ops_transformed.calls(name)}
    assert coverage(package="stridewise").ops - enrolled <= NO_JVP_OR_VMAP.keys(), "add a record, or give a reason"


def test_every_op_is_covered(request):
    if not is_whole_run(request.config):
        pytest.skip("coverage needs the whole suite")
    register_every_op()
    report = coverage(no_forward=NO_FORWARD, no_gradient=NO_GRADIENT, package="stridewise")
    assert report.ok, f"{report}\nEnrol each in tests/records/, pass it to validate, or give a reason in {__file__}."
    excused = report.gradient & NO_GRADIENT.keys()
    assert not excused, f"an op that has passed its check needs no excuse: {sorted(excused)}"
