"""Every op of the package has passed a forward and a gradient check, or is excused here with a reason."""

import contextlib
import importlib
import pkgutil

import pytest

import stridewise
from stridewise.testing import coverage

GIVES_INTEGERS = "it gives integers, which have no gradient"

NO_FORWARD = {"fused": "it exists only inside plans, whose results every validate compares with the expected"}
NO_GRADIENT = {
    "arange": "it reads no value",
    "arg_reduce": GIVES_INTEGERS,
    "bit_cast": "bits have no gradient",
    "random_bits": GIVES_INTEGERS,
    "as_sizes": GIVES_INTEGERS,
    "fused": "passes make it after differentiating",
    "dropout_mask": GIVES_INTEGERS,
    "last_indices": GIVES_INTEGERS,
    "non_max_suppression": GIVES_INTEGERS,
    "nonzero": GIVES_INTEGERS,
    "padded_indices": GIVES_INTEGERS,
    "size_value": "it reads no value",
    "stop_gradient": "it disagrees with finite differences by design",
    "tap_indices": GIVES_INTEGERS,
    "top_indices": GIVES_INTEGERS,
}


def is_whole_run(config):
    narrowing = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")
    everything = {config.rootpath, config.rootpath / "tests"}
    paths = {(config.invocation_params.dir / argument).resolve() for argument in config.args}
    return paths & everything and not any(config.getoption(name, None) for name in narrowing)


def test_every_op_is_covered(request):
    if not is_whole_run(request.config):
        pytest.skip("coverage needs the whole suite")
    for module in pkgutil.walk_packages(stridewise.__path__, "stridewise."):
        # Importing registers a module's ops. Programs have none, and some modules need an extra.
        if not module.name.rpartition(".")[2].startswith("_"):
            with contextlib.suppress(ImportError):
                importlib.import_module(module.name)
    report = coverage(no_forward=NO_FORWARD, no_gradient=NO_GRADIENT, package="stridewise")
    assert report.ok, f"{report}\nEnrol each in tests/records/, pass it to validate, or give a reason in {__file__}."
    assert not report.gradient & NO_GRADIENT.keys(), "an op that has passed its check needs no excuse"
