"""Convert a model from ONNX to a stridewise graph, or back.

A file is ONNX if its name ends in .onnx.

examples:
  stridewise convert model.onnx model.safetensors
  stridewise convert trained.safetensors trained.onnx --node logits
"""

import argparse

from stridewise.cli import models
from stridewise.cli.options import check_target
from stridewise.cli.terminal import print_json, tell, wrapped
from stridewise.core.messages import listing
from stridewise.graph import Graph


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    parser.add_argument("target", metavar="TARGET", help="the file to write")
    models.add_nodes(parser, "make this node an output")


def execute(options: argparse.Namespace) -> int:
    check_target(options.target, [options.model])
    graph = models.load_model(options.model)
    graph.outputs = models.chosen_nodes(graph, options.node)
    if to_onnx := models.is_onnx(options.target):
        import stridewise.onnx

        stridewise.onnx.save(graph, options.target)
    else:
        graph.save(options.target)
        if models.is_onnx(options.model):
            _note_lost_metadata(graph)
    names = [node.name for node in graph.outputs]
    if options.json:
        print_json({"file": options.target, "format": "onnx" if to_onnx else "stridewise", "outputs": names})
    else:
        kind = "an ONNX model" if to_onnx else "a stridewise graph"
        print(wrapped(f"Wrote {options.target}, {kind} that gives {listing(names)}."))
    return 0


def _note_lost_metadata(graph: Graph) -> None:
    from stridewise.onnx.loading import ORIGINS

    if keys := ORIGINS[graph].metadata:
        tell(f"note: a stridewise graph has no place for the model's metadata ({listing(keys)}), so keep the original")
