"""Imports point down and form no circles, and importing the package stays light."""

import ast
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec, resolve_name
from pathlib import Path

import pytest

import stridewise

PACKAGE = Path(stridewise.__file__).parent
LAYERS = [
    ["core"],
    ["ir"],
    ["ops"],
    ["compiler"],
    ["backends"],
    ["transforms"],
    ["builder"],
    ["storage"],
    ["train"],
    ["graph", "layers", "optim", "callbacks", "extend"],
    ["quantization"],
    ["", "dialects", "onnx", "testing", "cli", "ndimage", "signal", "dask", "__main__"],  # "" is the front door.
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports_in(source, package):
    """The modules of ours that `source` imports, even inside a function or under TYPE_CHECKING."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [name if (name := f"{module}.{alias.name}") in MODULES else module for alias in node.names]
    return set(names) & MODULES.keys()


IMPORTS = {
    name: imports_in(path.read_text(encoding="utf-8"), name if path.stem == "__init__" else name.rpartition(".")[0])
    for name, path in MODULES.items()
}


def layer(module):
    # The release's pickles fix where this alias of `graph` lies.
    return "graph" if module == "stridewise.train.graph" else f"{module}.".split(".")[1]


def circles(imports):
    """Each set of modules that all import one another, however indirectly."""
    reached = {name: set(direct) for name, direct in imports.items()}
    for via in reached:
        for names in reached.values():
            if via in names:
                names |= reached[via]
    found = {frozenset(other for other in names if name in reached[other]) for name, names in reached.items()}
    return {circle for circle in found if len(circle) > 1}


def test_imports_point_down():
    assert {layer(name) for name in MODULES} <= HEIGHTS.keys(), "give the new package a place in LAYERS"
    pairs = [(name, other) for name, others in IMPORTS.items() for other in others]
    assert [(name, other) for name, other in pairs if HEIGHTS[layer(other)] > HEIGHTS[layer(name)]] == []


def test_only_the_core_types_import_one_another():
    # The front door names its lazy subpackages for type checkers, and those may use it.
    found = circles({name: others if layer(name) else set() for name, others in IMPORTS.items()})
    assert [sorted(circle) for circle in found if len(circle) > 4 or set(map(layer, circle)) != {"core"}] == []


def test_only_the_front_door_and_the_command_import_the_cpu_back_end():
    users = [name for name, others in IMPORTS.items() if any(".backends.cpu" in other for other in others)]
    assert {layer(name) for name in users} <= {"backends", "", "cli"}


def test_a_folder_has_few_files():
    counts = Counter(path.parent for path in MODULES.values() if path.stem != "__init__")
    assert {folder: count for folder, count in counts.items() if count > 20} == {}


@pytest.mark.parametrize(
    ("source", "module"),
    [
        ("import stridewise.transforms.tape", "stridewise.transforms.tape"),
        ("from stridewise import vjp", "stridewise"),
        ("from ..train import rules", "stridewise.train.rules"),
        ("def f(): import stridewise", "stridewise"),
        ("if TYPE_CHECKING: from stridewise.graph import Graph", "stridewise.graph"),
    ],
)
def test_each_spelling_of_an_import_is_noticed(source, module):
    assert imports_in(source, "stridewise.ops") == {module}


def test_a_long_circle_is_noticed():
    assert circles({"a": {"b"}, "b": {"c"}, "c": {"a", "d"}, "d": set()}) == {frozenset("abc")}


def test_importing_the_package_loads_no_library_but_numpy():
    code = "import sys, numpy; before = set(sys.modules); import stridewise; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names - {"numpy"} == {"stridewise"}


def test_subpackages_are_reached_from_a_plain_import():
    code = "import stridewise as sw; sw.testing.validate, sw.dialects.torch.conv2d, sw.optim.Adam"
    subprocess.run([sys.executable, "-c", code + ", sw.onnx.load" * bool(find_spec("onnx"))], check=True)


def test_a_star_import_needs_no_extra():
    code = "import sys; sys.modules.update(onnx=None, dask=None, hypothesis=None, matplotlib=None)"
    subprocess.run([sys.executable, "-c", code + "; from stridewise import *"], check=True)
