"""Where the pickles of release 0.1.0 look for the function that rebuilds a graph."""

import importlib
from typing import Any


def _rebuilt(*arguments: Any) -> Any:
    return importlib.import_module("stridewise.graph")._rebuilt(*arguments)
