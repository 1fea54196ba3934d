"""What a release has promised: its public names, and the ops and fields that its files may hold.

The lists in fixtures/ only grow. Add a line there for a new name, op or field, and never change one.
"""

import dataclasses
import importlib
import json
from pathlib import Path

import pytest

import stridewise.graph  # noqa: F401  It registers every op that a file can name.
from stridewise.core.op import OPS
from stridewise.core.window import Bins, Window

FIXTURES = Path(__file__).parent / "fixtures"
NAMES = json.loads((FIXTURES / "public-names.json").read_text())
FIELDS = json.loads((FIXTURES / "format-1-fields.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_a_module_exports_what_it_has_promised(name):
    if name == "stridewise.onnx":
        pytest.importorskip("onnx")
    module = importlib.import_module(name)
    assert set(module.__all__) == set(NAMES[name].split())
    assert all(hasattr(module, export) for export in module.__all__)


@pytest.mark.parametrize("name", FIELDS)
def test_the_fields_of_a_saved_op_keep_their_names_and_defaults(name):
    fields = dataclasses.fields({**OPS, "Window": Window, "Bins": Bins}[name])
    assert {field.name for field in fields if field.default is dataclasses.MISSING} == set(FIELDS[name]["required"])
    assert {field.name: field.default for field in fields}.items() >= FIELDS[name]["defaults"].items()
