"""Quantise a model to 8 bits, calibrated on examples from .npy or .npz files.

examples:
  stridewise quantize model.onnx images.npy -o small.onnx
  stridewise quantize model.onnx tokens.npz -o small.onnx --keep-float /head/MatMul_output_0
"""

import argparse

from stridewise.cli import arrays, models
from stridewise.cli.options import check_target, positive
from stridewise.cli.terminal import json_number, print_json, wrapped
from stridewise.quantization import quantization_report, quantize


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    arrays.add_feeds(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the model to write")
    parser.add_argument(
        "--keep-float", action="append", default=[], metavar="NAME", help="leave this layer in float; repeatable"
    )
    parser.add_argument(
        "--dynamic",
        action=argparse.BooleanOptionalAction,
        help="whether matrix products find their input's range in each run; by default, those on sequences do",
    )
    parser.add_argument("--batch-size", type=positive, metavar="N", help="calibrate on N examples at a time")


def execute(options: argparse.Namespace) -> int:
    graph = models.load_model(options)
    sources = [arrays.parse_source(graph, text) for text in options.feeds]
    check_target(options.output, [options.model, *(source.path for source in sources)])
    if not sources:
        raise ValueError("there are no examples to calibrate on; add a .npy or .npz file of typical inputs")
    data = arrays.read_feeds(graph, sources, models.needed_placeholders(graph, graph.default_outputs()))
    kept = models.chosen_nodes(graph, options.keep_float) if options.keep_float else []
    batching = {"batch_size": options.batch_size, "progress": not options.json}
    quantized = quantize(graph, data, keep_float=kept, dynamic=options.dynamic, **batching)
    report = quantization_report(graph, quantized, data, **batching)
    models.save_model(quantized, options.output)
    if options.json:
        errors = {name: json_number(error) for name, error in report.errors.items()}
        sizes = {"float_bytes": report.float_bytes, "quantized_bytes": report.quantized_bytes}
        print_json({"file": options.output, "errors": errors, **sizes})
    else:
        print(f"{report}\n{wrapped(f'Wrote {options.output}.')}")
    return 0
