"""Imports point down, and importing the package stays light."""

import ast
import subprocess
import sys
from importlib.util import find_spec, resolve_name
from pathlib import Path

import pytest

import stridewise

PACKAGE = Path(stridewise.__file__).parent
LAYERS = [["core"], ["backends"], ["ops"], ["graph"], ["train"], ["dialects", "onnx", "testing", "cli"]]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}


def upward_imports(package, source):
    """What `source`, a module in `package`, imports from above itself, even inside a function."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]

    def height(name):
        # The package's own top level gathers everything up to train, so only the highest layer may use it.
        return HEIGHTS.get(f"{name}.".split(".")[1], len(LAYERS) - 1)

    return [name for name in names if name.split(".")[0] == "stridewise" and height(name) > height(package)]


def test_imports_point_down():
    found = {}
    for path in PACKAGE.glob("*/**/*.py"):
        folders = path.parent.relative_to(PACKAGE).parts
        assert folders[0] in HEIGHTS, f"give {folders[0]} a place in LAYERS"
        found[path] = upward_imports(".".join(["stridewise", *folders]), path.read_text(encoding="utf-8"))
    assert found and {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import stridewise.graph.tape",
        "from stridewise import vjp",
        "from ..train import x",
        "def f(): import stridewise",
    ],
)
def test_each_spelling_of_an_upward_import_is_noticed(source):
    assert upward_imports("stridewise.ops", source)


def test_importing_the_package_loads_no_library_but_numpy():
    code = "import sys, numpy; before = set(sys.modules); import stridewise; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names - {"numpy"} == {"stridewise"}


def test_subpackages_are_reached_from_a_plain_import():
    code = "import stridewise as sw; sw.testing.validate, sw.dialects.torch.conv2d, sw.optim.Adam"
    subprocess.run([sys.executable, "-c", code + ", sw.onnx.load" * bool(find_spec("onnx"))], check=True)


def test_a_star_import_needs_no_extra():
    code = "import sys; sys.modules.update(onnx=None, hypothesis=None, matplotlib=None); from stridewise import *"
    subprocess.run([sys.executable, "-c", code], check=True)
