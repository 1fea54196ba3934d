"""What a release has promised: its public names, and the ops and fields that its files may hold.

The lists in fixtures/ only grow. Add a line there for a new name, op or field, and never change one.
"""

import dataclasses
import importlib
import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest

import stridewise.graph  # noqa: F401  It registers every op that a file can name.
from stridewise.callbacks import Training
from stridewise.core.op import OPS
from stridewise.core.window import Bins, Window

FIXTURES = Path(__file__).parent / "fixtures"
NAMES = json.loads((FIXTURES / "public-names.json").read_text())
FIELDS = json.loads((FIXTURES / "format-1-fields.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_a_module_exports_what_it_has_promised(name):
    for extra in ("dask", "onnx"):
        if extra in name:
            pytest.importorskip(extra)
    module = importlib.import_module(name)
    assert set(module.__all__) == set(NAMES[name].split())
    assert all(hasattr(module, export) for export in module.__all__)


@pytest.mark.parametrize("name", FIELDS)
def test_the_fields_of_a_saved_op_keep_their_names_and_defaults(name):
    fields = dataclasses.fields({**OPS, "Window": Window, "Bins": Bins}[name])
    assert {field.name for field in fields if field.default is dataclasses.MISSING} == set(FIELDS[name]["required"])
    defaults = {field.name: list(field.default) if type(field.default) is tuple else field.default for field in fields}
    assert defaults.items() >= FIELDS[name]["defaults"].items()


def test_training_needs_only_the_released_arguments():
    inspect.signature(Training).bind("graph", "figures", "optimizer", "ranks", "start")


# An op as the release's guide wrote it. Its annotations are text, and one of them names nothing.
RELEASED_GUIDE = """
from __future__ import annotations
import numpy as np
import stridewise as sw
from stridewise.core import arguments
from stridewise.core.dtypes import float_result
from stridewise.core.op import Op, register
from stridewise.core.spec import Spec
from stridewise.core.values import as_value

@register("running_total")
class RunningTotal(Op):
    axis: int
    gain: Unimported

    def infer(self, x):
        return Spec(x.shape, float_result(x.dtype))

    def compute(self, xp, x):
        return xp.cumsum(x, self.axis) * self.gain

    def grad(self, wanted, dy, y, x):
        return [np.flip(self(np.flip(dy, self.axis)), self.axis)]

def f(x):
    return RunningTotal(1, arguments.real("f", "gain", 2))(as_value("f", "x", x).T)

x = np.arange(6.0).reshape(2, 3)
assert f(x).tolist() == sw.jit(f)(x).tolist() == [[0, 6], [2, 10], [4, 14]]
assert sw.grad(lambda x: f(x).sum())(x).tolist() == [[4, 4, 4], [2, 2, 2]]
"""


def test_an_op_written_by_the_released_guide_works():
    subprocess.run([sys.executable, "-c", RELEASED_GUIDE], check=True)
