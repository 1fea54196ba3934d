"""Show the instruction set, threads, caches and extras in use."""

import argparse
import platform
from typing import Any

import numpy as np

import stridewise
from stridewise.backends.cpu import native
from stridewise.cli.terminal import print_json, table, wrapped

# What each optional package is for, by the name under which it is imported.
EXTRAS = {
    "onnx": "ONNX files",
    "matplotlib": "PNG and PDF pictures",
    "hypothesis": "shrinking an audit's finding",
    "mpi4py": "training on several ranks",
    "cupy": "arrays on a GPU",
    "ml_dtypes": "bfloat16",
}


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no arguments of its own."""


def execute(options: argparse.Namespace) -> int:
    facts: dict[str, Any] = {
        "stridewise": stridewise.__version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "platform": f"{platform.system()} {platform.machine()}",
        "available instruction sets": native.available_builds(),
        **native.describe(),
    }
    versions = _versions()
    if options.json:
        print_json({name.lower().replace(" ", "_"): value for name, value in facts.items()} | {"extras": versions})
        return 0
    width = max(map(len, facts))
    for name, value in facts.items():
        print(wrapped(", ".join(value) if isinstance(value, list) else str(value), f"{name:{width}}  "))
    print()
    rows = [(package, versions[package] or "not installed", use) for package, use in EXTRAS.items()]
    print(table(("extra", "version", "purpose"), rows, spare=["purpose"]))
    return 0


def _versions() -> dict[str, str | None]:
    """Read from metadata, since importing some of these is slow or starts MPI."""
    from importlib import metadata

    # CuPy is published under one name for each CUDA release, such as cupy-cuda12x.
    names = ((package.name or "", package) for package in metadata.distributions())
    found = {name.lower().replace("-", "_").partition("_cuda")[0]: package for name, package in reversed(list(names))}
    return {package: found[package].version if package in found else None for package in EXTRAS}
