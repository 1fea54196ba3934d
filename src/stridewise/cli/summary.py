"""List a model's nodes, parameters and flops, and draw it on request.

examples:
  stridewise summary model.onnx --shape 1,3,224,224
  stridewise summary model.safetensors --draw model.svg
"""

import argparse
from typing import Any

from stridewise.builder.summary import HEADINGS, NUMERIC, Entry, summarise
from stridewise.cli import models
from stridewise.cli.graph_picture import draw_graph
from stridewise.cli.options import check_target
from stridewise.cli.pictures import SUFFIXES
from stridewise.cli.terminal import json_shape, print_json, table, wrapped
from stridewise.core.messages import listing


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    parser.add_argument("--draw", metavar="FILE", help="draw the graph in a .svg, .png or .pdf file")


def execute(options: argparse.Namespace) -> int:
    graph = models.load_model(options, takes_sizes=True)
    inputs, outputs = list(graph.placeholders.values()), graph.default_outputs()
    shapes = models.given_shapes(graph, options.shape, inputs)
    facts = graph.survey(shapes)
    if options.draw is not None:
        check_target(options.draw, [options.model], SUFFIXES)
        draw_graph(facts.entries, outputs).save(options.draw)
    ends = {"inputs": [node.name for node in inputs], "outputs": [node.name for node in outputs]}
    if options.json:
        totals = {"ops": facts.ops, "trainable_parameters": facts.trainable, "other_parameters": facts.untrainable}
        cost = {"flops": facts.flops, "assumes_batch_of_1": facts.assumes_batch}
        print_json(ends | totals | cost | {"nodes": list(map(_as_json, facts.entries))})
        return 0
    open_ended = (node for node in inputs if node not in shapes and not isinstance(node.size, int))
    text = summarise(facts, " ".join(map(models.shape_hint, open_ended)))
    print(table(HEADINGS, text.rows, NUMERIC, spare=["inputs", "dtype", "parameters", "flops"]) + "\n")
    for line in (*(f"{kind}: {listing(names)}" for kind, names in ends.items()), *text.totals):
        print(wrapped(line))
    if options.draw is not None:
        print("\n" + wrapped(f"Wrote {options.draw}."))
    return 0


def _as_json(entry: Entry) -> dict[str, Any]:
    return {
        "name": entry.node.name,
        "op": entry.op,
        "shape": json_shape(entry.shape),
        "dtype": entry.node.dtype.name,
        "parameters": entry.parameters,
        "flops": entry.flops,
        "inputs": [source.name for source in entry.node.call.inputs],
    }
