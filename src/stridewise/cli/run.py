"""Run a model on arrays from .npy or .npz files.

examples:
  stridewise run model.onnx image.npy -o scores.npy
  stridewise run model.safetensors x=images.npy labels=y.npy --node loss
"""

import argparse
from typing import Any

import numpy as np

from stridewise.builder.summary import shape_text
from stridewise.cli import arrays, models
from stridewise.cli.options import add_settings, check_target, suffix
from stridewise.cli.terminal import json_number, print_json, table, terminal_width, wrapped
from stridewise.core.backend import Array
from stridewise.core.dtypes import is_complex, is_float
from stridewise.core.messages import listing
from stridewise.core.settings import config
from stridewise.core.values import as_pairs

MOST_SHOWN_VALUES = 32
STATISTICS: dict[str, Any] = {"min": np.min, "mean": np.mean, "max": np.max}


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    arrays.add_feeds(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="write the results to a .npz file, or one to a .npy")
    models.add_nodes(parser, "compute this node")
    add_settings(parser)
    parser.add_argument("--no-optimize", action="store_true", help="run the graph as it was written")


def execute(options: argparse.Namespace) -> int:
    graph = models.load_model(options)
    nodes = models.chosen_nodes(graph, options.node)
    sources = [arrays.parse_source(graph, text) for text in options.feeds]
    needed = models.needed_placeholders(graph, nodes)
    feeds = arrays.read_feeds(graph, sources, needed)
    if missing := [node for node in needed if node not in feeds]:
        wanted = ", ".join(f"{node.name!r} ({node.dtype} {shape_text(node.shape)})" for node in missing)
        raise ValueError(f"no feed for {wanted}; add {missing[0].name}=FILE.npy, or choose other results with --node")
    if options.output is not None:
        check_target(options.output, [options.model, *(source.path for source in sources)], (".npz", ".npy"))
        if suffix(options.output) == ".npy" and len(nodes) > 1:
            raise ValueError(
                f"a .npy file holds one array, but the results are {listing([node.name for node in nodes])}; "
                "write a .npz file, or choose one with --node"
            )
    with config(threads=options.threads, exact=options.exact, optimize=not options.no_optimize):
        results = graph.run(feeds, nodes)
    if options.output is not None:
        arrays.write_results(options.output, results)
    if options.json:
        print_json({"outputs": {name: _as_json(array, options.output is None) for name, array in results.items()}})
    else:
        _show(results, options.output)
    return 0


def _statistics(array: Array) -> dict[str, float]:
    with np.errstate(all="ignore"):
        wide = (abs(array) if is_complex(array.dtype) else array).astype(np.float64)
        return {name: float(function(wide)) for name, function in STATISTICS.items()} if array.size else {}


def _as_json(array: Array, with_values: bool) -> dict[str, Any]:
    facts = {"shape": array.shape, "dtype": array.dtype.name}
    facts |= {name: json_number(value) for name, value in _statistics(array).items()}
    if with_values:
        array = as_pairs(array) if is_complex(array.dtype) else array
        values = np.vectorize(json_number, [object])(array.astype(np.float64)) if is_float(array.dtype) else array
        facts["values"] = values.tolist()
    return facts


def _show(results: dict[str, Array], written: str | None) -> None:
    rows = [
        [name, str(array.shape), array.dtype.name, *([f"{v:.6g}" for v in _statistics(array).values()] or ["-"] * 3)]
        for name, array in results.items()
    ]
    print(table(("name", "shape", "dtype", *STATISTICS), rows, numeric=STATISTICS, spare=["dtype", "mean"]))
    if written is not None:
        print("\n" + wrapped(f"Wrote {written}."))
        return
    for name, array in results.items():
        if 0 < array.size <= MOST_SHOWN_VALUES:
            print(f"\n{wrapped(name)} =\n{np.array2string(array, terminal_width())}")
    if any(array.size > MOST_SHOWN_VALUES for array in results.values()):
        print("\n" + wrapped("To keep the values, add -o FILE.npz."))
