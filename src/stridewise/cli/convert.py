"""Convert a model from ONNX to a stridewise graph, or back.

A file is ONNX if its name ends in .onnx.

examples:
  stridewise convert model.onnx model.safetensors
  stridewise convert trained.safetensors trained.onnx --node logits
"""

import argparse

from stridewise.cli import models
from stridewise.cli.options import check_target, positive
from stridewise.cli.terminal import print_json, wrapped
from stridewise.core.messages import listing


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    parser.add_argument("target", metavar="TARGET", help="the file to write")
    models.add_nodes(parser, "make this node an output")
    parser.add_argument("--opset", type=positive, metavar="N", help="the opset of an ONNX target")


def execute(options: argparse.Namespace) -> int:
    check_target(options.target, [options.model])
    if options.opset and not models.is_onnx(options.target):
        raise ValueError(f"--opset is for an ONNX file, but the name {options.target} does not end in .onnx")
    graph = models.load_model(options)
    graph.outputs = models.chosen_nodes(graph, options.node)
    models.save_model(graph, options.target, options.opset)
    to_onnx = models.is_onnx(options.target)
    names = [node.name for node in graph.outputs]
    if options.json:
        print_json({"file": options.target, "format": "onnx" if to_onnx else "stridewise", "outputs": names})
    else:
        kind = "an ONNX model" if to_onnx else "a stridewise graph"
        print(wrapped(f"Wrote {options.target}, {kind} that gives {listing(names)}."))
    return 0
